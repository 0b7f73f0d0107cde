"""Finding the batch norm layers of a Linen model, in its variables."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeAlias

import flax.linen as nn
from flax.core import FrozenDict, freeze
from flax.traverse_util import flatten_dict, unflatten_dict

from jax_bn._tools.inventory import Inventory, Layer, statistic_names
from jax_bn._tools.paths import joined
from jax_bn._types import Params
from jax_bn.linen._module import STATS

Variables: TypeAlias = Mapping[str, Any]
Names: TypeAlias = tuple[str, ...]


def inventory(variables: Variables) -> Inventory:
    if not isinstance(variables, Mapping):
        raise TypeError(f"variables is a {type(variables).__name__}; expected Linen's variables.")
    if STATS not in variables:
        raise ValueError(f"variables has the collections {list(variables)}; expected {STATS!r}.")
    return {
        path: Layer.of((path,), own(variables, "params", names), own(variables, STATS, names))
        for path, names in find_layers(variables).items()
    }


def find_layers(variables: Variables) -> dict[str, Names]:
    """The names of every module that has a running mean and variance, by its path."""

    def search(tree: Variables, names: Names) -> Iterator[Names]:
        if statistic_names(_leaves(tree)):
            yield names
        for name, child in tree.items():
            if isinstance(child, Mapping):
                yield from search(child, (*names, name))

    return {joined(names): names for names in search(variables.get(STATS, {}), ())}


def own(variables: Variables, collection: str, names: Names = ()) -> dict[str, Any]:
    """The values of the module at `names`, without their metadata or those of its submodules."""
    for name in (collection, *names):
        variables = variables.get(name, {})
    return {
        name: value.unbox() if isinstance(value, nn.meta.AxisMetadata) else value
        for name, value in _leaves(variables).items()
    }


def written(variables: Variables, values: Mapping[str, Mapping[str, Any]]) -> Variables:
    """A copy of `variables` with `values[path][name]` put in, unless it is `None`."""
    layers = find_layers(variables)
    new = {
        ("params" if name in Params._fields else STATS, *layers[path], name): value
        for path, fields in values.items()
        for name, value in fields.items()
        if value is not None
    }
    return edited(variables, new)


def edited(
    variables: Variables, new: Mapping[Names, Any], gone: Collection[Names] = ()
) -> Variables:
    """A copy of `variables` with the `new` values, inside any metadata, and without the `gone`."""
    flat = flatten_dict(dict(variables), keep_empty_nodes=True)
    for key, value in new.items():
        boxed = isinstance(flat.get(key), nn.meta.AxisMetadata)
        flat[key] = flat[key].replace_boxed(value) if boxed else value
    result = unflatten_dict({key: value for key, value in flat.items() if key not in gone})
    return freeze(result) if isinstance(variables, FrozenDict) else result


def _leaves(tree: Variables) -> dict[str, Any]:
    return {name: value for name, value in tree.items() if not isinstance(value, Mapping)}
