"""A whole training step of a small ResNet, and the tools that act on a whole model."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jax_bn
import jax_bn.nnx
from experiments.output import Json
from experiments.speed import timing

NORMS: dict[str, Callable[..., Any]] = {
    "jax_bn": jax_bn.nnx.BatchNorm,
    "flax": nnx.BatchNorm,
    "none": lambda features, rngs: nnx.identity,
}


class ConvNorm(nnx.Module):
    def __init__(self, norm: Any, inputs: int, width: int, stride: int, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(inputs, width, (3, 3), stride, use_bias=False, rngs=rngs)
        self.norm = norm(width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.conv(x))


class ResNet(nnx.Module):
    """Three stages of width 16, 32 and 64, each a convolution and then residual blocks."""

    def __init__(self, norm: Any, blocks: int) -> None:
        rngs, self.stages = nnx.Rngs(0), nnx.List[Any]()
        for inputs, width, stride in [(3, 16, 1), (16, 32, 2), (32, 64, 2)]:
            rest = [ConvNorm(norm, width, width, 1, rngs) for _ in range(2 * blocks)]
            self.stages.append(nnx.List([ConvNorm(norm, inputs, width, stride, rngs), *rest]))
        self.head = nnx.Linear(64, 10, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        for first, *rest in self.stages:
            x = nnx.relu(first(x))
            for a, b in zip(rest[::2], rest[1::2], strict=True):
                x = nnx.relu(x + b(nnx.relu(a(x))))
        return self.head(x.mean((1, 2)))


def _images(batch: int) -> jax.Array:
    return jax.random.normal(jax.random.key(0), (batch, 32, 32, 3))


def training_step(batch: int, blocks: int, repeats: int, seconds: float) -> Json:
    """Seconds to trace, to compile and to run a step, and bytes of temporaries, for each layer."""
    x, labels = _images(batch), jnp.arange(batch) % 10
    models = {name: nnx.split(ResNet(norm, blocks), nnx.Param, ...) for name, norm in NORMS.items()}

    def step(graph: Any, params: Any, stats: Any, x: jax.Array) -> Any:
        def loss(params: Any) -> tuple[jax.Array, Any]:
            model = nnx.merge(graph, params, stats, copy=True)
            losses = optax.softmax_cross_entropy_with_integer_labels(model(x), labels)
            return losses.mean(), nnx.state(model, nnx.BatchStat)

        (value, stats), grads = jax.value_and_grad(loss, has_aux=True)(params)
        return value, optax.tree.add_scale(params, -0.1, grads), stats

    programs, builds = {}, {name: list[tuple[float, float]]() for name in models}
    for _ in range(repeats):
        for name, (graph, *state) in models.items():
            jax.clear_caches()
            start = time.perf_counter()
            lowered = jax.jit(functools.partial(step, graph)).lower(*state, x)
            traced = time.perf_counter()
            programs[name] = lowered.compile()
            builds[name].append((traced - start, time.perf_counter() - traced))

    calls = {name: functools.partial(programs[name], *models[name][1:], x) for name in models}
    agree = functools.partial(np.testing.assert_allclose, rtol=1e-2, atol=1e-3)
    jax.tree.map(agree, calls["jax_bn"](), calls["flax"]())
    steps = timing.medians({name: timing.sampler(call) for name, call in calls.items()}, seconds)
    return {
        name: {
            "step": steps[name],
            "trace": statistics.median(trace for trace, _ in builds[name]),
            "compile": statistics.median(compile for _, compile in builds[name]),
            "temporary_bytes": programs[name].memory_analysis().temp_size_in_bytes,  # type: ignore[union-attr]
        }
        for name in models
    }


def tools(batch: int, blocks: int, seconds: float) -> dict[str, float]:
    """Seconds for each whole-model tool, and for inference before and after folding."""
    x, model = _images(batch), ResNet(nnx.BatchNorm, blocks)
    times = {}

    def once(name: str, f: Callable[[], Any]) -> Any:
        start = time.perf_counter()
        result = jax.block_until_ready(f())
        times[name] = time.perf_counter() - start
        return result

    once("convert", lambda: jax_bn.nnx.convert(model))
    once(
        "recalibrate on 10 batches, with compilation",
        lambda: jax_bn.nnx.recalibrate(model, [x] * 10),
    )
    model.eval()
    folded = nnx.clone(model)
    pairs = [node for _, node in nnx.iter_modules(folded) if isinstance(node, ConvNorm)]
    layers = [
        (jax_bn.Params(n.scale[...], n.bias[...]), jax_bn.State(n.mean[...], n.var[...], None))
        for n in (pair.norm for pair in pairs)
    ]
    saved = once("to_torch", lambda: [jax_bn.to_torch(*layer) for layer in layers])
    once("from_torch", lambda: [jax_bn.from_torch(each) for each in saved])

    def fold() -> None:
        for pair, layer in zip(pairs, layers, strict=True):
            kernel, bias = jax_bn.fold(pair.conv.kernel[...], None, *layer)
            pair.conv.kernel, pair.conv.bias = nnx.Param(kernel), nnx.data(nnx.Param(bias))
            pair.conv.use_bias, pair.norm = True, nnx.static(nnx.identity)

    once("fold, with compilation", fold)
    infer = jax.jit(lambda model, x: model(x))
    np.testing.assert_allclose(infer(folded, x), infer(model, x), rtol=1e-2, atol=1e-2)
    inference = {"inference": model, "inference, folded": folded}
    return times | timing.medians(
        {k: timing.sampler(infer, m, x) for k, m in inference.items()}, seconds
    )
