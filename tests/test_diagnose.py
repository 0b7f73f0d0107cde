"""`diagnose` names the layer at fault, and names none in a healthy model."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from flax import nnx
from oracle import assert_close, assert_trees_equal, column, normal

import jax_bn.linen
import jax_bn.nnx
from jax_bn.nnx import diagnose

pytestmark = pytest.mark.usefixtures("quick_compilation")

WIDTH = 16


def data(seed, batches, size=32):
    """Skewed and correlated, as real features are."""
    return np.exp(normal(seed, batches, size, WIDTH) @ normal(99, WIDTH, WIDTH) / 8)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.norm = nnx.BatchNorm(WIDTH, momentum=0.95, rngs=rngs)

    def __call__(self, x):
        return x + nnx.relu(self.norm(self.linear(x))) / 2


@nnx.jit
@nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
def run_training(model, x):
    model(x)
    return model


def trained(depth=5, size=32, change=lambda model: None):
    """A model whose moving averages have settled."""
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(*(Block(rngs) for _ in range(depth)))
    change(model)
    return run_training(model, data(0, 200, size))


def test_a_healthy_model():
    model = trained()
    for seed, shape in enumerate([(1, 8), (2, 8), (1, 32), (8, 32), (100, 32)] * 3):
        assert diagnose(model, data(seed + 1, *shape)).suspects == []


def test_a_healthy_model_of_a_hundred_layers():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x + nn.relu(nn.BatchNorm(False, momentum=0.95)(nn.Dense(WIDTH)(x))) / 10, None

    lifting = {"variable_axes": {"params": 0, "batch_stats": 0}, "split_rngs": {"params": True}}
    model = nn.scan(Layer, **lifting, length=100)()

    @jax.jit
    def forward(variables, x):
        return model.apply(variables, x, None, mutable=["batch_stats"])

    variables = model.init(jax.random.key(0), data(0, 1)[0], None)
    for x in data(0, 200):
        variables |= forward(variables, x)[1]
    for seed, shape in enumerate([(1, 8), (1, 32), (100, 32)] * 3):
        assert jax_bn.linen.diagnose(forward, variables, data(seed + 1, *shape)).suspects == []

    stats = variables["batch_stats"]["BatchNorm_0"]
    stats["mean"] = stats["mean"].at[57].add(jnp.sqrt(stats["var"][57]) / 2)
    assert jax_bn.linen.diagnose(forward, variables, data(1, 100)).suspects == ["BatchNorm_0"]


def test_stale_statistics():
    model = trained()
    model.layers[2].linear.kernel[...] *= 1.5
    before = nnx.clone(model)
    report = diagnose(model, data(1, 20))
    assert report.suspects == ["layers/2/norm"]
    assert_close(report.rows[2].ratio, 1.5, 0.1)
    assert_trees_equal(nnx.state(model), nnx.state(before))
    assert nnx.graphdef(model) == nnx.graphdef(before)


def test_a_momentum_ported_the_wrong_way_round():
    model = trained(change=lambda model: setattr(model.layers[3].norm, "momentum", 0.1))
    report = diagnose(model, data(1, 100))
    assert report.suspects == ["layers/3/norm"]
    assert "PyTorch's 0.1" in " ".join(str(report).split())


def test_statistics_never_updated():
    report = diagnose(
        trained(change=lambda m: setattr(m.layers[1].norm, "momentum", 1)), data(1, 8)
    )
    assert report.suspects == ["layers/1/norm"]
    assert [row.never_updated for row in report.rows] == [False, True, False, False, False]


@pytest.mark.parametrize("value", [1e-4, np.nan, -1.0])
def test_a_corrupt_frozen_layer(value):
    model = trained()
    jax_bn.nnx.convert(model, where=lambda path: path < "layers/3", frozen=True)
    assert diagnose(model, data(1, 8)).suspects == []
    model.layers[1].norm.var[3] = value
    report = diagnose(model, data(1, 8))
    assert report.suspects[0] == "layers/1/norm"
    assert report.rows[1].frozen and "It is frozen" in str(report)


def test_shifted_data():
    assert diagnose(trained(), data(1, 8) + 1).suspects[0] == "layers/0/norm"


def test_the_numbers_in_a_row():
    layer = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
    x = np.hstack([column(1, 5), column(1, 5), column(3, 3)])
    (row,) = diagnose(layer, [x, x, np.where([1, 0, 0], np.nan, x)]).rows
    assert_close([row.shift, row.ratio], [3, (4 * 1e-5**0.5) ** (1 / 3)], 1e-4)
    assert (row.dead, row.not_finite, row.counted, row.left_out) == (1, 0, 6, 2)


@pytest.mark.parametrize("lift", [lambda cls: cls, nn.jit, nn.remat])
def test_rows_are_in_the_order_of_first_calls(lift):
    class Inner(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.BatchNorm(False, name="a")(nn.BatchNorm(False, name="b")(x))

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, inner=lift(Inner)):  # noqa: B008
            twice = jax_bn.linen.BatchNorm(False, name="z")
            return twice(inner(name="x")(inner(name="y")(twice(x))))

    variables, x = Model().init(jax.random.key(0), column(1, 3)), column(1, 3)
    forward = jax.jit(lambda variables, x: Model().apply(variables, x, mutable=["batch_stats"]))
    for _ in range(2):
        report = jax_bn.linen.diagnose(forward, variables, [x])
        assert [row.path for row in report.rows] == ["z", "y/b", "y/a", "x/b", "x/a"]


def test_the_report_fits_80_columns_and_tells_long_paths_apart():
    names = [f"{start}{'/a_long_name' * 8}" for start in ("one", "two")]
    model = nnx.Dict({name: nnx.BatchNorm(1, rngs=nnx.Rngs(0)) for name in names})
    report = diagnose(
        model, [normal(0, 64, 1, mean=1e9, std=1e6)], forward=lambda m, x: [m[n](x) for n in names]
    )
    lines = str(report).splitlines()
    assert max(map(len, lines)) <= 80
    assert all(f"*{name}" in "".join(str(report).split()) for name in names)
    assert "#" * 12 in lines[3] and "Try recalibrate" in " ".join(lines[-4:])


def causes(report):
    return {row.path: row.causes for row in report.rows if row.suspect}


def settled(batches, **options):
    """Two layers, with the pooled statistics of `batches`."""
    rngs, width = nnx.Rngs(0), batches.shape[-1]
    norms = [jax_bn.nnx.BatchNorm(width, rngs=rngs, **options) for _ in range(2)]
    model = nnx.Sequential(norms[0], nnx.Linear(width, width, rngs=rngs), norms[1])
    jax_bn.nnx.recalibrate(model, batches)
    return model


def modes_apart(batches, mean, var):
    """The root mean square difference of the two modes' outputs, in float64."""
    inferred = (oracle.wide(batches) - mean) / np.sqrt(var + 1e-5)
    return np.sqrt(np.mean((np.stack([oracle.batch_norm(x).y for x in batches]) - inferred) ** 2))


DOMAINS = (
    data(1, 12) * (1 + np.arange(12) % 3)[:, None, None] + normal(2, 3, 1, WIDTH)[[0, 1, 2] * 4]
)


def test_batches_from_different_domains():
    model = settled(DOMAINS)  # Recalibrating does not hide it.
    report, first = diagnose(model, DOMAINS), model.layers[0]
    assert causes(report) == {"layers/0": ("batches differ",)}
    assert_close(report.rows[0].gap, modes_apart(DOMAINS, first.mean[...], first.var[...]), 1e-4)
    said = " ".join(str(report).split())
    assert "batches differ from each other" in said and "Try recalibrate" not in said

    mixed = np.random.default_rng(0).permutation(DOMAINS.reshape(-1, WIDTH)).reshape(DOMAINS.shape)
    assert diagnose(settled(mixed), mixed).suspects == []


@pytest.mark.parametrize("cure", [{"frozen": True}, {"renorm": jax_bn.Renorm()}, {"prior": 0}])
def test_layers_whose_modes_agree_do_not_mind_domains(cure):
    model = settled(DOMAINS)
    jax_bn.nnx.convert(model, where="layers/0".__eq__, **cure)
    assert not diagnose(model, DOMAINS).rows[0].suspect


def test_ghost_groups_from_different_domains():
    batches = DOMAINS.reshape(4, -1, WIDTH)
    assert diagnose(settled(batches), batches).suspects == []
    report = diagnose(settled(batches, group_size=32), batches)
    assert causes(report) == {"layers/0": ("batches differ",)}


@pytest.mark.parametrize("group_size", [8, 16])
def test_ghost_groups_under_explicit_sharding(group_size):
    with jax.set_mesh(jax.make_mesh((4,), ("d",))):
        layer = jax_bn.nnx.BatchNorm(WIDTH, group_size=group_size, rngs=nnx.Rngs(0))
        (row,) = diagnose(layer, [jax.device_put(x, jax.P("d")) for x in DOMAINS]).rows
    assert row.causes == ("batches differ", "never updated")


@pytest.mark.parametrize("named", [True, False], ids=["shard_map", "explicit"])
def test_ghost_groups_that_span_devices(named):
    batches = DOMAINS.reshape(6, 64, WIDTH)

    def row(axis_name=None, transform=lambda f: f, place=lambda x: x):
        model = jax_bn.linen.BatchNorm(False, group_size=32, axis_name=axis_name)
        forward = transform(lambda variables, x: model.apply(variables, x, mutable=["batch_stats"]))
        return jax_bn.linen.diagnose(forward, variables, map(place, batches)).rows[0]

    statistics = {"mean": batches.mean((0, 1)), "var": batches.var((0, 1))}
    variables = {"batch_stats": statistics, "params": jax_bn.init(WIDTH)[0]._asdict()}
    specs = {"in_specs": (jax.P(), jax.P("d")), "out_specs": (jax.P("d"), jax.P())}
    with jax.set_mesh(jax.make_mesh((4,), ("d",))):
        options = ("d", jax.shard_map(**specs)) if named else ()
        found = row(*options, place=lambda x: jax.device_put(x, jax.P("d")))
    assert found.causes == ("batches differ",)
    assert_close(found.gap, modes_apart(DOMAINS, *statistics.values()), 1e-4)


def test_a_layer_shared_by_two_inputs():
    layer, batches = nnx.BatchNorm(1, rngs=nnx.Rngs(0)), [(column(0, 2), column(10, 12))]
    options = {"forward": lambda layer, pair: [layer(x) for x in pair]}
    jax_bn.nnx.recalibrate(layer, batches, **options)
    (row,) = diagnose(layer, batches, **options).rows
    assert round(row.gap, 2) == 1.27 and row.causes == ("batches differ",)


@pytest.mark.parametrize("size", [2, 4, 32])
def test_small_batches_explain_their_own_differences(size):
    batches = data(1, 20).reshape(-1, size, WIDTH)
    report = diagnose(settled(batches), batches)
    assert report.suspects == [] and report.rows[0].gap < 1e-3


def test_masks_and_shards_give_the_same_gap():
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
    batches = DOMAINS.reshape(12, 8, 4, WIDTH)
    padded = np.concatenate([batches, np.full_like(batches, np.nan)], 2)
    model = jax_bn.linen.BatchNorm(False, axis_name="d")

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("d")), out_specs=(jax.P("d"), jax.P()))
    def forward(variables, x):
        return model.apply(variables, x, mask=jnp.isfinite(x), mutable=["batch_stats"])

    (row,) = jax_bn.linen.diagnose(forward, model.init(jax.random.key(0), batches[0]), padded).rows
    assert row.causes == ("batches differ", "never updated")
    assert_close(row.gap, modes_apart(batches, 0, 1), 1e-4)


@pytest.mark.parametrize("factor", [1e8, 1e-8])
def test_a_wild_variance_shows_on_eight_examples(factor):
    model = trained()
    model.layers[2].norm.var[...] *= factor
    assert diagnose(model, data(1, 1, 8)).suspects == ["layers/2/norm"]


@pytest.mark.parametrize("seed", range(3))
def test_rarely_active_features_are_not_blamed(seed):
    def activations(seed, *shape):
        x = normal(seed, *shape, WIDTH)
        rare = 0.01 * x + 30 * np.maximum(normal(seed + 50, *shape, WIDTH) - 3, 0)
        return np.where(np.arange(WIDTH) < 4, rare, x)

    layer, many = nnx.BatchNorm(WIDTH, rngs=nnx.Rngs(0)), activations(seed, 2000)
    layer.mean[...], layer.var[...] = many.mean(0), many.var(0)
    for sample in range(20):
        assert diagnose(layer, activations(100 * seed + sample + 10, 3, 32)).suspects == []


def test_each_fault_has_its_own_cause_and_cure():
    batches = data(1, 12) * np.geomspace(3, 30, WIDTH, dtype=np.float32)
    scaled, rooted, corrupt = (settled(batches) for _ in range(3))
    rooted.layers[0].var[...] **= 0.5
    corrupt.layers[2].mean[5] += 3 * corrupt.layers[2].var[5] ** 0.5
    reports = diagnose(scaled, 255 * batches), diagnose(rooted, batches), diagnose(corrupt, batches)
    assert list(map(causes, reports)) == [
        {"layers/0": ("input scale",)},
        {"layers/0": ("deviations stored",)},
        {"layers/2": ("bad features",)},
    ]
    cures = ["255 times as large", "Square them", "features [5]"]
    for report, cure in zip(reports, cures, strict=True):
        assert [c for c in cures if c in " ".join(str(report).split())] == [cure]
    assert causes(diagnose(scaled, batches / 255))["layers/0"] == ("input scale",)


@pytest.mark.parametrize("factor", [1e-4, 1e4])
def test_one_corrupt_variance_is_named(factor):
    model = settled(data(1, 12))
    model.layers[0].var[7] *= factor
    assert diagnose(model, data(2, 12)).rows[0].features == (7,)
