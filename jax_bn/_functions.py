"""The public functions. Each checks its options in Python, then calls its jitted body."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_bn import _checks as check
from jax_bn import _jitted
from jax_bn._devices import Shards
from jax_bn._statistics import Statistics, combine, widen
from jax_bn._types import Axis, AxisName, IndexGroups, Moments, Params, Renorm, State


def init(
    features: int | Sequence[int],
    *,
    use_scale: bool = True,
    use_bias: bool = True,
    dtype: DTypeLike = jnp.float32,
) -> tuple[Params, State]:
    """Returns a scale of 1 and a bias of 0, and a running mean of 0 and variance of 1.

    Args:
        features: The number of features, or their shape if they span several axes.
        use_scale: Whether to learn a scale. If not, `params.scale` is `None`.
        use_bias: Whether to learn a bias. If not, `params.bias` is `None`.
        dtype: The dtype of the parameters. The statistics are at least float32.

    >>> params, state = jax_bn.init(2, use_bias=False)
    >>> print(params.scale, params.bias, state.mean, state.var, state.count)
    [1. 1.] None [0. 0.] [1. 1.] [0 0]
    """
    sizes = features if isinstance(features, Sequence) else (features,)
    shape = tuple(check.integer("features", n, 0) for n in sizes)
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(f"dtype is {jnp.dtype(dtype)}; expected a floating or complex dtype.")
    scale = jnp.ones(shape, dtype) if use_scale else None
    bias = jnp.zeros(shape, dtype) if use_bias else None
    mean = widen(jnp.zeros(shape, dtype))
    return Params(scale, bias), State(mean, jnp.ones_like(mean.real), jnp.zeros(shape, jnp.int32))


def batch_norm(
    x: ArrayLike,
    params: Params,
    state: State,
    *,
    training: bool | Array,
    axis: Axis = -1,
    momentum: ArrayLike | None = 0.99,
    epsilon: ArrayLike = 1e-5,
    mask: ArrayLike | None = None,
    debias: bool = True,
    ddof: int = 0,
    axis_name: AxisName | None = None,
    axis_index_groups: IndexGroups | None = None,
    group_size: int | None = None,
    renorm: Renorm | None = None,
) -> tuple[Array, State]:
    """Returns `scale * (x - mean) / sqrt(var + epsilon) + bias`, and the new state.

    Args:
        x: The batch. The output has its floating dtype; the arithmetic is at least float32.
        params: The scale and bias.
        state: The running statistics.
        training: If true, use the batch's mean and biased variance, and update the state. If
            false, use the state and return it unchanged. May be traced.
        axis: The feature axis or axes. Every other axis is reduced.
        momentum: The weight of the old statistics, as in Flax, or `None` for the cumulative
            average. May be traced.
        epsilon: Added to the variance.
        mask: True where a value counts; broadcasts to `x`. NaN or inf elsewhere does no harm.
        debias: Whether to remove the running statistics' pull toward their initial values.
        ddof: The stored variance divides by `n - ddof`. Flax uses 0; PyTorch uses 1.
        axis_name: The axis or axes of a `shard_map`, `pmap` or `vmap` to pool statistics over.
        axis_index_groups: Groups of indices along `axis_name` that pool among themselves.
        group_size: Ghost batch norm: each run of this many examples has its own statistics.
        renorm: Batch renormalisation, with these limits.

    >>> params, state = jax_bn.init(1)
    >>> y, state = jax_bn.batch_norm(jnp.array([[9.0], [11.0]]), params, state, training=True)
    >>> print(y.ravel().round(3), state.mean, state.var)
    [-1.  1.] [10.] [1.]
    """
    check.options(
        momentum=momentum, epsilon=epsilon, ddof=ddof, group_size=group_size, renorm=renorm
    )
    check.record("params", params, Params)
    check.record("state", state, State)
    training, axis, rate = check.mode(training), check.as_axes(axis), _rate(momentum)
    if training is False:
        return _jitted.infer(axis, x, params, state, epsilon, mask), state

    check.has_count(state, momentum, debias, renorm)
    shards = Shards.of(axis_name, axis_index_groups)
    options = _jitted.Options(axis, debias, ddof, shards, group_size)
    if training is True:
        return _jitted.train(options, x, params, state, epsilon, mask, rate, renorm)
    return _jitted.either(options, training, x, params, state, epsilon, mask, rate, renorm)


def moments(
    x: ArrayLike,
    *,
    axis: Axis = -1,
    mask: ArrayLike | None = None,
    axis_name: AxisName | None = None,
    axis_index_groups: IndexGroups | None = None,
) -> Moments:
    """Returns each feature's count, mean and biased variance. Options are as in `batch_norm`.

    A feature with no valid value has a count, mean and variance of 0.

    >>> print(*jax_bn.moments(jnp.array([[10000.0], [10002.0]])))
    [2.] [10001.] [1.]
    """
    return _jitted.moments(check.as_axes(axis), Shards.of(axis_name, axis_index_groups), x, mask)


def normalize(
    x: ArrayLike,
    params: Params,
    mean: ArrayLike,
    var: ArrayLike,
    *,
    axis: Axis = -1,
    epsilon: ArrayLike = 1e-5,
) -> Array:
    """Returns `scale * (x - mean) / sqrt(var + epsilon) + bias`, differentiable in all of them.

    >>> params, _ = jax_bn.init(())
    >>> print(jax_bn.normalize(jnp.array([1.0, 5.0]), params, 3.0, 4.0, axis=(), epsilon=0.0))
    [-1.  1.]
    """
    check.options(epsilon=epsilon)
    check.record("params", params, Params)
    return _jitted.normalize(check.as_axes(axis), x, params, mean, var, epsilon)


def update(
    state: State,
    moments: Moments,
    *,
    momentum: ArrayLike | None = 0.99,
    debias: bool = True,
    ddof: int = 0,
) -> State:
    """Moves the running statistics toward `moments`. Options are as in `batch_norm`.

    A feature whose moments are not finite, or that has fewer than two values, stays as it is.

    >>> _, state = jax_bn.init(1)
    >>> batch = jax_bn.moments(jnp.array([[9.0], [11.0]]))
    >>> print(jax_bn.update(state, batch, momentum=0.5, debias=False).mean)
    [5.]
    """
    check.options(momentum=momentum, ddof=ddof)
    check.record("state", state, State)
    check.record("moments", moments, Moments)
    check.has_count(state, momentum, debias)
    return _jitted.update(debias, ddof, state, moments, _rate(momentum))


@jax.jit
def merge(a: Moments, b: Moments) -> Moments:
    """Returns the moments of two samples taken together, weighted by their counts.

    >>> a, b = (jax_bn.moments(jnp.array(x), axis=()) for x in ([0.0, 2.0], [10.0, 12.0]))
    >>> print(*jax_bn.merge(a, b))
    4.0 6.0 26.0
    """
    check.feature_shapes(jnp.shape(a.mean), "a.mean", a=a, b=b)
    return combine(Statistics.of(a), Statistics.of(b)).moments


def _rate(momentum: ArrayLike | None) -> ArrayLike | None:
    """`1 - momentum`, taken while a Python float still has double precision."""
    return None if momentum is None else 1.0 - momentum
