"""How a warp's threads meet memory and branches: coalescing, divergence, and tiling through shared memory."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megawatt.extend.cuda import CudaFunction
from megawatt.lab.bench import Lab
from megawatt.lab.figures import Figure
from megawatt.runtime.arithmetic import ceil_div

THREADS = 256
_SOURCE = Path(__file__).with_name("kernels.cu").read_text(encoding="utf-8")
KERNELS = {name: CudaFunction(_SOURCE, name) for name in ("add", "gather", "branch", "product", "tiled_product")}
_STEPS = 512  # of a path


def thread_each(lab: Lab, name: str, y: Tensor, *rest: Any) -> Tensor:
    lab.launch(KERNELS[name], ceil_div(y.numel(), THREADS), THREADS, y, *rest)
    return y


def coalescing(lab: Lab) -> Iterator[Figure]:
    count, points = 1 << 24, []
    x = lab.randn(lab.size(count, 1024) * 32)
    for stride in (1, 2, 4, 8, 16, 32):
        y = x.new_empty(len(x) // 32)
        predicted = lab.ms(moved=count * (4 + min(4 * stride, 32)))
        run = partial(thread_each, lab, "gather", y, x, stride)
        points.append(lab.point("y[i] = x[i × stride]", stride, predicted, run, x[::stride][: len(y)]))
    yield Figure("coalescing", "Reading 16M floats, a stride apart", "ms", points, "stride", is_log=True)


def divergence(lab: Lab) -> Iterator[Figure]:
    count, points = 1 << 22, []
    x = lab.randn(lab.size(count, 1024))
    for series, run in (("by warp", 32), ("by thread", 1)):
        for paths in (1, 2, 4, 8, 16, 32):
            path = torch.arange(len(x), device=x.device) // run % paths
            expected = path + (x - path) * 0.999**_STEPS
            predicted = lab.ms(flops=2 * _STEPS * count * (paths if run == 1 else 1), unit="fp32")
            call = partial(thread_each, lab, "branch", torch.empty_like(x), x, paths, run)
            points.append(lab.point(f"a path {series}", paths, predicted, call, expected))
    yield Figure("divergence", "The same work, on several paths", "ms", points, "paths", is_log=True)


def tiling(lab: Lab) -> Iterator[Figure]:
    side, points = 2048, []
    a, b = lab.randn(2, lab.size(side, 32), lab.size(side, 32))
    expected = a.double() @ b.double()

    def multiply(tile: int) -> Tensor:
        c, wide = torch.empty_like(a), 16 if tile == 1 else tile
        kernel = KERNELS["product" if tile == 1 else "tiled_product"]
        lab.launch(kernel, (len(a) // wide,) * 2, (wide, wide), c, a, b, len(a), TILE=tile)
        return c

    for tile in (1, 4, 8, 16, 32):
        predicted = lab.ms(flops=2 * side**3, moved=8 * side**3 / tile, unit="fp32")
        series = "straight from memory" if tile == 1 else f"tiles of {tile} × {tile}"
        points.append(lab.point(series, None, predicted, partial(multiply, tile), expected))
    yield Figure("tiling", f"A product of {side}³ in fp32, a thread for each output", "ms", points)
