"""Running a model over batches, with a tally in each layer that is to be measured."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax

from jax_bn._tools.batches import traceable
from jax_bn._tools.closure import fingerprint
from jax_bn._tools.paths import some
from jax_bn._tools.tally import Held, Mode, Tally
from jax_bn._tools.traced import Traced

#: By the path of the layer that holds the statistics.
Probes: TypeAlias = dict[str, Any]


class Run(Protocol):
    """Calls the user's `forward`, and returns the new probes. Equal ones share a compilation."""

    @property
    def forward(self) -> Callable[..., Any]: ...

    def __call__(self, probes: Probes, weights: Any, batch: Any, /) -> Probes: ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Model:
    """A model of either Flax API, as a pure function and everything that it reads."""

    run: Run = dataclasses.field(metadata={"static": True})
    weights: Any


class Survey(NamedTuple):
    tallies: dict[str, Tally]  # On the host, in the order of the layers' first calls.
    batches: int


def survey(model: Model, batches: Iterable[Any], probes: Mapping[str, Tally | Held]) -> Survey:
    """Reads `batches` once, in constant memory, and compiles once for each of their shapes."""
    if not any(isinstance(probe, Tally) for probe in probes.values()):
        raise ValueError("The model has no batch norm layer.")
    step, stream = _step_of(model.run.forward), map(traceable, batches)
    step.forget_unless(fingerprint(model.run.forward))
    for first in itertools.islice(stream, 1):
        try:
            new, order = step.start(dict(probes), model, first)
        except Exception as error:
            if hasattr(batches, "shape"):
                error.add_note(
                    f"batches is one array, so each item, of shape {first.shape}, was taken for a "
                    "batch. If the array is a single batch, pass it in a list."
                )
            raise
        if _highest_mode(new) == Mode.INFERENCE:  # No layer is singled out, so all are meant.
            new, order = step.start({p: _overruling(t) for p, t in probes.items()}, model, first)
        break
    else:
        raise ValueError("batches is empty; expected at least one batch.")
    total = 1
    for batch in stream:
        new, total = step.advance(new, model, batch), total + 1
    step.closure = fingerprint(model.run.forward)  # A trace may have added to a log or a cache.

    tallies = dict(zip(order, jax.device_get([new[path] for path in order]), strict=True))
    _check_measured([path for path, probe in new.items() if isinstance(probe, Tally)], tallies)
    return Survey(tallies, total)


class _Step:
    """One batch through a model, compiled for as long as what `forward` closes over is the same."""

    compiled: Any = None
    closure: list[Any] | None = None

    def forget_unless(self, closure: list[Any]) -> None:
        if closure != self.closure:
            self.compiled = jax.jit(lambda probes, model, x: model.run(probes, model.weights, x))
        self.closure = closure

    def start(self, probes: Probes, model: Model, batch: Any) -> tuple[Probes, list[str]]:
        """The probes after the first batch, and the paths of the layers that it reached."""
        traced = Traced(self.compiled, probes, model, batch)
        traced.check_has_batch_axis()
        traced.check_not_random()
        return self.advance(probes, model, batch), list(traced.inputs)

    def advance(self, probes: Probes, model: Model, batch: Any) -> Probes:
        # The batch may be a view of a buffer that the loader is about to fill again.
        return jax.block_until_ready(self.compiled(probes, model, batch))


@functools.lru_cache(maxsize=32)
def _step_of(forward: Callable[..., Any]) -> _Step:
    return _Step()


def _highest_mode(probes: Probes) -> int:
    modes = jax.device_get([p.mode for p in probes.values() if isinstance(p, Tally)])
    return max(mode.max(initial=0) for mode in modes)


def _overruling(probe: Tally | Held) -> Tally | Held:
    return dataclasses.replace(probe, overrule=True) if isinstance(probe, Tally) else probe


def _check_measured(paths: Iterable[str], tallies: Mapping[str, Tally]) -> None:
    if missed := [path for path in paths if path not in tallies or not tallies[path].mode.any()]:
        raise ValueError(
            f"The layers {some(missed)} were not measured. Either forward does not call them, or "
            "drops their new batch_stats, or they do not go through BatchNorm.__call__. Change "
            "that, or leave them out with where."
        )
    for path, tally in tallies.items():
        if tally.seal_is_broken:
            raise ValueError(
                f"Layer {path!r} gets a different part of the batch on each device, or under vmap, "
                "and averaging the parts' statistics would lose the variance between them. Give "
                "it that axis_name, with convert, or run the whole batch under jit alone."
            )
