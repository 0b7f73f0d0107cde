"""Keeps a folded function to the weights of its first call, though each new shape traces it again.

Only a trace shows what a function reads. So if a new trace has other constants than the first, the
first call is traced again, and the two traces of that call show what has changed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_bn._tools.folding.arguments import is_variable
from jax_bn._tools.folding.program import Program
from jax_bn._tools.folding.tracing import are_equal, is_concrete, trace

_CHANGED = (
    "What the folded function closes over has changed since its first call, and it cannot compile "
    "these arguments with the values that it had then. Call folded again."
)

#: Under a new value, a nested `jit` does not reuse its traces.
_cache_key = jax.make_user_context(None)


class _Reading(NamedTuple):
    """What a trace took from the function's surroundings."""

    outline: list[Any]  # The kinds of its steps, and a hash of each number and NumPy array.
    arrays: list[Any]  # Its other constants.

    @classmethod
    def of(cls, top: Program) -> "_Reading":
        reading = cls([], [])
        for program in top.walk():
            reading.outline.extend(step.kind for step in program.steps)
            for var, value in program.constants.items():
                # A mutable array is read by a step with an effect, on each call.
                if any(not (step and step.eqn.effects) for step in program.users[var]):
                    reading.add(value)
        return reading

    def add(self, value: Any) -> None:
        if is_variable(value):  # With `hijax=True`, it is the constant.
            with jax.core.eval_context():
                value = value.get_raw_value()
        if isinstance(value, int | float | complex | np.ndarray | np.generic):
            self.outline.append(hash(np.asarray(value).tobytes()))
        else:
            self.outline.append(None)
            self.arrays.append(value)

    @property
    def ids(self) -> list[int]:
        return list(map(id, self.arrays))


class _Call(NamedTuple):
    types: list[Any]  # Of its packed arguments.
    reading: _Reading
    is_first: bool  # Whether it was the first call, or the first to read some array.


@jax.tree_util.register_static
class _History:
    """The calls that were first, and one for each set of static arguments."""

    def __init__(self) -> None:
        self.calls: list[_Call] = []

    def reconcile(self, fn: Callable[..., Any], packed: list[Any], program: Program) -> None:
        structure: Any = jax.tree.structure(packed)
        alike = {id(call) for call in self.calls if structure == jax.tree.structure(call.types)}
        earlier = [call for call in self.calls if call.is_first or id(call) in alike]
        new = _Reading.of(program)
        if all((new.outline, new.ids) != (old.outline, old.ids) for _, old, _ in earlier):
            for call in earlier:
                with _cache_key(object()):
                    now = _Reading.of(trace(fn, call.types)[0])
                if replaced := _replaced(call.reading, now):
                    if id(call) not in alike:  # This call may always have read the new array.
                        raise ValueError(_CHANGED)
                    new = _put_back(replaced, program)
        is_first = not earlier or bool({*new.ids}.difference(*(c.reading.ids for c in earlier)))
        # A hijax variable that is an argument cannot be traced again from its type.
        plain = all(isinstance(x, (jax.Array, jax.Ref)) for x in jax.tree.leaves(packed))
        if plain and (is_first or not alike):
            self.calls.append(_Call(jax.tree.map(jax.typeof, packed), new, is_first))


def keeping_first_weights(fn: Callable[..., Any]) -> Callable[[list[Any]], tuple[Program, Any]]:
    """`trace(fn, packed)`, with the first call's arrays in place of any that have been replaced."""
    # One for each mesh and each of JAX's settings, since a call may not trace under another.
    history = jax.jit(lambda: _History(), inline=True)

    def traced(packed: list[Any]) -> tuple[Program, Any]:
        program, results = trace(fn, packed)
        history().reconcile(fn, packed, program)
        return program, results

    return traced


def _replaced(old: _Reading, now: _Reading) -> list[tuple[Any, Any]]:
    """Each array that a call no longer reads, and the one that it reads instead."""
    if old.outline != now.outline:
        raise ValueError(_CHANGED)
    pairs = zip(old.arrays, now.arrays, strict=True)
    return [(a, b) for a, b in pairs if not (a is b or are_equal(a, b))]


def _put_back(replaced: list[tuple[Any, Any]], program: Program) -> _Reading:
    """Edits the program's own constants, and refuses if those are not all that has to change."""
    old = {id(b): a for a, b in replaced}
    program.constants.update({var: old.get(id(v), v) for var, v in program.constants.items()})
    reading = _Reading.of(program)
    can_swap = all(is_concrete(a) and is_concrete(b) and old[id(b)] is a for a, b in replaced)
    if not can_swap or old.keys() & reading.ids:
        raise ValueError(_CHANGED)
    return reading
