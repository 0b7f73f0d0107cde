"""Recalibration of a Linen model."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax.numpy as jnp
from flax.core import FrozenDict, freeze
from flax.traverse_util import flatten_dict, unflatten_dict

from jax_bn import _recalibration
from jax_bn.linen._module import STATS

Variables = Mapping[str, Any]
Flat = dict[tuple[str, ...], Any]


def recalibrate(
    forward: Callable[[Variables, Any], tuple[Any, Variables]],
    variables: Variables,
    batches: Iterable[Any],
) -> Variables:
    """Returns `variables` with each layer's running statistics pooled exactly over `batches`.

    Frozen layers, and layers that `forward` does not run in training mode, keep theirs.

    Args:
        forward: `forward(variables, batch)` returns `model.apply(..., mutable=["batch_stats"])` in
            training mode, best with dropout off. It is compiled once for each batch shape.
        variables: The model's variables.
        batches: Any iterable, read once. Batches may differ in size.

    >>> from jax_bn.linen import BatchNorm, recalibrate
    >>> model = BatchNorm(use_running_average=False)
    >>> batches = jnp.array([[[0.0], [2.0]], [[10.0], [12.0]]])
    >>> forward = lambda variables, x: model.apply(variables, x, mutable=["batch_stats"])
    >>> stats = recalibrate(forward, model.init(jax.random.key(0), batches[0]), batches)
    >>> print(stats["batch_stats"]["mean"], stats["batch_stats"]["var"])
    [6.] [26.]
    """
    if STATS not in variables:
        raise ValueError(f"variables has the collections {list(variables)}; expected {STATS!r}.")
    old: Flat = flatten_dict(variables[STATS])
    layers = [path[:-1] for path in old if path[-1] == "mean" and (*path[:-1], "var") in old]
    tallies = {(*path, "tally"): _recalibration.empty_tally(old[*path, "mean"]) for path in layers}
    others = {name: value for name, value in variables.items() if name != STATS}

    def step(others: Variables, stats: Flat, batch: Any) -> Flat:
        result = forward({**others, STATS: unflatten_dict(stats)}, batch)
        if not (
            isinstance(result, tuple) and isinstance(result[-1], Mapping) and STATS in result[-1]
        ):
            raise TypeError(
                f"forward returned a {type(result).__name__} with no new {STATS!r}; expected the "
                f"result of model.apply(..., mutable=[{STATS!r}])."
            )
        return stats | flatten_dict(result[-1][STATS])

    new: Flat = _recalibration.stream(step, others, old | tallies, batches)
    for path in layers:
        mean = (*path, "mean")
        if not new[*path, "tally"].count.any() and not jnp.array_equal(new[mean], old[mean], True):
            raise TypeError(
                f"The layer at {'/'.join(path)!r} moves its own statistics; expected a "
                "jax_bn.linen.BatchNorm, which can be recalibrated."
            )
    _recalibration.check_used(new[path] for path in tallies)

    stats = {path: new[path] if path[:-1] in layers else value for path, value in old.items()}
    result = {**variables, STATS: unflatten_dict(stats)}
    return freeze(result) if isinstance(variables, FrozenDict) else result
