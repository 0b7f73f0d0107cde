"""Everything that exists for XLA's sake. None of it changes a result beyond rounding."""

from jax_bn._xla.forms import Form, vector_shape
from jax_bn._xla.primitive import in_form, transposed_in_form

__all__ = ["Form", "in_form", "transposed_in_form", "vector_shape"]
