"""Rotary position embedding in plain PyTorch."""

import torch
from torch import Tensor


def rotate_half(x: Tensor, interleaved: bool) -> Tensor:
    """Maps each pair (a, b) to (-b, a). Pairs are neighbours if `interleaved`, else half of the last axis apart."""
    if interleaved:
        return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), -1)


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> tuple[Tensor, Tensor]:
    rotary_dim = cos.shape[-1]

    def rotate(x: Tensor) -> Tensor:
        rotated = x[..., :rotary_dim]
        rotated = rotated * cos.unsqueeze(-3) + rotate_half(rotated, interleaved) * sin.unsqueeze(-3)
        rotated = rotated.to(x.dtype)
        return rotated if rotary_dim == x.shape[-1] else torch.cat((rotated, x[..., rotary_dim:]), -1)

    return rotate(q), rotate(k)
