"""Mean and variance that stay accurate however large the mean is.

`E[x²] - E[x]²` cancels when the mean is large beside the spread, and a mean rounded to float32 can
be off by more than the spread. So values are measured from a pivot, a number near the mean:
`x - pivot` is small and exact, and the mean is carried in two parts, `pivot + offset`.

`axes` are the reduced axes. A *vector* has the rank of `x`, with size 1 along them, and a mask has
the rank of `x` and broadcasts to it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_bn import _xla
from jax_bn._core.arrays import abs_square, split, stack, valid, widen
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


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def measure(x: Array, mask: Array | None, axes: Axes) -> Statistics:
    """The statistics of `x` where `mask` is true, as vectors of at least float32.

    mean = sum(x) / n
    var  = sum((x - mean) ** 2) / n
    """
    masks = () if mask is None else (mask,)
    count, pivot, offset, var = _xla.in_form(_measure, 4, widen(x), *masks, axes=axes)
    return Statistics(count.real, pivot, offset, var.real)


@measure.defjvp
def _measure_jvp(axes: Axes, primals: Any, tangents: Any) -> tuple[Statistics, Statistics]:
    """d mean = sum(dx) / n, and d var = 2 * sum((x - mean) * dx) / n."""
    (x, mask), (dx, _) = primals, tangents

    @_xla.prevent_stored_activations
    def tangent(x: Array, mask: Array | None, batch: Statistics, dx: Array) -> Statistics:
        centred, dx = valid(mask, (widen(x) - batch.pivot) - batch.offset), valid(mask, widen(dx))
        d_mean, d_square = _xla.sums(dx, centred.conj() * dx, axes=axes)
        n, zeros = jnp.maximum(batch.count, 1), batch.map(jnp.zeros_like)
        return zeros._replace(offset=d_mean / n, var=2 * d_square.real / n)

    batch = measure(x, mask, axes)
    return batch, tangent(x, mask, batch, dx)


class _Sums(NamedTuple):
    count: Array  # type: ignore[assignment]
    pivot: Array
    first: Array  # Of x - pivot.
    second: Array  # Of its square.


def _measure(form: _xla.Form, x: Array, mask: Array | None = None, *, axes: Axes) -> list[Array]:
    """Measures each part of `x` about its own pivot, so that the parts need not agree on one."""
    vector, size = _xla.vector_shape(x.shape, axes), _count(x, None, axes)
    x, axes, count = form.parts(x, mask, axes)
    if count > 1:
        axis, run = axes[0], x.shape[axes[0]] // count
        x, mask = jax.tree.map(lambda a: split(a, axis, run), (x, mask))
        parts = _sums_of(form, x, mask, tuple(a + 1 for a in axes), local=(axis + 1,))
        parts = _Sums(*form.gathered([v.astype(x.dtype) for v in parts], axis))
        parts = parts._replace(count=parts.count.real, second=parts.second.real)
        sums = lax.reduce(parts, _Sums(*(jnp.zeros((), v.dtype) for v in parts)), _added, (axis,))
        if mask is None:  # As a constant, the count spares XLA the arithmetic on it.
            sums = sums._replace(count=jnp.broadcast_to(size, sums.count.shape))
    else:
        sums = _sums_of(form, x, mask, axes, local=axes if form.devices == 1 else axes[:count])
    return [v.astype(x.dtype).reshape(vector) for v in _from_sums(*sums)]


def _sums_of(form: _xla.Form, x: Array, mask: Array | None, axes: Axes, local: Axes) -> _Sums:
    """Sums about the mean of a sample, which is taken along one of the `local` axes."""
    sample, sample_mask = form.sample(x, mask, local)
    size = _count(sample, sample_mask, axes)
    if mask is None:
        pivot = form.mean(sample, jnp.maximum(size, 1), axes)
    else:
        pivot = _xla.prevent_fma(_per(size, *form.sums([valid(sample_mask, sample)], axes)))

    deviation = valid(mask, x - pivot)
    first, second = form.sums([deviation, deviation * deviation.conj()], axes)
    return _Sums(*jnp.broadcast_arrays(_count(x, mask, axes), pivot, first, second.real))


def _added(a: _Sums, b: _Sums) -> _Sums:
    """The sums of two samples, about the weighted mean of their pivots."""
    count = a.count + b.count
    pivot = a.pivot + (b.pivot - a.pivot) * (b.count / jnp.maximum(count, 1))

    def moved(part: _Sums) -> tuple[Array, Array]:
        step = part.pivot - pivot
        first = part.first + part.count * step
        return first, part.second + (step.conj() * (part.first + first)).real

    return _Sums(count, pivot, *map(jnp.add, moved(a), moved(b)))


def _count(x: Array, mask: Array | None, axes: Axes) -> Array:
    """How many values of each feature are valid. It reads the mask alone."""
    repeats = math.prod(x.shape[a] for a in axes if mask is None or mask.shape[a] == 1)
    count = jnp.asarray(float(repeats) if isinstance(repeats, int) else repeats, x.real.dtype)
    return count if mask is None else count * mask.sum(axes, count.dtype, keepdims=True)


def pool(parts: Statistics, add_up: Callable[[Sequence[Array]], Sequence[Array]]) -> Statistics:
    """The statistics of the union of several parts. `add_up` sums arrays over the parts."""

    def weighted(values: Array) -> Array:
        return parts.count * jnp.where(parts.count > 0, values, 0)

    count, total = add_up([parts.count, weighted(parts.pivot)])
    pivot = lax.stop_gradient(_xla.prevent_fma(_per(count, total)))

    deviation = (parts.pivot - pivot) + parts.offset
    first, second = add_up([weighted(deviation), weighted(parts.var + abs_square(deviation))])
    return _from_sums(count, pivot, first, second)


def pool_along(parts: Statistics, axis: int) -> Statistics:
    """Pools the parts that lie along `axis`, and drops it."""
    pooled = pool(parts, lambda terms: [term.sum(axis, keepdims=True) for term in terms])
    return pooled.map(lambda v: jnp.squeeze(v, axis))


def pool_pair(a: Statistics, b: Statistics) -> Statistics:
    """The statistics of the union of two samples."""
    return pool_along(jax.tree.map(stack, a, b), 0)


def _from_sums(count: Array, pivot: Array, first: Array, second: Array) -> Statistics:
    """Statistics from the sums of `x - pivot` and of its square."""
    offset, mean_square = _xla.prevent_fma(_per(count, first)), _per(count, second)
    var = mean_square - abs_square(offset)

    # Move the pivot onto the mean. All that is then left of a constant feature is rounding error,
    # which 1 / sqrt(epsilon) would magnify. An overflow passes the same test, and becomes NaN.
    mean = lax.stop_gradient(pivot + offset)
    offset = (pivot - mean) + offset
    constant = var <= 32 * jnp.finfo(var.dtype).eps * mean_square
    return Statistics(count, mean, _zero_where(constant, offset), _zero_where(constant, var))


def _per(count: Array, total: Array) -> Array:
    """The average, which is 0 for no values."""
    return total / jnp.where(count > 0, count, 1)


def _zero_where(condition: Array, x: Array) -> Array:
    """Subtracts the value from itself, and leaves the derivative."""
    return x - lax.stop_gradient(jnp.where(condition, x, 0))
