"""Proves that a layer's trace treats each token alone, except in attention and recurrences."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from megawatt.graph.rewriter import CASTS
from megawatt.graph.sizes import Sizes
from megawatt.runtime.ir import Program, Value

# Besides PyTorch's pointwise ops. Each leaves the tokens where they were if its result has the same token axes.
_TOKENWISE = frozenset({
    *CASTS, "__getitem__", "addmm", "amax", "cat", "chunk", "concat", "detach", "dropout", "expand", "expand_as",
    "gelu", "item", "layer_norm", "linear", "mean", "movedim", "norm", "linalg_norm", "permute",
    "repeat_interleave", "rms_norm", "split", "split_with_sizes", "squeeze", "stack", "sum", "transpose", "unbind",
    "unsqueeze", "var", "__rsub__", "__rtruediv__", "__rdiv__", "__invert__", "bool", "masked_fill", "zeros_like",
    "gated_rms_norm", "quantize_input",
})  # fmt: skip
# Each works along one axis, which must be the last. The numbers are the positions of `dim`.
_ALONG_AN_AXIS = {"softmax": 1, "topk": 2, "gather": 1, "scatter": 1}
_RESHAPES = frozenset({"flatten", "reshape", "reshape_as", "unflatten"})


class TokenAxes(NamedTuple):
    """The places of a call's tokens: its inputs of shape [batch or 1, length, ...], and its dynamic sizes."""

    inputs: Sequence[int]
    batch: int | None  # None for a batch of one
    length: int
    num_sizes: int
    widest: int  # the most values of one token that any tensor holds
    has_masks: bool  # each attention takes its mask from an argument, and each recurrence its starts
    routers: int  # how many of the outputs, the last ones, are router logits

    def sizes(self, given: Sequence[int], batch: int, length: int) -> list[int]:
        return [length if at == self.length else batch if at == self.batch else n for at, n in enumerate(given)]


def token_axes(program: Program, sizes: Sizes, shares_kv: bool = False, routers: int = 0) -> TokenAxes | str:
    """Returns the token axes of a trace, or why its tokens must stay in place.

    With `shares_kv`, any outputs between the first and the router logits are keys and values for later layers.
    """
    first, primes = program.inputs[0], sizes.primes
    if not first.is_tensor or first.ndim != 3 or first.shape[1] not in primes or first.shape[0] == first.shape[1]:
        return "its batch size and its length cannot be told apart"
    batch, length, _ = first.shape
    axes = _Axes(batch, length, sizes)
    read = {at: x for at, x in enumerate(program.inputs) if _is_computed_with(x) and axes.is_dynamic(x)}
    if any(x.shape[:2] not in ((batch, length), (1, length)) or axes.of(x) is None for x in read.values()):
        return "an argument does not have its tokens in its first two axes"
    states = len(program.outputs) - routers
    has_tokens = [x.is_tensor and x.shape[:2] == (batch, length) for x in program.outputs[:states]]
    if has_tokens != [True] and not (shares_kv and all(has_tokens)):
        return "it returns more than its hidden states"
    if not all(x.is_tensor and x.shape[:-1] in ((batch * length,), (batch, length)) for x in program.outputs[states:]):
        return "its router logits do not have a row for each token"
    for node in program.nodes:
        if node.is_effect:
            if not axes.fills_a_cache(node):
                return "it does more with its cache than add keys and values"
        elif not (node.kind == "item" and node.args[0].is_effect) and not axes.keeps_tokens(node):
            return f"its {node.kind or 'forward'} may mix tokens"
    tensors = [x for x in (first, *program.nodes) if x.is_tensor and axes.is_dynamic(x)]
    return TokenAxes(
        list(read),
        None if batch == 1 else primes.index(batch),
        primes.index(length),
        len(primes),
        max(x.shape.numel() // (batch * length) for x in tensors),
        all(isinstance(node.args[4], list) for node in program.nodes if node.kind == "attention")
        and all(any(map(_is_starts, node.reads)) for node in program.nodes if node.kind == "recurrent"),
        routers,
    )


def for_an_empty_cache(program: Program) -> Program:
    """Returns a program which computes with the new keys and values, and writes them to the cache last."""
    program = program.copy()
    effects = [node for node in program.nodes if node.is_effect]
    items = [item for node in effects for item in node.readers]
    for item in items:
        effect, index = item.args
        for reader in item.replace_all_uses_with(effect.args[2 + index]):
            reader.note(is_eager=False)  # type: ignore[attr-defined]
    return program._replace(
        nodes=[*(node for node in program.nodes if node not in (*effects, *items)), *effects]
    ).copy()


class _Axes(NamedTuple):
    batch: int
    length: int
    sizes: Sizes

    def is_dynamic(self, x: Value) -> bool:
        return any(map(self.sizes.is_dynamic, x.shape))

    def of(self, x: Value) -> int | None:
        """Returns the axis of the length, if the dynamic axes are a leading batch and one length, or those as one."""
        dynamic = {axis: n for axis, n in enumerate(x.shape) if self.sizes.is_dynamic(n)}
        if dynamic == {0: self.batch * self.length}:
            return 0 if x.ndim > 1 else None
        if dynamic.get(0) == self.batch:
            del dynamic[0]
        axis = next(iter(dynamic), None)
        # Ops along the last axis would mix tokens there, which only positions of shape [batch, length] may have.
        return axis if list(dynamic.values()) == [self.length] and (axis == 1 or axis != x.ndim - 1) else None

    def fills_a_cache(self, node: Value) -> bool:
        """Returns whether the node hands keys and values to a cache, whose result only the layer computes with."""
        tensors = [x for x in node.reads[1:] if not x.is_input or _is_computed_with(x) or not x.is_tensor]
        is_update = tensors == list(dict.fromkeys(node.args[2:4]))
        has_tokens = all(x.is_tensor and x.ndim == 4 and x.shape[::2] == (self.batch, self.length) for x in tensors)
        is_passed_on = any(x.is_effect or x.op == "output" for item in node.readers for x in item.readers)
        return is_update and has_tokens and not is_passed_on

    def keeps_tokens(self, node: Value) -> bool:
        sources = [x for x in node.reads if x.is_tensor and self.is_dynamic(x)]
        if sources and node.kind in _ALONG_AN_AXIS:
            return self._avoids_tokens(node, sources)
        if not node.is_tensor:  # a size, a part of a mask, or several results that its items stand for
            return not sources or node.kind in _TOKENWISE
        if node.kind == "experts":
            return sources == list(node.args[:3]) and all(self.of(x) == 0 for x in sources)
        if node.kind == "recurrent":
            return all(x.shape[:2] == (self.batch, self.length) for x in sources)
        if node.kind == "attention":
            return len(sources) == len({*node.args[1:4]}) and node.args[5].get("position_bias") is None
        is_item = node.kind == "item" and any(x.is_tensor and self.is_dynamic(x) for x in node.args[0].reads)
        reads_sizes = not is_item and any(not x.is_tensor for x in node.reads)
        if not (sources or is_item):
            return not self.is_dynamic(node) and (node.kind == "item" or not reads_sizes)
        if (axis := self.of(node)) is None:
            return False
        if node.kind in _RESHAPES:
            before = self.of(source := node.args[0])
            return before is not None and source.shape[before + 1 :].numel() == node.shape[axis + 1 :].numel()
        if node.kind in ("__getitem__", "linear", "addmm") and len(node.reads) > 1:
            # Only one operand may have tokens, and never an index.
            return sources == [node.args[node.kind == "addmm"]] and node.kind != "__getitem__"
        is_known = node.kind in _TOKENWISE or _is_pointwise(node.kind)
        return is_known and (node.kind == "expand" or not reads_sizes) and self._keeps_batch(node, sources)

    def _avoids_tokens(self, node: Value, sources: Sequence[Value]) -> bool:
        at, first = _ALONG_AN_AXIS[node.kind], sources[0]
        axis = node.args[at] if len(node.args) > at else node.kwargs.get("dim", -1 if node.kind == "topk" else None)
        are_alike = sources == node.reads and all(x.shape[:-1] == first.shape[:-1] for x in sources)
        return are_alike and axis in (-1, first.ndim - 1) and self.of(first) not in (None, first.ndim - 1)

    def _keeps_batch(self, node: Value, sources: Sequence[Value]) -> bool:
        return node.shape[0] % self.batch == 0 or all(x.shape[0] % self.batch for x in sources)


def _is_starts(x: Value) -> bool:
    return x.is_input and x.is_tensor and x.dtype == torch.bool


def _is_computed_with(argument: Value) -> bool:
    """Returns whether an argument is a tensor with other readers than a cache, which gets it as it was given."""
    return argument.is_tensor and any(not x.is_effect or argument in x.args[2:4] for x in argument.readers)


@functools.cache
def _is_pointwise(name: str) -> bool:
    ops = getattr(torch.ops.aten, name or "?", None)
    return ops is not None and any(torch.Tag.pointwise in getattr(ops, each).tags for each in ops.overloads())
