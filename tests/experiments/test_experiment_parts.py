"""The pieces that make the comparisons fair, and the arithmetic behind the verdicts."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure

from experiments import batches, output, tuning
from experiments.claims import gradients, learning_rates, outliers
from experiments.data import Dataset, Split
from experiments.errors import InputError
from experiments.models import MLP, NORMS, initialize, patches
from experiments.training import Run, train
from experiments.verdicts import judge, spread

LABELS = np.arange(90) % 3
IMAGES = np.random.default_rng(0).random((90, 3, 3, 1), np.float32) / 2
IMAGES[np.arange(90), LABELS] += 0.5  # The label is the bright row.
SPLIT = Split(jnp.asarray(IMAGES), jnp.asarray(LABELS))
DATA = Dataset(SPLIT, SPLIT, SPLIT, classes=3)
PLAIN, BN = (MLP(3, norm, "relu", depth=1) for norm in NORMS.values())


def run(model, rate=0.1, seed=0, checkpoints=None):
    variables = initialize(model, SPLIT.images, seed, 0.1)
    return train(model, variables, DATA, batches.shuffled(90, 40, seed), rate, checkpoints)


def test_both_sides_start_from_the_same_weights():
    plain, bn = (initialize(model, SPLIT.images, 1, 0.1)["params"] for model in (PLAIN, BN))
    jax.tree.map(np.testing.assert_array_equal, plain, {name: bn[name] for name in plain})
    assert np.std(plain["Dense_0"]["kernel"]) == pytest.approx(0.1, rel=0.1)
    np.testing.assert_array_equal(bn["BatchNorm_0"]["scale"], 1)


@pytest.mark.parametrize("model", [PLAIN, BN], ids=NORMS)
def test_training_learns_and_depends_only_on_the_seed(model):
    whole, in_parts, other = run(model), run(model, checkpoints=[7, 40]), run(model, seed=1)
    assert whole.test[-1] > 95
    jax.tree.map(np.testing.assert_array_equal, whole.variables, in_parts.variables)
    kernels = [r.variables["params"]["Dense_0"]["kernel"] for r in (whole, other)]
    assert not np.allclose(*kernels)


def test_one_compilation_serves_every_rate_seed_and_checkpoint():
    run(BN)
    with jax.no_tracing():
        assert len(run(BN, rate=1, seed=5, checkpoints=[3, 9, 40]).test) == 3


def test_divergence_is_a_result():
    diverged = run(PLAIN, rate=1e12, checkpoints=[20, 40])
    assert diverged.diverged
    assert diverged.test == diverged.validation == [0, 0]


def test_patches_make_a_dense_layer_a_convolution():
    rng = np.random.default_rng(0)
    x, kernel = rng.random((2, 7, 6, 3), np.float32), rng.random((3, 3, 3, 4), np.float32)
    expected = jax.lax.conv_general_dilated(
        x, kernel, (2, 2), ((1, 1), (1, 1)), dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    np.testing.assert_allclose(jax.jit(patches)(x) @ kernel.reshape(-1, 4), expected, rtol=1e-5)


@pytest.mark.parametrize("activation", ["sigmoid", "relu"])
def test_the_good_initialisation_keeps_gradients_that_small_weights_lose(activation):
    model = MLP(3, None, activation, depth=12)
    small, good = (
        gradients.gradient_norms(model, initialize(model, SPLIT.images, 0, std), SPLIT)
        for std in (0.1, None)
    )
    assert small[0] / small[-1] < 0.1 < good[0] / good[-1] < 10


def test_batches_cover_each_epoch():
    for epoch in batches.shuffled(90, 6, seed=0, batch=30).reshape(2, 90):
        assert sorted(epoch) == list(range(90))
    by_label = batches.label_sorted(LABELS, 9, seed=0, batch=10)
    assert sorted(by_label.ravel()) == list(range(90))
    assert not np.ptp(LABELS[by_label], axis=1).any()


def test_sorting_within_batches_keeps_their_examples():
    order = batches.sorted_within(LABELS, 4, seed=0, batch=30)
    np.testing.assert_array_equal(np.sort(order), np.sort(batches.shuffled(90, 4, 0, 30)))
    assert (np.diff(LABELS[order]) >= 0).all()


def test_corruption_hits_the_stated_share_spread_over_the_epoch():
    factors = np.mean(outliers.corrupt(SPLIT, 0.2, 10, seed=0).images / IMAGES, axis=(1, 2, 3))
    np.testing.assert_allclose(np.sort(factors), [1] * 72 + [10] * 18, rtol=1e-5)
    assert np.mean(factors[batches.shuffled(90, 1, seed=0, batch=18)] > 2) < 0.6


def test_tuning_uses_validation_and_more_than_one_lucky_seed():
    validation = {1: [50, 50], 2: [80, 80], 3: [90, 10], 4: [20, 20]}

    def scripted(rate, seed):
        return Run({}, [validation[rate][seed]], [10 * rate + seed], [0], [], False)

    summary = tuning.tune(scripted, list(validation), seeds=2).summary
    assert (summary["rate"], summary["accuracy"], summary["at_edge"]) == (2, [20, 21], False)


@pytest.mark.parametrize(
    ("values", "verdict"),
    [
        ([2, 3, np.inf], "supported"),
        ([1, 2, 3], "mixed"),
        ([0, 1, 1], "not supported"),
        ([3, 3, np.nan], "undecided"),
    ],
)
def test_verdicts(values, verdict):
    assert judge("", "", values, at_least=2).verdict == verdict
    assert judge("", "", np.negative(values), at_most=-2).verdict == verdict


def test_spread():
    assert spread([300, 100, np.inf], ".0f", "never") == "300 [100, never]"


def test_speed_ups_are_read_on_test_at_rates_chosen_on_validation():
    def scripted(method, rate, validation, test):  # The index of the first checkpoint on target.
        validation, test = ([0] * n + [95] * (4 - n) for n in (validation, test))
        seconds = [1, 2, 4, 8] if method == "plain" else [2, 4, 8, 16]
        curves = {"validation": validation, "test": test, "seconds": seconds}
        return {"method": method, "rate": rate, "diverged": False} | curves

    result = {
        "settings": {"model": "mlp", "rates": [1, 5], "seeds": 1, "target": 90},
        "checkpoints": [10, 20, 40, 80],
        "runs": [
            scripted("plain", 1, validation=3, test=3),
            scripted("plain", 5, validation=4, test=4),
            scripted("bn", 1, validation=2, test=0),
            scripted("bn", 5, validation=1, test=2),
        ],
    }
    found = [(f.measured.split(": ")[1], f.verdict) for f in learning_rates.findings(result)]
    larger, equal_rates, best_rates, seconds = found
    assert larger == ("5.0", "supported")
    assert equal_rates == ("8.00", "supported")
    assert best_rates == ("2.00", "supported")
    assert seconds == ("1.00", "not supported")


def test_saved_json_is_strict_and_has_versions(tmp_path):
    output.save(tmp_path, "a", {"curve": np.array([1, np.nan, np.inf])}, Figure((1, 1)))
    saved = json.loads((tmp_path / "a.json").read_text())
    assert saved["curve"] == [1, None, None]
    assert saved["versions"]["jax"] == jax.__version__


@pytest.mark.parametrize(
    ("fault", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(28, "full"), InputError)],
)
def test_a_failed_write_leaves_earlier_files_whole(tmp_path, monkeypatch, fault, raised):
    earlier = {"a.json": b"old", "a.png": b"old"}
    output.write(tmp_path, earlier)
    write_bytes = Path.write_bytes

    def fail_on_the_second_file(path, content):
        write_bytes(path, content)
        if path.suffix == ".png":
            raise fault

    monkeypatch.setattr(Path, "write_bytes", fail_on_the_second_file)
    with pytest.raises(raised):
        output.write(tmp_path, dict.fromkeys(earlier, b"new"))
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == earlier
