"""A straight line of steps. None writes into a tensor, so they may be moved, shared and given other layouts."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.runtime.tapes.tape import maker_of

# The steps whose result may share its first argument's memory.
VIEWS = frozenset({
    "T", "__getitem__", "broadcast_to", "chunk", "data", "detach", "expand", "expand_as", "flatten", "mT", "movedim",
    "narrow", "permute", "reshape", "reshape_as", "select", "split", "split_with_sizes", "squeeze", "t", "transpose",
    "unbind", "unflatten", "unsqueeze",
})  # fmt: skip


@dataclass(eq=False, repr=False)
class Value:
    """A tensor: an input, the result of `step`, or one that the program holds, such as a weight."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    step: "Step | None" = None
    held: Tensor | None = None
    is_constant: bool = False  # held, and made by the call from nothing that can change

    @classmethod
    def like(cls, x: "Tensor | Value", **fields: Any) -> "Value":
        return cls(x.shape, x.dtype, x.device, x.requires_grad, **fields)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def base(self) -> "Value":
        """The value whose memory this one may share."""
        return self.step.reads[0].base if self.step is not None and self.step.name in VIEWS else self

    @property
    def is_view_of_held(self) -> bool:
        if self.step is None:
            return self.held is not None
        return self.step.name in VIEWS and all(value.is_view_of_held for value in self.step.reads)


@dataclass(eq=False)
class Step:
    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    outputs: Sequence[Value | None] = ()
    name: str = ""  # of a function of PyTorch
    is_random: bool = False

    def __post_init__(self) -> None:
        for value in filter(None, self.outputs):
            value.step = self

    @property
    def reads(self) -> list[Value]:
        found: list[Value] = []
        maker_of((self.args, self.kwargs), lambda leaf: found.append(leaf) if isinstance(leaf, Value) else None)
        return found

    @property
    def out(self) -> Value:
        assert self.outputs[0] is not None
        return self.outputs[0]

    def bound(self, **defaults: Any) -> tuple[Any, ...]:
        """Its arguments, given all its parameters in order. One that is not among them is a KeyError."""
        given = dict(zip(defaults, self.args, strict=False)) | self.kwargs
        if len(self.args) > len(defaults) or given.keys() - defaults.keys():
            raise KeyError(self.name)
        return tuple((defaults | given).values())


class Program(NamedTuple):
    inputs: Sequence[Value]
    steps: Sequence[Step]
    outputs: Sequence[Value]

    def between(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> "Program":
        """The steps that lead from some values to others, each after all that it reads, and else in their order."""
        given = set(inputs)
        # A draw that nobody reads still moves the generator.
        needed = upstream(outputs, given) | (
            {s for s in self.steps if s.is_random} if outputs is self.outputs else set()
        )
        needed |= upstream((value for step in needed if step.is_random for value in step.reads), given)
        ordered: dict[Step, None] = {}

        def place(step: Step) -> None:
            if step not in ordered:
                for value in step.reads:
                    if value.step is not None and value not in given:
                        place(value.step)
                ordered[step] = None

        for step in self.steps:
            if step in needed:
                place(step)
        return Program(inputs, list(ordered), outputs)

    def downstream(self, sources: Iterable[Value]) -> set[Value]:
        """What changes with `sources` or by chance, and they themselves."""
        found = set(sources)
        for step in self.steps:
            if step.is_random or not found.isdisjoint(step.reads):
                found.update(filter(None, step.outputs))
        return found

    def handed_to(self, later: set[Value]) -> list[Value]:
        """What the steps that make `later` take from the other steps. A view of a weight is not worth handing over."""
        reads = [value for step in self.steps if not later.isdisjoint(step.outputs) for value in step.reads]
        made = (value for value in (*reads, *self.outputs) if value.step is not None and value not in later)
        return list(dict.fromkeys(value for value in made if not value.is_view_of_held))

    def stays_on(self, device: torch.device) -> bool:
        return all(x.device == device or x.is_constant for x in self.values())

    def values(self) -> Iterator[Value]:
        yield from (*self.inputs, *self.outputs)
        for step in self.steps:
            yield from filter(None, (*step.reads, *step.outputs))


def upstream(values: Iterable[Value], given: set[Value] | frozenset[Value] = frozenset()) -> set[Step]:
    """The steps that `values` come from."""
    found, pending = set[Step](), list(values)
    while pending:
        if (value := pending.pop()).step is not None and value.step not in found and value not in given:
            found.add(value.step)
            pending += value.step.reads
    return found


class Runner:
    """Calls a program's steps, and lets go of each tensor after its last use."""

    def __init__(self, program: Program) -> None:
        slots = {value: at for at, value in enumerate(dict.fromkeys(program.values()))}
        self._start = [*(value.held for value in slots), None]  # the last takes the results that are no values
        self._inputs, self._outputs = ([slots[value] for value in each] for each in (program.inputs, program.outputs))
        last_uses = {value: step for step in program.steps for value in filter(None, (*step.reads, *step.outputs))}
        for value in program.outputs:
            last_uses.pop(value, None)

        def leaf(value: Any) -> Any:
            return operator.itemgetter(slots[value]) if isinstance(value, Value) else None

        self._steps = [
            (
                step.function,
                maker_of((step.args, step.kwargs), leaf) or (lambda _, step=step: (step.args, step.kwargs)),
                [-1 if value is None else slots[value] for value in step.outputs],
                [slots[value] for value in filter(None, (*step.reads, *step.outputs)) if last_uses.get(value) is step],
            )
            for step in program.steps
        ]

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        slots: list[Any] = self._start.copy()
        for slot, tensor in zip(self._inputs, tensors, strict=True):
            slots[slot] = tensor
        for function, make, fills, spent in self._steps:
            args, kwargs = make(slots)
            results = function(*args, **kwargs)
            for at, slot in enumerate(fills):
                slots[slot] = results if isinstance(results, Tensor) else results[at]
            del args, kwargs, results
            for slot in spent:
                slots[slot] = None
        return [slots[slot] for slot in self._outputs]
