"""Samples, benchmarks and peers of the experts and of the grouped matmul."""

import importlib
import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.matmul.grouped import op as grouped
from megawatt.ops.matmul.grouped import reference as grouped_reference
from megawatt.ops.moe import op, reference
from megawatt.ops.moe.options import ExpertGate
from megawatt.ops.spec import Case, Cost, Inputs, Peer, RandomTensor, Spec, fixed, normal, size_of, uniform

GPT_OSS: dict[str, Any] = {"gate": "interleaved", "limit": 7.0, "alpha": 1.702, "up_offset": 1.0}
_OFTEN_CLAMPED: dict[str, Any] = GPT_OSS | {"limit": 1.5}


def choices(tokens: Sequence[int], top_k: int, experts: int, favoured: int = 0, remote: int = 0) -> RandomTensor:
    """Describes each token's experts, among which `remote` more are skipped. The first `favoured` get half."""

    def top(noise: Tensor) -> Tensor:
        noise[..., :favoured] += (torch.arange(tokens[-1]) % (2 * favoured or 1) < top_k)[:, None]
        return noise.topk(top_k).indices.clamp(max=experts)

    return uniform(*tokens, experts + remote).then(top)


def moe_case(
    name: str, tokens: Sequence[int], width: int, hidden: int, top_k: int, experts: int, *,
    biased: bool = False, transposed: bool = False, favoured: int = 0, remote: int = 0, **options: Any,
) -> Case:  # fmt: skip
    def weight(rows: int, cols: int) -> RandomTensor:
        stored = normal(experts, *((cols, rows) if transposed else (rows, cols)), std=cols**-0.5)
        return stored.then(lambda x: x.mT) if transposed else stored

    rows = hidden * (2 if options.get("gate", "halves") else 1)
    tensors = {
        "x": normal(*tokens, width),
        "indices": choices(tokens, top_k, experts, favoured, remote),
        "weights": normal(*tokens, top_k, mean=1 / top_k, std=0.3 / top_k),
        "w_gate_up": weight(rows, width),
        "w_down": weight(width, hidden),
    }
    biases = {"b_gate_up": normal(experts, rows), "b_down": normal(experts, width)} if biased else {}
    label = f"{tokens[-1]} x {width}, {top_k} of {experts} experts of {hidden}"
    return Case(f"{label}, {name}" if name else label, **tensors | biases | options)


def _groups(name: str, sizes: Sequence[int], k: int, n: int, spare: int = 0, transposed: bool = False) -> Case:
    b = (
        normal(len(sizes), n, k, std=k**-0.5).then(lambda x: x.mT)
        if transposed
        else normal(len(sizes), k, n, std=k**-0.5)
    )
    label = name or f"{sum(sizes)} x {k} x {n} in {len(sizes)} groups"
    return Case(label, a=normal(sum(sizes) + spare, k), b=b, offsets=fixed(list(itertools.accumulate(sizes))))


def _uneven(groups: int, mean: int) -> list[int]:
    return [mean // 2 + index * 389 % mean for index in range(groups)]


def _moe_cost(inputs: Inputs, backward: bool) -> Cost:
    x, w1, w2 = inputs["x"], inputs["w_gate_up"], inputs["w_down"]
    flops = 2 * inputs["indices"].numel() * (w1.shape[1:].numel() + w2.shape[1:].numel())
    return Cost(flops * (3 if backward else 1), size_of(x, x, w1, w2) * (3 if backward else 1))


def _grouped_cost(inputs: Inputs, backward: bool) -> Cost:
    a, b, passes = inputs["a"], inputs["b"], 3 if backward else 1
    return Cost(2 * a.numel() * b.shape[2] * passes, (size_of(a, b) + len(a) * b.shape[2] * a.itemsize) * passes)


def _transformers(_: Inputs, compiles: bool = False) -> Callable[..., Tensor]:
    forward = importlib.import_module("transformers.integrations.moe").grouped_mm_experts_forward
    forward = torch.compile(forward, dynamic=False) if compiles else forward

    def run(x: Tensor, indices: Tensor, weights: Tensor, w_gate_up: Tensor, w_down: Tensor, **options: Any) -> Any:
        biases = {f"{name}_proj_bias": options.pop(f"b_{name}", None) for name in ("gate_up", "down")}
        gate = ExpertGate(layout=options.pop("gate", "halves"), **options)
        module = types.SimpleNamespace(
            gate_up_proj=w_gate_up, down_proj=w_down, **biases, num_experts=len(w_down), has_gate=True,
            has_bias=biases["down_proj_bias"] is not None, is_transposed=False,
            _apply_gate=lambda z: reference.gated(z, gate),
        )  # fmt: skip
        return forward(module, x, indices, weights)

    return run


def _liger(inputs: Inputs) -> Callable[..., Tensor] | None:
    function = importlib.import_module("liger_kernel.ops.fused_moe").LigerFusedMoEFunction

    def run(x: Tensor, indices: Tensor, weights: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Any:
        return function.apply(x, w_gate_up, w_down, indices.int(), weights)

    return None if "gate" in inputs else run


SPECS = [
    Spec(
        op.moe,
        reference.moe,
        samples=[
            moe_case("", (2, 9), 24, 16, 2, 5),
            moe_case("as gpt-oss", (37,), 16, 24, 3, 4, biased=True, transposed=True, **_OFTEN_CLAMPED),
            moe_case("odd sizes", (70,), 13, 35, 2, 3, biased=True, activation="gelu_tanh"),
            moe_case("no gate", (19,), 16, 40, 1, 6, gate=None, activation="relu2"),
            moe_case("clamped halves", (19,), 16, 8, 2, 2, limit=1.0),
            moe_case("some remote", (150,), 8, 8, 2, 3, biased=True, remote=3),
            moe_case("most without a token", (1,), 32, 16, 2, 140, transposed=True),
        ],
        large_samples=[
            moe_case("", (1031,), 1024, 384, 4, 16),
            moe_case("some remote", (3000,), 520, 200, 8, 60, biased=True, favoured=4, remote=9),
            moe_case("as gpt-oss", (777,), 720, 720, 4, 8, biased=True, transposed=True, **GPT_OSS),
            moe_case("few rows each", (150,), 512, 256, 2, 32),
        ],
        benchmarks=[
            moe_case("", (16384,), 2048, 768, 8, 128),
            moe_case("", (32768,), 4096, 512, 8, 128),
            moe_case("as gpt-oss", (16384,), 2880, 2880, 4, 32, biased=True, transposed=True, **GPT_OSS),
            moe_case("", (16384,), 4096, 14336, 2, 8),
            moe_case("", (1024,), 2048, 768, 8, 128),
            moe_case("half on four", (16384,), 2048, 768, 8, 128, favoured=4),
            moe_case("", (7001,), 2560, 1408, 6, 64),
        ],
        peers=[
            Peer("transformers", _transformers, "transformers"),
            Peer("torch.compile", lambda inputs: _transformers(inputs, compiles=True), "transformers"),
            Peer("Liger", _liger, "liger_kernel"),
        ],
        cost=_moe_cost,
        time_forward_alone=False,
    ),
    Spec(
        grouped.grouped_matmul,
        grouped_reference.grouped_matmul,
        samples=[
            _groups("", (5, 0, 14), 24, 16),
            _groups("spare rows, column-major", (40, 1, 0, 30), 16, 40, spare=9, transposed=True),
            _groups("odd sizes", (0, 150, 3), 13, 35),
        ],
        large_samples=[
            _groups("", _uneven(9, 700), 520, 776),
            _groups("with empty ones and spare rows", (0, 64, 1, 0, 129, 2000, 0), 1024, 264, 300, transposed=True),
        ],
        benchmarks=[
            _groups("", _uneven(128, 1024), 2048, 1536),
            _groups("", _uneven(8, 4096), 4096, 14336, transposed=True),
        ],
        peers=[Peer("eager", lambda _: lambda a, b, offsets: F.grouped_mm(a, b, offs=offsets))],
        cost=_grouped_cost,
    ),
]
