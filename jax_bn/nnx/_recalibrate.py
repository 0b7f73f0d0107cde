"""Recalibration of an NNX model."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from flax import nnx

from jax_bn import _recalibration
from jax_bn.nnx._convert import batch_norm_layers, convert


def recalibrate(
    model: nnx.Module,
    batches: Iterable[Any],
    *,
    forward: Callable[[Any, Any], Any] = operator.call,
) -> None:
    """Replaces each layer's running statistics, in place, by those of all `batches` pooled.

    The batches run through a copy of the model, with batch norm in training mode and dropout off.
    So nothing else changes, and nothing at all if the stream fails. Frozen layers, and layers that
    are not called, keep their statistics. Flax's own layers are recalibrated too.

    Args:
        model: The model.
        batches: Any iterable, read once. Batches may differ in size.
        forward: `forward(model, batch)` runs the model that it is given; by default, it is
            `model(batch)`. It is compiled once for each batch shape.

    >>> from flax import nnx
    >>> from jax_bn.nnx import BatchNorm, recalibrate
    >>> model = BatchNorm(1, rngs=nnx.Rngs(0))
    >>> recalibrate(model, jnp.array([[[0.0], [2.0]], [[10.0], [12.0]]]))
    >>> print(model.mean[...], model.var[...])
    [6.] [26.]
    """
    copy = nnx.clone(model, graph=True)
    copy.eval()
    convert(copy, use_running_average=False)
    for layer in batch_norm_layers(copy):
        layer.tally = nnx.BatchStat(_recalibration.empty_tally(layer.mean[...]))
    graph, stats, *others = nnx.split(copy, nnx.BatchStat, ..., graph=True)

    def step(others: Any, stats: Any, batch: Any) -> Any:
        traced = nnx.merge(graph, stats, *others, copy=True)
        forward(traced, batch)
        return nnx.state(traced, nnx.BatchStat, graph=True)

    nnx.update(copy, _recalibration.stream(step, others, stats, batches))
    results = batch_norm_layers(copy)
    _recalibration.check_used(result.tally.get_value() for result in results)
    for layer, result in zip(batch_norm_layers(model), results, strict=True):
        for name in vars(layer).keys() & {"mean", "var", "count"}:
            getattr(layer, name).set_value(getattr(result, name)[...])
