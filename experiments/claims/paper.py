"""Ioffe and Szegedy's Figure 1. For their full set-up, add --steps 50000."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

from experiments import batches, style, tuning
from experiments.data import Dataset, Split
from experiments.models import MLP, NORMS, SMALL_WEIGHTS, Variables, forward, initialize
from experiments.output import Json, Table
from experiments.style import METHODS
from experiments.training import Run, train
from experiments.verdicts import Finding, judge, ratio, spread

DEFAULTS: dict[str, Any] = {
    "steps": 5000,
    "rates": (0.1, 0.3, 1, 3, 10),
    "weight_scale": SMALL_WEIGHTS,
}
MORE_ACCURATE = 0.5  # Points.
LESS_DRIFT = 2
PERCENTILES = (15, 50, 85)
CHECKPOINTS = 50
WATCHED_IMAGES = 1000


def measure(settings: Json, data: Dataset) -> Json:
    data = Dataset(_binary(data.train), _binary(data.validation), _binary(data.test), data.classes)
    watched_images = data.test.images[:WATCHED_IMAGES]
    steps = settings["steps"]
    checkpoints = np.unique(np.ceil(np.linspace(0, steps, CHECKPOINTS + 1)[1:])).astype(int)

    def run(model: MLP, rate: float, seed: int) -> Run:
        def percentiles(variables: Variables) -> np.ndarray:
            inputs = forward(model, variables, watched_images, training=False).last_preactivation
            return np.percentile(inputs, PERCENTILES, axis=0)

        variables = initialize(model, data.train.images, seed, settings["weight_scale"])
        order = batches.shuffled(len(data.train.labels), steps, seed)
        return train(model, variables, data, order, rate, checkpoints.tolist(), percentiles)

    methods = {}
    for method, norm in tqdm(NORMS.items(), unit="method"):
        run_model = functools.partial(run, MLP(data.classes, norm))
        runs, summary = tuning.tune(run_model, settings["rates"], settings["seeds"])
        watched = np.array([run.watched for run in runs])  # (seeds, checkpoints, 3, units)
        methods[method] = summary | {
            "curves": [run.test for run in runs],
            "first_unit": watched[..., 0],
            "drift": watched.std(axis=1).mean(axis=(1, 2)),
            "width": (watched[:, :, -1] - watched[:, :, 0]).mean(axis=(1, 2)),
        }
    return {"checkpoints": checkpoints, "methods": methods}


def _binary(split: Split) -> Split:
    return split._replace(images=(split.images > 0.5).astype(jnp.float32))


def tables(result: Json) -> list[Table]:
    columns = ["Method", "Final test accuracy (%)", "Drift", "85th minus 15th percentile"]
    rows = [
        [
            METHODS[method].label,
            tuning.describe(record),
            spread(record["drift"], ".2f"),
            spread(record["width"], ".2f"),
        ]
        for method, record in result["methods"].items()
    ]
    return [Table(f"After {result['settings']['steps']:,} steps, {tuning.LEGEND}", columns, rows)]


def findings(result: Json) -> list[Finding]:
    plain, bn = result["methods"]["plain"], result["methods"]["bn"]
    return [
        judge(
            "Figure 1a: higher test accuracy",
            "points gained",
            np.subtract(bn["accuracy"], plain["accuracy"]),
            at_least=MORE_ACCURATE,
        ),
        judge(
            "Figure 1b, c: steadier sigmoid inputs",
            "drift of the percentiles, without / with",
            ratio(plain["drift"], bn["drift"]),
            at_least=LESS_DRIFT,
        ),
    ]


def figure(result: Json) -> Figure:
    fig, (accuracy, *inputs) = style.panels(
        f"Figure 1 of the paper on binarised {result['data']['name']}: "
        f"(a) median and range of {result['settings']['seeds']} seeds, (b, c) one unit of seed 0",
        1,
        3,
    )
    steps = result["checkpoints"]
    inputs[1].sharey(inputs[0])
    for ax, letter, (method, record) in zip(inputs, "bc", result["methods"].items(), strict=True):
        look = METHODS[method]
        style.band(accuracy, steps, np.transpose(record["curves"]), look, marker="")
        lines = np.array(record["first_unit"][0], float).T
        for line, linestyle in zip(lines, (":", "-", "--"), strict=True):
            ax.plot(steps, line, color=look.color, linestyle=linestyle)
        ax.set(title=f"({letter}) {look.label}, rate {record['rate']:g}", xlabel="steps")
        ax.set_ylabel("input to a last-layer sigmoid\n(15th, 50th, 85th percentile)")
    best = max(np.max(record["curves"]) for record in result["methods"].values())
    accuracy.set(title="(a) test accuracy", xlabel="steps", ylabel="test accuracy (%)")
    accuracy.set_ylim(best - 12, best + 1)
    for ax in fig.axes:
        ax.locator_params("x", nbins=4, steps=[1, 2, 5, 10])
        ax.xaxis.set_major_formatter("{x:,.0f}")
    style.legend(fig)
    return fig
