"""Inputs that batch norm libraries get wrong, through every interface and implementation."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from interfaces import each_interface_and_plain
from jax.experimental import checkify
from oracle import assert_close, assert_trees_equal, column, normal

import jax_bn

pytestmark = each_interface_and_plain
PARAMS, STATE = jax_bn.init(1)


def stored(mean, var):
    return STATE._replace(mean=jnp.float32([mean]), var=jnp.float32([var]))


def test_large_mean(bn):
    y, _ = bn(column(10000, 10001, 10002), PARAMS, STATE)
    assert_close(y, column(-1.2247, 0, 1.2247), 1e-4)


@pytest.mark.parametrize("rows", [64, 100_003])
@pytest.mark.parametrize("masked", [False, True])
def test_mean_that_float32_cannot_resolve(bn, rows, masked):
    x, g = normal(0, rows, 1, mean=1e6), normal(1, rows, 1)
    mask = np.arange(rows)[:, None] >= rows * 0.7 if masked else None
    y, pullback, state = jax.vjp(
        lambda x: bn(x, PARAMS, STATE, mask=mask, momentum=0.0), x, has_aux=True
    )
    right = oracle.batch_norm(x, g=g, mask=True if mask is None else mask)
    assert_close(y, right.y)
    assert_close(pullback(g)[0], right.dx)
    assert_close(state.var, right.var)


@pytest.mark.parametrize(("rows", "padding"), [(64, 0), (100_003, 0), (1003, 2)])
def test_constant_feature_gives_the_bias(bn, rows, padding):
    x = np.tile(np.float32([12345.678, 0.1, -7.7e8, 1e15, 3.3e22, 0]), (rows, 1))
    params, state = jax_bn.init(6)
    mask = np.arange(rows)[:, None] >= padding if padding else None
    y, state = bn(x, params._replace(bias=jnp.full(6, 0.5)), state, momentum=0.0, mask=mask)
    assert_close(y, 0.5, 1e-6)
    assert_trees_equal((state.mean, state.var), (x[0], np.zeros(6, np.float32)))


@pytest.mark.parametrize("shape", [(65536, 1), (7, 97, 101, 1)])
@pytest.mark.parametrize("odd", [0, 1234])
def test_a_spread_far_below_the_last_place(bn, shape, odd):
    x = np.full(shape, 1.3e9, np.float32)
    x.flat[odd] += 256
    y, state = bn(x, PARAMS, STATE, momentum=0.0)
    right = oracle.batch_norm(x)
    oracle.assert_trees_close((y, state.var), (right.y, right.var))


@pytest.mark.parametrize("masks", [1, 8], ids=["one mask", "a mask for each feature"])
def test_such_a_spread_after_padding(bn, masks):
    """The features lie on, and on either side of, borders where their high bits change."""
    units = np.int32([0, 255, 256, 257, 511, 512, 513, 777]) + np.float32(2**30).view(np.int32)
    units = np.tile(units, (300_001, 1))
    units[-1234] += [-1, 1, 1, -1, 1, 1, -1, 2]
    x, mask = units.view(np.float32), np.arange(len(units))[:, None] >= 1_001 + np.arange(masks)
    y, state = bn(np.where(mask, x, np.nan), *jax_bn.init(8), momentum=0.0, mask=mask)
    right = oracle.batch_norm(x - x[0], mask=mask)
    oracle.assert_trees_close((y[2_000:], state.var), (right.y[2_000:], right.var))


def test_a_spread_of_any_number_of_units_under_a_mask(bn):
    rng = np.random.default_rng(0)
    widths = np.geomspace(1, 4096, 256)
    steps = np.where(rng.random(256) < 0.5, np.sign(normal(0, 999, 256)), normal(1, 999, 256))
    x = np.float32(2**23 + rng.integers(2**12, 2**22, 256) + widths * steps)
    mask = np.arange(999)[:, None] > 0
    _, state = bn(x, *jax_bn.init(256), momentum=0.0, mask=mask)
    assert_close(state.var / oracle.batch_norm(x, mask=mask).var, 1, 2e-5)


@pytest.mark.parametrize("axis", [np.array([1]), np.array(1), jnp.array([1]), [np.int64(1)]])
def test_an_axis_given_as_an_array(bn, axis):
    x = normal(0, 4, 1, 3)
    assert_close(bn(x, PARAMS, STATE, axis=axis)[0], oracle.batch_norm(x, axis=1).y)


def test_inference_centres_before_scaling(bn):
    y, _ = bn(column(1e15), PARAMS, stored(1e15, 0), training=False)
    assert y == 0


@pytest.mark.parametrize("rows", [64, 100_003])
@pytest.mark.parametrize("where", [0, 0.5, 0.999])
def test_outlier(bn, rows, where):
    x = normal(0, rows, 1)
    x[int(where * rows)] = 1e8
    assert_close(bn(x, PARAMS, STATE)[0], oracle.batch_norm(x).y)


@pytest.mark.parametrize("padding", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("shift", [0, 1], ids=["at the back", "at the front"])
def test_padding_reaches_no_gradient(bn, padding, shift):
    x, mask, g = (np.roll(column(*v), shift) for v in ([1, 3, padding], [1, 1, 0], [1, 2, 0]))
    y, pullback, state = jax.vjp(
        lambda x, params: bn(x, params, STATE, mask=mask > 0, momentum=0.0), x, PARAMS, has_aux=True
    )
    dx, grads = pullback(g)
    assert_close(y[mask > 0], [-1, 1])
    assert_close([*grads, state.mean, state.var], column(1, 3, 2, 1))
    assert_close(dx, 0)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("padding", [np.nan, -3e38])
def test_padding_is_harmless_under_a_nonlinear_loss(bn, training, padding):
    mask = column(1, 1, 0) > 0

    def loss(x, params):
        return jnp.where(mask, bn(x, params, STATE, mask=mask, training=training)[0] ** 3, 0).sum()

    gradient = jax.grad(loss, (0, 1))
    assert_trees_equal(*(gradient(column(1, 1.1, last), PARAMS) for last in (padding, 0)))


def test_mask_broadcasts(bn):
    x, mask = np.float32([[1, 3], [9, 9]])[..., None], np.array([1, 0])[:, None, None]
    y, state = bn(x, PARAMS, STATE, mask=mask, momentum=0.0, ddof=1)
    assert_close([state.mean, state.var], column(2, 2))
    assert_close(y[..., 0], [[-1, 1], [7, 7]])


def test_ambiguous_mask(bn):
    with pytest.raises(ValueError, match=r"ambiguous.*mask\[\.\.\., None\]"):
        bn(normal(0, 4, 4, 4), *jax_bn.init(4), mask=np.ones((4, 4), bool))


@pytest.mark.parametrize(
    ("x", "mask"),
    [
        (column(1, 3), column(0, 0) > 0),
        (column(1, 6e4, dtype=np.float16), column(0, 0) > 0),
        (column(), None),
    ],
    ids=["all masked", "all masked, float16", "empty"],
)
def test_no_valid_value(bn, x, mask):
    y, pullback, state = jax.vjp(
        lambda x, params: bn(x, params, STATE, mask=mask, debias=True), x, PARAMS, has_aux=True
    )
    assert all(np.isfinite(v).all() for v in jax.tree.leaves((y, pullback(jnp.ones_like(y)))))
    assert_trees_equal(state, STATE)


@pytest.mark.parametrize("bad", [np.inf, np.nan, 3e38])
def test_one_bad_batch_spares_the_state_and_other_features(bn, bad):
    params, state = jax_bn.init(2)
    y, state = bn(np.float32([[1, 1], [bad, 3]]), params, state, momentum=0.9)
    assert np.isnan(y[:, 0]).all()
    assert_close(y[:, 1], [-1, 1])
    _, state = bn(np.float32([[1, 1], [3, 3]]), params, state, momentum=0.9)
    assert_close(state.mean, [0.2, 0.38])


@pytest.mark.parametrize("ddof", [0, 1])
def test_one_sample(bn, ddof):
    y, state = bn(column(5), PARAMS._replace(bias=jnp.float32([0.25])), STATE, ddof=ddof)
    assert y == 0.25
    assert_trees_equal(state, STATE)


def test_no_start_up_bias(bn):
    _, state = bn(column(9, 11), PARAMS, STATE, debias=True)
    assert_close(bn(column(9, 11), PARAMS, state, training=False)[0], column(-1, 1))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision(bn, dtype):
    y, state = bn(column(-300, 300, dtype=dtype), PARAMS, STATE, momentum=0.0)
    assert_trees_equal((y, state.var), (column(-1, 1, dtype=dtype), np.float32([90000])))
    assert bn(column(300, dtype=dtype), PARAMS, state, training=False)[0] == 1


def test_second_derivative(bn):
    def y0(t):
        return bn(t * column(1, -1), PARAMS, STATE, epsilon=1.0)[0][0, 0]

    assert_close(jax.jacfwd(jax.jacfwd(y0))(1.0), -0.53033)


def test_rematerialisation_updates_once(bn):
    @jax.checkpoint
    def loss(x):
        y, state = bn(x, PARAMS, STATE, momentum=0.9)
        return (y**3).sum(), state

    assert_close(jax.grad(loss, has_aux=True)(column(9, 11))[1].mean, 1.0)


def test_traced_mode(bn):
    step = jax.jit(lambda training: bn(column(9, 11), PARAMS, STATE, training=training))
    (trained, moved), (inferred, same) = step(True), step(False)
    assert_close([trained, inferred], [column(-1, 1), column(9, 11)])
    assert_close(moved.mean, 0.1)
    assert_trees_equal(same, STATE)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("features", "width"), [(4, 1), (1, 4)])
def test_wrong_width(bn, training, features, width):
    variables = jax_bn.init(features, use_scale=False, use_bias=False)
    with pytest.raises(ValueError, match=rf"mean has shape \({features},\); expected \({width},\)"):
        bn(normal(0, 3, width), *variables, training=training)


@pytest.mark.parametrize(("ddof", "var"), [(0, 1.25), (1, 5 / 3)])
def test_stored_variance(bn, ddof, var):
    x = column(1, 2, 3, 4)
    y, state = bn(x, PARAMS, STATE, momentum=0.0, ddof=ddof)
    assert_close(state.var, var)
    assert_close(y, oracle.batch_norm(x).y)


def test_ghost_batches(bn):
    assert_close(bn(column(0, 2, 10, 14), PARAMS, STATE, group_size=2)[0], column(-1, 1, -1, 1))


@pytest.mark.parametrize(("limits", "right"), [((3, 5), (1, 5)), ((1, 0), (-1, 1))])
def test_renormalisation(bn, limits, right):
    y, _ = bn(column(1, 5), PARAMS, STATE, renorm=jax_bn.Renorm(*limits))
    assert_close(y, column(*right))


@pytest.mark.parametrize("training", [True, False])
def test_dead_channel(bn, training):
    def loss(x):
        return bn(x, PARAMS, stored(0, 6e-45), training=training, renorm=jax_bn.Renorm())[0].sum()

    value, dx = jax.value_and_grad(loss)(column(0, 0))
    assert value == 0 and np.isfinite(dx).all()


@pytest.mark.parametrize("masked", [False, True])
def test_complex_input(bn, masked):
    x = normal(0, 9, 2, mean=3) + 1j * normal(1, 9, 2, mean=-2)
    mask = np.arange(9)[:, None] > 2 if masked else None
    y, state = bn(x, *jax_bn.init(2), momentum=0.0, mask=mask)
    right = oracle.batch_norm(x, mask=True if mask is None else mask)
    assert (y.dtype, state.var.dtype) == (jnp.complex64, jnp.float32)
    oracle.assert_trees_close((y, state.mean, state.var), (right.y, right.mean, right.var))


@pytest.mark.parametrize("dtype", [np.uint8, np.int32])
def test_integer_input(bn, dtype):
    x = column(0, 200, 255, dtype=dtype)
    y, _ = bn(x, PARAMS, STATE)
    assert y.dtype == jnp.float32
    assert_close(y, oracle.batch_norm(x).y)


@pytest.mark.parametrize("deviation", [1e13, 1e17])
def test_gradient_at_a_large_spread(bn, deviation):
    x, g = normal(0, 64, 1, std=deviation), normal(1, 64, 1)
    flat = jax.grad(lambda x: (bn(x, PARAMS, STATE)[0] ** 2).sum())(x)
    assert_close(flat * deviation, 0)
    dx = jax.grad(lambda x: (bn(x, PARAMS, STATE)[0] * g).sum())(x)
    assert_close(dx * deviation, oracle.batch_norm(x, g=g).dx * deviation)


@pytest.mark.parametrize(
    ("x", "options"),
    [
        (column(1, 3), {"debias": True, "momentum": 0.0}),
        (column(1, 3), {"debias": True, "momentum": 1.0}),
        (column(10, 30), {"momentum": None, "renorm": jax_bn.Renorm(warmup_steps=1)}),
        (column(1), {"ddof": 1}),
        (column(1, 3), {"mask": column(0, 0) > 0, "ddof": 1}),
    ],
)
def test_no_false_alarm_while_debugging(bn, x, options):
    quiet = bn(x, PARAMS, STATE, **options)
    with jax.disable_jit(), jax.debug_nans(), jax.debug_infs():
        oracle.assert_trees_close(bn(x, PARAMS, STATE, **options), quiet)


def test_checkify_sees_into_inference(bn):
    def f(x):
        return bn(x, PARAMS._replace(scale=jnp.zeros(1)), STATE, training=False)[0]

    checked = checkify.checkify(f, checkify.float_checks)
    assert "nan generated by primitive: mul" in checked(column(1, np.inf))[0].get()
    assert checked(column(1, 2))[0].get() is None
