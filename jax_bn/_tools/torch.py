"""PyTorch state dicts, read and written without importing PyTorch."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_bn import _checks as check
from jax_bn._core.arrays import widen, working_dtype
from jax_bn._core.running import MANY_UPDATES, trained_uncounted
from jax_bn._tools.inventory import Inventory, Layer, like, picked, with_known_params
from jax_bn._tools.paths import Where
from jax_bn._types import Params, State

Rename: TypeAlias = Callable[[str], str] | None


def from_torch(state_dict: Mapping[str, Any], prefix: str = "") -> tuple[Params, State]:
    """Copies one PyTorch batch norm layer out of a state dict, in float32 or wider.

    To go on training as PyTorch would, use `momentum=0.9, ddof=1, debias=False`. The state dict
    holds neither the layer's momentum nor its epsilon.

    Args:
        state_dict: Tensors or arrays by name. `weight`, `bias` and `num_batches_tracked` may be
            absent, and the first two may be pruned.
        prefix: What comes before `"running_mean"` in the layer's keys, such as `"layer1.0.bn1."`.

    >>> saved = {"bn.running_mean": np.array([2.0]), "bn.running_var": np.array([9.0])}
    >>> params, state = jax_bn.from_torch(saved, "bn.")
    >>> print(params.scale, state.mean, state.var)
    None [2.] [9.]
    """
    for name in ("running_mean", "running_var"):
        if prefix + name not in state_dict:
            raise KeyError(
                f"state_dict has no {prefix + name!r}. The prefixes that have a {name} are "
                f"{_prefixes(state_dict, name)}."
            )
    mean, var = (_copy(state_dict[prefix + name]) for name in ("running_mean", "running_var"))
    scale, bias = (_parameter(state_dict, prefix, name) for name in ("weight", "bias"))
    source = repr(prefix + "running_mean")
    check.feature_shapes(mean.shape, source, running_var=var, weight=scale, bias=bias)
    count = jnp.full(mean.shape, _batches_tracked(state_dict, prefix), jnp.float32)
    return Params(scale, bias), State(mean, var, count)


def to_torch(params: Params, state: State, prefix: str = "") -> dict[str, np.ndarray]:
    """Copies a layer into NumPy arrays, float32 or wider, under PyTorch's names.

    PyTorch has no bias without a weight, so a lone bias is completed with a weight of ones. Pass
    each array through `torch.from_numpy` before `load_state_dict`. Statistics that were trained
    without a count, or before it began, are written as a million batches older than it says.

    >>> list(jax_bn.to_torch(*jax_bn.init(4), prefix="bn."))
    ['bn.weight', 'bn.bias', 'bn.running_mean', 'bn.running_var', 'bn.num_batches_tracked']
    """
    check.record("params", params, Params)
    check.record("state", state, State)
    check.feature_shapes(np.shape(state.mean), "state.mean", state=state, params=params)
    scale, bias = params
    if scale is None and bias is not None:
        scale = jnp.ones_like(bias)
    values = {"weight": scale, "bias": bias, "running_mean": state.mean, "running_var": state.var}
    arrays = {prefix + name: np.array(widen(v)) for name, v in values.items() if v is not None}
    count = np.asarray(0 if state.count is None else state.count, float)
    tracked = np.where(trained_uncounted(state), MANY_UPDATES - count, count).max(initial=0)
    return arrays | {prefix + "num_batches_tracked": np.array(round(tracked), np.int64)}


def load_layers(
    layers: Inventory, state_dict: Mapping[str, Any], rename: Rename, where: Where
) -> dict[str, tuple[Params, State]]:
    """New values for the layers that `where` picks, by path, in their own dtypes and shardings."""
    chosen = with_known_params(picked(layers, where))
    stored, problems = _prefixes(state_dict, "running_mean"), []
    loaded = dict[str, tuple[Params, State]]()
    statistics, used = dict[str, tuple[str, State]](), set[str]()
    for path, layer in chosen.items():
        prefixes = [_prefix(name, rename) for name in layer.paths]
        used.update(prefixes)
        if not any(prefix in stored for prefix in prefixes):
            problems.append(f"layer {path!r} has no entry {prefixes[0] + 'running_mean'!r}")
        for prefix in (prefix for prefix in prefixes if prefix in stored):
            try:
                new = _like(layer, from_torch(state_dict, prefix))
                first, state = statistics.setdefault(layer.holder, (prefix, new[1]))
                if not _same((loaded.setdefault(path, new), state[:2]), (new, new[1][:2])):
                    raise ValueError(f"it is shared with {first[:-1]!r}, whose values differ")
            except (KeyError, ValueError) as error:
                problems.append(f"layer {path!r}, from {prefix[:-1]!r}: {error.args[0]}")
    # Instance norms and hand-written normalisers have such entries too, but count no batches.
    unused = [prefix for prefix in stored if prefix not in used and where is None]
    unused = [prefix for prefix in unused if problems or _batches_tracked(state_dict, prefix)]
    problems += [f"entry {prefix + 'running_mean'!r} has no layer" for prefix in unused]
    if problems:
        raise ValueError(
            "state_dict does not fit the model's batch norm layers. If their names differ, pass "
            "rename. To load only some layers, and ignore the other entries, pass where.\n"
            + "\n".join(f"  {problem}" for problem in problems)
        )
    return loaded


def export_layers(layers: Inventory, rename: Rename, where: Where) -> dict[str, np.ndarray]:
    """The entries of the layers that `where` picks. As in PyTorch, one for each of their names."""
    entries, owners = dict[str, np.ndarray](), dict[str, str]()
    for path, layer in with_known_params(picked(layers, where)).items():
        for prefix in (_prefix(name, rename) for name in layer.paths):
            if owners.setdefault(prefix, path) != path:
                raise ValueError(
                    f"The layers {owners[prefix]!r} and {path!r} would both be saved as "
                    f"{prefix[:-1]!r}; expected rename to give each a name of its own."
                )
            entries |= to_torch(layer.params, layer.state, prefix)
    return entries


def from_tensor(value: Any) -> Any:
    """A PyTorch tensor as a NumPy array, which may share its memory. Anything else as it is."""
    if not hasattr(value, "requires_grad"):
        return value
    if str(value.dtype) == "torch.bfloat16":
        return value.float().numpy(force=True).astype(jnp.bfloat16)
    return value.numpy(force=True)


def _prefix(path: str, rename: Rename) -> str:
    name = path.replace("/", ".") if rename is None else rename(path)
    if not isinstance(name, str):
        raise TypeError(
            f"rename({path!r}) returned {name!r}; expected the PyTorch module's name. To leave a "
            "layer out, pass where."
        )
    return name and f"{name}."


def _same(a: Any, b: Any) -> bool:
    return jax.tree.all(jax.tree.map(functools.partial(np.array_equal, equal_nan=True), a, b))


def _like(old: Layer, new: tuple[Params, State]) -> tuple[Params, State]:
    """`new`, checked against `old` and in its dtypes and shardings."""
    params, state, (new_params, new_state) = old.params, old.state, new
    for ours, theirs, has, came in zip(
        params._fields, ("weight", "bias"), params, new_params, strict=True
    ):
        if (has is None) != (came is None):
            have = (
                f"no {ours}, but the entry has a"
                if has is None
                else f"a {ours}, but the entry has no"
            )
            raise ValueError(f"the layer has {have} {theirs}")
    if state.mean.shape != new_state.mean.shape:
        raise ValueError(
            f"the layer has shape {state.mean.shape}, the entry {new_state.mean.shape}"
        )
    if state.count is None:
        new_state = new_state._replace(count=None)
    return jax.tree.map(like, (params, state), (new_params, new_state))


def _prefixes(state_dict: Mapping[str, Any], name: str) -> list[str]:
    return [key.removesuffix(name) for key in state_dict if key.rpartition(".")[2] == name]


def _parameter(state_dict: Mapping[str, Any], prefix: str, name: str) -> Array | None:
    """The weight or the bias, as the layer uses it."""
    key = prefix + name
    if key in state_dict:
        return None if state_dict[key] is None else _copy(state_dict[key])
    parts = [
        k for k in state_dict if k.startswith((f"{key}_", f"{prefix}parametrizations.{name}."))
    ]
    if set(parts) == {f"{key}_orig", f"{key}_mask"}:
        return _copy(state_dict[f"{key}_orig"]) * _copy(state_dict[f"{key}_mask"])
    if parts:
        raise ValueError(
            f"state_dict has no {key!r}, but {parts}, from which PyTorch computes it. Remove the "
            "parametrization before saving."
        )
    return None


def _batches_tracked(state_dict: Mapping[str, Any], prefix: str) -> float:
    key = prefix + "num_batches_tracked"
    tracked = np.asarray(from_tensor(state_dict.get(key, 0)), float)
    if tracked.size != 1:
        raise ValueError(f"{key!r} has shape {tracked.shape}; expected one number.")
    # A count that overflowed when the checkpoint was cast to float16 says nothing.
    return tracked.item() if 0 < tracked.item() < np.inf else 0


def _copy(value: Any) -> Array:
    array = np.asarray(from_tensor(value))
    return jnp.asarray(array.astype(working_dtype(array.dtype)))
