"""A call in each mode: which statistics normalise the batch, and what becomes of the state."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jax_bn._core import plain, renorm, running, tuned
from jax_bn._core.arrays import count_valid, split
from jax_bn._core.inputs import Inputs, as_inputs, as_output, as_vector
from jax_bn._core.names import INFERENCE_SCOPE, TRAINING_SCOPE
from jax_bn._core.scope import Scope, run_length
from jax_bn._core.statistics import Statistics, blend, recentred
from jax_bn._options import Options
from jax_bn._types import Axes, Implementation, Params, State

T = TypeVar("T")

#: Each has `measure`, `train` and `infer`.
IMPLEMENTATIONS: dict[Implementation, Any] = {None: tuned, "plain": plain}


class Trained(NamedTuple):
    y: Array
    state: State
    batch: Statistics  # Of the whole batch, in the shape of the features.


def train(
    options: Options, x: Array, params: Params, state: State, mask: Array | None, axes: Axes
) -> Trained:
    """Normalises `x` by its own statistics, and moves the running ones toward them."""
    shape, scope = x.shape, Scope(axes, options.shards)
    if options.group_size is not None:
        run = run_length(x, options.group_size)
        x, mask = jax.tree.map(lambda a: split(a, 0, run), (x, mask))
        scope = Scope(tuple(a + 1 for a in axes), options.shards, options.group_size // run)
        axes = (0, *scope.axes)
    inputs = as_inputs(options, x, params, axes)

    measured = options, inputs, mask, state
    if _is_tuned(options):  # It supplies their derivative itself, in the rare case that needs it.
        measured = lax.stop_gradient(measured)
    summary = _as_one(options, _summary, scope, axes)(*measured)
    standard, (corrections, state, whole) = summary[0], lax.stop_gradient(summary[1:])
    if corrections is not None:
        scale, bias = _as_one(options, renorm.corrected)(*corrections, inputs.scale, inputs.bias)
        inputs = inputs._replace(scale=scale, bias=bias)
    with jax.named_scope(TRAINING_SCOPE):
        y = IMPLEMENTATIONS[options.implementation].train(scope, inputs, standard, mask)
    return Trained(as_output(options, x, y).reshape(shape), state, whole)


def _summary(
    scope: Scope, axes: Axes, options: Options, inputs: Inputs, mask: Array | None, state: State
) -> tuple[plain.Standard, tuple[Array, Array] | None, State, Statistics]:
    """All the vectors that training takes from the batch."""
    x, scale, _, epsilon = inputs
    local = IMPLEMENTATIONS[options.implementation].measure(x, mask, scope.axes, scale.dtype)
    batch = scope.pool(local)
    n, *vectors = plain.Standard.of(batch, epsilon)  # Without a mask, `n` can stay a constant.
    standard = plain.Standard(n, *_stored(options, vectors, x.shape))
    corrections = renorm.corrections(options, inputs, batch, state, axes)
    corrections = corrections and _stored(options, corrections, x.shape)

    whole = batch if scope.runs_in_group is None else scope.pool_groups(local)
    whole = whole.map(lambda v: jnp.squeeze(v, axes))
    state = _stored(options, running.advance(options, state, whole.moments), x.shape)
    return standard, corrections, state, whole


def infer(
    options: Options, x: Array, params: Params, state: State, mask: Array | None, axes: Axes
) -> Array:
    """Normalises `x` by the statistics in `state`, which a `prior` blends with its own."""
    inputs = as_inputs(options, x, params, axes, state.mean.dtype, state.var.dtype)
    mean = as_vector(state.mean, x, axes, inputs.scale.dtype)
    var = as_vector(state.var, x, axes, inputs.epsilon.dtype)
    implementation = IMPLEMENTATIONS[options.implementation]
    if options.prior is not None:
        bias, mean, var = _as_one(options, _adapted, axes)(options, inputs, mean, var, mask)
        y = implementation.infer(axes, inputs._replace(bias=bias), mean, var, mask)
        return as_output(options, x, y)
    with jax.named_scope(INFERENCE_SCOPE):
        y = implementation.infer(axes, inputs, mean, var, mask)
    return as_output(options, x, y)


def measure(
    options: Options, x: Array, mask: Array | None, axes: Axes, dtype: DTypeLike
) -> Statistics:
    """The statistics of the whole batch, as vectors."""
    local = IMPLEMENTATIONS[options.implementation].measure(x, mask, axes, dtype)
    return Scope(axes, options.shards).pool(local)


def count_examples(
    options: Options, x: Array, mask: Array | None, axes: Axes, dtype: DTypeLike
) -> Array:
    """How many examples lie along the first reduced axis, and have a valid value, as a vector."""
    present = None if mask is None else mask.any(axes[1:], keepdims=True)
    return Scope(axes, options.shards).add_up([count_valid(x, present, axes[:1], dtype)])[0]


def _adapted(
    axes: Axes, options: Options, inputs: Inputs, mean: Array, var: Array, mask: Array | None
) -> tuple[Array, Array, Array]:
    """The bias, mean and variance under a prior. The bias takes what the mean cannot hold."""
    assert options.prior is not None
    x, scale, bias, epsilon = inputs
    batch = measure(options, x, mask, axes, scale.dtype)
    examples = count_examples(options, x, mask, axes, scale.dtype)
    stored = mean - batch.pivot, var
    offset, var = blend(stored, (batch.offset, batch.var), options.prior, examples)
    mean, offset = recentred(batch.pivot, offset)
    bias = bias - scale * plain.inverse_std(var, epsilon) * offset
    return _stored(options, (bias, mean, var), x.shape)


def _stored(options: Options, vectors: T, shape: tuple[int, ...]) -> T:
    return tuned.stored(vectors, shape) if _is_tuned(options) else vectors


def _as_one(options: Options, f: Callable[..., T], *static: Any) -> Callable[..., T]:
    return tuned.as_one(f, *static) if _is_tuned(options) else functools.partial(f, *static)


def _is_tuned(options: Options) -> bool:
    return IMPLEMENTATIONS[options.implementation] is tuned
