"""Does batch norm stop gradients from vanishing as networks get deeper?"""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from tqdm import tqdm

from experiments import batches, style, tuning
from experiments.data import Dataset, Split
from experiments.models import ACTIVATIONS, MLP, SMALL_WEIGHTS, Norm, Variables, initialize
from experiments.output import Json, Table
from experiments.style import ACTIVATION_NAMES, METHODS
from experiments.training import Run, loss, take, train
from experiments.verdicts import Finding, judge, ratio, spread

DEFAULTS: dict[str, Any] = {
    "steps": 500,
    "rates": (0.01, 0.03, 0.1, 0.3, 1, 3),
    "depths": (3, 10, 20, 30),
}
LESS_VANISHING = 100
EXPLODED = 100
MORE_ACCURATE = 1  # Points.
SETUPS = {  # Batch norm, and the standard deviation of the initial weights.
    "plain": (None, SMALL_WEIGHTS),
    "good-init": (None, None),
    "bn": (Norm(), SMALL_WEIGHTS),
}


def measure(settings: Json, data: Dataset) -> Json:
    grid = list(itertools.product(ACTIVATIONS, settings["depths"], SETUPS))
    return {"cases": [_case(settings, data, *case) for case in tqdm(grid, unit="network")]}


def _case(settings: Json, data: Dataset, activation: str, depth: int, method: str) -> Json:
    norm, std = SETUPS[method]
    model = MLP(data.classes, norm, activation, depth)

    def start(seed: int) -> tuple[Variables, np.ndarray]:
        order = batches.shuffled(len(data.train.labels), settings["steps"], seed)
        return initialize(model, data.train.images, seed, std), order

    def run(rate: float, seed: int) -> Run:
        variables, order = start(seed)
        return train(model, variables, data, order, rate)

    norms = [
        gradient_norms(model, variables, take(data.train, order[0]))
        for variables, order in map(start, range(settings["seeds"]))
    ]
    case = {"activation": activation, "depth": depth, "method": method, "gradient_norms": norms}
    return case | tuning.tune(run, settings["rates"], settings["seeds"]).summary


def gradient_norms(model: MLP, variables: Variables, batch: Split) -> np.ndarray:
    """The norm of the loss's gradient at each hidden layer's output, first layer first."""
    # In float64, since the square of a vanished gradient underflows float32.
    gradients = np.asarray(_hidden_gradients(model, variables, batch), np.float64)
    return np.linalg.norm(gradients, axis=(1, 2))


@functools.partial(jax.jit, static_argnames="model")
def _hidden_gradients(model: MLP, variables: Variables, batch: Split) -> jax.Array:
    def perturbed(nudges: jax.Array) -> jax.Array:
        by_name = {f"hidden_{layer}": nudge for layer, nudge in enumerate(nudges)}
        return loss(model, variables | {"perturbations": by_name}, batch)[0]

    return jax.grad(perturbed)(jnp.zeros((model.depth, len(batch.labels), model.width)))


def _cases(result: Json, activation: str, method: str) -> list[Json]:
    """From the shallowest network to the deepest."""
    return [c for c in result["cases"] if (c["activation"], c["method"]) == (activation, method)]


def _first_over_last(case: Json) -> np.ndarray:
    norms = np.array(case["gradient_norms"], float)
    return ratio(norms[:, 0], norms[:, -1])


def tables(result: Json) -> list[Table]:
    columns = ["Activation", "Depth", *(METHODS[method].label for method in SETUPS)]
    cells = {
        "Gradient norm at the first hidden layer over that at the last, before training": (
            lambda case: spread(_first_over_last(case), ".3g")
        ),
        f"Final test accuracy (%), {tuning.LEGEND}": tuning.describe,
    }
    rows = [
        ([name, str(cases[0]["depth"])], cases)
        for activation, name in ACTIVATION_NAMES.items()
        for cases in zip(*(_cases(result, activation, method) for method in SETUPS), strict=True)
    ]
    return [
        Table(title, columns, [[*head, *map(cell, cases)] for head, cases in rows])
        for title, cell in cells.items()
    ]


def findings(result: Json) -> list[Finding]:
    found = []
    for activation, name in ACTIVATION_NAMES.items():
        plain, good, bn = (_cases(result, activation, method)[-1] for method in SETUPS)
        network = f"{bn['depth']} {name} layers"
        found += [
            judge(
                f"Reduces vanishing gradients ({network})",
                "first over last layer's gradient, with / without",
                ratio(_first_over_last(bn), _first_over_last(plain)),
                at_least=LESS_VANISHING,
                spec=".2g",
            ),
            judge(
                f"Does so without exploding them ({network})",
                "first over last layer's gradient",
                _first_over_last(bn),
                at_most=EXPLODED,
                spec=".3g",
            ),
            judge(
                f"Beats a good initialisation ({network})",
                "points gained",
                np.subtract(bn["accuracy"], good["accuracy"]),
                at_least=MORE_ACCURATE,
            ),
        ]
    return found


def figure(result: Json) -> Figure:
    settings = result["settings"]
    depths = settings["depths"]
    fig, axes = style.panels(
        f"Deep MLPs on {result['data']['name']}: median and range of {settings['seeds']} seeds",
        2,
        3,
    )
    for (layers, growth, final), activation in zip(axes, ACTIVATIONS, strict=True):
        for method in SETUPS:
            cases, look = _cases(result, activation, method), METHODS[method]
            norms = np.transpose(cases[-1]["gradient_norms"])
            style.band(layers, range(1, depths[-1] + 1), norms, look, markevery=4)
            style.band(growth, depths, [_first_over_last(case) for case in cases], look)
            style.band(final, depths, [case["accuracy"] for case in cases], look)
        name = ACTIVATION_NAMES[activation]
        layers.set(title=f"{name}: depth {depths[-1]}, step 0", xlabel="hidden layer")
        layers.set(ylabel="gradient norm at its output", yscale="log")
        layers.xaxis.set_major_locator(MaxNLocator(integer=True))
        growth.set(title=f"{name}: step 0", ylabel="first / last layer's gradient", yscale="log")
        final.set(title=f"{name}: step {settings['steps']:,}", ylabel="test accuracy (%)")
        final.set_ylim(-3, 100)
        for ax in (growth, final):
            ax.set(xlabel="depth (hidden layers)", xticks=depths)
    style.legend(fig)
    return fig
