"""Measuring a batch, about a pivot that comes from a sample of it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import zero_from_primal
from jax.typing import DTypeLike

from jax_bn._core import plain
from jax_bn._core.arrays import average, count_valid, split, valid
from jax_bn._core.statistics import Statistics, Sums, union
from jax_bn._types import Axes
from jax_bn._xla import Form, in_form, is_shared, vector_shape


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def measure(x: Array, mask: Array | None, axes: Axes, dtype: DTypeLike) -> Statistics:
    """`plain.measure`, in little more than one pass."""
    vector = valid(mask, lax.stop_gradient(x)).sum(axes, dtype, keepdims=True)  # For its type.
    like = Statistics(vector.real, vector, vector, vector.real)
    return in_form(functools.partial(_measure, axes=axes, dtype=dtype), x, mask, like=like)


@measure.defjvp
def _measure_jvp(axes: Axes, dtype: DTypeLike, primals: Any, tangents: Any) -> Any:
    """d mean = average(dx), and d var = 2 * average((x - mean) * dx)."""

    def tangent(form: Form, x: Array, mask: Array | None, batch: Statistics, dx: Array) -> Any:
        centred = valid(mask, (x.astype(dtype) - batch.pivot) - batch.offset)
        dx, n = valid(mask, dx.astype(dtype)), jnp.maximum(batch.count, 1)
        d_mean, d_square = (t.sum(axes, keepdims=True) / n for t in (dx, centred.conj() * dx))
        return d_mean, 2 * d_square.real

    batch = measure(*primals, axes, dtype)
    offset, var = in_form(tangent, *primals, batch, tangents[0], like=(batch.offset, batch.var))
    return batch, batch.map(zero_from_primal)._replace(offset=offset, var=var)


def _measure(form: Form, x: Array, mask: Array | None, axes: Axes, dtype: DTypeLike) -> Statistics:
    """Measures each part of `x` about a pivot of its own, so that the parts need not agree."""
    shape = vector_shape(x.shape, axes)
    x, axes, count = form.parts(x.astype(dtype), mask, axes)
    local = form.local(x, axes) if count or form.devices == 1 else ()
    if count <= 1:
        return _sums_of(form, x, mask, axes, local).statistics
    axis, run = axes[0], x.shape[axes[0]] // count
    x, mask = jax.tree.map(lambda a: split(a, axis, run), (x, mask))
    parts = _sums_of(form, x, mask, *(tuple(a + 1 for a in each) for each in (axes, local)))
    parts = Sums(*form.gathered(parts, axis))
    sums = lax.reduce(parts, Sums(*(jnp.zeros((), v.dtype) for v in parts)), union, (axis,))
    return sums.statistics.map(lambda v: v.reshape(shape))


def _sums_of(form: Form, x: Array, mask: Array | None, axes: Axes, local: Axes) -> Sums:
    """Sums about the mean of a sample. `local` are the axes that lie whole on each device."""
    start: Any = 0
    if local == axes and x.size:  # A mean taken from a valid value is right to the last place.
        start = _first_valid(x, mask, axes)
    sample, sample_mask = form.sample(x, mask, local)
    terms, n = valid(sample_mask, sample - start), count_valid(sample, sample_mask, axes, x.dtype)
    if mask is None and form.divides_first:
        (shift,) = form.sums([terms / jnp.maximum(n, 1)], axes)
    else:
        shift = average(form.sums([terms], axes)[0], n)
    return plain.sums_about(lax.stop_gradient(start + shift), x, mask, axes, form.sums)


def _first_valid(x: Array, mask: Array | None, axes: Axes) -> Array:
    """Each feature's first valid value. If their masks differ, its first value if valid, or 0."""
    if mask is None:
        return lax.slice(x, [0] * x.ndim, vector_shape(x.shape, axes))
    if not is_shared(mask, axes):
        return valid(_first_valid(mask, None, axes), _first_valid(x, None, axes))
    index, first = lax.argmax(mask.ravel(), 0, jnp.uint32), list[Array]()
    for size in map(jnp.uint32, reversed(mask.shape)):  # `jnp.unravel_index` is slow to compile.
        first, index = [lax.rem(index, size), *first], lax.div(index, size)
    return valid(*(lax.dynamic_slice(a, first, vector_shape(a.shape, axes)) for a in (mask, x)))
