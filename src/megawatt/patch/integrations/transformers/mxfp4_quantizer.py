"""A quantizer for `from_pretrained` that keeps a checkpoint's MXFP4 experts in 4 bits. Importing this registers it."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils.quantization_config import QuantizationMethod

from megawatt.patch.integrations.quantized.mxfp4 import BLOCK, Mxfp4Weight

_METHOD = "megawatt_mxfp4"
_WEIGHTS = ("gate_up_proj", "down_proj")


class Mxfp4Config(transformers.Mxfp4Config):  # type: ignore[misc]
    """Our quantization config, which has the name of transformers' own.

    transformers keeps the checkpoint's config, and takes loading attributes from one of the same name.
    """

    def __init__(self) -> None:
        super().__init__()
        self.quant_method = _METHOD

    def get_loading_attributes(self) -> dict[str, Any]:
        return {"quant_method": _METHOD, "dequantize": False}


@register_quantizer(_METHOD)
class Mxfp4Quantizer(HfQuantizer):  # type: ignore[misc]
    requires_calibration = False

    def __init__(self, quantization_config: Any, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        if not self.pre_quantized:
            raise ValueError(
                "megawatt.mxfp4_config() is for a checkpoint whose experts are in MXFP4, and this has none"
            )
        quantization_config.quant_method = QuantizationMethod.MXFP4  # so that what is saved loads anywhere

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        owner, _, name = param_name.rpartition(".")  # type: ignore[assignment]
        return name in _WEIGHTS and owner.endswith("experts")

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return 1 / 2 + 1 / BLOCK if self.param_needs_quantization(model, param_name) else param.element_size()

    def get_weight_conversions(self) -> list[WeightConverter]:
        return [WeightConverter([f"{name}_blocks", f"{name}_scales"], name, [_KeepPacked()]) for name in _WEIGHTS]

    def get_state_dict_and_metadata(self, model: nn.Module) -> tuple[dict[str, Tensor], dict[str, Any]]:
        state: dict[str, Tensor] = {}
        for name, x in model.state_dict().items():
            state |= {f"{name}_blocks": x.blocks, f"{name}_scales": x.scales} if type(x) is Mxfp4Weight else {name: x}
        return state, {}

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        if Mxfp4Weight not in map(type, model.parameters()):  # transformers would go on with random experts
            raise ValueError("the checkpoint has no experts stored as `..._proj_blocks` and `..._proj_scales`")
        # Saving needs no way back from our conversions, since the state dict has the checkpoint's names.
        model._weight_conversions = [
            each for each in model._weight_conversions if _KeepPacked not in map(type, getattr(each, "operations", ()))
        ]

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True


class _KeepPacked(ConversionOps):  # type: ignore[misc]
    def convert(self, input_dict: Any, model: Any, full_layer_name: str, **_: Any) -> dict[str, Tensor]:
        name, empty = full_layer_name.rpartition(".")[2], model.get_parameter(full_layer_name)
        blocks, scales = (torch.cat(input_dict[f"{name}_{part}"]) for part in ("blocks", "scales"))
        if (weight := Mxfp4Weight(blocks, scales, empty.dtype)).shape != empty.shape:
            raise ValueError(f"{full_layer_name} has shape {list(empty.shape)}, and {list(weight.shape)} was stored")
        return {full_layer_name: nn.Parameter(weight, requires_grad=False)}
