"""Records the PyTorch functions that one call makes, as a functional graph: no node writes into a tensor.

Whatever Python decided on the way is taken as fixed, so a call that reads a tensor's values is refused. So is one that
writes into a tensor which outlives it, and it is stopped before it does.
"""

import contextlib
import functools
import math
import numbers
import sys
import types
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from megawatt.graph.call import methods_of
from megawatt.graph.composite import composite_of
from megawatt.graph.guard import Guard
from megawatt.graph.layouts import for_any_layout
from megawatt.graph.lines import calling_line
from megawatt.graph.sharing import Labelled
from megawatt.graph.sizes import NEEDS_SIZES, Size, Sizes
from megawatt.graph.slice_writes import after_writes
from megawatt.graph.traced_ops import TracedOps
from megawatt.runtime import private
from megawatt.runtime.ir import Graph, Value, values_in
from megawatt.runtime.modes import modes
from megawatt.runtime.refusal import Refusal
from megawatt.runtime.replay import aten
from megawatt.runtime.settings import ThreadSetting

Result = TypeVar("Result", bound=Tensor | tuple[Tensor, ...])

_PLAIN = (type(None), type(...), numbers.Number, str, torch.dtype, torch.device, torch.memory_format, torch.layout)
# They reach past PyTorch's functions, as a third-party kernel must.
_UNTRACEABLE = frozenset({
    "__array__", "__cuda_array_interface__", "__dlpack__", "__format__", "__repr__", "__set__", "_assert_async",
    "as_strided", "backward", "data_ptr", "detach_", "grad", "numpy", "register_hook", "requires_grad_", "retain_grad",
    "tolist", "untyped_storage",
})  # fmt: skip
_SIZES = frozenset({"shape", "size", "numel", "nelement", "__len__", "stride", "nbytes"})
_UNFILLED = aten.ALLOCATIONS | {"new"}
FILLED_UNSEEN = "it reads an empty tensor, which a kernel of its own may have filled"
_OUT_OF_PLACE = {f"{name}_": getattr(torch, name) for name in ("add", "sub", "mul", "div", "scatter")}
_METADATA = frozenset({"device", "dim", "dtype", "is_cuda", "is_meta", "ndim", "requires_grad", "shape", "size"})
_NOT_PLAIN = "a tensor is sharded, quantised, offloaded or not dense"
active_tracer = ThreadSetting["Tracer | None"](None)
# By the name of a library's op: a function that takes the tracer and the op's arguments, and traces an equivalent.
STAND_INS: dict[str, Callable[..., Tensor]] = {}
# Each says whether a frame is the forward of an autograd.Function whose backward is what autograd would derive.
DIFFERENTIABLE: list[Callable[[types.FrameType], bool]] = []


class Opaque:
    """A placeholder for an argument or result that traced code may only pass on, or call the replayed methods of."""

    __slots__ = ("_kind", "_tracer", "_value")

    def __init__(self, tracer: "Tracer", value: Value, kind: type) -> None:
        self._tracer, self._value, self._kind = tracer, value, kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # An autograd.Function's `apply` asks this from C++, and would then read the object as a tensor.
        if issubclass(self._kind, Tensor) and "apply" in sys._getframe(1).f_code.co_names:
            self._tracer.refuse("it checkpoints, or runs an autograd.Function")
        return self._kind

    def __getattr__(self, name: str) -> Any:
        fake = (methods_of(self._kind) or {}).get(name) or self._refuse(name)
        return functools.partial(self._tracer.effect, self, name, fake)

    def _refuse(self, name: Any = "values") -> NoReturn:
        what = "cached tensor" if self._kind is Tensor else self._kind.__name__
        self._tracer.refuse(f"it reads the {name if isinstance(name, str) else 'values'} of a {what}")

    __bool__ = __len__ = __iter__ = __getitem__ = __eq__ = __hash__ = _refuse

    @classmethod
    def __torch_function__(cls, *_: Any) -> Any:
        return NotImplemented  # never called, and lets the tracer see the call


class Tracer(TorchFunctionMode):
    def __init__(self, guard: Guard, sizes: Sizes, takes_any_op: bool) -> None:
        super().__init__()
        self.graph, self.guard, self.sizes = Graph(), guard, sizes
        self.ops = TracedOps(self.refuse, guard, sizes, takes_any_op)
        self.held: dict[int, Value] = {}  # by index among the guard's tensors
        self.size_inputs = [self.graph.input() for _ in sizes.primes]
        self.prologue, self.nodes = list[Value](), list[Value]()  # the prologue works on sizes and opaque inputs
        self.scope: tuple[Any, ...] = ()
        self.visited: dict[Any, None] = {}  # all that has been in the scope
        self.refusal: str | None = None
        self.empty_layer: int | None = None  # of the KV cache, until it is updated
        self.has_empty_states = False  # the cache holds nothing for recurrent layers
        self.unshared: set[Value] = set()  # results that nothing else refers to, so that a clone of one is needless
        self._modes, self._indices, self._has_grad = modes(), dict[int, int](), torch.is_grad_enabled()
        self._values: dict[int, tuple[weakref.ref[Tensor], Value, int]] = {}  # by id; the int counts writes so far
        self._writes: dict[StorageWeakRef, list[Value]] = {}
        self._cse: dict[Hashable, Value] = {}  # for common subexpression elimination

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or reason
        raise Refusal(reason)

    def take(self, x: Tensor) -> Value:
        """Adds a tensor to the graph as an input."""
        self._require_plain(x)
        self.ops.foreign.add(aten.storage_of(x))
        return self.bind(x, self.graph.input(x))

    def value_of(self, x: Any) -> Any:
        """Returns the node for a tensor, a dynamic size or an opaque object, and a constant as it is."""
        if type(x) is Opaque:
            return x._value
        if type(x) is Size:
            factor, indices = self.sizes.term_of(x.value)
            if x.value not in self._cse:
                factors = (factor, *(self.size_inputs[index] for index in indices))
                self.prologue.append(self.graph.call(math.prod, (factors,), is_eager=True))
                self._cse[x.value] = self.prologue[-1]
            return self._cse[x.value]
        if not isinstance(x, Tensor):
            return x if isinstance(x, (*_PLAIN, Labelled, Value)) else self.refuse(f"it passes on a {type(x).__name__}")
        if id(x) not in self._values:
            return self._hold(x)
        reference, value, writes = self._values[id(x)]
        if reference() is not x:  # the id has been reused
            return self._hold(x)
        if missed := self._writes.get(aten.storage_of(x), [])[writes:]:
            current = None if self.sizes.primes else after_writes(value, missed, self._derive)
            return self.bind(x, current or self.refuse("it writes into a tensor, and reads that through another view"))
        return value

    def leaf(
        self, function: Callable[..., Any], fake: Callable[..., Result], *args: Any, once: Any = False, **facts: Any
    ) -> Result:
        """Adds a call of our own without running it. `fake` gets the arguments' nodes, and returns fake results.

        With `once`, calls with the same arguments are one node.
        """
        with private.no_torch_functions(), private.no_dispatch_modes():
            node = self.graph.call(function, map_aggregate(args, self.value_of), scope=self.scope, **facts)
            node = self._cse.setdefault((function, repr(node.args)), node) if once else node
            trains = torch.is_grad_enabled() and any(x.is_tensor and x.requires_grad for x in node.reads)
            made = fake(*node.args)
            result = private.pytree.tree_map(lambda x: x.requires_grad_(trains and x.is_floating_point()).clone(), made)
            follows_effect = any(x.is_eager and x not in self.prologue for x in node.reads)
            self._add(node.note(is_eager=node.is_eager or follows_effect), result)
        return cast(Result, result)

    @contextlib.contextmanager
    def discarding(self, args: Any, kwargs: Any, others: Sequence[Tensor]) -> Iterator[None]:
        """Drops the nodes of a call that is traced within. It may read `others` too, and may write into neither."""
        count, known, foreign = len(self.nodes), dict(self._cse), set(self.ops.foreign)
        with private.no_torch_functions():
            self.ops.foreign.update(map(aten.storage_of, aten.tensors_in((args, kwargs))))
            for x in others:
                self.take(x)
        yield
        self.nodes[count:], self._cse, self.ops.foreign = [], known, foreign

    def unpack(self, opaque: Opaque, function: Callable[[Any], Sequence[Any]], count: int) -> list[Opaque]:
        """Returns the parts into which `function` splits an opaque argument, which a launch plan can then take."""
        parts = self.graph.call(function, (opaque._value,), is_eager=True)
        items = [self.graph.item(parts, index, None, is_eager=True) for index in range(count)]
        self.prologue += [parts, *items]
        return [Opaque(self, item, object) for item in items]

    def effect(self, opaque: Opaque, name: str, fake: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with private.no_torch_functions():
            call: Any = (opaque, name, *args), kwargs
            node = self.graph.call(_call_method, *map_aggregate(call, self.value_of), is_effect=True, is_eager=True)
            results, layer, self.empty_layer = fake(*args, **kwargs), self.empty_layer, None
            # A cache may promote its values to the dtype of its keys.
            if layer is not None and args[2:3] == (layer,) and len({x.dtype for x in results}) == 1:
                with private.no_dispatch_modes():
                    copies = tuple(x.clone(memory_format=torch.contiguous_format) for x in results)
                    self._add(node, copies)
                    self.ops.foreign.update(map(aten.storage_of, copies))  # they are the cache's own
                return copies
            items = [self.graph.item(node, at, x, is_eager=True) for at, x in enumerate(results)]
        self.nodes += [node, *items]
        return tuple(Opaque(self, item, Tensor) for item in items)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.guard.is_filling_a_cache:
            return function(*args, **kwargs or {})
        monitor = sys.gettrace()
        sys.settrace(None)  # the monitor does not look in here, and would yet slow down each call
        try:
            return self._record(function, args, kwargs or {})
        finally:
            sys.settrace(monitor)

    def _record(self, function: Any, args: Any, kwargs: Any) -> Any:
        name = _name_of(function)
        if self._has_grad and not torch.is_grad_enabled() and _is_within_a_differentiable_function():
            with torch.enable_grad():
                return self._record(function, args, kwargs)
        if (stand_in := _stand_in_for(function, name, args)) is not None:
            self._require_same_modes()
            return stand_in(self, *args, **kwargs)
        if name in _METADATA and args and composite_of(type(args[0])) is not None:
            return function(*args, **kwargs)
        if name == "requires_grad_" and not self.guard.has_backward and self._is_intermediate(args[0]):
            return args[0]
        if name in _UNTRACEABLE or kwargs.get("out") is not None or (name == "batch_norm" and kwargs.get("training")):
            self.refuse("it sets the data or another attribute of a tensor" if name == "__set__" else f"it uses {name}")
        if name == "_set_grad_enabled":
            return function(*args)
        if name and not args and "input" in kwargs:  # rules find it at the front
            args, kwargs = (kwargs["input"],), {key: value for key, value in kwargs.items() if key != "input"}
        given, named = map_aggregate((args, kwargs), self._argument)
        if self.sizes.primes:
            if name in ("__getitem__", "__setitem__"):
                self.sizes.check_index(*args[:2])
            args, kwargs = map_aggregate((args, kwargs), lambda x: x.value if type(x) is Size else x)
        result = self.ops.run(function, args, kwargs)
        written = self.ops.written and self.ops.written & set(map(aten.storage_of, aten.tensors_in((args, kwargs))))
        if not written and not aten.tensors_in(list(result) if isinstance(result, tuple) else result):
            if any(not value.is_tensor for value in values_in((given, named))):  # as torch.sym_float is given one
                self.refuse(NEEDS_SIZES)
            return self._wrap_sizes(name, result)
        self._require_same_modes()
        is_random = self.ops.is_random
        if name == "scaled_dot_product_attention":
            is_random = bool(kwargs.get("dropout_p", args[4] if len(args) > 4 else 0))
        if written:
            function, name, named = self._out_of_place(function, name, given, named, args[0], written)
            result = args[0] if result is None else result
        elif args and result is args[0]:
            return result
        elif (
            name == "contiguous"
            or self._is_needless_clone(name, given, named)
            or _scales_by_one(name, given, named, result)
        ):
            self.bind(result, given[0])
            return result
        else:
            function, name, given, named = for_any_layout(function, name, given, named, args, is_random)
        key = function, repr((given, named))
        if is_random or (node := self._cse.get(key)) is None:
            line = calling_line(sys._getframe())
            node = self._cse[key] = self.graph.call(function, given, named, kind=name, scope=self.scope, line=line)
            # An operand of one element on the host goes to the kernel as a number.
            by_value = any(x.is_tensor and x.device.type == "cpu" and not x.ndim for x in node.reads)
            node.note(is_random=is_random, is_eager=self.ops.needs_host and not by_value)
            if any(map(is_unfilled, node.reads[bool(written) :])):
                self.refuse(FILLED_UNSEEN)
        for storage in written or ():
            self._writes.setdefault(storage, []).append(node)
        self._add(node, result)
        return result

    def _derive(self, like: Value, function: Any, *args: Any) -> Value:
        """Adds a node that the traced code did not call."""
        if (key := (function, repr((args, {})))) not in self._cse:
            node = self._cse[key] = self.graph.call(
                function, args, like=like, kind=_name_of(function), scope=self.scope
            )
            self.nodes.append(node.note(requires_grad=any(x.requires_grad for x in node.reads)))
        return self._cse[key]

    def _require_same_modes(self) -> None:
        if modes() != self._modes or private.pack_hook() is not drop:
            self.refuse("it checkpoints, or switches autocast or gradients")

    def _is_intermediate(self, x: Tensor) -> bool:
        return not self.value_of(x).is_input

    def _is_needless_clone(self, name: str, given: Any, named: Any) -> bool:
        if name != "clone" or named:
            return False
        return (given[0].args[0] if given[0].kind == "to" else given[0]) in self.unshared

    def _wrap_sizes(self, name: str, result: Any) -> Any:
        """Returns a result that is no tensor, with each dynamic size in it wrapped as a `Size`."""
        if name not in _SIZES or not self.sizes.primes:
            return result
        return type(result)([*map(self.sizes.wrap, result)]) if isinstance(result, tuple) else self.sizes.wrap(result)

    def _add(self, node: Value, result: Any) -> None:
        if is_new := not (node.is_tensor or "items" in vars(node)):
            self.nodes.append(node)
        if isinstance(result, Tensor):
            self._require_plain(result)
            self.bind(result, node.describe(result))
            return
        items: dict[int, Value] = vars(node).setdefault("items", {})
        for at, x in enumerate(result):
            if isinstance(x, Tensor):
                self._require_plain(x)
                if is_new:
                    items[at] = self.graph.item(node, at, x, scope=self.scope, is_eager=node.is_eager)
                    self.nodes.append(items[at])
                self.bind(x, items[at])

    def _out_of_place(self, function: Any, name: str, given: Any, named: Any, target: Any, written: Any) -> Any:
        """Functionalises an in-place op. From here on the target stands for a new value, and its views are stale."""
        if not isinstance(target, Tensor) or written != {aten.storage_of(target)}:
            self.refuse(f"it writes into several tensors with {name}")
        # Out of place, a second operand of another dtype would promote the result.
        if name in _OUT_OF_PLACE and all(x.dtype == target.dtype for x in given[:2] if getattr(x, "is_tensor", False)):
            return _OUT_OF_PLACE[name], name[:-1], named
        if named.get("inplace"):
            return function, name, named | {"inplace": False}
        return functools.partial(_on_a_copy, function), "", named

    def _hold(self, x: Tensor) -> Value:
        if id(x) not in self._indices:
            self._indices = {id(each): at for at, each in enumerate(self.guard.tensors())}
        if id(x) not in self._indices:
            if not self.guard.add_cached(x):
                self.refuse("it reads a tensor that is neither an argument nor a part of the module")
            return self._hold(x)
        self.sizes.check_fixed(x.numel())
        return self.held.setdefault(self._indices[id(x)], self.take(x))

    def bind(self, x: Tensor, value: Value) -> Value:
        self._values[id(x)] = weakref.ref(x), value, len(self._writes.get(aten.storage_of(x), ()))
        return value

    def _require_plain(self, x: Tensor) -> None:
        is_known = type(x) in (Tensor, torch.nn.Parameter) or composite_of(type(x)) is not None
        if not is_known or x.layout != torch.strided or x.is_nested or x.is_meta:
            self.refuse(_NOT_PLAIN)

    def _argument(self, x: Any) -> Any:
        """Returns what the graph holds for one argument of a PyTorch function."""
        if type(x) is Opaque:
            x._refuse()
        if type(x) is int:
            self.sizes.check_fixed(x)
        if (composite := composite_of(type(x))) is not None and composite.linear is not None:
            self.refuse(_NOT_PLAIN)
        return self.value_of(x)


def is_unfilled(value: Value) -> bool:
    return value.kind in _UNFILLED and value.shape.numel() > 0


def zeros_like(x: Any, *_: Any) -> Tensor:
    """Returns a fake result for `Tracer.leaf` with the shape, dtype and device of the call's first argument."""
    return torch.zeros(x.shape, dtype=x.dtype, device=x.device)


def drop(_: Any) -> Any:
    """Discards a tensor that autograd would save, since no backward follows a trace."""
    return None


def _stand_in_for(function: Any, name: str, args: Sequence[Any]) -> Callable[..., Tensor] | None:
    if isinstance(function, private.OpOverload):
        return STAND_INS.get(function.name())
    composite = composite_of(type(args[1])) if name == "linear" and len(args) > 1 else None
    return None if composite is None else composite.linear


def _is_within_a_differentiable_function() -> bool:
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and not any(accepts(frame) for accepts in DIFFERENTIABLE):
        frame = frame.f_back
    return frame is not None


def _scales_by_one(name: str, given: Any, named: Any, result: Any) -> bool:
    if name not in ("mul", "div") or len(given) != 2 or named:
        return False
    return isinstance(given[0], Value) and given[0].dtype == result.dtype and given[1] == 1


def _on_a_copy(function: Callable[..., Any], target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    function(copy := target.clone(), *args, **kwargs)
    return copy


def _call_method(owner: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


def _name_of(function: Any) -> str:
    """Returns "" for a function that is not PyTorch's own, whatever it is called."""
    if isinstance(function, private.Operator | private.OpOverloadPacket):
        return ""
    if not (getattr(function, "__module__", None) or "torch").startswith("torch"):
        return ""
    name: str = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name == "__get__" else name
