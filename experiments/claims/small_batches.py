"""Where does batch norm break, and do renorm or recalibration repair it?"""

import functools
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

from experiments import batches, style, tuning
from experiments.data import Dataset
from experiments.models import MLP, SMALL_WEIGHTS, Norm, Variables, forward, initialize
from experiments.options import SMALL_BATCH_SIZES
from experiments.output import Json, Table
from experiments.style import METHODS
from experiments.training import Run, accuracy, train
from experiments.verdicts import Finding, judge
from jax_bn import Renorm
from jax_bn.linen import recalibrate

DEFAULTS: dict[str, Any] = {
    "steps": 600,
    "rates": (0.1, 0.3, 1, 3, 10, 30),
    "sizes": SMALL_BATCH_SIZES,
}
BROKEN = 2  # Points below batch norm on the largest shuffled batches.
BATCH = max(SMALL_BATCH_SIZES)  # Of every SGD step, so that only the normalisation varies.
MOMENTUM = 0.99  # The running statistics must span many batches when each holds one label.
RECALIBRATION_BATCHES = 25
ORDERS: dict[str, Callable[..., np.ndarray]] = {
    "shuffled": lambda labels, *rest: batches.shuffled(len(labels), *rest),
    "each batch sorted by label": batches.sorted_within,
    "data set sorted by label": batches.label_sorted,
}
SORTED = [("each batch sorted by label", 16), ("data set sorted by label", BATCH)]
COMPARED = ("plain", "bn", "renorm", "recalibrated")


def measure(settings: Json, data: Dataset) -> Json:
    steps = settings["steps"]

    def run(norm: Norm | None, order: str, rate: float, seed: int) -> Run:
        model = MLP(data.classes, norm)
        variables = initialize(model, data.train.images, seed, SMALL_WEIGHTS)
        indices = ORDERS[order](data.train.labels, steps, seed, BATCH)
        return train(model, variables, data, indices, rate)

    @functools.cache
    def tune(norm: Norm | None, order: str) -> tuning.Tuned:
        run_case = functools.partial(run, norm, order)
        return tuning.tune(run_case, settings["rates"], settings["seeds"])

    sizes = sorted({*settings["sizes"], BATCH})  # The whole batch is the verdicts' reference.
    cases: list[Json] = []
    trained = []
    for order, size in tqdm([*(("shuffled", size) for size in sizes), *SORTED], unit="case"):
        norms = {
            "plain": None,
            "bn": Norm(MOMENTUM, group_size=size),
            "renorm": Norm(MOMENTUM, group_size=size, renorm=Renorm(warmup_steps=steps // 10)),
        }
        summaries = {method: tune(norm, order).summary for method, norm in norms.items()}
        cases.append({"order": order, "size": size} | summaries)
        trained += [run.variables for run in tune(norms["bn"], order).runs]

    recalibrated = np.reshape(_recalibrated_accuracies(trained, data), (len(cases), -1))
    for case, accuracies in zip(cases, recalibrated, strict=True):
        case["recalibrated"] = {key: case["bn"][key] for key in ("rate", "at_edge", "diverged")}
        case["recalibrated"]["accuracy"] = accuracies
    return {"shuffled": cases[: len(sizes)], "label_sorted": cases[len(sizes) :]}


def _recalibrated_accuracies(networks: list[Variables], data: Dataset) -> list[float]:
    """Test accuracy with the same weights, and statistics pooled over whole shuffled batches."""
    model = MLP(data.classes, Norm(MOMENTUM))
    order = batches.shuffled(len(data.train.labels), RECALIBRATION_BATCHES, seed=0, batch=BATCH)
    # Stacked, so that one compiled pass serves them all.
    stacked = recalibrate(
        jax.vmap(lambda network, x: forward(model, network, x, training=True)[:2], (0, None)),
        jax.tree.map(lambda *leaves: np.stack(leaves), *networks),
        data.train.images[order],
    )
    return [
        accuracy(model, jax.tree.map(itemgetter(index), stacked), data.test)
        for index in range(len(networks))
    ]


def tables(result: Json) -> list[Table]:
    columns = ["Order", "Normalised together", *(METHODS[method].label for method in COMPARED)]
    rows = [
        [case["order"], str(case["size"]), *(tuning.describe(case[method]) for method in COMPARED)]
        for case in result["shuffled"] + result["label_sorted"]
    ]
    return [Table(f"Final test accuracy (%), {tuning.LEGEND}", columns, rows)]


def findings(result: Json) -> list[Finding]:
    smallest, largest = result["shuffled"][0], result["shuffled"][-1]
    measure = f"points below shuffled groups of {largest['size']}"
    subjects = {"bn": "Batch norm", "renorm": "Renorm", "recalibrated": "Recalibration"}
    return [
        judge(
            f"{subject} copes with groups of {case['size']} ({case['order']})",
            measure,
            np.subtract(largest["bn"]["accuracy"], case[method]["accuracy"]),
            at_most=BROKEN,
        )
        for case in [smallest, *result["label_sorted"]]
        for method, subject in subjects.items()
    ]


def figure(result: Json) -> Figure:
    settings = result["settings"]
    sizes = [case["size"] for case in result["shuffled"]]
    fig, (shuffled, *by_label) = style.panels(
        f"MLP on {result['data']['name']} after {settings['steps']:,} steps of batch {BATCH}: "
        f"median and range of {settings['seeds']} seeds",
        1,
        3,
        width_ratios=(4, 3, 3),
    )
    for method in COMPARED:
        accuracies = [case[method]["accuracy"] for case in result["shuffled"]]
        style.band(shuffled, sizes, accuracies, METHODS[method])
    style.log_x(shuffled, sizes)
    shuffled.set(title="shuffled", xlabel="examples normalised together")
    for ax, case in zip(by_label, result["label_sorted"], strict=True):
        for position, method in enumerate(COMPARED):
            look, seeds = METHODS[method], case[method]["accuracy"]
            ax.vlines(position, min(seeds), max(seeds), color=look.color)
            ax.plot(position, np.median(seeds), color=look.color, marker=look.marker)
        ax.set_xticks(range(len(COMPARED)), ["none", "batch\nnorm", "renorm", "recali-\nbrated"])
        ax.set(title=case["order"], xlabel=f"method, on groups of {case['size']}")
        ax.set(xlim=(-0.5, len(COMPARED) - 0.5), ylim=(-3, 100))
    for ax in fig.axes:
        ax.set_ylabel("test accuracy (%)")
    style.legend(fig)
    return fig
