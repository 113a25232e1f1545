"""Samples, benchmarks and peers of group_norm."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.group_norm import op, reference
from megawatt.ops.spec import Case, Cost, RandomTensor, Spec, compiled, eager, in_fp16, normal, size_of


def channels_last(draw: RandomTensor) -> RandomTensor:
    return draw.then(lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1))


def affine(channels: int) -> dict[str, RandomTensor]:
    return {"weight": normal(channels, mean=1, std=0.15), "bias": normal(channels, std=0.1)}


def _case(name: str, groups: int, *shape: int, last: bool = False, mean: float = 0.5, **changes: Any) -> Case:
    x = normal(*shape, mean=mean)
    arguments = {"x": channels_last(x) if last else x, "groups": groups, **affine(shape[1]), "activation": "silu"}
    return Case(f"{name}, channels-last" if last else name, **arguments | changes)


def _sized(*shape: int, last: bool, groups: int = 32) -> Case:
    return _case(" x ".join(map(str, shape)), groups, *shape, last=last)


def _pytorch(x: Tensor, groups: int, weight: Tensor, bias: Tensor, activation: str) -> Tensor:
    return F.silu(F.group_norm(x, groups, weight, bias))


_BOTH_LAYOUTS = (False, True)
_SAMPLES = [
    _case("scale and shift", 2, 2, 6, 5, 3, scale=normal(2, 6, mean=1, std=0.3), shift=normal(2, 6)),
    _case("1-D", 3, 2, 15, 37, activation="mish"),
    _case("3-D", 2, 1, 20, 3, 4, 5, last=True, activation="gelu"),
    _case("no positions", 2, 3, 10, activation=None, weight=None, bias=None),
    _case("a channel to a group", 3, 1, 3, 9, 9, last=True, weight=normal(3, dtype=torch.float32)),
    *(_case("split groups", 3, 1, 90, 23, 29, last=last, scale=normal(1, 90, 1, 1)) for last in _BOTH_LAYOUTS),
    *(_case("large mean", 1, 1, 3, 80, 77, last=last, mean=300.0) for last in _BOTH_LAYOUTS),
    _case("held in registers", 2, 2, 20, 44, 44, mean=30.0, scale=normal(2, 20, mean=1, std=0.3)),
    _case("one wide group", 1, 1, 300, 7, last=True),
]
_LARGE = [
    *(
        _sized(*shape, last=last)
        for shape in ((2, 320, 64, 64), (2, 1920, 16, 16), (1, 128, 257, 511))
        for last in _BOTH_LAYOUTS
    ),
    _sized(16, 320, 64, 64, last=False),
    _sized(70_001, 8, 3, last=False, groups=2),
]
_BENCHMARKS = [_sized(*shape, last=last) for shape in ((4, 128, 512, 512), (16, 320, 64, 64)) for last in _BOTH_LAYOUTS]

SPECS = [
    Spec(
        op.group_norm,
        reference.group_norm,
        lambda inputs, backward: Cost(0, size_of(inputs["x"]) * (2 + 3 * backward)),
        _SAMPLES,
        _LARGE,
        [*_BENCHMARKS, in_fp16(_sized(3, 960, 46, 82, last=True)), _sized(3, 512, 95, 63, last=False)],
        [eager(_pytorch), compiled(_pytorch)],
    )
]
