"""Layers that hand keys and values to later layers through a `UserDict` among their arguments, as Gemma 4's do."""

import inspect
from collections import UserDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import nn

from megawatt.graph.call import Call
from megawatt.graph.tracer import Tracer, active_tracer
from megawatt.patch.fused import FusedPatch, TraceKey

_ARGUMENT = "shared_kv_states"


class _WithEntries(NamedTuple):
    """The result of a trace that stores entries, which its replay then puts into the caller's mapping."""

    output: Any
    entries: dict[Any, Any]


class _SharingCall(Call):
    shared: UserDict[Any, Any]  # the caller's


class _TracedMapping:
    """What traced code gets in the mapping's place. It can look up an entry or store one, and nothing else."""

    def __init__(self, tracer: Tracer, given: dict[Any, Any], is_decode_step: bool) -> None:
        self._tracer, self._given, self._is_decode_step = tracer, given, is_decode_step
        self.stored: dict[Any, Any] = {}

    def __getitem__(self, key: Any) -> Any:
        if key in self.stored:
            return self.stored[key]
        if self._is_decode_step:  # its launch plans would have to be recorded anew in each step
            self._tracer.refuse("it decodes with another layer's keys and values")
        return self._given[key] if key in self._given else self._refuse()

    def __setitem__(self, key: Any, value: Any) -> None:
        self.stored[key] = value

    def _refuse(self, *_: Any) -> Any:
        self._tracer.refuse(f"it reads {_ARGUMENT} in a way that cannot be replayed")

    __bool__ = __len__ = __iter__ = __contains__ = __getattr__ = _refuse


class SharedKVPatch(FusedPatch):
    """A patch whose trace takes the entries that its layer reads as inputs, and returns those that it stores."""

    def __init__(self, module: nn.Module, pattern: str) -> None:
        super().__init__(module, pattern)
        # Other layers get no entries, since a checkpoint's recomputation would find more than its forward did.
        self._reads = any(getattr(part, "is_kv_shared_layer", False) for part in module.modules())

    def call_of(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        if type(shared := kwargs.get(_ARGUMENT)) is not UserDict:
            return super().call_of(args, kwargs)
        # A tuple tells this call from one that is given a plain dict.
        call = _SharingCall(args, kwargs | {_ARGUMENT: (dict(shared.data) if self._reads else {},)}, self.dynamic)
        call.shared = shared
        return call

    def monitored(self, *args: Any, **kwargs: Any) -> Any:
        if (tracer := active_tracer.value) is None or type(given := kwargs.get(_ARGUMENT)) is not tuple:
            return super().monitored(*args, **kwargs)
        x = args[0] if args else next(iter(kwargs.values()))
        mapping = _TracedMapping(tracer, given[0], x.shape[1:2] == (1,))
        output = super().monitored(*args, **kwargs | {_ARGUMENT: mapping})
        return _WithEntries(output, mapping.stored) if mapping.stored else output

    def replay_of(self, key: TraceKey, call: Call) -> Callable[[], Any]:
        replay = super().replay_of(key, call)

        def replay_and_store() -> Any:
            if not (type(result := replay()) is _WithEntries and isinstance(call, _SharingCall)):
                return result
            call.shared.update(result.entries)
            return result.output

        return replay_and_store


def shares_kv(module: nn.Module) -> bool:
    return _ARGUMENT in inspect.signature(type(module).forward).parameters
