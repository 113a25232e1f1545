"""Keeps the analyses of a model between calls, one for each of its recent states."""

import gc
import threading
from typing import Any

from megawatt.patch.integrations.trainers import why_decoding_must_call
from megawatt.patch.integrations.transformers.decoding.analysis import MAX_IDLE_CACHE_BYTES, ModelAnalysis
from megawatt.patch.integrations.transformers.decoding.call import GenerateCall
from megawatt.patch.integrations.transformers.decoding.model_copy import Patcher
from megawatt.patch.integrations.transformers.decoding.request import Request, parse_request
from megawatt.runtime.refusal import Refusal

_MAX_ANALYSES = 4  # as for training and evaluation, each with adapters and without
_ANALYSES = "_megawatt_analyses"


class AnalysisCache:
    """Keeps an analysis for each of the last few states of a model, and makes one for any other."""

    def __init__(self, model: Any, int8: bool, patcher: Patcher, allow_eager: bool = False) -> None:
        self.model, self.int8, self._patcher, self._allow_eager = model, int8, patcher, allow_eager
        self._analyses: list[ModelAnalysis] = []  # the latest first
        self._lock = threading.Lock()

    @property
    def last(self) -> ModelAnalysis | None:
        """Returns the analysis of an earlier call, unchecked."""
        return next(iter(self._analyses), None)

    def current(self) -> ModelAnalysis:
        with self._lock:
            return self._held() or self._analyse()

    def with_request(self, call: GenerateCall) -> tuple[ModelAnalysis, Request]:
        """Parses a call of generate. A call that is refused for its options costs no new analysis."""
        with self._lock:
            if (analysis := self._held()) is not None:
                return analysis, analysis.parse(call)
            request = parse_request(call)
            return self._analyse(), request

    def _held(self) -> ModelAnalysis | None:
        held = next((each for each in self._analyses if each.guard.is_current()), None)
        if held is not self.last and self._put_first(held):
            gc.collect()  # their cycles hold int8 copies and dropped weights, which must go before the next is made
        return held

    def _put_first(self, held: ModelAnalysis | None) -> bool:
        """Keeps the others that may hold again and cost little memory. Returns whether it dropped any."""
        first, count = [held] if held else [], len(self._analyses)
        others = [each for each in self._analyses if each is not held and each.guard.holds_only_live_tensors()]
        self._analyses = first + ([] if self.int8 else others[: _MAX_ANALYSES - 1])
        if sum(each.idle_bytes() for each in self._analyses) > MAX_IDLE_CACHE_BYTES // 2:
            for each in others:
                each.free_idle_memory()
        return len(self._analyses) < count

    def _analyse(self) -> ModelAnalysis:
        # A hook may invalidate each new guard, and making one takes as long as several steps.
        if not self._allow_eager and (reason := why_decoding_must_call(self.model)):
            raise Refusal(reason)
        for each in self._analyses:  # most changes are never undone, and one that is costs a single capture
            each.free_idle_memory()
        self._analyses.insert(0, analysis := ModelAnalysis(self.model, self.int8, self._patcher, self._allow_eager))
        return analysis

    def __reduce__(self) -> Any:
        """Leaves None in a model's pickle or deep copy."""
        return type(None), ()


def analyses_of(model: Any, int8: bool, patcher: Patcher) -> AnalysisCache:
    """Returns the analyses of a model, optimized or not. The model holds them, so the two are collected together."""
    known: AnalysisCache | None = vars(model).get(_ANALYSES)
    if known is None or known.model is not model or known.int8 != int8:  # a shallow copy has the original's
        known = vars(model)[_ANALYSES] = AnalysisCache(model, int8, patcher)
    return known


def drop_analyses(model: Any) -> None:
    vars(model).pop(_ANALYSES, None)
