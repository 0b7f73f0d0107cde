"""The jitted bodies of the public functions. They check shapes, once for each trace.

Numbers such as `momentum` are traced arguments, so a new value does not recompile.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_bn import _checks as check
from jax_bn import _core
from jax_bn._devices import Shards
from jax_bn._running import advance
from jax_bn._statistics import Statistics
from jax_bn._types import Axes, Moments, Params, Renorm, State


class Options(NamedTuple):
    """What decides the structure of a training step."""

    axis: Axes
    debias: bool
    ddof: int
    shards: Shards | None
    group_size: int | None


@partial(jax.jit, static_argnums=0)
def train(
    options: Options,
    x: ArrayLike,
    params: Params,
    state: State,
    epsilon: ArrayLike,
    mask: ArrayLike | None,
    rate: ArrayLike | None,
    renorm: Renorm | None,
) -> tuple[Array, State]:
    x, shards, group_size = jnp.asarray(x), options.shards, options.group_size
    axes = check.batch_axes(x, options.axis, state=state, params=params)
    check.has_batch(x, axes, shards)
    if group_size is not None:
        check.groups_fit(x, axes, shards, group_size)
    y, batch = _core.train(
        x,
        params,
        state,
        axes=axes,
        epsilon=epsilon,
        mask=check.as_mask(mask, x),
        shards=shards,
        group_size=group_size,
        renorm=renorm,
    )
    return y, advance(state, batch.moments, rate=rate, debias=options.debias, ddof=options.ddof)


@partial(jax.jit, static_argnums=0)
def infer(
    axis: Axes,
    x: ArrayLike,
    params: Params,
    state: State,
    epsilon: ArrayLike,
    mask: ArrayLike | None,
) -> Array:
    x = jnp.asarray(x)
    axes = check.batch_axes(x, axis, state=state, params=params)
    mask = check.as_mask(mask, x)
    return _core.infer(x, params, state.mean, state.var, axes=axes, epsilon=epsilon, mask=mask)


@partial(jax.jit, static_argnums=0)
def either(
    options: Options,
    training: Array,
    x: ArrayLike,
    params: Params,
    state: State,
    epsilon: ArrayLike,
    mask: ArrayLike | None,
    rate: ArrayLike | None,
    renorm: Renorm | None,
) -> tuple[Array, State]:
    def trained(state: State) -> tuple[Array, State]:
        return train(options, x, params, state, epsilon, mask, rate, renorm)

    def inferred(state: State) -> tuple[Array, State]:
        return infer(options.axis, x, params, state, epsilon, mask), state

    # Training may make the state complex, or different on each shard. The branches must agree.
    state = jax.tree.map(lambda old, new: old + jnp.zeros_like(new), state, trained(state)[1])
    return lax.cond(training, trained, inferred, state)


@partial(jax.jit, static_argnums=(0, 1))
def statistics(
    axis: Axes, shards: Shards | None, x: ArrayLike, mask: ArrayLike | None
) -> Statistics:
    """`moments`, before the mean is rounded to one number."""
    x = jnp.asarray(x)
    axes = check.batch_axes(x, axis)
    check.has_batch(x, axes, shards)
    return _core.statistics(x, axes=axes, mask=check.as_mask(mask, x), shards=shards)


@partial(jax.jit, static_argnums=(0, 1))
def moments(axis: Axes, shards: Shards | None, x: ArrayLike, mask: ArrayLike | None) -> Moments:
    return statistics(axis, shards, x, mask).moments


@partial(jax.jit, static_argnums=0)
def normalize(
    axis: Axes, x: ArrayLike, params: Params, mean: Array, var: Array, epsilon: ArrayLike
) -> Array:
    x, mean, var = map(jnp.asarray, (x, mean, var))
    axes = check.batch_axes(x, axis, mean=mean, var=var, params=params)
    return _core.infer(x, params, mean, var, axes=axes, epsilon=epsilon, mask=None)


@partial(jax.jit, static_argnums=(0, 1))
def update(debias: bool, ddof: int, state: State, batch: Moments, rate: ArrayLike | None) -> State:
    check.feature_shapes(jnp.shape(state.mean), "state.mean", state=state, moments=batch)
    return advance(state, batch, rate=rate, debias=debias, ddof=ddof)
