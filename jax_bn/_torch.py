"""PyTorch state dicts, read and written without importing PyTorch."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_bn import _checks as check
from jax_bn._running import presumed_count
from jax_bn._statistics import widen
from jax_bn._types import Params, State


def from_torch(state_dict: Mapping[str, Any], prefix: str = "") -> tuple[Params, State]:
    """Copies one PyTorch batch norm layer out of a state dict, in float32 or wider.

    To go on training as PyTorch would, use `momentum=0.9, ddof=1, debias=False`. The state dict
    holds neither the layer's momentum nor its epsilon.

    Args:
        state_dict: Tensors or arrays by name. `weight`, `bias` and `num_batches_tracked` may be
            absent.
        prefix: What comes before `"running_mean"` in the layer's keys, such as `"layer1.0.bn1."`.

    >>> saved = {"bn.running_mean": np.array([2.0]), "bn.running_var": np.array([9.0])}
    >>> params, state = jax_bn.from_torch(saved, "bn.")
    >>> print(params.scale, state.mean, state.var)
    None [2.] [9.]
    """
    for name in ("running_mean", "running_var"):
        if prefix + name not in state_dict:
            found = [key.removesuffix(name) for key in state_dict if key.endswith(name)]
            raise KeyError(
                f"state_dict has no {prefix + name!r}. The prefixes that have a {name} are {found}."
            )
    mean, var = (_copy(state_dict[prefix + name]) for name in ("running_mean", "running_var"))
    affine = (state_dict.get(prefix + name) for name in ("weight", "bias"))
    scale, bias = (None if value is None else _copy(value) for value in affine)
    source = repr(prefix + "running_mean")
    check.feature_shapes(mean.shape, source, running_var=var, weight=scale, bias=bias)

    # Converted checkpoints often hold trained statistics beside a count of 0.
    tracked = int(state_dict.get(prefix + "num_batches_tracked", 0))
    count = jnp.full(mean.shape, tracked, jnp.int32) if tracked else presumed_count(mean, var)
    return Params(scale, bias), State(mean, var, count)


def to_torch(params: Params, state: State, prefix: str = "") -> dict[str, np.ndarray]:
    """Copies a layer into NumPy arrays, float32 or wider, under PyTorch's names.

    PyTorch has a weight and a bias or neither, so a lone scale or bias is completed with zeros or
    ones. Pass each array through `torch.from_numpy` before `load_state_dict`.

    >>> list(jax_bn.to_torch(*jax_bn.init(4), prefix="bn."))
    ['bn.weight', 'bn.bias', 'bn.running_mean', 'bn.running_var', 'bn.num_batches_tracked']
    """
    check.feature_shapes(jnp.shape(state.mean), "state.mean", state=state, params=params)
    values = {}
    if params.scale is not None or params.bias is not None:
        values["weight"] = jnp.ones_like(state.var) if params.scale is None else params.scale
        values["bias"] = jnp.zeros_like(state.var) if params.bias is None else params.bias
    values |= {"running_mean": state.mean, "running_var": state.var}
    arrays = {prefix + name: np.array(widen(value)) for name, value in values.items()}
    tracked = 0 if state.count is None else np.asarray(state.count).max(initial=0)
    return arrays | {prefix + "num_batches_tracked": np.array(tracked, np.int64)}


def _copy(value: Any) -> Array:
    # `tolist` reads any tensor: bfloat16, on a GPU, or requiring grad.
    dtype = float if value.dtype.itemsize > 4 else jnp.float32
    return jnp.array(value.tolist(), dtype)
