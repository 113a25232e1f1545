"""A call of generate as the caller made it, and as transformers prepares it."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.patch.integrations.transformers.decoding.support import CACHE_NAMES
from megawatt.runtime.refusal import Refusal

# Arguments and settings that we cannot honour, if they are given at all.
_UNSUPPORTED = (
    "synced_gpus", "custom_generate", "token_healing", "output_attentions", "output_hidden_states", "is_assistant",
    "assistant_tokenizer", "assistant_early_exit", "assistant_ensemble_weight", "use_mtp", "speculation_type",
)  # fmt: skip
_DRAFTS = ("assistant_model", "prompt_lookup_num_tokens")
_CALLBACKS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")


class PreparedCall(NamedTuple):
    """The arguments of the stock loop."""

    input_ids: Tensor
    processors: Any
    criteria: Any
    config: Any
    model_kwargs: dict[str, Any]


class GenerateCall:
    """A call of generate. It is prepared only once, since that may run an image encoder or the user's code.

    With `stays_in_context`, a prompt may be no longer than the model's stated context.
    """

    def __init__(
        self, model: Any, options: dict[str, Any], streams: bool = False, stays_in_context: bool = False
    ) -> None:
        self.model, self.options, self.stays_in_context = model, dict(options), stays_in_context
        self.streamer = self.options.pop("streamer", None)
        self.streams = streams or self.streamer is not None

    def setting(self, name: str) -> Any:
        if name in self.options:
            return self.options[name]
        configs = self.options.get("generation_config"), self.model.generation_config
        return next((value for config in configs if (value := getattr(config, name, None)) is not None), None)

    @property
    def has_drafts(self) -> bool:
        return any(self.setting(name) is not None for name in _DRAFTS)

    @property
    def kept_cache(self) -> Any:
        """Returns the caller's cache, or None."""
        return cache_in(self.options)

    @property
    def callbacks(self) -> list[Any]:
        """Returns the caller's objects that run between steps."""
        given = (self.streamer, *map(self.options.get, _CALLBACKS))
        return [x for each in given if each is not None for x in (each if isinstance(each, list | tuple) else [each])]

    @functools.cached_property
    def prepared(self) -> PreparedCall:
        """Has the stock generate prepare the call, and raise its own errors. Raises Refusal for what we cannot run."""
        for name in _UNSUPPORTED:
            if (value := self.setting(name)) is not None and value is not False:
                raise Refusal(f"it was asked for {name}")
        if (self.setting("num_beams") or 1) > 1:
            raise Refusal("it was asked for beam search")
        options = self.options | self._without_static_cache() | self._with_stop_criterion() | self._without_drafts()
        prepared: PreparedCall = type(self.model).generate(self.model, **options | {"custom_generate": _as_prepared})
        return prepared

    @property
    def has_run_encoder(self) -> bool:
        return "prepared" in vars(self) and bool(self.prepared.model_kwargs.get("mm_encoder_outputs"))

    @torch.no_grad()
    def run_stock_loop(self) -> Any:
        """Goes on from the preparation as the stock generate would."""
        input_ids, processors, criteria, config, model_kwargs = self.prepared
        if self.streamer is not None:
            self.streamer.put(input_ids.cpu())
        return self.model._sample(input_ids, processors, criteria, config, streamer=self.streamer, **model_kwargs)

    def _without_static_cache(self) -> dict[str, Any]:
        kind = self.setting("cache_implementation")
        if kind not in (None, "dynamic", "static", "hybrid"):
            raise Refusal(f'it was asked for cache_implementation="{kind}"')
        # It would be built at its full length, and never used.
        return {"cache_implementation": "dynamic"} if kind == "static" else {}

    def _with_stop_criterion(self) -> dict[str, Any]:
        """Makes the criterion of `stop_strings`, since transformers keeps the tokenizer from a loop that is not its."""
        if (strings := self.setting("stop_strings")) is None or (tokenizer := self.options.get("tokenizer")) is None:
            return {}
        from transformers import StoppingCriteriaList, StopStringCriteria

        criteria = StoppingCriteriaList(self.options.get("stopping_criteria") or ())
        if StopStringCriteria not in map(type, criteria):
            criteria.insert(0, StopStringCriteria(tokenizer, strings))
        return {"stop_strings": None, "stopping_criteria": criteria}

    def _without_drafts(self) -> dict[str, Any]:
        """Hides drafts from transformers, which may refuse them for a model with a recurrent state."""
        return {name: None for name in _DRAFTS if self.setting(name) is not None}


def cache_in(arguments: dict[str, Any]) -> Any:
    return next((arguments[name] for name in CACHE_NAMES if arguments.get(name) is not None), None)


def _as_prepared(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> PreparedCall:
    if (mode := generation_config.get_generation_mode().value) not in ("greedy_search", "sample"):
        raise Refusal(f"it was asked for {mode.replace('_', ' ')}")
    return PreparedCall(input_ids, logits_processor, stopping_criteria, generation_config, model_kwargs)
