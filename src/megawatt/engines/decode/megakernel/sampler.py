"""The token sampler of both engines on an NVIDIA GPU, which launches sample.cu or greedy.cu."""

import functools
import struct
from pathlib import Path

import torch
from torch import Tensor

from megawatt.engines.decode.sampling import TokenSampler
from megawatt.runtime.cuda import NUMBER_TYPES, CudaKernel, number_macros, why_no_nvrtc
from megawatt.runtime.device import device_info
from megawatt.runtime.nvrtc import nvrtc_arch
from megawatt.runtime.targets import DeviceInfo

MAX_VOCAB_SIZE = 1 << 18
_CLUSTER = 8
_THREADS_PER_SM = 1024  # that both kernels' launch bounds allow
_SAMPLE_ARGS = struct.Struct("7Pq4i4f")  # `SampleArgs`, in sample_row.cuh


class CudaSampler(TokenSampler):
    _workspace: Tensor | None = None  # of cluster.cuh

    def select(self, scores: Tensor, uniforms: Tensor | None, allow_eos: bool) -> Tensor:
        options, (rows, vocab_size), gpu = self.options, scores.shape, device_info(scores)
        tokens = scores.new_empty(rows, dtype=torch.int64)
        kernel = kernel_for(vocab_size, scores.dtype, uniforms is None, gpu)
        at_once = gpu.sm_count * _THREADS_PER_SM // kernel.threads // _CLUSTER if kernel.cooperative else max(rows, 1)
        if kernel.cooperative and self._workspace is None:
            self._workspace = scores.new_zeros((at_once, 32 + 2 * _CLUSTER * kernel.threads), dtype=torch.int32)
        for first_row in range(0, rows, at_once):
            fields = (
                scores, tokens, self.running, self.seen, self.eos_tokens, uniforms, self._workspace, options.pad_token,
                first_row, len(options.eos_tokens), allow_eos, options.top_k if options.top_k < vocab_size else 0,
                options.repetition_penalty, options.temperature, options.top_p, options.min_p,
            )  # fmt: skip
            kernel.run(min(rows - first_row, at_once) * _CLUSTER, _SAMPLE_ARGS, fields)
        return tokens


def takes(vocab_size: int, like: Tensor) -> bool:
    """Returns whether it can sample from logits with the device and dtype of `like`."""
    gpu = device_info(like)
    can_run = like.is_cuda and gpu.capability >= 80 and gpu.sm_count >= _CLUSTER and why_no_nvrtc(like) is None
    return can_run and vocab_size <= MAX_VOCAB_SIZE and like.dtype in NUMBER_TYPES


@functools.cache
def kernel_for(vocab_size: int, dtype: torch.dtype, is_greedy: bool, gpu: DeviceInfo) -> CudaKernel:
    name, threads = ("greedy", 256) if is_greedy else ("sample", 1024)
    settings = [f"constexpr int VOCAB_SIZE = {vocab_size}, THREADS = {threads};", *number_macros(dtype)]
    source, headers = Path(__file__).with_name(f"{name}.cu"), {"settings.cuh": "\n".join(settings)}
    return CudaKernel(source, f"{name}_tokens_kernel", headers, nvrtc_arch(gpu), threads, 0, gpu.capability != 90)
