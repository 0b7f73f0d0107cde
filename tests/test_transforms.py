"""Compositions of JAX's transformations, against the textbook formula in float64."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax import export, grad, jacfwd, jacrev, vmap
from jax.test_util import check_grads
from oracle import assert_close, assert_trees_close, normal

import jax_bn

pytestmark = pytest.mark.usefixtures("tuned_at_every_size")
STATE = jax_bn.init(2)[1]
MASK = np.array([0, 1, 1, 0, 1, 1], bool)[:, None]


def ours(x, params, mask):
    return jax_bn.batch_norm(x, params, STATE, training=True, mask=mask)[0]


def textbook(x, params, mask):
    x_hat = (x - x.mean(0, where=mask)) / jnp.sqrt(x.var(0, where=mask) + 1e-5)
    return params.scale * x_hat + params.bias


def scalar(f):
    return lambda *args: jnp.sin(f(*args)).sum()


def gradient(f):
    return grad(scalar(f), (0, 1))


def stacked(tree, axis=0):
    return jax.tree.map(lambda v: jnp.stack([v, v**2, -v], axis), tree)


def scanned(f):
    return lambda x, p: jax.lax.scan(lambda x, p: (jnp.tanh(f(x, p)), None), x, stacked(p))[0]


def invariant_in_scan(f):
    """JAX moves the call out of the loop, and older versions drop its custom derivatives."""
    return lambda x, p: jax.lax.scan(lambda y, _: (jnp.tanh(y * f(x, p)), None), x, length=2)[0]


def transposed_twice(f, x, p):
    y, linear = jax.linearize(f, x, p)
    return jax.linear_transpose(jax.linear_transpose(linear, x, p), y)((x**2, p))


def eager(f, x, p):
    with jax.disable_jit():
        return gradient(f)(x, p)


COMPOSITIONS = {
    "grad": lambda f, x, p: gradient(f)(x, p),
    "grad in x alone": lambda f, x, p: grad(scalar(f))(x, p),
    "grad in bias alone": lambda f, x, p: grad(lambda b: scalar(f)(x, p._replace(bias=b)))(p.bias),
    "jvp": lambda f, x, p: jax.jvp(f, (x, p), (x**2, p)),
    "jacfwd of jacfwd": lambda f, x, p: jacfwd(jacfwd(scalar(f), (0, 1)), (0, 1))(x, p),
    "jacrev of jacrev": lambda f, x, p: jacrev(jacrev(scalar(f), (0, 1)), (0, 1))(x, p),
    "jacrev of jacfwd": lambda f, x, p: jacrev(jacfwd(scalar(f), (0, 1)), (0, 1))(x, p),
    "hessian": lambda f, x, p: jax.hessian(scalar(f), (0, 1))(x, p),
    "third order": lambda f, x, p: grad(scalar(grad(scalar(grad(scalar(f))))), (0, 1))(x, p),
    "transpose twice": transposed_twice,
    "vmap of grad": lambda f, x, p: vmap(gradient(f), (2, None))(stacked(x, 2), p),
    "grad of vmap": lambda f, x, p: gradient(vmap(f, (None, 1)))(x, stacked(p, 1)),
    "vmap of vmap": lambda f, x, p: vmap(vmap(f, (0, None)), (None, 0))(stacked(x), stacked(p)),
    "grad of scan": lambda f, x, p: gradient(scanned(f))(x, p),
    "jvp of a scan's vjp": lambda f, x, p: jax.jvp(
        lambda x: jax.vjp(invariant_in_scan(f), x, p)[0], (x,), (x**2,)
    ),
    "hessian of scan of checkpoint": lambda f, x, p: jax.hessian(
        scalar(scanned(jax.checkpoint(f)))
    )(x, p),
}


UNMASKED_TOO = ("grad", "jvp", "hessian", "transpose twice", "vmap of grad", "grad of scan")


@pytest.mark.parametrize(
    ("name", "mask"),
    [
        *(pytest.param(name, MASK, id=f"{name}, masked") for name in COMPOSITIONS),
        *(pytest.param(name, None, id=name) for name in UNMASKED_TOO),
    ],
)
def test_composition(x64, name, mask):
    x, params = oracle.wide(normal(0, 6, 2)), jax_bn.Params(*oracle.wide(normal(1, 2, 2)))

    def run(f):
        return jax.jit(lambda x, p: COMPOSITIONS[name](lambda *a: f(*a, mask), x, p))(x, params)

    assert_trees_close(run(ours), run(textbook), 1e-9)


def test_without_jit():
    x, params = jnp.asarray(normal(0, 6, 2)), jax_bn.Params(*jnp.asarray(normal(1, 2, 2)))
    results = (eager(lambda x, p, f=f: f(x, p, MASK), x, params) for f in (ours, textbook))
    assert_trees_close(*results)


def test_shards_that_pool_their_statistics_may_differ_in_scale(x64):
    """As in conditional batch norm, where each example has its own."""
    x, params = oracle.wide(normal(0, 6, 2)), jax_bn.Params(*oracle.wide(normal(1, 2, 6, 2)))

    def one(x, params, mask):
        return jax_bn.batch_norm(x, params, STATE, training=True, mask=mask, axis_name="i")[0]

    def derivatives(f):
        return jax.jit(lambda *a: (gradient(f)(*a, MASK), jacfwd(f)(*a, MASK)))(x, params)

    assert_trees_close(derivatives(vmap(one, axis_name="i")), derivatives(textbook), 1e-9)


def test_vmap_over_masks():
    x, masks = normal(0, 6, 2), np.stack([MASK, MASK[::-1]])
    y = vmap(ours, (None, None, 0))(x, jax_bn.init(2)[0], masks)
    assert_close(y, [oracle.batch_norm(x, mask=mask).y for mask in masks])


@pytest.mark.parametrize("name", ["momentum", "epsilon"])
def test_a_mapped_option_maps_only_what_depends_on_it(name):
    x, g, values = normal(0, 6, 2), normal(1, 6, 2), np.float32([0.5, 0.25])

    def loss(x):
        def f(value):
            return jax_bn.batch_norm(x, jax_bn.init(2)[0], STATE, training=True, **{name: value})

        y, _ = vmap(f, out_axes=(None, 0) if name == "momentum" else (0, None))(values)
        return (y * g).sum()

    epsilons = values if name == "epsilon" else [1e-5]
    right = sum(oracle.batch_norm(x, g=g, epsilon=epsilon).dx for epsilon in epsilons)
    assert_close(jax.jit(grad(loss))(x), right)


def test_the_separate_steps_are_differentiable(x64):
    def f(x, params, other):
        pooled = jax_bn.merge(jax_bn.moments(x, mask=MASK), jax_bn.moments(other))
        return jax_bn.normalize(x, params, pooled.mean, pooled.var)

    arrays = normal(0, 6, 2), jax_bn.Params(*normal(1, 2, 2)), normal(2, 3, 2)
    check_grads(jax.jit(f), jax.tree.map(oracle.wide, arrays), order=2)


def test_complex_derivatives(x64):
    x = oracle.wide(normal(0, 6, 2) + 1j * normal(1, 6, 2))
    params = jax_bn.Params(*oracle.wide(normal(1, 2, 2)))
    check_grads(lambda x, params: ours(x, params, MASK), (x, params), order=1)


def test_no_gradient_flows_into_the_state():
    def f(x, mean):
        state = STATE._replace(mean=mean)
        new = jax_bn.batch_norm(x, jax_bn.init(2)[0], state, training=True, debias=False)[1]
        return (new.mean + new.var + jax_bn.update(STATE, jax_bn.moments(x)).var).sum()

    assert not any(g.any() for g in grad(f, (0, 1))(normal(0, 6, 2), jnp.ones(2)))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_strict_promotion_and_nan_checks(dtype):
    x, (params, state) = normal(0, 6, 2).astype(dtype), jax_bn.init(2)
    options = {"mask": MASK, "group_size": 3, "renorm": jax_bn.Renorm(), "ddof": 1}

    def f(x, params):
        return jax_bn.batch_norm(x, params, state, training=True, **options)[0]

    relaxed = gradient(f)(x, params)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"), jax.debug_nans():
        oracle.assert_trees_equal(gradient(f)(x, params), relaxed)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("mask", [None, np.ones((512, 1), bool)], ids=["whole", "masked"])
def test_an_export_has_only_ordinary_sums(platform, mask):
    step = jax.jit(gradient(lambda x, p: ours(x, p, mask)))
    text = export.export(step, platforms=[platform])(
        normal(0, 512, 2), jax_bn.init(2)[0]
    ).mlir_module()
    assert "stablehlo.reduce" in text
    assert "reducer(" not in text and "custom_call" not in text


@pytest.mark.parametrize("training", [False, True])
def test_export_with_a_symbolic_batch_size(training):
    params, state = jax_bn.init(2)

    def f(x):
        return jax_bn.batch_norm(x, params, state, training=training, mask=x[..., :1] > -1)[0]

    def g(x):
        return f(x), jax_bn.batch_norm(x, params, state, training=training)[0]

    spec = jax.ShapeDtypeStruct(export.symbolic_shape("b, 5, 2"), jnp.float32)
    exported = export.export(jax.jit(g), platforms=["cpu", "cuda", "tpu"])(spec)
    for size in (1, 19):
        assert_trees_close(exported.call(normal(0, size, 5, 2)), g(normal(0, size, 5, 2)))


def test_importing_the_functions_does_not_import_flax():
    code = "import sys, jax_bn; print({'flax', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
