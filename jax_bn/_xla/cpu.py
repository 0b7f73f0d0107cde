"""The form for a CPU."""

import collections
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jax_bn._types import Axes
from jax_bn._xla.forms import (
    SLABS,
    Form,
    at_least,
    merge_neighbours,
    one_reduce,
    vector_shape,
)


class Cpu(Form):
    small = 2**12

    #: The number of elements from which slabs and stored vectors pay.
    medium = 2**15

    def sums(self, terms: Sequence[Array], axes: Axes) -> Sequence[Array]:
        if axes and self._is_tuned(terms[0].shape):
            return prevent_separate_passes(terms, axes)
        return super().sums(terms, axes)

    def cotangent_sums(self, terms: Sequence[Array], axes: Axes) -> Sequence[Array]:
        return self.stored(self.sums(terms, axes), terms[0].shape)

    def stored(self, vectors: Sequence[Array], shape: Sequence[int]) -> Sequence[Array]:
        return prevent_recomputed_vectors(vectors) if self._is_tuned(shape) else vectors

    def stored_cotangent(self, g: Array) -> Array:
        """XLA would compute it inside each pass, however costly that is."""
        return lax.optimization_barrier(g) if self._is_tuned(g.shape) else g

    def stored_if_small(self, x: Array) -> Array:
        """XLA splits a pass with much arithmetic among threads, which take longer to wake."""
        small = self.devices == 1 and not at_least(self.medium, x.shape)
        return lax.optimization_barrier(x) if small else x

    def _is_tuned(self, shape: Sequence[int]) -> bool:
        return self.devices == 1 and at_least(self.medium, shape)


def prevent_separate_passes(terms: Sequence[Array], axes: Axes) -> Sequence[Array]:
    """Sums the terms over `axes`, which stay at size 1, reading their inputs once.

    Each ordinary sum is a library call of its own, and a slice, mask or ReLU before it is first
    written out to memory. One reduce of several operands takes all of that in, but is vectorised
    only if its loop is short enough to unroll. So the rows are cut into a few slabs, one such
    reduce adds the slabs elementwise, and ordinary sums finish the little that is left.
    """
    shape = terms[0].shape
    merged, reduced = merge_neighbours(shape, axes)
    totals = _sums_by_slabs([term.reshape(merged) for term in terms], reduced)
    return [total.reshape(vector_shape(shape, axes)) for total in totals]


def _sums_by_slabs(terms: Sequence[Array], axes: Axes) -> Sequence[Array]:
    shape = terms[0].shape
    axis = next((a for a in axes if shape[a] >= SLABS), max(axes, key=shape.__getitem__))
    rows = shape[axis]
    slabs = min(SLABS, rows)
    even = rows - rows % slabs

    cut = (*shape[:axis], slabs, even // slabs, *shape[axis + 1 :])
    stacks = [lax.slice_in_dim(term, 0, even, axis=axis).reshape(cut) for term in terms]
    if len(stacks) == 1 and axis == 0 and slabs % 2 == 0:  # Its halves make two operands.
        added = [lax.add(*one_reduce(jnp.split(stacks[0], 2, axis), (axis,)))]
    else:
        added = list(one_reduce(stacks, (axis,)))
    totals = [slab.sum(axes) for slab in added]
    if even < rows:
        rest = [lax.slice_in_dim(term, even, rows, axis=axis) for term in terms]
        totals = list(map(lax.add, totals, _sums_by_slabs(rest, axes)))
    return totals


def prevent_recomputed_vectors(vectors: Sequence[Array]) -> Sequence[Array]:
    """The same vectors, computed together and stored.

    XLA fuses the arithmetic behind a vector into the loop over the activation, and so repeats it
    for every element; or it pulls that loop into the library call that made the vector, and writes
    out each broadcast. It also compiles a kernel for each vector. It does none of that across a
    reduce of several operands, so here each vector is added to a row of zeros. (JAX 0.10 drops an
    `optimization_barrier` before it fuses.)
    """
    kinds = [(v.shape, v.dtype) for v in vectors]  # One reduce takes one kind.
    padded = collections.defaultdict(list)
    for kind, v in zip(kinds, vectors, strict=True):
        widths = [(0, 1, 0)] + [(0, 0, 0)] * v.ndim
        padded[kind].append(lax.pad(v[None], jnp.zeros((), v.dtype), widths))
    stored = {kind: iter(one_reduce(group, (0,))) for kind, group in padded.items()}
    return [next(stored[kind]) for kind in kinds]
