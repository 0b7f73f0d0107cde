"""The default implementation: `plain`'s formulas, with faster sums and written gradients."""

from jax_bn._core.tuned.gradients import infer, train
from jax_bn._core.tuned.sums import measure
from jax_bn._core.tuned.vectors import as_one, stored

__all__ = ["as_one", "infer", "measure", "stored", "train"]
