"""Samples, benchmarks and peers of the gates."""

from typing import Any

from megawatt.ops.gate import op, reference
from megawatt.ops.spec import Case, Cost, Inputs, Spec, compiled, eager, liger, normal, size_of


def _gate_case(name: str, *shape: int, **changes: Any) -> Case:
    return Case(name, **{"gate": normal(*shape, std=2), "up": normal(*shape)} | changes)


def _gate_spec(name: str, *extra: Case) -> Spec:
    plain = getattr(reference, name)
    return Spec(
        getattr(op, name),
        plain,
        samples=[
            _gate_case("batched", 3, 7, 256),
            _gate_case("odd width", 5, 1001),
            _gate_case("scalar"),
            _gate_case("half of a wider tensor", 9, 72, gate=normal(9, 144).then(lambda x: x[:, 72:])),
            _gate_case("wide", 1, 40_001),
            *extra,
        ],
        large_samples=[_gate_case("4099 x 5632", 4099, 5632)],
        benchmarks=[_gate_case("16384 x 8192", 16384, 8192)],
        peers=[eager(plain), compiled(plain), liger(lambda liger, gate, up: getattr(liger, f"liger_{name}")(gate, up))],
        cost=lambda inputs, backward: Cost(0, size_of(inputs["gate"]) * (8 if backward else 3)),
    )


def _mlp_case(name: str, tokens: tuple[int, ...], width: int, hidden: int, **options: Any) -> Case:
    weights = {key: normal(hidden, width, std=width**-0.5) for key in ("w_gate", "w_up")}
    return Case(name, x=normal(*tokens, width), **weights, w_down=normal(width, hidden, std=hidden**-0.5), **options)


def _mlp_cost(inputs: Inputs, backward: bool) -> Cost:
    flops = 6 * inputs["x"].numel() * inputs["w_gate"].shape[0]
    return Cost(flops * (3 if backward else 1), 2 * size_of(inputs["x"]) + 3 * size_of(inputs["w_gate"]))


SPECS = [
    _gate_spec("swiglu"),
    _gate_spec("geglu", _gate_case("exact", 9, 200, approximate="none")),
    Spec(
        op.gated_mlp,
        reference.gated_mlp,
        samples=[_mlp_case(str(name), (2, 9), 24, 50, activation=name) for name in reference.ACTIVATIONS],
        large_samples=[_mlp_case("1031 x 576 x 1536", (1031,), 576, 1536)],
        benchmarks=[_mlp_case("16384 x 2048 x 8192", (16384,), 2048, 8192)],
        peers=[eager(reference.gated_mlp), compiled(reference.gated_mlp)],
        cost=_mlp_cost,
        time_forward_alone=False,
        notes={"triton": "products by cuBLAS"},
    ),
]
