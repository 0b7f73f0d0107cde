"""`load_torch` and `to_torch`, through both Flax APIs."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx
from oracle import assert_close, assert_trees_equal, normal

import jax_bn.linen
import jax_bn.nnx

X = normal(0, 8, 3)


def entry(name, seed, width=3, affine=True):
    keys = ["running_mean", "running_var"] + ["weight", "bias"] * affine
    arrays = {f"{name}.{key}": abs(normal(seed + i, width)) for i, key in enumerate(keys)}
    return arrays | {f"{name}.num_batches_tracked": np.array(7)}


def dotted(path):
    return path.replace("_", ".")


class Linen:
    def __init__(self, *layers):
        """`layers` holds None for Flax's layer, and options for ours."""
        init = nn.with_partitioning(nn.initializers.ones, (None,))
        norms = [
            nn.BatchNorm(scale_init=init) if o is None else jax_bn.linen.BatchNorm(**o)
            for o in layers
        ]

        class Model(nn.Module):
            layers: list

            def __call__(self, x, inference):
                for layer in self.layers:
                    x = layer(x, inference)
                return x

        self.model = Model(norms)
        self.values = self.model.init(jax.random.key(0), X, True)

    def load(self, state_dict, rename=dotted, **options):
        self.values = jax_bn.linen.load_torch(self.values, state_dict, rename=rename, **options)

    def save(self, rename=dotted, **options):
        return jax_bn.linen.to_torch(self.values, rename=rename, **options)

    def __call__(self, x, inference):
        y, self.values = self.model.apply(self.values, x, inference, mutable=True)
        return y


class Nnx:
    def __init__(self, *layers):
        rngs = nnx.Rngs(0)
        norms = [
            nnx.BatchNorm(3, rngs=rngs) if o is None else jax_bn.nnx.BatchNorm(3, rngs=rngs, **o)
            for o in layers
        ]
        self.model = nnx.Sequential(*norms)

    @property
    def values(self):
        return nnx.to_pure_dict(nnx.state(self.model))

    def load(self, state_dict, **options):
        jax_bn.nnx.load_torch(self.model, state_dict, **options)

    def save(self, **options):
        return jax_bn.nnx.to_torch(self.model, **options)

    def __call__(self, x, inference):
        return nnx.view(self.model, use_running_average=inference)(x)


@pytest.fixture(params=[Linen, Nnx])
def api(request):
    return request.param


def test_loads_every_layer_and_keeps_the_variables_types(api):
    model = api(None, {"use_scale": False, "use_bias": False, "momentum": None})
    saved = entry("layers.0", 0) | entry("layers.1", 10, affine=False) | {"fc.weight": np.ones(9)}
    types = jax.tree.map(jax.typeof, model.values)
    model.load(saved)
    assert jax.tree.map(jax.typeof, model.values) == types

    y = X
    for name in ("layers.0", "layers.1"):
        y = (y - saved[f"{name}.running_mean"]) / np.sqrt(saved[f"{name}.running_var"] + 1e-5)
        y = y * saved.get(f"{name}.weight", 1) + saved.get(f"{name}.bias", 0)
    assert_close(model(X, True), y)
    assert sum((v == 7).all() for v in jax.tree.leaves(model.values)) == 1


def test_one_error_lists_every_mismatch_and_nothing_changes(api):
    model = api({}, {}, {}, {}, {"use_bias": False})
    saved = entry("layers.0", 0) | entry("layers.2", 0, 4) | entry("layers.3", 0, affine=False)
    before = model.values
    with pytest.raises(ValueError, match="does not fit") as caught:
        model.load(saved | entry("layers.4", 0) | entry("head", 0))
    problems = str(caught.value).splitlines()[1:]
    causes = ["no entry 'layers.1.running_mean'", "(4,)", "no weight", "no bias", "'head.running"]
    assert all(cause in problem for cause, problem in zip(causes, problems, strict=True))
    assert_trees_equal(model.values, before)


@pytest.mark.torch
def test_a_cumulative_average_goes_on_as_in_pytorch(api):
    import torch

    layer, model = torch.nn.BatchNorm1d(3, momentum=None), api({"momentum": None, "ddof": 1})
    for seed in range(3):
        layer(torch.tensor(normal(seed, 8, 3, mean=seed)))
    model.load(layer.state_dict(prefix="layers.0."))
    model(X, False)
    layer(torch.tensor(X))
    assert_close(model(X, True), layer.eval()(torch.tensor(X)).detach())


def test_other_normalisers_among_the_entries(api):
    model, instance_norm = api(None), entry("style", 5) | {"style.num_batches_tracked": np.array(0)}
    others = {"obs_running_mean": X[0], "obs.running_mean": X[0], "obs.running_var": X[1]}
    model.load(entry("layers.0", 0) | instance_norm | others)
    assert_close(model.save()["layers.0.running_mean"], abs(normal(0, 3)))


def test_where_leaves_a_new_head_alone(api):
    model = api(None, {"use_bias": False})
    before = model.save()
    saved = entry("layers.0", 0) | entry("layers.1", 5, width=9) | entry("old_head", 9)
    model.load(saved, where=lambda path: path.endswith("0"))
    loaded = {key: value for key, value in entry("layers.0", 0).items() if value.ndim}
    trained = {"layers.0.num_batches_tracked": np.array(10**6)}  # The layer keeps no count.
    assert_trees_equal(model.save(), before | loaded | trained)


def test_to_torch_is_the_inverse(api):
    model, saved = (
        api({"debias": True}, {"debias": True}),
        entry("layers.0", 0) | entry("layers.1", 5),
    )
    model.load(saved)
    assert_trees_equal(model.save(), saved)
    assert model.save(where=lambda path: path.endswith("1")).keys() == entry("layers.1", 5).keys()
    with pytest.raises(ValueError, match="would both be saved as 'bn'"):
        model.save(rename=lambda path: "bn")


def test_a_rename_that_returns_nothing(api):
    with pytest.raises(TypeError, match=r"rename\('layers.0'\) returned None"):
        api(None).load(entry("layers.0", 0), rename={}.get)


def test_a_layer_that_both_sides_share():
    layer = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
    model = nnx.Dict(a=layer, b=layer)
    with pytest.raises(ValueError, match="shared with 'a', whose values differ"):
        jax_bn.nnx.load_torch(model, entry("a", 0) | entry("b", 1))
    for saved in (entry("a", 0) | entry("b", 0), entry("b", 1)):
        jax_bn.nnx.load_torch(model, saved)
        assert_close(layer.mean[...], saved["b.running_mean"])
    assert jax_bn.nnx.to_torch(model).keys() == (entry("a", 0) | entry("b", 0)).keys()
