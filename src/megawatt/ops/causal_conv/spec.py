"""Samples, benchmarks and peers of the causal convolution."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.causal_conv import op, reference
from megawatt.ops.spec import Case, Cost, Inputs, Peer, Spec, fixed, normal, size_of, uniform


def _case(name: str, batch: int, tokens: int, channels: int, taps: int = 4, **changes: Any) -> Case:
    arguments = {"x": normal(batch, tokens, channels), "weight": normal(channels, taps, std=0.5)}
    return Case(name, **arguments | {"bias": normal(channels), "activation": "silu"} | changes)


def _states(sequences: int, channels: int, columns: int = 3) -> dict[str, Any]:
    return {"initial_state": normal(sequences, channels, columns), "return_state": True}


def _starts(batch: int, tokens: int, share: float) -> Any:
    return uniform(batch, tokens).then(lambda x: x < share)


def _cost(inputs: Inputs, backward: bool) -> Cost:
    # The forward reads x and writes y. The backward also reads x and dy, and writes dx.
    return Cost(0, size_of(inputs["x"]) * (5 if backward else 2))


def _conv1d(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    y = F.conv1d(x.mT, weight[:, None], bias, padding=weight.shape[1] - 1, groups=len(weight))[..., : x.shape[1]]
    return (F.silu(y) if activation else y).mT


def _unpacked(name: str, build: Callable[[], Callable[..., Any]]) -> Peer:
    return Peer(name, lambda inputs: None if {"cu_seqlens", "starts"} & inputs.keys() else build())


def _fla(inputs: Inputs) -> Callable[..., Any] | None:
    function = importlib.import_module("fla.modules.causal_conv1d").causal_conv1d
    return None if "starts" in inputs else lambda **arguments: function(**arguments)[0]


_OFFSETS = [0, 1000, 1003, 5000, 9001, 9001, 15_000, 16_384]

SPECS = [
    Spec(
        op.causal_conv1d,
        reference.causal_conv1d,
        _cost,
        samples=[
            _case("states", 2, 9, 24, **_states(2, 24)),
            _case("starts", 2, 21, 19, 3, starts=_starts(2, 21, 0.3), **_states(2, 19, 3)),
            _case("two chunks", 1, 131, 16, starts=_starts(1, 131, 0.3), **_states(1, 16)),
            _case("packed", 1, 17, 16, cu_seqlens=fixed([2, 2, 3, 5, 14]), **_states(4, 16, 4)),
            _case("packed, two chunks", 1, 140, 8, 2, cu_seqlens=fixed([0, 7, 140], torch.int64), activation=None),
            _case("plain", 1, 5, 601, bias=None, activation=None),
            _case("shorter than its eight taps", 2, 3, 16, 8, **_states(2, 16, 7)),
            _case("fp32 weight", 1, 9, 16, weight=normal(16, 4, dtype=torch.float32)),
            _case("strided", 2, 6, 32, x=normal(2, 6, 80).then(lambda x: x[..., 16:48])),
        ],
        large_samples=[
            _case("3 x 2051 x 6144", 3, 2051, 6144, **_states(3, 6144)),
            _case("3 x 1031 x 1001, starts", 3, 1031, 1001, 3, starts=_starts(3, 1031, 0.1), **_states(3, 1001)),
            _case("4099 x 2048, starts", 1, 4099, 2048, starts=_starts(1, 4099, 0.01)),
            _case("packed 16400 x 528", 1, 16_400, 528, cu_seqlens=fixed(_OFFSETS), **_states(7, 528)),
            _case("70001 x 2 x 16", 70_001, 2, 16, 7),
        ],
        benchmarks=[
            _case("1 x 32768 x 8192", 1, 32768, 8192, bias=None),
            _case("4 x 2048 x 6144", 4, 2048, 6144),
            _case("packed 16384 x 8192", 1, 16384, 8192, bias=None, cu_seqlens=fixed(_OFFSETS)),
            _case("16384 x 8192, starts", 1, 16384, 8192, bias=None, starts=_starts(1, 16384, 0.001)),
            _case("8192 x 1792 of 3352", 1, 8192, 1792, x=normal(1, 8192, 3352).then(lambda x: x[..., 1536:3328])),
            _case("3 x 2501 x 5376", 3, 2501, 5376),
        ],
        peers=[
            _unpacked("eager", lambda: _conv1d),
            _unpacked("torch.compile", lambda: torch.compile(reference.causal_conv1d, dynamic=False)),
            Peer("FLA", _fla, "fla"),
        ],
    )
]
