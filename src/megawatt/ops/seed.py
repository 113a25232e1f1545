"""The seed of a dropout mask."""

import torch
from torch import Tensor


def draw_seed(beside: Tensor) -> Tensor:
    """Drawn on the device by PyTorch's generator, so it follows manual_seed, checkpointing and CUDA graphs."""
    return torch.randint(2**62, (1,), device=beside.device)
