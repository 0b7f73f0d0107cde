"""Fusing the batch norm layers of a Linen model into their neighbours."""

from typing import Any, TypeVar

import flax.linen as nn
from flax.errors import ModifyScopeVariableError
from flax.traverse_util import flatten_dict

from jax_bn._tools.folding.fusion import Edit, Model, fusion
from jax_bn.linen._fused import SKIPPABLE, Changes, marking_norms
from jax_bn.linen._layers import Variables, edited, find_layers, inventory
from jax_bn.linen._module import STATS
from jax_bn.linen._subclass import diverted

M = TypeVar("M", bound=nn.Module)


def fuse(module: M, variables: Variables, *args: Any, **kwargs: Any) -> tuple[M, Variables]:
    """Returns a module and variables in which batch norm is folded into the kernels next to it.

    The fused layers lose their variables, and a linear layer that had no bias gains one. Layers
    that cannot be folded stay as they are, and one warning names each of them and says why.

    Args:
        module: A Linen module, with Flax's batch norm layers or ours. It is untouched.
        variables: Its variables, which are untouched too.
        *args: The arguments of an example `apply` in inference, after the variables. Arrays may
            be `jax.ShapeDtypeStruct`s.
        **kwargs: Its keyword arguments, such as `train=False`.

    >>> import flax.linen as nn
    >>> from jax_bn.linen import BatchNorm, fuse
    >>> model, x = nn.Sequential([nn.Dense(4, use_bias=False), BatchNorm(True)]), jnp.ones((1, 3))
    >>> model, variables = fuse(model, model.init(jax.random.key(0), x), x)
    >>> jax.tree.map(jnp.shape, variables)
    {'params': {'layers_0': {'bias': (4,), 'kernel': (3, 4)}}}
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module is {module!r}; expected an instance of a Linen module.")
    if kwargs.get("mutable"):
        raise ValueError("mutable was given; expected a call in inference, which needs none.")
    left = {path: layer.obstacle for path, layer in inventory(variables).items() if layer.obstacle}
    layers = {path: names for path, names in find_layers(variables).items() if path not in left}
    stored = flatten_dict(dict(variables))
    values = {key: nn.meta.unbox(v) for key, v in stored.items() if key[0] in ("params", STATS)}
    values = {key: value for key, value in values.items() if hasattr(value, "dtype")}
    norms = {path: [key for key in values if key[1:-1] == names] for path, names in layers.items()}

    def fused(edit: Edit) -> tuple[M, Variables]:
        gone = {key for path in edit.removed for key in norms[path]}
        follower = {key: layers[path] for path, key in edit.biases.items()}
        changes = Changes(
            tuple((layers[path], dtype) for path, dtype in edit.removed.items()),
            tuple((key[1:-1], follower.get(key)) for key in edit.values if key not in stored),
        )
        return diverted(module, changes), edited(variables, edit.values, gone)

    def call(edit: Edit, *args: Any, **kwargs: Any) -> Any:
        copy, new = fused(edit)
        with marking_norms():
            return copy.apply(new, *args, **kwargs)

    try:
        return fused(fusion(Model(call, values, norms, left, SKIPPABLE), args, kwargs))
    except ModifyScopeVariableError as error:
        raise ValueError(
            "The example call writes to the model's variables, as in training mode; expected a "
            f"call in inference, such as one with train=False. {error}"
        ) from error
