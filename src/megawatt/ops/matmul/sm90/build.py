"""One build of gemm.cu: its settings, and the wgmma instruction for them."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch

from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.cuda import CudaKernel, settings_of

_SHARED_BYTES = 232_448
_ROOM = _SHARED_BYTES - 3072  # the rest is for barriers and FP8's scales
_SLABS_BYTES = 8 * 1024  # one slab for each warp
_PTX_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float8_e4m3fn: "e4m3"}


class HopperGemmTiles(NamedTuple):
    rows: int  # of one warpgroup
    cols: int
    pingpong: bool
    cluster: int

    @property
    def tile_rows(self) -> int:
        return self.rows if self.pingpong else 2 * self.rows


class Variant(NamedTuple):
    """All that a build depends on, beside its tiles."""

    operands: torch.dtype
    half: torch.dtype  # of the bias, the inputs, and the outputs unless they are wide
    a_transposed: bool  # its depth does not run along memory
    b_transposed: bool
    biased: bool
    row_sums: bool
    epilogue: str
    activation: str
    inputs: int
    outputs: int
    wide: bool
    loose: bool  # TMA cannot address the first output
    accumulate: bool
    dropout: bool
    capped: bool


@functools.cache
def kernel_for(variant: Variant, tiles: HopperGemmTiles) -> CudaKernel:
    fp8 = variant.operands == torch.float8_e4m3fn
    stage_bytes = 128 * (tiles.tile_rows + (ceil_div(tiles.cols, 64) * 64 if variant.b_transposed else tiles.cols))
    # Slabs that are read must be asked for well ahead, which is worth a stage wherever four are left.
    fewest_slabs = 6 if variant.inputs and tiles.pingpong else 3
    stages = min((_ROOM - fewest_slabs * _SLABS_BYTES) // stage_bytes, 4 if fp8 else 8)
    slabs = min((_ROOM - stages * stage_bytes) // _SLABS_BYTES, 8)
    read = variant.inputs * max(slabs // 2 // max(variant.inputs, 1), 1)
    numbers = {name: value for name, value in (tiles._asdict() | variant._asdict()).items() if isinstance(value, int)}
    numbers |= {"stages": stages, "stage_bytes": stage_bytes, "read_slabs": read, "write_slabs": min(slabs - read, 4)}
    numbers |= {"fp8": fp8, "paired": variant.epilogue == "gate"}
    settings = [
        *settings_of(numbers, variant.activation, variant.half),
        f"#define EPILOGUE {variant.epilogue.title().replace('_', '')}",
        _wgmma(variant, 128 if fp8 else tiles.cols),
    ]
    written = {"settings.cuh": "\n".join(settings)}
    return CudaKernel(Path(__file__).with_name("gemm.cu"), "gemm_sm90_kernel", written, "sm_90a", 384, _SHARED_BYTES)


def _wgmma(variant: Variant, cols: int) -> str:
    """Inline assembly must name each register of the sums, which C++ cannot spell in a loop."""
    count, kind = cols // 2, _PTX_TYPES[variant.operands]
    depth, layouts = (32, "") if kind == "e4m3" else (16, f", {variant.a_transposed:d}, {variant.b_transposed:d}")
    registers = ", ".join(f"%{index}" for index in range(count))
    outputs = ", ".join(f'"+f"(sums[{index}])' for index in range(count))
    return f"""DEVICE void wgmma(float* sums, u64 a, u64 b, int add) {{
  asm volatile("{{ .reg .pred add; setp.ne.b32 add, %{count + 2}, 0;"
               "  wgmma.mma_async.sync.aligned.m64n{cols}k{depth}.f32.{kind}.{kind}"
               "  {{{registers}}}, %{count}, %{count + 1}, add, 1, 1{layouts}; }}"
               : {outputs} : "l"(a), "l"(b), "r"(add));
}}"""
