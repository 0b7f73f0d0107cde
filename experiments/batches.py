"""Orders of training examples: one row of indices for each step, fixed by the seed."""

import math

import numpy as np
from numpy.typing import ArrayLike

BATCH = 60  # The paper's.


def shuffled(examples: int, steps: int, seed: int, batch: int = BATCH) -> np.ndarray:
    """Goes through all the examples, in a new order each epoch."""
    return _epochs(examples, steps * batch, seed).reshape(steps, batch)


def sorted_within(labels: ArrayLike, steps: int, seed: int, batch: int) -> np.ndarray:
    """The shuffled batches, each sorted by label. Only a layer that splits a batch can tell."""
    labels = np.asarray(labels)
    order = shuffled(len(labels), steps, seed, batch)
    return np.take_along_axis(order, np.argsort(labels[order], kind="stable"), axis=1)


def label_sorted(labels: ArrayLike, steps: int, seed: int, batch: int) -> np.ndarray:
    """Cuts the examples, sorted by label, into batches, and shuffles only whole batches."""
    indices = np.argsort(labels, kind="stable").astype(np.int32)
    rows = np.resize(indices, (math.ceil(len(indices) / batch), batch))
    return rows[_epochs(len(rows), steps, seed)]


def _epochs(items: int, length: int, seed: int) -> np.ndarray:
    epochs = np.tile(np.arange(items, dtype=np.int32), (math.ceil(length / items), 1))
    return np.random.default_rng(seed).permuted(epochs, axis=1).ravel()[:length]
