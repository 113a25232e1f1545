"""Counters by which the last of several programs knows that it is the last. A kernel leaves them at zero."""

import torch
from torch import Tensor

from megawatt.runtime import private

SEMAPHORE_COUNT = 4096

# Kernels of one stream never overlap, so they can share. That saves a launch which would only clear them.
_by_stream: dict[tuple[int, int], Tensor] = {}


def semaphores_for(beside: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or not beside.is_cuda:
        return _zeros(beside)
    key = beside.get_device(), private.raw_stream(beside.get_device())
    if key not in _by_stream:
        if torch.cuda.is_current_stream_capturing():
            return _zeros(beside)
        with torch.inference_mode(False):
            _by_stream[key] = _zeros(beside)
    return _by_stream[key]


def _zeros(beside: Tensor) -> Tensor:
    return torch.zeros(SEMAPHORE_COUNT, dtype=torch.int32, device=beside.device)
