"""The whole-model tools, for NNX. They work on Flax's layers as well as ours."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from flax import nnx

from jax_bn._flax.layer import PROBE
from jax_bn._tools.diagnose import diagnosed
from jax_bn._tools.inventory import Inventory, picked, with_known_params
from jax_bn._tools.paths import Where, below, joined
from jax_bn._tools.recalibrate import recalibrated
from jax_bn._tools.report import Report
from jax_bn._tools.survey import Model, Probes
from jax_bn._tools.torch import Rename, export_layers, load_layers
from jax_bn._types import Params
from jax_bn.linen._conversion import MEASURING, running
from jax_bn.nnx._convert import convert_layers
from jax_bn.nnx._layers import find_layers, inventory, members
from jax_bn.nnx._module import write
from jax_bn.nnx._probes import attach, prepare

Forward = Callable[[Any, Any], Any]


def recalibrate(
    model: nnx.Module,
    batches: Iterable[Any],
    *,
    forward: Forward = operator.call,
    where: Where = None,
    prior: float = 0,
) -> None:
    """Replaces each layer's running statistics, in place, by those of all `batches` pooled.

    The batches run through a copy of the model, with batch norm in training mode and dropout off.
    So nothing else changes, and nothing at all after an error. Frozen layers keep their
    statistics. Any other layer that cannot be measured is an error.

    Args:
        model: The model.
        batches: Any iterable, read once. Batches may differ in size, and hold PyTorch tensors.
        forward: `forward(model, batch)` runs the model that it is given; by default, it is
            `model(batch)`. It is compiled once for each batch shape, and again if anything that it
            closes over has changed.
        where: `where(path)` picks the layers to recalibrate. The others run as frozen layers.
        prior: How many examples the old statistics count for, in a blend with the new.

    >>> from flax import nnx
    >>> from jax_bn.nnx import BatchNorm, recalibrate
    >>> model = BatchNorm(1, rngs=nnx.Rngs(0))
    >>> recalibrate(model, jnp.array([[[0.0], [2.0]], [[10.0], [12.0]]]))
    >>> print(model.mean[...], model.var[...])
    [6.] [26.]
    """
    layers = inventory(model)
    chosen, owners = picked(layers, where), find_layers(model)
    copy = _as_model(model, forward, chosen, held=layers.keys() - chosen.keys())
    for path, state in recalibrated(copy, layers, chosen, batches, prior).items():
        write(members(owners[path]), state)


def diagnose(
    model: nnx.Module,
    batches: Iterable[Any],
    *,
    forward: Forward = operator.call,
    where: Where = None,
) -> Report:
    """Reports how far each layer's output in inference is from that in training mode, and why.

    The arguments are those of `recalibrate`, and nothing changes. Frozen layers stay frozen, and
    are measured too. Print the result, or read its `suspects` and `rows`.

    >>> from flax import nnx
    >>> from jax_bn.nnx import diagnose
    >>> model = nnx.Sequential(nnx.BatchNorm(1, rngs=nnx.Rngs(0)))
    >>> diagnose(model, [jnp.arange(100.0)[:, None]]).suspects
    ['layers/0']
    """
    chosen = picked(inventory(model), where)
    return diagnosed(_as_model(model, forward, chosen), chosen, batches)


def load_torch(
    model: nnx.Module,
    state_dict: Mapping[str, Any],
    *,
    rename: Rename = None,
    where: Where = None,
) -> None:
    """Loads every batch norm layer's scale, bias, statistics and count from PyTorch, in place.

    No other weights are loaded. Every mismatch is listed in one error, and then nothing changes.

    Args:
        model: The model.
        state_dict: Tensors or arrays by name.
        rename: `rename(path)` is the PyTorch module's name. By default, `/` becomes `.`.
        where: `where(path)` picks the layers to load. Entries for no such layer are then ignored.

    >>> from flax import nnx
    >>> from jax_bn.nnx import load_torch
    >>> model = nnx.Sequential(nnx.BatchNorm(2, rngs=nnx.Rngs(0)))
    >>> saved = jax_bn.to_torch(*jax_bn.init(2), "bn.") | {"bn.running_mean": np.ones(2)}
    >>> load_torch(model, saved, rename=lambda path: "bn")
    >>> print(model.layers[0].mean[...])
    [1. 1.]
    """
    owners = find_layers(model)
    for path, records in load_layers(inventory(model), state_dict, rename, where).items():
        for record in records:
            write(members(owners[path]), record)


def to_torch(
    model: nnx.Module, *, rename: Rename = None, where: Where = None
) -> dict[str, np.ndarray]:
    """Returns every batch norm layer's values as NumPy arrays, under PyTorch's names.

    It is the inverse of `load_torch`, whose arguments it takes.

    >>> from flax import nnx
    >>> from jax_bn.nnx import to_torch
    >>> print(to_torch(nnx.Sequential(nnx.BatchNorm(2, rngs=nnx.Rngs(0))))["layers.0.running_var"])
    [1. 1.]
    """
    return export_layers(inventory(model), rename, where)


def parameters(model: nnx.Module, *, where: Where = None) -> nnx.filterlib.Filter:
    """Returns a filter for the scale and bias of each batch norm layer in `model`.

    It is for `nnx.Optimizer(wrt=...)`, `nnx.DiffState` and `nnx.state`, on this model or a copy.

    Args:
        model: The model.
        where: `where(path)` picks the layers.

    >>> from flax import nnx
    >>> from jax_bn.nnx import parameters
    >>> rngs = nnx.Rngs(0)
    >>> model = nnx.Dict(a=nnx.LayerNorm(2, rngs=rngs), b=nnx.BatchNorm(2, rngs=rngs))
    >>> list(nnx.to_flat_state(nnx.state(model, parameters(model))).paths)
    [('b', 'bias'), ('b', 'scale')]
    """
    layers = with_known_params(picked(inventory(model), where)).values()
    paths = (below(p, name) for layer in layers for p in layer.paths for name in Params._fields)
    return nnx.All(nnx.Param, _At(frozenset(paths)))


@dataclasses.dataclass(frozen=True)
class _At:
    paths: frozenset[str]

    def __call__(self, names: Iterable[object], _: Any) -> bool:
        return joined(names) in self.paths


@dataclasses.dataclass(frozen=True)
class _Run:
    forward: Forward
    graph: nnx.GraphDef

    def __call__(self, probes: Probes, weights: nnx.State, batch: Any) -> Probes:
        model = nnx.merge(self.graph, weights, copy=True)
        attach(model, probes)
        try:
            with running(MEASURING):
                self.forward(model, batch)
        except Exception as error:
            if self.forward is operator.call and isinstance(batch, tuple | list | dict):
                error.add_note(
                    f"The model was called on a whole batch, a {type(batch).__name__}. To pick "
                    "its input, pass forward=lambda model, batch: model(batch[0]), or the like."
                )
            raise
        owners = find_layers(model)
        return {path: members(owners[path])[PROBE].get_value() for path in probes}


def _as_model(
    model: nnx.Module, forward: Forward, chosen: Inventory, held: Iterable[str] = ()
) -> Model:
    """A copy with dropout off, and batch norm in training mode unless it is `held`."""
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected an NNX module.")
    copy = nnx.with_vars(
        nnx.clone(model, graph=True), ref=False, hijax=False, allow_duplicates=True
    )
    copy.eval()
    copy.set_attributes(use_running_average=False, raise_if_not_found=False, graph=True)
    for owner in map(find_layers(copy).__getitem__, held):
        if hasattr(owner, "use_running_average"):  # A layer of another kind ignores its probe.
            owner.use_running_average = True
    convert_layers(copy, chosen, {})
    prepare(copy)
    graph, weights = nnx.split(copy, graph=True)
    return Model(_Run(forward, graph), weights)
