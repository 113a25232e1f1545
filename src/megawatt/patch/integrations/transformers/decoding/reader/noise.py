"""Random float64 tensors, as views of one pool for each scale, since drawing them all would take most of the time."""

import math

import torch
from torch import Tensor

_STARTS, _STEP = 4099, 61  # both prime, so that views begin at each place once before any repeats


class NoisePools:
    def __init__(self) -> None:
        self._generator, self._count = torch.Generator().manual_seed(0), 0
        self._pools: dict[tuple[float, float], Tensor] = {}

    def draw(self, shape: tuple[int, ...], std: float, mean: float = 0.0) -> Tensor:
        size = math.prod(shape)
        if (pool := self._pools.get((std, mean))) is None or len(pool) < size + _STARTS:
            pool = torch.randn(size + _STARTS, generator=self._generator, dtype=torch.float32).double() * std + mean
            self._pools[std, mean] = pool
        self._count += 1
        return pool.narrow(0, self._count * _STEP % _STARTS, size).view(shape)

    def matrix(self, shape: tuple[int, ...], gain: float, transposed: bool = False) -> Tensor:
        """Returns weights [..., out, in], or their transposes."""
        *rest, rows, cols = shape
        return self.draw((*rest, cols, rows) if transposed else shape, gain * cols**-0.5)
