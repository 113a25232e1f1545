"""Dequantisation in plain PyTorch."""

import torch
from torch import Tensor

from megawatt.ops.matmul.formats.weight import NESTED_BLOCK, QuantizedWeight, flat, table_of


def dequantize(weight: QuantizedWeight) -> Tensor:
    rows, cols, block, dtype, is_mxfp4, *_ = weight.format
    count, scales = rows * cols, weight.scales.float()
    if is_mxfp4:
        pairs, scales = flat(weight.values), (scales - 127).exp2()
        values = table_of("e2m1", pairs.device)[torch.stack((pairs & 15, pairs >> 4), 1).flatten().int()]
    elif weight.table is None:
        values = flat(weight.values).float()
    else:
        pairs = flat(weight.values).view(torch.uint8)
        values = weight.table[torch.stack((pairs >> 4, pairs & 15), 1).flatten()[:count].int()]
    if weight.scale_codes is not None and weight.scale_table is not None and weight.scale_offset is not None:
        codes = flat(weight.scale_codes).int()
        scales = weight.scale_table[codes] * _repeated(scales, NESTED_BLOCK, len(codes)) + weight.scale_offset
    if weight.zero_points is not None:
        values = values - _repeated(weight.zero_points, block, count)
    return (values * _repeated(scales, block, count)).view(rows, cols).to(dtype, copy=True)


def _repeated(x: Tensor, times: int, count: int) -> Tensor:
    return flat(x)[:, None].expand(-1, times).flatten()[:count]
