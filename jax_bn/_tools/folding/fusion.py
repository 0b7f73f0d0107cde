"""Folds a model's variables for good: finds new kernels and biases that make its norms needless.

A variable is known by its *key*, a tuple of names. The bias that belongs to a kernel has the
kernel's key, with `"bias"` last.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from functools import partial
from itertools import compress, takewhile
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Var

from jax_bn._tools.folding import arguments, chains, plan, weights
from jax_bn._tools.folding.chains import Chain, Side, Term
from jax_bn._tools.folding.explain import explanation
from jax_bn._tools.folding.program import Step, size_of, type_of
from jax_bn._tools.folding.sites import PRODUCTS, Site
from jax_bn._tools.folding.tracing import trace
from jax_bn._tools.inventory import like

Key: TypeAlias = tuple[Any, ...]

_NEIGHBOUR = "its neighbour has no kernel and bias of its own that could take the folded ones"
_ENTANGLED = "its variables, or its neighbour's, serve something else too"


class Edit(NamedTuple):
    """A change to a model."""

    removed: Mapping[str, np.dtype]  # The paths of norms that become casts to these dtypes.
    values: Mapping[Key, Array]  # New values of variables, of which the biases may be new too.
    biases: Mapping[str, Key] = {}  # The bias that each norm went into, if it directly follows it.


class Model(NamedTuple):
    """What fusion needs to know about a model.

    Attributes:
        call: `call(edit, *args, **kwargs)` runs an edited copy in inference.
        values: The variables that may be changed or removed.
        norms: The keys of each norm that may be removed, by its path.
        left: Why each of its other norms may not be.
        scope: A named scope that a norm's arithmetic has to be in, for it to be removed.
    """

    call: Callable[..., Any]
    values: Mapping[Key, Array]
    norms: Mapping[str, Collection[Key]]
    left: Mapping[str, str]
    scope: str = ""


class _Pair(NamedTuple):
    """A chain that is made of one linear layer and the norms on each side of it."""

    chain: Chain
    kernel: Key
    norms: dict[str, np.dtype]  # The one before the layer comes first.

    @property
    def bias(self) -> Key:
        return (*self.kernel[:-1], "bias")


class _Trace:
    """The program of a call, in which the model's variables are known inputs."""

    def __init__(self, model: Model, edit: Edit, example: arguments.Arguments) -> None:
        self.values = values = {**model.values, **edit.values}

        def call(arrays: list[Array], example: arguments.Arguments) -> Any:
            traced = edit._replace(values=dict(zip(values, arrays, strict=True)))
            return model.call(traced, *example.args, **example.kwargs)

        packed = arguments.pack(arguments.Arguments(([*values.values()], example), {}))
        program, _ = trace(call, packed)
        self.keys = dict(zip(program.inputs, values, strict=False))
        self.inputs = {var: values[key] for var, key in self.keys.items()}
        self.site = Site(program, self.keys)
        self.types = [(type_of(var).shape, type_of(var).dtype) for var in program.outputs]
        self.products = [chain for site in self.site.walk() for chain in chains.products(site)]

    def outline(self) -> list[str]:
        """What is done to activations, apart from what fusing may add or remove."""
        affine = chains.SCALES | chains.SHIFTS | chains.MOVES | {chains.CAST}
        return [
            step.kind
            for site in self.site.walk()
            for step in site.program.steps
            if step.kind in PRODUCTS or not (step.kind in affine or site.knows(*step.outputs))
        ]

    def sources(self, chain: Chain, var: Var) -> set[Key]:
        return {self.keys[source] for source in chain.site.sources(var) if source in self.keys}


def fusion(model: Model, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Edit:
    """The largest edit that leaves the results of `model.call(edit, *args, **kwargs)` the same.

    It warns of each norm that has to stay.
    """
    for key, value in model.values.items():
        if isinstance(value, jax.core.Tracer | jax.ShapeDtypeStruct):
            raise TypeError(
                f"Variable {key} is a {type(value).__name__}; expected an array. fuse checks the "
                "values of the weights, so call it outside jit and eval_shape."
            )
    example = arguments.Arguments(args, kwargs)
    arguments.check(example)
    original = _Trace(model, Edit({}, {}), example)
    obstacles, left = plan.Reasons(), dict(model.left)
    candidates = list(plan.candidates(original.site, obstacles))
    while True:  # A norm that has to stay may hold others back, through a variable they share.
        remaining = model._replace(norms={p: k for p, k in model.norms.items() if p not in left})
        pairs = [pair for chain in candidates if (pair := _pair(chain, original, remaining))]
        edit, staying = _attempt(pairs, original, remaining, example)
        if not staying:
            break
        left |= staying
    if unpaired := [path for path in remaining.norms if path not in edit.removed]:
        reasons = _why_unpaired(candidates, obstacles, original, remaining)
        left |= {path: reasons[path] for path in unpaired}
    if left:
        total = len(left) + len(edit.removed)
        lines = "".join(f"\n  {path}: {reason}." for path, reason in sorted(left.items()))
        warnings.warn(f"fuse left {len(left)} of {total} batch norm layers:{lines}", stacklevel=3)
    return edit


def _why_unpaired(
    candidates: list[Chain], obstacles: plan.Reasons, traced: _Trace, model: Model
) -> dict[str, str]:
    """For each norm, the reason that holds if it is in no pair."""
    owners = {key: path for path, keys in model.norms.items() for key in keys}
    paths = {var: [owners[key]] for var, key in traced.keys.items() if key in owners}
    reasons = dict.fromkeys(model.norms, "the call does not reach it, or not in plain inference")
    entries = explanation(plan.Plan(traced.site, [], obstacles), paths).layers
    reasons |= {entry.name: entry.reason for entry in entries}
    for chain in candidates:
        for term in (*chain.before.terms, *chain.after.terms):
            reason = "other arithmetic lies between it and its neighbour"
            if not _is_in(model.scope, term):
                reason = "it does its own arithmetic, or is inside a bridge"
            elif chain.after.padding:
                reason = "it is called with a mask"
            elif len(traced.sources(chain, chain.weights[0])) != 1:
                reason = _NEIGHBOUR
            keys = traced.sources(chain, term.operand)
            reasons |= {owners[key]: reason for key in keys if key in owners}
    return reasons


def _is_in(scope: str, term: Term) -> bool:
    return scope in str(term.step.eqn.source_info.name_stack)


def _attempt(
    pairs: list[_Pair], original: _Trace, model: Model, example: arguments.Arguments
) -> tuple[Edit, dict[str, str]]:
    """The edit that fuses all these pairs, or else some norms that have to stay, and why."""
    nothing = Edit({}, {})
    staying = dict.fromkeys(_entangled(pairs, original, model), _ENTANGLED)
    if staying or not pairs:
        return nothing, staying
    results = plan.ahead(partial(_variables, original), [p.chain for p in pairs], original.inputs)
    values: dict[Key, Array] = {}
    for pair, (kernel, folded, sound) in zip(pairs, results, strict=True):
        if not np.asarray(sound).all():
            staying[next(iter(pair.norms))] = plan.UNSOUND
        values[pair.kernel] = like(model.values[pair.kernel], kernel)
        values[pair.bias] = _bias(pair, model, folded)
    if staying:
        return nothing, staying

    removed = {path: dtype for pair in pairs for path, dtype in pair.norms.items()}
    edit = Edit(removed, values, _followed_biases(pairs))
    try:
        fused = _Trace(model, edit, example)
    except Exception as error:
        raise ValueError(f"The model does not run without {list(edit.removed)}: {error}") from error
    if fused.types != original.types or fused.outline() != original.outline():
        raise ValueError(f"The model computes something else without {list(edit.removed)}.")
    expected = [folded for _, folded, _ in results]
    return edit, dict.fromkeys(_ineffective(pairs, expected, original, fused), _NEIGHBOUR)


def _pair(chain: Chain, traced: _Trace, model: Model) -> _Pair | None:
    """Cuts a chain down to its layer and whole norms, since the model keeps doing the rest."""
    kernels = traced.sources(chain, chain.weights[0])
    if len(kernels) != 1:
        return None
    pair = _Pair(chain, kernels.pop(), {})

    def run_of_one_norm(side: Side, terms: list[Term]) -> list[Term]:
        """The first terms, if they are a norm's. Notes the norm in `pair`."""
        sources = [traced.sources(chain, term.operand) for term in terms]
        for path, keys in model.norms.items() if terms and not side.padding else ():
            if sources[0].isdisjoint(keys):
                continue
            own = terms[: 1 + max(i for i, s in enumerate(sources) if not s.isdisjoint(keys))]
            in_scope = all(_is_in(model.scope, term) for term in own)
            # Each variable is read once, unless the norm is applied twice in a row.
            read = [key for found in sources[: len(own)] for key in found if key[-1] != "count"]
            if in_scope and len(read) == len({*read}) and {*read} <= {*keys}:
                pair.norms[path] = _output_dtype(chain, side, own)
                return own
        return []

    first = run_of_one_norm(chain.before, _telling(chain, chain.before)[::-1])[::-1]
    terms = _telling(chain, chain.after)
    bias = [term for term in terms[:1] if traced.sources(chain, term.operand) == {pair.bias}]
    last = bias + run_of_one_norm(chain.after, terms[len(bias) :])
    chain = chain._replace(
        before=Side(chain.before.steps, first), after=Side(chain.after.steps, last)
    )
    return pair._replace(chain=chain) if pair.norms else None


def _telling(chain: Chain, side: Side) -> list[Term]:
    """The terms, less the zero that a norm with no bias may add."""
    program = chain.site.program
    return [t for t in side.terms if t.step.kind != "add" or not chains.is_zero(program, t.operand)]


def _output_dtype(chain: Chain, side: Side, own: list[Term]) -> np.dtype:
    """The dtype after a norm's terms and the casts that follow them."""
    others = {term.step for term in _telling(chain, side)} - {term.step for term in own}
    last, *rest = side.steps[max(side.steps.index(term.step) for term in own) :]
    for step in takewhile(lambda step: step not in others, rest):
        last = step
    return type_of(last.outputs[0]).dtype


def _entangled(pairs: list[_Pair], traced: _Trace, model: Model) -> set[str]:
    """The norms of the pairs whose variables serve something else too, or two different folds."""
    inside: set[tuple[Step, int]] = set()
    recipes = defaultdict[Key, set[Hashable]](set)
    for chain, kernel, _ in pairs:
        terms = (*chain.before.terms, *chain.after.terms)
        inside |= {(term.step, int(not term.reflected)) for term in terms}
        inside.add((chain.product, chain.kernel.position))
        recipes[kernel[:-1]].add(plan.recipe(chain))  # By layer, since a layer has one bias.
    read = _read_outside(traced.site, traced.site.program.outputs, inside)
    busy = {key for var, key in traced.keys.items() if var in read}
    staying = {path for p in pairs for path in p.norms if not busy.isdisjoint(model.norms[path])}
    for pair in pairs:
        chain = pair.chain
        copies = math.prod(loop.params["length"] for loop in chain.site.loops(*chain.weights))
        whole = copies * size_of(chain.weights[0]) == model.values[pair.kernel].size
        if busy & {pair.kernel, pair.bias} or len(recipes[pair.kernel[:-1]]) > 1 or not whole:
            staying.update(pair.norms)
    return staying


def _read_outside(site: Site, outputs: list[Var], inside: set[tuple[Step, int]]) -> set[Var]:
    """What `outputs` and the effects depend on, other than through the inputs in `inside`."""
    read = set(outputs)
    for step in reversed(site.program.steps):
        if read.isdisjoint(step.outputs) and not step.eqn.effects:
            continue
        used = [(step, i) not in inside for i in range(len(step.inputs))]
        if body := step.body:
            carry, _ = step.loop_inputs()
            carried = zip(body.outputs, (body.inputs[i] for i in carry), strict=False)
            wanted = [new for new, old in carried if new is not old]
            wanted += compress(body.outputs, (var in read for var in step.outputs))
            inner = _read_outside(site.bodies[step], wanted, inside)
            used = [var in inner for var in body.inputs]
        read.update(compress(step.inputs, used))
    return read


def _variables(
    traced: _Trace, chain: Chain, given: Mapping[Var, Any]
) -> tuple[Array, weights.Weights, Array]:
    """The kernel's new variable, the weights that its product should meet, and their soundness.

    The layer may reshape or transpose its variable. The transpose of that linear map undoes it.
    """
    folded, sound = plan.prepared(chain, given)
    (var,) = (var for var in chain.site.sources(chain.weights[0]) if var in traced.keys)

    def kernel(value: Array) -> Array:
        return chain.site.compute(lambda k: k, chain.weights[:1], {**given, var: value})

    return jax.vjp(kernel, given[var])[1](folded.kernel)[0], folded, sound


def _bias(pair: _Pair, model: Model, folded: weights.Weights) -> Array:
    """The layer's new bias. One that it lacked gets the shape of the features."""
    assert folded.bias is not None  # A norm subtracts its mean.
    old, product = model.values.get(pair.bias), type_of(pair.chain.product.outputs[0])
    stack = folded.bias.shape[: folded.bias.ndim - product.ndim]
    shape = (*stack, *(product.shape[axis] for axis in pair.chain.kernel.outputs))
    if pair.chain.scales(pair.chain.after):  # Under `vmap`, only the norm shows the shape.
        norm = model.values[next(iter(model.norms[[*pair.norms][-1]]))]
        shape = norm.shape if norm.size == folded.bias.size else shape
    if old is not None and old.size == folded.bias.size:
        return like(old, folded.bias.reshape(old.shape))
    return jnp.asarray(folded.bias.reshape(shape), model.values[pair.kernel].dtype)


def _followed_biases(pairs: list[_Pair]) -> dict[str, Key]:
    biases = defaultdict[str, set[Key | None]](set)
    for pair in pairs:
        after = pair.chain.after
        direct = pair.chain.scales(after) and all(s.kind != "transpose" for s in after.steps)
        for path in pair.norms:
            biases[path].add(pair.bias if direct and path == [*pair.norms][-1] else None)
    return {path: key for path, (key, *others) in biases.items() if key and not others}


def _ineffective(
    pairs: list[_Pair], expected: list[weights.Weights], original: _Trace, fused: _Trace
) -> set[str]:
    """The norms of the pairs whose product, in the edited model, does not get its folded weights.

    A layer may standardise its kernel, or its parent may use the kernel and ignore the bias.
    """
    places = {(c.product, c.kernel.position): i for i, c in enumerate(original.products)}
    found, staying = [], set[str]()
    for pair in pairs:
        chain = fused.products[places[pair.chain.product, pair.chain.kernel.position]]
        side = chains.after(chain, set(), known=True)
        terms = [t for t in side.terms[:1] if fused.sources(chain, t.operand) == {pair.bias}]
        if not terms or terms[0].step.kind != "add":
            staying.update(pair.norms)
        found.append(chain._replace(after=Side(side.steps, terms)))
    if staying:
        return staying

    def met(chain: Chain, given: Mapping[Var, Any]) -> weights.Weights:
        return chain.site.compute(partial(weights.prepare, chain), chain.weights, given)

    for pair, ours, theirs in zip(
        pairs, expected, plan.ahead(met, found, fused.inputs), strict=True
    ):
        dtypes = (ours.kernel.dtype, fused.values[pair.bias].dtype)
        tolerance = 2 * max(float(jnp.finfo(dtype).eps) for dtype in dtypes)
        for a, b in zip(map(np.asarray, ours[:2]), map(np.asarray, theirs[:2]), strict=True):
            if a.shape != b.shape or not (np.array_equal(a, b) or np.allclose(a, b, tolerance, 0)):
                staying.update(pair.norms)
    return staying
