"""The public transformation."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar, cast

import jax

from jax_bn._tools.closure import reachable
from jax_bn._tools.folding import arguments, rewrite
from jax_bn._tools.folding.arguments import Arguments
from jax_bn._tools.folding.constants import keeping_first_weights
from jax_bn._tools.folding.explain import Explanation, explanation
from jax_bn._tools.folding.plan import plan
from jax_bn._tools.folding.sites import Site
from jax_bn._tools.folding.tracing import trace

P = ParamSpec("P")
R = TypeVar("R", covariant=True)


class FoldedFunction(Protocol[P, R]):
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...

    def count(self, *args: P.args, **kwargs: P.kwargs) -> int: ...

    def explain(self, *args: P.args, **kwargs: P.kwargs) -> Explanation: ...


def folded(fn: Callable[P, R]) -> FoldedFunction[P, R]:
    """Returns `fn`, compiled, with each inference-mode batch norm folded into the layer next to it.

    Where the output of a convolution or matrix product goes only into a per-feature scale and
    shift, the scale moves onto the kernel. So does that of a norm directly before a dense layer or
    an unpadded convolution. Results and gradients are those of `fn`, to rounding. It reads the
    traced program, so the layers may come from any library.

    Weights that `fn` closes over are folded once, and stay those of the first call. After changing
    them, call `folded` again. Weights that are arguments are folded on each call, where the kernel
    is smaller than the layer's output, and gradients reach them.

    Args:
        fn: Any function that JAX can trace. Arguments that are not arrays are static. New values
            that it gives to the NNX variables of its arguments are kept.

    Returns:
        A function with the signature of `fn`. Its `count(*args, **kwargs)` is the number of layers
        that such a call folds, and its `explain(*args, **kwargs)` lists each batch norm and why it
        is left, if it is. Neither runs the call, so both accept `jax.ShapeDtypeStruct`s.

    >>> kernel, mean, var = jnp.array([[1.0, 2.0]]), jnp.array([1.0, 0.0]), jnp.array([4.0, 16.0])
    >>> predict = jax_bn.folded(lambda x: (x @ kernel - mean) / jnp.sqrt(var))
    >>> x = jnp.array([[3.0]])
    >>> print(predict(x), predict.count(x))
    [[1.  1.5]] 1
    """
    if not callable(fn):
        raise TypeError(f"fn has type {type(fn).__name__}; expected a function.")

    compiled = _Compiled(fn)

    @functools.wraps(fn, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        inputs = Arguments(args, kwargs)
        result, changes = arguments.unpack(compiled(arguments.pack(inputs)))
        if changes:
            arguments.write_back(inputs, changes)
        return result

    def count(*args: Any, **kwargs: Any) -> int:
        program, _ = trace(fn, arguments.pack(Arguments(args, kwargs)))
        return plan(Site(program)).count()

    def explain(*args: Any, **kwargs: Any) -> Explanation:
        packed = arguments.pack(Arguments(args, kwargs))
        program, _ = trace(fn, packed)
        chosen = plan(Site(program))
        paths = dict(zip(program.inputs, arguments.paths(packed), strict=True))
        held = {id(value): [*map(str, names)] for names, value in reversed(reachable(fn))}
        for site in chosen.site.walk():
            paths |= {var: held.get(id(value), []) for var, value in site.program.constants.items()}
        return explanation(chosen, paths)

    vars(wrapper).update(count=count, explain=explain)
    return cast(FoldedFunction[P, R], wrapper)


class _Compiled:
    """`fn`, folded and compiled, from packed arguments to packed results."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fold_arguments, traced = True, keeping_first_weights(fn)

        @functools.partial(jax.jit, inline=True, static_argnums=(1, 2))
        def run_folded(packed: list[Any], fold_arguments: bool, check: bool) -> Any:
            program, results = traced(packed)
            chosen, inputs = plan(Site(program)), jax.tree.leaves(packed)
            chosen = chosen if fold_arguments else chosen.without_arguments()
            can_repeat = not any(step.eqn.effects for step in program.steps)
            sound = chosen.suits(inputs) if check and can_repeat else None
            return results.unflatten(rewrite.run(chosen, *inputs)), sound

        self._run = run_folded

    def __call__(self, packed: list[Any]) -> list[Any]:
        """Starts again, and stops folding arguments, if their values turn out not to suit it."""
        concrete = not any(isinstance(x, jax.core.Tracer) for x in packed)
        results, sound = self._run(packed, self._fold_arguments, concrete)
        if sound is None or isinstance(sound, jax.core.Tracer) or sound:
            return results
        self._fold_arguments = False
        return self(packed)
