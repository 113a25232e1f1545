"""A batch's KV cache, in contiguous buffers that keep their addresses until they have to grow."""

import torch
from torch import Tensor

from megawatt.runtime.arithmetic import ceil_div

_CAPACITY_MULTIPLE = 256


class KVCache:
    def __init__(self, batch: int, device: torch.device) -> None:
        # Where each sequence's left padding ends, on the host and on the device.
        self.padding, self.starts = [0] * batch, torch.zeros(batch, dtype=torch.int64, device=device)
        self.length = self.capacity = 0
        self.layers: dict[int, list[Tensor]] = {}  # keys and values, [B, kv_heads, capacity, head_dim]

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for pair in self.layers.values() for x in pair)

    @property
    def is_padded(self) -> bool:
        return any(self.padding)

    @property
    def max_seq_len(self) -> int:
        return self.length - min(self.padding)

    def clear(self, padding: list[int]) -> None:
        self.length, self.padding = 0, padding
        self.starts.copy_(torch.tensor(padding, device="cpu"), non_blocking=True)

    def reserve(self, length: int) -> None:
        """Makes room for `length` tokens. It grows by at least half, one buffer at a time to limit peak memory."""
        if length > self.capacity:
            capacity = ceil_div(max(length, self.capacity * 3 // 2), _CAPACITY_MULTIPLE) * _CAPACITY_MULTIPLE
            for pair in self.layers.values():
                for index, old in enumerate(pair):
                    pair[index] = _padded_to(old[:, :, : self.length], capacity)
            self.capacity = capacity

    def fill(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """Writes a prompt's keys and values, and allocates the layer's buffers on first use."""
        if layer not in self.layers:
            self.layers[layer] = [_padded_to(x, self.capacity) for x in (keys, values)]
        else:
            for buffer, x in zip(self.layers[layer], (keys, values), strict=True):
                buffer[:, :, : x.shape[2]] = x

    def append(self, layer: int, keys: Tensor, values: Tensor, slot: Tensor) -> list[Tensor]:
        """Writes one token's keys and values at `slot`, a device tensor, and returns the layer's whole buffers."""
        pairs = zip(self.layers[layer], (keys, values), strict=True)
        return [buffer.index_copy_(2, slot, x) for buffer, x in pairs]


def _padded_to(x: Tensor, capacity: int) -> Tensor:
    buffer = x.new_zeros((*x.shape[:2], capacity, x.shape[3]))
    buffer[:, :, : x.shape[2]] = x
    return buffer
