"""Samples, benchmarks and peers of softmax."""

import torch

from megawatt.ops.softmax import op, reference
from megawatt.ops.spec import Case, Cost, Inputs, Spec, compiled, eager, in_fp16, liger, normal, size_of


def _cases(*shapes: tuple[int, int]) -> list[Case]:
    return [Case(f"{rows} x {cols}", x=normal(rows, cols, std=2)) for rows, cols in shapes]


def _cost(inputs: Inputs, backward: bool) -> Cost:
    # The forward reads x and writes y. The backward also reads y and dy, and writes dx.
    return Cost(flops=0, bytes=size_of(inputs["x"]) * (5 if backward else 2))


SPECS = [
    Spec(
        op.softmax,
        reference.softmax,
        samples=[
            Case("batched", x=normal(3, 7, 256, std=3)),
            Case("inner dimension", x=normal(3, 37, 5), dim=1),
            Case("scalar", x=normal()),
            Case("far from zero", x=normal(4, 100, mean=-3000, std=10)),
            Case(
                "wide, half masked",
                x=normal(2, 40_001).then(lambda x: x.index_fill(1, torch.arange(20_000), -torch.inf)),
            ),
            *_cases((37, 1001), (5, 1)),
        ],
        large_samples=_cases((4099, 4096), (70_001, 32), (67, 16384), (67, 32768), (67, 262_144)),
        benchmarks=[*_cases((32768, 4096), (16384, 768)), *map(in_fp16, _cases((24_000, 1500)))],
        peers=[eager(reference.softmax), compiled(reference.softmax), liger(lambda liger, x: liger.liger_softmax(x))],
        cost=_cost,
    )
]
