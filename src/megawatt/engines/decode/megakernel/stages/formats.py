"""Lowers a weight, in the format in which the model holds it."""

import torch
from torch import Tensor

from megawatt.engines.decode.megakernel.lowering import FLOATS, Cpp, Fields, Lowering, require
from megawatt.ops.matmul.formats.weight import QuantizedWeight, table_of
from megawatt.runtime.arithmetic import ceil_div

_PACKED = (*FLOATS, torch.uint8, torch.int8, torch.int32, torch.float8_e4m3fn)
_SEVERAL_FORMATS = "its 4-bit weights are in more than one format"
_INPUT_PADDING = {16: 4, 8: 8, 4: 16}  # words after each column's input, with which that format's reads do not conflict


def shape_of(weight: Tensor | QuantizedWeight, experts: int) -> tuple[int, int]:
    """Returns [out, in] of one expert."""
    if isinstance(weight, Tensor):
        return weight.shape[-2], weight.shape[-1]
    return weight.format.rows // experts, weight.format.cols


def format_of(weight: Tensor | QuantizedWeight) -> str:
    if isinstance(weight, Tensor):
        return "dense" if weight.is_contiguous() else "transposed"
    return "codebook" if weight.bits == 4 else "int8" if weight.values.dtype == torch.int8 else "fp8"


def lower_values(lowering: Lowering, weight: Tensor | QuantizedWeight) -> Cpp | None:
    if isinstance(weight, Tensor):
        return lowering.tensor(weight if weight.is_contiguous() else weight.mT, align=16)
    lowering.at_least(input_padding=_INPUT_PADDING[weight.bits])
    if weight.bits == 4:
        require(weight.format.cols % 64 == 0, "it takes 4-bit weights whose rows are multiples of 64")
        _use_codebook(lowering, weight)
    return lowering.tensor(weight.values, *_PACKED, align=16, kind="u8")


def lower_scales(lowering: Lowering, weight: Tensor | QuantizedWeight) -> Fields:
    if isinstance(weight, Tensor):
        return {}
    form, count = weight.format, (weight.scales if weight.scale_codes is None else weight.scale_codes).numel()
    block, pitch = (form.cols, 0) if count == 1 else (form.block, ceil_div(form.cols, form.block))
    is_by_row = count == 1 or (
        count == ceil_div(form.rows, form.block_rows) * pitch and (form.block_rows > 1 or form.cols % block == 0)
    )
    require(is_by_row, "a block of quantised weights spans two rows")
    require(pitch <= 1 or (block >= 32 and block.bit_count() == 1), "it takes scales for a power of two of 32 or more")
    if weight.scale_table is not None:
        lowering.scale_table = _shared_table(lowering.scale_table, weight.scale_table)
    scale_types = (torch.uint8,) if form.is_mxfp4 else FLOATS
    return {
        "block": block,
        "block_rows": form.block_rows,
        "scale_pitch": pitch,
        "scales": lowering.tensor(weight.scales, *scale_types, kind="e8m0" if form.is_mxfp4 else None),
        "zero_points": lowering.tensor(weight.zero_points, torch.int8, *FLOATS),
        "scale_codes": lowering.tensor(weight.scale_codes, torch.uint8),
        "scale_offset": lowering.tensor(weight.scale_offset, *FLOATS),
    }


def _use_codebook(lowering: Lowering, weight: QuantizedWeight) -> None:
    low_first = weight.format.low_first or weight.format.is_mxfp4
    require(lowering.codebook is None or low_first == lowering.low_first, _SEVERAL_FORMATS)
    table = table_of("e2m1", lowering.device) if weight.table is None else weight.table
    lowering.codebook, lowering.low_first = _shared_table(lowering.codebook, table), low_first


def _shared_table(known: Tensor | None, table: Tensor) -> Tensor:
    """A block holds one table of each kind, so all weights must have the same values."""
    table = table.float().contiguous()
    require(known is None or known is table or table.is_meta or torch.equal(table, known), _SEVERAL_FORMATS)
    return table if known is None else known
