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

BATCHES = [normal(i, rows, 2, mean=3 * i, std=i + 1) for i, rows in enumerate([8, 3, 8, 1])]
ALL = np.concatenate(BATCHES)


def recalibrated(model, batches, sample=ALL):
    def forward(variables, x):
        return model.apply(variables, x, mutable=["batch_stats"])

    return recalibrate(forward, model.init(jax.random.key(0), sample), batches)["batch_stats"]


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
    assert (stats.get("count", np.ones(2)) == 1).all()


def test_long_stream_at_a_large_mean():
    batches = normal(0, 2000, 4, 2, mean=1e6)
    stats, x = recalibrated(BatchNorm(False), batches), oracle.wide(batches).reshape(-1, 2)
    assert_close(stats["var"], x.var(0))
    assert_trees_equal(stats["mean"], np.float32(x.mean(0)))


def test_a_bad_batch_is_left_out():
    assert_pooled(recalibrated(BatchNorm(False), [*BATCHES, np.full((3, 2), np.nan)]), ALL)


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
    assert shapes == [(8, 2), (3, 2), (1, 2)]
    assert isinstance(new, FrozenDict) and jax.tree.structure(new) == jax.tree.structure(variables)
    assert not variables["batch_stats"]["mean"].any()


@pytest.mark.parametrize(
    ("model", "batches", "message"),
    [
        (BatchNorm(False), [], "batches is empty"),
        (BatchNorm(True), BATCHES, "training mode"),
        (nn.BatchNorm(False), BATCHES, "expected a jax_bn.linen.BatchNorm"),
        (nn.Dense(2), BATCHES, "expected 'batch_stats'"),
    ],
)
def test_errors(model, batches, message):
    with pytest.raises((ValueError, TypeError), match=message):
        recalibrated(model, batches)
