"""How a pass over an activation is written for the compiler: the ordinary form suits a TPU."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_bn._shards import MOST_TO_GATHER
from jax_bn._types import Axes

# The mean of any 1/k of the values lies within sqrt(k) deviations of the mean of all of them, so as
# a pivot it costs the variance log2(k) bits at worst.
_SAMPLING = 16
_LONG = 8  # One row of an axis this long is a small enough sample.

#: How many slices of the rows a CPU adds at once. Fewer leave more to finish, and more may not be
#: unrolled.
SLABS = 16


@dataclasses.dataclass(frozen=True)
class Form:
    """Ordinary sums and broadcasts. A subclass overrides what its platform compiles badly.

    Attributes:
        devices: How many devices an activation may be split over, or `None` if that is not known.
            Slicing or merging an axis that is split would move activations between devices.
    """

    devices: int | None

    #: Below this many elements, time goes to launching kernels, and the plainest form has fewest.
    small = 2**15

    #: Dividing a mean's terms saves a kernel, but then JAX 0.10 adds them one by one on a CPU.
    divides_first = False

    @property
    def affords_remainders(self) -> bool:
        """Whether a pivot can afford two more sums, which make it right to the last place."""
        return True

    def sums(self, terms: Sequence[Array], axes: Axes) -> Sequence[Array]:
        """Sums each activation over `axes`, which stay at size 1."""
        return [term.sum(axes, keepdims=True) for term in terms]

    def cotangent_sums(self, terms: Sequence[Array], axes: Axes) -> Sequence[Array]:
        """The two `sums` of a backward pass: of a product with the cotangent, and of itself."""
        return self.sums(terms, axes)

    def gathered(self, parts: Sequence[Array], axis: int) -> Sequence[Array]:
        """The same parts, which lie along `axis`, on every device.

        Left alone, XLA gathers each array by itself. Summing a diagonal matrix of them all takes
        one collective.
        """
        packed = jnp.expand_dims(jnp.stack(parts), axis + 2)
        shape = [1] * packed.ndim
        shape[axis + 1] = shape[axis + 2] = size = packed.shape[axis + 1]
        packed = jnp.where(jnp.eye(size, dtype=bool).reshape(shape), packed, 0).sum(axis + 1)
        pairs = zip(parts, jnp.unstack(packed), strict=True)
        return [every if jnp.iscomplexobj(own) else every.real for own, every in pairs]

    def stored(self, vectors: Sequence[Array], shape: Sequence[int]) -> Sequence[Array]:
        """The same vectors, which are about to be broadcast to `shape`."""
        return vectors

    def stored_cotangent(self, g: Array) -> Array:
        """The same cotangent, which two passes will read."""
        return g

    def stored_if_small(self, x: Array) -> Array:
        """The same activation, which two passes will read."""
        return x

    def shares(self, x: Array, axes: Axes) -> int:
        """Into how many equal runs to cut the first of `axes`, such that no run spans devices.

        0 if there is no such cut, or if the runs' sums would not be worth gathering.
        """
        sharding = jax.typeof(x).sharding
        if self.devices is None or not axes or any(map(jax.export.is_symbolic_dim, x.shape)):
            return 0
        size, shares = x.shape[axes[0]], self.devices
        if sharding.mesh.explicit_axes:
            if sharding.mesh.auto_axes or any(sharding.spec[a] for a in axes[1:]):
                return 0
            shares = size // max(sharding.shard_shape(x.shape)[axes[0]], 1)
        return shares if size and size % shares == 0 and shares <= MOST_TO_GATHER else 0

    def parts(self, x: Array, mask: Array | None, axes: Axes) -> tuple[Array, Axes, int]:
        """`x` and `axes`, perhaps reshaped, and how many parts to measure apart, as in `shares`."""
        return x, axes, self.shares(x, axes)

    def local(self, x: Array, axes: Axes) -> Axes:
        """Those of `axes` along which one of the `parts` is known to lie whole on a device."""
        known = self.devices == 1 or jax.typeof(x).sharding.mesh.explicit_axes
        return tuple(a for a in axes if known or a == axes[0] or x.shape[a] == 1)

    def sample(self, x: Array, mask: Array | None, axes: Axes) -> tuple[Array, Array | None]:
        """A slice of `x` and of its mask that holds at least 1/16 of each feature's valid values.

        `axes` are the reduced axes that lie whole on each device.
        """
        if not (axes and at_least(self.small, x.shape)):
            return x, mask
        # The outermost axis that is long enough keeps the slice contiguous.
        axis = next((a for a in axes if x.shape[a] >= _LONG), max(axes, key=x.shape.__getitem__))
        rows = math.ceil(x.shape[axis] / _SAMPLING)
        if rows > 4 * SLABS:  # A few more rows leave no remainder to add up apart.
            rows += -rows % SLABS
        if mask is None or mask.shape[axis] == 1:
            start = (x.shape[axis] - rows) // 2  # The middle is nearest the mean of sorted rows.
            return lax.slice_in_dim(x, start, start + rows, axis=axis), mask
        if any(size > 1 for a, size in enumerate(mask.shape) if a not in axes):
            return x, mask  # Features differ in where their valid values are.
        first = _fullest(mask, axis, rows)
        x, mask = (lax.dynamic_slice_in_dim(a, first, rows, axis) for a in (x, mask))
        return x, mask


def _fullest(mask: Array, axis: int, rows: int) -> Array:
    """Where to start, along `axis`, a window of `rows` that has its fair share of valid values."""
    counts = mask.sum([a for a in range(mask.ndim) if a != axis], dtype=jnp.int32)
    windows = jnp.pad(counts, (0, -len(counts) % rows)).reshape(-1, rows).sum(1)
    return rows * lax.argmax(windows, 0, jnp.int32)


def at_least(size: int, shape: Sequence[int]) -> bool:
    """Whether an array of this shape is known to have that many elements."""
    return not any(map(jax.export.is_symbolic_dim, shape)) and math.prod(shape) >= size


def vector_shape(shape: Sequence[int], axes: Axes) -> tuple[int, ...]:
    return tuple(1 if i in axes else n for i, n in enumerate(shape))


def merge_neighbours(shape: Sequence[int], axes: Axes) -> tuple[list[int], Axes]:
    """Merges adjacent axes that are both reduced or both kept. Returns the shape and the axes."""
    runs = itertools.groupby(enumerate(shape), lambda item: item[0] in axes)
    merged = [(math.prod(n for _, n in run), reduced) for reduced, run in runs]
    return [n for n, _ in merged], tuple(i for i, (_, reduced) in enumerate(merged) if reduced)


def one_reduce(terms: Sequence[Array], axes: Axes) -> Sequence[Array]:
    """Sums all the terms in a single operation, which XLA does not split into several kernels."""
    zeros = [jnp.zeros((), term.dtype) for term in terms]
    return lax.reduce(list(terms), zeros, lambda a, b: list(map(lax.add, a, b)), axes)
