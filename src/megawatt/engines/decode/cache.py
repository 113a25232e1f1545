"""The keys and values of a batch, in buffers that keep their addresses until they have to grow."""

import torch
from torch import Tensor

from megawatt.runtime.arithmetic import ceil_div

_STEP = 256


class KVCache:
    def __init__(self, batch: int, device: torch.device) -> None:
        # Where each row's padding ends, on the host and on the device.
        self.padding, self.starts = [0] * batch, torch.zeros(batch, dtype=torch.int64, device=device)
        self.length = self.capacity = 0
        self.layers: dict[int, list[Tensor]] = {}  # keys and values, [B, heads, capacity, D]

    @property
    def bytes(self) -> int:
        return sum(x.nbytes for pair in self.layers.values() for x in pair)

    @property
    def is_padded(self) -> bool:
        return any(self.padding)

    @property
    def longest_row(self) -> int:
        return self.length - min(self.padding)

    def clear(self, padding: list[int]) -> None:
        self.length, self.padding = 0, padding
        self.starts.copy_(torch.tensor(padding, device="cpu"), non_blocking=True)

    def reserve(self, length: int) -> None:
        """Grows by half at least, a buffer at a time."""
        if length > self.capacity:
            capacity = ceil_div(max(length, self.capacity * 3 // 2), _STEP) * _STEP
            for pair in self.layers.values():
                for index, old in enumerate(pair):
                    pair[index] = _holding(old[:, :, : self.length], capacity)
            self.capacity = capacity

    def fill(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """With a prompt's."""
        if layer not in self.layers:
            self.layers[layer] = [_holding(x, self.capacity) for x in (keys, values)]
        else:
            for buffer, x in zip(self.layers[layer], (keys, values), strict=True):
                buffer[:, :, : x.shape[2]] = x

    def append(self, layer: int, keys: Tensor, values: Tensor, slot: Tensor) -> list[Tensor]:
        """One token's, at a slot that only the device need know. Returns the whole buffers."""
        pairs = zip(self.layers[layer], (keys, values), strict=True)
        return [buffer.index_copy_(2, slot, x) for buffer, x in pairs]


def _holding(x: Tensor, capacity: int) -> Tensor:
    buffer = x.new_zeros((*x.shape[:2], capacity, x.shape[3]))
    buffer[:, :, : x.shape[2]] = x
    return buffer
