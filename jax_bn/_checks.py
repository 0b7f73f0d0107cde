"""Argument checks. Each error names the argument, what came and what was expected."""

import math
import operator
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

from jax_bn._devices import Shards
from jax_bn._types import Axes, Axis, Renorm, State


def as_axes(axis: Axis) -> Axes:
    try:
        return tuple(map(operator.index, (axis,) if hasattr(axis, "__index__") else axis))
    except TypeError:
        raise TypeError(f"axis is {axis!r}; expected an integer or a sequence of them.") from None


def in_range(name: str, value: Any, low: float, high: float = math.inf) -> None:
    """Checks a scalar, as far as it is known: a traced one shows only its shape."""
    if not isinstance(value, int | float):
        if getattr(value, "ndim", None) != 0:
            raise TypeError(f"{name} is {value!r}; expected a scalar.")
        if isinstance(value, Tracer):
            return
    if not low <= value <= high:
        expected = f"at least {low}" if high == math.inf else f"a value in [{low}, {high}]"
        raise ValueError(f"{name} is {value}; expected {expected}.")


def integer(name: str, value: Any, low: int) -> int:
    if not isinstance(value, int | Integral) or value < low:
        raise ValueError(f"{name} is {value!r}; expected a Python integer of at least {low}.")
    return int(value)


def mode(flag: Any, name: str = "training") -> bool | Array:
    """A flag as a Python bool, unless it is traced."""
    in_range(name, flag, 0, 1)
    return flag if isinstance(flag, Tracer) else bool(flag)


def options(
    *,
    momentum: Any = None,
    epsilon: Any = 0,
    ddof: Any = 0,
    group_size: Any = None,
    renorm: Any = None,
    **_: Any,
) -> None:
    """Checks the options that do not depend on the input."""
    in_range("epsilon", epsilon, 0)
    integer("ddof", ddof, 0)
    if momentum is not None:
        in_range("momentum", momentum, 0, 1)
    if group_size is not None:
        integer("group_size", group_size, 1)
    if renorm is None:
        return
    record("renorm", renorm, Renorm)
    in_range("renorm.r_max", renorm.r_max, 1)
    in_range("renorm.d_max", renorm.d_max, 0)
    in_range("renorm.warmup_steps", renorm.warmup_steps, 0)


def needs_count(momentum: ArrayLike | None, debias: bool, renorm: Renorm | None = None) -> bool:
    """Whether these options read `State.count`."""
    warmup = renorm.warmup_steps if isinstance(renorm, Renorm) else 0
    return bool(debias or momentum is None or isinstance(warmup, Tracer) or warmup > 0)


def record(name: str, value: Any, cls: type) -> None:
    if not isinstance(value, cls):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a jax_bn.{cls.__name__}.")


def has_count(state: State, *options: Any) -> None:
    if state.count is None and needs_count(*options):
        raise ValueError(
            "state.count is None; expected an array of update counts, which debias, "
            "momentum=None and a renorm warm-up need."
        )


def split_axes(shape: Sequence[int], axis: Axes, name: str = "x") -> tuple[Axes, tuple[int, ...]]:
    """The reduced axes, and the shape of the features, in the order that the array has them."""
    rank = len(shape)
    shown = axis[0] if len(axis) == 1 else axis
    if not all(-rank <= a < rank for a in axis):
        raise ValueError(
            f"axis {shown} is out of range for {name} of shape {tuple(shape)}; "
            f"expected {-rank} <= axis < {rank}."
        )
    features = {a % rank for a in axis}
    if len(features) < len(axis):
        raise ValueError(f"axis {shown} has a repeated axis; expected each at most once.")
    reduced = tuple(a for a in range(rank) if a not in features)
    return reduced, tuple(shape[a] for a in sorted(features))


def feature_shapes(expected: tuple[int, ...], source: str, **groups: Any) -> None:
    """Checks that each array, or each field of a record, has one value for each feature."""
    for name, group in groups.items():
        record = hasattr(group, "_fields")
        for field, value in group._asdict().items() if record else [("", group)]:
            if value is None or (field == "count" and jnp.ndim(value) == 0):
                continue
            if jnp.shape(value) != expected:
                raise ValueError(
                    f"{name}{'.' * record}{field} has shape {jnp.shape(value)}; expected "
                    f"{expected}, the features of {source}."
                )


def batch_axes(x: Array, axis: Axes, **vectors: Any) -> Axes:
    """The reduced axes of `x`, whose features must match `vectors`."""
    axes, features = split_axes(x.shape, axis)
    shown = axis[0] if len(axis) == 1 else axis
    feature_shapes(features, f"x (shape {x.shape}, axis={shown})", **vectors)
    return axes


def has_batch(x: Array, axes: Axes, shards: Shards | None) -> None:
    if not axes and shards is None:
        raise ValueError(
            f"x of shape {x.shape} has no axis to reduce; expected a batch axis beside the "
            "features. Under vmap, pass the whole batch, or name the mapped axis and pass "
            "axis_name."
        )


def groups_fit(x: Array, axes: Axes, shards: Shards | None, group_size: int) -> None:
    if 0 not in axes:
        raise ValueError(
            f"group_size needs examples along axis 0, but in x of shape {x.shape} that is a "
            "feature axis."
        )
    sharing = 1 if shards is None or len(x) % group_size == 0 else shards.size or 1
    if len(x) * sharing % group_size:
        raise ValueError(
            f"group_size is {group_size}; expected a divisor of the batch size, {len(x) * sharing}."
        )


def as_mask(mask: ArrayLike | None, x: Array) -> Array | None:
    """The mask as booleans, with the rank of `x`."""
    if mask is None:
        return None
    mask = jnp.asarray(mask).astype(bool)
    missing = x.ndim - mask.ndim
    ones = (1,) * missing
    trailing, leading = ones + mask.shape, mask.shape + ones

    def fits(shape: tuple[int, ...]) -> bool:
        return missing >= 0 and all(m in (1, n) for m, n in zip(shape, x.shape, strict=True))

    came = f"mask of shape {mask.shape}"
    as_leading = f"mask[...{', None' * missing}]"
    if missing > 1:
        as_leading += " (mask[..., None] for each missing axis)"
    if not fits(trailing):
        hint = f" For the leading axes, pass {as_leading}." if fits(leading) else ""
        raise ValueError(f"{came} does not broadcast to x of shape {x.shape}.{hint}")
    if fits(leading) and leading != trailing:
        raise ValueError(
            f"{came} is ambiguous for x of shape {x.shape}: pass {as_leading} for the leading "
            f"axes, or mask[{'None, ' * missing}...] for the trailing ones."
        )
    return jnp.expand_dims(mask, range(missing))
