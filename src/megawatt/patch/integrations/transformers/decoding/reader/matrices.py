"""Reads a linear layer, with its adapter and in its format, as a GEMV's operand."""

from typing import Any

from torch import nn

from megawatt.engines.decode.megakernel.stages import LoraFactors, Matrix, formats
from megawatt.patch.base import is_plain
from megawatt.patch.integrations.layers import is_adapted, is_linear, why_adapter_is_stock
from megawatt.patch.integrations.quantized import input_quantization, weight_operand
from megawatt.runtime.refusal import Refusal


def matrix_of(layer: Any) -> Matrix:
    if is_adapted(layer):
        if is_adapted(layer.base_layer):
            raise Refusal("a layer has one adapter around another")
        return matrix_of(layer.base_layer)._replace(adapter=_adapter_of(layer))
    if layer._modules:
        raise Refusal(f"a linear layer is a {type(layer).__name__}, which has parts of its own")
    operand, bias = weight_operand(layer, takes_quantized_input=True), getattr(layer, "bias", None)
    if bias is not None and not is_plain(bias):
        raise Refusal("a bias is sharded or quantised")
    if operand is not None:
        return Matrix(operand, bias, fp8_input=input_quantization(layer))
    weight = layer.weight.detach().t() if is_transposed(layer) else layer.weight
    return Matrix(weight, bias, fp8_input=input_quantization(layer))


def experts_matrix_of(experts: Any, name: str) -> Matrix:
    bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
    if (operand := weight_operand(experts, name)) is not None:
        return Matrix(operand, bias)
    weight = getattr(experts, name)
    return Matrix(weight.detach().mT if experts.is_transposed else weight, bias)


def is_transposed(layer: Any) -> bool:
    """Returns whether this is GPT-2's linear layer, whose weight is [in, out]."""
    return is_linear(layer) and hasattr(layer, "nf")


def shape_of(matrix: Matrix, experts: int = 1) -> tuple[int, int]:
    """Returns the number of outputs that are taken, and of inputs."""
    return len(matrix.outputs(experts)), formats.shape_of(matrix.weight, experts)[1]


def _adapter_of(layer: Any) -> LoraFactors | None:
    if not hasattr(layer, "lora_A"):
        raise Refusal(f"it has an adapter of type {type(layer).__module__}, and only LoRA has a stage")
    if layer.disable_adapters and layer.merged:
        raise Refusal("its adapters are merged and disabled, so its next forward changes its weights")
    if layer.disable_adapters or layer.merged:
        return None
    if not (names := [name for name in layer.active_adapters if name in layer.lora_A]):
        return None
    if len(names) > 1:
        raise Refusal("a layer has several active adapters")
    if (name := names[0]) in layer.lora_variant:
        raise Refusal(f"its adapter is a {type(layer.lora_variant[name]).__name__}, and only plain LoRA has a stage")
    if (reason := why_adapter_is_stock(layer)) is not None:
        raise Refusal(reason)
    a, b, dropout = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
    if not all(is_linear(factor) and is_plain(factor.weight) and factor.bias is None for factor in (a, b)):
        raise Refusal("its adapter has a bias, or is sharded or quantised")
    if type(dropout) not in (nn.Dropout, nn.Identity):
        raise Refusal(f"its adapter's dropout is a {type(dropout).__name__}")
    rate = dropout.p if type(dropout) is nn.Dropout and dropout.training else 0.0
    return LoraFactors(a.weight, b.weight, float(layer.scaling[name]), rate)
