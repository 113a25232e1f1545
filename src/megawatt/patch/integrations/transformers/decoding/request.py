"""A call of generate, as transformers prepares it, read into a prompt and its rules."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from megawatt.engines.decode.sampling import SamplingOptions
from megawatt.graph.origin import is_library
from megawatt.runtime.refusal import Refusal

CACHE_NAMES = ("cache", "past_key_values")  # the second is that of older releases of transformers
# In the order in which transformers applies them, each with its rule and the attribute that holds that.
_PROCESSORS = {
    "RepetitionPenaltyLogitsProcessor": ("repetition_penalty", "penalty"),
    "MinLengthLogitsProcessor": ("fewest_tokens", "min_length"),
    "MinNewTokensLengthLogitsProcessor": ("fewest_tokens", "min_new_tokens"),
    "TemperatureLogitsWarper": ("temperature", "temperature"),
    "TopKLogitsWarper": ("top_k", "top_k"),
    "TopPLogitsWarper": ("top_p", "top_p"),
    "MinPLogitsWarper": ("min_p", "min_p"),
}
# Arguments that we cannot honour, if they are given at all.
_BEYOND_US = (
    "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "synced_gpus", "assistant_model",
    "negative_prompt_ids", "custom_generate", *CACHE_NAMES, "inputs_embeds", "position_ids",
)  # fmt: skip
# The same, of the generation config.
_SETTINGS_BEYOND_US = (
    "stop_strings", "token_healing", "cache_implementation", "prefill_chunk_size",
    "output_scores", "output_logits", "output_attentions", "output_hidden_states",
)  # fmt: skip
_PREPARED = {"attention_mask", "position_ids", *CACHE_NAMES, "use_cache", "logits_to_keep"}


class Request(NamedTuple):
    prompt: Tensor
    mask: Tensor | None
    rules: SamplingOptions
    returns_dict: bool
    uses_cache: bool


def request_of(model: Any, options: dict[str, Any]) -> Request:
    """The stock generate prepares the call, and raises its own errors. Ours is Refusal."""
    for name in _BEYOND_US:
        given = options.get(name)
        if given is not None and given is not False and not (isinstance(given, list) and not given):
            raise Refusal(f"it was given {name}")
    for name in _SETTINGS_BEYOND_US:
        holders = options.get("generation_config"), model.generation_config
        values = [options.get(name), *(getattr(holder, name, None) for holder in holders)]
        value = next((value for value in values if value is not None), None)
        if value in ("static", "hybrid"):  # which would be built at its full length, and never used
            options = options | {name: "dynamic"}
        elif value and value != "dynamic":
            raise Refusal(f"it was asked for {name}")
    request: Request = type(model).generate(model, **options | {"custom_generate": _read})
    return request


def _read(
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
        if name not in _PREPARED and value is not None and value is not False:
            raise Refusal(f"it was given {name}")
    for criterion in stopping_criteria:
        if type(criterion).__name__ not in ("MaxLengthCriteria", "EosTokenCriteria") or not _is_stock(criterion):
            raise Refusal(f"it was asked for {type(criterion).__name__}")
    special = config._eos_token_tensor, config._pad_token_tensor
    ends, pad = (() if x is None else tuple(x.flatten().tolist()) for x in special)
    rules = SamplingOptions(config.max_length - length, 0, ends, pad[0] if pad else 0, samples=bool(config.do_sample))
    for processor in logits_processor:
        rules = _with_processor(rules, processor, length)
    mask = model_kwargs.get("attention_mask")
    return Request(input_ids, mask, rules, bool(config.return_dict_in_generate), bool(config.use_cache))


def _is_stock(rule: Any) -> bool:
    return is_library(type(rule).__call__)


def _with_processor(rules: SamplingOptions, processor: Any, length: int) -> SamplingOptions:
    name = type(processor).__name__
    usual = getattr(processor, "min_tokens_to_keep", 1) == 1 and getattr(processor, "filter_value", -math.inf) < -1e38
    if name not in _PROCESSORS or not usual or not _is_stock(processor):
        raise Refusal(f"it was asked for {name}")
    ignored = getattr(processor, "prompt_ignore_length", None)
    if isinstance(ignored, Tensor):  # each row's padding, in later releases of transformers
        rules = rules._replace(penalises_padding=False)
    elif ignored:
        raise Refusal(f"it was asked for {name}")
    rule, attribute = _PROCESSORS[name]
    value = getattr(processor, attribute)
    if rule == "fewest_tokens":
        value = max(rules.fewest_tokens, value - length * (attribute == "min_length"))
    return rules._replace(**{rule: value})
