"""A fused model against the model that it came from."""

import functools
import pickle
import re
import warnings

import flax.linen as nn
import folding_models
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from folding_checks import (
    IMAGES,
    NORM_ARITHMETIC,
    X,
    assert_close,
    primitives,
    quick_compiles,  # noqa: F401
    trained,
)

import jax_bn.linen
import jax_bn.nnx
from jax_bn.linen._layers import find_layers
from jax_bn.nnx._layers import inventory

pytestmark = pytest.mark.usefixtures("quick_compilation")

KEY = jax.random.key(0)


def weights(model, *args, **kwargs):
    return trained(jax.eval_shape(lambda: model.init(KEY, *args, **kwargs)))


def with_reasons(fuse, *args):
    """The result, and why each layer that the warning names was left."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = fuse(*args)
    text = "".join(str(w.message) for w in caught if w.filename == __file__)
    return result, dict(re.findall(r"\n  (.*?): (.*)", text))


def fuse_linen(model, x, tolerance=1e-4):
    """Checks the outputs, and returns the fused model, its variables and why each norm is left."""
    variables, shape = weights(model, x), jax.ShapeDtypeStruct(x.shape, x.dtype)
    (fused, new), left = with_reasons(jax_bn.linen.fuse, model, variables, shape)
    both = jax.jit(lambda: (fused.apply(new, x), model.apply(variables, x)))
    assert_close(*both(), tolerance)
    assert left.keys() == find_layers(new).keys()
    return fused, new, list(left.values())


def run(model, x):
    return nnx.jit(lambda model, x: model(x))(nnx.clone(model), x)


def fuse_nnx(model, x):
    """Checks the outputs, and returns why each norm is left."""
    nnx.update(model, trained(nnx.state(model, nnx.Any(nnx.Param, nnx.BatchStat))))
    original = nnx.view(model, use_running_average=True, raise_if_not_found=False)
    _, left = with_reasons(jax_bn.nnx.fuse, model, x)
    assert_close(run(model, x), run(original, x), 1e-4)
    assert left.keys() == inventory(model).keys()
    return list(left.values())


@pytest.mark.parametrize("seed", range(6, 12))
def test_a_random_linen_model(seed):
    _, _, left = fuse_linen(folding_models.Linen(folding_models.recipe(seed)), X)
    assert not left or folding_models.recipe(seed)[0] == "bridged"
    assert all("bridge" in reason for reason in left)


@pytest.mark.parametrize("seed", range(6))
def test_a_random_nnx_model(seed):
    model = folding_models.nnx_model(seed)
    subclassed = sum(type(m) is folding_models.NnxSubclass for _, m in nnx.iter_modules(model))
    left, cause = fuse_nnx(model, X), "bridge" if model.kind == "bridged" else "__call__"
    assert len(left) == subclassed or model.kind == "bridged"
    assert all(cause in reason for reason in left)


class Compact(nn.Module):
    forward: object

    @nn.compact
    def __call__(self, x):
        return self.forward(self, x)


def norm(**options):
    return jax_bn.linen.BatchNorm(True, **options)


def shared_norm(_, x):
    shared = norm()
    return shared(nn.Dense(4)(x)) + shared(nn.Dense(4, use_bias=False)(x))


def shared_layer(_, x):
    dense = nn.Dense(4)
    return norm()(dense(x)) + norm()(dense(-x))


def layer_used_alone_too(_, x):
    dense = nn.Dense(4)
    return norm()(dense(x)) + dense(-x)


def norm_used_alone_too(_, x):
    shared = norm()
    return shared(nn.Dense(4)(x)) + shared(x)


def norm_twice(_, x):
    shared = norm()
    return shared(shared(nn.Dense(4)(x)))


def kernel_read_by_the_parent(module, x):
    y = norm()(nn.Dense(4, name="dense")(x))
    return y, module.variables["params"]["dense"]["kernel"].sum()


def no_place_for_a_bias(module, x):
    return norm()(x @ module.param("w", nn.initializers.ones, (4, 4)))


def ensemble(_, x):
    axes = {"variable_axes": {True: 0}, "split_rngs": {"params": True}, "in_axes": None}
    member = nn.vmap(Compact, axis_size=2, **axes)
    return member(lambda _, x: norm()(nn.Conv(4, (2, 2), use_bias=False)(x)))(x)


def hand_written(module, x):
    mean, var = (
        module.variable("batch_stats", f"running_{n}", jnp.ones, 4) for n in ("mean", "var")
    )
    return (dense(x) - mean.value) / jnp.sqrt(var.value)


def only_at_init(module, x):
    return norm()(dense(x)) if module.is_initializing() else x


def dense(x, **options):
    return nn.Dense(4, **options)(x)


LINEN = {
    "depthwise": lambda _, x: norm()(nn.Conv(8, (3, 3), 1, feature_group_count=4)(x)),
    "transposed": lambda _, x: nn.BatchNorm(True)(
        nn.ConvTranspose(4, (2, 2), use_bias=False, transpose_kernel=True)(x)
    ),
    "two feature axes": lambda _, x: norm(axis=(-2, -1))(
        nn.DenseGeneral((2, 3), use_bias=False)(x)
    ),
    "no scale or bias": lambda _, x: norm(use_scale=False, use_bias=False)(dense(x)),
    "debiased": lambda _, x: norm(debias=True)(dense(x)),
    "a norm on each side": lambda _, x: norm()(dense(norm(use_bias=False)(x))),
    "norm before a flatten": lambda _, x: dense(norm()(x).reshape(4, -1), use_bias=False),
    "a scale after the norm": lambda _, x: norm()(dense(x)) * X[0] + 1,
    "shared norm": shared_norm,
    "ensemble": ensemble,
}
LEFT = {
    "two norms in a row": (1, "arithmetic lies", lambda _, x: norm()(norm()(dense(x)))),
    "a scale in between": (2, "arithmetic lies", lambda _, x: norm()(dense(norm()(x) / 2) / 2)),
    "after an activation": (1, "not next to", lambda _, x: norm()(jnp.tanh(dense(x)))),
    "padded": (1, "pads", lambda _, x: nn.Conv(4, (3, 3))(norm()(x))),
    "masked": (1, "mask", lambda _, x: norm()(dense(x), mask=x[..., :1] > 0)),
    "a prior": (1, "batch's own", lambda _, x: norm(prior=4)(dense(x))),
    "float16": (1, "float16", lambda _, x: norm()(dense(x, dtype=jnp.float16))),
    "weight norm": (
        1,
        "no kernel and bias",
        lambda _, x: norm()(nn.WeightNorm(nn.Dense(4), use_scale=False)(x)),
    ),
    "shared layer": (2, "something else", shared_layer),
    "layer used alone too": (1, "something else", layer_used_alone_too),
    "norm used alone too": (1, "something else", norm_used_alone_too),
    "norm twice": (1, "arithmetic lies", norm_twice),
    "kernel read by the parent": (1, "something else", kernel_read_by_the_parent),
    "no place for a bias": (1, "no kernel and bias", no_place_for_a_bias),
    "hand-written": (1, "running_mean", hand_written),
    "never called": (1, "does not reach", only_at_init),
}


@pytest.mark.parametrize("name", LINEN)
def test_linen_layers(name):
    assert not fuse_linen(Compact(LINEN[name]), IMAGES)[2]


@pytest.mark.parametrize("name", LEFT)
def test_each_layer_that_is_left_is_named_with_its_reason(name):
    count, cause, forward = LEFT[name]
    assert [cause in reason for reason in fuse_linen(Compact(forward), IMAGES)[2]] == [True] * count


@pytest.mark.parametrize("dtype", [jnp.bfloat16, None])
def test_the_output_keeps_its_dtype(dtype):
    model = Compact(lambda _, x: nn.BatchNorm(True, dtype=dtype)(dense(x, dtype=jnp.bfloat16)))
    assert not fuse_linen(model, X, 0.03)[2]


class Net(nn.Module):
    def setup(self):
        init = nn.with_partitioning(nn.initializers.ones, (None, None))
        self.dense, self.norm = nn.Dense(4, use_bias=False, kernel_init=init), nn.BatchNorm()

    def __call__(self, x, train=False):
        return nn.relu(self.encode(x, train))

    def encode(self, x, train=False):
        return self.norm(self.dense(x), not train)


def test_a_fused_linen_model_is_a_model(tmp_path):
    model = Net()
    fused, new, _ = fuse_linen(model, X)
    variables, expected = weights(model, X), fused.apply(new, X)
    assert not primitives(fused.apply, new, X) & NORM_ARITHMETIC
    assert jax.tree.structure(weights(fused, X)) == jax.tree.structure(new)
    assert_close(pickle.loads(pickle.dumps(fused)).apply(new, X), expected)
    assert_close(nn.Sequential([fused]).apply({"params": {"layers_0": new["params"]}}, X), expected)
    assert_close(jax_bn.linen.convert(fused).apply(new, X), expected)
    assert_close(fused.apply(new, X, method=Net.encode), model.apply(variables, X, method="encode"))

    other, empty = jax_bn.linen.fuse(jax_bn.linen.convert(model), model.init(KEY, X), X)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "fused", new)
        checkpointer.wait_until_finished()
        assert_close(other.apply(checkpointer.restore(tmp_path / "fused", empty), X), expected)
    with pytest.raises(ValueError, match="'dense' is fused"):
        fused.apply(variables, X)
    with pytest.raises(ValueError, match="'norm' is fused"):
        fused.apply(variables | new, X)


def test_bad_input_to_linen_is_named():
    model = Net()
    variables = weights(model, X)
    with pytest.raises(TypeError, match="expected an instance of a Linen module"):
        jax_bn.linen.fuse(Net, variables, X)
    with pytest.raises(ValueError, match="batch_stats"):
        jax_bn.linen.fuse(model, variables["params"], X)
    with pytest.raises(ValueError, match="training mode"):
        jax_bn.linen.fuse(model, variables, X, train=True)
    with pytest.raises(TypeError, match="ShapeDtypeStruct; expected an array"):
        jax_bn.linen.fuse(model, jax.eval_shape(lambda: variables), X)


def network(norm=jax_bn.nnx.BatchNorm):
    rngs = nnx.Rngs(0)
    first = [nnx.Conv(4, 4, (3, 3), use_bias=False, rngs=rngs), norm(4, rngs=rngs), nnx.relu]
    last = [nnx.Dropout(0.5, rngs=rngs), norm(4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs)]
    return nnx.Sequential(*first, *last)


def test_a_fused_nnx_model_is_a_model(tmp_path):
    model, other = network(), network(nnx.BatchNorm)
    model.eval()
    assert not fuse_nnx(model, IMAGES)
    expected = run(model, IMAGES)
    assert not primitives(model, IMAGES) & NORM_ARITHMETIC
    jax_bn.nnx.fuse(other, jax.ShapeDtypeStruct(IMAGES.shape, IMAGES.dtype))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "fused", nnx.state(model, nnx.Param))
        checkpointer.wait_until_finished()
        nnx.update(other, checkpointer.restore(tmp_path / "fused", nnx.state(other, nnx.Param)))
    assert_close(run(other, IMAGES), expected)
    assert_close(nnx.view(other, use_running_average=True)(IMAGES), expected)


def test_nnx_variables_may_be_references():
    with nnx.var_defaults(ref=True):
        model = nnx.Sequential(*network().layers[:2])
    model.eval()
    model.layers[1].mean[...] = jnp.asarray(X[0])
    expected = model(IMAGES)
    jax_bn.nnx.fuse(model, IMAGES)
    assert not nnx.state(model, nnx.BatchStat)
    assert_close(model(IMAGES), expected)


@pytest.mark.parametrize("shared", ["kernel", "bias", "mean"])
def test_an_nnx_variable_that_two_modules_share_is_left(shared):
    rngs = nnx.Rngs(0)
    blocks = [
        nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)) for _ in "ab"
    ]
    first, second = (block.layers[int(shared == "mean")] for block in blocks)
    setattr(second, shared, getattr(first, shared))
    blocks[0].unused = blocks[1]
    assert fuse_nnx(blocks[0], X) and isinstance(blocks[0].layers[1], nnx.BatchNorm)


def test_an_example_that_makes_two_calls_keeps_both_right():
    class Both(nnx.Sequential):
        def __call__(self, x):
            return super().__call__(x), self.layers[0](x)

    variables = weights(Net(), X)
    fuse = functools.partial(jax_bn.linen.fuse, method=lambda net, x: (net(x), net.dense(x)))
    (reason,) = fuse_nnx(Both(*network().layers[:2]), IMAGES)
    assert "something else" in reason
    assert with_reasons(fuse, Net(), variables, X)[1] == {"norm": reason}


def test_a_layer_that_cannot_be_folded_accurately_is_left():
    model = network()
    model.layers[4].mean[...] = jnp.full(4, 1e4)
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
        jax_bn.nnx.fuse(model, IMAGES)
    assert isinstance(model.layers[1], nnx.BatchNorm)
    with pytest.warns(UserWarning, match="left 1 of 2 .*\n  layers/4: its mean is too large"):
        jax_bn.nnx.fuse(model, IMAGES)
    assert [isinstance(model.layers[i], nnx.BatchNorm) for i in (1, 4)] == [False, True]


def test_an_error_leaves_an_nnx_model_as_it_was():
    class Peeking(nnx.Sequential):
        def __call__(self, x):
            return super().__call__(x).reshape(-1, *self.layers[1].mean.shape)

    model = Peeking(*network().layers)
    graph, leaves = nnx.graphdef(model), jax.tree.leaves(model)
    with pytest.raises(ValueError, match=r"does not run without .*layers/1"):
        jax_bn.nnx.fuse(model, IMAGES)
    with pytest.raises(ValueError, match="feature"):
        jax_bn.nnx.fuse(model, np.ones((1, 6, 6, 3), np.float32))
    with pytest.raises(TypeError, match="expected an NNX module"):
        jax_bn.nnx.fuse([model], IMAGES)
    assert nnx.graphdef(model) == graph
    assert all(a is b for a, b in zip(jax.tree.leaves(model), leaves, strict=True))


def test_a_norm_that_is_also_called_in_training_mode_is_refused():
    rngs = nnx.Rngs(0)
    norm = nnx.BatchNorm(4, use_scale=False, use_bias=False, rngs=rngs)

    class BothModes(nnx.Sequential):
        def __call__(self, x):
            return super().__call__(x) + self.layers[1](x, use_running_average=False)

    with pytest.raises(ValueError, match=r"computes something else without \['layers/1'\]"):
        jax_bn.nnx.fuse(BothModes(nnx.Linear(4, 4, rngs=rngs), norm), X)
    assert type(norm) is nnx.BatchNorm
