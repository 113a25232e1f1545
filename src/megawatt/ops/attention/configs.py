"""Tile sizes for the portable attention kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from megawatt.runtime.device import card_of
from megawatt.runtime.launch import power_of_two

_L2_SHARE_BYTES = 24 << 20


class Config(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None  # a cap that lets another program share the multiprocessor

    def constants(self) -> dict[str, int]:
        sizes = {"BLOCK_M": self.queries, "BLOCK_N": self.keys, "num_warps": self.warps, "num_stages": self.stages}
        return sizes if self.registers is None else sizes | {"maxnreg": self.registers}


# By kernel, then by padded head size, for 16-bit inputs.
_HOPPER = {
    "forward": {64: Config(64, 64, 4, 3, 128), 128: Config(64, 64, 4, 3), 256: Config(128, 64, 8, 2)},
    "queries": {64: Config(64, 64, 4, 3), 128: Config(64, 32, 4, 3), 256: Config(128, 32, 8, 3)},
    "keys": {64: Config(64, 64, 4, 3), 128: Config(64, 128, 8, 3), 256: Config(64, 64, 8, 2)},
}
_OTHER = {
    "forward": {64: Config(128, 64, 4, 2), 128: Config(128, 32, 8, 2), 256: Config(64, 32, 8, 1)},
    "queries": {64: Config(64, 64, 4, 2), 128: Config(64, 32, 4, 2), 256: Config(32, 32, 8, 1)},
    "keys": {64: Config(32, 64, 4, 2), 128: Config(32, 64, 8, 2), 256: Config(32, 32, 8, 1)},
}


def choose(kernel: str, q: Tensor, v: Tensor, bias: Tensor | None, mask: Tensor | None) -> Config:
    card = card_of(q)
    width = max(power_of_two(max(q.shape[3], v.shape[3])), 64)
    if card.arch == "interpreter":
        return Config(64, 64, 4, 1)
    if width > 256 or q.dtype == torch.float32:
        side = 32 if width <= 128 else 16
        return Config(side, side, 4 if width <= 64 else 8, 1)
    config = (_HOPPER if card.arch == "sm_90" else _OTHER)[kernel][width]
    if bias is not None or mask is not None:
        # Their tiles take registers, and shared memory in every stage.
        warps = 4 if width <= 128 else 8
        return Config(32, 64, warps, 2) if kernel == "keys" else Config(64, 32, warps, 2)
    return config


def section(q: Tensor, k: Tensor, owned_heads: int) -> int:
    """How many matrices take turns, such that what they stream stays in L2."""
    streamed = 2 * k.shape[2] * k.shape[3] * k.itemsize * k.shape[1] * q.shape[1] // max(owned_heads, 1) ** 2
    return int(_L2_SHARE_BYTES // max(streamed, 1 << 16) + 1) if isinstance(streamed, int) else 1
