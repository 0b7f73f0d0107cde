"""Small operations on arrays, and the dtypes that batch norm computes in."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_bn._types import Axes


def working_dtype(*dtypes: DTypeLike) -> np.dtype:
    """The dtype to compute in: float32, unless one of `dtypes` needs more."""
    strong = (np.dtype(d) for d in dtypes if d is not float)  # JAX's promotion ignores it too.
    wide = (d for d in strong if d.kind in "fc" and d.itemsize > 4)
    return jax.dtypes.canonicalize_dtype(np.result_type(np.float32, *wide))


def widen(x: ArrayLike) -> Array:
    """`x` in its working dtype."""
    x = jnp.asarray(x)
    return x.astype(working_dtype(x.dtype))


def inexact(x: Array) -> Array:
    """`x` in a dtype that has tangents. A narrow float stays narrow, and so is stored narrow."""
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else widen(x)


def valid(mask: Array | None, x: Array) -> Array:
    """`x` where `mask` is true, and 0 elsewhere."""
    return x if mask is None else jnp.where(mask, x, 0)


def count_valid(x: Array, mask: Array | None, axes: Axes, dtype: DTypeLike) -> Array:
    """How many values of each feature are valid, as real numbers. It reads the mask alone."""
    repeats = math.prod(x.shape[a] for a in axes if mask is None or mask.shape[a] == 1)
    n = jnp.asarray(float(repeats) if isinstance(repeats, int) else repeats, jnp.finfo(dtype).dtype)
    return n if mask is None else n * mask.sum(axes, n.dtype, keepdims=True)


def average(total: Array, count: Array) -> Array:
    """`total / count`, which is 0 for no values, and NaN if the total has overflowed.

    The select also has the quotient rounded before it is used. If only some of its uses fused it
    with the addition that follows, it would have two values.
    """
    quotient = total / jnp.where(count > 0, count, 1)
    return jnp.where(jnp.isfinite(quotient), quotient, quotient * 0)


def abs_square(x: Array) -> Array:
    return (x * x.conj()).real


def map_bits(f: Callable[[Array], Array], x: Array) -> Array:
    """Applies `f` to the bits of the real `x`, as signed integers."""
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"int{jnp.finfo(x.dtype).bits}"))
    return lax.bitcast_convert_type(f(bits), x.dtype)


def broadcast_like(x: Array, like: Array) -> Array:
    """`x` with the shape and the sharding of `like`."""
    return x + jnp.where(False, like, 0)  # `zeros_like` may drop the sharding.


def split(x: Array, axis: int, run: int) -> Array:
    """Splits `axis` in two: which run, and where in the run. An axis of size 1 still broadcasts."""
    if x.shape[axis] == 1:
        return jnp.expand_dims(x, axis)
    return x.reshape(*x.shape[:axis], x.shape[axis] // run, run, *x.shape[axis + 1 :])
