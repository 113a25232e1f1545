"""The jobs of the decoding benchmarks: a model's shape, a call of `generate`, and the contenders."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.harness import decoding_checks as checks
from megawatt.harness import decoding_contenders as contenders
from megawatt.harness import models
from megawatt.harness.decoding_contenders import COMPILED, OURS, STOCK, DecodeContender
from megawatt.harness.interleaving import Budget

NEW_TOKENS = 256


class DecodeJob(NamedTuple):
    label: str
    architecture: models.Architecture
    batch: int = 1
    prompt: int = 32
    cached: int = 0  # tokens before the prompt, in a KV cache that the caller passes
    new_tokens: int = NEW_TOKENS
    max_stock_tokens: int = 32  # the stock loop is bound by the host, so more would only take longer
    options: Mapping[str, Any] = {}  # passed to generate
    contenders: tuple[DecodeContender, ...] = (STOCK, OURS)
    may_fall_back: bool = False  # to the stock loop; generate's output is then checked, and not Decoder's
    times_whole_calls: bool = False
    budget: Budget = Budget(5, seconds=2)
    device: str = "cuda"

    @property
    def has_experts(self) -> bool:
        return "num_experts" in self.architecture.shape

    @property
    def checked_steps(self) -> int:
        return checks.CHECKED_STEPS_WITH_EXPERTS if self.has_experts else checks.CHECKED_STEPS

    def tokens_of(self, contender: DecodeContender) -> int:
        return min(self.new_tokens, self.max_stock_tokens) if contender.name == STOCK.name else self.new_tokens


def _never_stop(input_ids: Tensor, scores: object, **_: object) -> Tensor:
    """Acts as a stopping criterion that reads the last tokens on the host, as a user's does."""
    return torch.tensor([token < 0 for token in input_ids[:, -1].tolist()], device=input_ids.device)


_1B, LLAMA_1B = "Llama-3.2-1B shape", models.Architecture("llama", models.LLAMA_1B)
_short = partial(DecodeJob, new_tokens=32, may_fall_back=True, budget=Budget(15, seconds=4.5))
_beside_compiled = partial(DecodeJob, contenders=(STOCK, OURS, COMPILED))
_VARIANTS = contenders.TOP_P, contenders.INT8, contenders.GRAPH_ENGINE, contenders.MERGED, contenders.ADAPTERS
JOBS = {
    "decode": DecodeJob(_1B, LLAMA_1B, contenders=(STOCK, OURS, *_VARIANTS, COMPILED)),
    "decode-long": DecodeJob(_1B, LLAMA_1B, prompt=8192, max_stock_tokens=NEW_TOKENS),  # to spread the prompt alike
    "decode-batch": DecodeJob(_1B, LLAMA_1B, batch=8),
    "decode-8b": DecodeJob(
        "Llama-3-8B shape",
        models.Architecture("llama", models.LLAMA_8B),
        contenders=(STOCK, OURS, contenders.NF4, contenders.INT4),
    ),
    "gemma-decode": _beside_compiled("Gemma3-1B shape", models.GEMMA3_1B, new_tokens=128),
    "moe-decode": DecodeJob(
        "6 layers of the Qwen3-30B-A3B shape",
        models.QWEN3_30B_A3B_6_LAYERS,
        new_tokens=64,
        contenders=(STOCK, OURS, contenders.COMPILED_WITH_EXPERTS),
    ),
    "moe-decode-30b": DecodeJob(
        "Qwen3-30B-A3B shape", models.QWEN3_30B_A3B_6_LAYERS.with_layers(48), max_stock_tokens=8
    ),
    "hybrid-decode": _beside_compiled("Qwen3.5-2B shape", models.QWEN3_5_2B_8_LAYERS.with_layers(24), new_tokens=32),
    "batch-decode": _beside_compiled(_1B, LLAMA_1B, batch=64, new_tokens=128),
    "nf4-decode": DecodeJob(
        f"{_1B} in NF4 with nested scales",
        LLAMA_1B,
        new_tokens=32,
        contenders=tuple(contenders.NF4._replace(name=each.name, compared_with=None) for each in (STOCK, OURS)),
    ),
    "short-call": DecodeJob(_1B, LLAMA_1B, new_tokens=8, times_whole_calls=True, budget=Budget(25, seconds=1)),
    "chat-turn": _short(
        f"{_1B}, a kept KV cache of 519 tokens, a Python stopping criterion, output_scores",
        LLAMA_1B,
        prompt=33,
        cached=519,
        options={"stopping_criteria": [_never_stop], "output_scores": True, "return_dict_in_generate": True},
    ),
    "beam": _short(f"{_1B}, 4 beams", LLAMA_1B, options={"num_beams": 4}),
}
