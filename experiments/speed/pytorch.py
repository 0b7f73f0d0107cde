"""PyTorch's batch norm (cuDNN on a GPU). It has its own process: XLA's threads slow it."""

import contextlib
import functools
import importlib.util
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import Any

import numpy as np

from experiments.speed import cases, reference, timing
from experiments.speed.cases import Case


@contextlib.contextmanager
def process() -> Iterator[Executor | None]:
    """The process to run the functions below in, or `None` if PyTorch is not installed."""
    if importlib.util.find_spec("torch") is None:
        yield None
        return
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        yield executor


def supports(case: Case, platform: str) -> bool:
    plain = not (case.mode.masked or case.mode.ghost or case.mode.renorm)
    return plain and case.interface == "linen" and not case.eager and platform in ("cpu", "gpu")


def outputs(case: Case, platform: str) -> list[np.ndarray]:
    arrays = (t.detach().float().cpu().movedim(1, case.shape.axis) for t in _step(case, platform)())
    return [reference.some_features(case, t.reshape(case.shape.dims)) for t in arrays]


def sample(case: Case, platform: str, seconds: float) -> list[float]:
    times = timing.sample(_step(case, platform), seconds)
    time.sleep(0.02)  # PyTorch's threads spin for a while, which would slow the next contender.
    return times


@functools.lru_cache(maxsize=1)
def _step(case: Case, platform: str) -> Callable[[], list[Any]]:
    import torch

    mode, data, device = case.mode, cases.inputs(case), "cuda" if platform == "gpu" else "cpu"

    def activation(array: np.ndarray) -> Any:
        """The same memory layout, viewed with the features on axis 1."""
        tensor = torch.tensor(array.astype(np.float32), device=device).to(
            getattr(torch, mode.dtype)
        )
        if tensor.ndim == 3 and case.shape.axis == -1:
            tensor = tensor.flatten(0, 1)  # PyTorch has no fast kernel for (N, L, C), only (N, C).
        return tensor.movedim(case.shape.axis, 1)

    x, g = activation(data.x), activation(data.cotangent)
    scale, bias = (torch.tensor(v, device=device) for v in (data.scale, data.bias))
    mean, var = torch.zeros_like(scale), torch.ones_like(scale)
    leaves = [t.requires_grad_(mode.backward) for t in (x, scale, bias)]

    def step() -> list[Any]:
        y = torch.nn.functional.batch_norm(x, mean, var, scale, bias, mode.training)
        y = y.relu_() if mode.relu else y
        results = [y, torch.autograd.grad(y, leaves, g)[0]] if mode.backward else [y]
        if device == "cuda":
            torch.cuda.synchronize()
        return results

    return step
