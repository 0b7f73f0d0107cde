"""What XLA's GPU compiler makes of a small ResNet with each layer. These need no GPU."""

import functools
import json

import pytest

from experiments import cli
from experiments.speed import compiled, networks

pytestmark = pytest.mark.gpu_compiler
RESNET = networks.Workload(
    functools.partial(networks.ResNet50, blocks=(2, 2, 2, 2)), (128, 224, 224, 3), "bfloat16"
)
LAYERS = 29


@functools.cache
def counts(norm, mode="training", gpus=1):
    return compiled.of_workload(RESNET, norm, mode, "h100", gpus)


@pytest.mark.parametrize(("gpus", "kernels"), [(1, 0.8), (4, 0.7)])
def test_training(gpus, kernels):
    ours, flax = counts("jax_bn", gpus=gpus), counts("flax", gpus=gpus)
    assert ours.kernels <= kernels * flax.kernels
    assert ours.kernel_bytes <= 0.92 * flax.kernel_bytes
    assert ours.temporary_bytes <= 1.02 * flax.temporary_bytes
    assert ours.collectives <= (2 * LAYERS + 1) * (gpus > 1)


@pytest.mark.parametrize(
    ("workload", "mode", "gpus"),
    [
        (networks.Workload(networks.SmallResNet, (256, 32, 32, 3), "float32"), "training", 4),
        (networks.Workload(networks.SmallResNet, (32, 96, 96, 3), "bfloat16"), "training", 4),
        (networks.LARGE["sequence"], "training", 4),
        (networks.LARGE["sequence"], "inference", 1),
    ],
    ids=["small images", "small batches", "masked", "masked inference"],
)
def test_other_networks_move_no_more(workload, mode, gpus):
    ours, flax = (compiled.of_workload(workload, n, mode, "h100", gpus) for n in ("jax_bn", "flax"))
    assert ours.kernels <= flax.kernels
    assert ours.kernel_bytes <= 1.001 * flax.kernel_bytes


@pytest.mark.parametrize(("mode", "folded"), [("frozen", 0.85), ("inference", 0.75)])
def test_frozen_layers_and_folding(mode, folded):
    def moved(norm):
        return counts(norm, mode).kernel_bytes + counts(norm, mode).library_bytes

    assert counts("jax_bn", mode).kernels <= counts("flax", mode).kernels
    assert moved("jax_bn") <= 1.001 * moved("flax")
    assert moved("folded") <= folded * moved("flax")


def test_the_recipe_for_less_memory():
    lean = compiled.of_workload(RESNET, "lean", "training", "h100", 1)
    assert lean.temporary_bytes <= 0.7 * counts("flax").temporary_bytes


def test_the_command(tmp_path, capsys):
    assert cli.main(f"speed --compile-for h100 --networks MLP --out {tmp_path}".split()) == 0
    rows = json.loads((tmp_path / "compiled-h100.json").read_text())["programs"]
    assert {(row["mode"], row["gpus"]) for row in rows} == {
        (m, n) for m in networks.MODES for n in (1, 4)
    }
    assert all(row["kernels"] > 0 for row in rows)
    assert "not times" in " ".join(capsys.readouterr().out.split())
