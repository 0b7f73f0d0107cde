"""Guards against what JAX and XLA would otherwise do, on every platform."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

T = TypeVar("T")


def prevent_fma(x: Array) -> Array:
    """Forces the product or quotient `x` to be rounded before it is used. Turns inf into NaN.

    XLA copies cheap arithmetic into each kernel that uses it. If some of the copies were fused
    with the addition that follows, the kernels would disagree on the value. None fuses across a
    select.
    """
    return jnp.where(jnp.isfinite(x), x, x * 0)


def prevent_nested_jits(f: Callable[..., T]) -> Callable[..., T]:
    """Traces `f` faster, where it is being traced anyway.

    Each operator and `jax.numpy` function is a `jit` of its own, which JAX would trace, lower and
    differentiate apart for every new shape.
    """
    return jax.disable_jit()(f)


def prevent_stored_activations(f: Callable[..., T]) -> Callable[..., T]:
    """Makes the backward pass of the elementwise `f` store its arguments and nothing else.

    Computing an activation again, inside a kernel that runs anyway, is cheaper than writing it out
    and reading it back.
    """
    return jax.checkpoint(prevent_nested_jits(f), prevent_cse=False)
