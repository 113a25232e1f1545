"""Semaphores that tell a program whether it is the last of its group to finish. Kernels reset them to zero."""

import torch
from torch import Tensor

from megawatt.runtime import private

SEMAPHORE_COUNT = 4096

# Kernels of one stream never overlap, so they share one buffer. That saves a launch to clear it.
_by_stream: dict[tuple[int, int], Tensor] = {}


def semaphores_for(like: Tensor) -> Tensor:
    """Returns zeroed semaphores for the current stream of the tensor's device."""
    if torch.compiler.is_compiling() or not like.is_cuda:
        return _zeros(like)
    key = like.get_device(), private.raw_stream(like.get_device())
    if key not in _by_stream:
        if torch.cuda.is_current_stream_capturing():
            return _zeros(like)
        with torch.inference_mode(False):
            _by_stream[key] = _zeros(like)
    return _by_stream[key]


def _zeros(like: Tensor) -> Tensor:
    return torch.zeros(SEMAPHORE_COUNT, dtype=torch.int32, device=like.device)
