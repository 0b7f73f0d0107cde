"""The training loop that every experiment shares: SGD at a constant rate."""

import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

from experiments.data import Dataset, Split
from experiments.models import Network, Variables, forward


class Run(NamedTuple):
    """The final variables, and one entry in each list for each checkpoint."""

    variables: Variables
    validation: list[float]  # Accuracy in percent, which is 0 once a run has diverged.
    test: list[float]
    seconds: list[float]  # Spent in training steps so far: no compilation and no evaluation.
    watched: list[Any]
    diverged: bool


def train(
    model: Network,
    variables: Variables,
    data: Dataset,
    order: np.ndarray,
    rate: float,
    checkpoints: Sequence[int] | None = None,
    watch: Callable[[Variables], Any] = lambda _: None,
) -> Run:
    """Takes one step for each row of `order`, and evaluates at each checkpoint or at the end.

    The steps between two checkpoints are one loop on the device. The rate and the loop's bounds
    are traced, so a model is compiled once for all rates, seeds and checkpoints.
    """
    advance = functools.partial(_advance, model, data.train, jnp.asarray(order), float(rate))
    jax.block_until_ready(advance(variables, 0, 0))  # Compiles, off the clock.
    validation, test, seconds, watched = [], [], [], []
    elapsed, diverged = 0.0, False
    with tqdm(total=len(order), unit="step", leave=False, delay=3) as progress:
        for start, stop in itertools.pairwise([0, *(checkpoints or [len(order)])]):
            if not diverged:
                began = time.perf_counter()
                variables, finite = jax.block_until_ready(advance(variables, start, stop))
                elapsed += time.perf_counter() - began
                diverged = not finite
            validation.append(0.0 if diverged else accuracy(model, variables, data.validation))
            test.append(0.0 if diverged else accuracy(model, variables, data.test))
            seconds.append(elapsed)
            watched.append(watch(variables))
            progress.update(stop - start)
    return Run(variables, validation, test, seconds, watched, diverged)


def loss(model: Network, variables: Variables, batch: Split) -> tuple[jax.Array, Variables]:
    """Cross-entropy in training mode, and the new running statistics."""
    logits, statistics, _ = forward(model, variables, batch.images, training=True)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels)
    return losses.mean(), statistics


def accuracy(model: Network, variables: Variables, split: Split) -> float:
    """Percent correct in inference mode. An output that is not finite counts as wrong."""
    return 100 * int(_correct(model, variables, split)) / len(split.labels)


def take(split: Split, indices: jax.Array | np.ndarray) -> Split:
    return Split(split.images[indices], split.labels[indices])


@functools.partial(jax.jit, static_argnames="model")
def _correct(model: Network, variables: Variables, split: Split) -> jax.Array:
    logits = forward(model, variables, split.images, training=False).logits
    return jnp.sum((logits.argmax(-1) == split.labels) & jnp.isfinite(logits).all(-1))


@functools.partial(jax.jit, static_argnames="model")
def _advance(
    model: Network,
    split: Split,
    order: jax.Array,
    rate: float,
    variables: Variables,
    start: int,
    stop: int,
) -> tuple[Variables, jax.Array]:
    """Takes steps `start` to `stop`, and says whether the weights are still finite."""
    sgd = optax.sgd(rate)
    no_state = sgd.init(variables["params"])

    def step(index: jax.Array, variables: Variables) -> Variables:
        batch, params = take(split, order[index]), variables["params"]
        gradient = jax.grad(lambda p: loss(model, variables | {"params": p}, batch), has_aux=True)
        grads, statistics = gradient(params)
        updates, _ = sgd.update(grads, no_state)
        return variables | statistics | {"params": optax.apply_updates(params, updates)}

    variables = jax.lax.fori_loop(start, stop, step, variables)
    return variables, jnp.isfinite(optax.tree.sum(variables["params"]))
