"""Samples, benchmarks and peers of SwiGLU and GeGLU."""

from typing import Any

from megawatt.ops.gate import op, reference
from megawatt.ops.spec import Case, Cost, Spec, compiled, eager, in_fp16, liger, normal, size_of


def _case(name: str, *shape: int, **changes: Any) -> Case:
    return Case(name, **{"gate": normal(*shape, std=2), "up": normal(*shape)} | changes)


def _spec(name: str, *extra: Case) -> Spec:
    plain = getattr(reference, name)
    return Spec(
        getattr(op, name),
        plain,
        samples=[
            _case("batched", 3, 7, 256),
            _case("odd width", 5, 1001),
            _case("scalar"),
            _case("half of a wider tensor", 9, 72, gate=normal(9, 144).then(lambda x: x[:, 72:])),
            _case("wide", 1, 40_001),
            *extra,
        ],
        large_samples=[_case("4099 x 5632", 4099, 5632)],
        benchmarks=[_case("16384 x 8192", 16384, 8192), in_fp16(_case("3001 x 18944", 3001, 18944))],
        peers=[eager(plain), compiled(plain), liger(lambda liger, gate, up: getattr(liger, f"liger_{name}")(gate, up))],
        cost=lambda inputs, backward: Cost(0, size_of(inputs["gate"]) * (8 if backward else 3)),
    )


SPECS = [
    _spec("swiglu"),
    _spec("geglu", _case("exact", 9, 200, approximate="none")),
]
