"""Samples and benchmarks of attention."""

import itertools
import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megawatt.ops.attention import cache, op, peers, reference
from megawatt.ops.attention.block_mask import cases as sparse
from megawatt.ops.attention.cache_inputs import KVCacheView
from megawatt.ops.attention.problem import window_sizes
from megawatt.ops.spec import Case, Cost, Exercise, Inputs, Spec, fixed, in_fp16, normal, size_of, uniform

_MAX_SCORES = 1 << 28  # that the reference builds at once


def _case(
    name: str,
    batch: int,
    heads: int,
    kv_heads: int,
    seqlen_q: int,
    head_dim: int,
    seqlen_k: int | None = None,
    **changes: Any,
) -> Case:
    seqlen_k = seqlen_q if seqlen_k is None else seqlen_k
    k, v = normal(batch, kv_heads, seqlen_k, head_dim), normal(batch, kv_heads, seqlen_k, head_dim)
    return Case(name, **{"q": normal(batch, heads, seqlen_q, head_dim), "k": k, "v": v} | changes)


def _sized(batch: int, heads: int, kv_heads: int, length: int, head_dim: int, **options: Any) -> Case:
    words = "".join(f", {name}" if value is True else f", {name} {value}" for name, value in options.items())
    return _case(
        f"{batch} x {heads}/{kv_heads} x {length} x {head_dim}{words}",
        batch,
        heads,
        kv_heads,
        length,
        head_dim,
        **options,
    )


def _packed(
    name: str,
    lengths: list[int],
    heads: int,
    kv_heads: int,
    head_dim: int,
    key_lengths: list[int] | None = None,
    **options: Any,
) -> Case:
    seqlen_k = sum(lengths if key_lengths is None else key_lengths)
    if key_lengths is not None:
        options["cu_seqlens_k"] = fixed([0, *itertools.accumulate(key_lengths)])
    q = normal(sum(lengths), heads, head_dim)
    k = normal(seqlen_k, kv_heads, head_dim)
    v = normal(seqlen_k, kv_heads, head_dim)
    return Case(name, q=q, k=k, v=v, cu_seqlens_q=fixed([0, *itertools.accumulate(lengths)]), **options)


def document_lengths(tokens: int, seed: int = 0) -> list[int]:
    """Returns random document lengths of 64 to 1,151 that add up to `tokens`. The last is cut to fit."""
    rng, lengths = random.Random(seed), list[int]()
    while sum(lengths) < tokens:
        lengths.append(min(rng.randint(64, 1151), tokens - sum(lengths)))
    return lengths


def _by_heads(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """Runs the reference by heads where the whole score matrix would be too large. All heads must share any mask."""
    if q.shape[:3].numel() * k.shape[2] < _MAX_SCORES:
        return reference.attention(q, k, v, **options)
    if "block_mask" in options:
        return sparse.reference_by_rows(q, k, v, **options)
    heads = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).split(1, 1) for x in (q, k, v))
    outs = [checkpoint(reference.attention, *head, use_reentrant=False, **options) for head in zip(*heads, strict=True)]
    return torch.cat(outs, 1)


def _visible_pairs(seqlen_q: int, seqlen_k: int, inputs: Inputs) -> int:
    left, right = window_sizes(inputs.get("causal", False), inputs.get("window"))
    aligned = torch.arange(seqlen_q, device="cpu") + seqlen_k - seqlen_q
    return int(((aligned + right + 1).clamp(0, seqlen_k) - (aligned - left).clamp(0, seqlen_k)).sum())


def _cost(inputs: Inputs, backward: bool) -> Cost:
    q, k, v = inputs["q"], inputs["k"], inputs["v"]
    if "cu_seqlens_q" in inputs:
        pairs = q.shape[1] * sum(_visible_pairs(n, n, inputs) for n in inputs["cu_seqlens_q"].diff().tolist())
    else:
        pairs = q.shape[:2].numel() * _visible_pairs(q.shape[2], k.shape[2], inputs)
    if inputs.get("precision"):  # 8-bit tensor cores have twice the rate
        pairs //= 2
    if "block_mask" in inputs:
        pairs *= 1 - inputs["block_mask"].sparsity() / 100
    return Cost(4 * pairs * q.shape[-1] * (3.5 if backward else 1), size_of(q, k, v, q) * (3 if backward else 1))


def _token_major(*shape: int) -> Any:
    return normal(*shape).then(lambda x: x.transpose(1, 2))


def _block_sparse(noise: Tensor) -> Tensor:
    """Returns a random mask that hides key block 1 from all queries, and masks query block 0 of one head entirely."""
    mask = noise < 0.5
    mask[..., 64:128] = False
    mask[:1, :1, :64] = False
    return mask


def _key_padding(batch: int, seqlen_k: int, first: int, end: int) -> Any:
    """Describes a mask that hides the keys [first, end), as between a short text and an image."""
    return fixed([[[[not first <= key < end for key in range(seqlen_k)]]]] * batch, torch.bool)


def _decoding(batch: int, heads: int, kv_heads: int, seqlen_k: int, head_dim: int, seqlen_q: int = 1) -> Case:
    name = f"{batch} x {heads}/{kv_heads} x {head_dim}, {seqlen_q} query against {seqlen_k} keys"
    q = normal(batch, heads, seqlen_q, head_dim, learned=False)
    k = normal(batch, kv_heads, seqlen_k, head_dim, learned=False)
    return Case(name, q=q, k=k, v=k)


def _in_fp8(batch: int, heads: int, length: int, head_dim: int, **options: Any) -> Case:
    """Returns a call as a denoiser makes it: token-major, and without gradients."""
    x = normal(batch, length, heads, head_dim, learned=False).then(lambda x: x.transpose(1, 2))
    name = _sized(batch, heads, heads, length, head_dim, **options).name
    return Case(f"{name}, FP8", q=x, k=x, v=x, precision="fp8", **options)


def _paged(batch: int, head_dim: int, seqlen_q: int, pages: int = 32, page_size: int = 256) -> Exercise:
    pool = normal(batch * pages, page_size, 8, head_dim, learned=False)
    table = uniform(batch * pages).then(lambda x: x.argsort().view(batch, pages).int())
    case = Case("", q=normal(batch, seqlen_q, 32, head_dim, learned=False), k=pool, v=pool, table=table)
    length = pages * page_size
    return Exercise(case, call=lambda q, k, v, table: cache.attend(q, KVCacheView(k, v, length, table=table))[0])


def _exercises() -> Iterator[Exercise]:
    """Yields the tuning workloads. The portable kernels come first, since a Hopper backward may use one of them."""
    for head_dim in (64, 128, 256):
        yield Exercise(_sized(4, 16, 4, 2048, head_dim, causal=True))
        yield Exercise(_sized(4, 8, 8, 1024, head_dim), dtype=torch.float32)
        yield from (
            Exercise(_decoding(batch, 32, 8, seqlen_k, head_dim)) for batch, seqlen_k in ((1, 32768), (16, 8192))
        )
    for head_dim in (64, 128):
        yield Exercise(_sized(32, 16, 16, 512, head_dim, dropout=0.1))
        yield Exercise(_case("", 16, 16, 16, 512, head_dim, bias=normal(1, 16, 512, 512)))
        yield Exercise(
            _case("", 4, 16, 16, 2048, head_dim, mask=uniform(4, 1, 2048, 2048).then(lambda x: x.tril() > 0.5))
        )
        yield _paged(16, head_dim, seqlen_q=1)
        yield _paged(512, head_dim, seqlen_q=1, pages=4, page_size=64)
    yield Exercise(_case("", 8, 8, 8, 512, 64, bias=normal(1, 8, 512, 512)), dtype=torch.float32)
    yield Exercise(_sized(1, 1, 1, 4096, 512))
    yield Exercise(_decoding(4, 32, 8, 8192, 128, seqlen_q=16))
    yield _paged(4, 128, seqlen_q=256)
    for head_dim in (64, 128, 256):
        yield Exercise(_sized(4, 32, 8, 4096, head_dim, causal=True), "sm90")
        yield Exercise(_sized(4, 16, 16, 4096, head_dim), "sm90")
        yield Exercise(_sized(16, 32, 8, 1024, head_dim, causal=True), "sm90")
        yield Exercise(_sized(1, 32, 8, 16384, head_dim, causal=True, window=1024), "sm90")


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
        _case("one query, a wide head", 1, 2, 1, 1, 264, 50, window=40),
        _case("sinks and lse", 2, 2, 1, 70, 16, sinks=normal(2), causal=True, return_lse=True),
        _case("bias", 2, 2, 2, 40, 16, 70, bias=normal(1, 2, 40, 70), softcap=4.0),
        _case("bias on keys", 2, 2, 1, 70, 16, bias=normal(2, 1, 1, 70), causal=True),
        _case("mask", 2, 2, 2, 40, 16, 70, mask=uniform(2, 1, 40, 70).then(lambda x: x < 0.05)),
        _case(
            "mask with empty blocks", 1, 4, 2, 140, 16, 200, mask=uniform(1, 4, 140, 200).then(_block_sparse), window=90
        ),
        _case("mask on keys", 2, 2, 1, 70, 16, 200, mask=uniform(2, 1, 1, 200).then(_block_sparse)),
        _case("split keys", 1, 6, 2, 3, 32, 1100, causal=True, sinks=normal(6), softcap=3.0, return_lse=True),
        sparse.SparseCase(_case("block mask", 1, 4, 2, 200, 16, 300), sparse.random_blocks(0.6, 64, sparse.stripes)),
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
        _case("heads of 192 and 128", 2, 4, 4, 333, 192, v=normal(2, 4, 333, 128), softcap=5.0),
        _sized(3, 32, 8, 555, 64, causal=True),
        _sized(1, 32, 4, 1700, 128, window=(333, 20)),
        _sized(1, 32, 32, 1700, 128),
        _sized(1, 32, 32, 1700, 64),
        _case("patchy mask", 2, 8, 2, 700, 64, 900, mask=uniform(2, 1, 700, 900).then(_block_sparse), causal=True),
        _case("T5's bias", 2, 4, 4, 512, 64, bias=normal(1, 4, 512, 512)),
        _case("five queries", 3, 16, 2, 5, 128, 9001, causal=True),
        _sized(1, 1, 1, 300, 512),
        _sized(5, 16, 16, 600, 80),
        _in_fp8(2, 20, 1100, 128),
        sparse.SparseCase(
            _case("block mask", 2, 4, 2, 1100, 128, 1500), sparse.random_blocks(0.4, 128, sparse.stripes)
        ),
        _case("padded keys", 2, 4, 2, 700, 128, 900, mask=_key_padding(2, 900, 100, 600)),
    ],
    benchmarks=[
        _sized(4, 16, 16, 4096, 128),
        _sized(4, 32, 8, 4096, 128, causal=True),
        _sized(1, 16, 16, 16384, 128, causal=True),
        _sized(4, 32, 8, 4096, 64, causal=True),
        _sized(16, 32, 8, 1024, 64, causal=True),
        _sized(2, 8, 8, 4096, 40),
        _sized(1, 32, 8, 16384, 128, causal=True, window=1024),
        _sized(4, 32, 8, 4097, 128, causal=True),
        _sized(2, 16, 8, 4096, 256, causal=True),
        _decoding(1, 32, 8, 32768, 128),
        _decoding(16, 32, 8, 32768, 128),
        _sized(3, 28, 4, 2500, 128, causal=True),
        in_fp16(_sized(2, 32, 32, 3000, 96, causal=True)),
        in_fp16(_sized(64, 12, 12, 197, 64)),
        _sized(2, 16, 16, 1024, 72),
        in_fp16(_decoding(6, 40, 10, 9001, 128)),
        _in_fp8(1, 12, 32768, 128),
        _in_fp8(1, 24, 4608, 128),
        _in_fp8(2, 24, 4429, 64),
        _in_fp8(1, 16, 16384, 128, causal=True),
        _sized(1, 24, 24, 4608, 128),
        _case("1 x 24/24 x 4608 x 128, padded text", 1, 24, 24, 4608, 128, mask=_key_padding(1, 4608, 77, 512)),
        sparse.SparseCase(_sized(1, 12, 12, 32768, 128), sparse.random_blocks(0.25), "a quarter of the blocks"),
        sparse.SparseCase(_sized(2, 32, 8, 8192, 128), sparse.random_blocks(0.25), "a quarter of the blocks"),
        sparse.SparseCase(_sized(2, 16, 16, 16384, 64), sparse.random_blocks(0.25), "a quarter of the blocks"),
        sparse.SparseCase(_sized(1, 12, 12, 32760, 128), sparse.wan_tiles, "sliding tiles"),
    ],
    peers=peers.DENSE,
    exercises=list(_exercises()),
    cost=_cost,
    chunked_reference=_by_heads,
    notes={"vendor": "cuDNN's kernel"},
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
    large_samples=[
        _packed("documents", document_lengths(3000), 32, 8, 128, causal=True),
        _packed("documents, both ways", document_lengths(3000), 32, 32, 64),
        _packed("ragged", [0, 300, 801, 9, 130], 4, 2, 72, [70, 1000, 200, 0, 130], causal=True, return_lse=True),
        _packed("ragged window", [500, 1, 700], 4, 4, 256, window=(99, 0), softcap=5.0, sinks=normal(4)),
    ],
    benchmarks=[
        *(
            _packed(f"16384 tokens in documents x 32/8 x {head_dim}, causal", _DOCUMENTS, 32, 8, head_dim, causal=True)
            for head_dim in (64, 128)
        ),
        in_fp16(
            _packed("9001 tokens in documents x 14/2 x 64, causal", document_lengths(9001), 14, 2, 64, causal=True)
        ),
    ],
    peers=peers.PACKED,
    exercises=[Exercise(_packed("", _DOCUMENTS, 32, 8, head_dim, causal=True), "sm90") for head_dim in (64, 128, 256)],
    cost=_cost,
)

SPECS = [_DENSE, _VARLEN]
