"""Samples, benchmarks and peers of the MLPs."""

from typing import Any

from megawatt.ops.gate.reference import ACTIVATIONS
from megawatt.ops.mlp import op, reference
from megawatt.ops.spec import Case, Cost, Exercise, Inputs, Spec, compiled, eager, in_fp16, normal, size_of


def _case(name: str, tokens: tuple[int, ...], width: int, hidden: int, **changes: Any) -> Case:
    first = {"w1": normal(hidden, width, std=width**-0.5), "b1": normal(hidden)}
    last = {"w2": normal(width, hidden, std=hidden**-0.5), "b2": normal(width)}
    return Case(name or f"{tokens[0]} x {width} x {hidden}", **{"x": normal(*tokens, width)} | first | last | changes)


def _gated_case(name: str, tokens: tuple[int, ...], width: int, hidden: int, **options: Any) -> Case:
    weights = {key: normal(hidden, width, std=width**-0.5) for key in ("w_gate", "w_up")}
    weights["w_down"] = normal(width, hidden, std=hidden**-0.5)
    return Case(name or f"{tokens[0]} x {width} x {hidden}", x=normal(*tokens, width), **weights, **options)


def _cost(inputs: Inputs, backward: bool) -> Cost:
    x, weights = inputs["x"], [value for name, value in inputs.items() if name.startswith("w")]
    flops = 2 * x.shape[:-1].numel() * sum(weight.numel() for weight in weights)
    return Cost(flops * (3 if backward else 1), size_of(x, x, *weights) * (2 if backward else 1))


SPECS = [
    Spec(
        op.mlp,
        reference.mlp,
        samples=[
            _case("narrow", (2, 9), 24, 70),
            _case("wide", (19,), 264, 50, activation="gelu_tanh"),
            _case("no biases, another width", (70,), 13, 32, b1=None, w2=normal(40, 32), b2=None, activation="relu"),
        ],
        large_samples=[_case("", (4099,), 128, 520), _case("", (1031,), 768, 3072), _case("", (3000,), 301, 1001)],
        benchmarks=[
            _case("", (65536,), 128, 512),
            _case("", (16384,), 768, 3072),
            _case("", (16384,), 2048, 8192),
            in_fp16(_case("", (12608,), 384, 1536)),
        ],
        peers=[eager(reference.mlp), compiled(reference.mlp)],
        exercises=[Exercise(_case("", (65536,), width, 4 * width)) for width in (64, 128)],
        cost=_cost,
        notes={"vendor": "GEMMs by cuBLAS"},
    ),
    Spec(
        op.gated_mlp,
        reference.gated_mlp,
        samples=[_gated_case(str(name), (2, 9), 24, 50, activation=name) for name in ACTIVATIONS],
        large_samples=[_gated_case("", (1031,), 576, 1536), _gated_case("", (4099,), 1024, 2731, activation="gelu")],
        benchmarks=[_gated_case("", (16384,), 2048, 8192), in_fp16(_gated_case("", (6000,), 896, 4864))],
        peers=[eager(reference.gated_mlp), compiled(reference.gated_mlp)],
        cost=_cost,
        time_forward_alone=False,
        notes={"vendor": "GEMMs by cuBLAS"},
    ),
]
