"""Recalibration, apart from Flax: exact statistics over a stream of batches.

A layer that finds a `tally` among its variables adds each batch to it, and takes its running
statistics from the tally. As a variable, the tally follows the layer through `scan`, `vmap` and
repeated calls.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_bn import _checks as check
from jax_bn import _jitted, _layer
from jax_bn._devices import Shards, sharded_like
from jax_bn._functions import update
from jax_bn._statistics import Statistics, combine, widen
from jax_bn._types import Params, State

T = TypeVar("T")


def empty_tally(mean: Array) -> Statistics:
    zero = jnp.zeros_like(widen(mean))
    return Statistics(zero.real, zero, zero, zero.real)


def call(
    layer: Any,
    x: Array,
    params: Params,
    state: State,
    tally: Statistics,
    *,
    training: bool | Array,
    mask: ArrayLike | None,
    dtype: DTypeLike,
) -> tuple[Array, State, Statistics]:
    """A layer's call during recalibration: the output, the new state and the new tally."""
    # Renorm would pass the stale statistics on to the layers that follow.
    y, _ = _layer.call(
        layer, x, params, state, training=training, mask=mask, dtype=dtype, renorm=None
    )
    shards = Shards.of(layer.axis_name, layer.axis_index_groups)
    batch = _jitted.statistics(check.as_axes(layer.axis), shards, x, mask)
    usable = training & jnp.isfinite(batch.pivot) & jnp.isfinite(batch.var)
    pooled = combine(tally, batch.map(lambda v: jnp.where(usable, v, 0)))
    tally = jax.tree.map(sharded_like, pooled, tally)

    new = update(state, tally.moments, momentum=0.0, debias=False, ddof=layer.ddof)
    if state.count is not None and new.count is not None:
        # A count of 0 would let the next debiased step overwrite the result.
        new = new._replace(count=jnp.where(state.count > 0, state.count, new.count))
    return y, new, tally


def stream(step: Callable[[Any, T, Any], T], fixed: Any, carry: T, batches: Iterable[Any]) -> T:
    """Folds `step(fixed, carry, batch)` over the batches, compiling once for each shape."""
    step, empty = jax.jit(step), True
    for batch in batches:
        # Waiting keeps a fast iterator from queueing batches on the device without bound.
        carry, empty = step(fixed, jax.block_until_ready(carry), batch), False
    if empty:
        raise ValueError("batches is empty; expected at least one batch to recalibrate on.")
    return jax.block_until_ready(carry)


def check_used(tallies: Iterable[Statistics]) -> None:
    if not any(tally.count.any() for tally in tallies):
        raise ValueError(
            "No batch norm layer saw a valid value; expected a forward pass that runs at least "
            "one unfrozen jax_bn layer in training mode, on finite input."
        )
