"""What a prepared call of generate asks of our loop."""

import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from megawatt.engines.decode.sampling import SamplingOptions
from megawatt.graph.origin import is_library
from megawatt.patch.integrations.transformers.decoding.call import GenerateCall
from megawatt.patch.integrations.transformers.decoding.model_inputs import first_extra_input

# In the order in which transformers applies them, each with its field of SamplingOptions and its own attribute for it.
_PENALTIES = {
    "RepetitionPenaltyLogitsProcessor": ("repetition_penalty", "penalty"),
    "MinLengthLogitsProcessor": ("min_new_tokens", "min_length"),
    "MinNewTokensLengthLogitsProcessor": ("min_new_tokens", "min_new_tokens"),
}
WARPERS = {
    "TemperatureLogitsWarper": "temperature",
    "TopKLogitsWarper": "top_k",
    "TopPLogitsWarper": "top_p",
    "MinPLogitsWarper": "min_p",
}
_PROCESSORS = _PENALTIES | {name: (field, field) for name, field in WARPERS.items()}
_CRITERIA = ("MaxLengthCriteria", "EosTokenCriteria")


class Request(NamedTuple):
    prompt: Tensor
    mask: Tensor | None
    sampling: SamplingOptions  # without the processors, if it has rules
    returns_dict: bool
    uses_cache: bool
    reads_length: bool  # the least or the greatest length counts the prompt too
    has_rules: bool  # processors, criteria or scores that need Python between the steps
    has_other_inputs: bool  # than tokens, their mask and a cache


def parse_request(call: GenerateCall) -> Request:
    input_ids, processors, criteria, config, model_kwargs = call.prepared
    length, given = input_ids.shape[1], call.callbacks
    special = config._eos_token_tensor, config._pad_token_tensor
    eos_tokens, pad = (() if x is None else tuple(x.flatten().tolist()) for x in special)
    max_new_tokens = max(criteria.max_length - length, 1)
    sampling = SamplingOptions(max_new_tokens, 0, eos_tokens, pad[0] if pad else 0, do_sample=bool(config.do_sample))
    has_rules = (
        bool(config.return_dict_in_generate and (config.output_scores or config.output_logits))
        or not all(_is_known(each, _CRITERIA, given) for each in criteria)
        or not all(_is_known(each, _PROCESSORS, given) for each in processors)
    )
    has_other_inputs = (
        first_extra_input(call.model, model_kwargs) is not None
        or call.options.get("position_ids") is not None
        or config.prefill_chunk_size is not None
    )
    return Request(
        input_ids,
        model_kwargs.get("attention_mask"),
        sampling if has_rules else _with_processors(sampling, processors, length),
        bool(config.return_dict_in_generate),
        bool(config.use_cache),
        config.max_new_tokens is None or bool(config.min_length and config.min_new_tokens is None),
        has_rules,
        has_other_inputs,
    )


def split_warpers(call: GenerateCall, sampling: SamplingOptions) -> tuple[list[Any], SamplingOptions]:
    """Returns the processors without their last ones that our sampler can apply, and the options with those."""
    rest, given = list(call.prepared.processors), call.callbacks
    while rest and _is_known(rest[-1], WARPERS, given):
        sampling = _with_processors(sampling, [rest.pop()], 0)
    return rest, sampling


def has_stock_defaults(rule: Any) -> bool:
    """Returns whether a rule is a library's, and filters as our sampler does."""
    filters_alike = getattr(rule, "min_tokens_to_keep", 1) == 1 and getattr(rule, "filter_value", -math.inf) < -1e38
    return filters_alike and is_library(type(rule).__call__)


def _is_known(rule: Any, names: Container[str], given: Sequence[Any]) -> bool:
    """Returns whether our sampler can stand for a rule. One of the caller's may change, or come in another order."""
    ignored = getattr(rule, "prompt_ignore_length", None)
    return (
        type(rule).__name__ in names
        and has_stock_defaults(rule)
        and all(rule is not each for each in given)
        and (isinstance(ignored, Tensor) or not ignored)
    )


def _with_processors(sampling: SamplingOptions, processors: Sequence[Any], length: int) -> SamplingOptions:
    for processor in processors:
        if isinstance(getattr(processor, "prompt_ignore_length", None), Tensor):  # each row's padding
            sampling = sampling._replace(penalises_padding=False)
        field, attribute = _PROCESSORS[type(processor).__name__]
        value = getattr(processor, attribute)
        if field == "min_new_tokens":
            value = max(sampling.min_new_tokens, value - length * (attribute == "min_length"))
        sampling = sampling._replace(**{field: value})
    return sampling
