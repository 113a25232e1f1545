"""Quantised weights in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.matmul.formats.weight import (
    NESTED_BLOCK,
    InputQuantization,
    QuantizedWeight,
    WeightFormat,
    flat,
    table_of,
)

E4M3_MAX = 448.0


def dequantize(weight: QuantizedWeight) -> Tensor:
    form, scales = weight.format, weight.scales.float()
    if weight.bits == 8:
        values = flat(weight.values).float()
    else:
        pairs = flat(weight.values).view(torch.uint8)
        table = table_of("e2m1", pairs.device) if weight.table is None else weight.table
        nibbles = (pairs & 15, pairs >> 4) if form.low_first or form.is_mxfp4 else (pairs >> 4, pairs & 15)
        values = table[torch.stack(nibbles, 1).flatten()[: form.rows * form.cols].int()]
    if form.is_mxfp4:
        scales = (scales - 127).exp2()
    if weight.scale_codes is not None and weight.scale_table is not None and weight.scale_offset is not None:
        codes = flat(weight.scale_codes).int()
        scales = weight.scale_table[codes] * _repeated(scales, NESTED_BLOCK, len(codes)) + weight.scale_offset
    if weight.zero_points is not None:
        values = values - _by_element(weight.zero_points, form)
    return (values * _by_element(scales, form)).view(form.rows, form.cols).to(form.dtype, copy=True)


def quantized_linear(x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, dequantize(weight).to(x.dtype), None if bias is None else bias.to(x.dtype))


def quantize_input(x: Tensor, quantization: InputQuantization) -> Tensor:
    groups, scales = x.detach().unflatten(-1, (-1, quantization.group or x.shape[-1])), quantization.static_scale
    if scales is None:
        scales = groups.abs().amax(-1, keepdim=True) / E4M3_MAX
        scales = scales.masked_fill(scales == 0, torch.finfo(x.dtype).eps)
    rounded: Tensor = (groups / scales).clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)
    return (rounded.to(scales.dtype) * scales).flatten(-2)


def _by_element(x: Tensor, form: WeightFormat) -> Tensor:
    """Returns a block's number for each of its elements."""
    if form.block_rows == 1:
        return _repeated(x, form.block, form.rows * form.cols)
    by_row = x.reshape(-(-form.rows // form.block_rows), -1).repeat_interleave(form.block_rows, 0)[: form.rows]
    return by_row.repeat_interleave(form.block, 1)[:, : form.cols].flatten()


def _repeated(x: Tensor, times: int, count: int) -> Tensor:
    return flat(x)[:, None].expand(-1, times).flatten()[:count]
