"""Samples, benchmarks and peers of the losses."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megawatt.ops.loss import op, reference
from megawatt.ops.spec import (
    Case,
    Cost,
    Inputs,
    Peer,
    RandomTensor,
    Spec,
    compiled,
    eager,
    in_fp16,
    liger,
    normal,
    size_of,
    uniform,
)

_OPTIONS: dict[str, dict[str, Any]] = {
    "mean": {},
    "sum": {"reduction": "sum"},
    "per token": {"reduction": "none"},
    "every option": {"label_smoothing": 0.1, "softcap": 3.0, "z_loss": 0.01, "reduction": "none"},
    "smoothed": {"label_smoothing": 0.2, "z_loss": 1e-4},
}


def _labels(tokens: tuple[int, ...], classes: int, ignored: float) -> RandomTensor:
    def to_labels(draws: Tensor) -> Tensor:
        return torch.where(draws[0] < ignored, -100, (draws[1] * classes).long().clamp(max=classes - 1))

    return uniform(2, *tokens).then(to_labels)


def _case(name: str, tokens: tuple[int, ...], classes: int, ignored: float = 0.2, **options: Any) -> Case:
    return Case(
        name, **{"logits": normal(*tokens, classes, std=2), "target": _labels(tokens, classes, ignored)} | options
    )


def linear_case(
    name: str, tokens: tuple[int, ...], width: int, classes: int, ignored: float = 0.2, **options: Any
) -> Case:
    x, weight = normal(*tokens, width), normal(classes, width, std=2 * width**-0.5)
    return Case(name, x=x, weight=weight, target=_labels(tokens, classes, ignored), **options)


def _by_chunks(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    sums = [
        checkpoint(reference.linear_cross_entropy, rows, weight, labels, reduction="sum", use_reentrant=False)
        for rows, labels in zip(x.split(2048), target.split(2048), strict=True)
    ]
    return reference.mean_of(torch.stack(sums).sum(), target, -100)


def _lean(x: Tensor, weight: Tensor, target: Tensor, **options: Any) -> Tensor:
    # In 16 bits the whole does fit, and chunks would add roundings of the weight's gradient to the baseline.
    if x.dtype == torch.float64 and not options:
        return _by_chunks(x, weight, target)
    return reference.linear_cross_entropy(x, weight, target, **options)


def _linear_cost(inputs: Inputs, backward: bool) -> Cost:
    flops = 2 * inputs["x"].numel() * inputs["weight"].shape[0]
    return Cost(flops * (3 if backward else 1), size_of(inputs["x"], inputs["weight"]) * (2 if backward else 1))


def _liger_fused(**options: Any) -> Peer:
    return liger(lambda liger, x, weight, target: liger.liger_fused_linear_cross_entropy(x, weight, target, **options))


def _cut_cross_entropy(_: Inputs) -> Callable[..., Any]:
    function = importlib.import_module("cut_cross_entropy").linear_cross_entropy
    return lambda x, weight, target: function(x, weight, target, filter_eps=None)


def _bare_gemms(inputs: Inputs) -> Callable[..., Any]:
    def run(x: Tensor, weight: Tensor, target: Tensor) -> None:
        with torch.no_grad():
            logits = x @ weight.t()
            logits @ weight, logits.t() @ x

    return run


SPECS = [
    Spec(
        op.cross_entropy,
        reference.cross_entropy,
        samples=[
            *(_case(name, (3, 5), 1001, **options) for name, options in _OPTIONS.items()),
            _case("one token", (), 10, ignored=0),
            _case("one class", (4,), 1),
            _case("wide", (3,), 40_016, ignored=0),
            _case("far from zero", (6,), 64, logits=normal(6, 64, mean=2000, std=8)),
        ],
        large_samples=[_case("515 x 50257", (515,), 50257), _case("67 x 262144", (67,), 262_144, softcap=30.0)],
        benchmarks=[
            _case("4096 x 128256", (4096,), 128_256, ignored=0),
            in_fp16(_case("3001 x 50257", (3001,), 50257)),
        ],
        peers=[
            eager(lambda logits, target: F.cross_entropy(logits, target)),
            compiled(reference.cross_entropy),
            liger(lambda liger, logits, target: liger.liger_cross_entropy(logits, target)),
        ],
        cost=lambda inputs, backward: Cost(0, size_of(inputs["logits"]) * (3 if backward else 1)),
    ),
    Spec(
        op.linear_cross_entropy,
        reference.linear_cross_entropy,
        samples=[
            *(linear_case(name, (3, 5), 24, 101, **options) for name, options in _OPTIONS.items()),
            linear_case("bias and scale", (17,), 32, 256, bias=normal(256), logit_scale=0.5, softcap=5.0),
            linear_case("scale and cap", (17,), 32, 300, logit_scale=0.5, softcap=5.0, z_loss=0.01),
            linear_case("far above the labels", (9,), 16, 140, logit_scale=40.0),
            linear_case("bias, per token", (9,), 8, 37, bias=normal(37), reduction="none"),
        ],
        large_samples=[
            linear_case("4099 x 768 x 50257", (4099,), 768, 50257),
            linear_case("2050 x 256 x 32000, per token", (2050,), 256, 32000, bias=normal(32000), reduction="none"),
        ],
        benchmarks=[
            linear_case("16384 x 2048 x 128256", (16384,), 2048, 128_256, ignored=0),
            linear_case("6000 x 896 x 151936", (6000,), 896, 151_936, ignored=0),
            in_fp16(linear_case("7001 x 4096 x 32000", (7001,), 4096, 32000, ignored=0)),
        ],
        peers=[
            eager(reference.linear_cross_entropy),
            compiled(reference.linear_cross_entropy),
            _liger_fused(),
            _liger_fused(chunk_mem_const=8)._replace(name="Liger, larger chunks"),
            Peer("Cut Cross Entropy, exact", _cut_cross_entropy, "cut_cross_entropy"),
            Peer("the three bare GEMMs", _bare_gemms, competes=False),
        ],
        cost=_linear_cost,
        chunked_reference=_lean,
        time_forward_alone=False,
        notes={"vendor": "GEMMs by cuBLAS"},
    ),
]
