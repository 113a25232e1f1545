"""Samples and benchmarks of attention."""

import itertools
import random
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megawatt.ops.attention import op, peers, reference
from megawatt.ops.attention.problem import reach
from megawatt.ops.spec import Case, Cost, Inputs, Spec, fixed, normal, size_of, uniform


def _case(
    name: str, batch: int, heads: int, kv_heads: int, queries: int, width: int, keys: int | None = None, **changes: Any
) -> Case:
    keys = queries if keys is None else keys
    k, v = normal(batch, kv_heads, keys, width), normal(batch, kv_heads, keys, width)
    return Case(name, **{"q": normal(batch, heads, queries, width), "k": k, "v": v} | changes)


def _sized(batch: int, heads: int, kv_heads: int, length: int, width: int, **options: Any) -> Case:
    words = "".join(f", {name}" if value is True else f", {name} {value}" for name, value in options.items())
    return _case(
        f"{batch} x {heads}/{kv_heads} x {length} x {width}{words}", batch, heads, kv_heads, length, width, **options
    )


def _packed(
    name: str,
    lengths: list[int],
    heads: int,
    kv_heads: int,
    width: int,
    key_lengths: list[int] | None = None,
    **options: Any,
) -> Case:
    keys = sum(lengths if key_lengths is None else key_lengths)
    if key_lengths is not None:
        options["cu_seqlens_k"] = fixed([0, *itertools.accumulate(key_lengths)])
    q, k, v = normal(sum(lengths), heads, width), normal(keys, kv_heads, width), normal(keys, kv_heads, width)
    return Case(name, q=q, k=k, v=v, cu_seqlens_q=fixed([0, *itertools.accumulate(lengths)]), **options)


def document_lengths(tokens: int, seed: int = 0) -> list[int]:
    """Documents of 64 to 1,151 tokens that fill a row; the last is cut to fit."""
    draw, lengths = random.Random(seed), list[int]()
    while sum(lengths) < tokens:
        lengths.append(min(draw.randint(64, 1151), tokens - sum(lengths)))
    return lengths


def _by_heads(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """The scores of one head at a time."""
    if q.shape[:3].numel() * k.shape[2] < 1 << 28:
        return reference.attention(q, k, v, **options)
    heads = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).flatten(0, 1).split(1) for x in (q, k, v))
    outs = [checkpoint(reference.attention, *head, use_reentrant=False, **options) for head in zip(*heads, strict=True)]
    return torch.cat(outs).unflatten(0, q.shape[:2])


def _visible_pairs(queries: int, keys: int, inputs: Inputs) -> int:
    left, right = reach(inputs.get("causal", False), inputs.get("window"))
    aligned = torch.arange(queries, device="cpu") + keys - queries
    return int(((aligned + right + 1).clamp(0, keys) - (aligned - left).clamp(0, keys)).sum())


def _cost(inputs: Inputs, backward: bool) -> Cost:
    q, k, v = inputs["q"], inputs["k"], inputs["v"]
    if "cu_seqlens_q" in inputs:
        pairs = q.shape[1] * sum(_visible_pairs(n, n, inputs) for n in inputs["cu_seqlens_q"].diff().tolist())
    else:
        pairs = q.shape[:2].numel() * _visible_pairs(q.shape[2], k.shape[2], inputs)
    return Cost(4 * pairs * q.shape[-1] * (3.5 if backward else 1), size_of(q, k, v, q) * (3 if backward else 1))


def _token_major(*shape: int) -> Any:
    return normal(*shape).then(lambda x: x.transpose(1, 2))


_DENSE = Spec(
    op.attention,
    reference.attention,
    samples=[
        _case("plain", 2, 2, 2, 70, 64),
        _case("causal, grouped", 1, 4, 2, 150, 32, causal=True),
        _case("causal, more keys", 1, 2, 1, 33, 16, 140, causal=True),
        _case("causal, fewer keys", 1, 1, 1, 140, 16, 33, causal=True, return_lse=True),
        _case("causal window", 1, 2, 1, 260, 16, causal=True, window=140),
        _case("two-sided window", 1, 1, 1, 150, 16, 170, window=(20, 7)),
        _case("softcap", 1, 2, 2, 80, 32, causal=True, softcap=2.0, scale=0.4),
        _case("head of 31, 77 keys", 2, 1, 1, 20, 31, 77),
        _case("head of 72, values of 40", 1, 2, 1, 20, 72, v=normal(1, 1, 20, 40), scale=-0.1),
        _case("token-major", 2, 4, 2, 40, 80, q=_token_major(2, 40, 4, 80), k=_token_major(2, 40, 2, 80), causal=True),
        _case("one query", 2, 4, 2, 1, 96, 130, causal=True),
        _case("sinks and lse", 2, 2, 1, 70, 16, sinks=normal(2), causal=True, return_lse=True),
        _case("bias", 2, 2, 2, 40, 16, 70, bias=normal(1, 2, 40, 70), softcap=4.0),
        _case("bias on keys", 2, 2, 1, 70, 16, bias=normal(2, 1, 1, 70), causal=True),
        _case("mask", 2, 2, 2, 40, 16, 70, mask=uniform(2, 1, 40, 70).then(lambda x: x < 0.05)),
        Case("no batch", q=normal(2, 9, 16), k=normal(2, 9, 16), v=normal(2, 9, 16), bias=normal(9, 9)),
    ],
    large_samples=[
        _sized(2, 8, 2, 1031, 64, causal=True),
        _sized(2, 4, 4, 1024, 128),
        _sized(1, 4, 2, 1500, 128, causal=True, window=300, softcap=20.0),
        _sized(2, 4, 4, 777, 40),
        _case("window, more keys", 2, 4, 2, 300, 64, 777, window=(100, 30), sinks=normal(4), return_lse=True),
        _case("causal, fewer keys", 2, 6, 2, 777, 96, 300, causal=True),
        _sized(1, 4, 2, 600, 256, causal=True),
        _sized(1, 1, 1, 300, 512),
    ],
    benchmarks=[
        _sized(4, 16, 16, 4096, 128),
        _sized(4, 32, 8, 4096, 128, causal=True),
        _sized(1, 16, 16, 16384, 128, causal=True),
        _sized(4, 32, 8, 4096, 64, causal=True),
        _sized(16, 32, 8, 1024, 64, causal=True),
        _sized(2, 8, 8, 4096, 40),
        _sized(1, 32, 8, 16384, 128, causal=True, window=1024),
    ],
    peers=peers.DENSE,
    cost=_cost,
    lean_reference=_by_heads,
    notes={"vendor": "cuDNN's kernel", "sm90": "with the portable forward"},
)

_DOCUMENTS = [length for row in range(4) for length in document_lengths(4096, row)]

_VARLEN = Spec(
    op.attention_varlen,
    reference.attention_varlen,
    samples=[
        _packed("causal", [70, 3, 0, 140, 1], 2, 1, 32, causal=True),
        _packed("both ways", [5, 90, 40], 2, 2, 16, return_lse=True),
        _packed("other keys", [0, 30, 80, 9], 2, 1, 16, [7, 100, 20, 0], causal=True),
        _packed("window, softcap, sinks", [150, 60], 2, 2, 16, window=(30, 5), softcap=3.0, sinks=normal(2)),
    ],
    large_samples=[_packed("documents", document_lengths(3000), 8, 2, width, causal=True) for width in (128,)],
    benchmarks=[
        _packed(f"16384 tokens in documents x 32/8 x {width}, causal", _DOCUMENTS, 32, 8, width, causal=True)
        for width in (64, 128)
    ],
    peers=peers.PACKED,
    cost=_cost,
)

SPECS = [_DENSE, _VARLEN]
