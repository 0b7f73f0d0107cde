"""Ghost batch norm: each run of `group_size` examples has statistics of its own.

A group may be larger than a device's share of the batch, or straddle two shares. So the batch is
cut into the longest runs that cross neither kind of border, and a group is a pool of such runs.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_bn._devices import Shards
from jax_bn._statistics import Statistics, pool_along
from jax_bn._types import AxisName


def split(x: Array, mask: Array | None, group_size: int) -> tuple[Array, Array | None]:
    """Splits axis 0 of `x` and its mask in two: which run, and where in the run."""
    sharding = jax.typeof(x).sharding
    share = sharding.shard_shape(x.shape)[0] if sharding.spec[0] else x.shape[0]
    run = math.gcd(share, group_size)
    runs = (x.shape[0] // run, run)
    if mask is not None:
        mask = mask[None] if len(mask) == 1 else mask.reshape(*runs, *mask.shape[1:])
    return x.reshape(*runs, *x.shape[1:]), mask


def of_groups(runs: Statistics, run: int, group_size: int, shards: Shards | None) -> Statistics:
    """For each run along axis 0, the statistics of the group that it belongs to."""
    if run == group_size:
        return runs
    own, per_group = len(runs.count), group_size // run
    mesh_axes = jax.typeof(runs.count).sharding.spec[0]
    if mesh_axes:
        runs = runs.map(lambda v: _shard_first_axis(v, None))
    if shards is not None:
        runs = shards.gather(runs).map(lambda v: lax.collapse(v, 0, 2))
    groups = pool_along(runs.map(lambda v: v.reshape(-1, per_group, *v.shape[1:])), 1)
    first = 0 if shards is None else shards.position * own
    runs = groups.map(lambda v: v[(first + jnp.arange(own)) // per_group])
    return runs.map(lambda v: _shard_first_axis(v, mesh_axes)) if mesh_axes else runs


def _shard_first_axis(x: Array, mesh_axes: AxisName | None) -> Array:
    sharding = jax.typeof(x).sharding
    return jax.reshard(x, sharding.update(spec=jax.P(mesh_axes, *sharding.spec[1:])))
