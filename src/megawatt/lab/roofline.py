"""Speed rises with the FLOPs done for each byte, until it meets the limit of the unit that does them."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from megawatt.lab import kernel
from megawatt.lab.bench import Lab
from megawatt.lab.figures import Figure
from megawatt.measure.roofline import fp32_matmul_precision
from megawatt.runtime import private


def experiment(lab: Lab) -> Iterator[Figure]:
    count, points = 1 << 27, []
    x = lab.randn(lab.size(count, 1000))
    for times in (2**power for power in range(11)):
        flops, expected = 2 * times * count, 1 + (x - 1) * 0.999**times
        run = partial(kernel.over_elements, kernel.multiply_and_add, torch.empty_like(x), x, TIMES=times)
        predicted = lab.ms(flops=flops, moved=8 * count, unit="fp32")
        points.append(lab.point("fp32", times / 4, predicted, run, expected, shown=partial(_teraflops, flops)))
    yield Figure("roofline", "One pass, with more and more arithmetic", "TFLOP/s", points, "FLOPs a byte", is_log=True)

    side, points = 8192, []
    a, b = lab.randn(2, lab.size(side, 64), lab.size(side, 64))
    expected, flops = a[:64].double() @ b.double().T, 2 * side**3
    units = (
        ("fp32", torch.float32, 1e-4),
        ("tf32", torch.float32, 2e-3),
        ("bf16", torch.bfloat16, 1e-2),
        ("fp8", torch.float8_e4m3fn, 6e-2),
    )
    for unit, dtype, tolerance in units:
        if unit in lab.sheet.flops_per_second:
            run = partial(_multiply, lab, a.to(dtype), b.to(dtype), a.new_ones(()))
            with fp32_matmul_precision("tf32" if unit == "tf32" else "ieee"):
                point = lab.point(
                    unit, None, lab.ms(flops=flops, unit=unit), run, expected,
                    tolerance=tolerance, view=lambda c: c[:64], shown=partial(_teraflops, flops),
                )  # fmt: skip
            points.append(point)
    yield Figure("precision", f"A product of {side}³ through cuBLAS", "TFLOP/s", points)


def _teraflops(flops: float, ms: float) -> float:
    return flops / ms / 1e9


def _multiply(lab: Lab, a: Tensor, b: Tensor, one: Tensor) -> Tensor:
    if a.itemsize > 1:
        return a @ b.T
    lab.need_gpu()
    return private.scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16)
