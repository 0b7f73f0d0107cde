"""How the sums are taken. All that XLA needs to be fast is here, each rule with its reason.

GPUs and TPUs, and arrays that are sharded over devices, get ordinary sums: XLA merges sums of the
same input into one pass, fuses their producers, and knows how to partition them.

On a CPU it does not. Each ordinary sum is a library call of its own, and a product, mask or ReLU
before it is first written out to memory. One `lax.reduce` of several operands takes them all in,
but is vectorised only if its loop is short enough to unroll. So the rows are cut into a few
slabs, the slabs are added elementwise in one such reduce, and ordinary sums finish what is left.
"""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_bn._types import Axes

O = dict(K=16, small=0, samp=2**16, fin=0)

# An estimate reads one row in this many. The mean of any 1/k of the values lies within sqrt(k)
# standard deviations of the true mean, so as a pivot it costs the variance log2(k) bits at worst.
_SAMPLING = 16


def sums(*terms: Array, axes: Axes, estimate: bool, cpu: bool, whole: bool) -> list[Array]:
    """Sums each term over `axes`, which stay at size 1. `whole` arrays lie on one device."""
    shape = terms[0].shape
    # Slicing or reshaping a sharded axis would move activations between devices.
    if not (whole and axes) or any(map(jax.export.is_symbolic_dim, shape)) or 0 in shape:
        return [term.sum(axes, keepdims=True) for term in terms]

    merged, reduced = _merge_neighbours(shape, axes)
    rows = [term.reshape(merged) for term in terms]
    if estimate:
        totals = [_sampled_sum(term, reduced) for term in rows]
    elif cpu:
        totals = _slab_sums(rows, reduced)
    else:
        return [term.sum(axes, keepdims=True) for term in terms]
    return [total.reshape([1 if i in axes else n for i, n in enumerate(shape)]) for total in totals]


def _merge_neighbours(shape: Sequence[int], axes: Axes) -> tuple[list[int], Axes]:
    """Merges adjacent axes that are both reduced or both kept. Returns the shape and the axes."""
    runs = itertools.groupby(enumerate(shape), lambda item: item[0] in axes)
    merged = [(math.prod(n for _, n in run), is_reduced) for is_reduced, run in runs]
    return [n for n, _ in merged], tuple(
        i for i, (_, is_reduced) in enumerate(merged) if is_reduced
    )


def _sampled_sum(x: Array, axes: Axes) -> Array:
    if x.size < O["samp"]:
        return x.sum(axes)
    n = x.shape[axes[0]]
    taken = -(-n // _SAMPLING)
    start = (n - taken) // 2
    return lax.slice_in_dim(x, start, start + taken, axis=axes[0]).sum(axes) * (n / taken)


def _slab_sums(terms: Sequence[Array], axes: Axes) -> list[Array]:
    shape, axis = terms[0].shape, axes[0]
    n = shape[axis]
    slabs = min(O["K"], n)
    body = n - n % slabs
    cut = (*shape[:axis], slabs, body // slabs, *shape[axis + 1 :])
    partial = _one_pass(
        [lax.slice_in_dim(t, 0, body, axis=axis).reshape(cut) for t in terms], (axis,)
    )
    totals = [p.sum(axes) for p in partial]
    if body < n:
        rest = _one_pass([lax.slice_in_dim(t, body, n, axis=axis) for t in terms], axes)
        totals = list(map(lax.add, totals, rest))
    return totals


def _one_pass(terms: Sequence[Array], axes: Axes) -> Sequence[Array]:
    zeros = [jnp.zeros((), term.dtype) for term in terms]
    return lax.reduce(list(terms), zeros, lambda a, b: list(map(lax.add, a, b)), axes)
