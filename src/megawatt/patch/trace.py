"""Runs a module's own forward on symbols, to learn exactly what it does with its children.

Anything that a symbol cannot answer, such as a branch on a value, ends the trace with a Mismatch. What is left is
a straight line of steps, which can be matched against a pattern, and replayed with some of them fused.
"""

import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn

from megawatt.patch.base import Mismatch, stand_in

_SCALARS = (bool, int, float, str, type(None))
_SETTINGS = frozenset((*_SCALARS, types.FunctionType, types.BuiltinFunctionType))


@dataclass(frozen=True)
class Ref:
    """The result of an earlier step."""

    index: int


class Step(NamedTuple):
    kind: str  # "input", "child", "function", "method" or "attribute"
    target: Any  # an argument's position or name, a child's dotted name, a function, or an attribute's name
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = {}

    @property
    def name(self) -> str:
        return str(getattr(self.target, "__name__", self.target))

    def is_function(self, *functions: Callable[..., Any]) -> bool:
        return self.kind == "function" and self.target in functions

    def is_sum(self) -> bool:
        return self.is_function(operator.add) and all(type(arg) is Ref for arg in self.args)

    def sole_input(self) -> int | None:
        """The step whose result is its only positional argument."""
        return self.args[0].index if len(self.args) == 1 and isinstance(self.args[0], Ref) else None


class Fusion(NamedTuple):
    """Runs in the place of the last of its steps, and fills in the values that later steps need.

    If it cannot take the values that it finds, it returns False, and its steps run there one by one.
    """

    steps: tuple[int, ...]
    run: Callable[[nn.Module, list[Any]], bool]


@dataclass
class Program:
    steps: list[Step] = field(default_factory=list)
    output: Any = None

    def users(self, index: int) -> list[int]:
        """The steps that take a result. -1 stands for the output."""
        takers = [(at, (step.args, dict(step.kwargs))) for at, step in enumerate(self.steps)] + [(-1, self.output)]
        return [at for at, arguments in takers if Ref(index) in _leaves(arguments)]

    def sole_user(self, index: int) -> int | None:
        users = self.users(index)
        return users[0] if len(users) == 1 and users[0] >= 0 else None

    def replay(
        self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], fusions: Sequence[Fusion]
    ) -> Any:
        values: list[Any] = [None] * len(self.steps)
        fused = {index: fusion for fusion in fusions for index in fusion.steps}

        def resolve(leaf: Any) -> Any:
            return values[leaf.index] if type(leaf) is Ref else leaf

        def take(index: int) -> None:
            kind, target, step_args, step_kwargs = self.steps[index]
            if kind == "input":
                values[index] = args[target] if type(target) is int else kwargs[target]
                return
            given = _map(resolve, step_args)
            if kind == "method":
                function, given = getattr(given[0], target), given[1:]
            else:
                function = part(module, target) if kind == "child" else target
            values[index] = function(*given, **_map(resolve, step_kwargs))

        for index in range(len(self.steps)):
            if index not in fused:
                take(index)
            elif index == fused[index].steps[-1] and not fused[index].run(module, values):
                for step in fused[index].steps:
                    take(step)
        return _map(resolve, self.output)


def part(module: Any, name: str) -> Any:
    for child in name.split("."):
        module = module._modules.get(child)
    return module


def trace(
    module: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    stubs: Sequence[str] = (),
    absent: Sequence[str] = (),
    inlined: Sequence[str] = (),
    lenient: bool = False,
) -> Program:
    """Arguments that are None or bool are passed as they are, and all others as symbols.

    `stubs` names attributes to treat as children, and `absent` those that are None on a symbol. The forwards of
    `inlined` children are followed too. A `lenient` trace may look into its children and
    ask a symbol's type; it can be inspected, and not replayed.
    """
    recorder = _Recorder(lenient, absent)
    double = _recording(module, recorder, "")
    vars(double).update({name: _Child(recorder, name) for name in stubs})
    doubles = [double, *(_recording(part(module, name), recorder, f"{name}.") for name in inlined)]
    for name, inner in zip(inlined, doubles[1:], strict=True):
        double._modules[name] = _Child(recorder, name, inner)  # type: ignore[assignment]
    before = list(map(_state, doubles))

    def given(key: int | str, value: Any) -> Any:
        return value if is_flag(value) else recorder.add("input", key)

    try:
        output = type(module).forward(
            double, *(given(*pair) for pair in enumerate(args)), **{key: given(key, kwargs[key]) for key in kwargs}
        )
        recorder.program.output = _map(recorder.plain, dict(output) if lenient and isinstance(output, dict) else output)
    except Mismatch:
        raise
    except Exception as error:
        raise Mismatch(f"its forward does more than call its parts ({type(error).__name__}: {error})") from error
    if list(map(_state, doubles)) != before:
        raise Mismatch("its forward changes the module")
    return recorder.program


def _recording(module: nn.Module, recorder: "_Recorder", prefix: str) -> nn.Module:
    double = stand_in(module)
    children = {name: child and _Child(recorder, prefix + name) for name, child in _children(module)}
    vars(double).update(_parameters={}, _buffers={}, _modules=children)
    return double


def is_flag(value: Any) -> bool:
    return value is None or value is True or value is False


def required_arguments(module: nn.Module) -> list[str]:
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return [p.name for p in parameters if p.default is p.empty and p.kind in positional]


def settings(module: nn.Module) -> tuple[Any, ...]:
    """The plain values that a trace may have read, and so depends on. `training` is one."""
    own = module.__dict__
    config = getattr(own.get("config"), "__dict__", {})
    return *[v for v in own.values() if type(v) in _SETTINGS], *[v for v in config.values() if type(v) in _SCALARS]


def pair(values: Any) -> tuple[Any, Any]:
    first, second = values
    return first, second


class _Recorder:
    def __init__(self, lenient: bool, absent: Sequence[str]) -> None:
        self.program, self.lenient, self.absent, self.modes = Program(), lenient, absent, modes()

    def add(self, kind: str, target: Any, *args: Any, **kwargs: Any) -> "_Symbol":
        if modes() != self.modes and not self.lenient:
            raise Mismatch("its forward switches autocast or gradients")
        self.program.steps.append(Step(kind, target, _map(self.plain, args), _map(self.plain, kwargs)))
        return _Symbol(self, len(self.program.steps) - 1)

    def plain(self, leaf: Any) -> Any:
        if type(leaf) is _Symbol:
            return Ref(leaf._index)
        if type(leaf) in (*_SCALARS, slice, torch.dtype, type(...)) or self.lenient:
            return leaf
        raise Mismatch(f"its forward passes on a {type(leaf).__name__} of its own")


def _binary(function: Callable[[Any, Any], Any], *, reflected: bool = False) -> Callable[["_Symbol", Any], "_Symbol"]:
    return lambda self, other: self._recorder.add(
        "function", function, *((other, self) if reflected else (self, other))
    )


class _Symbol:
    __slots__ = ("_index", "_recorder")

    def __init__(self, recorder: _Recorder, index: int) -> None:
        self._recorder, self._index = recorder, index

    __add__, __radd__ = _binary(operator.add), _binary(operator.add, reflected=True)
    __mul__, __rmul__ = _binary(operator.mul), _binary(operator.mul, reflected=True)
    __truediv__, __getitem__ = _binary(operator.truediv), _binary(operator.getitem)

    def _refuse(self, *_: Any) -> NoReturn:
        raise Mismatch("its forward branches on a value, or changes one in place")

    __bool__ = __eq__ = __ne__ = __len__ = __contains__ = __iadd__ = __imul__ = __itruediv__ = _refuse

    def __iter__(self) -> Iterator["_Symbol"]:
        both = self._recorder.add("function", pair, self)
        return iter((both[0], both[1]))

    def __getattr__(self, name: str) -> "_Symbol | None":
        if name.startswith("__"):
            raise AttributeError(name)
        return None if name in self._recorder.absent else self._recorder.add("attribute", name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> "_Symbol":
        """Turns the attribute that was just taken into a method call."""
        steps = self._recorder.program.steps
        if steps[self._index].kind != "attribute":
            self._refuse()
        _, name, (owner,), _ = steps[self._index]
        steps[self._index] = Step("function", bool)  # an idle step, since later ones may already count on its place
        return self._recorder.add("method", name, _Symbol(self._recorder, owner.index), *args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # isinstance asks this. So does PyTorch's argument parser, whose question decides no branch.
        if not self._recorder.lenient and "isinstance" in sys._getframe(1).f_code.co_names:
            raise Mismatch("its forward branches on the type of a value")
        return _Symbol

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> "_Symbol":
        symbol = next(leaf for leaf in _leaves((args, kwargs)) if type(leaf) is _Symbol)
        return symbol._recorder.add("function", function, *args, **kwargs or {})


class _Child:
    def __init__(self, recorder: _Recorder, name: str, inner: nn.Module | None = None) -> None:
        self._recorder, self._name, self._inner = recorder, name, inner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._inner is not None:
            return type(self._inner).forward(self._inner, *args, **kwargs)
        return self._recorder.add("child", self._name, *args, **kwargs)

    def __getattr__(self, name: str) -> "_Child":
        if not self._recorder.lenient:
            raise Mismatch(f"its forward reads {self._name}.{name}")
        return _Child(self._recorder, f"{self._name}.{name}")


def _children(module: nn.Module) -> list[tuple[str, bool | None]]:
    return [(name, None if child is None else True) for name, child in module._modules.items()]


def modes() -> tuple[bool, ...]:
    """A forward that switches one of these shows it only in a trace that began with it the other way."""
    return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")


def _state(module: nn.Module) -> dict[str, Any]:
    def summary(value: Any) -> Any:
        return len(value) if type(value) in (dict, list, set) else value if type(value) in _SCALARS else id(value)

    return {name: summary(value) for name, value in vars(module).items()}


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind([_map(function, item) for item in tree])
    return {key: _map(function, item) for key, item in tree.items()} if kind is dict else function(tree)


def _leaves(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    _map(leaves.append, tree)
    return leaves
