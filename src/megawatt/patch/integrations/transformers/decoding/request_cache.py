"""Replays transformers' preparation of a call of generate, which takes as long as several steps."""

import copy
from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor

from megawatt.graph.guard import Guard
from megawatt.graph.monitor import monitoring
from megawatt.graph.undo import unchanging
from megawatt.patch.integrations.transformers.decoding.call import GenerateCall
from megawatt.patch.integrations.transformers.decoding.request import Request, parse_request
from megawatt.patch.integrations.transformers.decoding.support import is_stock
from megawatt.runtime.bounded import newest
from megawatt.runtime.refusal import Refusal

_MAX_ENTRIES = 16
_SCALARS = (type(None), bool, int, float, str)
_PROMPT_NAMES, _MASK = ("inputs", "input_ids"), "attention_mask"
_POSITIONS = "_prepare_position_ids_for_generation"
_SEEN, _NEVER = "seen once", "cannot be replayed"


class _Prepared(NamedTuple):
    guard: Guard  # of the configs and of the code that ran
    request: Request  # without its tensors
    length: int


class RequestCache:
    """The requests that recur, by their options. It is valid for as long as `guard`, the whole model's, holds."""

    def __init__(self, model: Any, guard: Guard) -> None:
        self._model, self._model_guard = model, guard
        self._entries: dict[Hashable, _Prepared | str] = {}

    def unchecked(self, call: GenerateCall) -> tuple[Request, Guard] | None:
        """Returns the request that was recorded for such a call, which is right if its guard holds."""
        prompt, mask = _tensors_of(call.options)
        entry = self._entries.get(_key_of(call.options, prompt, mask))
        if isinstance(entry, _Prepared) and _applies(entry, prompt, mask):
            return entry.request._replace(prompt=prompt, mask=mask), entry.guard
        return None

    def parse(self, call: GenerateCall) -> Request:
        prompt, mask = _tensors_of(call.options)
        if (key := _key_of(call.options, prompt, mask)) is None:
            return parse_request(call)
        entry = self._entries.get(key)
        if isinstance(entry, _Prepared) and not entry.guard.holds():
            entry = None
        if entry is None:
            self._entries = newest(self._entries, _MAX_ENTRIES - 1) | {key: _SEEN}
        elif entry == _SEEN:
            entry = self._entries[key] = self._record(call, prompt)
        if not (isinstance(entry, _Prepared) and _applies(entry, prompt, mask)):
            return parse_request(call)
        return entry.request._replace(prompt=prompt, mask=mask)

    def _record(self, call: GenerateCall, prompt: Tensor) -> _Prepared | str:
        # The model's guard covers its parts. Were the settings in it too, a change to one would cost new traces.
        root = copy.copy(self._model)
        root._modules = {}
        guard = Guard(root)
        try:
            with unchanging(self._model_guard), monitoring(guard, "none"):
                request = parse_request(call)
        except Refusal:
            return _NEVER
        # Qwen's models of text and images note how positions are shifted, for a call on the returned cache.
        notes_positions = request.returns_dict and not is_stock(getattr(self._model, _POSITIONS), _POSITIONS)
        needs_preparation = request.has_rules or request.has_other_inputs or call.has_drafts or notes_positions
        if request.prompt.shape != prompt.shape or needs_preparation:
            return _NEVER
        return _Prepared(guard, request._replace(prompt=None, mask=None), prompt.shape[1])  # type: ignore[arg-type]


def _tensors_of(options: dict[str, Any]) -> tuple[Any, Any]:
    return next((options[name] for name in _PROMPT_NAMES if name in options), None), options.get(_MASK)


def _key_of(options: dict[str, Any], prompt: Any, mask: Any) -> Hashable | None:
    """Returns all that the preparation reads of a call besides its length, or None if an option is an object."""
    if type(prompt) is not Tensor or prompt.ndim != 2 or not prompt.numel():
        return None
    if mask is not None and (type(mask) is not Tensor or mask.shape != prompt.shape):
        return None
    settings: list[tuple[str, Any, str]] = []
    for name, value in options.items():
        items = value if type(value) in (list, tuple) else [None if value is prompt or value is mask else value]
        if not all(type(item) in _SCALARS for item in items):
            return None
        settings.append((name, type(value), repr(items)))
    padding = None if mask is None else (mask.dtype, mask.device, bool(mask.all()))
    return len(prompt), prompt.dtype, prompt.device, padding, tuple(settings)


def _applies(entry: _Prepared, prompt: Tensor, mask: Tensor | None) -> bool:
    if entry.request.reads_length and prompt.shape[1] != entry.length:
        return False
    # Without a mask, transformers may make one from the padding tokens.
    return mask is not None or not (prompt == entry.request.sampling.pad_token).any()
