"""Parses a call of generate, as transformers prepares it, into a prompt and sampling options."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from megawatt.engines.decode.sampling import SamplingOptions
from megawatt.graph.origin import is_library
from megawatt.patch.integrations.transformers.decoding.support import CACHE_NAMES
from megawatt.runtime.refusal import Refusal

# In the order in which transformers applies them, each with its field of SamplingOptions and its own attribute for it.
_PROCESSORS = {
    "RepetitionPenaltyLogitsProcessor": ("repetition_penalty", "penalty"),
    "MinLengthLogitsProcessor": ("min_new_tokens", "min_length"),
    "MinNewTokensLengthLogitsProcessor": ("min_new_tokens", "min_new_tokens"),
    "TemperatureLogitsWarper": ("temperature", "temperature"),
    "TopKLogitsWarper": ("top_k", "top_k"),
    "TopPLogitsWarper": ("top_p", "top_p"),
    "MinPLogitsWarper": ("min_p", "min_p"),
}
# Arguments that we cannot honour, if they are given at all.
_UNSUPPORTED_ARGUMENTS = (
    "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "synced_gpus", "assistant_model",
    "negative_prompt_ids", "custom_generate", *CACHE_NAMES, "inputs_embeds", "position_ids",
)  # fmt: skip
# Settings of the generation config that we cannot honour.
_UNSUPPORTED_SETTINGS = (
    "stop_strings", "token_healing", "cache_implementation", "prefill_chunk_size",
    "output_scores", "output_logits", "output_attentions", "output_hidden_states",
)  # fmt: skip
_PREPARED = {"attention_mask", "position_ids", *CACHE_NAMES, "use_cache", "logits_to_keep"}


class Request(NamedTuple):
    prompt: Tensor
    mask: Tensor | None
    sampling: SamplingOptions
    returns_dict: bool
    uses_cache: bool
    reads_length: bool  # the least or the greatest length counts the prompt too


def parse_request(model: Any, options: dict[str, Any]) -> Request:
    """Has the stock generate prepare the call, and raise its own errors. Raises Refusal for what we cannot honour."""
    for name in _UNSUPPORTED_ARGUMENTS:
        given = options.get(name)
        if given is not None and given is not False and not (isinstance(given, list) and not given):
            raise Refusal(f"it was given {name}")
    for name in _UNSUPPORTED_SETTINGS:
        configs = options.get("generation_config"), model.generation_config
        values = [options.get(name), *(getattr(config, name, None) for config in configs)]
        value = next((value for value in values if value is not None), None)
        if value in ("static", "hybrid"):  # which would be built at its full length, and never used
            options = options | {name: "dynamic"}
        elif value and value != "dynamic":
            raise Refusal(f"it was asked for {name}")
    request: Request = type(model).generate(model, **options | {"custom_generate": _parse_prepared})
    return request


def _parse_prepared(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> Request:
    config, length = generation_config, input_ids.shape[1]
    if (mode := config.get_generation_mode().value) not in ("greedy_search", "sample"):
        raise Refusal(f"it was asked for {mode.replace('_', ' ')}")
    for name, value in model_kwargs.items():
        if name not in _PREPARED and value is not None and value is not False and not _marks_text(model, name, value):
            raise Refusal(f"it was given {name}")
    for criterion in stopping_criteria:
        if type(criterion).__name__ not in ("MaxLengthCriteria", "EosTokenCriteria") or not _is_stock(criterion):
            raise Refusal(f"it was asked for {type(criterion).__name__}")
    special = config._eos_token_tensor, config._pad_token_tensor
    eos_tokens, pad = (() if x is None else tuple(x.flatten().tolist()) for x in special)
    sampling = SamplingOptions(
        config.max_length - length, 0, eos_tokens, pad[0] if pad else 0, do_sample=bool(config.do_sample)
    )
    for processor in logits_processor:
        sampling = _with_processor(sampling, processor, length)
    mask = model_kwargs.get("attention_mask")
    reads_length = config.max_new_tokens is None or bool(config.min_length and config.min_new_tokens is None)
    return Request(
        input_ids, mask, sampling, bool(config.return_dict_in_generate), bool(config.use_cache), reads_length
    )


def _marks_text(model: Any, name: str, value: Any) -> bool:
    """Returns whether an argument only tells a model of text and images that every token is text."""
    if name == "mm_encoder_outputs":
        return isinstance(value, dict) and not value
    is_multimodal = name in ("token_type_ids", "mm_token_type_ids") and hasattr(model.config, "vision_config")
    return is_multimodal and isinstance(value, Tensor) and not value.any()


def _is_stock(processor: Callable[..., object]) -> bool:
    return is_library(type(processor).__call__)


def _with_processor(sampling: SamplingOptions, processor: Any, length: int) -> SamplingOptions:
    name = type(processor).__name__
    has_defaults = (
        getattr(processor, "min_tokens_to_keep", 1) == 1 and getattr(processor, "filter_value", -math.inf) < -1e38
    )
    if name not in _PROCESSORS or not has_defaults or not _is_stock(processor):
        raise Refusal(f"it was asked for {name}")
    ignored = getattr(processor, "prompt_ignore_length", None)
    if isinstance(ignored, Tensor):  # each row's padding, in later releases of transformers
        sampling = sampling._replace(penalises_padding=False)
    elif ignored:
        raise Refusal(f"it was asked for {name}")
    field, attribute = _PROCESSORS[name]
    value = getattr(processor, attribute)
    if field == "min_new_tokens":
        value = max(sampling.min_new_tokens, value - length * (attribute == "min_length"))
    return sampling._replace(**{field: value})
