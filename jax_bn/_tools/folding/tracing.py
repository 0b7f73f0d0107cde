"""Traces a call into a program, and leaves the caller's models as they were."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import jax
import numpy as np
from jax.extend.core import Var

from jax_bn._tools import closure
from jax_bn._tools.folding import arguments
from jax_bn._tools.folding.program import Program, flatten
from jax_bn._tools.traced import DRAWS


def trace(fn: Callable[..., Any], packed: list[Any]) -> tuple[Program, Any]:
    """The program, and the structure of its packed result and new values of variables."""
    passed, counters = set[str](), set[str]()

    def traceable(packed: list[Any]) -> list[Any]:
        inputs = arguments.unpack(packed)
        arguments.check(inputs)
        copy, models = _with_own_models(fn)
        passed.update(arguments.variables(inputs.named()))
        held = arguments.variables(models)
        counters.update(name for name in held if type(held[name]).__name__ == "RngCount")
        run = partial(copy, *inputs.args, **inputs.kwargs)
        return arguments.pack(arguments.observe(run, models | inputs.named()))

    with _sparing_models(fn, *(x for x in packed if not isinstance(x, jax.Array))):
        jaxpr, shapes = jax.make_jaxpr(traceable, return_shape=True)(packed)
    program = flatten(jaxpr)

    # Each output travels as its position, while the variables that only seem new are dropped.
    result, written = arguments.numbered(jax.tree.structure(shapes))
    changes = {}
    for name, (old, new) in written.items():
        if not _is_same(program, old, new):
            if name in passed:
                changes[name] = new
            elif name not in counters or _draws(program):
                raise arguments.lost(name)
    kept, results = jax.tree.flatten(arguments.pack((result, changes)))
    return program.returning([program.outputs[i] for i in kept]), results


def _with_own_models(fn: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    """`fn` on copies of the NNX models that it holds directly, and those copies by name.

    `nnx.remat` and `nnx.jit` write to a model, which Flax allows only in the trace that made it.
    """
    models: dict[str, Any] = {}

    def copy(name: str, value: Any) -> Any:
        if _is_model(value):
            return models.setdefault(name, arguments.unpack(arguments.pack(value)))
        if isinstance(value, MethodType):
            return MethodType(value.__func__, copy(name, value.__self__))
        if type(value) is partial:
            args = (copy(f"{name}.args[{i}]", arg) for i, arg in enumerate(value.args))
            keywords = {key: copy(key, arg) for key, arg in value.keywords.items()}
            return partial(copy(name, value.func), *args, **keywords)
        return value

    if not isinstance(fn, FunctionType):
        return copy("fn", fn), models
    names, cells = fn.__globals__, closure.cells(fn)
    if found := {n: copy(n, v) for n, v in closure.named(fn, names).items() if _is_model(v)}:
        names = names | found
    for name, cell in cells.items():
        with contextlib.suppress(ValueError):  # The cell may be empty.
            if _is_model(cell.cell_contents):
                cells[name] = CellType(copy(name, cell.cell_contents))
    rebound = FunctionType(fn.__code__, names, fn.__name__, fn.__defaults__, (*cells.values(),))
    rebound.__kwdefaults__ = fn.__kwdefaults__
    return rebound if models else fn, models


@contextlib.contextmanager
def _sparing_models(*roots: Any) -> Iterator[None]:
    """An NNX transform empties a module before it finds that it may not write to it."""
    saved = [(vars(x), dict(vars(x))) for _, x in closure.reachable(*roots) if _is_model(x)]
    try:
        yield
    except BaseException as error:
        for attributes, old in saved:
            attributes.update(old)
        if saved and "different trace level" in str(error):
            raise ValueError(
                "The folded function writes to an NNX model that it holds through another object "
                "or function. Training mode does that, and so does an nnx.remat, nnx.jit or "
                "nnx.scan inside the model. Pass the model as an argument, or call model.eval() "
                "and fold the model itself."
            ) from error
        raise


def _is_model(value: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")  # Flax is optional.
    return nnx is not None and issubclass(type(value), nnx.Pytree)


def _draws(program: Program) -> bool:
    """Whether it uses random numbers. A bridged model advances its counters even if it does not."""
    return any(step.kind in DRAWS for inner in program.walk() for step in inner.steps)


def _is_same(program: Program, old: Any, new: Any) -> bool:
    def same(i: Any, j: Any) -> bool:
        if not (isinstance(i, np.int32) and isinstance(j, np.int32)):
            return are_equal(i, j)
        a, b = program.outputs[i], program.outputs[j]
        return a is b or are_equal(value(a), value(b))

    def value(var: Var) -> Any:
        return program.constants.get(var, var)

    new = jax.tree.leaves(new)
    return len(old) == len(new) and all(map(same, old, new))


def are_equal(a: Any, b: Any) -> bool:
    """Whether two settings or concrete arrays are the same."""
    if not (is_concrete(a) and is_concrete(b)):
        return isinstance(a, int | float | str | bytes | None) and type(a) is type(b) and a == b
    with jax.core.eval_context():
        return jax.typeof(a) == jax.typeof(b) and bool((a == b).all())


def is_concrete(x: Any) -> bool:
    """Whether this is an array whose values can be read, and not a tracer or a donated one."""
    if isinstance(x, jax.Array):
        return not (isinstance(x, jax.core.Tracer) or x.is_deleted())
    return isinstance(x, np.ndarray)
