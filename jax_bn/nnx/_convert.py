"""Turning the Flax layers of an existing NNX model into ours."""

import functools
from typing import Any

from flax import nnx

from jax_bn import _checks as check
from jax_bn.nnx._module import BatchNorm, add_count

_ADDED = {"ddof": 0, "group_size": None, "renorm": None, "debias": False, "frozen": False}
_INHERITED = (
    "use_running_average",
    "momentum",
    "epsilon",
    "dtype",
    "axis_name",
    "axis_index_groups",
)


def convert(model: Any, **options: Any) -> None:
    """Makes every `flax.nnx.BatchNorm` in `model` a `jax_bn.nnx.BatchNorm`, in place.

    The layers stay the same objects, so values, modes, metadata and sharing are all kept.

    Args:
        model: An NNX module, which may itself be the layer.
        **options: Set on every batch norm layer, ours included: `ddof`, `group_size`, `renorm`,
            `debias`, `frozen`, `use_running_average`, `momentum`, `epsilon`, `dtype`, `axis_name`
            and `axis_index_groups`.

    >>> from flax import nnx
    >>> from jax_bn.nnx import BatchNorm, convert
    >>> model = nnx.Sequential(nnx.BatchNorm(4, rngs=nnx.Rngs(0)))
    >>> convert(model, frozen=True)
    >>> type(model.layers[0]) is BatchNorm, model.layers[0].frozen
    (True, True)
    """
    if unknown := options.keys() - {*_ADDED, *_INHERITED}:
        raise TypeError(f"Unknown options {sorted(unknown)}; expected {[*_ADDED, *_INHERITED]}.")
    check.options(**_ADDED | options)
    for layer in batch_norm_layers(model):
        settings = options
        if not isinstance(layer, BatchNorm):
            object.__setattr__(layer, "__class__", _converted(layer.__class__))
            settings = _ADDED | options
        for name, value in settings.items():
            setattr(layer, name, value)
        add_count(layer)


def batch_norm_layers(model: Any) -> list[Any]:
    """Every batch norm layer in `model`, Flax's or ours, once each, in a fixed order."""
    return [
        node for _, node in nnx.iter_graph(model, graph=True) if isinstance(node, nnx.BatchNorm)
    ]


@functools.cache
def _converted(cls: type) -> type:
    """A user's subclass keeps its own methods, and its `super()` becomes our layer."""
    return BatchNorm if cls is nnx.BatchNorm else type(cls)(cls.__name__, (cls, BatchNorm), {})
