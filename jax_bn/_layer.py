"""What the Linen and NNX layers share: from a layer's attributes to a call of `batch_norm`."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_bn import _checks as check
from jax_bn._functions import batch_norm
from jax_bn._running import presumed_count
from jax_bn._types import Params, State


def is_training(use_running_average: Any) -> bool | Array:
    """The opposite of `use_running_average`, as a Python bool unless it is traced."""
    inference = check.mode(use_running_average, "use_running_average")
    return not inference if isinstance(inference, bool) else jnp.logical_not(inference)


def has_count(layer: Any) -> bool:
    """Whether the layer's options call for a `count` variable, which Flax's layer lacks."""
    return check.needs_count(layer.momentum, layer.debias, layer.renorm)


def first_count(layer: Any, mean: Array, var: Array) -> Array:
    """The count to start from. A fresh warm-up needs 0, but averages must keep trained values."""
    if check.needs_count(layer.momentum, layer.debias):
        return presumed_count(mean, var)
    return jnp.zeros_like(var, jnp.int32)


def call(
    layer: Any,
    x: Array,
    params: Params,
    state: State,
    *,
    training: bool | Array,
    mask: ArrayLike | None,
    dtype: DTypeLike,
    **overrides: Any,
) -> tuple[Array, State]:
    """`batch_norm` with the layer's options. The output is rounded to `dtype`, and nothing else."""
    options = {
        "axis": layer.axis,
        "momentum": layer.momentum,
        "epsilon": layer.epsilon,
        "debias": layer.debias,
        "ddof": layer.ddof,
        "axis_name": layer.axis_name,
        "axis_index_groups": layer.axis_index_groups,
        "group_size": layer.group_size,
        "renorm": layer.renorm,
    }
    if x.dtype != dtype:
        x = x.astype(jnp.promote_types(jnp.result_type(x, 1.0), dtype))
    y, state = batch_norm(x, params, state, training=training, mask=mask, **options | overrides)
    return y if y.dtype == dtype else y.astype(dtype), state
