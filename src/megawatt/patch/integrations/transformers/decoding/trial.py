"""Runs a prompt and a step of the portable engine on the stock code, to learn whether a graph may skip its Python."""

from typing import Any, NamedTuple

import torch

from megawatt.engines.decode.cache import KVCache
from megawatt.engines.decode.portable import Forward
from megawatt.graph.guard import Guard
from megawatt.graph.monitor import monitoring
from megawatt.runtime import private
from megawatt.runtime.refusal import Refusal
from megawatt.runtime.replay import aten


class Verdict(NamedTuple):
    why_stock: str | None  # the model has code that must run for each token, and for no other
    why_no_graph: str | None = None
    has_users_code: bool = False


def judged(forward: Forward, guard: Guard, device: torch.device) -> Verdict:
    """The guard takes in the code that runs. Nothing is left changed."""
    cache, tokens = KVCache(1, device), torch.zeros((1, 2), dtype=torch.int64, device=device)
    cache.reserve(3)
    slot, ops = tokens.new_full((1,), 2), _TrialOps(guard)
    try:
        with torch.random.fork_rng([device] * (device.type == "cuda")), monitoring(guard, "proved") as users, ops:
            forward(cache, tokens, None)
            ops.why_no_graph = None  # a prompt is not captured
            forward(cache, tokens[:, :1], slot)
    except Refusal as refusal:
        return Verdict(str(refusal))
    return Verdict(None, ops.why_no_graph, bool(users))


class _TrialOps(private.DispatchMode):
    """Finds an op that needs the host, as the routing of experts may, and stops one that writes into the model."""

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
