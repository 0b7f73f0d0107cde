"""What the traced program of a survey shows, and no list of the model's modules does."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
from jax import Array
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from jax_bn._tools.tally import MARK

#: The primitives that draw random numbers.
DRAWS = {"random_bits", "random_gamma", "rng_bit_generator", "rng_uniform", "threefry2x32"}


class Traced:
    """The program of `step(probes, model, batch)`, which returns new probes by path."""

    def __init__(self, step: Any, probes: Mapping[str, Any], model: Any, batch: Any) -> None:
        traced = step.trace(probes, model, batch)
        (self._jaxpr,) = core.jaxprs_in_params({"program": traced.lojax.jaxpr})
        self._batch = jax.tree.leaves(batch)
        self._inputs = jax.tree.leaves((probes, model)) + self._batch
        self._outputs = [keys[0].key for keys, _ in jax.tree.leaves_with_path(traced.out_info)]

        #: The shape of each measured layer's input, in the order of their first calls.
        self.inputs: dict[str, tuple[int, ...]] = {}
        for step in _steps(self._jaxpr):
            for scope in step.source_info.name_stack.stack:
                if scope.name.startswith(MARK):
                    self.inputs.setdefault(scope.name.removeprefix(MARK), _shape(step))

    def check_has_batch_axis(self) -> None:
        """Flax's convolutions take a lone image too, and give it a batch axis for the while."""
        rank = max((getattr(leaf, "ndim", 0) for leaf in self._batch), default=0)
        for step in _steps(self._jaxpr):
            if step.primitive is not jax.lax.conv_general_dilated_p:
                continue
            shape, axis = _shape(step), step.params["dimension_numbers"].out_spec[0]
            for path, own in self.inputs.items():
                if shape[axis] == 1 and len(shape) > rank and len(shape) == len(own) + 1:
                    raise ValueError(
                        f"Layer {path!r} got an input of shape {own}, which is one example with no "
                        "batch axis; expected each item of batches to be a batch."
                    )

    def check_not_random(self) -> None:
        if self._is_random(set(self._outputs)):
            path = next(path for path in self.inputs if self._is_random({path}))
            raise ValueError(
                f"A random draw reaches layer {path!r}, so its statistics would not be those of "
                "inference. Flax's Dropout is off; turn off the rest, such as stochastic depth, "
                "by running the whole model in inference mode. For noise that inference has too, "
                "draw from a jax.random.key in the batch."
            )

    def _is_random(self, paths: set[str]) -> bool:
        """Whether those layers' tallies depend on a draw, unless all keys come from the batch."""
        needed, used = dce_jaxpr(self._jaxpr, [path in paths for path in self._outputs])
        first = len(self._inputs) - len(self._batch)
        keys = [i for i, leaf in enumerate(self._inputs) if used[i] and _is_key(leaf)]
        draws = any(step.primitive.name in DRAWS for step in _steps(needed))
        return draws and not (keys and min(keys) >= first)


def _steps(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Every equation in the order that they run, nested ones included."""
    for step in jaxpr.eqns:
        yield step
        for body in core.jaxprs_in_params(step.params):
            yield from _steps(body)


def _shape(step: Any) -> tuple[int, ...]:
    return step.outvars[0].aval.shape


def _is_key(value: Any) -> bool:
    return isinstance(value, Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
