"""A launch of sample.cu."""

import functools
import struct
from pathlib import Path

import torch
from torch import Tensor

from megawatt.engines.decode.sampling import TokenSampler
from megawatt.runtime.cuda import CudaKernel

MAX_VOCABULARY = 1 << 18
_CLUSTER = 8
_DRAW = struct.Struct("6Pq3i4f")


class HopperSampler(TokenSampler):
    def pick(self, scores: Tensor, uniforms: Tensor | None, may_end: bool) -> Tensor:
        rules, (rows, vocabulary) = self.rules, scores.shape
        tokens = scores.new_empty(rows, dtype=torch.int64)
        fields = (
            scores, tokens, self.running, self.seen, self.ends, uniforms, rules.pad_token, len(rules.end_tokens),
            may_end, rules.top_k if rules.top_k < vocabulary else 0,
            rules.repetition_penalty, rules.temperature, rules.top_p, rules.min_p,
        )  # fmt: skip
        kernel_for(vocabulary).run(rows * _CLUSTER, _DRAW, fields)
        return tokens


@functools.cache
def kernel_for(vocabulary: int) -> CudaKernel:
    written = {"settings.cuh": f"constexpr int VOCABULARY = {vocabulary};"}
    return CudaKernel(Path(__file__).with_name("sample.cu"), "sample_tokens_kernel", written, "sm_90a", 1024, 0)
