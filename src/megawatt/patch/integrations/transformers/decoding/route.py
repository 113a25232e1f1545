"""Decides, before anything runs, how a call's prompt reaches our cache and what must happen between its steps."""

import weakref
from collections import Counter
from typing import Any, NamedTuple

from torch import Tensor

from megawatt.patch.integrations.transformers.decoding.analysis import ModelAnalysis
from megawatt.patch.integrations.transformers.decoding.call import GenerateCall
from megawatt.patch.integrations.transformers.decoding.callbacks import reach_of
from megawatt.patch.integrations.transformers.decoding.prompt import check_length, has_holes, on_host, starts_of
from megawatt.patch.integrations.transformers.decoding.request import Request
from megawatt.patch.integrations.transformers.decoding.stock_cache import CacheLayout, StockCache
from megawatt.patch.integrations.transformers.decoding.support import has_idle_preparation, has_users_preparation
from megawatt.runtime.refusal import Refusal

_MAX_CHANGES = 2  # in a row. Each costs a new analysis, which takes longer than most calls of the stock loop.
_changes = weakref.WeakKeyDictionary[Any, Counter[tuple[Any, ...]]]()  # by model, and by the code that ran in the calls


class CallRoute(NamedTuple):
    is_token: Tensor  # bool [rows, columns] on the host, over the caller's cache too
    row_keys: list[bytes]
    starts: list[int] | None  # each row's padding, if the prompt is all of the text and is padded only on the left
    kept: StockCache | None
    is_plain: bool  # the prompt needs none of the model's own Python
    prepares: bool  # the model's prepare_inputs_for_generation must run for each step
    checks_model: bool  # code that runs between steps could change the model
    code: tuple[Any, ...]  # what runs in the call besides our own


def route_of(analysis: ModelAnalysis, call: GenerateCall, request: Request) -> CallRoute:
    """Validates the prompt. Raises Refusal for a call that our loop should not take."""
    model, new_tokens, callbacks = call.model, request.sampling.max_new_tokens, call.callbacks
    layout = CacheLayout.of(model.config) if analysis.why_hooked else analysis.plans.layout
    kept = None if call.kept_cache is None else StockCache(call.kept_cache, layout)
    past, (is_token, row_keys) = kept.columns if kept else 0, _read_prompt(analysis, call, request)
    columns = is_token.shape[1]
    prepares, reach = not has_idle_preparation(model, past or columns, columns + new_tokens), reach_of(callbacks)
    prepares_prompt = prepares and not has_idle_preparation(model, past or columns, columns + 1)
    is_plain = not (request.has_other_inputs or prepares_prompt)
    checks_model = reach.model or (prepares and has_users_preparation(model))
    starts = None if past or columns != request.prompt.shape[1] else starts_of(is_token)
    if starts is not None:
        check_length(columns - min(starts), analysis.max_length if call.stays_in_context else analysis.hard_max_length)
    elif has_holes(is_token) and columns + new_tokens > min(layout.windows.values(), default=columns + new_tokens):
        raise Refusal("its attention_mask has padding between tokens, which takes up room in a sliding window")
    if kept and reach.cache:
        raise Refusal("a processor, a criterion or its streamer may read its cache")
    if kept and columns + new_tokens - 1 > (kept.capacity or columns + new_tokens):
        raise Refusal("its cache may be too short")
    if not request.uses_cache:
        if kept or starts is None or checks_model or prepares or not is_plain:
            raise Refusal("it was asked for use_cache=False, and for more than a plain prompt")
        analysis.require_cache_equivalence()
    code = is_plain, bool(past), *(getattr(each, "__code__", type(each)) for each in callbacks)
    if _changes.get(model, Counter())[code] >= _MAX_CHANGES:
        raise Refusal("earlier calls like it changed the model while they ran")
    return CallRoute(is_token, row_keys, starts, kept, is_plain, prepares, checks_model, code)


def note_change(model: Any, route: CallRoute, has_changed: bool) -> None:
    if has_changed:
        _changes.setdefault(model, Counter())[route.code] += 1
    elif model in _changes:
        del _changes[model][route.code]


def _read_prompt(analysis: ModelAnalysis, call: GenerateCall, request: Request) -> tuple[Tensor, list[bytes]]:
    prompt, mask = request.prompt, request.mask
    if request.has_other_inputs or call.kept_cache is not None:  # the text may be longer than the tokens given
        positions = call.prepared.model_kwargs.get("position_ids")
        if mask is None and isinstance(positions, Tensor):  # later releases of transformers drop a mask of ones
            mask = prompt.new_ones((len(prompt), getattr(call.prepared.config, "_mask_length", positions.shape[-1])))
    return on_host(None if request.has_other_inputs else prompt, mask, len(analysis.weight))
