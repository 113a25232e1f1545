"""A denoiser's fused program, replayed as a CUDA graph while nothing needs a gradient."""

import contextlib
import functools
import inspect
import numbers
import threading
from typing import Any

import torch
from torch import Tensor

from megawatt.engines.fusion.recorder import Unrecordable
from megawatt.engines.fusion.station import Station
from megawatt.patch.call import Call
from megawatt.patch.diffusion.recorded import Fused, RecordedPatch

_MOST_GRAPHS = 4
_turn = threading.RLock()  # a graph has one set of buffers


class GraphPatch(RecordedPatch):
    pattern = "graph"

    def _call_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """A timestep must be on the device, or each would need a graph of its own."""
        at, sample = _timestep_place(type(self.module).forward), next(iter((*args, *kwargs.values())), None)
        if isinstance(sample, Tensor) and len(args) > at:
            args = *args[:at], _beside(args[at], sample), *args[at + 1 :]
        elif isinstance(sample, Tensor) and "timestep" in kwargs:
            kwargs = kwargs | {"timestep": _beside(kwargs["timestep"], sample)}
        return Call(args, kwargs)

    def _run(self, call: Call) -> Any:
        if call.tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():
            return super()._run(call)
        with _turn:
            early = self._replay_unchecked(call)
            found = self._fused_for(call)
            if early is not None and early[0] is found.station:
                return found.output_of(early[1])
            if found.station is None and not found.trains:
                with contextlib.suppress(Unrecordable):
                    self._add_station(found, call)
            if found.station is not None:
                return found.output_of(self._replay(found.station, call))
        return found(call.tensors)

    def _replay_unchecked(self, call: Call) -> tuple[Station, list[Tensor]] | None:
        """The card starts at once, and the host meanwhile looks for changes to the module. One discards the result."""
        if self.recordings is None or not isinstance(found := self.recordings.made.get(call.key), Fused):
            return None
        if found.station is None or found.station.why_no_graph or found.is_random:
            return None
        in_place = found.addresses == self.recordings.watch.addresses()
        return (found.station, self._replay(found.station, call)) if in_place else None

    def _add_station(self, found: Fused, call: Call) -> None:
        assert self.recordings is not None
        if "_hf_hook" in vars(self.module):
            self.note_fallback("it ran without a graph, since it is offloaded")
            return
        others = [each for each in self.recordings.made.values() if isinstance(each, Fused) and each.station]
        if len(others) >= _MOST_GRAPHS:
            self.recordings.spend()
            others[0].station = None
        found.station = Station(found.program, [x.detach().clone() for x in call.tensors])

    def _replay(self, station: Station, call: Call) -> list[Tensor]:
        station.take_turn()
        with torch.no_grad():
            for static, x in zip(station.inputs, call.tensors, strict=True):
                static.copy_(x)
            results = [x.clone() for x in station.run()]
        if station.why_no_graph is not None:
            self.note_fallback(f"it ran without a graph, since {station.why_no_graph}")
        return results


@functools.cache
def _timestep_place(forward: Any) -> int:
    return list(inspect.signature(forward).parameters).index("timestep") - 1


def _beside(timestep: Any, sample: Tensor) -> Any:
    if isinstance(timestep, numbers.Integral):
        return torch.full((), int(timestep), device=sample.device)
    is_scalar = type(timestep) is Tensor and timestep.ndim == 0 and not timestep.requires_grad
    if is_scalar and timestep.is_cpu and sample.is_cuda:
        return torch.full((), timestep.item(), dtype=timestep.dtype, device=sample.device)  # a copy would wait
    return timestep
