"""Where does batch norm break, and do renorm or recalibration repair it?"""

import functools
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
    "rates": (0.03, 0.1, 0.3, 1, 3, 10),
    "sizes": SMALL_BATCH_SIZES,
}
BROKEN = 2  # Points below batch norm on the largest shuffled batches.
BATCH = max(SMALL_BATCH_SIZES)  # Of every SGD step, so that only the normalisation varies.
MOMENTUM = 0.99  # The running statistics must span many batches when each holds one label.
RECALIBRATION_BATCHES = 25
COMPARED = ("plain", "bn", "renorm", "recalibrated")


def measure(settings: Json, data: Dataset) -> Json:
    steps, examples = settings["steps"], len(data.train.labels)

    def run(norm: Norm | None, by_label: bool, rate: float, seed: int) -> Run:
        model = MLP(data.classes, norm)
        variables = initialize(model, data.train.images, seed, SMALL_WEIGHTS)
        if by_label:
            order = batches.label_sorted(data.train.labels, steps, seed, BATCH)
        else:
            order = batches.shuffled(examples, steps, seed, BATCH)
        return train(model, variables, data, order, rate)

    @functools.cache
    def tune(norm: Norm | None, by_label: bool) -> tuning.Tuned:
        run_case = functools.partial(run, norm, by_label)
        return tuning.tune(run_case, settings["rates"], settings["seeds"])

    sizes = sorted({*settings["sizes"], BATCH})  # The whole batch is the verdicts' reference.
    cases: list[Json] = []
    trained = []
    for size, by_label in tqdm([*((size, False) for size in sizes), (BATCH, True)], unit="case"):
        norms = {
            "plain": None,
            "bn": Norm(MOMENTUM, group_size=size),
            "renorm": Norm(MOMENTUM, group_size=size, renorm=Renorm(warmup_steps=steps // 10)),
        }
        cases.append({"size": size} | {m: tune(norms[m], by_label).summary for m in norms})
        trained += [run.variables for run in tune(norms["bn"], by_label).runs]

    recalibrated = np.reshape(_recalibrated_accuracies(trained, data), (len(cases), -1))
    for case, accuracies in zip(cases, recalibrated, strict=True):
        case["recalibrated"] = {key: case["bn"][key] for key in ("rate", "at_edge", "diverged")}
        case["recalibrated"]["accuracy"] = accuracies
    return {"shuffled": cases[:-1], "label_sorted": cases[-1]}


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
    cases = {f"{case['size']}": case for case in result["shuffled"]}
    cases[f"{result['label_sorted']['size']}, label-sorted"] = result["label_sorted"]
    columns = ["Normalised together", *(METHODS[method].label for method in COMPARED)]
    rows = [[name, *(tuning.describe(case[m]) for m in COMPARED)] for name, case in cases.items()]
    return [Table(f"Final test accuracy (%), {tuning.LEGEND}", columns, rows)]


def findings(result: Json) -> list[Finding]:
    smallest, largest = result["shuffled"][0], result["shuffled"][-1]
    measure = f"points below shuffled batches of {largest['size']}"
    hard = {
        f"batches of {smallest['size']}": smallest,
        "label-sorted batches": result["label_sorted"],
    }
    subjects = {"bn": "Batch norm", "renorm": "Renorm", "recalibrated": "Recalibration"}
    return [
        judge(
            f"{subject} copes with {name}",
            measure,
            np.subtract(largest["bn"]["accuracy"], case[method]["accuracy"]),
            at_most=BROKEN,
        )
        for name, case in hard.items()
        for method, subject in subjects.items()
    ]


def figure(result: Json) -> Figure:
    settings = result["settings"]
    sizes = [case["size"] for case in result["shuffled"]]
    fig, (shuffled, by_label) = style.panels(
        f"MLP on {result['data']['name']} after {settings['steps']:,} steps: "
        f"median and range of {settings['seeds']} seeds",
        1,
        2,
        width_ratios=(3, 2),
    )
    for position, method in enumerate(COMPARED):
        look = METHODS[method]
        style.band(shuffled, sizes, [case[method]["accuracy"] for case in result["shuffled"]], look)
        seeds = result["label_sorted"][method]["accuracy"]
        by_label.vlines(position, min(seeds), max(seeds), color=look.color)
        by_label.plot(position, np.median(seeds), color=look.color, marker=look.marker)
    style.log_x(shuffled, sizes)
    shuffled.set(title="Shuffled batches", xlabel="examples normalised together")
    by_label.set(title=f"Label-sorted batches of {sizes[-1]}", xlabel="method", ylim=(-3, 100))
    by_label.set_xticks(range(len(COMPARED)), ["none", "batch\nnorm", "renorm", "recali-\nbrated"])
    by_label.set_xlim(-0.5, len(COMPARED) - 0.5)
    for ax in fig.axes:
        ax.set_ylabel("test accuracy (%)")
    style.legend(fig)
    return fig
