"""Ghost batch norm and batch renormalisation."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from interfaces import each_interface, function
from oracle import assert_close, assert_trees_close, normal

import jax_bn

pytestmark = pytest.mark.usefixtures("tuned_at_every_size")
X, G = normal(0, 12, 5, 3, mean=1e3, std=2), normal(1, 12, 5, 3)
PARAMS = jax_bn.Params(*normal(2, 2, 3))
FRESH = jax_bn.init(3)[1]
STATE = FRESH._replace(mean=jnp.float32([1e3, 900, 1001]), var=jnp.float32([3, 0.01, 400]))
MASK = normal(3, 12, 5, 1) > -0.5
MASK[:4] = False


def run(bn, x, state, **options):
    y, pullback, new = jax.vjp(lambda x, p: bn(x, p, state, **options), x, PARAMS, has_aux=True)
    dx, grads = pullback(G.astype(y.dtype))
    return (y, dx, *grads), new


def expected(x, size, mask=True, renorm=None):
    """The output and gradients, from the oracle run on each group alone."""
    mask, results = np.broadcast_to(mask, x.shape), []
    for rows in np.split(np.arange(12), 12 // size):
        plain = oracle.batch_norm(x[rows], g=G[rows], mask=mask[rows])
        r, d = 1, 0
        if renorm:
            std = np.sqrt(oracle.wide(STATE.var) + 1e-5)
            r = np.clip(np.sqrt(plain.var + 1e-5) / std, 1 / renorm.r_max, renorm.r_max)
            d = np.clip((plain.mean - oracle.wide(STATE.mean)) / std, -renorm.d_max, renorm.d_max)
        y = PARAMS.scale * (plain.y * r + d) + PARAMS.bias
        d_scale = plain.d_scale * r + plain.d_bias * d
        results.append((y, plain.dx * r * PARAMS.scale, d_scale, plain.d_bias))
    y, dx, d_scale, d_bias = zip(*results, strict=True)
    return np.concatenate(y), np.concatenate(dx), sum(d_scale), sum(d_bias)


@each_interface
@pytest.mark.parametrize(("size", "mask"), [(1, None), (4, MASK), (6, MASK[4:5]), (12, None)])
def test_ghost_groups(bn, size, mask):
    result, state = run(bn, X, FRESH, group_size=size, mask=mask, momentum=0.0)
    mask = True if mask is None else mask
    assert_trees_close(result, expected(X, size, mask), 2e-5)
    whole = oracle.batch_norm(X, mask=mask)
    assert_close(state[:2], [whole.mean, whole.var])


@each_interface
def test_ghost_inference_takes_any_batch_size(bn):
    y, _ = bn(X[:5], PARAMS, STATE, training=False, group_size=4)
    assert_close(y, PARAMS.scale * (X[:5] - STATE.mean) / np.sqrt(STATE.var + 1e-5) + PARAMS.bias)


@each_interface
@pytest.mark.parametrize(("size", "mask"), [(None, None), (6, MASK)])
def test_renorm(bn, size, mask):
    renorm = jax_bn.Renorm(2.0, 3.0)
    result, state = run(bn, X, STATE, renorm=renorm, group_size=size, mask=mask)
    assert_trees_close(
        result, expected(X, size or 12, True if mask is None else mask, renorm), 2e-5
    )
    assert_trees_close(state, bn(X, PARAMS, STATE, mask=mask)[1])


def test_half_precision():
    x, renorm = (X - 990).astype(jnp.bfloat16), jax_bn.Renorm()
    y, _ = function(x, PARAMS, STATE, group_size=6, renorm=renorm, mask=MASK)
    assert y.dtype == jnp.bfloat16
    assert_close(y, expected(x, 6, MASK, renorm)[0], 4e-3)


@each_interface
def test_renorm_warms_up(bn):
    state, renorm = STATE, jax_bn.Renorm(warmup_steps=2)
    for right in (None, None, renorm):
        y, state = bn(X, PARAMS, state, renorm=renorm, momentum=1.0)
        assert_close(y, expected(X, 12, renorm=right)[0])


def test_renorm_limits_may_be_traced():
    step = jax.jit(lambda renorm: function(X, PARAMS, STATE, renorm=renorm)[0])
    for renorm in (jax_bn.Renorm(1.0, 0.0), jax_bn.Renorm(2.5, 4.0)):
        assert_close(step(renorm), expected(X, 12, renorm=renorm)[0])
