"""Builds and launches attention.cu."""

import functools
import struct
from pathlib import Path

import torch
from torch import Tensor

from megawatt.ops.attention.fp8.problem import BLOCK, SCORE_UNIT, STEP, TOP_CODE, QuantizedHeads
from megawatt.runtime.arithmetic import ceil_div
from megawatt.runtime.cuda import CudaKernel, TensorMap, TmaLayout, config_lines, wgmma_accumulators
from megawatt.runtime.device import device_info

_PARAMS = struct.Struct("5P3q8i")  # `AttentionParams`, after its TMA descriptors
_ROWS, _STAGES = 128, 5  # as many stages as fit with heads of 128


def attend(heads: QuantizedHeads, out: Tensor, seqlen_k: int, causal: bool) -> None:
    (count, seqlen_q, head_dim), head_dim_v = heads.q.shape, heads.v.shape[2]
    units_per_head = ceil_div(seqlen_q, _ROWS)
    units = count * units_per_head
    blocks = units if causal else min(units, device_info(out).sm_count)  # the GPU deals out units of unequal length
    fields = (
        heads.q_scales, heads.key_terms, heads.v_moments, heads.key_ends, out, *out.stride()[:3],
        out.shape[1], count // len(heads.k), seqlen_q, seqlen_k, heads.v.shape[1], out.shape[3], units_per_head, units,
    )  # fmt: skip
    maps = _tensor_map(heads.q, _ROWS), _tensor_map(heads.k, BLOCK), _tensor_map(heads.v, head_dim_v)
    _kernel(head_dim, head_dim_v, causal, out.dtype).run(blocks, _PARAMS, fields, maps)


def _tensor_map(x: Tensor, rows: int) -> TensorMap:
    """Describes each head of `x` as one matrix of bytes, to be read `rows` at a time."""
    width = x.shape[-1]
    sizes = width, x.stride(0) // width, len(x)
    return x, TmaLayout(torch.float8_e4m3fn, sizes, (width, x.stride(0)), (width, rows, 1))


@functools.cache
def _kernel(head_dim: int, head_dim_v: int, causal: bool, half: torch.dtype) -> CudaKernel:
    numbers = {"d": head_dim, "dv": head_dim_v, "causal": causal, "step": STEP, "rows": _ROWS, "stages": _STAGES}
    settings = config_lines(numbers | {"score_unit": SCORE_UNIT, "top_code": TOP_CODE}, "identity", half)
    headers = {"settings.cuh": "\n".join([*settings, _wgmma_qk(BLOCK), _wgmma_pv(head_dim_v + 8)])}
    shared_bytes = 2 * _ROWS * head_dim + _STAGES * (BLOCK * (head_dim + head_dim_v) + 2048)
    source = Path(__file__).with_name("attention.cu")
    return CudaKernel(source, "fp8_attention_sm90_kernel", headers, "sm_90a", 384, shared_bytes, pdl=True)


def _wgmma_qk(cols: int) -> str:
    registers, outputs, n = wgmma_accumulators(cols, "r")
    return f"""DEVICE void wgmma_qk(int* acc, u64 a, u64 b, int add) {{
  asm volatile("{{ .reg .pred add; setp.ne.b32 add, %{n}, 0; wgmma.mma_async.sync.aligned.m64n{cols}k32.s32.s8.s8"
               "  {{{registers}}}, %{n + 1}, %{n + 2}, add; }}"
               : {outputs} : "r"(add), "l"(a), "l"(b));
}}"""


def _wgmma_pv(cols: int) -> str:
    registers, outputs, n = wgmma_accumulators(cols, "f")
    return f"""DEVICE void wgmma_pv(float* acc, const u32* a, u64 b, int add) {{
  asm volatile("{{ .reg .pred add; setp.ne.b32 add, %{n}, 0; wgmma.mma_async.sync.aligned.m64n{cols}k32.f32.e4m3.e4m3"
               "  {{{registers}}}, {{%{n + 1}, %{n + 2}, %{n + 3}, %{n + 4}}}, %{n + 5}, add, 1, 1; }}"
               : {outputs} : "r"(add), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}}"""
