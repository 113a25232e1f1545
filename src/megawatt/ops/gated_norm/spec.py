"""Samples, benchmarks and peers of the gated RMSNorm."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from megawatt.ops.gated_norm import op, reference
from megawatt.ops.spec import Case, Cost, Inputs, Peer, Spec, compiled, eager, normal, size_of


def _case(name: str, *shape: int, **changes: Any) -> Case:
    arguments = {
        "x": normal(*shape, mean=0.5),
        "gate": normal(*shape, std=2),
        "weight": normal(shape[-1], mean=1, std=0.15),
    }
    return Case(name, **arguments | changes)


def _mamba(name: str, rows: int, width: int, group_size: int | None, **changes: Any) -> Case:
    return _case(name, rows, width, group_size=group_size, norm_before_gate=False, **changes)


def _sliced_heads(name: str, tokens: int, heads: int, width: int) -> Case:
    gate = normal(tokens, heads + 3, width, std=2).then(lambda x: x[:, 3:])
    return _case(name, tokens, heads, width, gate=gate)


def _cost(inputs: Inputs, backward: bool) -> Cost:
    # The forward reads x and the gate, and writes y. The backward reads all three again, and writes two gradients.
    x, gate = size_of(inputs["x"]), size_of(inputs["gate"])
    return Cost(0, 2 * x + gate + backward * (3 * x + 2 * gate))


def _fla(inputs: Inputs) -> Callable[..., Any]:
    if inputs.get("norm_before_gate", True):
        heads = importlib.import_module("fla.modules.norm.fused_norm_gate").rms_norm_gated
        return lambda x, gate, weight: heads(x, gate, weight, None)
    groups = importlib.import_module("fla.modules.norm.layernorm_gated").rmsnorm_fn
    return lambda x, gate, weight, **options: groups(x, weight, None, gate, **options)


SPECS = [
    Spec(
        op.gated_rms_norm,
        reference.gated_rms_norm,
        _cost,
        samples=[
            _case("heads", 5, 3, 128),
            _mamba("groups", 37, 300, 100),
            _sliced_heads("sliced heads", 37, 3, 128),
            _case("sigmoid, groups", 9, 96, group_size=32, activation="sigmoid"),
            _mamba("sigmoid first", 37, 1001, None, activation="sigmoid"),
            _mamba("fp32 x", 9, 96, 48, x=normal(9, 96, dtype=torch.float32)),
            _case("fp32 weight", 9, 96, weight=normal(96, dtype=torch.float32)),
            _case("one vector", 48, eps=0.0),
            _case("width 1", 37, 1, eps=0.25),
            _case("wide", 3, 9001),
            _mamba("wide groups", 2, 16_400, 8200),
        ],
        large_samples=[
            _sliced_heads("4099 x 16 x 128, sliced", 4099, 16, 128),
            _case("70001 x 32", 70_001, 32),
            *(
                _mamba(f"1031 x {width} in groups of {size}", 1031, width, size)
                for width, size in ((8192, 1024), (10240, 1280), (3072, 3072), (8192, 8192), (32768, 16384))
            ),
        ],
        benchmarks=[
            _case("32768 x 32 x 128", 32768, 32, 128),
            _sliced_heads("16384 x 16 x 128, sliced", 16384, 16, 128),
            _mamba("16384 x 8192 in groups of 1024", 16384, 8192, 1024),
            _mamba("16384 x 3072", 16384, 3072, None),
            _case("7001 x 24 x 192", 7001, 24, 192),
        ],
        peers=[eager(reference.gated_rms_norm), compiled(reference.gated_rms_norm), Peer("FLA", _fla, "fla")],
    )
]
