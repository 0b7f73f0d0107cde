"""The passes over an activation, as JAX primitives.

A primitive is compiled when the platform and the devices are known, so it can take the `Form` that
suits them. Below, an *activation* has the shape of the input, and a *vector* has the same rank
with size 1 along `axes`.

`sums` and `spread` are linear, and each is the transpose of the other:

    <sums(t), v>  =  sum over i of t[i] * v  =  <t, spread(v)>

Both take several arrays at once. JAX's own rules would transpose a pair of broadcasts into two
separate sums, which read the activation twice.

The backward pass adds the spread sums to the cotangent first, and multiplies by the gain last. That
order matters twice. It leaves no arithmetic between vectors, which would be a kernel of its own on
a GPU. And on a CPU it stops XLA from computing the cotangent anew in each of the two passes, which
is slow when the next operation has a costly gradient.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_bn._types import Axes
from jax_bn._xla.cpu import Cpu
from jax_bn._xla.forms import Form, vector_shape
from jax_bn._xla.gpu import Gpu
from jax_bn._xla.guards import prevent_nested_jits

T = TypeVar("T")

#: `f(form, *arrays, axes=axes)`
Pass: TypeAlias = Callable[..., Sequence[Array]]

#: Any other platform takes the plain `Form`.
FORMS: dict[str, type[Form]] = {"cpu": Cpu, "cuda": Gpu, "rocm": Gpu}


def sums(*terms: Array, axes: Axes) -> list[Array]:
    """Sums activations of one type into vectors, in one pass."""
    return _sums_p.bind(*terms, axes=axes)


def spread(*vectors: Array, like: Array, axes: Axes) -> list[Array]:
    """Broadcasts vectors into activations of the type of `like`, whose values are not read."""
    # Adding a zero leaves it to JAX to reconcile shapes and shardings; XLA drops it.
    zero = jnp.zeros_like(sum(vectors, like.sum(axes, keepdims=True)))
    return _spread_p.bind(like + zero, *(v + zero for v in vectors), axes=axes)


def prevent_recomputed_vectors(vectors: T, like: Array) -> T:
    """The identity on a pytree of vectors for the activation `like`. A CPU stores them."""
    leaves, structure = jax.tree.flatten(vectors)
    return jax.tree.unflatten(structure, _vectors_p.bind(like, *leaves))


def prevent_recomputed_cotangent(tangent: Array) -> Array:
    """The identity. In the backward pass, a CPU stores the cotangent that two passes read."""
    return _cotangent_p.bind(tangent)[0]


def in_form(f: Pass, outputs: int, x: Array, *masks: Array, axes: Axes) -> list[Array]:
    """`f(form, x, *masks, axes=axes)`, which returns `outputs` vectors of the dtype of `x`.

    Its derivative is that of `f` in the plain form. A caller can supply a leaner one.
    """
    x = sum((jnp.zeros_like(mask, x.dtype) for mask in masks), x)  # As in `spread`.
    return _in_form_p.bind(x, *masks, axes=axes, f=f, outputs=outputs)


def _define(name: str, run: Pass, types: Callable[..., Any]) -> Primitive:
    """A primitive that compiles to `run(form, *arrays)`."""

    def lower(platform: str, ctx: mlir.LoweringRuleContext, *args: Any, **params: Any) -> Any:
        form = FORMS.get(platform, Form)(_devices(ctx.module_context))
        body = prevent_nested_jits(functools.partial(run, form))
        return mlir.lower_fun(body)(ctx, *args, **params)

    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(run, Form(devices=None)))
    primitive.def_abstract_eval(types)
    mlir.register_lowering(primitive, functools.partial(lower, "any"))
    for platform in FORMS:
        mlir.register_lowering(primitive, functools.partial(lower, platform), platform=platform)
    return primitive


def _devices(module: mlir.ModuleContext) -> int | None:
    """How many devices an array may be split over, if that is known."""
    context = module.axis_context
    if isinstance(context, mlir.SPMDAxisContext):  # Inside `shard_map` or `pmap`.
        return 1 if context.manual_axes == set(context.mesh.axis_names) else None
    if module.lowering_parameters.for_export and context.num_devices == 1:
        return None  # A program that is exported for one device may be run on several.
    return context.num_devices


def _broadcast(vector: Array, like: Array) -> Array:
    return jnp.broadcast_to(vector, like.shape, out_sharding=jax.typeof(like).sharding)


def _vector_type(x: ShapedArray, axes: Axes) -> ShapedArray:
    spec = jax.P(*(None if i in axes else name for i, name in enumerate(x.sharding.spec)))
    return x.update(shape=vector_shape(x.shape, axes), sharding=x.sharding.update(spec=spec))


_sums_p = _define(
    "batch_norm_sums",
    run=lambda form, *terms, axes: form.cotangent_sums(terms, axes),
    types=lambda *terms, axes: [_vector_type(term, axes) for term in terms],
)
_spread_p = _define(
    "batch_norm_spread",
    run=lambda form, like, *vectors, axes: [
        _broadcast(v, like) for v in form.stored(vectors, like)
    ],
    types=lambda like, *vectors, axes: [like] * len(vectors),
)
_vectors_p = _define(
    "batch_norm_vectors",
    run=lambda form, like, *vectors: form.stored(vectors, like),
    types=lambda like, *vectors: vectors,
)
_cotangent_p = _define(
    "batch_norm_cotangent",
    run=lambda form, x: [form.stored_activation(x)],
    types=lambda x: [x],
)
_in_form_p = _define(
    "batch_norm_in_form",
    run=lambda form, *arrays, axes, f, outputs: f(form, *arrays, axes=axes),
    types=lambda x, *masks, axes, f, outputs: [_vector_type(x, axes)] * outputs,
)


def _sums_jvp(terms: Sequence[Array], tangents: Sequence[Any], *, axes: Axes) -> Any:
    return sums(*terms, axes=axes), sums(*map(ad.instantiate_zeros, tangents), axes=axes)


def _spread_jvp(primals: Sequence[Array], tangents: Sequence[Any], *, axes: Axes) -> Any:
    like, vectors = primals[0], map(ad.instantiate_zeros, tangents[1:])
    return _spread_p.bind(*primals, axes=axes), _spread_p.bind(like, *vectors, axes=axes)


def _in_form_jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    """JAX 0.10 gets here despite the caller's rule, which it drops when it splits a `scan`."""
    x, *masks = primals

    def plain(x: Array) -> Sequence[Array]:
        return params["f"](Form(devices=None), x, *masks, axes=params["axes"])

    _, results = jax.jvp(plain, (x,), (ad.instantiate_zeros(tangents[0]),))
    return _in_form_p.bind(*primals, **params), results


def _sums_transpose(cotangents: Sequence[Any], *terms: Any, axes: Axes) -> Any:
    aval = next(term.aval for term in terms if ad.is_undefined_primal(term))
    like, *vectors = map(ad.instantiate_zeros, (ad.Zero(aval), *cotangents))
    return _where_linear(terms, _spread_p.bind(like, *vectors, axes=axes))


def _spread_transpose(cotangents: Sequence[Any], like: Any, *vectors: Any, axes: Axes) -> Any:
    totals = sums(*map(ad.instantiate_zeros, cotangents), axes=axes)
    return None, *_where_linear(vectors, totals)


def _where_linear(inputs: Sequence[Any], cotangents: Sequence[Array]) -> list[Array | None]:
    pairs = zip(inputs, cotangents, strict=True)
    return [cotangent if ad.is_undefined_primal(x) else None for x, cotangent in pairs]


def _batch_in_front(primitive: Primitive, rebind: Pass) -> None:
    """Under `vmap`, calls `rebind` with the mapped axis first in every array."""

    def batch(_: Any, arrays: Any, dims: Any, *, axes: Axes, **params: Any) -> Any:
        if all(dim is None for dim in dims):
            results = primitive.bind(*arrays, axes=axes, **params)
            return results, [None] * len(results)
        pairs = zip(arrays, dims, strict=True)
        arrays = [x[None] if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in pairs]
        results = rebind(*arrays, axes=tuple(a + 1 for a in axes), **params)
        return results, [0] * len(results)

    batching.fancy_primitive_batchers[primitive] = batch


ad.primitive_jvps[_sums_p] = _sums_jvp
ad.primitive_jvps[_spread_p] = _spread_jvp
ad.primitive_jvps[_in_form_p] = _in_form_jvp
ad.primitive_jvps[_vectors_p] = lambda primals, tangents: (_vectors_p.bind(*primals), tangents[1:])
ad.primitive_transposes[_sums_p] = _sums_transpose
ad.primitive_transposes[_spread_p] = _spread_transpose
ad.deflinear2(_cotangent_p, lambda g, _: _cotangent_p.bind(*map(ad.instantiate_zeros, g)))

_batch_in_front(_sums_p, lambda *terms, axes: sums(*jnp.broadcast_arrays(*terms), axes=axes))
_batch_in_front(_spread_p, lambda like, *vectors, axes: spread(*vectors, like=like, axes=axes))
_batch_in_front(
    _in_form_p, lambda *arrays, axes, f, outputs: in_form(f, outputs, *arrays, axes=axes)
)
batching.fancy_primitive_batchers[_vectors_p] = lambda _, xs, dims: (_vectors_p.bind(*xs), dims[1:])
batching.fancy_primitive_batchers[_cotangent_p] = lambda _, xs, dims: (_cotangent_p.bind(*xs), dims)
