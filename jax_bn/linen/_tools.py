"""The whole-model tools, for Linen. They work on Flax's layers as well as ours."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jax_bn._flax.layer import PROBE
from jax_bn._tools.diagnose import diagnosed
from jax_bn._tools.inventory import picked, with_known_params
from jax_bn._tools.paths import Where, joined
from jax_bn._tools.recalibrate import recalibrated
from jax_bn._tools.report import Report
from jax_bn._tools.survey import Model, Probes
from jax_bn._tools.torch import Rename, export_layers, load_layers
from jax_bn._types import Params
from jax_bn.linen._conversion import MEASURING, running
from jax_bn.linen._layers import Variables, find_layers, inventory, own, written
from jax_bn.linen._module import STATS

Forward = Callable[[Variables, Any], tuple[Any, Variables]]


def recalibrate(
    forward: Forward,
    variables: Variables,
    batches: Iterable[Any],
    *,
    where: Where = None,
    prior: float = 0,
) -> Variables:
    """Returns `variables` with each layer's running statistics measured anew on `batches`.

    The batches run with batch norm in training mode and dropout off. Frozen layers keep their
    statistics. Any other layer that cannot be measured is an error.

    Args:
        forward: `forward(variables, batch)` returns `model.apply(..., mutable=["batch_stats"])`,
            with the whole model in either mode. It is compiled once for each batch shape, and
            again if anything that it closes over has changed.
        variables: The model's variables.
        batches: Any iterable, read once. Batches may differ in size, and hold PyTorch tensors.
        where: `where(path)` picks the layers to recalibrate. The others run as frozen layers.
        prior: How many examples the old statistics count for, in a blend with the new.

    >>> from jax_bn.linen import BatchNorm, recalibrate
    >>> model = BatchNorm(use_running_average=False)
    >>> batches = jnp.array([[[0.0], [2.0]], [[10.0], [12.0]]])
    >>> forward = lambda variables, x: model.apply(variables, x, mutable=["batch_stats"])
    >>> stats = recalibrate(forward, model.init(jax.random.key(0), batches[0]), batches)
    >>> print(stats["batch_stats"]["mean"], stats["batch_stats"]["var"])
    [6.] [26.]
    """
    layers = inventory(variables)
    model, chosen = Model(_Run(forward), variables), picked(layers, where)
    states = recalibrated(model, layers, chosen, batches, prior)
    return written(variables, {path: state._asdict() for path, state in states.items()})


def diagnose(
    forward: Forward, variables: Variables, batches: Iterable[Any], *, where: Where = None
) -> Report:
    """Reports how far each layer's output in inference is from that in training mode, and why.

    The arguments are those of `recalibrate`. Frozen layers stay frozen, and are measured too. Print
    the result, or read its `suspects` and `rows`.

    >>> import flax.linen as nn
    >>> from jax_bn.linen import diagnose
    >>> model, x = nn.Sequential([nn.BatchNorm(False)]), jnp.arange(100.0)[:, None]
    >>> forward = lambda variables, x: model.apply(variables, x, mutable=["batch_stats"])
    >>> diagnose(forward, model.init(jax.random.key(0), x), [x]).suspects
    ['layers_0']
    """
    return diagnosed(Model(_Run(forward), variables), picked(inventory(variables), where), batches)


def load_torch(
    variables: Variables,
    state_dict: Mapping[str, Any],
    *,
    rename: Rename = None,
    where: Where = None,
) -> Variables:
    """Returns `variables` with every batch norm layer's values taken from PyTorch.

    Those are the scale, bias, statistics and count, and no other weights. Every mismatch is listed
    in one error.

    Args:
        variables: The model's variables.
        state_dict: Tensors or arrays by name.
        rename: `rename(path)` is the PyTorch module's name. By default, `/` becomes `.`.
        where: `where(path)` picks the layers to load. Entries for no such layer are then ignored.

    >>> from jax_bn.linen import BatchNorm, load_torch
    >>> variables = BatchNorm(True).init(jax.random.key(0), jnp.ones((1, 2)))
    >>> saved = jax_bn.to_torch(*jax_bn.init(2)) | {"running_mean": np.ones(2)}
    >>> print(load_torch(variables, saved)["batch_stats"]["mean"])
    [1. 1.]
    """
    loaded = load_layers(inventory(variables), state_dict, rename, where).items()
    values = {path: params._asdict() | state._asdict() for path, (params, state) in loaded}
    return written(variables, values)


def to_torch(
    variables: Variables, *, rename: Rename = None, where: Where = None
) -> dict[str, np.ndarray]:
    """Returns every batch norm layer's values as NumPy arrays, under PyTorch's names.

    It is the inverse of `load_torch`, whose arguments it takes.

    >>> import flax.linen as nn
    >>> from jax_bn.linen import to_torch
    >>> variables = nn.Sequential([nn.BatchNorm(True)]).init(jax.random.key(0), jnp.ones((1, 2)))
    >>> print(to_torch(variables)["layers_0.running_var"])
    [1. 1.]
    """
    return export_layers(inventory(variables), rename, where)


def parameters(variables: Variables, *, where: Where = None) -> Any:
    """Returns a tree like `variables["params"]`, which is true at each batch norm scale and bias.

    It is a mask for `optax.masked`, or for an optimiser's weight decay.

    Args:
        variables: The model's variables, with their `batch_stats`.
        where: `where(path)` picks the layers.

    >>> import flax.linen as nn
    >>> from jax_bn.linen import parameters
    >>> model = nn.Sequential([nn.LayerNorm(), nn.BatchNorm(True)])
    >>> parameters(model.init(jax.random.key(0), jnp.ones((1, 2))))
    {'layers_0': {'bias': False, 'scale': False}, 'layers_1': {'bias': True, 'scale': True}}
    """
    chosen = with_known_params(picked(inventory(variables), where))

    def is_picked(keys: tuple[Any, ...], _: Any) -> bool:
        *owner, name = (key.key for key in keys if isinstance(key, jax.tree_util.DictKey))
        return name in Params._fields and joined(owner) in chosen

    return jax.tree.map_with_path(is_picked, variables.get("params", {}))


@dataclasses.dataclass(frozen=True)
class _Run:
    forward: Forward

    def __call__(self, probes: Probes, variables: Variables, batch: Any) -> Probes:
        variables = written(variables, {path: {PROBE: probe} for path, probe in probes.items()})
        with running(MEASURING):
            result = self.forward(variables, batch)
        new = result[-1] if isinstance(result, tuple) and result else None
        if not (isinstance(new, Mapping) and STATS in new):
            raise TypeError(
                f"forward returned a {type(result).__name__} with no new {STATS!r}; expected the "
                f"result of model.apply(..., mutable=[{STATS!r}])."
            )
        layers = find_layers(variables)
        return {path: own(new, STATS, layers[path]).get(PROBE, old) for path, old in probes.items()}
