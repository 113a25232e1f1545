"""The token sampler of both engines on Hopper, which launches sample.cu or greedy.cu."""

import functools
import struct
from pathlib import Path

import torch
from torch import Tensor

from megawatt.engines.decode.sampling import TokenSampler
from megawatt.runtime.cuda import NUMBER_TYPES, CudaKernel, number_macros

MAX_VOCAB_SIZE = 1 << 18
_CLUSTER = 8
_SAMPLE_ARGS = struct.Struct("6Pq3i4f")  # `SampleArgs`, in sample_row.cuh


class HopperSampler(TokenSampler):
    def select(self, scores: Tensor, uniforms: Tensor | None, allow_eos: bool) -> Tensor:
        options, (rows, vocab_size) = self.options, scores.shape
        tokens = scores.new_empty(rows, dtype=torch.int64)
        fields = (
            scores, tokens, self.running, self.seen, self.eos_tokens, uniforms, options.pad_token,
            len(options.eos_tokens), allow_eos, options.top_k if options.top_k < vocab_size else 0,
            options.repetition_penalty, options.temperature, options.top_p, options.min_p,
        )  # fmt: skip
        kernel_for(vocab_size, scores.dtype, uniforms is None).run(rows * _CLUSTER, _SAMPLE_ARGS, fields)
        return tokens


def takes(vocab_size: int, dtype: torch.dtype) -> bool:
    return vocab_size <= MAX_VOCAB_SIZE and dtype in NUMBER_TYPES


@functools.cache
def kernel_for(vocab_size: int, dtype: torch.dtype, is_greedy: bool) -> CudaKernel:
    name, threads = ("greedy", 256) if is_greedy else ("sample", 1024)
    settings = [f"constexpr int VOCAB_SIZE = {vocab_size}, THREADS = {threads};", *number_macros(dtype)]
    source, headers = Path(__file__).with_name(f"{name}.cu"), {"settings.cuh": "\n".join(settings)}
    return CudaKernel(source, f"{name}_tokens_kernel", headers, "sm_90a", threads, 0)
