"""The grouped matmul in plain PyTorch."""

import itertools

import torch
from torch import Tensor

BAD_OFFSETS = "offsets must be non-decreasing, and must stay within the rows"


def grouped_matmul(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    bounds = [0, *offsets.tolist(), len(a)]
    sizes = [end - begin for begin, end in itertools.pairwise(bounds)]
    if any(size < 0 for size in sizes):
        raise ValueError(BAD_OFFSETS)
    *parts, rest = a.split(sizes)
    products = [part @ matrix for part, matrix in zip(parts, b.unbind(), strict=True)]
    return torch.cat([*products, products[0].new_zeros(len(rest), b.shape[2])])
