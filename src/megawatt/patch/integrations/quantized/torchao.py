"""The tensors of torchao, as the weights of plain linear layers. Those that leave activations alone are ours."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megawatt.graph.composite import COMPOSITES, Composite, composite_of
from megawatt.graph.quantized import trace_linear
from megawatt.graph.tracer import Tracer
from megawatt.ops.matmul.formats.weight import QuantizedWeight, WeightFormat
from megawatt.ops.precision import matmul_dtype
from megawatt.patch.integrations.quantized.library_call import trace_library_call
from megawatt.runtime import private
from megawatt.runtime.device import KERNEL_DTYPES

# The dtype of `qdata`, by class.
_WEIGHT_ONLY = {"Int8Tensor": torch.int8, "IntxUnpackedToInt8Tensor": torch.int8, "Float8Tensor": torch.float8_e4m3fn}
_ACTIVATION_SETTINGS = ("act_quant_kwargs", "act_pre_scale", "activation_quantization")


def is_layer(layer: Any) -> bool:
    return type(layer).forward is nn.Linear.forward and composite_of(type(getattr(layer, "weight", None))) is _COMPOSITE


def why_stock(weight: Any) -> str | None:
    kind = type(weight)
    if any(vars(weight).get(name) is not None for name in _ACTIVATION_SETTINGS):
        return f"its {kind.__name__} quantises or scales its activations too, so torchao multiplies"
    is_known = kind.__module__.startswith("torchao.") and kind.__name__ in _WEIGHT_ONLY
    if not is_known or weight.qdata.dtype != _WEIGHT_ONLY[kind.__name__]:
        return f"no kernel reads the format of its {kind.__name__}, so torchao multiplies"
    if weight.requires_grad or not weight.qdata.is_contiguous() or _block_of(weight) is None:
        return f"its {kind.__name__} is trained, transposed or scaled by tiles, so torchao multiplies"
    return None


def operand_of(layer: Any) -> QuantizedWeight:
    return _operand(layer.weight, layer.weight.dtype)


def _operand(weight: Any, dtype: torch.dtype) -> QuantizedWeight:
    (rows, cols), block = weight.qdata.shape, _block_of(weight) or 0
    # The linear of an Int8Tensor reads its zero points only if a row has several.
    has_zero_points = type(weight).__name__ != "Int8Tensor" or block < cols
    zero_points = vars(weight).get("zero_point") if has_zero_points else None
    return QuantizedWeight(WeightFormat(rows, cols, block, dtype), weight.qdata, weight.scale, zero_points)


def _block_of(weight: Any) -> int | None:
    """Returns how many consecutive elements share a scale, or None if those that do are not consecutive."""
    shape, scales = weight.qdata.shape, weight.scale.shape
    if len(shape) != 2 or not shape.numel():
        return None
    by_rows = len(scales) == 2 and scales[0] == shape[0] and shape[1] % scales[1] == 0
    return shape.numel() // scales.numel() if by_rows or scales.numel() == 1 else None


def _trace_linear(tracer: Tracer, x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
    with private.no_dispatch_modes():  # under autocast, each class has its own rule for the result's dtype
        like, dtype = F.linear(x, weight, bias).detach(), matmul_dtype(x)
    has_other_bias = bias is not None and matmul_dtype(bias) != dtype
    if why_stock(weight) is not None or dtype not in KERNEL_DTYPES or has_other_bias:
        return trace_library_call(tracer, F.linear, lambda *_: like, x, weight, bias)
    operand = _operand(weight, dtype)
    y: Tensor = tracer.__torch_function__(Tensor.to, (), (trace_linear(tracer, x, operand, bias), like.dtype))
    return y


_COMPOSITE = COMPOSITES["torchao.utils.TorchAOBaseTensor"] = Composite(linear=_trace_linear)
