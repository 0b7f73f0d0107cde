"""How the arithmetic on per-feature vectors is traced and stored."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jax_bn._xla import in_form

T = TypeVar("T")


def as_one(f: Callable[..., T], *static: Any) -> Callable[..., T]:
    """`f(*static, ...)`, which returns vectors, as one operation that a quantiser leaves whole."""
    compiled = jax.jit(jax.disable_jit()(functools.partial(f, *static)))  # One trace, not many.
    whole = jax.custom_jvp(lambda *args: compiled(*args))
    whole.defjvp(lambda primals, tangents: jax.jvp(compiled, primals, tangents))
    return whole


def stored(vectors: T, shape: tuple[int, ...]) -> T:
    """The same pytree of vectors, for an input of that shape. A CPU computes them together."""
    return in_form(lambda form, v: form.stored(jax.tree.leaves(v), shape), vectors, like=vectors)
