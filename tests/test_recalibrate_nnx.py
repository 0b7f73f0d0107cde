import jax
import numpy as np
import oracle
import pytest
from flax import nnx
from oracle import assert_close, assert_trees_equal, normal
from test_recalibrate_linen import ALL, BATCHES, assert_pooled

from jax_bn.nnx import BatchNorm, recalibrate


def norm(cls=BatchNorm, **options):
    return cls(2, rngs=nnx.Rngs(0), **options)


def stats(layer):
    return {"mean": layer.mean[...], "var": layer.var[...]}


@pytest.mark.parametrize("cls", [BatchNorm, nnx.BatchNorm])
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_dropout_is_off_and_modes_are_kept(cls, mode):
    model = nnx.Sequential(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), norm(cls), norm(frozen=True))
    getattr(model, mode)()
    graph = nnx.graphdef(model)
    recalibrate(model, iter(BATCHES))
    assert_pooled(stats(model.layers[1]), ALL)
    assert_pooled(stats(model.layers[2]), [[-1, -1], [1, 1]])
    assert nnx.graphdef(model) == graph


def test_own_forward_with_masks_and_repeated_calls():
    layer, traces = norm(ddof=1), []

    def forward(layer, batch):
        traces.append(1)
        layer(batch["x"], mask=batch["mask"])
        layer(-batch["x"], mask=batch["mask"])

    recalibrate(layer, ({"x": x, "mask": x[:, :1] > 0} for x in BATCHES), forward=forward)
    valid = ALL[ALL[:, 0] > 0]
    assert_pooled(stats(layer), np.concatenate([valid, -valid]), ddof=1)
    assert len(traces) == 3


def test_a_shared_layer_at_a_large_mean():
    layer, batches = norm(), normal(0, 50, 4, 2, mean=1e6)
    recalibrate(
        nnx.Sequential(layer, layer), batches, forward=lambda m, x: [f(x) for f in m.layers]
    )
    assert_close(layer.var[...], oracle.wide(batches).var((0, 1)))


def test_layers_stacked_by_scan():
    layers = nnx.vmap(lambda _: norm(debias=True))(np.arange(2))
    scan = nnx.scan(
        lambda layer, x: (2 * x, layer(x)), in_axes=(0, nnx.Carry), out_axes=(nnx.Carry, 0)
    )
    recalibrate(layers, BATCHES, forward=scan)
    assert_close(layers.var[...], [ALL.var(0), 4 * ALL.var(0)])


def test_training_goes_on_from_the_result():
    layer = norm(debias=True)
    recalibrate(layer, BATCHES)
    layer(BATCHES[0])
    assert (layer.mean[...] > BATCHES[0].mean(0) + 1).all()


def test_memory_does_not_grow_with_the_stream():
    live = []

    def batches():
        for i in range(30):
            live.append(len(jax.live_arrays()))
            yield jax.device_put(normal(i, 4, 2))

    recalibrate(norm(), batches())
    assert max(live[5:]) <= max(live[:5])


def failing():
    yield BATCHES[0]
    raise OSError("disk")


@pytest.mark.parametrize(
    ("batches", "message"),
    [(list, "empty"), (failing, "disk"), (lambda: [ALL, ALL.T], "has shape")],
)
def test_a_failure_changes_nothing(batches, message):
    layer = norm(use_running_average=True)
    with pytest.raises((ValueError, OSError), match=message):
        recalibrate(layer, batches())
    assert nnx.graphdef(layer) == nnx.graphdef(norm(use_running_average=True))
    assert_trees_equal(nnx.state(layer), nnx.state(norm()))
