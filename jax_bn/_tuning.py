"""What XLA needs in order to be fast. Every such rule is here, with its reason.

GPUs and TPUs, and arrays sharded over devices, get ordinary sums: XLA merges sums of one input
into one pass, fuses their producers, and knows how to partition them.

On a CPU it does not. Each ordinary sum is a library call of its own, and a mask or ReLU before it
is first written out to memory. One `lax.reduce` of several operands takes all of that in, but is
vectorised only if its loop is short enough to unroll. So the rows are cut into a few slabs, one
such reduce adds the slabs elementwise, and ordinary sums finish the little that is left.

`cpu` and `whole` are known at lowering. A `whole` array lies on one device: slicing or reshaping
any other would move activations between devices.
"""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_bn._types import Axes

# Below this many elements, time goes to launching kernels, and the plainest form has the fewest.
_SMALL = 2**15

# Slab counts, best first; one that divides the rows saves a kernel for the remainder. Fewer slabs
# leave more to finish. More outnumber the ways of the L1 cache, and past 16 may not be unrolled.
_SLABS = (8, 7, 9, 10, 6, 11, 12, 5, 13)

# An estimate reads one row in this many. The mean of any 1/k of the values lies within sqrt(k)
# standard deviations of the true mean, so as a pivot it costs the variance log2(k) bits at worst.
_SAMPLING = 16


def is_large(shape: Sequence[int]) -> bool:
    return not any(map(jax.export.is_symbolic_dim, shape)) and math.prod(shape) >= _SMALL


def sums(*terms: Array, axes: Axes, estimate: bool, cpu: bool, whole: bool) -> list[Array]:
    """Sums each term over `axes`, which stay at size 1."""
    shape = terms[0].shape
    if not (whole and axes and is_large(shape) and (estimate or cpu)):
        return [term.sum(axes, keepdims=True) for term in terms]

    merged, reduced = _merge_neighbours(shape, axes)
    rows = [term.reshape(merged) for term in terms]
    totals = [_sampled_sum(r, reduced) for r in rows] if estimate else _slab_sums(rows, reduced)
    kept = [1 if i in axes else n for i, n in enumerate(shape)]
    return [total.reshape(kept) for total in totals]


def settle(*vectors: Array, cpu: bool, whole: bool) -> Sequence[Array]:
    """The same vectors, computed once and stored.

    On a CPU, XLA fuses the arithmetic behind a vector into the loop over the activation, and so
    repeats it for every element. It fuses no reduce into that loop, so here each vector becomes
    the sum of its two halves. (JAX 0.10 drops an `optimization_barrier` before it fuses.)

    The learned scale is best left out: at 24 features, a loop without that one multiplication is
    short enough to be unrolled and vectorised along the wrong axis, and takes three times as long.
    """
    if not (cpu and whole) or len({v.shape for v in vectors}) > 1:
        return vectors
    return _one_pass([lax.broadcast(v / 2, (2,)) for v in vectors], (0,))


def _merge_neighbours(shape: Sequence[int], axes: Axes) -> tuple[list[int], Axes]:
    """Merges adjacent axes that are both reduced or both kept. Returns the shape and the axes."""
    runs = itertools.groupby(enumerate(shape), lambda item: item[0] in axes)
    merged = [(math.prod(n for _, n in run), reduced) for reduced, run in runs]
    return [n for n, _ in merged], tuple(i for i, (_, reduced) in enumerate(merged) if reduced)


def _rows_axis(shape: Sequence[int], axes: Axes) -> int:
    """The axis to cut: the outermost that is long enough, which keeps the pieces contiguous."""
    return next((a for a in axes if shape[a] >= _SLABS[0]), max(axes, key=shape.__getitem__))


def _sampled_sum(x: Array, axes: Axes) -> Array:
    axis = _rows_axis(x.shape, axes)
    n = x.shape[axis]
    taken = math.ceil(n / _SAMPLING)
    start = (n - taken) // 2  # The middle is nearest the mean if the rows are sorted.
    return lax.slice_in_dim(x, start, start + taken, axis=axis).sum(axes) * (n / taken)


def _slab_sums(terms: Sequence[Array], axes: Axes) -> Sequence[Array]:
    shape = terms[0].shape
    axis = _rows_axis(shape, axes)
    n = shape[axis]
    slabs = next((k for k in _SLABS if n % k == 0), min(_SLABS[0], n))
    even = n - n % slabs

    cut = (*shape[:axis], slabs, even // slabs, *shape[axis + 1 :])
    added = _one_pass(
        [lax.slice_in_dim(t, 0, even, axis=axis).reshape(cut) for t in terms], (axis,)
    )
    totals = [slab.sum(axes) for slab in added]
    if even < n:
        rest = _slab_sums([lax.slice_in_dim(t, even, n, axis=axis) for t in terms], axes)
        totals = list(map(lax.add, totals, rest))
    return totals


def _one_pass(terms: Sequence[Array], axes: Axes) -> Sequence[Array]:
    zeros = [jnp.zeros((), term.dtype) for term in terms]
    return lax.reduce(list(terms), zeros, lambda a, b: list(map(lax.add, a, b)), axes)
