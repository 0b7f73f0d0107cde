"""Times jax_bn beside Flax, PyTorch and a plain copy, on JAX's default device."""

import argparse
import functools
import math
import os
from concurrent.futures import Executor

import jax
from tqdm import tqdm

from experiments import options, output
from experiments.output import Json
from experiments.speed import cases, layers, network, pytorch, reference, report, timing
from experiments.speed.cases import Case, Shape

MOST_ELEMENTS = 2**29


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--shapes",
        type=_shape,
        nargs="+",
        default=cases.SHAPES,
        metavar="SHAPE",
        help="such as 32x56x56x64, or 32x64x56x56:1 for features on axis 1 (default: 20 usual ones)",
    )
    add(
        "--modes",
        nargs="+",
        choices=cases.MODES,
        default=list(cases.MODES),
        metavar="MODE",
        help=f"default: {' '.join(cases.MODES)}",
    )
    add(
        "--seed", type=options.number(int, 0, 2**32), help="also time 6 shapes drawn with this seed"
    )
    add(
        "--seconds",
        type=options.number(float, 0, 60),
        default=0.15,
        help="to time each contender on each case (default: 0.15)",
    )
    add(
        "--batch",
        type=options.number(int, 0, 4096),
        default=64,
        help="of the ResNet; 0 leaves it out (default: 64)",
    )
    add(
        "--blocks",
        type=options.number(int, 0, 50),
        default=2,
        help="in each ResNet stage (default: 2)",
    )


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
        submit = functools.partial(torch.submit, pytorch.sample, case, platform)
        samplers["torch"] = lambda seconds: submit(seconds).result()
    return {
        "shape": str(case.shape),
        "bytes": data.x.nbytes,
        "mode": case.mode_name,
        "interface": case.interface,
        "eager": case.eager,
        "seconds": timing.medians(samplers, seconds),
    }


def _shape(text: str) -> Shape:
    dims, colon, axis = text.partition(":")
    if all(n.isdecimal() and int(n) > 1 for n in dims.split("x")) and (axis == "1" or not colon):
        shape = Shape(tuple(map(int, dims.split("x"))), 1 if colon else -1)
        if len(shape.dims) > 1 and math.prod(shape.dims) <= MOST_ELEMENTS:
            return shape
    raise argparse.ArgumentTypeError(
        f"expected two or more sizes above 1, such as 60x100 or 8x3x32x32:1, with at most "
        f"{MOST_ELEMENTS:,} elements; got {text!r}"
    )
