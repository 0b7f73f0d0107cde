"""Normalising, with written gradients.

Each mode is a `jax.custom_jvp`, whose backward pass stores only `x` and vectors, and takes its two
sums in one pass. A tool that rewrites arithmetic, such as a quantiser, sees it as one operation.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from jax_bn._core import plain
from jax_bn._core.arrays import broadcast_like, valid
from jax_bn._core.inputs import Inputs
from jax_bn._core.names import CHECKPOINT_NAME
from jax_bn._core.plain import Standard
from jax_bn._core.scope import Scope
from jax_bn._core.tuned.sums import measure
from jax_bn._types import Axes
from jax_bn._xla import Form, in_form, transposed_in_form


def train(scope: Scope, inputs: Inputs, standard: Standard, mask: Array | None) -> Array:
    """`plain.train`, for a `standard` that was measured with no derivative.

    A `jax.checkpoint` policy can save the statistics, if they are real.
    """
    standard = _differentiable(scope, inputs, standard, mask)
    named = (v if jnp.iscomplexobj(v) else checkpoint_name(v, CHECKPOINT_NAME) for v in standard)
    return batch_norm_training(scope, inputs, Standard(*named), mask)


def _differentiable(scope: Scope, inputs: Inputs, standard: Standard, mask: Any) -> Standard:
    """`standard`, with a derivative that is traced only if it is used, as by a second order.

    The rule lies inside the primitive, where a `scan` cannot drop it.
    """
    dtype = inputs.scale.dtype

    def measured(_: Standard, x: Array, epsilon: Array, mask: Array | None) -> Standard:
        return Standard.of(scope.pool(measure(x, mask, scope.axes, dtype)), epsilon)

    known = jax.custom_jvp(lambda standard, *_: standard)
    known.defjvp(functools.partial(jax.jvp, measured))
    args = standard, inputs.x, inputs.epsilon, mask
    return in_form(lambda _, *args: known(*args), *args, like=standard)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def batch_norm_training(
    scope: Scope, inputs: Inputs, standard: Standard, mask: Array | None
) -> Array:
    return plain.train(scope, inputs, standard, mask)


@functools.partial(batch_norm_training.defjvp, symbolic_zeros=True)
def _training_jvp(scope: Scope, primals: Any, tangents: Any) -> tuple[Array, Array]:
    y, gradient = plain.train(scope, *primals), functools.partial(_training_gradient, scope)
    return y, _tangent(y, scope.axes, gradient, primals, tangents[0])


def _training_gradient(scope: Scope, form: Form, args: Any, g: Array) -> list[Array]:
    """For a cotangent `g`, and with `gain = scale / sqrt(var + epsilon)`:

        grad bias  = sum(g)
        grad scale = sum(g * x_hat)
        grad x     = gain * (g - (grad bias + x_hat * grad scale) / n)

    That includes the change in the statistics, and takes one pair of sums.
    """
    (x, scale, _, _), (n, pivot, offset, inverse_std), mask = args
    centred, gain = x.astype(scale.dtype) - pivot, scale * inverse_std
    x_hat = (valid(plain.in_range(centred, mask), centred) - offset) * inverse_std
    x_hat, one_nth = form.stored_if_small(x_hat), 1 / jnp.maximum(n, 1)
    if scope.shards or jnp.iscomplexobj(x_hat):  # Shards may differ in scale; a variance is real.
        g = form.stored_cotangent(g)
        d_scale, d_bias = form.cotangent_sums([g * x_hat, g], scope.axes)
        slope, shift = scope.add_up([(scale * d_scale).real.astype(g.dtype), scale * d_bias])
        dx = inverse_std * (scale * g - valid(mask, (shift + x_hat.conj() * slope) * one_nth))
    else:  # With the gain last, a GPU takes a kernel less, and a CPU computes a costly `g` once.
        d_scale, d_bias = form.cotangent_sums([g * x_hat, g], scope.axes)
        slope, shift = scope.add_up([d_scale, d_bias])
        dx = gain * (g - valid(mask, (shift + x_hat * slope) * one_nth))
    d_epsilon = -gain * inverse_std * d_scale / 2
    return [valid(plain.kept(centred, mask), dx), d_scale, d_bias, d_epsilon]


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
