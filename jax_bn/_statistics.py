"""Mean and variance that stay accurate however large the mean is.

`E[x²] - E[x]²` cancels when the mean is large beside the spread, and a mean rounded to float32 can
be off by more than the spread. So values are measured from a pivot, a number near the mean:
`x - pivot` is small and exact, and the mean is carried in two parts, `pivot + offset`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_bn._primitives import keep, sums
from jax_bn._types import Axes, Moments


class Statistics(NamedTuple):
    """`Moments` with the mean in two parts. Gradients flow through `offset` and `var` alone."""

    count: Array  # type: ignore[assignment]
    pivot: Array
    offset: Array
    var: Array

    @classmethod
    def of(cls, moments: Moments) -> "Statistics":
        count, mean, var = jnp.broadcast_arrays(*map(widen, moments))
        pivot = lax.stop_gradient(mean)
        return cls(count, pivot, mean - pivot, var)

    @property
    def moments(self) -> Moments:
        return Moments(self.count, self.pivot + self.offset, self.var)

    def map(self, f: Callable[[Array], Array]) -> "Statistics":
        return Statistics(*map(f, self))


def widen(x: ArrayLike) -> Array:
    """Converts to the dtype that batch norm computes in: float32, unless `x` needs more."""
    x = jnp.asarray(x)
    wide = jnp.issubdtype(x.dtype, jnp.inexact) and x.dtype.itemsize > 4
    return x.astype(x.dtype if wide else jnp.float32)


def measure(x: Array, mask: Array | None, axes: Axes) -> Statistics:
    """The statistics of `x` over `axes`, where `mask` is true."""

    def valid(values: Array) -> Array:
        return values if mask is None else jnp.where(mask, values, 0)

    constant = lax.stop_gradient(x)
    if mask is None:
        (total,) = sums(constant, axes=axes, estimate=True)
        size = math.prod(x.shape[a] for a in axes)
        count = jnp.full_like(total.real, float(size) if isinstance(size, int) else size)
    else:  # A sample might hold no valid value, so a masked pivot takes a pass of its own.
        total, count = sums(valid(constant), valid(jnp.ones_like(constant)), axes=axes)
        count = keep(count.real)
    pivot = keep(_per(count, total))

    deviation = valid(x - pivot)
    first, second = map(keep, sums(deviation, deviation * deviation.conj(), axes=axes))
    return _from_sums(count, pivot, first, second.real)


def pool(parts: Statistics, add_up: Callable[[Sequence[Array]], Sequence[Array]]) -> Statistics:
    """The statistics of the union of several parts. `add_up` sums arrays over the parts."""

    def weighted(values: Array) -> Array:
        return parts.count * jnp.where(parts.count > 0, values, 0)

    count, total = map(keep, add_up([parts.count, weighted(parts.pivot)]))
    pivot = lax.stop_gradient(_per(count, total))

    deviation = (parts.pivot - pivot) + parts.offset
    squares = parts.var + _abs_square(deviation)
    first, second = map(keep, add_up([weighted(deviation), weighted(squares)]))
    return _from_sums(count, pivot, first, second)


def pool_along(parts: Statistics, axis: int) -> Statistics:
    """Pools the parts that lie along `axis`, and drops it."""
    pooled = pool(parts, lambda terms: [term.sum(axis, keepdims=True) for term in terms])
    return pooled.map(lambda v: jnp.squeeze(v, axis))


def combine(a: Statistics, b: Statistics) -> Statistics:
    """The statistics of the union of two samples."""
    return pool_along(jax.tree.map(stack, a, b), 0)


def stack(*arrays: Array) -> Array:
    """`jnp.stack`, for arrays that may differ in dtype or sharding, as far as addition allows."""
    index = jnp.arange(len(arrays)).reshape(-1, *[1] * arrays[0].ndim)
    return functools.reduce(
        jnp.add, (jnp.where(index == i, a[None], 0) for i, a in enumerate(arrays))
    )


def _from_sums(count: Array, pivot: Array, first: Array, second: Array) -> Statistics:
    """Statistics from the sums of `x - pivot` and of its square."""
    offset, mean_square = _per(count, first), _per(count, second)
    var = mean_square - _abs_square(offset)

    # Move the pivot onto the mean. All that is then left of a constant feature is rounding error,
    # which 1 / sqrt(epsilon) would magnify.
    mean = lax.stop_gradient(pivot + offset)
    offset = (pivot - mean) + offset
    constant = var < 32 * jnp.finfo(var.dtype).eps * mean_square
    return Statistics(count, mean, _zero_where(constant, offset), _zero_where(constant, var))


def _per(count: Array, total: Array) -> Array:
    average = total / jnp.where(count > 0, count, 1)
    # An overflow becomes NaN, and so shows in the output. The select also forces rounding: XLA
    # copies this arithmetic into each kernel that uses it, and if some copies fused with the next
    # addition, the kernels would disagree on the pivot.
    return jnp.where(jnp.isfinite(average), average, average * 0)


def _abs_square(x: Array) -> Array:
    return (x * x.conj()).real


def _zero_where(condition: Array, x: Array) -> Array:
    """Zeroes the value and leaves the derivative."""
    return x - lax.stop_gradient(jnp.where(condition, x, 0))
