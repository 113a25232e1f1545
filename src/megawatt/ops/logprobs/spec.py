"""Samples, benchmarks and peers of token_logprobs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megawatt.ops.logprobs import op, reference
from megawatt.ops.loss.spec import linear_case
from megawatt.ops.spec import Case, Cost, Inputs, Peer, Spec, compiled, eager, normal, size_of


def _frozen(name: str, tokens: tuple[int, ...], width: int, classes: int, **options: Any) -> Case:
    weight = normal(classes, width, std=2 * width**-0.5, learned=False)
    return Case(name, **linear_case(name, tokens, width, classes, **options).arguments | {"weight": weight})


def _cost(inputs: Inputs, backward: bool) -> Cost:
    x, weight = inputs["x"], inputs["weight"]
    gemms = 1 + backward * (1 + weight.requires_grad)
    return Cost(2 * x.numel() * len(weight) * gemms, size_of(x, weight) * (1 + backward))


def _bare_gemms(_: Inputs) -> Callable[..., Any]:
    def run(x: Tensor, weight: Tensor, target: Tensor) -> None:
        with torch.no_grad():
            logits = x @ weight.t()
            logits @ weight, logits.t() @ x if weight.requires_grad else None

    return run


SPECS = [
    Spec(
        op.token_logprobs,
        reference.token_logprobs,
        samples=[
            linear_case("trained", (3, 2), 24, 101),
            _frozen("frozen", (3, 2), 24, 101),
            linear_case(
                "every option", (7,), 16, 300,
                bias=normal(300), temperature=0.7, logit_scale=0.5, softcap=3.0, return_entropy=True,
            ),
            _frozen("frozen, capped", (7,), 32, 64, bias=normal(64, learned=False), temperature=1.3, softcap=5.0),
        ],
        large_samples=[
            _frozen("2051 x 768 x 50257, frozen", (2051,), 768, 50257),
            linear_case("2001 x 256 x 50001, entropy", (2001,), 256, 50001, bias=normal(50001), return_entropy=True),
        ],
        benchmarks=[
            _frozen("3000 x 1024 x 151936, frozen", (3000,), 1024, 151_936, ignored=0),
            linear_case("3000 x 1024 x 151936", (3000,), 1024, 151_936, ignored=0),
            _frozen("4096 x 4096 x 128256, frozen", (4096,), 4096, 128_256, ignored=0),
            _frozen("1777 x 2304 x 100352, frozen", (1777,), 2304, 100_352, ignored=0),
        ],
        peers=[
            eager(reference.token_logprobs),
            compiled(reference.token_logprobs),
            Peer("the bare GEMMs", _bare_gemms, competes=False),
        ],
        cost=_cost,
        time_forward_alone=False,
        notes={"vendor": "GEMMs by cuBLAS"},
    )
]  # fmt: skip
