"""Samples, benchmarks and peers of conv_group_norm."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.conv import op, reference
from megawatt.ops.gate.reference import ACTIVATIONS
from megawatt.ops.group_norm.spec import affine, channels_last
from megawatt.ops.spec import Case, Cost, Inputs, Spec, compiled, eager, in_fp16, normal, size_of


def _case(name: str, shape: tuple[int, ...], out_channels: int, taps: int, groups: int, **changes: Any) -> Case:
    window = (shape[1], *(taps,) * (len(shape) - 2))
    x, conv_weight = normal(*shape), normal(out_channels, *window, std=math.prod(window) ** -0.5)
    arguments = {
        "x": channels_last(x) if len(shape) > 3 else x,
        "conv_weight": channels_last(conv_weight) if len(shape) > 3 else conv_weight,
        "conv_bias": normal(out_channels),
        "groups": groups,
        **affine(out_channels),
        "padding": taps // 2,
        "activation": "silu" if len(shape) > 3 else "mish",
    }
    return Case(name, **arguments | changes)


def _cost(inputs: Inputs, backward: bool) -> Cost:
    x, weight = inputs["x"], inputs["conv_weight"]
    positions = x.numel() // x.shape[1]
    moved = size_of(x, weight) + positions * len(weight) * x.itemsize
    return Cost(2 * positions * weight.numel() * (1 + 2 * backward), moved * (1 + 2 * backward))


def _pytorch(x: Tensor, conv_weight: Tensor, conv_bias: Tensor, padding: int, activation: str, **norm: Any) -> Tensor:
    convolved = reference.CONVOLUTIONS[x.ndim](x, conv_weight, conv_bias, 1, padding)
    return ACTIVATIONS[activation](F.group_norm(convolved, norm["groups"], norm["weight"], norm["bias"]))


_SAMPLES = [
    _case("1-D", (2, 3, 7), 6, 3, 2),
    _case("several tiles", (1, 29, 41), 80, 5, 2, stride=2, activation="silu"),
    _case("split-K", (1, 70, 4), 12, 5, 1, conv_bias=None, weight=None, bias=None),
    _case("many positions", (1, 2, 130), 33, 1, 1, activation=None),
    _case("2-D", (2, 4, 7, 6), 8, 3, 2, stride=(2, 1)),
    _case("3-D", (1, 2, 3, 4, 5), 6, 3, 3, padding=(1, 0, 1)),
]
_BENCHMARKS = [
    _case("1 x 1024 x 4, 5 taps", (1, 1024, 4), 1024, 5, 8),
    _case("2 x 320 x 64 x 64, 3 x 3 taps", (2, 320, 64, 64), 320, 3, 32),
]
_LARGE = [
    *_BENCHMARKS,
    _case("1 x 256 x 16", (1, 256, 16), 256, 5, 8),
    _case("ragged tiles", (2, 7, 13), 120, 3, 2, activation="gelu"),
    _case("many samples", (700, 8, 16), 64, 5, 8),
]

SPECS = [
    Spec(
        op.conv_group_norm,
        reference.conv_group_norm,
        _cost,
        _SAMPLES,
        _LARGE,
        [*_BENCHMARKS, in_fp16(_case("4 x 640 x 30 x 46, 3 x 3 taps", (4, 640, 30, 46), 640, 3, 32))],
        [eager(_pytorch), compiled(_pytorch)],
        notes={"triton": "by cuDNN: the convolution in 2-D, and its backward", "vendor": "the convolution by cuDNN"},
    )
]
