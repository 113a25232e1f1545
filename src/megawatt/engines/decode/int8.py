"""Copies of weights in int8, with a scale for each row."""

import torch
from torch import Tensor


def rounded(weight: Tensor) -> Tensor:
    """What a copy holds, in plain PyTorch."""
    scales = (weight.float().abs().amax(1, keepdim=True) / 127).clamp(min=1e-30)
    return (weight.float() / scales).round() * scales


class Int8Weights:
    def __init__(self) -> None:
        self._made: dict[tuple[int, torch.Size], tuple[Tensor, Tensor, Tensor]] = {}

    def of(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The values and the scales for a weight [out, in]. They keep their addresses."""
        key = weight.data_ptr(), weight.shape
        if key not in self._made:
            values = weight.new_empty(weight.shape, dtype=torch.int8)
            made = weight.detach(), values, weight.new_empty(len(weight), dtype=torch.float32)
            _fill(*made)
            self._made[key] = made
        return self._made[key][1:]

    def refresh(self) -> None:
        """Merging an adapter changes weights without a trace, and to compare would cost as much as this."""
        _fill(*(x for made in self._made.values() for x in made))


def _fill(*triples: Tensor) -> None:
    from megawatt.engines.decode.int8_kernel import fill_copies

    if triples:
        fill_copies(*triples)
