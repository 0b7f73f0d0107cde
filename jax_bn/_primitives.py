"""The operations that touch a whole activation, with their derivative and batching rules.

Batch norm reads its input to take sums, and again to scale and shift it. Each is the transpose of
the other, so the backward pass is made of the same two. JAX's own rules would split a pair of sums
into two passes over memory. As primitives they stay whole under every transformation, and how to
add them up is left until lowering, when the platform and the devices are known.

Everything else, collectives included, is ordinary JAX on per-feature vectors, which keep their
reduced axes at size 1.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_bn import _tuning
from jax_bn._types import Axes

T = TypeVar("T")
Dims = Sequence[int | None]

_KEPT = "batch_norm_vector"
_SAVE_KEPT = jax.checkpoint_policies.save_only_these_names(_KEPT)


def sums(*terms: Array, axes: Axes, estimate: bool = False) -> list[Array]:
    """Sums arrays of one type over `axes`, in one pass. An estimate may read only a sample."""
    return _sums_p.bind(*terms, axes=axes, estimate=estimate)


def scale_shift(x: Array, scale: Array, shift: Array, *, axes: Axes) -> Array:
    """`x * scale + shift`, for vectors that are constant along `axes`."""
    # Adding a zero leaves it to JAX to reconcile shapes, dtypes and shardings; XLA drops it.
    zero = jnp.zeros_like(x.sum(axes, keepdims=True) + scale + shift)
    return _scale_shift_p.bind(x + zero, scale + zero, shift + zero, axes=axes)


def settle(*vectors: Array, over: Sequence[int]) -> Sequence[Array]:
    """The identity, for vectors that are about to be broadcast to the shape `over`."""
    return _settle_p.bind(*vectors) if _tuning.is_large(over) else vectors


def recomputed(f: Callable[..., T]) -> Callable[..., T]:
    """Makes the backward pass of `f` store only its inputs and the vectors marked with `keep`.

    The rest is elementwise, and cheaper to compute again than to write and read back.
    """
    return jax.checkpoint(f, prevent_cse=False, policy=_SAVE_KEPT)


def keep(vector: Array) -> Array:
    """Marks a vector that took a pass over the data, or a collective, to make."""
    if jnp.iscomplexobj(vector):  # `jax.checkpoint` can store only real intermediates.
        return lax.complex(keep(vector.real), keep(vector.imag))
    return checkpoint_name(vector, _KEPT)


def _lower_through(primitive: Primitive, f: Callable[..., Sequence[Array]]) -> None:
    """Lowers `primitive` through `f`, telling it the platform and if arrays are whole."""

    def lower(ctx: mlir.LoweringRuleContext, *args: Any, cpu: bool, **params: Any) -> Any:
        devices = ctx.module_context.axis_context
        if isinstance(devices, mlir.SPMDAxisContext):
            whole = devices.manual_axes == set(devices.mesh.axis_names)
        else:
            whole = devices.num_devices == 1
        return mlir.lower_fun(partial(f, cpu=cpu, whole=whole))(ctx, *args, **params)

    primitive.multiple_results = True
    primitive.def_impl(partial(f, cpu=False, whole=False))
    mlir.register_lowering(primitive, partial(lower, cpu=False))
    mlir.register_lowering(primitive, partial(lower, cpu=True), platform="cpu")


def _batch_first(args: Sequence[Array], dims: Dims) -> list[Array]:
    pairs = zip(args, dims, strict=True)
    return [x[None] if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in pairs]


def _sums_type(*terms: ShapedArray, axes: Axes, estimate: bool) -> list[ShapedArray]:
    x = terms[0]
    shape = tuple(1 if i in axes else n for i, n in enumerate(x.shape))
    spec = jax.P(*(None if i in axes else name for i, name in enumerate(x.sharding.spec)))
    return [x.update(shape=shape, sharding=x.sharding.update(spec=spec))] * len(terms)


def _sums_jvp(terms: Sequence[Array], dots: Sequence[Any], **params: Any) -> Any:
    return sums(*terms, **params), sums(*map(ad.instantiate_zeros, dots), **params)


def _sums_transpose(cotangents: Sequence[Any], *terms: Any, axes: Axes, estimate: bool) -> Any:
    x = next(term.aval for term in terms if ad.is_undefined_primal(term))
    vectors = settle(*map(ad.instantiate_zeros, cotangents), over=x.shape)
    return [
        lax.broadcast_in_dim(g, x.shape, range(x.ndim), out_sharding=x.sharding)
        if ad.is_undefined_primal(term)
        else None
        for g, term in zip(vectors, terms, strict=True)
    ]


def _sums_batch(args: Sequence[Array], dims: Dims, *, axes: Axes, estimate: bool) -> Any:
    terms = jnp.broadcast_arrays(*_batch_first(args, dims))
    return sums(*terms, axes=tuple(a + 1 for a in axes), estimate=estimate), [0] * len(terms)


_sums_p = Primitive("batch_norm_sums")
_sums_p.def_abstract_eval(_sums_type)
ad.primitive_jvps[_sums_p] = _sums_jvp
ad.primitive_transposes[_sums_p] = _sums_transpose
batching.primitive_batchers[_sums_p] = _sums_batch
_lower_through(_sums_p, _tuning.sums)


def _scale_shift(x: Array, scale: Array, shift: Array, *, axes: Axes) -> Array:
    return x * scale + shift


def _scale_shift_jvp(primals: Sequence[Array], dots: Sequence[Any], *, axes: Axes) -> Any:
    (x, scale, _), (x_dot, *vector_dots) = primals, dots
    parts = []
    if not isinstance(x_dot, ad.Zero):
        parts.append(x_dot * scale)
    if not all(isinstance(dot, ad.Zero) for dot in vector_dots):
        parts.append(_scale_shift_p.bind(x, *map(ad.instantiate_zeros, vector_dots), axes=axes))
    return _scale_shift_p.bind(*primals, axes=axes), sum(parts[1:], parts[0])


def _scale_shift_transpose(g: Any, x: Any, scale: Any, shift: Any, *, axes: Axes) -> Any:
    g = ad.instantiate_zeros(g)
    if ad.is_undefined_primal(x):
        grads = g * scale, None, *sums(g, axes=axes)
    else:  # The pair of sums that the whole backward pass rests on.
        grads = None, *sums(g * x, g, axes=axes)
    inputs = zip(grads, (x, scale, shift), strict=True)
    return [grad if ad.is_undefined_primal(arg) else None for grad, arg in inputs]


def _scale_shift_batch(args: Sequence[Array], dims: Dims, *, axes: Axes) -> Any:
    return scale_shift(*_batch_first(args, dims), axes=tuple(a + 1 for a in axes)), 0


_scale_shift_p = Primitive("batch_norm_scale_shift")
_scale_shift_p.def_impl(_scale_shift)
_scale_shift_p.def_abstract_eval(lambda x, scale, shift, *, axes: x)
ad.primitive_jvps[_scale_shift_p] = _scale_shift_jvp
ad.primitive_transposes[_scale_shift_p] = _scale_shift_transpose
batching.primitive_batchers[_scale_shift_p] = _scale_shift_batch
mlir.register_lowering(_scale_shift_p, mlir.lower_fun(_scale_shift, multiple_results=False))

_settle_p = Primitive("batch_norm_settle")
_settle_p.def_abstract_eval(lambda *vectors: vectors)
ad.primitive_jvps[_settle_p] = lambda vectors, dots: (_settle_p.bind(*vectors), dots)
ad.primitive_transposes[_settle_p] = lambda cotangents, *vectors: cotangents
batching.primitive_batchers[_settle_p] = lambda vectors, dims: (_settle_p.bind(*vectors), dims)
_lower_through(_settle_p, _tuning.settle)
