"""Chooses each request's next token on the device, after the manager's logits processors."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching.requests import FutureRequestState

from megawatt.engines.decode.batch_engine import MAX_ROWS
from megawatt.engines.decode.samplers import sampler_for
from megawatt.engines.decode.sampling import SamplingOptions, TokenSampler
from megawatt.patch.integrations.transformers.decoding.request import WARPERS, has_stock_defaults

_PER_REQUEST = "ContinuousBatching"  # the prefix of a warper that takes a value from each request
_MAX_GROUPS = 16  # of requests with equal options, each of which takes a launch


class TokenChoice:
    """Samples each request's next token. `processors` is the manager's `ContinuousBatchingLogitsProcessorList`."""

    def __init__(self, processors: Any, do_sample: bool, returns_logprobs: bool) -> None:
        self._processors, self._do_sample, self._returns_logprobs = processors, do_sample, returns_logprobs
        self._options = None if returns_logprobs else _as_options(processors.logits_processor, do_sample)
        self._sampler: TokenSampler | None = None

    def check(self, own_options: dict[str, Any]) -> None:
        self._processors.check_kwargs(own_options)
        if not own_options.get("temperature", 1) > 0:
            raise ValueError(f"temperature must be positive, got {own_options['temperature']}")

    def __call__(self, states: Sequence[Any], last_tokens: Tensor, logits: Tensor) -> Sequence[Tensor]:
        """Returns the tokens, and their log-probabilities if those were asked for."""
        groups = defaultdict[tuple[Any, ...], list[int]](list)
        for index, state in enumerate(states if self._processors.tensors_required else ()):
            groups[tuple(state.logit_processor_kwargs.items())].append(index)
        if self._options is None or len(groups) > _MAX_GROUPS:
            return self._after_stock_processors(states, last_tokens, logits)
        if len(groups) <= 1:
            return (self._sampled(self._options, dict(*groups), logits),)
        order = torch.tensor([index for group in groups.values() for index in group], device="cpu")
        order = order.to(logits.device, non_blocking=True)
        parts = zip(groups, logits[order].split(list(map(len, groups.values()))), strict=True)
        tokens = torch.cat([self._sampled(self._options, dict(own), part) for own, part in parts])
        return (torch.empty_like(tokens).index_copy_(0, order, tokens),)

    def _sampled(self, options: SamplingOptions, own: dict[str, Any], logits: Tensor) -> Tensor:
        if self._sampler is None:
            self._sampler = sampler_for(options, logits.new_zeros((MAX_ROWS, 1), dtype=torch.int64), logits)
        own = {name: value for name, value in own.items() if name in WARPERS.values()}
        if own.get("top_k", 2) <= 1 or own.get("top_p", 1) <= 0:  # one token is always kept
            own = {"do_sample": False}
        self._sampler.options = options = options._replace(**own)
        uniforms = torch.rand(len(logits), dtype=torch.float32, device=logits.device) if options.do_sample else None
        return self._sampler.select(logits, uniforms, True)

    def _after_stock_processors(self, states: Sequence[Any], last_tokens: Tensor, logits: Tensor) -> Sequence[Tensor]:
        processors = self._processors
        arguments = logits.new_empty((processors.tensors_required, len(logits)), dtype=torch.int32)
        if processors.tensors_required:
            processors.prepare_tensor_args([FutureRequestState(state, True, 0, 1) for state in states], arguments)
        scores = processors(last_tokens, logits.to(torch.float32, copy=True), arguments)
        # The Gumbel-max trick. A draw of 0 would let a forbidden token win.
        draws = torch.empty_like(scores).exponential_().clamp_(min=1e-30) if self._do_sample else None
        tokens = (scores if draws is None else scores - draws.log_()).argmax(1)
        return (tokens, scores.log_softmax(1).gather(1, tokens[:, None])[:, 0]) if self._returns_logprobs else (tokens,)


def _as_options(processors: Sequence[Any], do_sample: bool) -> SamplingOptions | None:
    """Returns the options that do what these processors do, if there are any."""
    names = [type(each).__name__.removeprefix(_PER_REQUEST) for each in processors]
    if names != [name for name in WARPERS if name in names] or not all(map(has_stock_defaults, processors)):
        return None
    values = {WARPERS[name]: getattr(each, WARPERS[name]) for name, each in zip(names, processors, strict=True)}
    return SamplingOptions(1, do_sample=do_sample, **values)
