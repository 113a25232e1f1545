"""The quantised linear layers of bitsandbytes and torchao. Importing this tells the tracer of them."""

from typing import Any

from megawatt.patch.integrations.quantized import bitsandbytes, torchao
from megawatt.patch.integrations.quantized.bitsandbytes import LibraryLayerPatch, helpers_of

__all__ = ["LibraryLayerPatch", "helpers_of", "is_library_layer", "why_layer_is_stock"]


def is_library_layer(layer: Any) -> bool:
    return bitsandbytes.is_layer(layer) or torchao.is_layer(layer)


def why_layer_is_stock(layer: Any) -> str | None:
    """Returns the reason that the weight of such a layer is no operand of our GEMMs, if there is one."""
    return bitsandbytes.why_stock(layer) if bitsandbytes.is_layer(layer) else torchao.why_stock(layer.weight)
