"""The one primitive: a call of `f(form, *arrays)`, traced when the program is compiled.

Only then are the platform and the devices known, and with them the `Form` that suits. Until then
the call is opaque, so a backward pass stores its arguments and nothing that is computed from them.

Each of JAX's transformations turns a call of `f` into a call of the transformed `f`.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_bn._xla.cpu import Cpu
from jax_bn._xla.forms import Form
from jax_bn._xla.gpu import Gpu

T = TypeVar("T")

#: `f(form, *arrays)`, which returns a list of arrays.
Flat: TypeAlias = Callable[..., list[Array]]

#: Any other platform takes the ordinary `Form`.
FORMS: dict[str, type[Form]] = {"cpu": Cpu, "cuda": Gpu, "rocm": Gpu}

_ORDINARY = Form(devices=None)


class Gradient(NamedTuple):
    """The transpose of a call that is linear in all but its first `constants` arrays."""

    constants: int
    f: Flat  # Of those arrays and the cotangent.


def in_form(f: Callable[..., Any], *args: Any, like: T) -> T:
    """`f(form, *args)`, whose result has the leaves and types of `like`. `f` may hold no array."""
    arrays, structure = jax.tree.flatten(args)
    types = tuple(map(jax.typeof, jax.tree.leaves(like)))

    def flat(form: Form, *arrays: Array) -> list[Array]:
        return jax.tree.leaves(f(form, *jax.tree.unflatten(structure, arrays)))

    return jax.tree.unflatten(jax.tree.structure(like), _call(flat, arrays, types))


def transposed_in_form(
    gradient: Callable[..., Sequence[Array]], args: Any, dots: Sequence[Array | None], like: Array
) -> Array:
    """The linear function of `dots` whose transpose is `gradient(form, args, cotangent)`.

    A backward pass calls `gradient` as it is written. Forward mode has JAX transpose it. A `None`
    among the `dots` is a zero, and the result has the type of `like`.
    """
    (constants, structure), result = jax.tree.flatten(args), jax.typeof(like)
    n, moving = len(constants), [dot is not None for dot in dots]

    def backward(form: Form, *arrays: Array) -> list[Array]:
        return _picked(gradient(form, jax.tree.unflatten(structure, arrays[:n]), arrays[n]), moving)

    def forward(form: Form, *arrays: Array) -> list[Array]:
        zero = ad.instantiate_zeros(ad.Zero(result))
        _, pullback = jax.vjp(functools.partial(backward, _ORDINARY, *arrays[:n]), zero)
        return list(pullback(list(arrays[n:])))

    return _call(forward, [*constants, *_picked(dots, moving)], [result], Gradient(n, backward))[0]


def _call(
    f: Flat, arrays: Iterable[Any], types: Iterable[Any], gradient: Gradient | None = None
) -> list[Array]:
    return _call_p.bind(*arrays, f=f, types=tuple(types), gradient=gradient)


def _lower(platform: str, ctx: mlir.LoweringRuleContext, *args: Any, f: Flat, **_: Any) -> Any:
    form = FORMS.get(platform, Form)(_devices(ctx.module_context))
    with jax.disable_jit():  # Or each `jax.numpy` call is traced and differentiated apart.
        return mlir.lower_fun(functools.partial(f, form))(ctx, *args)


def _devices(module: mlir.ModuleContext) -> int | None:
    """How many devices an array may be split over, if that is known."""
    context = module.axis_context
    if isinstance(context, mlir.SPMDAxisContext):  # Inside `shard_map` or `pmap`.
        return 1 if context.manual_axes == set(context.mesh.axis_names) else None
    if module.lowering_parameters.for_export and context.num_devices == 1:
        return None  # A program that is exported for one device may be run on several.
    return context.num_devices


def _jvp(primals: Any, tangents: Any, *, f: Flat, types: Any, gradient: Gradient | None) -> Any:
    """Takes the ordinary form, since JAX cannot transpose all that the others use."""
    moving = [not isinstance(t, ad.Zero) for t in tangents]

    def tangent(form: Form, *arrays: Array) -> list[Array]:
        args, dots = arrays[: len(moving)], list(arrays[len(moving) :])
        return jax.jvp(_varying(f, _ORDINARY, args, moving), _picked(args, moving), dots)[1]

    arrays, dot_types = [*primals, *_picked(tangents, moving)], (t.to_tangent_aval() for t in types)
    return _call(f, primals, types, gradient), _call(tangent, arrays, dot_types)


def _transpose(cotangents: Any, *args: Any, f: Flat, types: Any, gradient: Gradient | None) -> Any:
    """Unless it is given, a linear function's transpose is its `vjp` at any point, such as zero."""
    linear = [ad.is_undefined_primal(x) for x in args]
    if all(isinstance(g, ad.Zero) for g in cotangents):
        return [None] * len(args)

    def transposed(form: Form, *arrays: Array) -> list[Array]:
        args, cotangents = arrays[: len(linear)], list(arrays[len(linear) :])
        return list(jax.vjp(_varying(f, form, args, linear), *_picked(args, linear))[1](cotangents))

    known = [ad.Zero(x.aval) if ad.is_undefined_primal(x) else x for x in args]
    backward: Flat = transposed
    if gradient and linear == [i >= gradient.constants for i in range(len(args))]:
        backward, known = gradient.f, known[: gradient.constants]
    types = (x.aval.to_ct_aval() for x in _picked(args, linear))
    results = iter(_call(backward, map(ad.instantiate_zeros, (*known, *cotangents)), types))
    return [next(results) if wanted else None for wanted in linear]


def _batch(
    axis: Any, arrays: Any, dims: Any, *, f: Flat, types: Any, gradient: Gradient | None
) -> Any:
    """Maps `f` even over no argument, since it may use the axis's name."""
    dim = None if all(d is None for d in dims) else 0

    def mapped(f: Flat, *dims: int | None) -> Flat:
        return lambda form, *arrays: jax.vmap(
            functools.partial(f, form), dims, dim, axis.name, axis.size, axis.spmd_name
        )(*arrays)

    if gradient and dim is not None:  # Once every tangent is mapped, so is every gradient.
        n, backward = gradient
        dots = mapped(lambda _, *arrays: list(arrays[n:]), *dims)(_ORDINARY, *arrays)
        arrays, dims = [*arrays[:n], *dots], [*dims[:n], *[0] * len(dots)]
        gradient = Gradient(n, mapped(backward, *dims[:n], 0))
    else:
        gradient = None
    types = jax.make_jaxpr(functools.partial(mapped(f, *dims), _ORDINARY))(*arrays).out_avals
    return _call(mapped(f, *dims), arrays, types, gradient), [dim] * len(types)


def _picked(values: Sequence[T], which: Sequence[bool]) -> list[T]:
    return [value for value, wanted in zip(values, which, strict=True) if wanted]


def _varying(f: Flat, form: Form, args: Sequence[Array], which: Sequence[bool]) -> Flat:
    """`f(form, *args)`, as a function of the picked arguments."""

    def partial(*picked: Array) -> list[Array]:
        new = iter(picked)
        return f(form, *(next(new) if w else x for x, w in zip(args, which, strict=True)))

    return partial


_call_p = Primitive("batch_norm_in_form")
_call_p.multiple_results = True
_call_p.def_impl(lambda *arrays, f, **_: f(_ORDINARY, *arrays))
_call_p.def_abstract_eval(lambda *arrays, types, **_: types)
mlir.register_lowering(_call_p, functools.partial(_lower, "any"))
for _platform in FORMS:
    mlir.register_lowering(_call_p, functools.partial(_lower, _platform), platform=_platform)
ad.primitive_jvps[_call_p] = _jvp
ad.primitive_transposes[_call_p] = _transpose
batching.fancy_primitive_batchers[_call_p] = _batch
