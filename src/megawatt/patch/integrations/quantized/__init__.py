"""The quantised layers of bitsandbytes, torchao and compressed-tensors. Importing this tells the tracer of them."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from megawatt.ops.matmul.formats.weight import InputQuantization, QuantizedWeight
from megawatt.patch.base import Patch, is_plain
from megawatt.patch.integrations.layers import is_compressed
from megawatt.patch.integrations.quantized import bitsandbytes, mxfp4, torchao
from megawatt.patch.integrations.quantized.compressed import formats as compressed
from megawatt.patch.integrations.quantized.compressed import patches
from megawatt.runtime.refusal import Refusal

HELPERS = (
    bitsandbytes.LibraryLayerPatch.pattern,
    patches.DecompressionPatch.pattern,
    patches.CompressedLayerPatch.pattern,
)


def helpers_in(root: nn.Module, installed: Iterable[Patch]) -> Iterator[Patch]:
    yield from bitsandbytes.helpers_of(installed)
    yield from patches.helpers_in(root)


def weight_operand(
    owner: nn.Module, name: str = "weight", *, takes_quantized_input: bool = False
) -> QuantizedWeight | None:
    """Returns a layer's quantised weight as an operand over the layer's own tensors, or None if it is dense.

    Raises Refusal unless the layer computes `linear(x, dequantised weight, bias)`, in the dtype of the operand's
    format. With `takes_quantized_input`, the caller rounds x as `input_quantization` says. The experts' weight is one
    matrix [E * out, in].
    """
    weight: Any = getattr(owner, name, None)
    if type(weight) is mxfp4.Mxfp4Weight:
        return mxfp4.operand_of(weight, weight.dtype)
    if name == "weight" and is_library_layer(owner):
        if (reason := why_layer_is_stock(owner)) is not None:
            raise Refusal(reason)
        if not compressed.is_layer(owner):
            return bitsandbytes.operand_of(owner) if bitsandbytes.is_layer(owner) else torchao.operand_of(owner)
        if input_quantization(owner) is not None and not takes_quantized_input:
            raise Refusal("its layers round their inputs to FP8")
        if compressed.is_packed(owner):
            return compressed.operand_of(owner, compressed.format_of(owner))
    elif is_compressed(owner):
        raise Refusal("compressed-tensors runs a forward of its own in a layer")
    if is_plain(weight) and weight.itemsize > 1:
        return None
    raise Refusal(f"the {name} of a {type(owner).__name__} is in a format that no kernel reads")


def input_quantization(owner: nn.Module) -> InputQuantization | None:
    """Returns how a layer rounds its input, if it does. Raises Refusal for a way that the result cannot describe."""
    return compressed.input_quantization(owner) if compressed.is_layer(owner) else None


def is_library_layer(layer: Any) -> bool:
    return bitsandbytes.is_layer(layer) or compressed.is_layer(layer) or torchao.is_layer(layer)


def why_layer_is_stock(layer: Any) -> str | None:
    """Returns the reason that the weight of such a layer is no operand of our GEMMs, if there is one."""
    if compressed.is_layer(layer):
        return compressed.why_stock(layer)
    return bitsandbytes.why_stock(layer) if bitsandbytes.is_layer(layer) else torchao.why_stock(layer.weight)
