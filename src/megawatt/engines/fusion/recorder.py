"""Watches one real call, and writes down the functions of PyTorch that it calls.

Whatever Python decided on the way is taken as fixed, so a call that reads a tensor's values is `Unrecordable`. So is
one that writes into a tensor which outlives it, and it is stopped before it does.
"""

import functools
import numbers
import threading
from collections.abc import Callable, Container, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from megawatt.engines.fusion.lookout import Lookout
from megawatt.engines.fusion.program import Program, Step, Value
from megawatt.runtime.graphs import reads_values
from megawatt.runtime.tapes.harmless import ALLOCATIONS

_PLAIN = (numbers.Number, str, slice, torch.dtype, torch.device, torch.Size, torch.memory_format, torch.layout)
# They reach past PyTorch's functions, as a kernel of someone else's must.
_OPAQUE = frozenset({
    "__array__", "__cuda_array_interface__", "__dlpack__", "__set__", "as_strided", "data_ptr", "numpy",
    "register_hook", "requires_grad_", "retain_grad", "tolist", "untyped_storage",
})  # fmt: skip
_UNFILLED = ALLOCATIONS | {"new"}
_FILLED_UNSEEN = "it reads an empty tensor, which a kernel of its own may have filled"
_OUT_OF_PLACE: dict[str, Any] = {"add_": torch.add, "sub_": torch.sub, "mul_": torch.mul, "div_": torch.div}


class Unrecordable(Exception):
    """The message is the reason given to the user."""


class _Thread(threading.local):
    records = False


this_thread = _Thread()


def record(
    function: Callable[..., Sequence[Tensor]], tensors: Sequence[Tensor], known: Container[int], keeps_layout: bool
) -> Program:
    """Of function(*tensors), which may also read the tensors whose ids are `known`. It leaves the generators alone.

    With `keeps_layout`, the outputs will have the strides that they had here.
    """
    recorder, devices = _Recorder(known), {x.device for x in tensors if x.is_cuda}
    inputs = [recorder.take(x) for x in tensors]
    this_thread.records = True
    try:
        with (
            torch.random.fork_rng(devices),
            saved_tensors_hooks(_drop, _drop),
            recorder.ops,
            recorder,
            recorder.lookout.watching(),
        ):
            results = function(*tensors)
    finally:
        this_thread.records = False
    if recorder.refusal is not None:  # the call caught it
        raise Unrecordable(recorder.refusal)
    outputs = [recorder.value_of(x) for x in results]
    if any(map(_is_unfilled, outputs)):
        raise Unrecordable(_FILLED_UNSEEN)
    if keeps_layout:
        for at, (value, x) in enumerate(zip(outputs, results, strict=True)):
            outputs[at] = Value.like(x)
            recorder.steps.append(Step(_in_order, (value, _order_of(x)), outputs=[outputs[at]], name="permute"))
    return Program(inputs, recorder.steps, outputs)


class _Recorder(TorchFunctionMode):
    def __init__(self, known: Container[int]) -> None:
        super().__init__()
        self.known, self.modes, self.ops = known, _modes(), _Ops(self.refuse)
        self.lookout = Lookout(self.refuse)
        self.steps: list[Step] = []
        self.refusal: str | None = None
        self._values: dict[Tensor, tuple[Value, int]] = WeakIdKeyDictionary()  # type: ignore[assignment]
        self._writes: dict[StorageWeakRef, int] = {}

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = reason
        raise Unrecordable(reason)

    def take(self, x: Tensor, held: bool = False) -> Value:
        self._require_plain(x)
        self.ops.foreign.add(_memory(x))
        return self._bind(x, Value.like(x, held=x if held else None))

    def value_of(self, x: Tensor) -> Value:
        if x not in self._values:
            if id(x) not in self.known:
                self.refuse("it reads a tensor that is neither an argument nor a part of the module")
            return self.take(x, held=True)
        value, writes = self._values[x]
        if writes != self._writes.get(_memory(x), 0):
            self.refuse("it writes into a tensor, and reads that through another view")
        return value

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self.lookout.watching(False):  # a step is repeated whole, whatever it calls
            return self._step(function, args, kwargs or {})

    def _step(self, function: Any, args: Any, kwargs: Any) -> Any:
        name = _name_of(function)
        if name in _OPAQUE or kwargs.get("out") is not None or (name == "batch_norm" and kwargs.get("training")):
            self.refuse(f"it uses {name}")
        if name == "_set_grad_enabled":
            return function(*args)
        given, named = self._symbolic(args), self._symbolic(kwargs)
        result, written, is_random = self.ops.run(function, args, kwargs)
        results = result if isinstance(result, tuple | list) else [result]
        if not written and not any(isinstance(x, Tensor) for x in results):
            return result
        if _modes() != self.modes or torch._C._autograd._top_saved_tensors_default_hooks(False)[0] is not _drop:
            self.refuse("it checkpoints, or switches autocast or gradients")
        if name == "scaled_dot_product_attention":
            is_random = bool(kwargs.get("dropout_p", args[4] if len(args) > 4 else 0))
        step = Step(function, given, named, name=name, is_random=is_random)
        if any(map(_is_unfilled, step.reads[bool(written) :])):
            self.refuse(_FILLED_UNSEEN)
        if written:
            self._add_write(step, args[0], written)
        elif args and result is args[0]:
            return result
        elif _changes_nothing(step, result):
            self._bind(result, given[0])
        else:
            self._add(_for_any_layout(step, args[0] if args else None), results)
        return result

    def _add(self, step: Step, results: Sequence[Any]) -> None:
        outputs = [Value.like(x, step=step) if isinstance(x, Tensor) else None for x in results]
        for x, value in zip(results, outputs, strict=True):
            if value is not None:
                self._require_plain(x)
                self._bind(x, value)
        step.outputs = outputs
        self.steps.append(step)

    def _add_write(self, step: Step, target: Any, written: set[StorageWeakRef]) -> None:
        """From here on the target stands for a new value, and its other views for none."""
        if not isinstance(target, Tensor) or written != {_memory(target)}:
            self.refuse(f"it writes into several tensors with {step.name}")
        self._writes[_memory(target)] = self._writes.get(_memory(target), 0) + 1
        if step.name in _OUT_OF_PLACE and all(value.dtype == target.dtype for value in step.reads):
            step.function, step.name = _OUT_OF_PLACE[step.name], step.name[:-1]
        elif step.kwargs.get("inplace"):
            step.kwargs["inplace"] = False
        else:
            step.function, step.name = functools.partial(_on_a_copy, step.function), ""
        self._add(step, [target])

    def _bind(self, x: Tensor, value: Value) -> Value:
        self._values[x] = value, self._writes.get(_memory(x), 0)
        return value

    def _require_plain(self, x: Tensor) -> None:
        if type(x) not in (Tensor, torch.nn.Parameter) or x.layout != torch.strided or x.is_nested or x.is_meta:
            self.refuse("a tensor is sharded, quantised, offloaded or not dense")

    def _symbolic(self, tree: Any) -> Any:
        if isinstance(tree, Tensor):
            return self.value_of(tree)
        if type(tree) in (tuple, list):
            return type(tree)(map(self._symbolic, tree))
        if type(tree) is dict:
            return {key: self._symbolic(item) for key, item in tree.items()}
        if isinstance(tree, slice) and any(isinstance(end, Tensor) for end in (tree.start, tree.stop, tree.step)):
            self.refuse("it slices by the value of a tensor")
        if not (tree is None or tree is ... or isinstance(tree, _PLAIN)):
            self.refuse(f"it passes a {type(tree).__name__} to PyTorch")
        return tree


class _Ops(TorchDispatchMode):
    """Sees what a function does, one level down."""

    def __init__(self, refuse: Callable[[str], NoReturn]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.refuse, self.foreign = refuse, set[StorageWeakRef]()
        self._written: set[StorageWeakRef] | None = None  # while a function runs

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import the compiler

    def run(self, function: Any, args: Any, kwargs: Any) -> tuple[Any, set[StorageWeakRef], bool]:
        """Its result, the memory of its arguments that it wrote into, and whether it drew random numbers."""
        written, self._is_random = set[StorageWeakRef](), False
        self._written = written
        try:
            result = function(*args, **kwargs)
        finally:
            self._written = None
        return result, written and written & _memories([*args, *kwargs.values()]), self._is_random

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, composite = kwargs or {}, torch._C.DispatchKey.CompositeImplicitAutograd
        if self._written is None:
            self.refuse("it runs code of its own outside PyTorch's functions")
        # In inference mode, ops that are made of others arrive whole.
        if torch.is_inference_mode_enabled() and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), composite):
            with self:
                return op._op_dk(composite, *args, **kwargs)
        if reads_values(op, args):
            self.refuse(f"it depends on the values in a tensor, through {op.overloadpacket.__name__}")
        if op._schema.is_mutable:
            given = dict(zip((formal.name for formal in op._schema.arguments), args, strict=False)) | kwargs
            targets = _memories([given.get(formal.name) for formal in op._schema.arguments if formal.is_write])
            if not targets.isdisjoint(self.foreign):
                self.refuse("it writes into an argument or a part of the module")
            self._written |= targets
        self._is_random |= torch.Tag.nondeterministic_seeded in op.tags
        return op(*args, **kwargs)


def _is_unfilled(value: Value) -> bool:
    return value.step is not None and value.step.name in _UNFILLED and value.shape.numel() > 0


def _changes_nothing(step: Step, result: Any) -> bool:
    if step.name in ("mul", "div") and len(step.args) == 2 and not step.kwargs:
        return isinstance(step.args[0], Value) and step.args[0].dtype == result.dtype and bool(step.args[1] == 1)
    return step.name == "contiguous"


def _for_any_layout(step: Step, first: Any) -> Step:
    reinterprets = step.name in ("view", "view_as_complex") and not any(
        isinstance(arg, int | tuple | list) for arg in (*step.args, *step.kwargs.values())
    )
    if reinterprets or (step.is_random and step.name.endswith("_like")):  # a draw fills memory in its order
        step.function, step.name = functools.partial(_in_its_order, step.function, _order_of(first)), ""
    elif step.name in ("view", "view_as"):
        step.name = step.name.replace("view", "reshape")
        step.function, step.args, step.kwargs = getattr(Tensor, step.name), (*step.args, *step.kwargs.values()), {}
    return step


def _order_of(x: Tensor) -> list[int]:
    """Its axes, from the outermost in memory."""
    return list(range(x.ndim)) if x.is_contiguous() else sorted(range(x.ndim), key=x.stride, reverse=True)


def _in_order(x: Tensor, order: list[int]) -> Tensor:
    return x.permute(order).contiguous().movedim(tuple(range(x.ndim)), tuple(order))


def _in_its_order(function: Callable[..., Any], order: list[int], x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return function(_in_order(x, order), *args, **kwargs)


def _on_a_copy(function: Callable[..., Any], target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    function(copy := target.clone(), *args, **kwargs)
    return copy


def _name_of(function: Any) -> str:
    """Empty for a function that is not PyTorch's own, whatever it is called."""
    if isinstance(function, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
        return ""
    if not (getattr(function, "__module__", None) or "torch").startswith("torch"):
        return ""
    name: str = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name == "__get__" else name


def _memory(x: Tensor) -> StorageWeakRef:
    return StorageWeakRef(x.untyped_storage())


def _memories(arguments: Sequence[Any]) -> set[StorageWeakRef]:
    flat = (x for each in arguments for x in (each if isinstance(each, tuple | list) else [each]))
    return {_memory(x) for x in flat if isinstance(x, Tensor)}


def _modes() -> tuple[Any, ...]:
    casts = (torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in ("cpu", "cuda"))
    return torch.is_grad_enabled(), *casts


def _drop(_: Any) -> Any:
    """Nothing is saved for a backward that never comes."""
    return None
