"""Rotary position embedding in plain PyTorch."""

import torch
from torch import Tensor


def quarter_turn(x: Tensor, interleaved: bool) -> Tensor:
    """Each pair (a, b) becomes (-b, a). Pairs are neighbours if `interleaved`, else half the width apart."""
    if interleaved:
        return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), -1)


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> tuple[Tensor, Tensor]:
    width = cos.shape[-1]

    def rotate(x: Tensor) -> Tensor:
        turned = x[..., :width]
        turned = turned * cos.unsqueeze(-3) + quarter_turn(turned, interleaved) * sin.unsqueeze(-3)
        turned = turned.to(x.dtype)
        return turned if width == x.shape[-1] else torch.cat((turned, x[..., width:]), -1)

    return rotate(q), rotate(k)
