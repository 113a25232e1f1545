"""The map between a [batch, length] grid of positions and a flat row of tokens."""

import copy
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from megawatt.runtime.arithmetic import ceil_div, clamp, next_power_of_two

Ranges = Sequence[tuple[int, int]]  # for each row, its first position and the one after its last


def bucket_of(tokens: int) -> int:
    """Returns the length of the flat row. Each has its own launch plans, and larger ones are whole tiles of a GEMM."""
    ceiling = next_power_of_two(max(tokens, 2))
    step = clamp(ceiling // 16, min(256, ceiling), 512)
    return ceil_div(max(tokens, 1), step) * step


def kept_of(ranges: Ranges) -> Ranges:
    """Adds the last position of a row's left padding, which predicts its first token and so often has a label."""
    return [(max(start - 1, 0), stop) for start, stop in ranges]


class FlatLayout:
    """The kept positions in order, and then copies of one of them up to the bucket, whose gradients are zero."""

    def __init__(self, kept: Ranges, length: int, device: torch.device) -> None:
        starts, stops = torch.tensor(kept, device="cpu").t()[..., None]
        positions = torch.arange(length, device="cpu")
        is_kept = (positions >= starts) & (positions < stops)
        index, sizes = is_kept.flatten().nonzero()[:, 0], stops - starts
        self.shape, self.count = is_kept.shape, len(index)
        self.drops, self.bucket = self.count < is_kept.numel(), bucket_of(self.count)
        index = torch.cat((index, index[:1].expand(self.bucket - self.count)))
        self.is_kept, self._index = is_kept.to(device), index.to(device)
        self._shifts = (sizes.cumsum(0) - stops).to(device)  # from a row's positions to the flat row's

    def with_other_buckets(self) -> Iterator["FlatLayout"]:
        """Yields this layout, and the same cut or filled to each bucket that other batches are likely to need."""
        yield self
        lengths = range(self.count * 2 // 5, self.count * 3 // 2, max(self.count // 16, 1))
        for bucket in sorted(set(map(bucket_of, lengths)) - {self.bucket}):
            other = copy.copy(self)
            other.count, other.bucket = min(self.count, bucket), bucket
            other._index = self._index[torch.arange(bucket, device=self._index.device) % self.count]
            yield other

    def gather(self, x: Tensor) -> Tensor:
        """Maps [batch or 1, length, ...] to [1, bucket, ...]."""
        index = self._index if len(x) == self.shape[0] else self._index % self.shape[1]
        return x.flatten(0, 1).index_select(0, index)[None]

    def gather_gradient(self, grad: Tensor) -> Tensor:
        """Returns the gradient of the argument of `unflatten`."""
        flat = self.gather(grad.reshape(*self.shape, -1))
        flat[:, self.count :].zero_()
        return flat[0] if grad.ndim == 2 else flat

    def scatter(self, flat: Tensor) -> Tensor:
        """Maps [1, bucket, ...] to [batch, length, ...]. A position that was dropped gets some other token."""
        if not self.drops:
            return flat[0, : self.count].view(*self.shape, *flat.shape[2:])
        return flat[0, (torch.arange(self.shape[1], device=flat.device) + self._shifts).clamp_(0, self.count - 1)]

    def unflatten(self, flat: Tensor) -> Tensor:
        """Scatters a layer's output. A router's [bucket, experts] becomes [batch * length, experts]."""
        return self.scatter(flat[None]).flatten(0, 1) if flat.ndim == 2 else self.scatter(flat)

    def gather_spans(self, spans: Tensor) -> Tensor:
        """Maps each query's interval of keys, [batch, 2, length], to [1, 2, bucket]. A copy sees only itself."""
        flat = self.gather((spans + self._shifts[..., None]).mT).mT
        own = torch.arange(self.count, self.bucket, device=spans.device)
        return torch.cat((flat[..., : self.count], torch.stack((own, own + 1))[None]), 2).to(spans.dtype)
