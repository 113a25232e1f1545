"""The roofline: throughput rises with arithmetic intensity until it reaches the peak rate of the compute unit."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from megawatt.lab import kernel
from megawatt.lab.context import Lab
from megawatt.lab.figures import Figure
from megawatt.measure.roofline import fp32_matmul_precision
from megawatt.runtime import private


def experiment(lab: Lab) -> Iterator[Figure]:
    count, points = 1 << 27, []
    x = lab.randn(lab.size(count, 1000))
    for fmas in (2**power for power in range(11)):
        flops, expected = 2 * fmas * count, 1 + (x - 1) * 0.999**fmas
        run = partial(kernel.launch_elementwise, kernel.lab_fma_kernel, torch.empty_like(x), x, FMAS=fmas)
        predicted = lab.ms(flops=flops, moved=8 * count, unit="fp32")
        points.append(lab.point("fp32", fmas / 4, predicted, run, expected, to_unit=partial(_teraflops, flops)))
    yield Figure(
        "roofline",
        "An elementwise kernel at rising arithmetic intensity",
        "TFLOP/s",
        points,
        "FLOPs per byte",
        is_log=True,
    )

    n, points = 8192, []
    a, b = lab.randn(2, lab.size(n, 64), lab.size(n, 64))
    expected, flops = a[:64].double() @ b.double().T, 2 * n**3
    units = (
        ("fp32", torch.float32, 1e-4),
        ("tf32", torch.float32, 2e-3),
        ("bf16", torch.bfloat16, 1e-2),
        ("fp8", torch.float8_e4m3fn, 6e-2),
    )
    for unit, dtype, tolerance in units:
        if unit in lab.roofline.flops_per_second:
            run = partial(_gemm, lab, a.to(dtype), b.to(dtype), a.new_ones(()))
            with fp32_matmul_precision("tf32" if unit == "tf32" else "ieee"):
                point = lab.point(
                    unit, None, lab.ms(flops=flops, unit=unit), run, expected,
                    tolerance=tolerance, view=lambda c: c[:64], to_unit=partial(_teraflops, flops),
                )  # fmt: skip
            points.append(point)
    yield Figure("precision", f"A GEMM of {n}³ in cuBLAS", "TFLOP/s", points)


def _teraflops(flops: float, ms: float) -> float:
    return flops / ms / 1e9


def _gemm(lab: Lab, a: Tensor, b: Tensor, one: Tensor) -> Tensor:
    if a.itemsize > 1:
        return a @ b.T
    lab.need_gpu()
    return private.scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16)
