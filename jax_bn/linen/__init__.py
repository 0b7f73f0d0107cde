"""Batch norm for Flax Linen."""

from jax_bn.linen._module import BatchNorm
from jax_bn.linen._recalibrate import recalibrate

__all__ = ["BatchNorm", "recalibrate"]
