"""Two ways in which a slightly different size costs much more: unaligned rows, and wave quantization."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt import ops
from megawatt.lab import kernel
from megawatt.lab.context import Lab, force_our_kernel
from megawatt.lab.figures import Figure
from megawatt.runtime.arithmetic import ceil_div

_BLOCK_M, _BLOCK_N = 256, 128


def alignment(lab: Lab) -> Iterator[Figure]:
    def ours(x: Tensor, weight: Tensor) -> Tensor:
        with force_our_kernel("linear", x):
            return ops.linear(x, weight)

    tokens, hidden_size, points = 8192, 768, []
    x = lab.randn(lab.size(tokens, 16), lab.size(hidden_size, 64), dtype=torch.bfloat16)
    for name, linear in (("cuBLAS", F.linear), ("megawatt", ours)):
        for vocab_size in (50257, 50304):
            weight = lab.randn(lab.size(vocab_size, vocab_size % 1024), x.shape[1], dtype=torch.bfloat16)
            run, expected = partial(linear, x, weight), x[-16:].float() @ weight.float().T
            predicted, series = lab.ms(flops=2 * tokens * hidden_size * vocab_size), f"{name}, {vocab_size}"
            points.append(lab.point(series, None, predicted, run, expected, tolerance=1e-2, view=lambda y: y[-16:]))
    yield Figure(
        "alignment", f"GPT-2's head, {tokens} × {hidden_size} in bf16, by the size of the vocabulary", "ms", points
    )


def tile_count(n: int) -> int:
    return ceil_div(n, _BLOCK_M) * ceil_div(n, _BLOCK_N)


def waves(lab: Lab) -> Iterator[Figure]:
    """Shows wave quantization. Every size is a multiple of 16, so alignment plays no part."""
    sm_count, k, points = lab.roofline.processors, 4096, []
    cliff = max(n for n in range(_BLOCK_N, 1 << 14, _BLOCK_N) if tile_count(n) <= sm_count)
    wave_ms = lab.ms(flops=2 * _BLOCK_M * _BLOCK_N * k * sm_count)
    variants: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        f"tiles of {_BLOCK_M} × {_BLOCK_N}": partial(kernel.tiled_gemm, rows=_BLOCK_M, cols=_BLOCK_N),
        "cuBLAS": F.linear,
    }
    for name, gemm in variants.items():
        for n in (*range(cliff - 384, cliff + 1, 128), *range(cliff + 16, cliff + 1200, 96)):
            a, b = lab.randn(2, lab.size(n, n // 64), lab.size(k, 64), dtype=torch.bfloat16)
            quantized_ms = ceil_div(tile_count(n), sm_count) * wave_ms
            predicted = lab.ms(flops=2 * n * n * k) if name == "cuBLAS" else quantized_ms
            run, expected = partial(gemm, a, b), a.float() @ b.float().T
            points.append(lab.point(name, n, predicted, run, expected, tolerance=1e-2))
    remark = (
        f"On 108 SMs, 1792 against 1793 is {tile_count(1792)} against {tile_count(1793)} tiles. "
        f"On {sm_count}, the cliff is after {cliff}: {tile_count(cliff)} against {tile_count(cliff + 1)}."
    )
    yield Figure("waves", f"A bf16 GEMM with M = N and K = {k}", "ms", points, "M = N", remark=remark)
