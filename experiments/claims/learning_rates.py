"""Does batch norm allow larger learning rates, and speed training up?"""

import itertools
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from tqdm import tqdm

from experiments import batches, style
from experiments.data import DIGITS, Dataset
from experiments.models import CNN, MLP, NORMS, SMALL_WEIGHTS, initialize
from experiments.options import Depends
from experiments.output import Json, Table
from experiments.style import METHODS
from experiments.training import train
from experiments.verdicts import Finding, judge, ratio, spread

DEFAULTS: dict[str, Any] = {
    "model": "mlp",
    "steps": Depends("model", {"cnn": 600}, 3000),
    "rates": Depends(
        "model", {"cnn": (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30)}, (0.03, 0.1, 0.3, 1, 3, 10, 30, 100)
    ),
    "target": Depends("data", {DIGITS: 90, "mnist": 90}, 84),
    "weight_scale": SMALL_WEIGHTS,
}
LARGER_RATE = 2
SPEED_UP = 1.25
OTHER_TARGETS = (-10, -5, 0, 2)  # Points from the target. Shown, but not judged.
CHECKPOINTS = 60


def measure(settings: Json, data: Dataset) -> Json:
    steps = settings["steps"]
    # Spaced by a constant factor, so an early arrival is timed as precisely as a late one.
    checkpoints = np.unique(np.geomspace(min(10, steps), steps, CHECKPOINTS).round()).astype(int)
    network = {"mlp": MLP, "cnn": CNN}[settings["model"]]
    runs = []
    # The two sides take turns, so a change in the machine's load falls on both.
    grid = list(itertools.product(settings["rates"], range(settings["seeds"]), NORMS))
    for rate, seed, method in tqdm(grid, unit="run"):
        model = network(data.classes, NORMS[method])
        variables = initialize(model, data.train.images, seed, settings["weight_scale"])
        order = batches.shuffled(len(data.train.labels), steps, seed)
        run = train(model, variables, data, order, rate, checkpoints.tolist())
        curves = {key: getattr(run, key) for key in ("diverged", "validation", "test", "seconds")}
        runs.append({"method": method, "rate": rate, "seed": seed} | curves)
    return {"checkpoints": checkpoints, "runs": runs}


class Side:
    """One method's runs, as arrays with the rates on the first axis and the seeds on the second."""

    def __init__(self, result: Json, method: str, offset: float = 0) -> None:
        settings = result["settings"]
        self.target = settings["target"] + offset
        self.rates = np.array(settings["rates"])
        runs = [run for run in result["runs"] if run["method"] == method]

        def stack(key: str) -> np.ndarray:
            return np.reshape([run[key] for run in runs], (len(self.rates), settings["seeds"], -1))

        def cost(accuracy: np.ndarray, spent: np.ndarray) -> np.ndarray:
            return np.where(accuracy >= self.target, spent, np.inf).min(axis=-1)

        validation, checkpoints = stack("validation"), np.array(result["checkpoints"])
        self.test = stack("test")
        self.diverged = stack("diverged").sum(axis=(1, 2))
        self.steps = cost(self.test, checkpoints)  # Infinite if the target was never reached.
        self.seconds = cost(self.test, stack("seconds"))
        self.reached = np.isfinite(self.steps)
        # The best rate is the first to the target on validation; final accuracy breaks ties.
        arrival = np.median(cost(validation, checkpoints), axis=1)
        self.best = np.lexsort((-validation[..., -1].mean(axis=1), arrival))[0]

    def largest_rate(self) -> np.ndarray:
        return np.where(self.reached, self.rates[:, None], 0).max(axis=0)

    def costs(self, index: int) -> list[str]:
        return [
            spread(self.steps[index], ".0f", "never"),
            spread(self.seconds[index], ".2f", "never"),
        ]


def _speed_ups(plain: Side, bn: Side) -> dict[str, np.ndarray]:
    """For each seed. Equal rates give a geometric mean, over those at which both sides arrive."""
    both = plain.reached & bn.reached
    logs = np.log(np.where(both, ratio(plain.steps, bn.steps), 1))
    return {
        "steps at equal rates": np.exp(ratio(logs.sum(axis=0), both.sum(axis=0))),
        "steps at the best rates": ratio(plain.steps[plain.best], bn.steps[bn.best]),
        "seconds at the best rates": ratio(plain.seconds[plain.best], bn.seconds[bn.best]),
    }


def tables(result: Json) -> list[Table]:
    settings = result["settings"]
    sides = {METHODS[method].label: Side(result, method) for method in NORMS}
    goal = f"{settings['target']:g}% test accuracy"
    equal = [
        [
            f"{rate:g}",
            label,
            *side.costs(index),
            spread(side.test[index, :, -1], ".1f")
            + (f", {side.diverged[index]} diverged" if side.diverged[index] else ""),
        ]
        for index, rate in enumerate(settings["rates"])
        for label, side in sides.items()
    ]
    best = [
        [
            label,
            f"{side.rates[side.best]:g}",
            *side.costs(side.best),
            ", ".join(f"{rate:g}" for rate in side.rates[side.reached.all(axis=1)])
            or "none: try more --steps or a lower --target",
        ]
        for label, side in sides.items()
    ]
    return [
        Table(
            f"To {goal} at equal rates, median [range] over seeds",
            ["Rate", "Method", "Steps", "Seconds", "Final accuracy (%)"],
            equal,
        ),
        Table(
            f"To {goal} at each side's best rate, chosen on the validation split",
            ["Method", "Best rate", "Steps", "Seconds", "Rates at which every seed gets there"],
            best,
        ),
        _other_targets(result),
    ]


def _other_targets(result: Json) -> Table:
    rows = []
    for offset in OTHER_TARGETS:
        plain, bn = (Side(result, method, offset) for method in NORMS)
        speed_ups = _speed_ups(plain, bn)
        rows.append([f"{bn.target:g}%", *(spread(values, ".2f") for values in speed_ups.values())])
    return Table("How the speed-up depends on the target", ["Target", *speed_ups], rows)


def findings(result: Json) -> list[Finding]:
    plain, bn = Side(result, "plain"), Side(result, "bn")
    model = result["settings"]["model"].upper()
    larger = judge(
        f"Allows larger learning rates ({model})",
        "largest rate that reaches the target, with / without",
        ratio(bn.largest_rate(), plain.largest_rate()),
        at_least=LARGER_RATE,
    )
    claim = f"Speeds training up ({model})"
    return [larger] + [
        judge(claim, f"speed-up in {measure}", values, at_least=SPEED_UP, spec=".2f")
        for measure, values in _speed_ups(plain, bn).items()
    ]


def figure(result: Json) -> Figure:
    settings = result["settings"]
    rates, target, steps = settings["rates"], settings["target"], settings["steps"]
    title = f"{settings['model'].upper()} on {result['data']['name']}"
    fig, (final, cost, curves) = style.panels(
        f"{title}: median and range of {settings['seeds']} seeds", 1, 3
    )
    never = 2 * steps
    for method in NORMS:
        side, look = Side(result, method), METHODS[method]
        style.band(final, rates, side.test[..., -1], look)
        style.band(cost, rates, np.minimum(side.steps, never), look)
        style.band(curves, result["checkpoints"], side.test[side.best].T, look, marker="")
        curves.annotate(
            f"rate {rates[side.best]:g}",
            (0.95, 0.18 if method == "bn" else 0.08),
            xycoords="axes fraction",
            ha="right",
            color=look.color,
        )
    for ax in (final, curves):
        ax.axhline(target, color=style.GREY, linestyle=":", label=f"target, {target:g}%")
        ax.set(ylabel="test accuracy (%)", ylim=(-3, 100))
    for ax in (final, cost):
        style.log_x(ax, rates)
        ax.set_xlabel("learning rate")
    final.set_title(f"After {steps:,} steps (0 if diverged)")
    curves.set(title="Each at its best rate", xlabel="steps", xscale="log")
    cost.set(title="Steps to the target", ylabel=f"steps to {target:g}%", yscale="log")
    bottom = min(cost.get_ylim()[0], steps / 4)
    ticks = [t for t in LogLocator(subs=(1, 3)).tick_values(bottom, steps) if bottom <= t <= steps]
    cost.set_yticks([*ticks, never], [*(f"{tick:,.0f}" for tick in ticks), "never"])
    cost.set_ylim(bottom, 1.2 * never)
    for ax in (cost, curves):
        ax.minorticks_off()
    style.legend(fig)
    return fig
