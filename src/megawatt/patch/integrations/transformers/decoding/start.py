"""Starts a call of generate. Its guards take as long to check as several steps, so a repeated call overlaps the two."""

from collections.abc import Callable
from typing import Any

from megawatt.patch.integrations.transformers.decoding.analysis import AnalysisCache, ModelAnalysis
from megawatt.patch.integrations.transformers.decoding.generation import Generation
from megawatt.patch.integrations.transformers.decoding.request import Request
from megawatt.runtime.modes import RandomState

Start = Callable[[ModelAnalysis, Request], Generation]


def start_generation(analyses: AnalysisCache, options: dict[str, Any], start: Start) -> Generation:
    if analyses.last is not None and (generation := _start_unchecked(analyses.last, options, start)) is not None:
        return generation
    return start(*analyses.with_request(options))


def _start_unchecked(analysis: ModelAnalysis, options: dict[str, Any], start: Start) -> Generation | None:
    """Returns None, having left no trace, if the call is new or a guard fails. No result has reached the caller yet."""
    if (found := analysis.unchecked_request(options)) is None:
        return None
    (request, request_guard), random_state = found, RandomState(analysis.weight.device)
    try:
        generation = start(analysis, request)
        generation.launch_ahead()
    except Exception:
        if analysis.guard.finish_check() and request_guard.holds():
            raise
    else:
        if analysis.guard.finish_check() and request_guard.holds():
            return generation
        analysis.release(generation.session)
    random_state.restore()
    return None
