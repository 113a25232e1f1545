"""Samples, benchmarks and peers of rope."""

from collections.abc import Callable
from typing import Any

import torch

from megawatt.ops.rope import op, reference
from megawatt.ops.spec import Case, Cost, RandomTensor, Spec, compiled, eager, in_fp16, liger, normal, size_of


def _table(function: Callable[[torch.Tensor], torch.Tensor], batch: int, seq_len: int, head_dim: int) -> RandomTensor:
    def make(dtype: torch.dtype, _: torch.Generator) -> torch.Tensor:
        positions = torch.arange(batch * seq_len).view(batch, seq_len, 1)
        return function(positions * 1e4 ** -(torch.arange(0, head_dim, 2) / head_dim)).repeat(1, 1, 2).to(dtype)

    return RandomTensor(make)


def _case(name: str, batch: int, heads: int, kv_heads: int, seq_len: int, head_dim: int, **changes: Any) -> Case:
    """Returns a case whose q and k are views of [B, S, H, D], as a projection leaves them."""
    q, k = (normal(batch, seq_len, count, head_dim).then(lambda x: x.transpose(1, 2)) for count in (heads, kv_heads))
    cos, sin = (_table(function, 1, seq_len, head_dim) for function in (torch.cos, torch.sin))
    return Case(name, **{"q": q, "k": k, "cos": cos, "sin": sin} | changes)


def _random_tables(*shape: int, learned: bool = False) -> dict[str, RandomTensor]:
    return {name: normal(*shape, learned=learned) for name in ("cos", "sin")}


SPECS = [
    Spec(
        op.rope,
        reference.rope,
        samples=[
            _case("grouped", 2, 6, 2, 19, 64),
            _case("heads first", 2, 3, 1, 40, 32, q=normal(2, 3, 40, 32), k=normal(2, 1, 40, 32)),
            _case("a table for each row", 3, 2, 2, 5, 16, **_random_tables(3, 5, 16)),
            _case("partial", 2, 2, 2, 5, 80, **_random_tables(5, 20)),
            _case("interleaved, partial", 2, 2, 1, 5, 31, interleaved=True, **_random_tables(1, 5, 12)),
            _case("learned tables", 2, 2, 1, 5, 24, **_random_tables(5, 16, learned=True)),
            Case("no batch", q=normal(2, 5, 8), k=normal(2, 5, 8), **_random_tables(5, 8)),
            Case("two batches", q=normal(2, 3, 2, 5, 8), k=normal(2, 3, 1, 5, 8), **_random_tables(3, 5, 8)),
        ],
        large_samples=[_case("3 x 9/3 x 1031 x 64", 3, 9, 3, 1031, 64), _case("head of 256", 2, 8, 4, 515, 256)],
        benchmarks=[
            *(_case(f"4 x 32/8 x 4096 x {head_dim}", 4, 32, 8, 4096, head_dim) for head_dim in (128, 64)),
            in_fp16(_case("3 x 28/4 x 2501 x 96", 3, 28, 4, 2501, 96)),
        ],
        peers=[
            eager(reference.rope),
            compiled(reference.rope),
            liger(lambda liger, q, k, cos, sin: liger.liger_rope(q, k, cos, sin)),
        ],
        cost=lambda inputs, backward: Cost(0, size_of(inputs["q"], inputs["k"]) * (4 if backward else 2)),
    )
]
