"""Reads a layer of compressed-tensors: its weight as an operand, and how it quantises its input."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megawatt.ops.matmul.formats.weight import InputQuantization, QuantizedWeight, WeightFormat, table_of
from megawatt.patch.base import is_plain, stock_forward_of
from megawatt.patch.integrations import hooks
from megawatt.runtime.device import KERNEL_DTYPES
from megawatt.runtime.refusal import Refusal

ZERO_POINTS = "_megawatt_zero_points"  # a buffer of an optimized layer, which no state_dict holds
_OWN_POINTS = "weight_zero_point"
_PACKED = "pack-quantized"
_UNPACKED = ("float-quantized", "int-quantized", "naive-quantized")
_DTYPES = {"int": torch.int8, "float": torch.float8_e4m3fn}


def is_layer(layer: Any) -> bool:
    return hooks.is_compressed_forward(layer, stock_forward_of(layer))


def is_packed(layer: Any) -> bool:
    return bool(layer.quantization_status == "compressed" and "weight_scale" in layer._parameters)


def values_of(layer: Any) -> Any:
    return layer._parameters.get("weight_packed", layer._parameters.get("weight"))


def why_stock(layer: Any) -> str | None:
    """Returns the reason that the library must compute part of the layer, if there is one."""
    try:
        input_quantization(layer)
        if is_packed(layer):
            format_of(layer)
    except Refusal as refusal:
        return str(refusal)
    return None


def format_of(layer: Any) -> WeightFormat:
    """Returns the format of a packed weight. Raises Refusal if no kernel reads it."""
    scheme, own = layer.quantization_scheme, layer._parameters
    args, values, scales = scheme.weights, values_of(layer), own["weight_scale"]
    rows, cols, is_int4 = layer.out_features, layer.in_features, scheme.format == _PACKED and args.num_bits == 4
    if "weight_g_idx" in own or args.actorder == "group":
        raise _expands("its columns are reordered by activation (g_idx)")
    is_8_bit = scheme.format in _UNPACKED and values.dtype == _DTYPES.get(args.type)
    if not (is_int4 or is_8_bit) or (args.type == "float" and not args.symmetric):
        name = getattr(scheme.format, "value", scheme.format)
        raise _expands(f"no kernel reads {args.type}{args.num_bits} weights in the format {name}")
    by_strategy = {"tensor": (1, rows * cols), "channel": (1, cols), "group": (1, args.group_size)}
    block_rows, block = by_strategy.get(args.strategy) or args.block_structure or (0, 0)
    if args.strategy == "tensor":
        is_known = scales.numel() == 1
    else:
        is_known = block and scales.shape == (-(-rows // block_rows), -(-cols // block))
        is_known = is_known and (block_rows > 1 or cols % block == 0)
    if not is_known or "weight_global_scale" in own or (is_int4 and (block % 8 or cols % 8)):
        raise _expands(f"no kernel reads its scales, which are by {args.strategy} over {cols} columns")
    is_whole = type(values) is torch.nn.Parameter and values.shape == (rows, cols // 8 if is_int4 else cols)
    if not (is_whole and is_plain(scales) and scales.dtype in KERNEL_DTYPES) or values.is_meta:
        raise _expands("its weight is sharded or offloaded, or its scales have a dtype that no kernel takes")
    return WeightFormat(rows, cols, block, scales.dtype, low_first=is_int4, block_rows=block_rows)


def operand_of(
    layer: Any, form: WeightFormat, table: Callable[[str, torch.device], Tensor] = table_of
) -> QuantizedWeight:
    values, zero_points = values_of(layer), layer._buffers.get(ZERO_POINTS)
    if zero_points is None:
        zero_points = (
            unpacked_zero_points(layer) if has_packed_zero_points(layer) else layer._parameters.get(_OWN_POINTS)
        )
    entries = table("int4", values.device) if form.low_first else None
    return QuantizedWeight(form, values, layer._parameters["weight_scale"], zero_points, entries)


def has_packed_zero_points(layer: Any) -> bool:
    return getattr(layer._parameters.get(_OWN_POINTS), "dtype", None) == torch.int32


def unpacked_zero_points(layer: Any) -> Tensor:
    """Returns an int4 layer's zero points in int8. In the checkpoint, a word holds those of 8 rows."""
    words: Tensor = layer._parameters[_OWN_POINTS].detach()
    nibbles = (words[:, None] >> torch.arange(0, 32, 4, device=words.device)[:, None]) & 15
    return (nibbles.flatten(0, 1)[: layer.out_features] - 8).to(torch.int8)


def input_quantization(layer: Any) -> InputQuantization | None:
    """Returns how the layer quantises its input. Raises Refusal if it does anything else to its activations."""
    scheme, own = layer.quantization_scheme, layer._parameters
    if not vars(layer).get("quantization_enabled", True):
        return None
    if scheme.output_activations is not None:
        raise Refusal("compressed-tensors quantises its output")
    if (args := scheme.input_activations) is None:
        return None
    if (args.type, args.num_bits, args.symmetric, args.scale_dtype) == ("float", 8, True, None):
        if args.dynamic is True and args.strategy == "token":
            return InputQuantization()
        if args.dynamic is True and args.strategy == "group" and layer.in_features % args.group_size == 0:
            return InputQuantization(args.group_size)
        if args.dynamic is False and args.strategy == "tensor" and "input_zero_point" not in own:
            return InputQuantization(None, own["input_scale"])
    raise Refusal(f"compressed-tensors quantises its input, to {args.type}{args.num_bits} by {args.strategy}")


def _expands(reason: str) -> Refusal:
    return Refusal(f"{reason}, so compressed-tensors dequantises it for each call")
