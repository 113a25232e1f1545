"""A launch of quantize.cu. It does the work of the portable quantiser, which holds too much in registers."""

import functools
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megawatt.ops.matmul.gemm import FP8_BLOCK, Epilogue
from megawatt.ops.matmul.kernel.align import is_aligned
from megawatt.ops.matmul.operands import Forms, Fp8Layouts
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.cuda import CudaKernel, settings_of

_MOST = 3  # sources, and results
_JOB = struct.Struct("Pq" * _MOST + "PqPqPqPqP" * _MOST + "Pf2i")


def takes(sums: Sequence[Tensor], epilogue: Epilogue) -> bool:
    whole_loads = sums[0].shape[1] % 8 == 0 and sums[0].numel() > 0
    return whole_loads and all(is_aligned(x) and x.itemsize == 2 for x in (*sums, *epilogue.inputs))


def quantize(sums: Sequence[Tensor], epilogue: Epilogue, wants: Sequence[Fp8Layouts]) -> list[Forms]:
    sources, (height, width) = (*sums, *epilogue.inputs), sums[0].shape
    forms = [want.empty_in_fp8(sums[0]) for want in wants]
    fields: list[Any] = [field for x in sources for field in (x, x.stride(0))] + [0] * 2 * (_MOST - len(sources))
    for form in (*forms, *[Forms()] * (_MOST - len(forms))):
        for operand in form[:2]:
            fields += [0] * 4 if operand is None else operand.as_arguments()
        fields.append(form.sums)
    kernel = _kernel(epilogue.kind, epilogue.activation, epilogue.dropout > 0, sums[0].dtype, len(sources), *wants)
    blocks = ceil_div(height, FP8_BLOCK) * ceil_div(width, FP8_BLOCK)
    kernel.run(blocks, _JOB, [*fields, epilogue.seed, epilogue.dropout, height, width])
    return forms


@functools.cache
def _kernel(
    kind: str, activation: str, dropout: bool, half: torch.dtype, sources: int, *wants: Fp8Layouts
) -> CudaKernel:
    numbers = {"sources": sources, "results": len(wants), "dropout": dropout}
    numbers |= {"plain": kind == "plain", "gated": "gate" in kind, "backward": "slope" in kind}
    rows = ", ".join(f"{{{want.straight}, {want.turned}, {want.sums:d}}}" for want in wants)
    written = {"settings.cuh": "\n".join([*settings_of(numbers, activation, half), f"#define WANTS {rows}"])}
    shared_bytes = max(sources, len(wants)) * 2 * FP8_BLOCK**2
    return CudaKernel(
        Path(__file__).with_name("quantize.cu"), "fp8_quantize_sm90_kernel", written, "sm_90a", 256, shared_bytes
    )
