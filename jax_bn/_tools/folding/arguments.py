"""Carries any arguments through a trace, and carries back the changes made to NNX variables."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import keystr

_ARRAYS = (jax.Array, jax.Ref, jax.ShapeDtypeStruct, np.ndarray, np.number, np.bool_)


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def named(self) -> dict[str, Any]:
        return {f"args[{i}]": arg for i, arg in enumerate(self.args)} | self.kwargs


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    value: Any
    kind: Any  # 1, 1.0 and True are equal, as are 0.0 and -0.0, and may trace differently.

    @classmethod
    def of(cls, value: Any) -> "_Static":
        return cls(value, repr(value) if isinstance(value, float | complex) else type(value))


def pack(tree: Any) -> list[Any]:
    """A pytree of arrays alone. Other leaves hide in its structure, where `jit` keys on them.

    A variable that is in several places is packed once, so that it is still shared when unpacked.
    """
    nodes, outer = jax.tree.flatten(tree, is_variable)
    first: dict[int, int] = {}
    places = [first.setdefault(id(x), i) if is_variable(x) else i for i, x in enumerate(nodes)]
    leaves, inner = jax.tree.flatten({place: nodes[place] for place in places})
    parts = (outer, inner, tuple(places), *leaves)
    return [x if _is_traced(x) else _Static.of(x) for x in parts]


def unpack(packed: list[Any]) -> Any:
    outer, inner, places, *leaves = (x.value if isinstance(x, _Static) else x for x in packed)
    nodes = jax.tree.unflatten(inner, leaves)
    return jax.tree.unflatten(outer, [nodes[place] for place in places])


def numbered(structure: Any) -> Any:
    """Unpacks a packed tree's structure, with its position in place of each array."""
    return unpack(jax.tree.unflatten(structure, map(np.int32, range(structure.num_leaves))))


def paths(packed: list[Any]) -> list[list[str]]:
    """The names that lead to each array of some packed arguments."""
    found: dict[int, list[str]] = {}
    for name, tree in numbered(jax.tree.structure(packed)).named().items():
        for path, leaf in jax.tree.leaves_with_path(tree):
            if isinstance(leaf, np.int32):
                found.setdefault(int(leaf), [name, *(keystr((k,), simple=True) for k in path)])
    return [found[i] for i in sorted(found)]


def check(arguments: Arguments) -> None:
    """Refuses an object that could change between two calls without the cache seeing it."""
    for name, leaf in _leaves(arguments.named()).items():
        is_function = hasattr(leaf, "__name__") or isinstance(leaf, partial)
        is_value = type(leaf).__hash__ not in (None, object.__hash__)
        if not (_is_traced(leaf) or is_function or is_value):
            raise TypeError(
                f"{name} has type {type(leaf).__name__}; expected an array, a pytree, a function "
                "or a value that hashes by its contents. Close over it instead."
            )


def observe(run: Callable[[], Any], trees: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Returns `run()`, and the old leaves and new value of each variable that it set in `trees`."""
    models = {
        name: arg
        for name, arg in trees.items()
        if any(map(is_variable, jax.tree.leaves(arg, is_variable)))
    }
    before = _leaves(models, is_variable)
    values = {name: jax.tree.leaves(variable) for name, variable in variables(models).items()}
    structures: dict[str, Any] = {name: jax.tree.structure(m) for name, m in models.items()}

    result = run()

    after = _leaves(models, is_variable)
    for name in before | after:
        if before.get(name) is not after.get(name):
            raise lost(name)
    for name, model in models.items():
        if structures[name] != jax.tree.structure(model):
            raise lost(f"an attribute of {name}")
    return result, {
        name: (old, after[name].get_raw_value())
        for name, old in values.items()
        if any(a is not b for a, b in zip(old, jax.tree.leaves(after[name]), strict=True))
    }


def write_back(arguments: Arguments, changes: dict[str, Any]) -> None:
    """Gives the caller's variables the new values that `observe` saw in a copy of them."""
    found = variables(arguments.named())
    for name, value in changes.items():
        found[name].set_raw_value(value)


def variables(trees: dict[str, Any]) -> dict[str, Any]:
    """The NNX variables in `trees`, by name."""
    return {name: x for name, x in _leaves(trees, is_variable).items() if is_variable(x)}


def _is_traced(leaf: Any) -> bool:
    """An NNX variable is a leaf only if it is a JAX value itself, as with `hijax=True`."""
    return isinstance(leaf, (*_ARRAYS, jax.core.Tracer)) or is_variable(leaf)


def is_variable(node: Any) -> bool:
    """Recognizes an `nnx.Variable` without importing Flax."""
    return hasattr(type(node), "set_raw_value")


def _leaves(trees: dict[str, Any], is_leaf: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    return {
        name + keystr(path): leaf
        for name, tree in trees.items()
        for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)
    }


def lost(what: str) -> ValueError:
    return ValueError(
        f"The folded function changed {what} in place, and the change would be lost. Only new "
        "values of the NNX variables in its arguments are kept. Call model.eval() first, pass "
        "the model as an argument, or make this change outside the function."
    )
