"""The arithmetic of one fold, for a scale and shift on each side of a product:

((a * x + b) @ kernel) * c + d  =  x @ (a * kernel * c) + ((b @ kernel) * c + d)
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Var

from jax_bn._core.arrays import widen
from jax_bn._tools.folding import chains
from jax_bn._tools.folding.chains import Chain, Term
from jax_bn._tools.folding.program import Step, type_of


class Weights(NamedTuple):
    """A folded layer. The vectors broadcast against the product's output."""

    kernel: Array
    bias: Array | None
    fill: Array | None = None  # What bad padding comes out as.
    unscale: Array | None = None  # From the output less `fill`, back to what the padding test read.


class Factors(NamedTuple):
    """What a fold does to a kernel, in float32 or wider."""

    scale: Array  # Broadcasts against the kernel.
    bias: Array
    input_shift: Array


def factors(chain: Chain, kernel: Array, *operands: Array) -> Factors:
    """Takes the values of `chain.weights`."""
    dtype, split = _working_dtype(chain), len(chain.before.terms)
    axes = chain.kernel.outputs
    features = [kernel.shape[axes[a]] if a in axes else 1 for a in range(_output(chain).ndim)]
    scale, bias = _scale_and_shift(chain.after.terms, operands[split:], features, dtype)
    on_kernel, shift = _rearranged(scale, axes, kernel.ndim), jnp.zeros((), dtype)
    if terms := chain.before.terms:
        first, shift = _scale_and_shift(terms, operands[:split], terms[0].elements.shape, dtype)
        others = [axis for axis in range(kernel.ndim) if axis not in axes.values()]
        through = kernel.astype(dtype) * _onto_inputs(chain, shift, kernel)
        back = {theirs: ours for ours, theirs in axes.items()}
        bias += _rearranged(through.sum(others, keepdims=True), back, bias.ndim) * scale
        on_kernel *= _onto_inputs(chain, first, kernel)
    return Factors(on_kernel, bias, shift)


def prepare(chain: Chain, kernel: Array, *operands: Array) -> Weights:
    """Takes the values of `chain.weights`."""
    scale, bias, _ = factors(chain, kernel, *operands)
    scaled = lax.mul(lax.convert_element_type(kernel, scale.dtype), scale)
    shifts = any(step.kind in chains.SHIFTS for step in chain.steps)
    weights = Weights(lax.convert_element_type(scaled, kernel.dtype), bias if shifts else None)
    if padding := chain.after.padding:
        terms = chain.after.terms[padding.position :]
        last = operands[len(operands) - len(terms) :]
        gain, fill = _scale_and_shift(terms, last, bias.shape, bias.dtype)
        weights = weights._replace(fill=fill, unscale=1 / jnp.where(gain == 0, 1, gain))
    return weights


def is_sound(chain: Chain, kernel: Array, *operands: Array) -> Array:
    """Whether the folded kernel stays well within its dtype, and its bias cancels few digits.

    A large bias takes a large mean off the product, and leaves the kernel's rounding error behind.
    It may cost half of the digits, since the unfolded product is rounded at that size too. A mean
    that came off before the product cost nothing, so it may cost only a quarter.
    """
    limits, found = jnp.finfo(kernel.dtype), factors(chain, kernel, *operands)
    eps, tiny, huge = float(limits.eps), float(limits.tiny), float(limits.max)
    size, scale, bias, shift = (jnp.abs(widen(a)).max() for a in (kernel, *found))
    vanishes = (size * scale < tiny / eps) & (size > 0) & (scale > 0)
    return (size * scale < huge**0.5) & ~vanishes & (bias < eps**-0.5) & (shift < eps**-0.25)


def applied(chain: Chain, weights: Var) -> Step:
    """The step that replaces a chain's. `weights` will hold its `Weights`."""
    product, position, padding = chain.product, chain.kernel.position, chain.after.padding
    x = start = product.inputs[1 - position]
    if chain.before.terms:
        start = chain.before.terms[0].step.inputs[chain.before.terms[0].reflected]
    (output,) = chain.steps[-1].outputs
    dtype = _widest(*product.outputs, output)  # A wider bias would cost a GPU a second kernel.
    masks = _masks(chain)

    def multiply(x: Array, kernel: Array) -> Array:
        return product(*((x, kernel) if position else (kernel, x)))[0]

    def apply(weights: Weights, value: Array, *mask_values: Array) -> list[Array]:
        value = lax.convert_element_type(_moved(chain.before, value), type_of(x).dtype)
        guarded = padding and not chain.site.knows(*chain.weights)
        y = (_ignoring_bad_values(multiply) if guarded else multiply)(value, weights.kernel)
        y = lax.convert_element_type(y, dtype)
        if (bias := weights.bias) is not None:
            y = lax.add(y, bias if bias.dtype == dtype else _spread(bias, y))
        vectors = [_moved(chain.after, _spread(v, y)) for v in weights[2:] if v is not None]
        y = _moved(chain.after, y)
        if padding:
            fill, unscale = vectors
            condition, _, tested = padding.select.inputs
            given = dict(zip(masks, mask_values, strict=True))
            given[tested] = ((y - fill) * unscale).astype(type_of(tested).dtype)
            y = lax.select(chain.site.program.evaluate([condition], given)[0], y, fill)
        return [lax.convert_element_type(y, type_of(output).dtype)]

    return Step(product.eqn, [weights, start, *masks], [output], apply)


def _masks(chain: Chain) -> list[Var]:
    """What the padding test reads, apart from the values that it tests."""
    test = chain.after.padding.test if chain.after.padding else []
    own = {var for step in chain.steps for var in step.outputs}
    return [var for step in test for var in step.inputs if var not in own]


def _ignoring_bad_values(multiply: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    """Keeps NaN padding out of the kernel's gradient, which the scale's is now computed from."""

    def finite(x: Array) -> Array:
        """Without the barrier, a CPU selects inside a transposing copy, which is far slower."""
        return lax.optimization_barrier(jnp.where(jnp.isfinite(x), x, 0))

    guarded = jax.custom_jvp(multiply)
    guarded.defjvps(
        lambda dx, _, x, kernel: multiply(dx, kernel),
        lambda d_kernel, _, x, kernel: multiply(finite(x), d_kernel),
    )
    return guarded


def _moved(side: chains.Side, y: Array) -> Array:
    for move in side.moves():
        (y,) = move(y)
    return y


def _output(chain: Chain) -> jax.core.ShapedArray:
    return type_of(chain.product.outputs[0])


def _working_dtype(chain: Chain) -> np.dtype:
    last = chain.steps[-1].outputs
    return np.promote_types(_widest(*chain.weights, *chain.product.outputs, *last), np.float32)


def _widest(*variables: Var) -> np.dtype:
    dtypes = [type_of(var).dtype for var in variables]
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*dtypes)


def _scale_and_shift(
    terms: Sequence[Term], operands: Sequence[Array], shape: Sequence[int], dtype: Any
) -> tuple[Array, Array]:
    """Composes the terms into `scale * y + shift`."""
    scale, shift = (lax.full(shape, start, dtype) for start in (1, 0))
    for (step, reflected, _, index), operand in zip(terms, operands, strict=True):
        op, value = getattr(lax, step.kind), _take(lax.convert_element_type(operand, dtype), index)
        shift = op(value, shift) if reflected else op(shift, value)
        if step.kind in chains.SCALES:
            scale = op(scale, value)
        elif step.kind == "sub" and reflected:
            scale = lax.neg(scale)
    return scale, shift


def _take(operand: Array, index: np.ndarray) -> Array:
    """`operand.ravel()[index]`, whole on every device so that it suits any kernel's sharding."""
    sharding = jax.typeof(operand).sharding
    if any(sharding.spec):
        operand = jax.sharding.reshard(operand, sharding.update(spec=jax.P()))
    if np.array_equal(index.ravel(), np.arange(operand.size)):
        return lax.reshape(operand, index.shape)
    return operand.ravel()[index]


def _spread(vector: Array, y: Array) -> Array:
    """Broadcasts before it casts, so that the gradient of `vector` is not summed in bfloat16."""
    sharding = jax.typeof(y).sharding
    placement = sharding if any(sharding.spec) else None
    vector = lax.broadcast_in_dim(vector, y.shape, range(y.ndim), out_sharding=placement)
    return lax.convert_element_type(vector, y.dtype)


def _onto_inputs(chain: Chain, vector: Array, kernel: Array) -> Array:
    """A vector over the features of the product's input, laid out to broadcast to the kernel."""
    groups = chain.product.params.get("feature_group_count", 1)
    if groups == 1:
        return _rearranged(vector, chain.kernel.inputs, kernel.ndim)
    (outputs,), (inputs,) = chain.kernel.outputs.values(), chain.kernel.inputs.values()
    by_output = jnp.repeat(vector.reshape(groups, -1), kernel.shape[outputs] // groups, 0)
    return _rearranged(by_output, {0: outputs, 1: inputs}, kernel.ndim)


def _rearranged(array: Array, axes: dict[int, int], ndim: int) -> Array:
    """Moves each axis in `axes` to its new place among `ndim`. The other axes have size 1."""
    order = sorted(range(array.ndim), key=lambda axis: axes.get(axis, -1))
    sizes = {new: array.shape[old] for old, new in axes.items()}
    return lax.reshape(lax.transpose(array, order), [sizes.get(axis, 1) for axis in range(ndim)])
