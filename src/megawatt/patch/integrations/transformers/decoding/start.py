"""Starts a call of generate. Its guards take as long to check as several steps, so a repeated call overlaps the two."""

from megawatt.patch.integrations.transformers.decoding.analysis import ModelAnalysis
from megawatt.patch.integrations.transformers.decoding.analysis_cache import AnalysisCache
from megawatt.patch.integrations.transformers.decoding.call import GenerateCall
from megawatt.patch.integrations.transformers.decoding.generation import Generation
from megawatt.runtime.modes import RandomState
from megawatt.runtime.refusal import Refusal


def start_generation(analyses: AnalysisCache, call: GenerateCall) -> Generation:
    if analyses.last is not None and (generation := _start_unchecked(analyses.last, call)) is not None:
        return generation
    analysis, request = analyses.with_request(call)
    return Generation(analysis, call, request, lambda: None)


def _start_unchecked(analysis: ModelAnalysis, call: GenerateCall) -> Generation | None:
    """Starts a repeated call, and checks its guards while the GPU runs.

    Returns None, with no effect left, if the call is new or a guard fails. No result has reached the caller yet.
    """
    if (found := analysis.unchecked_request(call)) is None:
        return None
    (request, request_guard), random_state = found, RandomState(analysis.weight.device)
    is_confirmed = False

    def guards_hold() -> bool:
        return is_confirmed or (analysis.guard.finish_check() and request_guard.holds())

    def confirm() -> None:
        nonlocal is_confirmed
        if not (is_confirmed := guards_hold()):
            raise Refusal("the model has changed")

    try:
        generation = Generation(analysis, call, request, confirm)
        generation.launch_ahead()
    except Exception:
        if guards_hold():
            raise
    else:
        if guards_hold():
            return generation
        analysis.release(generation.session)
    random_state.restore()
    return None
