"""Adding a step that may be smaller than the last place of the number that it is added to.

Rounding to nearest loses such a step, every time, so an average would stall short of its target.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jax_bn._core.arrays import widen

# A step of this many units in the last place loses at most 1/2048 of itself to rounding.
_LARGE_STEP = 1024


def add_unbiased(value: Array, step: Array, seed: Array) -> Array:
    """`value + step`, rounded up or down such that it is right on average over real `seed`s."""
    chance = _uniform(seed)

    def whole_units(step: Array, unit: Array) -> Array:
        size = jnp.minimum(abs(step), _LARGE_STEP * unit)
        rounded = jnp.floor(size / unit + chance.astype(step.dtype)) * unit
        return jnp.where(size < abs(step), step, jnp.copysign(rounded, step))

    return _add(whole_units, value, step)


def add_at_least_a_unit(value: Array, gap: Array, weight: Array) -> Array:
    """`value + weight * gap`, moved by at least a unit in the last place if `gap` is that wide.

    This needs no seed, and cannot stall even if the same step comes again and again.
    """

    def lengthened(gap: Array, unit: Array) -> Array:
        length = jnp.maximum(weight * abs(gap), unit)
        return jnp.minimum(jnp.maximum(gap, -length), length)

    return _add(lengthened, value, gap)


def _add(adjust: Callable[[Array, Array], Array], value: Array, step: Array) -> Array:
    """`value + adjust(step, unit)` in the dtype of `value`, one real component at a time."""
    if jnp.iscomplexobj(value):
        parts = (map(part, (value, step)) for part in (jnp.real, jnp.imag))
        return lax.complex(*(_add(adjust, *part) for part in parts))
    wide = widen(value)
    unit = jnp.maximum(_power_of_two(wide), _floor(value.dtype)) * float(jnp.finfo(value.dtype).eps)
    return (wide + adjust(step, unit)).astype(value.dtype)


def _power_of_two(x: Array) -> Array:
    """The largest power of two that is at most `abs(x)`."""
    info = jnp.finfo(x.dtype)
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"int{info.bits}"))
    return lax.bitcast_convert_type(bits & ((2**info.nexp - 1) << info.nmant), x.dtype)


@functools.cache
def _floor(dtype: jnp.dtype) -> float:
    """Below this, units stop shrinking. XLA would flush a subnormal float32 unit to zero."""
    info = jnp.finfo(dtype)
    return max(float(info.tiny), float(jnp.finfo(jnp.float32).tiny) / float(info.eps))


def _uniform(seed: Array) -> Array:
    """A number in [0, 1) that looks random, from the bits of `seed`."""
    bits = lax.bitcast_convert_type(seed.astype(jnp.float32), jnp.uint32)
    for _ in range(2):
        bits = (bits ^ (bits >> 15)) * jnp.uint32(0x9E3779B1)  # 2**32 over the golden ratio
    return (bits >> 9).astype(jnp.float32) * 2.0**-23
