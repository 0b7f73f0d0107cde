"""Lists the batch norm layers in a program, and says what a plan does with each."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from jax.extend.core import Var

from jax_bn._core.names import INFERENCE_SCOPE, TRAINING_SCOPE
from jax_bn._tools.folding import chains
from jax_bn._tools.folding.plan import Plan
from jax_bn._tools.folding.program import Program, Step, shape_of, size_of
from jax_bn._tools.folding.sites import PRODUCTS, Site

_TRAINING = "it uses the batch's own statistics, as in training mode"
_MEMBER = re.compile(r"(\w+_)?(var|variance|mean|scale|bias|gamma|beta)")


class Entry(NamedTuple):
    name: str  # The path to the layer's variables, as far as the call shows it.
    folded: bool
    reason: str


@dataclass(frozen=True)
class Explanation:
    """What a call does with each batch norm. Print it, or read `layers`."""

    layers: tuple[Entry, ...]

    def __repr__(self) -> str:
        done = sum(layer.folded for layer in self.layers)
        lines = [f"Folds {done} of {len(self.layers)} batch norm layers."]
        for name, folded, reason in self.layers:
            lines.append(f"  {name}: " + (f"folded {reason}." if folded else f"left, as {reason}."))
        return "\n".join(lines)


class _Norm(NamedTuple):
    """A step that scales `y` by something made from a square root."""

    step: Step
    y: Var
    variance: Var
    in_training: bool


def explanation(plan: Plan, paths: Mapping[Var, list[str]]) -> Explanation:
    """`paths` has the names that lead to the program's inputs and constants."""
    return Explanation(tuple(_entries(plan, plan.site, paths)))


def _entries(plan: Plan, site: Site, paths: Mapping[Var, list[str]]) -> Iterator[Entry]:
    norms = {norm.step: norm for norm in _norms(site.program, site.knows)}
    folded: dict[Step, str] = {}
    for chain in (fold.chain for fold in plan.folds if fold.chain.site is site):
        for side, place in [(chain.before, "after"), (chain.after, "before")]:
            # A scale with no square root in sight is folded too, and so is listed.
            steps = [term.step for term in side.terms if term.step in norms]
            folded |= dict.fromkeys(steps or chain.scales(side)[:1], f"into the layer {place} it")
    for step in site.program.steps:
        if step in site.bodies:
            yield from _entries(plan, site.bodies[step], paths)
        elif step in folded:
            yield Entry(_name(site, step, paths), True, folded[step])
        elif step in norms:
            reason = plan.left.get(step) or _why_left(site, norms[step])
            yield Entry(_name(site, step, paths), False, reason)
        else:
            for reason in _reasons_inside(site.program, step):
                yield Entry(_name(site, step, paths), False, reason)


def _reasons_inside(program: Program, step: Step) -> Iterator[str]:
    """One for each norm in a call that is never folded."""
    nested = [inner for called in step.inner_programs() for inner in called.walk()]
    steps = [step, *(each for inner in nested for each in inner.steps)]
    yield from (_TRAINING for s in steps if s.kind == "custom_jvp" and _is_our_training(s))
    for inner in nested:
        for norm in _norms(inner, lambda var: False):
            inputs = sorted(step.inputs, key=size_of)
            measured = step.kind == "custom_jvp" and inputs[-1] in program.reads(inputs[:-1])
            yield _TRAINING if norm.in_training or measured else f"it is inside a {step.kind}"


def _is_our_training(step: Step) -> bool:
    return TRAINING_SCOPE in str(step.eqn.source_info.name_stack)


def _norms(program: Program, knows: Callable[[Var], bool]) -> Iterator[_Norm]:
    for root, (step, y) in _scaled_by_roots(program, knows).items():
        (variance,), shape = root.inputs, shape_of(y)
        read, upstream = program.reads([variance]), program.reads([y])
        measured = any(size_of(var) >= size_of(y) and not knows(var) for var in read & upstream)
        # A layer norm measures each example by itself. So do our ghost groups, to all appearances.
        pools = shape_of(variance)[:1] == (1,) != shape[:1] or len(shape_of(variance)) < len(shape)
        if shape_of(variance) and (pools or _is_our_training(step) or not measured):
            yield _Norm(step, y, variance, measured)


def _scaled_by_roots(
    program: Program, knows: Callable[[Var], bool]
) -> dict[Step, tuple[Step, Var]]:
    """Follows each square root to the largest activation that it scales, and the step that does."""
    roots: dict[Var, Step] = {}
    activations: set[Var] = set()
    found: dict[Step, tuple[Step, Var]] = {}
    for step in program.steps:
        if step.kind in PRODUCTS or not activations.isdisjoint(step.inputs):
            activations.update(step.outputs)
        vectors = [var for var in step.inputs if var in roots]
        if step.kind in ("rsqrt", "sqrt"):
            roots[step.outputs[0]] = step
        elif vectors and step.kind not in PRODUCTS:
            root, size = roots[vectors[0]], size_of(vectors[0])
            data = [
                var
                for var in step.inputs
                if step.kind in chains.SCALES and var not in roots and not knows(var)
                if var in activations or size_of(var) > size or knows(vectors[0])
            ]
            if not data:
                spreads = step.kind == "broadcast_in_dim"
                roots |= {var: root for var in step.outputs if spreads or size_of(var) <= size}
            elif root not in found or size_of(data[0]) > size_of(found[root][1]):
                found[root] = step, data[0]
    return found


def _why_left(site: Site, norm: _Norm) -> str:
    program = site.program
    if norm.in_training:
        return _TRAINING
    y, shared = norm.y, False
    while (step := program.maker.get(y)) and step.kind not in PRODUCTS:
        y = max(step.inputs, key=size_of, default=y)
        others = [var for var in step.inputs if var is not y]
        is_residual = any(len(shape_of(var)) > 1 for var in site.sources(*others))
        if is_residual or not chains.is_affine(step, y):
            break
        shared |= len(program.users[y]) > 1
    if step and step.kind in PRODUCTS:
        if shared or len(program.users[norm.y]) > 1:
            return "the output of the layer before it is used elsewhere too"
        if any(map(site.knows, step.inputs)) and not site.knows(norm.variance):
            return "its statistics are arguments, and the kernel is a constant"
        return "the kernel before it cannot take its scale and shift"
    (y,) = norm.step.outputs
    while len(users := program.users[y]) == 1 and (step := users[0]):
        if step.kind in PRODUCTS and any(map(site.knows, step.inputs)):
            return "the layer after it pads its input, or cannot take its scale and shift"
        if step.kind in PRODUCTS:
            return "it comes before its layer, which needs weights that are closed over"
        if not chains.is_affine(step, y):
            break
        (y,) = step.outputs
    return "it is not next to a dense layer or a convolution that could take it"


def _name(site: Site, step: Step, paths: Mapping[Var, list[str]]) -> str:
    """The path of a vector that the step reads and its largest input does not, or its scope."""
    data, *vectors = sorted(step.inputs, key=lambda var: (site.knows(var), -size_of(var)))
    upstream = set(site.sources(data))
    found = [paths.get(v) for v in site.sources(*vectors) if shape_of(v) and v not in upstream]
    for path in filter(None, found):
        ends = [i for i, name in enumerate(path) if _MEMBER.fullmatch(name)]
        path = path[: ends[-1]] if ends and ends[-1] else path
        starts = [i + 1 for i, name in enumerate(path[:-1]) if name in ("batch_stats", "params")]
        return "/".join(path[max(starts, default=0) :])
    steps = [*(s.call for s in site.lineage()[::-1] if s.call), step]
    scopes = "/".join(str(s.eqn.source_info.name_stack) for s in steps).split("/")
    scope = "/".join(name for name in scopes if name not in ("", INFERENCE_SCOPE, TRAINING_SCOPE))
    return scope or f"a norm of shape {shape_of(data)}"
