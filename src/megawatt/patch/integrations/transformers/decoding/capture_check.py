"""Runs a prompt and a step on the stock code, to learn whether a graph may skip a forward that has no trace."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.engines.decode.cache import DecodeCache
from megawatt.engines.decode.views import CacheView, PromptView, StepColumns, StepView
from megawatt.graph.guard import Guard
from megawatt.graph.monitor import monitoring
from megawatt.runtime import private
from megawatt.runtime.launch_modes import launches_skipped
from megawatt.runtime.modes import forked_rng
from megawatt.runtime.refusal import Refusal
from megawatt.runtime.replay import aten


class CaptureCheck(NamedTuple):
    why_stock: str | None  # the model has code that must run for each token, and for no other
    why_no_graph: str | None = None
    has_user_code: bool = False


def check_capture(
    forward: Callable[[CacheView, Tensor], Tensor], guard: Guard, device: torch.device, windows: Mapping[int, int]
) -> CaptureCheck:
    """Runs the check, and adds the code that runs to the guard. The model and the RNG state are left unchanged."""
    cache, tokens = DecodeCache(2, device, windows), torch.zeros((2, 3), dtype=torch.int64, device=device)
    cache.begin({0: 3, 1: 3}, 1)
    zeros, mode = tokens[:, 0].clone(), HostCheck(guard)
    columns = StepColumns(torch.arange(2, device=device), zeros + 3, zeros.int() + 1)
    try:
        with forked_rng(device), launches_skipped.set_to(True), monitoring(guard, "proved") as user_code, mode:
            forward(PromptView(cache, zeros, 3, 3), tokens)
            mode.why_no_graph = None  # such a prompt is not captured
            forward(StepView(cache, columns, 1, True, 4), tokens[:, :1])
    except Refusal as refusal:
        return CaptureCheck(str(refusal))
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        return CaptureCheck(f"its forward fails on our cache, with {type(error).__name__}: {error}")
    return CaptureCheck(None, mode.why_no_graph, bool(user_code))


class HostCheck(private.DispatchMode):
    """Notes an op that needs the host, as expert routing may, and refuses one that writes into the model."""

    def __init__(self, guard: Guard) -> None:
        super().__init__()
        self.guard, self.reads_values = guard, False
        self.why_no_graph: str | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        written = aten.written_by(op, args, kwargs or {})
        if written and not written.isdisjoint(map(aten.storage_of, self.guard.tensors())):
            raise Refusal("it writes into a part of the model")
        result = op(*args, **(kwargs or {}))
        self.reads_values |= aten.reads_values(op, args)
        if self.why_no_graph is None and aten.needs_host(op, args, result):
            self.why_no_graph = f"it needs the host for {op}"
        return result
