"""Samples, benchmarks and peers of softmax."""

import torch

from megawatt.ops.softmax import op, reference
from megawatt.ops.spec import Case, Cost, Spec, compiled, eager, in_fp16, liger, normal, size_of


def _shapes(*shapes: tuple[int, int]) -> list[Case]:
    return [Case(f"{rows} x {width}", x=normal(rows, width, std=2)) for rows, width in shapes]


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
                "wide, half hidden",
                x=normal(2, 40_001).then(lambda x: x.index_fill(1, torch.arange(20_000), -torch.inf)),
            ),
            *_shapes((37, 1001), (5, 1)),
        ],
        large_samples=_shapes((4099, 4096), (70_001, 32), (67, 16384), (67, 32768), (67, 262_144)),
        benchmarks=[*_shapes((32768, 4096), (16384, 768)), *map(in_fp16, _shapes((24_000, 1500)))],
        peers=[eager(reference.softmax), compiled(reference.softmax), liger(lambda liger, x: liger.liger_softmax(x))],
        cost=lambda inputs, backward: Cost(0, size_of(inputs["x"]) * (5 if backward else 2)),
    )
]
