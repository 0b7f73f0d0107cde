"""The running statistics: how one batch moves them. Every array has the shape of the features.

`abs(state.count)` is the number of updates taken. It is negative if the statistics were trained
before the counting began. A renorm warm-up reads its size, and the averaging reads its sign too.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jax_bn._core import rounding
from jax_bn._core.arrays import widen
from jax_bn._core.shards import sharded_like
from jax_bn._options import Options
from jax_bn._types import Moments, State

# The age that a cumulative average gives to statistics that were trained before it began.
MANY_UPDATES = 1_000_000


@jax.jit
def advance(options: Options, state: State, batch: Moments) -> State:
    """Moves `state` toward `batch`: `new = old + weight * (batch - old)`."""
    options, old, batch = lax.stop_gradient((options, state, batch))
    size, mean, var = (sharded_like(widen(v), old.var) for v in jnp.broadcast_arrays(*batch))
    usable = (size >= max(2, options.ddof + 1)) & jnp.isfinite(mean) & jnp.isfinite(var)
    if options.ddof:
        var = var * (size / jnp.maximum(size - options.ddof, 1))

    count = None if old.count is None else _counted(old)
    weight = _weight(options, count, widen(old.var).dtype)
    moves = usable & (weight > 0)

    def move(value: Array, target: Array, spoilt: Array, seed: Array | None) -> Array:
        start = widen(value)
        target = target.astype(start.dtype)
        moved = rounding.add(value, target - start, weight, seed)
        moved = jnp.where((weight == 1) | spoilt, target.astype(value.dtype), moved)
        return jnp.where(moves, moved, value)

    old = old._replace(mean=able_to_hold(old.mean, mean.dtype))
    move_mean = functools.partial(move, old.mean, mean, ~jnp.isfinite(old.mean))
    move_var = functools.partial(move, old.var, var, ~jnp.isfinite(old.var) | (old.var < 0))
    # While the count runs, it is a fresh seed at each step.
    seed = None if count is None else jnp.where(count != old.count, count, 0)
    new = State(move_mean(seed), move_var(seed), None)
    if min(old.mean.dtype.itemsize, old.var.dtype.itemsize) < 4:
        # Here most steps are less than a unit, and rounding them all up would follow the median.
        own = rounding.uniform(abs(mean - widen(old.mean)) + var)
        drawn = own + own.sum()  # A feature that is often all zeros has few seeds of its own.
        seed = drawn if seed is None else jnp.where(seed == 0, drawn, seed.astype(own.dtype))
        new = _unless_stalled(old, State(move_mean(seed), move_var(seed), None), new)

    if count is None or old.count is None:
        return new
    counts = moves | (usable & warming_up(options, old.count))
    return new._replace(count=jnp.where(counts, count, old.count))


def warming_up(options: Options, count: Array) -> Array:
    """Whether the next update is still within renorm's warm-up."""
    steps = 0 if options.renorm is None else options.renorm.warmup_steps
    return abs(count).astype(jnp.float32) < jnp.asarray(steps, jnp.float32)


def is_fresh(state: State) -> Array:
    """Which features still have the statistics that a layer starts with."""
    return (state.mean == 0) & (state.var == 1)


def trained_uncounted(state: State) -> Array:
    """Which features took updates that the count does not hold."""
    count = 0 if state.count is None else state.count
    return (count < 0) | ((count == 0) & ~is_fresh(state))


def able_to_hold(mean: Array, dtype: DTypeLike) -> Array:
    """Makes a real `mean` complex if `dtype` is, so that no imaginary part is lost."""
    if jnp.issubdtype(dtype, jnp.complexfloating) and not jnp.iscomplexobj(mean):
        return widen(mean) + 0j
    return mean


def _unless_stalled(old: State, fair: State, forced: State) -> State:
    """If a batch seeds its own rounding and nothing moves, nothing will when it comes again.

    Only then are the means forced to move, and once they have arrived, the variances.
    """
    same = functools.partial(jnp.array_equal, equal_nan=True)
    stalled = same(fair.mean, old.mean) & same(fair.var, old.var)
    arrived = stalled & same(forced.mean, old.mean)
    mean = jnp.where(stalled, forced.mean, fair.mean)
    return State(mean, jnp.where(arrived, forced.var, fair.var), None)


def _counted(state: State) -> Array:
    """The count after one more update. It stops at the last whole number that its dtype holds."""
    count = state.count
    assert count is not None
    updates = jnp.minimum(abs(count), largest_count(count.dtype) - 1) + 1
    updates = jnp.maximum(updates, abs(count))
    return jnp.where(trained_uncounted(state), -updates, updates)


def largest_count(dtype: DTypeLike) -> int:
    """The number at which a count of this dtype stops."""
    if jnp.issubdtype(dtype, jnp.integer):
        return min(jnp.iinfo(dtype).max, 2**31 - 1)
    return min(2 ** (jnp.finfo(dtype).nmant + 1), 2**31 - 1)


def _weight(options: Options, count: Array | None, dtype: DTypeLike) -> Array:
    """The share of the newest batch in the average. `count` includes that batch."""
    if options.rate is not None and not options.debias:
        return jnp.asarray(options.rate, dtype)
    assert count is not None
    t = abs(count).astype(dtype)
    if options.rate is None:
        return 1 / jnp.where(count < 0, MANY_UPDATES + t, t)
    # An exponential average of t batches, divided by the sum of its weights, 1 - momentum ** t.
    rate = jnp.asarray(options.rate, dtype)
    biased = (count > 0) & (t < largest_count(count.dtype)) & (rate > 0) & (rate < 1)
    total = -jnp.expm1(t * jnp.log1p(-jnp.where(biased, rate, 0.5)))
    return jnp.where(biased, jnp.where(t == 1, 1, rate / total), rate)
