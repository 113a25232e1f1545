"""Layers that hand keys and values to later layers through a `UserDict` among their arguments, as Gemma 4's do."""

import inspect
from collections import UserDict
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from megawatt.graph.call import Call
from megawatt.graph.origin import is_library
from megawatt.graph.proxy import target_of
from megawatt.graph.trace import Trace
from megawatt.graph.tracer import Tracer, active_tracer
from megawatt.patch.base import patch_of, why_not_bypassed
from megawatt.patch.fused import FusedPatch
from megawatt.patch.integrations.hooks import CHECKPOINT

_ARGUMENT = "shared_kv_states"


class _WithEntries(NamedTuple):
    """The result of a trace that stores entries, which its replay then puts into the caller's mapping."""

    output: Any
    entries: dict[Any, Any]


class _SharingCall(Call):
    shared: UserDict[Any, Any]  # the caller's
    as_rows: bool


class _TracedMapping:
    """The mapping's stand-in in a trace. Traced code can look up an entry or store one, and nothing else."""

    def __init__(self, tracer: Tracer, given: dict[Any, Any], as_rows: bool, is_decode_step: bool) -> None:
        self._tracer, self._given, self._as_rows, self._is_decode_step = tracer, given, as_rows, is_decode_step
        self.stored: dict[Any, Any] = {}

    def __getitem__(self, key: Any) -> Any:
        if key in self.stored:
            return self.stored[key]
        if self._is_decode_step:  # its launch plans would have to be recorded anew in each step
            self._tracer.refuse("it decodes with another layer's keys and values")
        entry = self._given[key] if key in self._given else self._refuse()
        return _from_rows(entry) if self._as_rows else entry

    def __setitem__(self, key: Any, value: Any) -> None:
        self.stored[key] = value

    def _refuse(self, *_: Any) -> Any:
        self._tracer.refuse(f"it reads {_ARGUMENT} in a way that cannot be replayed")

    __bool__ = __len__ = __iter__ = __contains__ = __getattr__ = _refuse


class SharedKVPatch(FusedPatch):
    """A patch whose trace takes the entries that its layer reads as inputs, and returns those that it stores."""

    shares_kv = True

    def __init__(self, module: nn.Module, pattern: str) -> None:
        super().__init__(module, pattern)
        # Other layers get no entries, since a checkpoint's recomputation would find more than its forward did.
        self._reads = any(getattr(part, "is_kv_shared_layer", False) for part in module.modules())

    def call_of(self, args: Sequence[Any], kwargs: dict[str, Any], as_rows: bool = False) -> Call:
        kind = type(shared := kwargs.get(_ARGUMENT, ()))
        if any(getattr(kind, name, None) is not getattr(UserDict, name) for name in ("__getitem__", "__setitem__")):
            return super().call_of(args, kwargs)
        given = {key: _as_rows(x) if as_rows else x for key, x in shared.data.items() if self._reads}
        # A tuple tells this call from one that is given a plain dict.
        call = _SharingCall(args, kwargs | {_ARGUMENT: (given, as_rows)}, self.dynamic)
        call.shared, call.as_rows = shared, as_rows
        return call

    def flat_call_of(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        return self.call_of(args, kwargs, as_rows=True)

    def monitored(self, *args: Any, **kwargs: Any) -> Any:
        if (tracer := active_tracer.value) is None or type(given := kwargs.get(_ARGUMENT)) is not tuple:
            return super().monitored(*args, **kwargs)
        x = args[0] if args else next(iter(kwargs.values()))
        entries, as_rows = given
        mapping = _TracedMapping(tracer, entries, as_rows, x.shape[1:2] == (1,))
        output = super().monitored(*args, **kwargs | {_ARGUMENT: mapping})
        stored = {key: _as_rows(x) if as_rows else x for key, x in mapping.stored.items()}
        return _WithEntries(output, stored) if stored else output

    def output_of(self, traced: Trace, call: Call, results: Sequence[Any]) -> Any:
        result = super().output_of(traced, call, results)
        if not (type(result) is _WithEntries and isinstance(call, _SharingCall)):
            return result
        call.shared.data.update({key: _from_rows(x) if call.as_rows else x for key, x in result.entries.items()})
        return result.output


def _as_rows(entry: Sequence[Tensor]) -> tuple[Any, ...]:
    """Maps [batch, heads, length, head size] to [batch, length, width], as a flat batch has its tokens."""
    return tuple((x.transpose(1, 2).flatten(2), x.shape[3]) for x in entry)


def _from_rows(entry: Sequence[tuple[Tensor, int]]) -> tuple[Tensor, ...]:
    return tuple(x.unflatten(2, (-1, head_size)).transpose(1, 2) for x, head_size in entry)


def why_not_flat(layers: Sequence[nn.Module], kwargs: dict[str, Any]) -> str | None:
    """Returns why layers that share keys must keep their padding, at which a flat batch leaves other tokens' keys."""
    if not layers or not isinstance(patch_of(layers[0], "block"), SharedKVPatch):
        return None
    readers = [x for layer in layers for x in (layer, *layer.children()) if x._modules]
    is_seen = any(why_not_bypassed(x) or not is_library(type(x).forward) for x in readers)
    if is_seen or _ARGUMENT in kwargs or kwargs.get(f"return_{_ARGUMENT}"):
        return "a hook or the user's own code sees the keys that its layers share"
    functions = (target_of(vars(x).get(CHECKPOINT)) for x in layers if vars(x).get("gradient_checkpointing"))
    if any(getattr(function, "keywords", {}).get("use_reentrant") is not False for function in functions):
        return "a reentrant checkpoint gives no gradient to the keys that its layers share"
    return None


def shares_kv(module: nn.Module) -> bool:
    return _ARGUMENT in inspect.signature(type(module).forward).parameters
