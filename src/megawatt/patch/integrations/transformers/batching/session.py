"""A manager's hold on a model: its engine, and the check that the model is still the one that the engine runs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megawatt.engines.decode.batch_engine import BatchEngine
from megawatt.engines.decode.graph_engine import GraphEngine
from megawatt.engines.decode.megakernel.engine import MegakernelEngine
from megawatt.engines.decode.megakernel.network import Network
from megawatt.patch import idle_memory
from megawatt.patch.base import patch_of
from megawatt.patch.integrations.transformers.decoding.analysis import ModelAnalysis
from megawatt.patch.integrations.transformers.decoding.analysis_cache import analyses_of
from megawatt.patch.integrations.transformers.decoding.model_copy import Patcher
from megawatt.runtime.backend_log import BackendLog
from megawatt.runtime.device import why_no_triton
from megawatt.runtime.forcing import forced_backend
from megawatt.runtime.private import no_subclass_functions
from megawatt.runtime.refusal import Refusal

_IDLE_SESSION = "idle_batch_session"  # an attribute of the analysis, so that the two go together
_MAX_IDLE_CACHE_BYTES = 1 << 30
_MIN_ROW_BYTES = 256


def current_analysis(model: Any, patcher: Patcher) -> ModelAnalysis:
    """Returns the model's analysis. Raises Refusal if its requests cannot share a batch on our engine."""
    if (patch := patch_of(model, "generate")) is None or not patch.enabled:
        raise Refusal("the model has been restored")
    if forced_backend("decode") is None and (reason := why_no_triton(next(model.parameters()))) is not None:
        raise Refusal(reason)
    analysis = analyses_of(model, patch.precision == "int8", patcher).current()
    if analysis.why_hooked or not analysis.has_static_rope:
        raise Refusal(analysis.why_hooked or "its rope depends on the length of the longest request")
    return analysis


class BatchSession:
    """An engine for one analysis, which one manager owns at a time."""

    def __init__(self, analysis: ModelAnalysis) -> None:
        self.analysis, plans, weight = analysis, analysis.plans, analysis.weight
        self.engine = BatchEngine(weight.device, plans.layout.windows, plans.chunk, plans.step, weight.shape[1])
        self.patch: Any = None  # the model's GeneratePatch, which `explain` reads
        self._checksums: Tensor | None = None
        self._takes_megakernel: dict[int, bool] = {}

    @classmethod
    def acquire(cls, analysis: ModelAnalysis) -> "BatchSession":
        """Returns the idle session or a new one. Raises Refusal for a model that cannot take chunks or steps."""
        patch: Any = patch_of(analysis.model, "generate")
        with patch.backend_log:
            session: BatchSession = vars(analysis).pop(_IDLE_SESSION, None) or cls(analysis)
        idle_memory.holders.discard(session)
        session.patch, session._checksums, session._takes_megakernel = patch, None, {}
        return session

    def release(self) -> None:
        """Keeps the engine, with its graphs, for the next manager. No row may be open."""
        engine, cache = self.engine, self.engine.cache
        if cache.device.type == "cuda":
            torch.cuda.current_stream(cache.device).synchronize()  # the next may use another stream
        cache.forget_prefixes()
        if cache.nbytes > _MAX_IDLE_CACHE_BYTES:
            cache.drop_pages()
        if engine.megakernel is None or engine.megakernel.is_healthy:
            vars(self.analysis)[_IDLE_SESSION] = self
            idle_memory.holders.add(self)

    def free_for_training(self, part: nn.Module) -> None:
        if part in self.analysis.guard.modules:
            idle_memory.holders.discard(self)
            self.engine.cache.drop_pages()
            self.engine.drop_graphs()

    def weights_have_changed(self) -> bool:
        """Compares the weights' values with those at the last call. A write through `.data` leaves no other trace."""
        with no_subclass_functions():
            # A quantised wrapper has no memory of its own, and the guard lists its parts.
            distinct = {(x.data_ptr(), x.nbytes): x for x in self.analysis.guard.tensors() if x.data_ptr()}
            tensors = [x for x in distinct.values() if x.device == self.engine.cache.device and x.numel()]
            earlier, self._checksums = self._checksums, torch.cat(list(map(_row_sums, tensors)))
        return earlier is not None and not torch.equal(earlier, self._checksums)

    def takes_megakernel(self, columns: int) -> bool:
        if columns not in self._takes_megakernel:
            analysis, engine = self.analysis, self.engine
            with analysis.guard.lock:
                reason = analysis.why_no_megakernel(columns)
            if reason is not None:
                self.patch.why_no_megakernel.add(reason)
            elif engine.megakernel is None and isinstance(analysis.network, Network):
                engine.megakernel = MegakernelEngine(analysis.network, engine.cache, analysis.int8_weights)
            portable = "reference" if forced_backend("decode") == "reference" else "triton"
            BackendLog.note({("decode", "cuda" if reason is None else portable)})
            self._takes_megakernel[columns] = reason is None
        return self._takes_megakernel[columns]

    def note_step(self) -> None:
        engine = self.engine.last_engine
        if isinstance(engine, GraphEngine) and engine.graph and engine.graph.why_not and self.analysis.weight.is_cuda:
            self.patch.note_fallback(f"some of its batched steps ran without a graph, since {engine.graph.why_not}")


def _row_sums(x: Tensor) -> Tensor:
    """Returns the sum of each row's bits, as integers that wrap around."""
    x = x.detach() if x.is_contiguous() or x.ndim < 2 else x.detach().mT
    count = len(x) if x.ndim > 1 and x.nbytes >= len(x) * _MIN_ROW_BYTES else 1
    rows = x.contiguous().view(-1).view(torch.uint8).view(count, -1)
    if rows.shape[1] % 8 or rows.storage_offset() % 8:
        rows = F.pad(rows, (0, 8 - rows.shape[1] % 8))
    return rows.view(torch.int64).sum(1)
