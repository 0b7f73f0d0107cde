"""The default implementation: `plain`'s formulas, with faster sums and written derivatives.

Each mode is a `jax.custom_jvp`, whose backward pass stores only `x` and vectors, and takes its two
sums in one pass. A tool that rewrites arithmetic, such as a quantiser, sees it as one operation.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.typing import DTypeLike

from jax_bn._core import plain
from jax_bn._core.arrays import average, broadcast_like, count_valid, split, valid
from jax_bn._core.inputs import Inputs
from jax_bn._core.names import CHECKPOINT_NAME
from jax_bn._core.plain import Standard
from jax_bn._core.scope import Scope
from jax_bn._core.statistics import Statistics, Sums, union
from jax_bn._types import Axes
from jax_bn._xla import Form, in_form, is_shared, transposed_in_form, vector_shape

T = TypeVar("T")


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


def as_one(f: Callable[..., T], *static: Any) -> Callable[..., T]:
    """`f(*static, ...)`, which returns vectors, as one operation that a quantiser leaves whole."""
    compiled = jax.jit(jax.disable_jit()(functools.partial(f, *static)))  # One trace, not many.
    whole = jax.custom_jvp(lambda *args: compiled(*args))
    whole.defjvp(lambda primals, tangents: jax.jvp(compiled, primals, tangents))
    return whole


def stored(vectors: T, shape: tuple[int, ...]) -> T:
    """The same pytree of vectors, for an input of that shape. A CPU computes them together."""
    return in_form(lambda form, v: form.stored(jax.tree.leaves(v), shape), vectors, like=vectors)


def train(scope: Scope, inputs: Inputs, standard: Standard, mask: Array | None) -> Array:
    """`plain.train`, which needs no derivative of `standard`.

    A `jax.checkpoint` policy can save the statistics, if they are real.
    """
    named = (v if jnp.iscomplexobj(v) else checkpoint_name(v, CHECKPOINT_NAME) for v in standard)
    return batch_norm_training(scope, inputs, Standard(*named), mask)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def batch_norm_training(
    scope: Scope, inputs: Inputs, standard: Standard, mask: Array | None
) -> Array:
    return plain.train(scope, inputs, standard, mask)


@functools.partial(batch_norm_training.defjvp, symbolic_zeros=True)
def _training_jvp(scope: Scope, primals: Any, tangents: Any) -> tuple[Array, Array]:
    inputs, _, mask = primals
    args = inputs, _following_x(scope, *primals), mask
    y = plain.train(scope, *args)
    gradient = functools.partial(_training_gradient, scope)
    return y, _tangent(y, scope.axes, gradient, args, tangents[0])


def _training_gradient(scope: Scope, form: Form, args: Any, g: Array) -> list[Array]:
    """For a cotangent `g`, and with `gain = scale / sqrt(var + epsilon)`:

        grad bias  = sum(g)
        grad scale = sum(g * x_hat)
        grad x     = gain * (g - (grad bias + x_hat * grad scale) / n)

    That includes the change in the statistics, and takes one pair of sums.
    """
    (x, scale, _, _), (n, pivot, offset, inverse_std), mask = args
    centred, gain = x.astype(scale.dtype) - pivot, scale * inverse_std
    in_range = plain.in_range(centred, mask)
    x_hat = form.stored_if_small((valid(in_range, centred) - offset) * inverse_std)
    d_scale, d_bias = form.cotangent_sums([g * x_hat, g], scope.axes)

    # Arithmetic between vectors would cost a GPU a kernel. Unless the gain comes last, a CPU
    # computes a costly `g` once for each pass.
    (slope, shift), one_nth = scope.add_up([d_scale, d_bias]), 1 / jnp.maximum(n, 1)
    if jnp.iscomplexobj(x_hat):  # The variance is real.
        dx = gain * g - valid(mask, (gain * shift + x_hat.conj() * (gain * slope).real) * one_nth)
    else:
        dx = gain * (g - valid(mask, (shift + x_hat * slope) * one_nth))
    return [valid(in_range, dx), d_scale, d_bias, -gain * inverse_std * d_scale / 2]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _following_x(scope: Scope, inputs: Inputs, standard: Standard, mask: Array | None) -> Standard:
    """`standard`, with the derivative that it was measured without. Only a second order asks."""
    return standard


@_following_x.defjvp
def _following_x_jvp(scope: Scope, primals: Any, tangents: Any) -> tuple[Standard, Standard]:
    def standard(inputs: Inputs) -> Standard:
        local = measure(inputs.x, primals[2], scope.axes, inputs.scale.dtype)
        return Standard.of(scope.pool(local), inputs.epsilon)

    return jax.jvp(standard, primals[:1], tangents[:1])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def batch_norm_inference(
    axes: Axes, inputs: Inputs, mean: Array, var: Array, mask: Array | None
) -> Array:
    return plain.infer(axes, inputs, mean, var, mask)


@functools.partial(batch_norm_inference.defjvp, symbolic_zeros=True)
def _inference_jvp(axes: Axes, primals: Any, tangents: Any) -> tuple[Array, Array]:
    y, gradient = plain.infer(axes, *primals), functools.partial(_inference_gradient, axes)
    return y, _tangent(y, axes, gradient, primals, [*tangents[0], *tangents[1:3]])


def _inference_gradient(axes: Axes, form: Form, args: Any, g: Array) -> list[Array]:
    """For `x`, the scale, the bias, epsilon, the mean and the variance."""
    (x, scale, _, epsilon), mean, var, mask = args
    centred, inverse_std = x.astype(mean.dtype) - mean, plain.inverse_std(var, epsilon)
    g, kept, gain = form.stored_cotangent(g), plain.kept(centred, mask), scale * inverse_std
    slope, d_bias = form.cotangent_sums([g * valid(kept, centred), g], axes)
    d_scale = slope * inverse_std
    d_var = -gain * d_scale * inverse_std / 2
    return [valid(kept, gain * g), d_scale, d_bias, d_var, -gain * d_bias, d_var]


infer = batch_norm_inference


def _tangent(y: Array, axes: Axes, gradient: Any, args: Any, dots: Sequence[Any]) -> Array:
    """The tangent of `y`. `gradient` has a result for each of `dots`: one like `y`, then vectors.

    The tangents are brought to those types here, so that JAX sums each gradient back to its own.
    """
    vector = y.sum(axes, keepdims=True)  # For its type.

    def widened(dot: Any) -> Array | None:
        if isinstance(dot, SymbolicZero):
            return None
        dot = dot.astype(y.dtype)
        fits = jax.typeof(dot) in (jax.typeof(y), jax.typeof(vector))
        return dot if fits else broadcast_like(dot, vector)

    return transposed_in_form(gradient, args, [widened(dot) for dot in dots], like=y)
