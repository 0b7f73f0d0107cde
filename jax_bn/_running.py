"""The running statistics: how one batch moves them."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_bn._devices import sharded_like
from jax_bn._statistics import widen
from jax_bn._types import Moments, State

# Enough updates for debiasing to have died away at any usual momentum.
_MANY_UPDATES = 1_000_000


def advance(
    state: State, batch: Moments, *, rate: ArrayLike | None, debias: bool, ddof: int
) -> State:
    """Moves `state` toward `batch`. `rate` is `1 - momentum`, or `None` for a plain average."""
    old, batch = lax.stop_gradient((state, batch))
    size, mean, var = (sharded_like(widen(v), old.var) for v in jnp.broadcast_arrays(*batch))
    if ddof:
        var = var * (size / (size - ddof))
    usable = (size >= 2) & (size > ddof) & jnp.isfinite(mean) & jnp.isfinite(var)
    weight = _weight(old.count, rate, debias, var)

    def move(value: Array, target: Array) -> Array:
        start = widen(value)
        moved = jnp.where(weight == 1, target, start + weight * (target - start))
        return jnp.where(usable, moved, start).astype(value.dtype)

    count = None if old.count is None else old.count + usable.astype(old.count.dtype)
    return State(move(able_to_hold(old.mean, mean.dtype), mean), move(old.var, var), count)


def able_to_hold(mean: Array, dtype: DTypeLike) -> Array:
    """Makes a real `mean` complex if `dtype` is, so that no imaginary part is lost."""
    if jnp.issubdtype(dtype, jnp.complexfloating) and not jnp.iscomplexobj(mean):
        return mean.astype(jnp.promote_types(mean.dtype, jnp.complex64))
    return mean


def presumed_count(mean: Array, var: Array) -> Array:
    """A count for statistics that came without one, such that debiasing does not discard them."""
    fresh = (mean == 0) & (var == 1)
    return jnp.where(fresh, 0, _MANY_UPDATES).astype(jnp.int32)


def _weight(count: Array | None, rate: ArrayLike | None, debias: bool, like: Array) -> ArrayLike:
    """The share of the newest batch in the average."""
    if rate is not None and not debias:
        return rate
    assert count is not None
    t = count.astype(like.dtype) + 1
    if rate is None:
        return 1 / t
    # An exponential average of t batches, divided by the sum of its weights, 1 - momentum ** t.
    total = -jnp.expm1(t * jnp.log1p(-jnp.asarray(rate)))
    return jnp.where((t == 1) | (total == 0), 1 / t, rate / total)
