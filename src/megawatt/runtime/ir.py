"""The IR: a torch.fx graph whose nodes carry tensor metadata, and its compilation into straight-line Python.

A trace of a module holds PyTorch's functions. A launch plan holds allocations, kernel launches and ATen ops.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.node import map_arg

# The functions whose result may share its first argument's memory.
VIEWS = frozenset({
    "T", "__getitem__", "broadcast_to", "chunk", "data", "detach", "expand", "expand_as", "flatten", "mT", "movedim",
    "narrow", "permute", "reshape", "reshape_as", "select", "split", "split_with_sizes", "squeeze", "t", "transpose",
    "unbind", "unflatten", "unsqueeze", "view",
})  # fmt: skip
_TENSOR_METADATA = ("shape", "dtype", "device", "requires_grad")
_COPIED_METADATA = frozenset({
    *_TENSOR_METADATA, "kind", "is_tensor", "strides", "is_random", "is_effect", "is_eager", "scope", "line",
    "constant",
})  # fmt: skip


class Value(fx.Node):
    """A node and its result. A function with multiple results has one "item" node for each."""

    kind = ""  # the name of the PyTorch function, which fusion rules match on
    is_tensor = False
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    strides: tuple[int, ...]  # in a launch plan
    is_random = False
    is_effect = False  # it writes to something that outlives the call
    is_eager = False  # no launch plan can hold it
    scope: tuple[Any, ...] = ()  # the patches whose modules were running
    line = ""  # of the model's code, as "file.py:12"
    constant: Any = None  # the tensor, for a held value that is the same in every call
    target: Any
    args: Any
    kwargs: Any

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def reads(self) -> list["Value"]:
        return self.all_input_nodes  # type: ignore[return-value]

    @property
    def readers(self) -> list["Value"]:
        return list(self.users)  # type: ignore[arg-type]

    @property
    def is_input(self) -> bool:
        return self.op == "placeholder"

    @property
    def base(self) -> "Value":
        """Returns the value whose memory this one may share."""
        producer = self.args[0] if self.kind == "item" else self
        return producer.reads[0].base if producer.kind in VIEWS else self

    def note(self, **metadata: Any) -> "Value":
        vars(self).update(metadata)
        return self

    def describe(self, like: Any) -> "Value":
        """Copies the shape, dtype, device and requires_grad of a tensor or of another value, if one is given."""
        metadata = {} if like is None else {name: getattr(like, name) for name in _TENSOR_METADATA}
        return self.note(**metadata, is_tensor=self.is_tensor or like is not None)

    def bind_arguments(self, **defaults: Any) -> tuple[Any, ...]:
        """Returns the arguments, given all parameters in order. Raises KeyError for one that is not among them."""
        given = dict(zip(defaults, self.args, strict=False)) | dict(self.kwargs)
        if len(self.args) > len(defaults) or given.keys() - defaults.keys():
            raise KeyError(self.kind)
        return tuple((defaults | given).values())


class Graph(fx.Graph):
    def input(self, like: Any = None, **metadata: Any) -> Value:
        return self._value(self.create_node("placeholder", "input", name="v"), like, metadata)

    def call(
        self, function: Any, args: Sequence[Any] = (), kwargs: Any = None, like: Any = None, **metadata: Any
    ) -> Value:
        """Adds a node. `like` is a tensor or a value that describes its result."""
        return self._value(self.create_node("call_function", function, tuple(args), kwargs, "v"), like, metadata)

    def item(self, source: Value, index: int, like: Any, **metadata: Any) -> Value:
        return self.call(operator.getitem, (source, index), like=like, kind="item", **metadata)

    def copy_of(self, value: Value, copies: Mapping[Value, Value] | None) -> Value:
        """Copies a node of another graph, reading `copies` of its arguments. Without any, it becomes an input."""
        metadata = {name: item for name, item in vars(value).items() if name in _COPIED_METADATA}
        if copies is None:
            return self.input(**metadata | {"kind": "", "is_random": False})
        return self.call(value.target, *substituted((value.args, value.kwargs), copies), **metadata)

    def _value(self, node: Any, like: Any, metadata: dict[str, Any]) -> Value:
        object.__setattr__(node, "__class__", Value)
        return Value.note(node, **metadata).describe(like)


def substituted(tree: Any, copies: Mapping[Any, Any]) -> Any:
    return map_arg(tree, lambda value: copies.get(value, value))


def values_in(tree: Any) -> list[Value]:
    found: list[Any] = []
    map_arg(tree, found.append)
    return found


def upstream(values: Iterable[Value], given: Iterable[Value] = ()) -> set[Value]:
    """Returns the values and all that they are computed from, stopping at inputs and at those `given`."""
    stops, found, pending = set(given), set[Value](), list(values)
    while pending:
        if not ((value := pending.pop()).is_input or value in found or value in stops):
            found.add(value)
            pending += value.reads
    return found


class Program(NamedTuple):
    """Part of a graph, in the order in which it runs. It is called with the held tensors and then the inputs."""

    held: Sequence[Value]  # weights and constants
    inputs: Sequence[Value]
    nodes: Sequence[Value]
    outputs: Sequence[Any]

    def between(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> "Program":
        """Returns the nodes that lead from some values to others, each after all that it reads, and else in order."""
        # An unused random op still advances the generator.
        kept = [node for node in self.nodes if node.is_random or node.is_effect] if outputs is self.outputs else []
        needed, ordered = upstream([*outputs, *kept], inputs), dict[Value, None]()

        def place(node: Value) -> None:
            if node in needed and node not in ordered:
                for value in node.reads:
                    place(value)
                ordered[node] = None
                ordered.update((item, None) for item in node.readers if item.kind == "item" and item in needed)

        for node in self.nodes:
            place(node)
        return Program(self.held, inputs, list(ordered), outputs)

    def downstream(self, sources: Iterable[Value]) -> set[Value]:
        """Returns `sources`, the nodes that are random or have effects, and all that depends on any of them."""
        found = set(sources)
        for node in self.nodes:
            if node.is_random or node.is_effect or not found.isdisjoint(node.reads):
                found.add(node)
        return found

    def live_into(self, later: set[Value]) -> list[Value]:
        """Returns the values that `later` and the outputs read from the other nodes, except forms of held tensors."""
        reads = [value for node in self.nodes if node in later for value in node.reads]
        varying, held = self.downstream(self.inputs), set(self.held)
        made = dict.fromkeys(value for value in (*reads, *self.outputs) if not value.is_input and value not in later)
        return [x for x in made if x in varying or (x.base not in held and x.base.kind != "dequantize")]

    def copy(self) -> "Program":
        """Returns the same program in a graph of its own, which ends in an output node."""
        graph = Graph()
        copies = {value: graph.copy_of(value, None) for value in (*self.held, *self.inputs)}
        for node in self.nodes:
            copies[node] = graph.copy_of(node, copies)
        copied = Program._make([copies[value] for value in part] for part in self)
        graph._value(graph.output(tuple(copied.outputs)), None, {})
        return copied

    def last_uses(self) -> dict[Value, list[Value]]:
        """Returns, for each node, the values that nothing needs after it."""
        last = {value: node for node in self.nodes for value in (*node.reads, node)}
        map_arg(tuple(self.outputs), lambda value: last.pop(value, None))  # type: ignore[call-overload]
        dead: dict[Value, list[Value]] = {node: [] for node in self.nodes}
        for value, node in last.items():
            dead[node].append(value)
        return dead

    def compile(self) -> Callable[..., tuple[Any, ...]]:
        """Returns a Python function that makes the calls, and frees each tensor after its last use.

        Constants are closure variables, so programs that differ only in them share one code object.
        """
        parameters = (*self.held, *self.inputs)
        names, constants = {value: f"v{index}" for index, value in enumerate((*parameters, *self.nodes))}, []

        def source_of(item: Any) -> str:
            if isinstance(item, Value):
                return names[item]
            if isinstance(item, tuple | list | dict | slice) and values_in(item):
                if isinstance(item, dict):
                    return "{" + "".join(f"{source_of(key)}: {source_of(each)}, " for key, each in item.items()) + "}"
                parts = ", ".join(
                    map(source_of, (item.start, item.stop, item.step) if isinstance(item, slice) else item)
                )
                if isinstance(item, slice) or hasattr(item, "_fields"):
                    return f"{source_of(type(item))}({parts})"
                return f"[{parts}]" if isinstance(item, list) else f"({parts},)"
            constants.append(item)
            return f"c{len(constants) - 1}"

        lines = []
        for node, dead in self.last_uses().items():
            arguments = *map(source_of, node.args), *(f"{name}={source_of(each)}" for name, each in node.kwargs.items())
            lines.append(f"{names[node]} = {source_of(node.target)}({', '.join(arguments)})")
            lines += [f"del {', '.join(map(names.__getitem__, dead))}"] * bool(dead)
        lines.append(f"return ({''.join(f'{source_of(output)}, ' for output in self.outputs)})")
        return function_of("\n  ".join(lines), len(parameters), constants)


def function_of(body: str, parameters: int, constants: Sequence[Any]) -> Callable[..., Any]:
    """Returns a function whose parameters are v0, v1 and so on, and whose closure holds c0, c1 and so on."""
    return _compile_factory(len(constants), parameters, body)(*constants)


@functools.lru_cache(1024)
def _compile_factory(constants: int, parameters: int, body: str) -> Callable[..., Callable[..., tuple[Any, ...]]]:
    outer, inner = (
        ", ".join(f"{letter}{index}" for index in range(n)) for letter, n in (("c", constants), ("v", parameters))
    )
    scope: dict[str, Any] = {"__name__": __name__}
    exec(compile(f"def make({outer}):\n def run({inner}):\n  {body}\n return run", "<megawatt>", "exec"), scope)
    return scope["make"]  # type: ignore[no-any-return]
