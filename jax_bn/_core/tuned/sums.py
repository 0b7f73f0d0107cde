"""Measuring a batch, about a pivot that comes from a sample of it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import zero_from_primal
from jax.typing import DTypeLike

from jax_bn._core import plain
from jax_bn._core.arrays import average, count_valid, map_bits, split, valid
from jax_bn._core.statistics import Statistics, Sums, union
from jax_bn._types import Axes
from jax_bn._xla import Form, in_form, vector_shape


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
    """Sums about the mean of a sample. `local` are the axes that lie whole on each device.

    A nearly constant feature needs that mean to the last place, which a plain sum does not give.
    """
    sample, sample_mask = form.sample(x, mask, local)
    n = count_valid(sample, sample_mask, axes, x.dtype)

    def means(terms: Sequence[Array]) -> Sequence[Array]:
        if mask is None and form.divides_first:
            return form.sums([term / jnp.maximum(n, 1) for term in terms], axes)
        return [average(total, n) for total in form.sums(terms, axes)]

    if mask is None and local == axes and x.size:
        first = lax.slice(x, [0] * x.ndim, vector_shape(x.shape, axes))
        pivot = first + means([sample - first])[0]
    elif form.affords_remainders:  # The first value may be padding, or on another device.
        pivot = _mean_from_remainders(valid(sample_mask, sample), means)
    else:
        (pivot,) = means([valid(sample_mask, sample)])
    return plain.sums_about(lax.stop_gradient(pivot), x, mask, axes, form.sums)


def _mean_from_remainders(x: Array, means: Callable[..., Sequence[Array]]) -> Array:
    """The mean: to the last place if the values are that close, and else to four deviations.

    Close values round to the same point of a grid, and their remainders are small enough to average
    accurately. They may straddle a border between two points, but not on two grids at once.
    """
    if jnp.iscomplexobj(x):
        return lax.complex(*(_mean_from_remainders(part, means) for part in (x.real, x.imag)))

    def rounded(v: Array, dropped: int) -> Array:
        """`lax.reduce_precision`, in a quarter of its operations."""
        return map_bits(lambda bits: (bits + (1 << dropped - 1)) & -(1 << dropped), v)

    rough, fine, coarse = means([x, x - rounded(x, 9), x - rounded(x, 10)])
    clear_of_border = rounded(rough, 8) == rounded(rough, 9)
    return jnp.where(clear_of_border, rounded(rough, 9) + fine, rounded(rough, 10) + coarse)
