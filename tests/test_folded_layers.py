"""What `folded` folds, and what it leaves alone."""

import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from folding_checks import (
    IMAGES,
    NORM_ARITHMETIC,
    B,
    S,
    W,
    X,
    assert_close,
    assert_same,
    draw,
    layer,
    primitives,
    quick_compiles,  # noqa: F401
    trained,
    with_gradients,
)
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import jax_bn.linen
import jax_bn.nnx
from jax_bn import folded

LINEN = {
    "dense": (nn.Dense(4), {}),
    "two feature axes": (nn.DenseGeneral((2, 3)), {"axis": (-2, -1)}),
    "one feature": (nn.Conv(1, (3, 3)), {}),
    "grouped": (nn.Conv(4, (3, 3), feature_group_count=2, use_bias=False), {"use_scale": False}),
    "depthwise": (nn.Conv(8, (3, 3), feature_group_count=4), {"use_bias": False}),
    "transposed": (nn.ConvTranspose(4, (2, 2), (2, 2), transpose_kernel=True), {}),
    "two batch axes": (nn.Conv(4, (3,)), {}),
}


def linen_model(first, norm=nn.BatchNorm, **options):
    model = nn.Sequential([first, norm(True, **options), nn.relu])
    return model.apply, trained(jax.eval_shape(model.init, jax.random.key(0), IMAGES))


NORMS = [nn.BatchNorm, jax_bn.linen.BatchNorm]
each_norm = pytest.mark.parametrize("norm", NORMS, ids=["flax", "ours"])


@pytest.mark.parametrize(("name", "norm"), list(zip(LINEN, itertools.cycle(NORMS))))
def test_it_folds_linen_layers(name, norm):
    first, options = LINEN[name]
    apply, variables = linen_model(first, norm, **options)
    assert_same(apply, variables, IMAGES, folds=1)


@each_norm
def test_known_weights_leave_no_norm_arithmetic(norm):
    apply, variables = linen_model(nn.Conv(4, (3, 3)), norm)
    predict = functools.partial(apply, variables)
    assert not primitives(folded(predict), IMAGES) & NORM_ARITHMETIC
    (batch,) = jax.export.symbolic_shape("batch")
    shape = jax.ShapeDtypeStruct((batch, *IMAGES.shape[1:]), IMAGES.dtype)
    exported = jax.export.export(jax.jit(folded(predict)))(shape)
    assert "multiply" not in exported.mlir_module()
    assert_close(exported.call(IMAGES), jax.jit(predict)(IMAGES))


@each_norm
@pytest.mark.parametrize("result", [jnp.bfloat16, jnp.float32])
def test_it_folds_through_casts(result, norm):
    apply, variables = linen_model(nn.Dense(4, dtype=jnp.bfloat16), norm, dtype=result)
    assert_same(apply, variables, IMAGES[0, 0], folds=1, tolerance=0.03)


def test_a_bfloat16_gradient_is_summed_in_float32():
    x, w, cotangent = (a.astype(jnp.bfloat16) for a in (draw(5, 999, 4), W, abs(draw(6, 999, 4))))

    def fn(w, b):
        return (jnp.matmul(x, w) * S + b).astype(jnp.bfloat16)

    assert folded(fn).count(w, B) == 1
    assert_close(*(jax.vjp(f, w, B)[1](cotangent)[1] for f in (folded(fn), jax.jit(fn))))


def test_a_symbolic_size_is_not_known():
    def fn(x):
        return jnp.matmul(x, W) * (jnp.asarray(S) / x.shape[0])

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 4"), X.dtype)
    assert_close(jax.export.export(jax.jit(folded(fn)))(shape).call(X), fn(X))


def test_float64_stays_exact(x64):
    assert_same(layer, *(a.astype(float) / 3 for a in (X, W, S, B)), folds=1, tolerance=1e-14)


@each_norm
@pytest.mark.parametrize("axes", [(None, 0), (0, 0), (0, None)])
def test_it_folds_a_mapped_convolution(axes, norm):
    apply, variables = linen_model(nn.Conv(4, (2, 2)), norm)
    if axes[0] == 0:
        variables = jax.tree.map(lambda a: np.stack([a, 2 * a, 3 * a, 4 * a]), variables)
    assert_same(jax.vmap(apply, axes), variables, IMAGES, folds=1)


FOLDED = {
    "kernel on the left": lambda x, w, s: (w @ x.T - 1) * s[:, None],
    "subtracted from a shift": lambda x, w, s: (B - x @ w) / s,
    "kernel used twice": lambda x, w, s: ((x @ w) * s, x @ w),
    "result used twice": lambda x, w, s: (y := layer(x, w, s)) * y,
    "a dead second use": lambda x, w, s: ((y := x @ w).sum(), y * s)[1],
    "residual": lambda x, w, s: layer(x, w, s) + x,
    "axes in a cycle": lambda x, w, s: (
        (x.reshape(2, 4, 4) @ w).transpose(2, 0, 1) * s[:, None, None]
    ),
    "scale for each group": lambda x, w, s: (x @ w).reshape(8, 2, 2) * s[:2, None],
    "features reordered": lambda x, w, s: (x @ w).reshape(8, 2, 2).mT.reshape(8, 4) * s,
    "named": lambda x, w, s: checkpoint_name(x @ w, "product") * s,
    "across jits": lambda x, w, s: jax.jit(jnp.multiply)(jax.jit(jnp.matmul)(x, w), s),
    "gradient stopped at the scale": lambda x, w, s: (x @ w) * lax.stop_gradient(s),
    "zero scale": lambda x, w, s: layer(x, w, s - S),
}


@pytest.mark.parametrize("name", FOLDED)
def test_it_folds(name):
    assert_same(FOLDED[name], X, W, S, folds=1)


def test_two_products_do_not_claim_the_same_step():
    def gated(x, w):
        return layer(x, w) * layer(x, 2 * w), layer(x, w) + jnp.expand_dims(layer(x, w)[0], 0)

    assert_same(lambda x: gated(x, W), X[:1], folds=4)
    assert_same(lambda: gated(X[:1], W), folds=4)


# What it leaves alone.


@jax.custom_jvp
def negated_tangent(y, s):
    return y * s


@jax.custom_vjp
def reversed_gradient(y, s):
    return y * s


negated_tangent.defjvp(lambda primals, tangents: (primals[0] * primals[1], -tangents[0]))
reversed_gradient.defvjp(lambda y, s: (y * s, s), lambda s, g: (-g, s))

LEFT = {
    "training mode": lambda x, w, s: jax.nn.standardize(x @ w, 0) * s,
    "output used twice": lambda x, w, s: (y := x @ w) * s + y,
    "output returned": lambda x, w, s: (y := x @ w, y * s),
    "norm first, with traced weights": lambda x, w, s: ((x - B) * s) @ w,
    "activation between": lambda x, w, s: jnp.tanh(x @ w) * s,
    "bias only": lambda x, w, s: x @ w + s,
    "scalar": lambda x, w, s: (x @ w) * s[0],
    "scale for each row": lambda x, w, s: (x[:4] @ w) * s[:, None],
    "scale for each element": lambda x, w, s: (x @ w) * (x * s),
    "scale that adds an axis": lambda x, w, s: (x @ w) * jnp.stack([s, s])[:, None],
    "scale after flattening": lambda x, w, s: (x @ w).reshape(16, 2) * s[:2],
    "reshape that is no transpose": lambda x, w, s: (x @ w).reshape(4, 8) * s[:, None],
    "reshape that transposes": lambda x, w, s: lax.reshape(x @ w, (8, 4), (1, 0)) * s,
    "reciprocal": lambda x, w, s: s / (x @ w),
    "rounded to integers": lambda x, w, s: (x @ w).astype(int) * s,
    "gradient stopped": lambda x, w, s: lax.stop_gradient(x @ w) * s,
    "custom_jvp": lambda x, w, s: negated_tangent(x @ w, s),
    "custom_vjp": lambda x, w, s: reversed_gradient(x @ w, s),
    "complex": lambda x, w, s: ((x @ w) * (1j * s)).imag,
    "traced kernel on one example": lambda x, w, s: layer(x[:1], w, s),
    "constant kernel and traced scale": lambda x, w, s: layer(x, W, s),
    "no examples": lambda x, w, s: layer(x[:0]),
}


@pytest.mark.parametrize("name", LEFT)
def test_it_leaves_alone(name):
    assert_same(LEFT[name], X, W, S, folds=0)


def test_our_layer_keeps_its_derivative_where_it_is_not_folded():
    params, state = trained(jax_bn.init(4))

    def fn(x, w, params):
        def norm(x, **options):
            return jax_bn.batch_norm(x, params, state, training=False, **options)[0]

        return norm(jnp.tanh(norm(x @ w))), norm(jnp.sin(x), mask=X[:, :1] > 0)

    assert_same(fn, X, W, params, folds=1)
    jaxpr = jax.make_jaxpr(folded(fn))(X, W, params)
    assert str(jaxpr).count("name=batch_norm_inference") == 2


def test_a_scale_over_positions_stays():
    conv = functools.partial(lax.conv, window_strides=(1, 1), padding="SAME")
    kernel, x = draw(5, 4, 4, 1, 1), draw(6, 4, 4, 4, 4)
    for axis in range(4):
        scale = np.expand_dims(S, [a for a in range(4) if a != axis])
        assert_same(lambda x, s=scale: conv(x, kernel) * s, x, folds=int(axis == 1))


def test_integers_keep_their_overflow():
    x, w, s = ((100 * a / 1.5).astype(np.int8) for a in (X, W, S))
    assert_same(lambda x: (jnp.matmul(x, w) * s, jnp.matmul(x, w) * S), x, folds=0, gradients=False)


@pytest.mark.parametrize("size", [1e-3, 3e3])
def test_float16_keeps_its_range(size):
    x, w = (size * X).astype(np.float16), (W / size).astype(np.float16)
    assert_same(lambda x: layer(x, w, S / size), x, folds=0, gradients=False)


# Masks.


@pytest.mark.parametrize("implementation", [None, "plain"])
@pytest.mark.parametrize("known", [True, False])
def test_bad_padding_comes_out_as_the_bias(known, implementation):
    params, state = trained(jax_bn.init(4))
    params = params._replace(scale=params.scale * np.float32([1, -1, 0, 1e-3]))
    x, mask = X.copy(), np.arange(8)[:, None] < 4
    x[4:7, 0] = np.nan, np.inf, 1e30

    def fn(x, params, w):
        options = {"training": False, "mask": mask, "implementation": implementation}
        return jax_bn.batch_norm(jnp.matmul(x, w), params, state, **options)[0]

    fn, args = (lambda x, fn=fn: fn(x, params, W), [x]) if known else (fn, [x, params, W])
    assert folded(fn).count(*args) == 1
    assert (folded(fn)(*args)[4:7] == params.bias).all()
    x[6, 0] = -np.inf  # Under a scale of zero, the size of finite padding cannot be seen.

    def run(f):  # The kernel's own gradient is NaN unfolded.
        return with_gradients(lambda *first: f(*first, *args[2:]), *args[:2])

    assert_close(*jax.jit(lambda: (run(folded(fn)), run(fn)))())


def test_another_select_is_not_taken_for_padding():
    def fn(x):
        y, z = x @ W, x @ -W
        return jnp.where(y > 0, y, 0) * S, jnp.where(jnp.isfinite(z), z, 1) * S

    assert_same(fn, X, folds=0, gradients=False)


# A norm before the layer.


def conv(x, shape, groups=1, padding="VALID", **options):
    options |= {"feature_group_count": groups, "dimension_numbers": ("NHWC", "HWIO", "NHWC")}
    return lax.conv_general_dilated(x, draw(5, *shape), (2, 1), padding, **options)


BEFORE = {
    "dense": (1, lambda x: x @ W + B),
    "kernel on the left": (1, lambda x: W @ x.reshape(-1, 4).T),
    "flattened": (1, lambda x: x.reshape(4, -1) @ draw(5, 144, 3)),
    "channels first": (1, lambda x: x.transpose(0, 3, 1, 2).reshape(4, -1) @ draw(5, 144, 3)),
    "ensemble": (1, lambda x: jnp.einsum("nhwi,hio->nwho", x, draw(5, 6, 4, 3))),
    "convolution": (1, lambda x: conv(x, (2, 2, 4, 4), rhs_dilation=(1, 2))),
    "grouped": (1, lambda x: conv(x, (2, 2, 2, 6), 2)),
    "depthwise": (1, lambda x: conv(x, (2, 2, 1, 8), 4)),
    "a norm on each side": (2, layer),
    "padded": (0, lambda x: conv(x, (3, 3, 4, 4), padding="SAME")),
    "dilated input": (0, lambda x: conv(x, (2, 2, 4, 4), 1, [(0, 0)] * 2, lhs_dilation=(2, 2))),
    "summed over another axis": (0, lambda x: jnp.einsum("nhwc,no->ohwc", x, W)),
    "used twice": (0, lambda x: x @ W + x),
}


@pytest.mark.parametrize("name", BEFORE)
def test_a_norm_before_the_layer(name):
    folds, following = BEFORE[name]

    def fn(x):
        return following((x - B) * S + W[0])

    assert_same(fn, IMAGES, folds=folds, gradients=False)
    assert bool(primitives(folded(fn), IMAGES) & NORM_ARITHMETIC) == (folds == 0)


def test_a_large_mean_still_comes_off_first():
    x, mean = X + np.float32(1e4), np.full(4, 1e4, np.float32)
    predict = folded(lambda x: layer((x - mean) * S))
    assert predict.count(x) == 1
    oracle.assert_close(predict(x), (((oracle.wide(x) - mean) * S) @ W - B) * S + B)


# Weights that a fold would spoil.

EXTREME = {
    "infinite scale": (X, W, np.float32([1, np.inf, 1, 1]), B),
    "NaN scale": (X, W, np.float32([1, np.nan, 1, 1]), B),
    "kernel overflows": (X * 1e-30, W * 1e30, S * 1e10, 0 * B),
    "kernel underflows": (X * 1e30, W * 1e-25, S * 1e-25, 0 * B),
    "bias overflows": (X, W, S * 1e15, B * 1e30),
    "large mean": (X + 1e6, np.eye(4, dtype=np.float32), S, np.full(4, 1e6, np.float32)),
}


@pytest.mark.parametrize("name", EXTREME)
def test_extreme_weights_are_left(name):
    x, w, scale, mean = EXTREME[name]

    def fn(x, w=w, scale=scale, mean=mean):
        return (jnp.matmul(x, w) - mean) * scale

    assert folded(fn).count(x) == 0
    for result in (folded(fn)(x), folded(fn)(x, w, scale, mean)):
        np.testing.assert_array_equal(result, jax.jit(fn)(x, w, scale, mean))


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("accumulator", [jnp.float32, None])
def test_a_bfloat16_kernel_at_a_large_mean(accumulator, known):
    x, w = (a.astype(jnp.bfloat16) for a in (oracle.normal(0, 64, 16, mean=100), draw(5, 16, 4)))
    exact = oracle.wide(x) @ oracle.wide(w)
    mean, std = np.float32(exact.mean(0)), np.float32(exact.std(0))

    def fn(x, w=w, mean=mean, std=std):
        return (jnp.matmul(x, w, preferred_element_type=accumulator) - mean) / std

    def error(f):
        return np.abs((f(x) if known else f(x, w, mean, std)) - (exact - mean) / std).max()

    assert error(folded(fn)) <= 2 * error(jax.jit(fn))


@pytest.mark.parametrize(("dtype", "largest"), [(jnp.bfloat16, 100), (jnp.float32, 1e6)])
def test_arguments_that_cannot_be_checked_are_accurate_at_any_mean(dtype, largest):
    """The scale's gradient is also off by a few roundings of `mean / std` times the bias's."""
    w, g = (draw(5, 16, 32) / 4).astype(dtype), oracle.normal(1, 256, 32, mean=1).astype(dtype)
    scale, eps = draw(6, 32), float(jnp.finfo(dtype).eps)

    def fn(w, scale, x, mean, std):
        return ((x @ w - mean) / std * scale).astype(dtype)

    # Some versions of XLA would skip the rounding that `fn` asks for.
    @functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})
    def both(*args):
        runs = (jax.vjp(f, w, scale, *args) for f in (folded(fn), fn))
        return [(y, *pullback(g)[:2]) for y, pullback in runs]

    for size in (0, largest / 10, largest):
        x = oracle.normal(0, 256, 16, mean=size).astype(dtype)
        z, wide = oracle.wide(x) @ oracle.wide(w), oracle.wide(g)
        mean, std = np.float32(z.mean(0)), np.float32(z.std(0))
        x_hat = (z - mean) / std
        exact = x_hat * scale, oracle.wide(x).T @ wide * scale / std, (wide * x_hat).sum(0)
        ours, theirs = (
            np.array([np.linalg.norm(oracle.wide(a) - b) for a, b in zip(run, exact, strict=True)])
            for run in both(x, mean, std)
        )
        assert folded(fn).count(w, scale, x, mean, std) == 1
        allowance = [0, 0, 4 * eps * np.linalg.norm(mean / std * wide.sum(0))]
        assert (ours <= 2.5 * theirs + allowance).all(), (size, ours, theirs)


@pytest.mark.parametrize("name", ["infinite scale", "NaN scale", "kernel overflows"])
def test_an_overflow_that_cannot_be_checked_shows_in_its_own_features(name):
    x, w, scale, mean = EXTREME[name]
    y = jax.jit(folded(lambda x, w, scale, mean: (x @ w - mean) * scale))(x, w, scale, mean)
    fits = abs(oracle.wide(w) * scale).max(0) < np.finfo(np.float32).max
    assert not np.isfinite(y[:, ~fits]).any()
    assert_close(y[:, fits], ((x @ w - mean) * scale)[:, fits])
