"""`folded` as a transformation: arguments, closures and NNX models."""

import dataclasses
import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from folding_checks import (
    B,
    S,
    W,
    X,
    assert_close,
    layer,
    quick_compiles,  # noqa: F401
)

import jax_bn.linen
import jax_bn.nnx
from jax_bn import folded

pytestmark = pytest.mark.usefixtures("quick_compilation")


def test_it_composes():
    def loss(w, x):
        return jnp.sin(layer(x, w)).sum()

    def closing_over_a_tracer(w, x):
        return folded(lambda x: loss(w, x))(x)

    x = np.stack([X, 2 * X])
    per_example = functools.partial(jax.vmap, in_axes=(None, 0))
    expected = jax.jit(per_example(jax.grad(loss)))(W, x)
    for fn in [
        per_example(jax.grad(folded(loss))),
        per_example(jax.grad(closing_over_a_tracer)),
        per_example(folded(jax.grad(folded(loss)))),
        folded(per_example(jax.grad(jax.checkpoint(loss)))),
    ]:
        assert_close(jax.jit(fn)(W, x), expected)


def test_arguments_and_results_may_be_anything():
    @folded
    def fn(batch, *, train, activation, name, n):
        """A docstring."""
        y = layer(batch["x"])
        return {"y": activation(y if not train else 0 * y), "name": name, "n": n, "none": None}

    for n in (1, True, 1.0):
        out = fn({"x": X}, train=False, activation=jax.nn.relu, name="first", n=n)
        assert (out["name"], out["none"], type(out["n"])) == ("first", None, type(n))
    assert_close(out["y"], jax.nn.relu(layer(X)))
    assert not fn({"x": X}, train=True, activation=abs, name="", n=0)["y"].any()
    inverse = folded(lambda x, zero: x / zero)
    assert (inverse(X, 0.0) == -inverse(X, -0.0)).all()
    assert (fn.__name__, fn.__doc__) == ("fn", "A docstring.")


def test_a_second_call_neither_traces_nor_compiles(caplog):
    traces = []

    def fn(x, w, s, b, mode):
        traces.append(mode)
        return layer(x, w, s, b)

    known, traced = folded(lambda x: fn(x, W, S, B, "known")), folded(fn)
    with jax.log_compiles():
        for x, compiles in [(X, True), (2 * X, False)]:
            caplog.clear()
            known(x)
            traced(x, W, S, B, "traced")
            assert ("Compiling" in caplog.text) == compiles
    assert traces == ["known", "traced"]


def test_it_does_not_keep_a_function_alive():
    def fn(x):
        return -x

    folded(fn)(X)
    reference = weakref.ref(fn)
    del fn
    gc.collect()
    assert reference() is None


def test_bad_input_is_named():
    @dataclasses.dataclass
    class Unhashable:
        size: int = 1

    with pytest.raises(TypeError, match="fn has type int"):
        folded(3)
    for config in (Unhashable(), object()):
        with pytest.raises(TypeError, match="config has type"):
            folded(lambda x, config: x)(X, config=config)


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.dense = nnx.Linear(4, 4, kernel_init=lambda *_: jnp.asarray(W), rngs=rngs)
        self.frozen = jax_bn.nnx.BatchNorm(4, use_running_average=True, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.norm = nnx.BatchNorm(4, use_running_average=False, rngs=rngs)

    def __call__(self, x):
        return self.norm(self.dropout(jnp.tanh(self.frozen(self.dense(x)))))


def test_changes_to_an_nnx_argument_are_kept():
    def loss(model, x):
        return (model(x) * X).sum()

    def two_steps(loss):
        model, step = Net(), nnx.jit(nnx.grad(loss))
        return (
            step(model, X),
            step(model, X),
            nnx.state(model, nnx.Any(nnx.BatchStat, nnx.RngCount)),
        )

    assert_close(two_steps(folded(loss)), two_steps(loss))
    model, call = Net(), folded(Net.__call__)
    assert call.count(model, X) == 1
    assert (call(model, X) != call(model, X)).any()
    assert model.dropout.rngs.count[...] == 2


def test_a_shared_nnx_layer_stays_shared():
    def run(transform):
        net = Net()
        step = transform(nnx.grad(lambda model, x: (model(x) * X).sum()))
        return step(nnx.Sequential(net, net), X), net.norm.mean[...], net.dropout.rngs.count[...]

    assert_close(run(folded), run(nnx.jit))


def test_changes_that_cannot_be_kept_are_refused():
    model = Net()
    with pytest.raises(ValueError, match=r"changed fn.dropout.rngs.count"):
        folded(model)(X)
    with pytest.raises(ValueError, match="an attribute of args"):
        folded(lambda model: model.eval())(model)
    with pytest.raises(ValueError, match=r"args\[0\].features"):
        folded(lambda model, x: setattr(model, "features", nnx.Variable(x)))(model, X)
    assert model.dropout.rngs.count[...] == 0


class Lifted(nnx.Module):
    def __init__(self, transform):
        self.net, self.transform = nnx.view(Net(), **INFERENCE), transform

    def __call__(self, x):
        run = self.transform(Net.__call__)
        return run(self.net, jnp.sin(run(self.net, x)))


class Predictor:
    def __init__(self, model):
        self.model = model

    def __call__(self, x):
        return self.model(x)


INFERENCE = {"use_running_average": True, "deterministic": True}
HOLDERS = {
    "model": lambda model: model,
    "method": lambda model: model.__call__,
    "partial": lambda model: functools.partial(type(model).__call__, model),
    "closure": lambda model: lambda x: model(x),
    "global": lambda model: eval("lambda x: model(x)", {"model": model}),
}


def assert_untouched(model, leaves):
    assert all(a is b for a, b in zip(jax.tree.leaves(model), leaves, strict=True))


@pytest.mark.parametrize("transform", [nnx.remat, nnx.jit])
def test_a_model_with_a_transform_inside_keeps_its_weights(transform):
    model = Lifted(transform)
    expected = nnx.jit(Lifted.__call__)(model, X)
    leaves = jax.tree.leaves(model)
    for holder in HOLDERS.values():
        assert folded(holder(model)).count(X) == 2
    assert_close([folded(model)(X), folded(Lifted.__call__)(model, X)], [expected] * 2)
    with pytest.raises(ValueError, match="holds through another object"):
        folded(Predictor(model))(X)
    assert_untouched(model, leaves)


def behind_a_jit(model):
    return jax.jit(lambda x: model(x))


@pytest.mark.parametrize("holder", [HOLDERS["model"], HOLDERS["global"], Predictor, behind_a_jit])
def test_every_shape_gets_the_weights_of_the_first_call(holder):
    model = nnx.view(Net(), **INFERENCE)
    predict = folded(holder(model))
    before = predict(X)
    model.frozen.mean[...] = jnp.asarray(B)
    after = jax.jit(Net.__call__)(model, X)
    assert_close([predict(X), predict(X[:2]), jax.jit(predict)(X)], [before, before[:2], before])
    assert_close(folded(holder(model))(X), after)
    assert (after != before).any()


def test_folding_again_reads_the_weights_inside_a_nested_jit():
    held = {"w": jnp.asarray(W)}

    def predict(x):
        return jax.jit(lambda: layer(x, held["w"]))()

    first = folded(predict)(X)
    held["w"] *= 2
    assert_close([first, folded(predict)(X)], [layer(X), layer(X, 2 * W)])


def one_element(held):
    held["table"][5_000] += 1


CHANGES = {
    "a number": lambda held: held.update(gain=3.0),
    "one element of a NumPy array": one_element,
    "an array in a long list": lambda held: held["list"].append(2 * S),
    "a mode": lambda held: held.update(activation=jnp.sin),
    "an array in a cond": lambda held: held.update(inner=jnp.asarray(B)),
    "a donated array": lambda held: (held["w"].delete(), held.update(w=jnp.asarray(-W))),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_cannot_be_undone_is_not_mixed_in(change):
    held = {"gain": 2.0, "table": np.ones(9_999, np.float32), "list": [None] * 10_001 + [S]}
    held |= {"activation": jnp.tanh, "inner": jnp.asarray(S), "w": jnp.array(W)}

    def fn(x):
        x = jax.lax.cond(True, jax.jit(lambda x: x + held["inner"]), abs, x)
        y = held["activation"](layer(x, held["w"], held["list"][-1]))
        return y * held["gain"] + jnp.sum(held["table"])

    predict = folded(fn)
    jax.eval_shape(predict, X)
    CHANGES[change](held)
    with pytest.raises(ValueError, match="Call folded again"):
        predict(X[:2])


def test_calls_may_read_different_constants():
    heads = {"a": jnp.asarray(W), "b": jnp.asarray(-W)}

    def fn(x, head):
        return layer(x, heads[head]).mean(0) + np.arange(len(x)).sum()

    predict = folded(fn)
    expected = {(n, head): fn(X[:n], head) for head in "ab" for n in (8, 2)}
    for n, head in [(8, "a"), (2, "a"), (8, "b")]:
        assert_close(predict(X[:n], head), expected[n, head])
    heads["b"] *= 2
    assert_close(predict(X[:2], "b"), expected[2, "b"])
    heads["a"] = heads["b"]
    with pytest.raises(ValueError, match="Call folded again"):
        predict(X[:3], "b")


def test_a_change_is_seen_where_only_a_later_call_reads_it():
    gains = {"a": 2.0, "b": 3.0}
    predict = folded(lambda x, head: x * gains[head])
    assert_close([predict(X, "a"), predict(X, "b")], [2 * X, 3 * X])
    gains["b"] = 4.0
    with pytest.raises(ValueError, match="Call folded again"):
        predict(X[:2], "b")


def test_a_call_under_a_named_axis_is_not_traced_again_outside_it():
    predict = folded(lambda x, axis: jax.lax.psum(layer(x), axis) if axis else layer(x))
    summed = jax.vmap(lambda x: predict(x, "i"), axis_name="i")(X[None])
    assert_close(summed[0], predict(X, None))


def test_a_new_shape_is_traced_once():
    traces, model = [], nnx.view(Net(), **INFERENCE)
    predict = folded(lambda x: traces.append(len(x)) or model(x))
    for n in (8, 2, 8):
        jax.eval_shape(predict, X[:n])
    assert traces == [8, 2]


@pytest.mark.parametrize("kind", ["ref", "hijax"])
def test_mutable_variables_are_read_as_under_jit(kind):
    with nnx.var_defaults(**{kind: True}):
        rngs = nnx.Rngs(0)
        norm = nnx.BatchNorm(4, use_running_average=True, rngs=rngs)
        model = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), norm)
    predict, jitted = folded(model), jax.jit(lambda x: model(x))
    before = predict(X), jitted(X)
    for fn, *args in [(lambda x: model(x).mean(),), (lambda m, x: m(x).mean(), model)]:
        mean = folded(fn)  # Each size has constants of its own.
        assert_close([mean(*args, X[:n]) for n in (8, 2)], [before[1][:n].mean() for n in (8, 2)])
    norm.mean[...] = jnp.asarray(B)
    assert_close([predict(X), folded(lambda m, x: m(x))(model, X)], [jitted(X), model(X)])
    if (jitted(X) == before[1]).all():  # Newer JAX takes a hijax variable for a constant.
        with pytest.raises(ValueError, match="Call folded again"):
            predict(X[:2])
    else:
        assert_close(predict(X[:2]), model(X[:2]))
