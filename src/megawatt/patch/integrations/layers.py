"""The linear layers of other libraries."""

from typing import Any

from torch import nn

from megawatt.nn.linear import Linear


def is_linear(layer: Any) -> bool:
    """Returns whether `layer` is a plain linear layer, or GPT-2's, whose weight is transposed."""
    kind = type(layer)
    return kind in (nn.Linear, Linear) or (kind.__name__, kind.__module__) == ("Conv1D", "transformers.pytorch_utils")


def widths_of(layer: Any) -> tuple[int, int] | None:
    """Returns the widths of the input and the output, for any kind of linear layer."""
    if hasattr(layer, "in_features") and hasattr(layer, "out_features"):
        return layer.in_features, layer.out_features
    return (layer.nx, layer.nf) if is_linear(layer) else None


def is_adapted(layer: Any) -> bool:
    """Returns whether `layer` is a layer of PEFT around a base layer."""
    return type(layer).__module__.startswith("peft.") and "base_layer" in layer._modules


def why_adapter_is_stock(layer: Any) -> str | None:
    if (type(layer).__name__, type(layer).__module__) != ("Linear", "peft.tuners.lora.layer"):
        return f"it is a {type(layer).__module__}.{type(layer).__name__}, and only plain LoRA is fused"
    variants = [type(layer.lora_variant[name]).__name__ for name in layer.active_adapters if name in layer.lora_variant]
    return f"it uses {variants[0]}, and only plain LoRA is fused" if variants else None
