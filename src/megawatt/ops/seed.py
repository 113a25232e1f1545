"""The seed of a dropout mask."""

import torch
from torch import Tensor


def draw_seed(like: Tensor) -> Tensor:
    """Draws a seed on the device of `like`.

    It comes from PyTorch's generator, so it follows manual_seed, checkpointing and CUDA graphs.
    """
    return torch.randint(2**62, (1,), device=like.device)
