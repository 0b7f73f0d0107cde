"""The networks, each with or without batch norm, and their initial weights."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jax_bn import Renorm
from jax_bn.linen import BatchNorm

Variables = dict[str, Any]

ACTIVATIONS = {"sigmoid": nn.sigmoid, "relu": nn.relu}
SMALL_WEIGHTS = 0.1  # The paper says "small Gaussian", and no more.


@dataclasses.dataclass(frozen=True)
class Norm:
    """Options of the batch norm layers. At momentum 0.99 they would lag behind a short run."""

    momentum: float = 0.9
    debias: bool = True
    group_size: int | None = None
    renorm: Renorm | None = None


NORMS = {"plain": None, "bn": Norm()}


class Network(nn.Module):
    classes: int
    norm: Norm | None
    activation: str

    def activate(self, x: jax.Array, training: bool) -> jax.Array:
        """Batch norm, if any, then the nonlinearity, whose input is kept for those who ask."""
        if self.norm:
            x = BatchNorm(use_running_average=not training, **vars(self.norm))(x)
        self.sow("intermediates", "preactivations", x)
        return ACTIVATIONS[self.activation](x)


class MLP(Network):
    """By default, the network of Ioffe and Szegedy's section 4.1."""

    activation: str = "sigmoid"
    depth: int = 3
    width: int = 100

    @nn.compact
    def __call__(self, images: jax.Array, training: bool) -> jax.Array:
        x = images.reshape(len(images), -1)
        for layer in range(self.depth):
            x = self.activate(nn.Dense(self.width)(x), training)
            x = self.perturb(f"hidden_{layer}", x)
        return nn.Dense(self.classes)(x)


class CNN(Network):
    """Three 3x3 convolutions of stride 2, and a linear classifier."""

    activation: str = "relu"

    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        for channels in (8, 16, 32):
            x = self.activate(nn.Dense(channels)(patches(x)), training)
        return nn.Dense(self.classes)(x.reshape(len(x), -1))


def patches(x: jax.Array) -> jax.Array:
    """Every second 3x3 window, flattened, so that a dense layer on them is a convolution.

    Inside a compiled loop, XLA's CPU backend trains `nn.Conv` several times slower than this.
    """
    _, height, width, _ = x.shape
    x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    shifts = [x[:, i : i + height : 2, j : j + width : 2] for i, j in np.ndindex(3, 3)]
    return jnp.concatenate(shifts, axis=-1)


class Pass(NamedTuple):
    logits: jax.Array
    statistics: Variables  # The new "batch_stats", if the model has any.
    last_preactivation: jax.Array


@functools.partial(jax.jit, static_argnames=("model", "training"))
def forward(model: Network, variables: Variables, images: jax.Array, training: bool) -> Pass:
    logits, kept = model.apply(
        variables, images, training, mutable=["batch_stats", "intermediates"]
    )
    statistics: Variables = dict(kept)
    return Pass(logits, statistics, statistics.pop("intermediates")["preactivations"][-1])


def initialize(model: Network, images: jax.Array, seed: int, std: float | None) -> Variables:
    """Gaussian weights, the same with and without batch norm.

    `std=None` is the good initialisation, which keeps the signal's size from layer to layer:
    He's for ReLU; for the sigmoid, a gain of 4 that undoes its slope, with biases that cancel
    its mean of 1/2.
    """
    gain, mean = {"relu": (math.sqrt(2), 0.0), "sigmoid": (4.0, 0.5)}[model.activation]
    rng = np.random.default_rng(seed)
    variables = _blank(model, images[:1])
    for index in range(sum(name.startswith("Dense") for name in variables["params"])):
        layer = variables["params"][f"Dense_{index}"]
        shape = layer["kernel"].shape
        kernel = rng.standard_normal(shape, np.float32) * (std or gain / math.sqrt(shape[0]))
        layer["kernel"] = jnp.asarray(kernel)
        if std is None and index > 0:
            layer["bias"] = jnp.asarray(-mean * kernel.sum(axis=0))
    return variables


@functools.partial(jax.jit, static_argnames="model")
def _blank(model: Network, images: jax.Array) -> Variables:
    """Flax's variables with the kernels zeroed, so that drawing them is never compiled."""
    variables = model.init(jax.random.key(0), images, False, mutable=["params", "batch_stats"])
    return jax.tree.map(lambda x: jnp.zeros_like(x) if x.ndim == 2 else x, variables)
