import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_close, assert_trees_equal, normal

import jax_bn


def saved(prefix="", dtype=np.float32):
    names = ("weight", "bias", "running_mean", "running_var")
    arrays = {prefix + name: abs(normal(i, 3)).astype(dtype) for i, name in enumerate(names)}
    return arrays | {prefix + "num_batches_tracked": np.array(7)}


def test_round_trip_shares_no_memory():
    source = saved("a.bn.") | saved("b.bn.")
    params, state = jax_bn.from_torch(source, "a.bn.")
    for value in [*source.values(), *jax_bn.to_torch(params, state).values()]:
        value[...] = 0
    assert_trees_equal(jax_bn.to_torch(params, state, "x."), saved("x."))


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, np.float64])
def test_other_dtypes_load_as_float32(dtype):
    _, state = jax_bn.from_torch(saved(dtype=dtype))
    assert_trees_equal(state.var, saved(dtype=dtype)["running_var"].astype(np.float32))


@pytest.mark.parametrize("extra", [{}, {"num_batches_tracked": np.array(0)}])
def test_statistics_without_a_count_survive_training(extra):
    params, state = jax_bn.from_torch(
        {"running_mean": np.full(3, 5.0), "running_var": np.ones(3), **extra}
    )
    assert params == (None, None) and "weight" not in jax_bn.to_torch(params, state)
    assert_close(jax_bn.batch_norm(np.zeros((2, 3)), params, state, training=True)[1].mean, 4.95)


def test_a_lone_bias_is_completed_and_a_lone_scale_is_not():
    whole = jax_bn.to_torch(*jax_bn.init(3))
    assert_trees_equal(jax_bn.to_torch(*jax_bn.init(3, use_scale=False)), whole)
    assert jax_bn.to_torch(*jax_bn.init(3, use_bias=False)).keys() == whole.keys() - {"bias"}


@pytest.mark.parametrize("options", [{"momentum": 0.9}, {"momentum": None}])
def test_a_negative_count_trains_on_as_it_would_have(options):
    params, state = jax_bn.init(1)
    state = state._replace(mean=state.mean + 1, count=state.count - 1)
    _, back = jax_bn.from_torch(jax_bn.to_torch(params, state))
    x = np.float32([[59], [61]])
    direct, after = (jax_bn.update(s, jax_bn.moments(x), **options).mean for s in (state, back))
    assert_close([direct, after], 6.9 if options["momentum"] else 1 + 59e-6, 1e-6)


def test_statistics_that_came_without_a_count_leave_as_old_ones():
    params, state = jax_bn.from_torch({"running_mean": np.full(3, 5.0), "running_var": np.ones(3)})
    for steps in range(2):
        assert jax_bn.to_torch(params, state)["num_batches_tracked"] == 10**6 + steps
        _, state = jax_bn.batch_norm(normal(0, 4, 3), params, state, training=True)


@pytest.mark.parametrize(
    ("tracked", "count"), [(np.array([7]), 7), (np.float16(7), 7), (np.float16(np.inf), 0), (7, 7)]
)
def test_counts_as_they_are_saved(tracked, count):
    _, state = jax_bn.from_torch(saved() | {"num_batches_tracked": tracked})
    assert_close(state.count, [count] * 3)


@pytest.mark.parametrize(
    "keys", [("weight_orig", "weight_u"), ("weight_g",), ("parametrizations.weight.original",)]
)
def test_a_weight_that_pytorch_computes_is_refused(keys):
    source = saved("bn.") | {f"bn.{key}": np.ones(3) for key in keys}
    del source["bn.weight"]
    with pytest.raises(ValueError, match=rf"no 'bn.weight', but .*{keys[0]}"):
        jax_bn.from_torch(source, "bn.")


def test_errors():
    with pytest.raises(KeyError, match=r"no 'bn1running_mean'.*\['bn1.', 'layer.bn2.'\]"):
        jax_bn.from_torch(saved("bn1.") | saved("layer.bn2."), "bn1")
    with pytest.raises(ValueError, match=r"weight has shape \(4,\); expected \(3,\)"):
        jax_bn.from_torch(saved() | {"weight": np.ones(4)})


@pytest.mark.torch
@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("momentum", [0.1, None])
def test_training_goes_on_step_for_step(affine, momentum):
    import torch

    layer, batches = (
        torch.nn.BatchNorm2d(3, momentum=momentum, affine=affine),
        normal(0, 6, 4, 3, 5, 5, mean=2),
    )
    layer(torch.from_numpy(batches[0]))
    params, state = jax_bn.from_torch(layer.state_dict(keep_vars=True))
    options = {"axis": 1, "momentum": momentum and 1 - momentum, "ddof": 1, "debias": False}
    for x in batches[1:]:
        y, state = jax_bn.batch_norm(x, params, state, training=True, **options)
        assert_close(y, layer(torch.from_numpy(x)).detach())
        assert_close(state[:2], [layer.running_mean, layer.running_var])

    back = torch.nn.BatchNorm2d(3, affine=affine)
    back.load_state_dict(
        {k: torch.from_numpy(v) for k, v in jax_bn.to_torch(params, state).items()}
    )
    torch.testing.assert_close(back.state_dict(), layer.state_dict())


@pytest.mark.torch
def test_bfloat16_tensors_that_require_grad():
    import torch

    layer = torch.nn.BatchNorm1d(3, dtype=torch.bfloat16)
    params, state = jax_bn.from_torch(layer.state_dict(keep_vars=True))
    layer.running_var.zero_()
    assert_trees_equal((params, state), jax_bn.init(3))


@pytest.mark.torch
def test_a_pruned_layer():
    import torch.nn.utils.prune

    layer = torch.nn.BatchNorm1d(3)
    layer.weight.data = torch.tensor([3.0, 1.0, 2.0])
    torch.nn.utils.prune.l1_unstructured(layer, "weight", 1)
    assert_close(jax_bn.from_torch(layer.state_dict())[0].scale, [3, 0, 2])


@pytest.mark.torch
def test_a_layer_without_a_bias_there_and_back():
    import torch

    layer = torch.nn.BatchNorm1d(3, bias=False)
    arrays = jax_bn.to_torch(*jax_bn.from_torch(layer.state_dict()))
    result = layer.load_state_dict({k: torch.from_numpy(v) for k, v in arrays.items()})
    assert not result.unexpected_keys and not result.missing_keys


@pytest.mark.torch
def test_fold_takes_tensors():
    import torch

    linear, norm = torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3)
    x = torch.tensor(normal(0, 5, 4))
    norm(linear(x))
    records = (
        jax_bn.Params(norm.weight, norm.bias),
        jax_bn.State(norm.running_mean, norm.running_var, None),
    )
    kernel, bias = jax_bn.fold(linear.weight, linear.bias, *records, axis=0)
    assert_close(x.numpy() @ kernel.T + bias, norm.eval()(linear(x)).detach())
