"""Fusing the batch norm layers of an NNX model into their neighbours."""

from collections import Counter
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jax_bn._tools.folding.fusion import Edit, Key, Model, fusion
from jax_bn._tools.paths import joined
from jax_bn.nnx._layers import find_layers, inventory
from jax_bn.nnx._module import BatchNorm
from jax_bn.nnx._settings import value_of

_LAYER_CALLS = (nnx.BatchNorm.__call__, BatchNorm.__call__)


class FusedNorm(nnx.Module):
    """What is left of a fused layer: its settings, and the cast to its output's dtype."""

    dtype: Any
    set_view = nnx.BatchNorm.set_view

    def __call__(self, x: ArrayLike, use_running_average: Any = None, *, mask: Any = None) -> Array:
        return jnp.asarray(x, self.dtype)


def fuse(model: nnx.Module, *args: Any, **kwargs: Any) -> None:
    """Folds batch norm layers into the kernels next to them, in place, and calls `model.eval()`.

    The fused layers lose their variables, and a linear layer that had no bias gains one. Layers
    that cannot be folded stay as they are, and one warning names each of them and says why.

    Args:
        model: An NNX module, with Flax's batch norm layers or ours.
        *args: The arguments of an example call. Arrays may be `jax.ShapeDtypeStruct`s.
        **kwargs: Its keyword arguments.

    >>> from flax import nnx
    >>> from jax_bn.nnx import BatchNorm, fuse
    >>> rngs = nnx.Rngs(0)
    >>> model = nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), BatchNorm(4, rngs=rngs))
    >>> fuse(model, jnp.ones((1, 3)))
    >>> [leaf.shape for leaf in jax.tree.leaves(nnx.state(model))]
    [(4,), (3, 4)]
    """
    if not isinstance(model, nnx.Module) or not callable(model):
        raise TypeError(f"model is a {type(model).__name__}; expected an NNX module with __call__.")
    graph, state = nnx.split(nnx.with_vars(model, ref=False, hijax=False), graph=True)

    def call(edit: Edit, *args: Any, **kwargs: Any) -> Any:
        copy: Any = nnx.merge(graph, state, copy=True)
        _apply(edit, copy)
        return copy(*args, **kwargs)

    values, owners = _unshared(model), find_layers(model)
    norms, left = dict[str, list[Key]](), dict[str, str]()
    for path, layer in inventory(model).items():
        keys = [key for key in values if joined(key[:-1]) == path]
        if reason := layer.obstacle or _obstacle(owners[path], keys):
            left[path] = reason
        else:
            norms[path] = keys
    _apply(fusion(Model(call, values, norms, left), args, kwargs), model)


def _unshared(model: nnx.Module) -> dict[Key, Array]:
    """The values of the modules that share no variable with another."""
    modules = {names: _variables(module) for names, module in _modules(model).items()}
    holders = Counter(id(variable) for own in modules.values() for variable in own.values())
    return {
        (*names, name): value_of(variable)
        for names, own in modules.items()
        if all(holders[id(variable)] == 1 for variable in own.values())
        for name, variable in own.items()
        if hasattr(value_of(variable), "dtype")
    }


def _obstacle(owner: Any, keys: list[Key]) -> str | None:
    if isinstance(owner, dict | nnx.bridge.ToNNX):
        return "it is inside a bridge"
    if type(owner).__call__ not in _LAYER_CALLS:
        return "it has a __call__ of its own, which may do more than normalise"
    return None if keys else "it shares a variable with another module"


def _apply(edit: Edit, model: nnx.Module) -> None:
    """Gives the modules new variables, since a view of the model may share the old ones."""
    modules, layers = _modules(model), find_layers(model)
    for (*names, name), value in edit.values.items():
        module = modules[tuple(names)]
        if name in (variables := _variables(module)):
            variable = variables[name].replace(value)
        else:
            variable = nnx.Param(value)
            if hasattr(module, "use_bias"):
                module.use_bias = True
        setattr(module, name, nnx.data(variable))
    for path, dtype in edit.removed.items():
        norm = layers[path]
        for name in _variables(norm):
            delattr(norm, name)
        object.__setattr__(norm, "__class__", FusedNorm)
        norm.dtype = dtype
    model.eval()


def _modules(model: nnx.Module) -> dict[Key, Any]:
    nodes = nnx.iter_graph(model, graph=True)
    return {names: node for names, node in nodes if isinstance(node, nnx.Module)}


def _variables(module: nnx.Module) -> dict[str, nnx.Variable[Any]]:
    return {n: v for n, v in vars(module).items() if isinstance(v, nnx.Param | nnx.BatchStat)}
