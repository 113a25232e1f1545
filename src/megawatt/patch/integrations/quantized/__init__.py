"""The quantised linear layers of bitsandbytes and torchao. Importing this tells the tracer of them."""

from typing import Any

from torch import nn

from megawatt.ops.matmul.formats.weight import QuantizedWeight
from megawatt.patch.base import is_plain
from megawatt.patch.integrations.quantized import bitsandbytes, mxfp4, torchao
from megawatt.patch.integrations.quantized.bitsandbytes import LibraryLayerPatch, helpers_of
from megawatt.runtime.refusal import Refusal

__all__ = ["LibraryLayerPatch", "helpers_of", "is_library_layer", "weight_operand", "why_layer_is_stock"]


def weight_operand(owner: nn.Module, name: str = "weight") -> QuantizedWeight | None:
    """Returns a layer's quantised weight as an operand over the layer's own tensors, or None if it is dense.

    Raises Refusal unless the layer computes `linear(x, dequantised weight, bias)`, in the dtype of the operand's
    format. The experts' weight is one matrix [E * out, in].
    """
    weight: Any = getattr(owner, name, None)
    if type(weight) is mxfp4.Mxfp4Weight:
        return mxfp4.operand_of(weight, weight.dtype)
    if name == "weight" and is_library_layer(owner):
        if (reason := why_layer_is_stock(owner)) is not None:
            raise Refusal(reason)
        return (bitsandbytes if bitsandbytes.is_layer(owner) else torchao).operand_of(owner)
    if is_plain(weight) and weight.itemsize > 1:
        return None
    raise Refusal(f"the {name} of a {type(owner).__name__} is in a format that no kernel reads")


def is_library_layer(layer: Any) -> bool:
    return bitsandbytes.is_layer(layer) or torchao.is_layer(layer)


def why_layer_is_stock(layer: Any) -> str | None:
    """Returns the reason that the weight of such a layer is no operand of our GEMMs, if there is one."""
    return bitsandbytes.why_stock(layer) if bitsandbytes.is_layer(layer) else torchao.why_stock(layer.weight)
