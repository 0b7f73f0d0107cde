"""One run of the benchmark: check, time, print and save."""

import argparse
import os
from concurrent.futures import Executor

import jax
from tqdm import tqdm

from experiments import output
from experiments.output import Json
from experiments.speed import cases, layers, network, pytorch, reference, report, timing
from experiments.speed.cases import Case


def run(args: argparse.Namespace) -> None:
    output.prepare(args.out)
    # JAX would otherwise reserve most of a GPU's memory, and leave PyTorch too little.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    drawn = [] if args.seed is None else cases.random_shapes(args.seed, 6)
    chosen = list(cases.all_cases([*args.shapes, *drawn], args.modes))
    with pytorch.process() as torch:
        if torch is None:
            print('PyTorch is left out; pip install -e ".[torch]" adds it.')
        rows = [
            _time(case, torch, args.seconds) | {"drawn": case.shape in drawn}
            for case in tqdm(chosen, "speed", unit="case")
        ]
    allocator = {name: value for name, value in os.environ.items() if name.startswith("MALLOC_")}
    settings = {name: getattr(args, name) for name in ("seed", "seconds", "batch", "blocks")}
    result: Json = {
        "device": jax.devices()[0].device_kind,
        "settings": settings | allocator,
        "cases": rows,
    }
    if args.batch:
        print("Timing the ResNet")
        result["network"] = network.training_step(
            args.batch, args.blocks, 3 if args.seconds else 1, 30 * args.seconds
        )
        result["tools"] = network.tools(args.batch, args.blocks, 10 * args.seconds)
    for table in report.tables(result):
        table.print()
    output.save(args.out, "speed", result, report.figure(result))


def _time(case: Case, torch: Executor | None, seconds: float) -> Json:
    data, platform = cases.inputs(case), jax.default_backend()
    right = reference.expected(case, data)
    samplers = {"copy": timing.sampler(jax.jit(lambda x: x * 2), jax.device_put(data.x))}
    for name, call in layers.contenders(case, data).items():
        got = [reference.some_features(case, array) for array in call()[: len(right)]]
        own = (
            reference.expected(case._replace(mode_name="float32"), data)
            if name == "plain"
            else right
        )
        reference.check(name, case, got, own)
        samplers[name] = timing.sampler(call)
    if torch is not None and pytorch.supports(case, platform):
        reference.check(
            "PyTorch", case, torch.submit(pytorch.outputs, case, platform).result(), right
        )
        samplers["torch"] = lambda t: torch.submit(pytorch.sample, case, platform, t).result()
    return {
        "shape": str(case.shape),
        "bytes": data.x.nbytes,
        "mode": case.mode_name,
        "interface": case.interface,
        "eager": case.eager,
        "seconds": timing.medians(samplers, seconds),
    }
