"""Weight-only int8 quantisation: symmetric, with one scale for each output channel."""

import torch
from torch import Tensor

from megawatt.ops.matmul.formats.weight import QuantizedWeight, WeightFormat
from megawatt.runtime.launch_modes import compile_pool


def fake_quantize(weight: Tensor) -> Tensor:
    """Returns the weight quantised to int8 and dequantised again. This is the kernel's reference."""
    scales = (weight.float().abs().amax(1, keepdim=True) / 127).clamp(min=1e-30)
    return (weight.float() / scales).round() * scales


class Int8Weights:
    def __init__(self) -> None:
        self._entries: dict[tuple[object, ...], tuple[Tensor, Tensor, Tensor]] = {}

    def get(self, weight: Tensor) -> QuantizedWeight:
        """Returns a weight [out, in] in int8. Its values and scales keep their addresses."""
        key, (rows, cols) = (weight.data_ptr(), weight.shape, weight.stride()), weight.shape
        if (entry := self._entries.get(key)) is None:
            values = weight.new_empty(weight.shape, dtype=torch.int8)
            entry = weight.detach(), values, weight.new_empty((rows, 1), dtype=torch.float32)
            _quantize(*entry)
            if compile_pool.value is None:  # a dry run has launched nothing
                self._entries[key] = entry
        return QuantizedWeight(WeightFormat(rows, cols, cols, weight.dtype), *entry[1:])

    def refresh(self) -> None:
        """Quantises all weights again, since merging an adapter changes them undetectably.

        Checking for a change would cost as much as this does.
        """
        _quantize(*(x for entry in self._entries.values() for x in entry))


def _quantize(*triples: Tensor) -> None:
    from megawatt.engines.decode.int8_kernel import quantize_weights

    if triples:
        quantize_weights(*triples)
