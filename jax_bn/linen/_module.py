"""The Linen layer."""

import functools
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_bn import _checks as check
from jax_bn import _layer, _recalibration
from jax_bn._running import able_to_hold
from jax_bn._types import Params, Renorm, State

STATS = "batch_stats"


class BatchNorm(nn.BatchNorm):
    """A drop-in for `flax.linen.BatchNorm`, with its arguments, variables and output dtype.

    The statistics are stable and at least float32, whatever `use_fast_variance` and
    `force_float32_reductions` say. `jax_bn.batch_norm` describes the first four additions.

    Attributes:
        ddof: The stored variance divides by `n - ddof`. PyTorch uses 1.
        group_size: Ghost batch norm: each run of this many examples has its own statistics.
        renorm: Batch renormalisation, with these limits.
        debias: Whether to remove the running statistics' pull toward their initial values.
        frozen: Whether to use the stored statistics, and leave them alone, in every mode.

    >>> from jax_bn.linen import BatchNorm
    >>> layer, x = BatchNorm(use_running_average=False), jnp.array([[10000.0], [10002.0]])
    >>> variables = layer.init(jax.random.key(0), x)
    >>> y, updates = layer.apply(variables, x, mutable=["batch_stats"])
    >>> print(y.ravel().round(3))
    [-1.  1.]
    """

    momentum: float | Array | None = 0.99  # type: ignore[assignment]
    ddof: int = 0
    group_size: int | None = None
    renorm: Renorm | None = None
    debias: bool = False
    frozen: bool = False

    @nn.compact
    def __call__(
        self,
        x: ArrayLike,
        use_running_average: bool | Array | None = None,
        *,
        mask: ArrayLike | None = None,
    ) -> Array:
        """Normalises `x`.

        Args:
            x: The batch.
            use_running_average: Whether to use the stored statistics. May be traced.
            mask: True where a value counts toward the statistics; broadcasts to `x`.
        """
        x = jnp.asarray(x)
        training = not self.frozen and _layer.is_training(
            nn.merge_param("use_running_average", self.use_running_average, use_running_average)
        )
        axes, features = check.split_axes(x.shape, check.as_axes(self.axis))

        zeros = functools.partial(jnp.zeros, features, jnp.float32)
        mean = self.variable(STATS, "mean", lambda: able_to_hold(zeros(), x.dtype))
        var = self.variable(STATS, "var", jnp.ones, features, jnp.float32)
        count = None
        if _layer.has_count(self) and (training is not False or self.is_initializing()):
            count = self.variable(STATS, "count", _layer.first_count, self, mean.value, var.value)
        state = State(mean.value, var.value, None if count is None else count.value)

        scale = bias = None
        if self.use_scale:
            scale = self.param("scale", self.scale_init, features, self.param_dtype)
        if self.use_bias:
            bias = self.param("bias", self.bias_init, features, self.param_dtype)
        params = Params(scale, bias)
        dtype = nn.dtypes.canonicalize_dtype(x, scale, bias, dtype=self.dtype)
        inputs: dict[str, Any] = {"training": training, "mask": mask, "dtype": dtype}

        if self.is_initializing():
            # The sample may be a lone example, or come from outside the mapped axis.
            if not axes and training is not False:
                inputs["training"], state = False, State(x, zeros(), None)
            if not axes or len(x) % (self.group_size or 1):
                inputs["group_size"] = None
            return _layer.call(self, x, params, state, **inputs, axis_name=None)[0]

        if training is not False and self.has_variable(STATS, "tally"):
            tally: nn.Variable[Any] = self.variable(STATS, "tally")
            y, state, tally.value = _recalibration.call(
                self, x, params, state, tally.value, **inputs
            )
        else:
            y, state = _layer.call(self, x, params, state, **inputs)
        if training is not False:
            mean.value, var.value = state.mean, state.var
            if count is not None and state.count is not None:
                count.value = state.count
        return y
