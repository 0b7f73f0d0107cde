"""Batch norm for Flax NNX."""

from jax_bn.nnx._convert import convert
from jax_bn.nnx._module import BatchNorm
from jax_bn.nnx._recalibrate import recalibrate

__all__ = ["BatchNorm", "convert", "recalibrate"]
