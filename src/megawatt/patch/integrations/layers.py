"""The linear layers of other libraries."""

from typing import Any

from torch import nn

from megawatt.nn.linear import Linear

_LORA_LAYERS = frozenset(
    f"peft.tuners.lora.{name}" for name in ("layer.Linear", "bnb.Linear4bit", "torchao.TorchaoLoraLinear")
)


def is_linear(layer: Any) -> bool:
    """Returns whether `layer` is a plain linear layer, or GPT-2's, whose weight is transposed."""
    if (kind := type(layer)) in (nn.Linear, Linear):
        return not is_compressed(layer)
    return (kind.__name__, kind.__module__) == ("Conv1D", "transformers.pytorch_utils")


def is_of_a_model_library(module: nn.Module) -> bool:
    """Returns whether the module has children, and is of a class of transformers or diffusers, or of a subclass."""
    is_theirs = any(kind.__module__.startswith(("transformers.", "diffusers.")) for kind in type(module).__mro__)
    return is_theirs and bool(module._modules)


def is_compressed(layer: Any) -> bool:
    """Returns whether compressed-tensors has quantised the layer, which keeps its class."""
    return "quantization_scheme" in vars(layer)


def widths_of(layer: Any) -> tuple[int, int] | None:
    """Returns the widths of the input and the output, for any kind of linear layer."""
    if hasattr(layer, "in_features") and hasattr(layer, "out_features"):
        return layer.in_features, layer.out_features
    return (layer.nx, layer.nf) if is_linear(layer) else None


def is_adapted(layer: Any) -> bool:
    """Returns whether `layer` is a layer of PEFT around a base layer."""
    return type(layer).__module__.startswith("peft.") and "base_layer" in layer._modules


def is_parameter_wrapper(layer: Any) -> bool:
    """Returns whether `layer` is PEFT's LoRA on one parameter of a module, as `target_parameters` makes."""
    return (type(layer).__name__, type(layer).__module__) == ("ParamWrapper", "peft.tuners.lora.layer")


def why_adapter_is_stock(layer: Any) -> str | None:
    if (name := f"{type(layer).__module__}.{type(layer).__name__}") not in _LORA_LAYERS:
        return f"it is a {name}, and only LoRA and DoRA are fused"
    variants = [type(layer.lora_variant[name]).__name__ for name in layer.active_adapters if name in layer.lora_variant]
    others = [variant for variant in variants if variant != "DoraLinearVariant"]
    return f"it uses {others[0]}, and only LoRA and DoRA are fused" if others else None
