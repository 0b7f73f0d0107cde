import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from flax.core import FrozenDict, freeze
from oracle import assert_close, assert_trees_equal, column, normal

import jax_bn
from jax_bn.linen import BatchNorm, recalibrate

pytestmark = pytest.mark.usefixtures("quick_compilation")

BATCHES = [normal(i, rows, 2, mean=3 * i, std=i + 1) for i, rows in enumerate([8, 3, 8, 1])]
ALL = np.concatenate(BATCHES)


def recalibrated(model, batches, sample=ALL, **options):
    def forward(variables, x):
        return model.apply(variables, x, mutable=["batch_stats"])

    variables = model.init(jax.random.key(0), sample)
    return recalibrate(forward, variables, batches, **options)["batch_stats"]


def assert_pooled(stats, x, ddof=0):
    x = oracle.wide(x)
    assert_close([stats["mean"], stats["var"]], [x.mean(0), x.var(0, ddof=ddof)])


def test_pools_rather_than_averages():
    stats = recalibrated(BatchNorm(False), [column(0, 2), column(10, 12)], column(0, 0))
    assert_trees_equal(stats, {"mean": np.float32([6]), "var": np.float32([26])})


@pytest.mark.parametrize("options", [{}, {"ddof": 1}, {"debias": True}, {"dtype": jnp.bfloat16}])
def test_batches_of_different_sizes(options):
    stats = recalibrated(BatchNorm(False, **options), iter(BATCHES))
    assert_pooled(stats, ALL, options.get("ddof", 0))
    assert ("count" in stats) == ("debias" in options)


@pytest.mark.parametrize("steps", [0, 1])
def test_training_goes_on_from_the_result(steps):
    model = BatchNorm(False, debias=True)
    variables = model.init(jax.random.key(0), ALL)

    def forward(variables, x):
        return model.apply(variables, x, mutable=["batch_stats"])

    for _ in range(steps):
        variables |= forward(variables, -ALL)[1]
    stats = forward(recalibrate(forward, variables, BATCHES), BATCHES[0])[1]["batch_stats"]
    assert_close(stats["mean"], 0.99 * ALL.mean(0) + 0.01 * BATCHES[0].mean(0))
    assert_close(abs(stats["count"]), [steps + 1] * 2)


@pytest.mark.parametrize("lift", [lambda cls: cls, nn.jit, nn.remat])
def test_flax_layers(lift):
    stats = recalibrated(lift(nn.BatchNorm)(False), [x + 1e4 for x in BATCHES])
    assert_pooled(stats, ALL + 1e4)


def test_where_leaves_the_others_frozen():
    model = nn.Sequential([nn.BatchNorm(False), BatchNorm(False)])
    stats = recalibrated(model, BATCHES, where="layers_1".__eq__)
    assert_pooled(stats["layers_0"], [[-1, -1], [1, 1]])
    assert_pooled(stats["layers_1"], ALL / np.sqrt(1 + 1e-5))


def test_a_short_last_batch_with_ghost_groups():
    assert_pooled(recalibrated(BatchNorm(False, group_size=4), BATCHES), ALL)


def test_a_traced_mode():
    model = BatchNorm()

    def forward(variables, batch):
        return model.apply(variables, *batch, mutable=["batch_stats"])

    batches = [(BATCHES[0], np.False_), (BATCHES[2], np.True_)]
    new = recalibrate(forward, model.init(jax.random.key(0), ALL, True), batches)
    assert_pooled(new["batch_stats"], BATCHES[0])


def test_long_stream_at_a_large_mean():
    batches = normal(0, 2000, 4, 2, mean=1e6)
    stats, x = recalibrated(BatchNorm(False), batches), oracle.wide(batches).reshape(-1, 2)
    assert_close(stats["var"], x.var(0))
    assert_trees_equal(stats["mean"], np.float32(x.mean(0)))


def test_a_bad_batch_is_left_out():
    with pytest.warns(RuntimeWarning, match="left out up to 13.04%") as caught:
        stats = recalibrated(BatchNorm(False), [*BATCHES, np.full((3, 2), np.nan)])
    assert_pooled(stats, ALL)
    assert caught[0].filename == __file__


def test_batches_of_one_are_enough_for_a_lone_layer():
    assert_pooled(recalibrated(BatchNorm(False), ALL[:, None]), ALL)


def test_masks_repeated_calls_frozen_layers_and_renorm():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            twice = BatchNorm(False, name="twice")
            renormed = BatchNorm(False, renorm=jax_bn.Renorm(), name="renormed")(x)
            return [
                twice(x) + twice(2 * x),
                BatchNorm(False, name="masked")(jnp.where(x > 0, x, jnp.nan), mask=x > 0),
                BatchNorm(False, frozen=True, name="frozen")(x),
                BatchNorm(False, name="after")(renormed),
            ]

    stats = recalibrated(Model(), BATCHES)
    assert_pooled(stats["twice"], np.concatenate([ALL, 2 * ALL]))
    assert_pooled(stats["after"], np.concatenate([oracle.batch_norm(x).y for x in BATCHES]))
    assert_pooled(stats["frozen"], [[-1, -1], [1, 1]])
    assert_close(stats["masked"]["var"], oracle.batch_norm(ALL, mask=ALL > 0).var)


@pytest.mark.parametrize("stacked", [True, False])
def test_scan(stacked):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return 2 * x, BatchNorm(False, use_scale=False, use_bias=False, name="bn")(x)

    if stacked:
        model = nn.scan(Block, variable_axes={"batch_stats": 0}, length=2)()
        variables = model.init(jax.random.key(0), ALL, None)
    else:
        model = nn.scan(Block, variable_carry="batch_stats", length=2)()
        variables = Block().init(jax.random.key(0), ALL, None)
    new = recalibrate(
        lambda v, x: model.apply(v, x, None, mutable=["batch_stats"]), variables, BATCHES
    )
    var = [ALL.var(0), 4 * ALL.var(0)] if stacked else np.concatenate([ALL, 2 * ALL]).var(0)
    assert_close(new["batch_stats"]["bn"]["var"], var)


def test_across_devices():
    mesh, model = jax.make_mesh((2,), ("d",)), BatchNorm(False, axis_name="d")

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("d")), out_specs=(jax.P("d"), jax.P()))
    def forward(variables, x):
        return model.apply(variables, x, mutable=["batch_stats"])

    batches = [jax.device_put(x, jax.NamedSharding(mesh, jax.P("d"))) for x in np.split(ALL, 2)]
    assert_pooled(
        recalibrate(forward, model.init(jax.random.key(0), ALL), batches)["batch_stats"], ALL
    )


def test_one_trace_for_each_shape_and_the_input_is_untouched():
    model, shapes = BatchNorm(False), []
    variables = freeze(model.init(jax.random.key(0), ALL))

    def forward(variables, x):
        shapes.append(x.shape)
        return model.apply(variables, x, mutable=["batch_stats"])

    new = recalibrate(forward, variables, BATCHES * 3)
    recalibrate(forward, new, BATCHES)
    assert shapes == [(8, 2), (3, 2), (1, 2)]
    assert isinstance(new, FrozenDict) and jax.tree.structure(new) == jax.tree.structure(variables)
    assert not variables["batch_stats"]["mean"].any()


def test_a_second_call_sees_what_forward_closes_over_as_it_is_now():
    class Config:
        shift = 0.0

    model, table, held = BatchNorm(False), np.zeros(2, np.float32), {"scale": jnp.ones(())}
    variables = model.init(jax.random.key(0), ALL)

    def forward(variables, x):
        x = x * held["scale"] + table + Config.shift
        return model.apply(variables, x, mutable=["batch_stats"])

    def check(x, ddof=0):
        assert_pooled(recalibrate(forward, variables, [ALL])["batch_stats"], x, ddof)

    check(ALL)
    held["scale"] *= 2
    check(2 * ALL)
    table += 1
    check(2 * ALL + 1)
    Config.shift = 2.0
    check(2 * ALL + 3)
    model = BatchNorm(False, ddof=1)
    check(2 * ALL + 3, ddof=1)


class OwnAverage(nn.Module):
    @nn.compact
    def __call__(self, x):
        for name in ("mean", "var"):
            self.variable("batch_stats", name, jnp.zeros, 2).value += x.mean(0)
        return x


TWO = nn.Sequential([BatchNorm(False), BatchNorm(False)])
NAN = np.full((8, 2), np.nan, np.float32)


@pytest.mark.parametrize(
    ("model", "batches", "error", "message"),
    [
        (BatchNorm(False), [], ValueError, "batches is empty"),
        (BatchNorm(False, frozen=True), BATCHES, ValueError, "are all frozen"),
        (nn.Sequential([OwnAverage()]), BATCHES, ValueError, r"'layers_0'\] were not measured"),
        (nn.Dense(2), BATCHES, ValueError, "expected 'batch_stats'"),
        (TWO, ALL[:, None], ValueError, "'layers_0' got batches with one value"),
        (BatchNorm(False), [ALL[:1]], ValueError, "one value for each feature"),
        (TWO, [BATCHES[0]] + [NAN] * 9, ValueError, "'layers_0' got NaN or inf .* 90%"),
    ],
)
def test_errors(model, batches, error, message):
    with pytest.raises(error, match=message):
        recalibrated(model, batches)
