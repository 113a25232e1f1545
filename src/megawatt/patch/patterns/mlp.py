"""An MLP, plain or gated, with the products around its activation where they are plain."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megawatt import ops
from megawatt.nn.linear import is_worth_calling
from megawatt.ops.gate.reference import ACTIVATIONS
from megawatt.ops.mlp.op import feed_forward
from megawatt.patch.base import Findings, Mismatch, Patch, each_module, is_plain, require_class_forward, stand_in
from megawatt.patch.patterns.projections import bypassed, is_adapted, is_linear
from megawatt.patch.replay import Choice, ReplayPatch, dropout_rate, unchanged
from megawatt.patch.trace import Fusion, Program, Ref, Step, part, required_arguments
from megawatt.runtime.device import why_no_triton


class MlpPatch(ReplayPatch):
    pattern = "mlp"

    def find_fusions(self, program: Program) -> Sequence[Sequence[Choice]]:
        if places := mlp_places(self, program):
            return places
        raise Mismatch("its forward has no product with a SiLU or a GELU")


class Chain(NamedTuple):
    """The steps of an MLP, by their indices."""

    kind: str
    first: int
    activated: int
    up: int | None
    hidden: int  # the gated product, a dropout, or `activated` again


def find(root: nn.Module) -> Findings:
    return each_module(root, "mlp", match)


def match(module: nn.Module) -> Patch | None:
    projections = [name for name, child in module.named_children() if hasattr(child, "in_features") or is_linear(child)]
    if len(projections) < 2 or len(required_arguments(module)) != 1:
        return None
    try:
        require_class_forward(module)
        return MlpPatch(module)
    except Mismatch:
        if any(name.startswith("gate_") for name in projections):
            raise
        return None


def mlp_places(patch: ReplayPatch, program: Program, taken: Sequence[int] = ()) -> list[list[Choice]]:
    """The choices for each MLP in a program. The steps in `taken` belong to other fusions."""
    places, used = [], set(taken)
    for chain in _chains(patch.module, program):
        choices = [*_whole(patch, program, chain, used), *_gate_alone(patch.module, program, chain)]
        if choices and used.isdisjoint(choices[0].fusion.steps):
            used.update(choices[0].fusion.steps)
            places.append(choices)
    return places


def _chains(module: nn.Module, program: Program) -> Iterator[Chain]:
    for activated, step in enumerate(program.steps):
        first, user = step.sole_input(), program.sole_user(activated)
        if first is None or user is None or (kind := _activation(module, step)) is None:
            continue
        following = program.steps[user]
        others = [arg.index for arg in following.args if type(arg) is Ref and arg.index != activated]
        if following.is_function(operator.mul):
            if len(others) == 1:
                yield Chain(kind, first, activated, others[0], user)
        else:
            yield Chain(kind, first, activated, None, activated if dropout_rate(module, following) is None else user)


def _activation(module: nn.Module, step: Step) -> str | None:
    """Names the step's function by its values, which tells the exact GELU from its tanh form."""
    function = step.target
    if step.kind == "child":
        child = part(module, step.target)
        if child._parameters or child._modules or "forward" in vars(child):
            return None
        function = stand_in(child).forward
    elif step.kind != "function":
        return None
    spans = [torch.linspace(-span, span, 32, dtype=torch.float64, device="cpu") for span in (4, 300)]
    x = torch.cat(spans).view(2, 4, 8)
    try:
        with torch.random.fork_rng([]):
            theirs = function(x.clone(), **step.kwargs)
        return next(name for name, ours in ACTIVATIONS.items() if name and torch.allclose(theirs, ours(x), 1e-7, 1e-7))
    except Exception:
        return None


def _gate_alone(module: nn.Module, program: Program, chain: Chain) -> Iterator[Choice]:
    kind, first, activated, up, hidden = chain
    if up is None or kind not in ("silu", "gelu", "gelu_tanh"):
        return

    def run(_: nn.Module, values: list[Any]) -> bool:
        a, b = values[first], values[up]
        if not (is_plain(a) and is_plain(b) and a.shape == b.shape and a.device == b.device):
            return False
        approximate = "none" if kind == "gelu" else "tanh"
        values[hidden] = ops.swiglu(a, b) if kind == "silu" else ops.geglu(a, b, approximate=approximate)
        return True

    yield Choice(Fusion((activated, hidden), run), unchanged(module, program, activated))


def _whole(patch: ReplayPatch, program: Program, chain: Chain, taken: set[int]) -> Iterator[Choice]:
    """With a dropout and a residual sum after it first, and then without."""
    module, steps, (kind, first, activated, up, hidden) = patch.module, program.steps, chain
    last, source = program.sole_user(hidden), steps[first].sole_input()
    if last is None or source is None:
        return
    layers = [first, last] if up is None else [first, up, last]
    if any(steps[at].kind != "child" or steps[at].kwargs for at in layers):
        return
    if any(steps[at].sole_input() != source or program.sole_user(at) is None for at in layers[:-1]):
        return
    if steps[last].sole_input() != hidden or (up is None and not _widens(module, steps[first], steps[last])):
        return

    def choice(tail: tuple[int, ...], residual: int | None) -> Choice:
        def run(module: nn.Module, values: list[Any]) -> bool:
            x, added = values[source], None if residual is None else values[residual]
            pairs: list[Any] = [bypassed(part(module, steps[at].target), x) for at in layers]
            if None in pairs or not _fits(x, [weight for weight, _ in pairs], added):
                return False
            if up is None and not _is_worth_it(x, patch.precision):
                return False
            rate = dropout_rate(module, steps[hidden]) or 0.0
            gated = None if up is None else pairs[1]
            values[(last, *tail)[-1]] = feed_forward(x, pairs[0], gated, pairs[-1], kind, rate, added, patch.precision)
            return True

        own = sorted({*layers, activated, hidden, *tail})
        parts_allow = unchanged(module, program, *own)

        def allowed(module: nn.Module) -> bool:
            plain = all(is_linear(part(module, steps[at].target)) for at in layers)
            return plain and parts_allow(module) and not (len(tail) > 1 and dropout_rate(module, steps[tail[0]]))

        return Choice(Fusion(tuple(own), run), allowed)

    tail, user = tuple[int, ...](), program.sole_user(last)
    if user is not None and dropout_rate(module, steps[user]) is not None:
        tail, user = (user,), program.sole_user(user)
    if user is not None and steps[user].is_sum() and user not in taken:
        (residual,) = {ref.index for ref in steps[user].args} - {(last, *tail)[-1]} or {None}
        if residual is not None:
            yield choice((*tail, user), residual)
    yield choice((), None)


def _widens(module: nn.Module, first: Step, last: Step) -> bool:
    """As a Transformer's does. Any two layers with an activation between them are no MLP in that sense."""
    layers: list[Any] = [part(module, step.target) for step in (first, last)]
    if not all(is_linear(layer) or is_adapted(layer) for layer in layers):
        return False
    (width, hidden), (_, out) = (
        (layer.in_features, layer.out_features) if hasattr(layer, "in_features") else (layer.nx, layer.nf)
        for layer in layers
    )
    return bool(width == out < hidden)


def _fits(x: Tensor, weights: list[Tensor], residual: Any) -> bool:
    first, *others, last = weights
    layers_fit = (
        first.shape[1] == x.shape[-1] and last.shape[1] == len(first) and all(w.shape == first.shape for w in others)
    )
    shape = (*x.shape[:-1], len(last))
    return layers_fit and (
        residual is None or (is_plain(residual) and residual.shape == shape and residual.device == x.device)
    )


def _is_worth_it(x: Tensor, precision: str | None) -> bool:
    return is_worth_calling("mlp", x, precision) or (x.is_cpu and why_no_triton(x) is None)
