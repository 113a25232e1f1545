"""Replays a small model's inference as a CUDA graph of the kernels that stock launches.

Nothing is fused, so a result is the same bit for bit whether or not a call was replayed.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megawatt.graph.call import Call
from megawatt.graph.guard import Guard
from megawatt.graph.memory import peak_bytes
from megawatt.graph.sizes import Sizes
from megawatt.graph.trace import Trace, trace
from megawatt.graph.traces import Traces
from megawatt.patch.fused import require_bare_parts
from megawatt.patch.stock_scope import EVERYWHERE, stock_scope
from megawatt.runtime.private import dispatch_mode_count
from megawatt.runtime.refusal import Refusal
from megawatt.runtime.replay.aten import tensors_in
from megawatt.runtime.replay.static_graph import StaticGraph

_MAX_GRAPHS = 4  # that a model ever makes, so that one whose calls keep changing stops paying for new ones
_MAX_BYTES = 256 << 20  # of one graph's activations


class _StockGraph(NamedTuple):
    trace: Trace
    addresses: list[int]  # of the held tensors
    graph: StaticGraph


class StockGraphs:
    def __init__(self, module: nn.Module) -> None:
        self._module, self._traces, self._lock = module, Traces(module, _MAX_GRAPHS), threading.Lock()
        self._graphs_left = _MAX_GRAPHS

    def run(self, forward: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Returns what `forward` would. Raises Refusal, having changed nothing, if no graph can give that."""
        if dispatch_mode_count():
            raise Refusal("a dispatch mode must see its ops")
        call = Call(args, kwargs)
        with self._lock:  # a graph has one set of buffers
            guard, _, (traced, addresses, graph) = self._traces.get(
                call.key, call, functools.partial(self._make, forward, call)
            )
            if [x.data_ptr() for x in traced.held(guard)] != addresses:
                self._traces.entries.clear()
                raise Refusal("its weights have moved")
            return traced.output_of([x.clone() for x in graph(*call.inputs)])

    def _make(self, forward: Callable[..., Any], call: Call, guard: Guard, sizes: Sizes) -> _StockGraph:
        self._graphs_left -= 1
        if self._graphs_left < 0 or any(type(x) is not Tensor for x in call.inputs):
            raise Refusal("its calls change too often, or hold more than tensors")
        require_bare_parts(self._module, guard)
        with stock_scope.set_to(EVERYWHERE):
            traced, device = trace(forward, call, guard, sizes, "proved"), call.inputs[0].device
            _move_index_lists(traced, device)
            if (reason := traced.why_no_graph(device) or _why_not_replayed(traced)) is not None:
                raise Refusal(reason)
            expected = tensors_in(forward(*call.args, **call.kwargs))
        with torch.inference_mode(False):
            inputs = [x.detach().clone() for x in call.inputs]
        held = traced.held(guard)
        graph = StaticGraph(functools.partial(traced.program.compile(), *held), inputs, device)
        # Some of PyTorch's layers take other kernels while they are traced.
        for _ in range(2):
            if not all(map(torch.equal, graph(*call.inputs), expected)):
                raise Refusal("its trace does not give stock's very bits")
        if device.type == "cuda" and not graph.is_captured:
            raise Refusal(str(graph.why_not))
        return _StockGraph(traced, [x.data_ptr() for x in held], graph)

    def __reduce__(self) -> Any:
        return StockGraphs, (self._module,)


def _move_index_lists(traced: Trace, device: torch.device) -> None:
    """Puts the list in `x[:, [-1]]` on the device once, where PyTorch would copy it from the host in each call."""
    for node in traced.program.nodes:
        if node.kind == "__getitem__" and len(node.reads) == 1 and type(index := node.args[1]) is tuple:
            lists = [each for each in index if isinstance(each, list)]
            if lists and all(each and all(type(at) is int for at in each) for each in lists):
                moved = (torch.tensor(each, device=device) if isinstance(each, list) else each for each in index)
                node.args, node.is_eager = (node.args[0], tuple(moved)), False


def _why_not_replayed(traced: Trace) -> str | None:
    _, _, nodes, outputs = traced.program
    if any(node.is_random or node.is_effect for node in nodes):
        return "it draws random numbers, or has effects"
    bases = {x.base for x in outputs if x.is_tensor and not x.base.is_input}
    if len(bases) < len(outputs):
        return "its outputs share memory"
    return "its activations are too large" if peak_bytes(traced.program) > _MAX_BYTES else None
