"""Launches quantize.cu, which replaces the Triton quantiser on Hopper: that one holds too much in registers."""

import functools
import struct
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from megawatt.ops.matmul.gemm import FP8_BLOCK, Epilogue
from megawatt.ops.matmul.kernel.align import is_aligned
from megawatt.ops.matmul.operands import Fp8Layouts, OperandLayouts
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.cuda import CudaKernel, config_lines

_MAX_TENSORS = 3  # of sources, and of results
# The layout of `QuantizeParams` in quantize.cu.
_PARAMS = struct.Struct("Pq" * _MAX_TENSORS + "PqPqPqPqP" * _MAX_TENSORS + "qPf2i")


def supports(accs: Sequence[Tensor], epilogue: Epilogue) -> bool:
    vectorizable = accs[0].shape[-1] % 8 == 0 and accs[0].numel() > 0
    return vectorizable and all(is_aligned(x) and x.itemsize == 2 for x in (*accs, *epilogue.inputs))


def quantize(accs: Sequence[Tensor], epilogue: Epilogue, wants: Sequence[Fp8Layouts]) -> list[OperandLayouts]:
    sources, (height, width) = (*accs, *epilogue.inputs), accs[0].shape[-2:]
    results = [want.empty_in_fp8(accs[0]) for want in wants]
    fields: list[Tensor | int | None] = [field for x in sources for field in (x, x.stride(-2))]
    fields += [0] * 2 * (_MAX_TENSORS - len(sources))
    for result in (*results, *[OperandLayouts()] * (_MAX_TENSORS - len(results))):
        for operand in (result.row_major, result.transposed):
            fields += [0] * 4 if operand is None else operand.as_arguments()
        fields.append(result.col_sums)
    kernel = _kernel(epilogue.kind, epilogue.activation, epilogue.dropout > 0, accs[0].dtype, len(sources), *wants)
    blocks = accs[0].shape[:-2].numel() * ceil_div(height, FP8_BLOCK) * ceil_div(width, FP8_BLOCK)
    kernel.run(blocks, _PARAMS, [*fields, accs[0].stride(0), epilogue.seed, epilogue.dropout, height, width])
    return results


@functools.cache
def _kernel(
    kind: str, activation: str, dropout: bool, half: torch.dtype, sources: int, *wants: Fp8Layouts
) -> CudaKernel:
    numbers = {"sources": sources, "results": len(wants), "dropout": dropout}
    numbers |= {"plain": kind == "plain", "gated": "gate" in kind, "backward": "grad" in kind}
    rows = ", ".join(f"{{{want.row_major}, {want.transposed}, {want.col_sums:d}}}" for want in wants)
    written = {"settings.cuh": "\n".join([*config_lines(numbers, activation, half), f"#define WANTS {rows}"])}
    shared_bytes = max(sources, len(wants)) * 2 * FP8_BLOCK**2
    return CudaKernel(
        Path(__file__).with_name("quantize.cu"), "fp8_quantize_sm90_kernel", written, "sm_90a", 256, shared_bytes
    )
