"""Lets rules follow a program's values, and put one node in the place of several."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from megawatt.runtime.ir import VIEWS, Graph, Program, Value

ACTIVATIONS = ("silu", "mish", "relu", "relu2", "gelu")
CASTS = ("to", "float", "half", "bfloat16", "type_as", "type")
_RESHAPES = ("__getitem__", "unsqueeze", "squeeze", "reshape")


class Options(NamedTuple):
    patterns: frozenset[str]
    precision: str | None = None
    has_dynamic_sizes: bool = False
    keeps_rng_stream: bool = False  # dropout stays PyTorch's, so that the random stream is the same with and without us
    is_hooked: bool = False  # a forward hook gets the outputs
    attention_precision: str | None = None
    is_users: bool = False  # the traced module is the user's own, whose parts may lie anywhere
    casts_weights: bool = False  # under autocast, all in one launch

    @property
    def may_be_small(self) -> bool:
        """Returns whether each fused layer should choose between PyTorch's call and ours by its input's size."""
        return self.has_dynamic_sizes or self.is_users


class Rewriter:
    def __init__(self, program: Program, options: Options) -> None:
        self._program, self.options, self.precision = program.copy(), options, options.precision
        self.graph: Graph = self._program.inputs[0].graph  # type: ignore[assignment]
        self.erased, self._held = set[Value](), set(self._program.held)
        self.pattern = ""  # of the rule that is running
        self.fused = set[tuple[str, Any]]()  # each pattern that fused something, with None and each patch around it
        # The first and last output of each node that has several. Only within these may a node precede one it reads.
        self._unordered: list[tuple[Value, Value]] = []

    def finished(self) -> Program:
        *nodes, end = (node for node in self.graph.nodes if not node.is_input)
        program = self._program._replace(nodes=nodes, outputs=list(end.args[0]))
        return program.between(program.inputs, program.outputs).copy()

    def fuse(self, outputs: Sequence[Value], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Value:
        """Replaces the outputs by one call of `function`, which gives a tuple if they are several, and returns it."""
        with self.graph.inserting_before(max(outputs)):
            node = self.graph.call(function, args, kwargs, outputs[0] if len(outputs) == 1 else None)
            if len(outputs) > 1 and self.reaches(outputs, node.reads):
                self.graph.erase_node(node)
                return node
            self._unordered += [(min(outputs), max(outputs))] * (len(outputs) > 1)
            replacements = (
                [node] if len(outputs) == 1 else [self.graph.item(node, at, x) for at, x in enumerate(outputs)]
            )
        for old, new in zip(outputs, replacements, strict=True):
            old.replace_all_uses_with(new)
        dropped = self._drop(outputs)
        for new in (node, *replacements):
            new.note(scope=outputs[0].scope)
        node.note(is_random=any(old.is_random for old in dropped))
        self.fused.update((self.pattern, patch) for old in dropped for patch in (None, *old.scope))
        return node

    def is_weight(self, value: Value) -> bool:
        """Returns whether the value is one of the module's tensors, or a view of one."""
        return value.base in self._held

    def reaches(self, sources: Sequence[Value], values: Sequence[Value | None]) -> bool:
        """Returns whether one of the values is a source, or is computed from one. It visits no earlier layer."""
        first = min(sources)
        while earlier := [start for start, end in self._unordered if start < first <= end]:
            first = min(earlier)
        seen, pending = set[Value](), list(filter(None, values))
        while pending:
            if not ((value := pending.pop()) in seen or value < first):
                seen.add(value)
                pending += value.reads
        return not seen.isdisjoint(sources)

    def insert(
        self, beside: Value, function: Callable[..., Any], *args: Any, shape: Any = None, dtype: Any = None
    ) -> Value:
        """Adds a call just before a value, or after it if it reads it. By default it has its shape and its dtype."""
        with (self.graph.inserting_after if beside in args else self.graph.inserting_before)(beside):
            new = self.graph.call(function, args, like=beside, kind=function.__name__, scope=beside.scope)
        trains = any(each.is_tensor and each.requires_grad for each in new.reads)
        return new.note(shape=torch.Size(shape or beside.shape), dtype=dtype or beside.dtype, requires_grad=trains)

    def restate(self, old: Value, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Value:
        """Replaces a value by one call of a PyTorch function, which later rules can match."""
        with self.graph.inserting_before(old):
            new = self.graph.call(function, args, kwargs, old, kind=function.__name__, scope=old.scope)
        self.replace(old, new)
        return new

    def replace(self, old: Value, new: Value) -> None:
        old.replace_all_uses_with(new)
        self._drop([old])

    def _drop(self, values: Sequence[Value]) -> list[Value]:
        """Erases the values that nothing reads, and what only they read. Returns the erased nodes."""
        dropped, pending = [], list(values)
        while pending:
            if not ((value := pending.pop()).users or value.is_input or value.is_effect or value in self.erased):
                pending += value.reads
                self.graph.erase_node(value)
                self.erased.add(value)
                dropped.append(value)
        return dropped


def single_use(value: Any, *kinds: str) -> Any:
    """Returns the value if it has one reader and one of the kinds, and else None."""
    return value if isinstance(value, Value) and value.kind in kinds and len(value.users) == 1 else None


def only_user(value: Value, *kinds: str) -> Value | None:
    """Returns the value's only reader, if that has one of the kinds."""
    return value.readers[0] if len(value.users) == 1 and value.readers[0].kind in kinds else None


def is_returned(value: Value) -> bool:
    """Returns whether the caller gets the value, or a view of it."""
    return any(x.op == "output" or (x.kind in VIEWS and is_returned(x)) for x in value.readers)


def operands(value: Any, kind: str) -> Sequence[tuple[Any, Any]]:
    """Returns the operands of a plain binary op of this kind in both orders, and nothing for any other value."""
    is_plain = isinstance(value, Value) and value.kind == kind and len(value.args) == 2 and not value.kwargs
    return (value.args, value.args[::-1]) if is_plain else ()


class Chain:
    """A cursor that follows a value through its only users. Each method that matches a node moves `end` there."""

    def __init__(self, first: Value) -> None:
        self.end = first

    def take(self, *kinds: str) -> Value | None:
        if (node := only_user(self.end, *kinds)) is None or node.args[0] is not self.end:
            return None
        self.end = node
        return node

    def operand(self, kind: str, fits: Callable[[Any], bool]) -> Any:
        """Matches an add, mul or div that keeps the value's shape, and returns its other operand."""
        node = only_user(self.end, kind)
        for own, other in operands(node, kind)[: 1 if kind == "div" else 2]:
            if node and own is self.end and other is not own and node.shape == own.shape and fits(other):
                self.end = node
                return other
        return None

    def matches_end(self, other: Any) -> bool:
        return is_float_of_shape(other, self.end) and other.dtype == self.end.dtype

    def activation(self) -> str | None:
        return None if (node := self.take(*ACTIVATIONS)) is None else activation_of(node)

    def dropout(self, options: Options) -> float:
        """Matches a dropout that we may fuse, and returns its rate, or else 0."""
        node = only_user(self.end, "dropout")
        if node is None or not (rate := dropout_of(node, options)[1]):
            return 0.0
        self.end = node
        return rate

    def casts(self) -> None:
        while (
            (node := only_user(self.end, *CASTS)) is not None and is_float(node, self.end) and node.args[0] is self.end
        ):
            self.end = node

    def reshapes(self) -> None:
        """Skips the reshapes that only add or drop an axis of size one, after the channels."""
        while (node := only_user(self.end, *_RESHAPES)) is not None and _only_reshapes(node):
            self.end = node


def before_reshapes(value: Value) -> Value:
    while single_use(value, *_RESHAPES) and _only_reshapes(value):
        value = value.args[0]
    return value


def before_widening(value: Any) -> Any:
    while is_float(value, value) and value.kind in CASTS and is_float(source := value.args[0], value):
        if source.dtype.itemsize >= value.dtype.itemsize:
            break
        value = source
    return value


def before_casts(value: Any) -> Any:
    while is_float(value, value) and value.kind in (*CASTS, "clone") and is_float(value.args[0], value):
        value = value.args[0]
    return value


def dropout_of(value: Any, options: Options, is_shared: bool = False) -> tuple[Any, float]:
    """Returns what a dropout that we may fuse reads, and its rate; or the value itself, and 0.

    It must have one reader, or two if it `is_shared`.
    """
    is_dropout = isinstance(value, Value) and value.kind == "dropout" and len(value.users) == 1 + is_shared
    if is_dropout and not options.keeps_rng_stream:
        x, rate, training, _ = value.bind_arguments(input=None, p=0.5, training=True, inplace=False)
        if training is True and isinstance(rate, float):
            return x, rate
    return value, 0.0


def activation_of(node: Value) -> str:
    return "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else node.kind


def is_float(value: Any, like: Value) -> bool:
    """Returns whether `value` is a tensor that our kernels take, on the device of `like`."""
    if not (isinstance(value, Value) and value.is_tensor):
        return False
    return value.dtype.is_floating_point and value.dtype.itemsize in (2, 4) and value.device == like.device


def is_float_of_shape(value: Any, like: Value) -> bool:
    """Returns whether `value` passes `is_float` and has the shape of `like`."""
    return is_float(value, like) and value.shape == like.shape


def _only_reshapes(node: Value) -> bool:
    if len(node.reads) != 1 or (node.kind == "__getitem__" and "[" in repr(node.args[1])):  # a list may reorder
        return False
    before, after = node.reads[0].shape, node.shape
    return before[:2] == after[:2] and [n for n in before if n != 1] == [n for n in after if n != 1]
