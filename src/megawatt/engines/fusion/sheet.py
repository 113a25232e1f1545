"""A program laid open, so that rules can follow its values and put one step in the place of several."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from megawatt.engines.fusion.program import Program, Step, Value, upstream

_ACTIVATIONS = ("silu", "mish", "relu", "gelu")
_RESHAPES = ("__getitem__", "unsqueeze", "squeeze", "reshape")


class Sheet:
    def __init__(self, program: Program, precision: str | None) -> None:
        self._program, self.precision = program, precision
        self.places = {step: at for at, step in enumerate(program.steps)}
        self.users: dict[Value, list[Step]] = defaultdict(list)
        for step in (*program.steps, Step(tuple, tuple(program.outputs))):
            for value in step.reads:
                self.users[value].append(step)

    def finished(self) -> Program:
        program = self._program._replace(steps=sorted(self.places, key=self.places.__getitem__))
        return program.between(program.inputs, program.outputs)

    def maker(self, value: Any, *names: str) -> Step | None:
        """The step that made a value for one user alone, if it has one of the names."""
        step = value.step if isinstance(value, Value) and len(self.users[value]) == 1 else None
        return step if step in self.places and step.name in names else None

    def user(self, value: Value, *names: str) -> Step | None:
        """The only step that reads a value, if it has one of the names."""
        users = self.users[value]
        return users[0] if len(users) == 1 and users[0].name in names else None

    def fuse(self, old: Sequence[Step], function: Callable[..., Any], *args: Any, outputs: Sequence[Value]) -> None:
        """Unless an argument comes from one of the outputs."""
        reads = Step(function, args).reads
        if len(outputs) > 1 and not upstream(reads).isdisjoint(old):
            return
        new = Step(function, args, outputs=outputs, is_random=any(step.is_random for step in old))
        self.places[new] = max(self.places.pop(step) for step in old)
        for step in old:
            for value in step.reads:
                self.users[value].remove(step)
        for value in reads:
            self.users[value].append(new)


class Chain:
    """Follows a value through the steps that alone read it. Each method that finds its step takes it in."""

    def __init__(self, sheet: Sheet, first: Step) -> None:
        self.sheet, self.steps, self.end = sheet, [first], first.out

    def take(self, step: Step) -> None:
        self.steps.append(step)
        self.end = step.out

    def operand(self, name: str, fits: Callable[[Any], bool]) -> Any:
        """The other operand of a sum or a product that leaves the value's shape as it is."""
        step = self.sheet.user(self.end, name)
        if step is None or step.kwargs or len(step.args) != 2 or step.out.shape != self.end.shape:
            return None
        other = step.args[step.args[0] is self.end]
        if (name == "div" and step.args[0] is not self.end) or not fits(other):
            return None
        self.take(step)
        return other

    def is_twin(self, other: Any) -> bool:
        return is_float(other, self.end) and (other.shape, other.dtype) == (self.end.shape, self.end.dtype)

    def activation(self) -> str | None:
        step = self.sheet.user(self.end, *_ACTIVATIONS)
        if step is None:
            return None
        self.take(step)
        return activation_of(step)

    def reshapes(self) -> None:
        """Those that only add or drop an axis of one, after the channels."""
        while (step := self.sheet.user(self.end, *_RESHAPES)) is not None and _only_reshapes(step):
            self.take(step)


def before_reshapes(sheet: Sheet, value: Value, taken: list[Step]) -> Value:
    while (step := sheet.maker(value, *_RESHAPES)) is not None and _only_reshapes(step):
        taken.append(step)
        value = step.args[0]
    return value


def activation_of(step: Step) -> str:
    return "gelu_tanh" if step.kwargs.get("approximate") == "tanh" else step.name


def is_float(value: Any, beside: Value) -> bool:
    """And one that our kernels take."""
    plain = isinstance(value, Value) and value.dtype.is_floating_point and value.dtype.itemsize in (2, 4)
    return plain and value.device == beside.device


def _only_reshapes(step: Step) -> bool:
    if len(step.reads) != 1 or (step.name == "__getitem__" and "[" in repr(step.args[1])):  # a list may reorder
        return False
    before, after = step.reads[0].shape, step.out.shape
    return before[:2] == after[:2] and [n for n in before if n != 1] == [n for n in after if n != 1]
