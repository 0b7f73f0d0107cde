"""Gives each method its own learning rate, chosen on the validation split."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from experiments.output import Json
from experiments.training import Run
from experiments.verdicts import spread

FINALISTS = 2
LEGEND = "median [range] over seeds, at the tuned rate; * marks the first or last rate tried"


class Tuned(NamedTuple):
    runs: list[Run]  # At the chosen rate, one for each seed.
    summary: Json


def tune(run: Callable[[float, int], Run], rates: Sequence[float], seeds: int) -> Tuned:
    """Tries every rate on one seed, then the best two on all, by final validation accuracy."""
    run = functools.cache(run)
    first = {rate: run(rate, 0).validation[-1] for rate in rates}
    finalists = sorted(rates, key=lambda rate: -first[rate])[:FINALISTS]
    best = max(finalists, key=lambda rate: sum(run(rate, s).validation[-1] for s in range(seeds)))
    runs = [run(best, seed) for seed in range(seeds)]
    summary = {
        "rate": best,
        "at_edge": best in (min(rates), max(rates)),
        "validation_by_rate": list(first.values()),
        "accuracy": [run.test[-1] for run in runs],
        "diverged": [run.diverged for run in runs],
    }
    return Tuned(runs, summary)


def describe(summary: Json) -> str:
    """A table cell: the test accuracy, and the rate it was reached at."""
    rate = f"{summary['rate']:g}{'*' if summary['at_edge'] else ''}"
    diverged = sum(summary["diverged"])
    note = f", {diverged} diverged" if diverged else ""
    return f"{spread(summary['accuracy'], '.1f')} at {rate}{note}"
