"""Batch norm itself, on checked arguments. `axes` are the reduced axes.

The paper's four lines are in `train`:

    mean  = sum(x) / n
    var   = sum((x - mean) ** 2) / n
    x_hat = (x - mean) / sqrt(var + epsilon)
    y     = scale * x_hat + bias

`measure` does the first two. The other two are multiplied out, so that each element takes one
subtraction and one multiply-add.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_bn import _ghost
from jax_bn._devices import Shards
from jax_bn._primitives import recomputed, scale_shift, settle
from jax_bn._statistics import Statistics, measure, pool_along, widen
from jax_bn._types import Axes, Params, Renorm, State


def train(
    x: Array,
    params: Params,
    state: State,
    *,
    axes: Axes,
    epsilon: ArrayLike,
    mask: Array | None,
    shards: Shards | None,
    group_size: int | None,
    renorm: Renorm | None,
) -> tuple[Array, Statistics]:
    """Normalises `x` by its own statistics. Also returns those of the whole batch."""
    shape, within = x.shape, axes
    if group_size is not None:
        x, mask = _ghost.split(x, mask, group_size)
        within = tuple(a + 1 for a in axes)
        axes = (0, *within)

    @recomputed
    def forward(x: Array, params: Params) -> tuple[Array, Statistics]:
        if group_size is None:
            batch = whole = _across(shards, measure(widen(x), mask, axes))
        else:
            runs = measure(widen(x), mask, within)
            batch = _ghost.of_groups(runs, x.shape[1], group_size, shards)
            local = pool_along(runs.map(lax.stop_gradient), 0)
            whole = _across(shards, local).map(lambda v: v[None])

        var = jnp.where(batch.count > 0, batch.var, 1)  # An empty batch passes through.
        r, d = (1, 0) if renorm is None else _corrections(batch, state, axes, renorm, epsilon)
        gain = r * lax.rsqrt(var + epsilon)

        # y = scale * (gain * (x - mean) + d) + bias, with mean = pivot + offset.
        scale, bias = _broadcastable(params, axes)
        shift = scale * (d - gain * batch.offset) + bias
        pivot, gain, shift = settle(batch.pivot, gain, shift, over=x.shape)
        return _apply(x, pivot, scale * gain, shift, mask, within), whole

    y, whole = forward(x, params)
    return y.reshape(shape), whole.map(lambda v: jnp.squeeze(v, axes))


def infer(
    x: Array,
    params: Params,
    mean: Array,
    var: Array,
    *,
    axes: Axes,
    epsilon: ArrayLike,
    mask: Array | None,
) -> Array:
    """Normalises `x` by a given mean and variance."""

    @recomputed
    def forward(x: Array, params: Params, mean: Array, var: Array) -> Array:
        scale, bias = _broadcastable(params, axes)
        mean, var = (jnp.expand_dims(widen(v), axes) for v in (mean, var))
        pivot = lax.stop_gradient(mean)  # The mean's gradient is then a by-product of the bias's.
        scale = scale * lax.rsqrt(var + epsilon)
        return _apply(x, pivot, scale, bias - scale * (mean - pivot), mask, axes)

    return forward(x, params, mean, var)


def statistics(x: Array, *, axes: Axes, mask: Array | None, shards: Shards | None) -> Statistics:
    """The statistics of `x`, one value for each feature."""
    batch = recomputed(lambda x: _across(shards, measure(widen(x), mask, axes)))(x)
    return batch.map(lambda v: jnp.squeeze(v, axes))


def _across(shards: Shards | None, local: Statistics) -> Statistics:
    return local if shards is None else shards.pool(local)


def _apply(
    x: Array, pivot: Array, scale: Array, shift: Array, mask: Array | None, axes: Axes
) -> Array:
    """`(x - pivot) * scale + shift`. Centring first keeps a large mean from swamping the rest."""
    centred = widen(x) - pivot
    if mask is not None:  # NaN or inf in the padding would spoil gradients, even times zero.
        centred = jnp.where(mask | jnp.isfinite(centred), centred, 0)
    y = scale_shift(centred, scale, shift, axes=axes)
    keeps_dtype = jnp.issubdtype(x.dtype, jnp.floating) and not jnp.iscomplexobj(y)
    return y.astype(x.dtype) if keeps_dtype else y


def _broadcastable(params: Params, axes: Axes) -> tuple[Array | float, Array | float]:
    scale, bias = jax.tree.map(lambda v: jnp.expand_dims(widen(v), axes), params)
    return 1.0 if scale is None else scale, 0.0 if bias is None else bias


def _corrections(
    batch: Statistics, state: State, axes: Axes, renorm: Renorm, epsilon: ArrayLike
) -> tuple[Array, Array]:
    """Ioffe's r and d, which turn the batch's normalisation into the running statistics' one."""
    mean, var = (jnp.expand_dims(widen(v), axes) for v in (state.mean, state.var))
    inverse_std = lax.rsqrt(var + epsilon)
    r = jnp.clip(jnp.sqrt(batch.var + epsilon) * inverse_std, 1 / renorm.r_max, renorm.r_max)
    d = ((batch.pivot - mean) + batch.offset) * inverse_std
    d = jnp.where(abs(d) > renorm.d_max, jnp.sign(d) * renorm.d_max, d)
    if state.count is not None:
        warm = jnp.expand_dims(state.count >= renorm.warmup_steps, axes)
        r, d = jnp.where(warm, r, 1), jnp.where(warm, d, 0)
    return lax.stop_gradient((r, d))
