"""Calls into compressed-tensors, for what no kernel of ours does."""

import importlib
from typing import Any

from torch import Tensor


def dequantized(layer: Any) -> Tensor:
    """Returns the dense weight, and leaves the layer packed."""
    scheme, compressors = layer.quantization_scheme, importlib.import_module("compressed_tensors.compressors")
    compressor = compressors.BaseCompressor.get_value_from_registry(getattr(scheme.format, "value", scheme.format))
    state = {name: x.detach() for name, x in layer._parameters.items() if x is not None}
    weight: Tensor = compressor.decompress(state, scheme)["weight"]
    return weight


def decompress(module: Any) -> None:
    """Expands the module's weight for good."""
    importlib.import_module("compressed_tensors.compressors").decompress_module(module)


def quantized_activations(layer: Any, x: Tensor, side: str) -> Tensor:
    """Returns x as the layer quantises it on that side, which is "input" or "output"."""
    args = getattr(layer.quantization_scheme, f"{side}_activations")
    if args is not None and vars(layer).get("quantization_enabled", True):
        x = importlib.import_module("compressed_tensors.quantization").forward_quantize(layer, x, side, args)
    return x
