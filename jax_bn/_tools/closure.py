"""What a function closes over: the objects that can be reached from it."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

_PLAIN = (bool, int, float, complex, str, bytes, type(None))
_LEAVES = (*_PLAIN, np.ndarray, jax.Array, jax.core.Tracer, jax.Ref, type, ModuleType)

#: Packages that keep no weights or settings of ours in their global variables.
_LIBRARIES = {"jax", "flax", "numpy", "jax_bn", *sys.stdlib_module_names}

_MOST_BYTES_TO_READ = 2**24


def reachable(*roots: Any) -> list[tuple[tuple[Any, ...], Any]]:
    """Each object that the roots hold, nearest first, after the names that lead to it."""
    found: list[tuple[tuple[Any, ...], Any]] = [((), root) for root in roots]
    seen = set[int]()
    for names, value in found:
        if not issubclass(type(value), _LEAVES) and id(value) not in seen:
            seen.add(id(value))
            found += [((*names, name), member) for name, member in _members(value)]
    return found


def fingerprint(fn: Any) -> list[Any]:
    """Equal to an earlier one only if nothing that `fn` holds has changed since."""

    def mark(value: Any) -> Any:
        if isinstance(value, np.ndarray):  # One that is too large to read may have changed.
            small = value.nbytes <= _MOST_BYTES_TO_READ
            return (value.dtype.str, value.shape, hash(value.tobytes())) if small else object()
        return repr(value) if type(value) in _PLAIN else (id(value), value)

    return [(names, mark(value)) for names, value in reachable(fn)]


def cells(fn: FunctionType) -> dict[str, CellType]:
    return dict(zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True))


def named(fn: FunctionType, namespace: Any) -> dict[str, Any]:
    """The entries of a namespace whose names occur in the function's code."""
    codes = [fn.__code__]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
    return {name: namespace[name] for code in codes for name in code.co_names if name in namespace}


def _members(owner: Any) -> Iterator[tuple[Any, Any]]:
    """What an object holds. This runs none of the object's own code."""
    cls: Any = type(owner)
    if cls is FunctionType:
        yield from _read_by(owner)
    elif issubclass(cls, dict):
        yield from dict.items(owner)
    elif issubclass(cls, list | tuple):
        yield from enumerate((list if issubclass(cls, list) else tuple).__iter__(owner))
    else:
        for name in _slots(cls):
            with contextlib.suppress(AttributeError):  # It may be empty.
                yield name, object.__getattribute__(owner, name)
    with contextlib.suppress(AttributeError):
        yield from object.__getattribute__(owner, "__dict__").items()


def _read_by(fn: FunctionType) -> Iterator[tuple[str, Any]]:
    values = {"__defaults__": fn.__defaults__, "__kwdefaults__": fn.__kwdefaults__}
    for name, cell in cells(fn).items():
        with contextlib.suppress(ValueError):  # It may be empty.
            values[name] = cell.cell_contents
    if not _is_library(fn.__globals__):
        values |= named(fn, fn.__globals__)
    yield from values.items()
    for value in values.values():  # As in `config.scale`.
        if issubclass(type(value), type | ModuleType) and not _is_library(vars(value)):
            yield from named(fn, vars(value)).items()


def _is_library(namespace: Any) -> bool:
    module = namespace.get("__module__") or namespace.get("__name__")
    return str(module).partition(".")[0] in _LIBRARIES


@functools.lru_cache
def _slots(cls: type) -> list[str]:
    members = (item for base in cls.__mro__ for item in vars(base).items())
    return [name for name, member in members if inspect.ismemberdescriptor(member)]
