"""Runs a prompt and a step of the portable engine on the stock code, to learn whether a graph may skip its Python."""

from typing import Any, NamedTuple

import torch

from megawatt.engines.decode.cache import KVCache
from megawatt.engines.decode.portable import ForwardFn
from megawatt.graph.guard import Guard
from megawatt.graph.monitor import monitoring
from megawatt.runtime import private
from megawatt.runtime.modes import forked_rng
from megawatt.runtime.refusal import Refusal
from megawatt.runtime.replay import aten


class CaptureCheck(NamedTuple):
    why_stock: str | None  # the model has code that must run for each token, and for no other
    why_no_graph: str | None = None
    has_user_code: bool = False


def check_capture(forward: ForwardFn, guard: Guard, device: torch.device) -> CaptureCheck:
    """Runs the check, and adds the code that runs to the guard. The model and the RNG state are left unchanged."""
    cache, tokens = KVCache(1, device), torch.zeros((1, 2), dtype=torch.int64, device=device)
    cache.reserve(3)
    slot, mode = tokens.new_full((1,), 2), _CaptureCheckMode(guard)
    try:
        with forked_rng(device), monitoring(guard, "proved") as user_code, mode:
            forward(cache, tokens, None)
            mode.why_no_graph = None  # a prompt is not captured
            forward(cache, tokens[:, :1], slot)
    except Refusal as refusal:
        return CaptureCheck(str(refusal))
    return CaptureCheck(None, mode.why_no_graph, bool(user_code))


class _CaptureCheckMode(private.DispatchMode):
    """Notes an op that needs the host, as expert routing may, and refuses one that writes into the model."""

    def __init__(self, guard: Guard) -> None:
        super().__init__()
        self.guard = guard
        self.why_no_graph: str | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        written = aten.written_by(op, args, kwargs or {})
        if written and not written.isdisjoint(map(aten.storage_of, self.guard.tensors())):
            raise Refusal("it writes into a part of the model")
        result = op(*args, **(kwargs or {}))
        if self.why_no_graph is None and aten.needs_host(op, args, result):
            self.why_no_graph = f"it needs the host for {op}"
        return result
