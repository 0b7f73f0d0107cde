"""Every way of splitting a batch gives one device's answer, and moves only vectors."""

import functools
import math
import re

import jax
import numpy as np
import oracle
import pytest
from interfaces import each_interface, function, linen, nnx_layer, plain
from jax import P
from jax.sharding import AxisType
from oracle import assert_close, assert_trees_close, column, normal

import jax_bn
from jax_bn._shards import MOST_TO_GATHER

pytestmark = [
    pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices"),
    pytest.mark.usefixtures("tuned_at_every_size"),
]

X, G = normal(0, 16, 48, 4, mean=1e5), normal(1, 16, 48, 4)
PARAMS, STATE = jax_bn.Params(*normal(2, 2, 4)), jax_bn.init(4)[1]
MASK = normal(3, 16, 48, 1) > np.linspace(-2, 1, 16)[:, None, None]
MASK[:4] = False  # An empty shard, and unequal counts in the others.
PADDED = np.where(MASK, X, np.nan)
BOTH = ("a", "b")
SPLITS = {
    "batch": P(BOTH, None, None),
    "sequence": P(None, BOTH, None),
    "features": P(None, None, BOTH),
    "batch and sequence": P("a", "b", None),
    "batch and features": P("a", None, "b"),
}


def mesh(kind=AxisType.Auto):
    return jax.make_mesh((2, 2), BOTH, (kind, kind))


def step(f):
    """From `f(x, params, state, mask)` to its output, new state and gradients."""

    def run(x, params, state, mask, g):
        y, pullback, new = jax.vjp(lambda x, p: f(x, p, state, mask), x, params, has_aux=True)
        return y, new, pullback(g)

    return jax.jit(run)


def layer(bn, **options):
    return lambda x, params, state, mask: bn(x, params, state, mask=mask, momentum=0.5, **options)


def one_device(x=PADDED, mask=MASK, g=G, **options):
    return unsplit(**options)(x, PARAMS, STATE, mask, g)


@functools.cache
def unsplit(**options):
    return step(layer(function, **options))


def spread(way, spec, bn, x=PADDED, mask=MASK, g=G, **options):
    """A training step, split as `spec` says, and its arguments."""
    devices = mesh(AxisType.Explicit if way == "explicit" else AxisType.Auto)
    rows, vectors, f = P(*spec[:2], None), P(), layer(bn, **options)
    if way == "shard_map":
        vectors = P(spec[2])
        names = tuple(jax.tree.leaves(tuple(spec[:2]))) or None
        f = jax.shard_map(
            layer(bn, axis_name=names, **options),
            mesh=devices,
            in_specs=(spec, vectors, vectors, rows),
            out_specs=(spec, vectors),
        )
    pairs = zip((x, PARAMS, STATE, mask, g), (spec, vectors, vectors, rows, spec), strict=True)
    return step(f), [jax.device_put(v, jax.NamedSharding(devices, s)) for v, s in pairs]


def collectives(f, args):
    """The number of values that each collective in the compiled program returns."""
    text = f.lower(*args).compile().as_text()
    kinds = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    results = re.findall(rf"= (.*?) (?:{kinds})(?:-start)?\(", text)
    shapes = [re.findall(r"\[([\d,]*)\]", result) for result in results]
    return [sum(math.prod(int(n) for n in s.split(",") if n) for s in each) for each in shapes]


@pytest.mark.parametrize(
    ("bn", "split"),
    [
        *((function, split) for split in SPLITS),
        (plain, "batch and sequence"),
        (linen, "batch and features"),
        (nnx_layer, "batch and features"),
    ],
)
@pytest.mark.parametrize("way", ["auto", "explicit", "shard_map"])
def test_same_answer(bn, way, split):
    f, args = spread(way, SPLITS[split], bn, debias=True)
    result = f(*args)
    assert_trees_close(result, one_device(debias=True), 5e-5)
    for new, old in zip(result[1], args[2], strict=True):
        assert new.sharding.is_equivalent_to(old.sharding, 1)


def test_one_device_is_right():
    y, state, (dx, _) = one_device(X, debias=True)
    right = oracle.batch_norm(X, *PARAMS, g=G, mask=MASK)
    assert_trees_close((y, dx, state.mean, state.var), (right.y, right.dx, right.mean, right.var))


@pytest.mark.parametrize("mask", [None, MASK], ids=["whole", "masked"])
@pytest.mark.parametrize("split", ["batch", "sequence"])
@pytest.mark.parametrize("way", ["auto", "explicit", "shard_map"])
def test_traffic(cpu_form, way, split, mask):
    if not cpu_form:
        pytest.skip("only a GPU's compiler combines the GPU form's gathers")
    f, args = spread(way, SPLITS[split], function, X, mask)
    forward = collectives(jax.jit(lambda *args: f(*args)[:2]), args)
    both = collectives(f, args)
    # Four vectors come from each shard. Shards of a sequence under jit first agree on a pivot.
    assert len(forward) == (2 if split == "sequence" and way != "shard_map" else 1)
    assert len(both) <= len(forward) + 1
    assert max(both) <= 4 * 4 * 4


@pytest.mark.parametrize("split", ["batch", "sequence"])
def test_a_program_exported_on_one_device_moves_only_vectors(split):
    f, args = spread("auto", SPLITS[split], function, X, None)
    exported = jax.jit(jax.export.export(f)(*jax.device_get(args[:1]), PARAMS, STATE, None, G).call)
    assert max(collectives(exported, args)) <= 4 * 4
    assert_trees_close(exported(*args), one_device(X, None), 5e-5)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("bn", "options"),
    [
        (linen, {}),
        (nnx_layer, {}),
        (function, {"training": False}),
        (function, {"training": False, "prior": 2}),
        (function, {"renorm": jax_bn.Renorm()}),
    ],
)
def test_parameters_sharded_over_the_batch_axis(bn, kind, options):
    x, devices = X - 1e5, mesh(kind)
    args = jax.device_put((x, PARAMS, STATE, MASK, G), jax.NamedSharding(devices, P("a")))
    with jax.set_mesh(devices):
        y, state, (dx, grads) = step(layer(bn, debias=True, **options))(*args)
    assert_trees_close((y, state, (dx, grads)), one_device(x, debias=True, **options), 5e-5)
    if kind == AxisType.Explicit:
        assert {v.sharding.spec for v in (*state, *grads)} == {P("a")}


@pytest.mark.parametrize("way", ["auto", "explicit"])
def test_shards_with_nothing_in_common(way):
    x = np.float32([[-1e6], [0], [1e6], [3e6]]).repeat(4, 0)[:, None] * [1, 1e-6, 0, 1e9] + G
    x = np.float32(x)
    f, args = spread(way, SPLITS["batch"], function, x, None, debias=True)
    y, state, _ = f(*args)
    right = oracle.batch_norm(x, *PARAMS)
    assert_trees_close((y, state.var), (right.y, right.var))


@pytest.mark.parametrize("way", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize(
    ("split", "shape"),
    [
        *(("batch", shape) for shape in [(65536, 1, 4), (4 * 5003, 1, 4), (16, 4096, 4)]),
        ("batch", (64, 4100, 4)),
        ("sequence", (63, 4100, 4)),
    ],
)
def test_a_spread_far_below_the_last_place(way, split, shape):
    x = np.full(shape, 1.3e9, np.float32)
    x[5, 0] += [256, 128, -128, 256]
    f, args = spread(way, SPLITS[split], function, x, None, x, debias=True)
    y, state, _ = jax.jit(lambda *args: (*f(*args)[:2], None))(*args)
    right = oracle.batch_norm(x, *PARAMS)
    assert_trees_close((y, state.var), (right.y, right.var))


@pytest.mark.parametrize(
    ("bn", "mapped", "rows"),
    [
        *((bn, jax.vmap, slice(None)) for bn in (function, linen, nnx_layer, plain)),
        (function, jax.pmap, slice(None)),
        *((function, mapped, slice(2, 6)) for mapped in (jax.pmap, jax.vmap)),  # One row a shard.
    ],
)
def test_named_axis(bn, mapped, rows):
    x, mask, g = PADDED[rows], MASK[rows], G[rows]
    f = mapped(layer(bn, axis_name="i", debias=True), axis_name="i", in_axes=(0, None, None, 0))
    shards = [v.reshape(4, -1, *v.shape[1:]) for v in (x, mask, g)]
    y, state, (dx, grads) = jax.device_get(step(f)(shards[0], PARAMS, STATE, *shards[1:]))
    for i in range(4):
        result = (
            y.reshape(x.shape),
            jax.tree.map(lambda v, i=i: v[i], state),
            (dx.reshape(x.shape), grads),
        )
        assert_trees_close(result, one_device(x, mask, g, debias=True), 5e-5)


@each_interface
def test_unequal_shards(bn):
    def f(x, mask):
        return bn(x, *jax_bn.init(1), mask=mask > 0, momentum=0.0, axis_name="i")[1][:2]

    x, mask = column(0, 2, 10, np.nan).reshape(2, 2, 1), column(1, 1, 1, 0).reshape(2, 2, 1)
    assert_close(jax.vmap(f, axis_name="i")(x, mask), [column(4, 4), column(56 / 3, 56 / 3)])


def test_vmap_over_many_single_examples():
    x, g = X[:, :4].reshape(64, 4), G[:, :4].reshape(64, 4)
    f = jax.vmap(layer(function, axis_name="i"), (0, None, None, None), (0, None), axis_name="i")
    assert len(x) > MOST_TO_GATHER
    assert_trees_close(step(f)(x, PARAMS, STATE, None, g), one_device(x, None, g), 5e-5)


def test_moments_over_two_named_axes():
    f = jax.vmap(
        lambda x, m: jax_bn.moments(x, mask=m, axis_name=["i", "j"]), out_axes=None, axis_name="j"
    )
    moments = jax.vmap(f, out_axes=None, axis_name="i")(
        PADDED.reshape(4, 4, 48, 4), MASK.reshape(4, 4, 48, 1)
    )
    right = oracle.batch_norm(X, mask=MASK)
    assert_close(moments, [right.count, right.mean, right.var])


def shard_mapped(f, axis_name, check_vma=True):
    devices = jax.make_mesh((4,), (axis_name,), (AxisType.Auto,))
    each = P(axis_name)
    return jax.shard_map(
        jax.vmap(f), mesh=devices, in_specs=each, out_specs=each, check_vma=check_vma
    )


@pytest.mark.parametrize(
    ("bn", "mapped", "groups"),
    [
        (linen, jax.pmap, [[0, 2], [3, 1]]),
        (nnx_layer, shard_mapped, [[0, 2], [3, 1]]),
        (function, jax.pmap, [[1], [0, 2, 3]]),
    ],
)
def test_index_groups(bn, mapped, groups):
    def f(x):
        return bn(x, PARAMS, STATE, momentum=0.0, axis_name="i", axis_index_groups=groups)

    x, g = X.reshape(4, -1, 4), G.reshape(4, -1, 4)
    y, pullback, state = jax.vjp(
        jax.jit(mapped(f, "i")) if mapped is shard_mapped else mapped(f, "i"), x, has_aux=True
    )
    y, dx, var = map(np.asarray, (y, pullback(jax.device_put(g, y.sharding))[0], state.var))
    for group in groups:
        right = oracle.batch_norm(x[group], *PARAMS, g=g[group])
        assert_trees_close(
            (y[group], dx[group], var[group]),
            (right.y, right.dx, np.tile(right.var, (len(group), 1))),
        )


@pytest.mark.parametrize(
    ("mapped", "groups", "message"),
    [
        (jax.vmap, [[0, 1], [2, 3]], "not vmap"),
        (shard_mapped, [[0], [1, 2, 3]], "check_vma=False"),
        (jax.pmap, [[0, 1], [1, 2]], "each of the 4 indices"),
    ],
)
def test_index_groups_that_cannot_work(mapped, groups, message):
    def f(x):
        return function(x, PARAMS, STATE, axis_name="i", axis_index_groups=groups)

    with pytest.raises(ValueError if "indices" in message else NotImplementedError, match=message):
        mapped(f, axis_name="i")(X.reshape(4, -1, 4))


@pytest.mark.parametrize(("rows", "group_size"), [(16, 2), (16, 8), (12, 2)])
@pytest.mark.parametrize("way", ["auto", "explicit", "shard_map"])
def test_ghost_groups_and_renorm_on_any_device_count(way, rows, group_size):
    data = PADDED[-rows:], MASK[-rows:], G[-rows:]
    options = {"group_size": group_size, "renorm": jax_bn.Renorm()}
    f, args = spread(way, SPLITS["batch"], function, *data, **options)
    assert_trees_close(f(*args), one_device(*data, **options), 5e-5)


@pytest.mark.parametrize("way", ["auto", "explicit", "shard_map"])
def test_traced_mode(way):
    @jax.jit
    def run(flag):
        f, args = spread(way, SPLITS["batch"], function, X - 1e5, training=flag)
        return f(*args)

    for training in (True, False):
        assert_trees_close(run(training), one_device(X - 1e5, training=training), 5e-5)


def test_second_derivative_across_shards():
    def curvature(f):
        gradient = jax.grad(lambda x: (f(x, PARAMS, STATE, MASK)[0] ** 3).sum())
        return jax.jit(lambda x, g: jax.jvp(gradient, (x,), (g,))[1])(X, G)

    specs = {"in_specs": (P(BOTH), P(), P(), P(BOTH)), "out_specs": (P(BOTH), P())}
    sharded = jax.shard_map(layer(function, axis_name=BOTH), mesh=mesh(), **specs)
    assert_close(curvature(sharded), curvature(layer(function)), 1e-4)


@pytest.mark.parametrize("training", [True, False])
def test_traced_mode_with_a_state_for_each_shard(training):
    def f(x, flag):
        return function(x, PARAMS, STATE, training=flag, momentum=0.0)[1].mean

    sharded = jax.shard_map(f, mesh=mesh(), in_specs=(P(BOTH), P()), out_specs=P(BOTH))
    assert_close(jax.jit(sharded)(G, training), training * G.reshape(4, -1, 4).mean(1).ravel())


def test_merge_of_differently_sharded_moments():
    def moments(split):
        sharding = jax.NamedSharding(mesh(AxisType.Explicit), SPLITS[split])
        return jax_bn.moments(jax.device_put(G, sharding))

    right = oracle.batch_norm(G)
    merged = jax_bn.merge(moments("batch"), moments("features"))
    assert_close(merged, [2 * right.count, right.mean, right.var])
