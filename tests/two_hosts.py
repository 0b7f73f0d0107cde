"""Trains a small model data-parallel. As a script, it is one of two processes that do so."""

import sys

import flax.linen as nn
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax import P
from oracle import normal

from jax_bn.linen import BatchNorm


class Model(nn.Module):
    axis_name: str | None

    @nn.compact
    def __call__(self, x, mask):
        norm = BatchNorm(False, momentum=0.5, axis_name=self.axis_name)
        return nn.Dense(1)(nn.tanh(norm(nn.Dense(6, use_bias=False)(x), mask=mask)))


def train(devices, axis_name):
    mesh, model = jax.sharding.Mesh(devices, ("data",)), Model(axis_name)

    def forward(variables, x, mask):
        return model.apply(variables, x, mask, mutable=["batch_stats"])

    if axis_name:
        specs = {"in_specs": (P(), P("data"), P("data")), "out_specs": (P("data"), P())}
        forward = jax.shard_map(forward, mesh=mesh, **specs)

    @jax.jit
    def step(variables, x, mask):
        def loss(params):
            y, new = forward(variables | {"params": params}, x, mask)
            return ((y - x[:, :1]) ** 2).mean(where=mask), new

        grads, new = jax.grad(loss, has_aux=True)(variables["params"])
        return {"params": optax.tree.add_scale(variables["params"], -0.1, grads), **new}

    def place(array, spec):
        sharding = jax.NamedSharding(mesh, spec)
        return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])

    batches, mask = normal(0, 5, 16, 3, mean=2), np.arange(16)[:, None] < 11
    variables = jax.device_get(model.init(jax.random.key(0), batches[0], mask))
    variables = jax.tree.map(lambda v: place(v, P()), variables)
    for x in batches:
        variables = step(variables, place(x, P("data")), place(mask, P("data")))
    return variables


if __name__ == "__main__":
    address, rank, folder = sys.argv[1:]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    assert (jax.process_count(), jax.device_count()) == (2, 4)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(
            folder, {"jit": train(jax.devices(), None), "shard_map": train(jax.devices(), "data")}
        )
