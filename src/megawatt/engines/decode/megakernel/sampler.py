"""The token sampler of both engines on Hopper, which launches sample.cu."""

import functools
import struct
from pathlib import Path

import torch
from torch import Tensor

from megawatt.engines.decode.sampling import TokenSampler
from megawatt.runtime.cuda import NUMBER_TYPES, CudaKernel, number_macros

MAX_VOCAB_SIZE = 1 << 18
_CLUSTER = 8
_SAMPLE_ARGS = struct.Struct("6Pq3i4f")  # `SampleArgs`, in sample.cu


class HopperSampler(TokenSampler):
    def select(self, scores: Tensor, uniforms: Tensor | None, allow_eos: bool) -> Tensor:
        options, (rows, vocab_size) = self.options, scores.shape
        tokens = scores.new_empty(rows, dtype=torch.int64)
        fields = (
            scores, tokens, self.running, self.seen, self.eos_tokens, uniforms, options.pad_token,
            len(options.eos_tokens), allow_eos, options.top_k if options.top_k < vocab_size else 0,
            options.repetition_penalty, options.temperature, options.top_p, options.min_p,
        )  # fmt: skip
        kernel_for(vocab_size, scores.dtype).run(rows * _CLUSTER, _SAMPLE_ARGS, fields)
        return tokens


def takes(vocab_size: int, dtype: torch.dtype) -> bool:
    return vocab_size <= MAX_VOCAB_SIZE and dtype in NUMBER_TYPES


@functools.cache
def kernel_for(vocab_size: int, dtype: torch.dtype) -> CudaKernel:
    headers = {"settings.cuh": "\n".join([f"constexpr int VOCAB_SIZE = {vocab_size};", *number_macros(dtype)])}
    return CudaKernel(Path(__file__).with_name("sample.cu"), "sample_tokens_kernel", headers, "sm_90a", 1024, 0)
