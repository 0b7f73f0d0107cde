"""The sums from which `diagnose` tells how far training mode is from inference.

Training normalises each *unit*, a batch or a ghost group, by its own mean `m` and variance `v`,
with `s = sqrt(v + epsilon)`. Inference uses `M` and `S`. Over the unit's values, the two results
differ by a mean square of

    ((m - M) / S) ** 2 + v * (1 / s - 1 / S) ** 2

Sums over units of `v / s ** 2` and `v / s` give the average of that for any `M` and `S`, and so
also for the pooled ones, which are not known until the end.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_bn import _checks as check
from jax_bn._core import running
from jax_bn._core.arrays import abs_square, average, valid, widen
from jax_bn._core.modes import measure
from jax_bn._core.scope import Scope, run_length
from jax_bn._core.shards import sum_over
from jax_bn._core.statistics import Statistics, blend
from jax_bn._flax.layer import Call


class Comparison(NamedTuple):
    """The first four are sums over units, each weighted by its number of values.

    Attributes:
        mismatch: Of the mean square above, after any renorm.
        level: Of `v / s ** 2`.
        spread: Of `v / s`.
        chance: Of the variance that `m` has if the unit's examples are drawn at random.
        units: How many units there were.
        spikes: The standard error of the sum of squared deviations, judged by how unevenly the
            examples share in it.
        epsilon: The layer's own.
        adapts: The share that a `prior` gives a batch's own statistics in inference.
    """

    mismatch: Array
    level: Array
    spread: Array
    chance: Array
    units: Array
    spikes: Array
    epsilon: Array
    adapts: Array

    def adjusted(self, call: Call) -> Call:
        return call

    def counts(self, training: bool | Array) -> bool:
        return True

    def added(self, call: Call, batch: Statistics, examples: Array) -> "Comparison":
        options, stored = call.options.for_features(batch.var.shape), call.state
        call, adapts = dataclasses.replace(call, options=options), jnp.zeros_like(examples)
        if options.prior is not None:
            adapts = average(examples, examples + options.prior)
            mean, var = blend(stored[:2], batch.moments[1:], options.prior, examples)
            call = dataclasses.replace(call, state=stored._replace(mean=mean, var=var))

        size = jnp.maximum(batch.var, jnp.finfo(batch.var.dtype).tiny)
        *sums, spikes = (jnp.where(batch.count > 0, v, 0) for v in _sums(call, batch, size))
        spikes = jnp.hypot(self.spikes, size * jnp.sqrt(spikes))  # Its square might overflow.
        epsilon = jnp.full_like(self.epsilon, options.epsilon)
        return Comparison._make([*map(jnp.add, self, sums), spikes, epsilon, adapts])

    def output(self, call: Call, y: Array, tally: object) -> Array:
        return y


def _sums(call: Call, batch: Statistics, size: Array) -> Sequence[Array]:
    """One call's share of each sum. That of `spikes` is squared, and in units of `size`."""
    options, shards = call.options, call.options.shards
    count, first, second = _by_example(call, batch.pivot)
    group = options.group_size
    run = len(count) if group is None else run_length(count, group)
    scope = Scope((1,), shards, group and group // run)
    count, first, second = (
        v.reshape(-1, run, *v.shape[1:]) if group else v[None] for v in (count, first, second)
    )

    def by_unit(arrays: Sequence[Array]) -> Sequence[Array]:
        """Gives each run of examples the totals of its unit."""
        return scope.add_up([v.sum(1, keepdims=True) for v in arrays])

    n, examples, *sums = by_unit([count, jnp.sign(count), first, second])
    offset, mean_square = (average(v, n) for v in sums)
    v = jnp.maximum(mean_square - abs_square(offset), 0)
    # How far each example's two sums are from its fair share of the unit's.
    shifts = first - count * offset
    squares = second - (offset.conj() * (first + shifts)).real - count * v
    shifts, spikes = by_unit([abs_square(shifts), (squares / size) ** 2])

    s, stored = (jnp.sqrt(var + options.epsilon) for var in (v, widen(call.state.var)))
    spread = jnp.where(v > 0, v / s, 0)
    level = jnp.where(v > 0, spread / s, 0)
    shift, ratio = abs((batch.pivot - call.state.mean) + offset) / stored, s / stored
    r_max, d_max = _limits(call)
    mismatch = jnp.maximum(shift - d_max, 0) ** 2
    mismatch += level * (ratio - jnp.clip(ratio, 1 / r_max, r_max)) ** 2
    # One example says nothing of how examples vary, so chance may explain anything.
    chance = jnp.where(examples > 1, shifts / n**2 * examples / (examples - 1), jnp.inf)

    terms = [jnp.where(n > 0, n * term, 0) for term in (mismatch, level, spread, chance)]
    totals = [v.sum((0, 1)) / (scope.runs_in_group or 1) for v in (*terms, jnp.sign(n), spikes)]
    return sum_over(shards, totals) if shards and group else totals


def _by_example(call: Call, pivot: Array) -> list[Array]:
    """Each example's count, and its sums of `x - pivot` and of its square, along a first axis."""
    x, mask = widen(call.x), check.as_mask(call.mask, call.x)
    axes, _ = check.split_axes(x.shape, call.options.axis)
    if within := axes[1:]:
        each = measure(dataclasses.replace(call.options, shards=None), x, mask, within, x.dtype)
    else:
        zero = jnp.zeros_like(x.real)
        each = Statistics(valid(mask, zero + 1), x, zero, zero)
    centred = valid(each.count > 0, (each.pivot - jnp.expand_dims(pivot, axes)) + each.offset)
    terms = each.count, each.count * centred, each.count * (each.var + abs_square(centred))
    return [jnp.moveaxis(v.squeeze(within), axes[0], 0) if axes else v[None] for v in terms]


def _limits(call: Call) -> tuple[Array | float, Array | float]:
    """How much of the difference batch renormalisation takes away: its `r_max` and `d_max`."""
    renorm, count = call.options.renorm, call.state.count
    if renorm is None:
        return 1.0, 0.0
    plain = count is not None and running.warming_up(call.options, count)
    return jnp.where(plain, 1, renorm.r_max), jnp.where(plain, 0, renorm.d_max)
