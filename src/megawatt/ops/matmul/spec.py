"""Samples, benchmarks and peers of the GEMM ops."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.ops.gate.reference import ACTIVATIONS
from megawatt.ops.matmul import op, reference
from megawatt.ops.spec import (
    Case,
    Cost,
    Exercise,
    Inputs,
    Peer,
    RandomTensor,
    Spec,
    compiled,
    eager,
    in_fp16,
    normal,
    size_of,
)


def _matrix(rows: int, cols: int, transposed: bool, **options: Any) -> RandomTensor:
    return normal(cols, rows, **options).then(Tensor.t) if transposed else normal(rows, cols, **options)


def _matmul(m: int, n: int, k: int, layout: str = "a b", learned: bool = True) -> Case:
    a = _matrix(m, k, "aᵀ" in layout, learned=learned)
    b = _matrix(k, n, "bᵀ" in layout, std=k**-0.5, learned=learned)
    return Case(f"{m} x {n} x {k}, {layout}", a=a, b=b)


def _linear(name: str, tokens: tuple[int, ...], width: int, out: int, residual: bool = False, **changes: Any) -> Case:
    tensors = {"x": normal(*tokens, width), "weight": normal(out, width, std=width**-0.5), "bias": normal(out)}
    return Case(name, **tensors | ({"residual": normal(*tokens, out)} if residual else {}) | changes)


def _qkv(name: str, tokens: tuple[int, ...], width: int, outs: tuple[int, int, int], biased: str = "") -> Case:
    weights = {f"w{part}": normal(out, width, std=width**-0.5) for part, out in zip("qkv", outs, strict=True)}
    biases = {f"b{part}": normal(out) for part, out in zip("qkv", outs, strict=True) if part in biased}
    return Case(name, x=normal(*tokens, width), **weights, **biases)


def _padded(inputs: Inputs) -> Callable[..., Any] | None:
    def pad(x: Tensor) -> Tensor:
        if x.stride(0) == 1:
            return pad(x.t()).t()
        return F.pad(x, (0, -x.shape[1] % 8, 0, -len(x) % 8)) if len(x) % 8 or x.shape[1] % 8 else x

    unaligned = any(size % 8 for size in inputs["b"].shape)
    return (lambda a, b: (pad(a) @ pad(b))[: len(a), : b.shape[1]].contiguous()) if unaligned else None


def _matmul_cost(inputs: Inputs, backward: bool) -> Cost:
    a, b = inputs["a"], inputs["b"]
    cost = 2 * a.numel() * b.shape[-1], size_of(a, b) + a.shape[:-1].numel() * b.shape[-1] * a.itemsize
    return Cost(*(part * (3 if backward else 1) for part in cost))


def _layers_cost(inputs: Inputs, backward: bool) -> Cost:
    x, weights = inputs["x"], [value for name, value in inputs.items() if name.startswith("w")]
    outputs = x.shape[:-1].numel() * sum(map(len, weights))
    cost = 2 * outputs * x.shape[-1], size_of(x, *weights) + outputs * x.itemsize
    return Cost(*(part * (3 if backward else 1) for part in cost))


_TOKENS = 16384
# The shapes with _TOKENS are the train workload's MLP and attention GEMMs, and the last is its LM head's.
_ALIGNED = [
    (4096, 4096, 4096, "a b"),
    (1792, 1792, 1792, "a b"),
    (2176, 2176, 2176, "a b"),
    (8192, 50304, 768, "a bᵀ"),
    (_TOKENS, 8192, 2048, "a bᵀ"),
    (_TOKENS, 2048, 8192, "a b"),
    (8192, 2048, _TOKENS, "aᵀ b"),
    (_TOKENS, 2048, 2048, "a bᵀ"),
    (2048, 2048, _TOKENS, "aᵀ b"),
    (2048, 128_256, 2048, "a bᵀ"),
]
_UNALIGNED = [(1793, 1793, 1793, "a b"), (4097, 4097, 4097, "a b"), (8192, 50257, 768, "a bᵀ")]

SPECS = [
    Spec(
        op.matmul,
        reference.matmul,
        samples=[
            Case("batched", a=normal(3, 20, 72), b=normal(72, 40)),
            _matmul(131, 133, 135),
            *(_matmul(40, 24, 136, layout) for layout in ("aᵀ b", "a bᵀ", "aᵀ bᵀ")),
            _matmul(9, 5, 1100),
            Case("broadcast", a=normal(2, 1, 9, 13), b=normal(3, 13, 16)),
            Case("one matrix, many", a=normal(9, 16), b=normal(3, 16, 7)),
            Case("vectors", a=normal(70), b=normal(70)),
            Case("vector, batch", a=normal(8), b=normal(2, 8, 3)),
        ],
        large_samples=[
            *(_matmul(2100, 3000, 1000, layout) for layout in ("a b", "aᵀ bᵀ")),
            _matmul(1793, 1793, 1793),
            _matmul(1001, 50257, 264, "a bᵀ"),
            _matmul(256, 136, 40_001, "aᵀ b"),
            Case("batches", a=normal(70, 300, 129), b=normal(70, 129, 200)),
        ],
        benchmarks=[
            *(_matmul(*shape, learned=False) for shape in (*_ALIGNED, *_UNALIGNED)),
            in_fp16(_matmul(5000, 3584, 18944, "a bᵀ", learned=False)),
            _matmul(904, 11008, 4096, "a bᵀ", learned=False),
        ],
        peers=[Peer("cuBLAS", lambda _: reference.matmul), Peer("pad, cuBLAS, copy back", _padded)],
        exercises=[Exercise(_matmul(4096, 4096, 2048), dtype=dtype) for dtype in (torch.bfloat16, torch.float32)],
        cost=_matmul_cost,
        notes={"vendor": "cuBLAS's kernel"},
    ),
    Spec(
        op.linear,
        reference.linear,
        samples=[
            _linear("everything", (2, 9), 24, 40, True, activation="gelu"),
            _linear("odd sizes", (133,), 13, 131, True),
            _linear("odd sizes, ReLU", (2, 9), 13, 21, activation="relu"),
            _linear("one token, no bias", (), 600, 8, bias=None),
            *(_linear(name, (5,), 16, 24, activation=name) for name in ACTIVATIONS if name not in (None, "gelu")),
        ],
        large_samples=[
            _linear("4099 x 768 x 3072", (4099,), 768, 3072, True, activation="gelu_tanh"),
            _linear("777 x 8200 x 1001", (777,), 8200, 1001, True, activation="silu"),
        ],
        benchmarks=[
            _linear("16384 x 1024 x 4096, GELU", (_TOKENS,), 1024, 4096, activation="gelu"),
            in_fp16(_linear("12608 x 768 x 3072, GELU", (12608,), 768, 3072, activation="gelu")),
            _linear("262144 x 256 x 1024, ReLU", (262_144,), 256, 1024, activation="relu"),
        ],
        peers=[eager(reference.linear), compiled(reference.linear)],
        exercises=[
            Exercise(_linear("", (8192,), 1024, 4096, activation="gelu"), backward=False),
            Exercise(_linear("", (4096,), 2048, 4096, precision="fp8")),
        ],
        cost=_layers_cost,
        notes={"vendor": "PyTorch's kernels"},
    ),
    Spec(
        op.qkv,
        reference.qkv,
        samples=[
            _qkv("grouped", (2, 9), 24, (32, 16, 16), "q"),
            _qkv("odd sizes", (131,), 13, (130, 7, 9), "qkv"),
            _qkv("no biases", (600,), 16, (16, 16, 16)),
        ],
        large_samples=[_qkv("4099 x 1024 x 1024/256", (4099,), 1024, (1024, 256, 256), "qv")],
        benchmarks=[
            _qkv("16384 x 2048 x 2048/512", (_TOKENS,), 2048, (2048, 512, 512)),
            in_fp16(_qkv("7000 x 3584 x 3584/512, biases", (7000,), 3584, (3584, 512, 512), "qkv")),
        ],
        peers=[eager(reference.qkv), compiled(reference.qkv)],
        cost=_layers_cost,
        time_forward_alone=False,
        notes={"vendor": "GEMMs by cuBLAS"},
    ),
]
