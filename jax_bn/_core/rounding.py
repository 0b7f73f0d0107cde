"""Adding a step that may be smaller than the last place of the number that it is added to.

Rounding to nearest loses such a step, every time, so an average would stall short of its target.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_bn._core.arrays import map_bits, widen


def add(value: Array, gap: Array, weight: ArrayLike, seed: Array | None) -> Array:
    """`value + weight * gap` in the dtype of `value`, right on average over different `seed`s.

    The step is rounded at random to whole units in the last place. With no seed, or a seed of 0,
    a step of less than a unit is rounded up.
    """
    if jnp.iscomplexobj(value):
        parts = (add(part(value), part(gap), weight, seed) for part in (jnp.real, jnp.imag))
        return lax.complex(*parts)
    info, wide, length = jnp.finfo(value.dtype), widen(value), weight * abs(gap)
    # Units stop shrinking where a float32 one would be subnormal, and so count as 0.
    smallest = max(float(info.tiny), float(jnp.finfo(jnp.float32).tiny) / float(info.eps) * 2)
    size = jnp.maximum(abs(wide), smallest)
    at_least_a_unit = jnp.maximum(length, size * (0.625 * float(info.eps)))  # 0.625 to 1.25 units.
    step = lax.clamp(-at_least_a_unit, gap, at_least_a_unit)
    if seed is not None:
        unit = _power_of_two(jnp.maximum(size, length)) * float(info.eps)
        units = length / unit  # Adding the random number to this would round it.
        whole = jnp.floor(units)
        units = jnp.where(uniform(seed).astype(units.dtype) < units - whole, whole + 1, whole)
        step = jnp.where(seed == 0, step, jnp.sign(gap) * units * unit)
    return (wide + step).astype(value.dtype)


def _power_of_two(x: Array) -> Array:
    """The largest that is at most the positive `x`."""
    return map_bits(lambda bits: bits & -(1 << jnp.finfo(x.dtype).nmant), x)


def uniform(seed: Array) -> Array:
    """A number in [0, 1) that looks random, from the bits of `seed`."""
    bits = lax.bitcast_convert_type(seed.astype(jnp.float32), jnp.uint32)
    for _ in range(2):
        bits = (bits ^ (bits >> 15)) * jnp.uint32(0x9E3779B1)  # 2**32 over the golden ratio
    return (bits >> 9).astype(jnp.float32) * 2.0**-23
