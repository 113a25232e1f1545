"""Two ways in which a slightly different size costs much more: rows that are not aligned, and a wave nearly empty."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt import ops
from megawatt.lab import kernel
from megawatt.lab.bench import Lab, own_kernel
from megawatt.lab.figures import Figure
from megawatt.runtime.arithmetic import ceil_div

_ROWS, _COLS = 256, 128  # of a tile


def alignment(lab: Lab) -> Iterator[Figure]:
    def ours(x: Tensor, weight: Tensor) -> Tensor:
        with own_kernel("linear", x):
            return ops.linear(x, weight)

    tokens, width, points = 8192, 768, []
    x = lab.randn(lab.size(tokens, 16), lab.size(width, 64), dtype=torch.bfloat16)
    for name, linear in (("cuBLAS", F.linear), ("megawatt", ours)):
        for vocabulary in (50257, 50304):
            weight = lab.randn(lab.size(vocabulary, vocabulary % 1024), x.shape[1], dtype=torch.bfloat16)
            run, expected = partial(linear, x, weight), x[-16:].float() @ weight.float().T
            predicted, series = lab.ms(flops=2 * tokens * width * vocabulary), f"{name}, {vocabulary}"
            points.append(lab.point(series, None, predicted, run, expected, tolerance=1e-2, view=lambda y: y[-16:]))
    yield Figure("alignment", f"GPT-2's head, {tokens} × {width} in bf16, by the size of the vocabulary", "ms", points)


def tiles_of(side: int) -> int:
    return ceil_div(side, _ROWS) * ceil_div(side, _COLS)


def waves(lab: Lab) -> Iterator[Figure]:
    """Every side is a multiple of 16, so alignment has no part in it."""
    processors, depth, points = lab.sheet.processors, 4096, []
    cliff = max(side for side in range(_COLS, 1 << 14, _COLS) if tiles_of(side) <= processors)
    one_wave = lab.ms(flops=2 * _ROWS * _COLS * depth * processors)
    ways: dict[str, Any] = {
        f"tiles of {_ROWS} × {_COLS}": partial(kernel.tiled_product, rows=_ROWS, cols=_COLS),
        "cuBLAS": F.linear,
    }
    for name, multiply in ways.items():
        for side in (*range(cliff - 384, cliff + 1, 128), *range(cliff + 16, cliff + 1200, 96)):
            a, b = lab.randn(2, lab.size(side, side // 64), lab.size(depth, 64), dtype=torch.bfloat16)
            quantised = ceil_div(tiles_of(side), processors) * one_wave
            predicted = lab.ms(flops=2 * side * side * depth) if name == "cuBLAS" else quantised
            run, expected = partial(multiply, a, b), a.float() @ b.float().T
            points.append(lab.point(name, side, predicted, run, expected, tolerance=1e-2))
    remark = (
        f"On 108 multiprocessors, 1792 against 1793 is {tiles_of(1792)} against {tiles_of(1793)} tiles. "
        f"On {processors}, the cliff is after {cliff}: {tiles_of(cliff)} against {tiles_of(cliff + 1)}."
    )
    yield Figure("waves", f"A product of side × side × {depth} in bf16", "ms", points, "side", remark=remark)
