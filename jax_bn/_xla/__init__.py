"""Everything that exists for XLA's sake. None of it changes a result beyond rounding."""

from jax_bn._xla.forms import MOST_TO_GATHER, Form, vector_shape
from jax_bn._xla.guards import prevent_fma, prevent_nested_jits, prevent_stored_activations
from jax_bn._xla.primitives import (
    in_form,
    prevent_recomputed_cotangent,
    prevent_recomputed_vectors,
    spread,
    sums,
)

__all__ = [
    "MOST_TO_GATHER",
    "Form",
    "in_form",
    "prevent_fma",
    "prevent_nested_jits",
    "prevent_recomputed_cotangent",
    "prevent_recomputed_vectors",
    "prevent_stored_activations",
    "spread",
    "sums",
    "vector_shape",
]
