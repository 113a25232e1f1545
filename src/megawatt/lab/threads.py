"""Thread-level effects in CUDA C++: memory coalescing, warp divergence, and tiling through shared memory."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from megawatt.extend.cuda import CudaFunction
from megawatt.lab.context import Lab
from megawatt.lab.figures import Figure
from megawatt.runtime.arithmetic import ceil_div

THREADS = 256
_SOURCE = Path(__file__).with_name("kernels.cu").read_text(encoding="utf-8")
KERNELS = {
    name: CudaFunction(_SOURCE, f"lab_{name}_kernel")
    for name in ("cuda_add", "strided_read", "divergence", "naive_gemm", "smem_gemm")
}
_STEPS = 512  # FMAs per path, as STEPS in kernels.cu


def launch_per_element(lab: Lab, name: str, y: Tensor, *arguments: Tensor | int) -> Tensor:
    lab.launch(KERNELS[name], ceil_div(y.numel(), THREADS), THREADS, y, *arguments)
    return y


def coalescing(lab: Lab) -> Iterator[Figure]:
    count, points = 1 << 24, []
    x = lab.randn(lab.size(count, 1024) * 32)
    for stride in (1, 2, 4, 8, 16, 32):
        y = x.new_empty(len(x) // 32)
        predicted = lab.ms(moved=count * (4 + min(4 * stride, 32)))
        run = partial(launch_per_element, lab, "strided_read", y, x, stride)
        points.append(lab.point("y[i] = x[i × stride]", stride, predicted, run, x[::stride][: len(y)]))
    yield Figure("coalescing", "Reading 16M floats, a stride apart", "ms", points, "stride", is_log=True)


def divergence(lab: Lab) -> Iterator[Figure]:
    count, points = 1 << 22, []
    x = lab.randn(lab.size(count, 1024))
    for series, group_size in (("by warp", 32), ("by thread", 1)):
        for paths in (1, 2, 4, 8, 16, 32):
            path = torch.arange(len(x), device=x.device) // group_size % paths
            expected = path + (x - path) * 0.999**_STEPS
            predicted = lab.ms(flops=2 * _STEPS * count * (paths if group_size == 1 else 1), unit="fp32")
            call = partial(launch_per_element, lab, "divergence", torch.empty_like(x), x, paths, group_size)
            points.append(lab.point(f"a path {series}", paths, predicted, call, expected))
    yield Figure("divergence", "The same work, on several paths", "ms", points, "paths", is_log=True)


def tiling(lab: Lab) -> Iterator[Figure]:
    n, points = 2048, []
    a, b = lab.randn(2, lab.size(n, 32), lab.size(n, 32))
    expected = a.double() @ b.double()

    def gemm(tile: int) -> Tensor:
        c, block_dim = torch.empty_like(a), 16 if tile == 1 else tile
        kernel = KERNELS["naive_gemm" if tile == 1 else "smem_gemm"]
        lab.launch(kernel, (len(a) // block_dim,) * 2, (block_dim, block_dim), c, a, b, len(a), TILE=tile)
        return c

    for tile in (1, 4, 8, 16, 32):
        predicted = lab.ms(flops=2 * n**3, moved=8 * n**3 / tile, unit="fp32")
        series = "straight from memory" if tile == 1 else f"tiles of {tile} × {tile}"
        points.append(lab.point(series, None, predicted, partial(gemm, tile), expected))
    yield Figure("tiling", f"A GEMM of {n}³ in fp32, one thread per output", "ms", points)
