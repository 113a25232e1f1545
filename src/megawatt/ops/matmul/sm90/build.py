"""Builds one variant of a Hopper GEMM, by generating its compile-time settings and its wgmma instruction."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch

from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.cuda import CudaKernel, config_lines, wgmma_accumulators

_SHARED_BYTES = 232_448
_BUFFER_BYTES = _SHARED_BYTES - 3072  # the rest is for barriers and FP8's scales
_SUBTILE_BYTES = 8 * 1024  # one epilogue subtile for each of the 8 consumer warps
_PTX_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float8_e4m3fn: "e4m3"}


class HopperGemmTiles(NamedTuple):
    rows: int  # of one warpgroup
    cols: int
    pingpong: bool
    cluster: int

    @property
    def tile_rows(self) -> int:
        return self.rows if self.pingpong else 2 * self.rows


class GemmVariant(NamedTuple):
    """Everything that a build depends on, except its tiles. Each integer field becomes a C++ constant in capitals."""

    operands: torch.dtype
    half: torch.dtype  # the 16-bit dtype of the bias, the epilogue's inputs, and any output that is not fp32
    a_transposed: bool  # it is not contiguous along K
    b_transposed: bool
    epilogue: str
    activation: str
    inputs: int
    outputs: int
    biased: bool
    row_sums: bool = False
    fp32_output: bool = False
    unaligned_output: bool = False  # TMA cannot address the first output
    accumulate: bool = False
    dropout: bool = False
    capped: bool = False
    gate_bytes: int = 0  # of each of the epilogue's `gates`
    fp8_output: bool = False
    m_grouped: bool = False
    k_grouped: bool = False
    gathers_a: bool = False
    gathers_b: bool = False


@functools.cache
def kernel_for(variant: GemmVariant, tiles: HopperGemmTiles) -> CudaKernel:
    fp8 = variant.operands == torch.float8_e4m3fn
    stage_bytes = 128 * (tiles.tile_rows + (ceil_div(tiles.cols, 64) * 64 if variant.b_transposed else tiles.cols))
    # The epilogue's inputs must be prefetched well ahead, which is worth a pipeline stage wherever four are left.
    min_subtiles = 6 if variant.inputs and tiles.pingpong else 3
    stages = min((_BUFFER_BYTES - min_subtiles * _SUBTILE_BYTES) // stage_bytes, 4 if fp8 else 8)
    subtiles = min((_BUFFER_BYTES - stages * stage_bytes) // _SUBTILE_BYTES, 8)
    read = variant.inputs * max(subtiles // 2 // max(variant.inputs, 1), 1)
    numbers = {name: value for name, value in (tiles._asdict() | variant._asdict()).items() if isinstance(value, int)}
    numbers |= {"stages": stages, "stage_bytes": stage_bytes, "fp8": fp8, "gated": variant.epilogue == "gate"}
    numbers |= {"read_subtiles": read, "write_subtiles": min(subtiles - read, 4)}
    settings = [
        *config_lines(numbers, variant.activation, variant.half),
        f"#define EPILOGUE {variant.epilogue.title().replace('_', '')}Epilogue",
        _wgmma("wgmma", variant._replace(operands=variant.half), tiles.cols),
        _wgmma("wgmma_fp8", variant._replace(operands=torch.float8_e4m3fn), 128),
    ]
    written = {"settings.cuh": "\n".join(settings)}
    name = "grouped_gemm" if variant.m_grouped or variant.k_grouped else "gemm"
    return CudaKernel(
        Path(__file__).with_name(f"{name}.cu"), f"{name}_sm90_kernel", written, "sm_90a", 384, _SHARED_BYTES
    )


def _wgmma(name: str, variant: GemmVariant, cols: int) -> str:
    (registers, outputs, count), kind = wgmma_accumulators(cols, "f"), _PTX_TYPES[variant.operands]
    k, layouts = (32, "") if kind == "e4m3" else (16, f", {variant.a_transposed:d}, {variant.b_transposed:d}")
    return f"""DEVICE void {name}(float* acc, u64 a, u64 b, int add) {{
  asm volatile("{{ .reg .pred add; setp.ne.b32 add, %{count + 2}, 0;"
               "  wgmma.mma_async.sync.aligned.m64n{cols}k{k}.f32.{kind}.{kind}"
               "  {{{registers}}}, %{count}, %{count + 1}, add, 1, 1{layouts}; }}"
               : {outputs} : "l"(a), "l"(b), "r"(add));
}}"""
