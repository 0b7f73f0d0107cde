"""The form for a GPU."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jax_bn._shards import MOST_TO_GATHER
from jax_bn._types import Axes
from jax_bn._xla.forms import (
    Form,
    at_least,
    merge_neighbours,
    one_reduce,
    vector_shape,
)

# A run is the rows that one block of threads adds up. Long runs leave fewer partial sums to write
# out, but an array must yield enough of them to keep every core busy.
_LONGEST_RUN = 128
_SHORTEST_RUN = 16
_ENOUGH_SUMS = 2**15


class Gpu(Form):
    divides_first = True

    @property
    def affords_remainders(self) -> bool:
        """Across GPUs they take four kernels more, and under a mask a pass over all of `x`."""
        return self.devices in (None, 1)

    def sums(self, terms: Sequence[Array], axes: Axes) -> Sequence[Array]:
        """A pair is one reduce of two operands, so that one kernel finishes both sums.

        Across devices it is one collective too, which gathers each device's sums.
        """
        if len(terms) != 2 or not self._is_tuned(axes):
            return super().sums(terms, axes)
        vector = vector_shape(terms[0].shape, axes)
        return [total.reshape(vector) for total in one_reduce(terms, axes)]

    def cotangent_sums(self, terms: Sequence[Array], axes: Axes) -> Sequence[Array]:
        if self.devices is None:
            return super().sums(terms, axes)
        x, terms = terms[0], prevent_reread_cotangent(terms)
        vector = vector_shape(x.shape, axes)
        if self._is_tuned(axes) and at_least(self.small, x.shape) and x.ndim - 1 not in axes:
            if self.devices == 1:
                merged, axes = merge_neighbours(x.shape, axes)
                terms = [term.reshape(merged) for term in terms]
            terms = prevent_stored_terms(terms, axes[0], self.shares(terms[0], axes))
        return [total.reshape(vector) for total in self.sums(terms, axes)]

    def parts(self, x: Array, mask: Array | None, axes: Axes) -> tuple[Array, Axes, int]:
        """Short runs, whose pivots take one kernel where the mean of a large sample takes two."""
        if self.devices == 1 and mask is None and at_least(self.small, x.shape):
            merged, reduced = merge_neighbours(x.shape, axes)
            longest = _longest_run(x.size)  # Much shorter parts would cost more than they save.
            run = _run(merged[0], longest // 2, longest)
            if reduced == (0,) and len(merged) == 2 and 0 < run < merged[0]:
                return x.reshape(merged), reduced, merged[0] // run
        return super().parts(x, mask, axes)

    def gathered(self, parts: Sequence[Array], axis: int) -> Sequence[Array]:
        """XLA combines its gathers on a GPU, where packing the parts would only add kernels."""
        return parts

    def _is_tuned(self, axes: Axes) -> bool:
        return bool(axes) and self.devices is not None and self.devices <= MOST_TO_GATHER


def _longest_run(size: int) -> int:
    return min(max(size // _ENOUGH_SUMS, 2 * _SHORTEST_RUN), _LONGEST_RUN)


def _run(rows: int, shortest: int, longest: int) -> int:
    return next((n for n in range(longest, shortest - 1, -1) if rows % n == 0), 0)


def prevent_stored_terms(terms: Sequence[Array], axis: int, shares: int) -> Sequence[Array]:
    """Adds up short runs along `axis`, each within one of its `shares`.

    Long columns keep few threads busy, so XLA would rather compute the terms in a kernel of their
    own and write them out. It fuses them into a reduce over short ones.
    """
    shape, size = terms[0].shape, terms[0].size
    run = shares and _run(shape[axis] // shares, _SHORTEST_RUN, _longest_run(size // shares))
    if not run or size <= _LONGEST_RUN * shape[-1]:
        return terms
    cut = (*shape[:axis], shape[axis] // run, run, *shape[axis + 1 :])
    return one_reduce([term.reshape(cut) for term in terms], (axis + 1,))


def prevent_reread_cotangent(terms: Sequence[Array]) -> Sequence[Array]:
    """The same terms, written so that both depend on every array that either one reads.

    After a residual sum, a kernel writes the cotangent out, and could take its sums on the way.
    XLA's cost model counts a read for each term that uses an array, and so sees no gain in that
    unless `x` is counted twice as well. NaN plus anything is NaN, so no value changes.
    """
    product, *others = terms
    return product, *(jnp.where(jnp.isnan(term), term + product, term) for term in others)
