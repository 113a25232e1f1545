"""Tests against the formulas that the flash-attn package documents, one sequence at a time, in float64."""

import itertools

import pytest
import torch
from support import COMPILER, DEVICE, assert_values, randn, tensor, zeros

import megawatt
from megawatt import compat
from megawatt.harness.check import run_forward_backward


@pytest.fixture(params=["triton", "reference"], autouse=True)
def backend(request):
    with megawatt.use_backend(request.param):
        yield request.param


def ints(*values):
    return tensor(values, torch.int32)


def documented(q, k, v, slopes=None, causal=False, window_size=(-1, -1), softcap=0.0, softmax_scale=None):
    """Returns attention by flash-attn's documented formula. q, k and v are [S, H, D]."""
    group = q.shape[1] // k.shape[1]
    k, v = k.double().repeat_interleave(group, 1), v.double().repeat_interleave(group, 1)
    scores = torch.einsum("ihd,jhd->hij", q.double(), k) * (softmax_scale or q.shape[2] ** -0.5)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    distance = torch.arange(len(k), device=DEVICE) - torch.arange(len(k) - len(q), len(k), device=DEVICE)[:, None]
    scores = scores if slopes is None else scores - slopes[:, None, None] * distance.abs()
    left, right = (side if side >= 0 else torch.inf for side in window_size)
    masked = (distance < -left) | (distance > (0 if causal else right))
    weights = scores.masked_fill(masked, -1e30).softmax(-1).masked_fill(masked, 0)
    return torch.einsum("hij,jhd->ihd", weights, v).to(q.dtype)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=3e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("queries", "slopes", "options"),
    [
        (70, (2, 4), {"window_size": (40, 9), "softcap": 3.0}),
        (3, (4,), {"causal": True, "softmax_scale": 0.4}),
    ],
)
def test_dense_with_alibi(queries, slopes, options):
    inputs = {"q": randn(2, queries, 4, 16, grad=True)} | {name: randn(2, 50, 2, 16, grad=True) for name in "kv"}
    slopes = randn(*slopes).abs() / 4

    def plain(q, k, v):
        return torch.stack([documented(*each, **options) for each in zip(q, k, v, slopes.expand(2, 4), strict=True)])

    found = run_forward_backward(
        compat.flash_attn_func, inputs | options | {"alibi_slopes": slopes, "deterministic": True}
    )
    assert found["output 0"].is_contiguous()
    assert_close(found, run_forward_backward(plain, inputs))


@pytest.mark.parametrize("paged", [False, True])
def test_varlen_with_alibi_for_each_sequence(paged):
    query_offsets, key_offsets, slopes = ints(0, 30, 30, 37), ints(0, 20, 24, 64), randn(3, 2).abs()
    table = ints([5, 1, -7], [0, 99, 99], [4, 2, 3])
    keys = (6, 16) if paged else (64,)
    inputs = {"q": randn(37, 2, 16, grad=True)} | {name: randn(*keys, 1, 16, grad=True) for name in "kv"}

    def ours(q, k, v):
        return compat.flash_attn_varlen_func(
            q, k, v, query_offsets, key_offsets, 30, 40, causal=True, alibi_slopes=slopes,
            block_table=table if paged else None,
        )  # fmt: skip

    def plain(q, k, v):
        lengths = key_offsets.diff().tolist()
        k, v = (
            [x[row.clamp(0, 5)].flatten(0, 1)[:n] for row, n in zip(table, lengths, strict=True)]
            if paged
            else x.split(lengths)
            for x in (k, v)
        )
        parts = zip(q.split(query_offsets.diff().tolist()), k, v, slopes, strict=True)
        return torch.cat([documented(*each, causal=True) for each in parts])

    assert_close(run_forward_backward(ours, inputs), run_forward_backward(plain, inputs))


def assert_near_float64(ours, plain, inputs):
    """Compares norms, since one slope's gradient is a long sum that may cancel."""
    wide = {name: x.detach().double().requires_grad_(x.requires_grad) for name, x in inputs.items()}
    found = run_forward_backward(ours, inputs)
    for name, exact in run_forward_backward(plain, wide).items():
        assert (found[name] - exact).norm() < 2e-5 * exact.norm(), name


@pytest.mark.parametrize(
    ("shape", "trains_q", "options"),
    [((4,), True, {"causal": True}), ((2, 4), False, {"window_size": (40, 9), "softcap": 3.0})],
)
def test_dense_alibi_slopes_are_learned(shape, trains_q, options):
    inputs = {"q": randn(2, 70, 4, 16, grad=trains_q), "kv": randn(2, 50, 2, 2, 16)}
    inputs["slopes"] = (randn(*shape).abs() / 4).requires_grad_()

    def ours(q, kv, slopes):
        return compat.flash_attn_kvpacked_func(q, kv, alibi_slopes=slopes, **options)

    def plain(q, kv, slopes):
        each = zip(q, *kv.unbind(2), slopes.expand(2, 4), strict=True)
        return torch.stack([documented(*one, **options) for one in each])

    assert_near_float64(ours, plain, inputs)


@pytest.mark.parametrize("shape", [(2,), (3, 2)])
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.usefixtures("poisoned")
def test_varlen_alibi_slopes_are_learned(shape, compiles, backend):
    if compiles and backend == "reference":
        pytest.skip("the reference reads the offsets on the host")
    inputs = {"qkv": randn(80, 3, 2, 16, grad=True), "slopes": (randn(*shape).abs() / 4).requires_grad_()}
    offsets = ints(0, 30, 30, 75)

    def ours(qkv, slopes):
        return compat.flash_attn_varlen_qkvpacked_func(qkv, offsets, 45, alibi_slopes=slopes)

    def plain(qkv, slopes):
        parts = zip(qkv[:75].split([30, 0, 45]), slopes.expand(3, 2), strict=True)
        return torch.cat([*(documented(*part.unbind(1), each) for part, each in parts), 0 * qkv[75:, 0]])

    torch.compiler.reset()
    run = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiles else ours
    assert_near_float64(run, plain, inputs)


@pytest.mark.parametrize("form", [lambda window: window, tuple], ids=["a tensor", "two tensors"])
def test_window_size_may_be_tensors(form):
    q, offsets = randn(1, 9, 2, 16), ints(0, 9)
    for window in ((3, 1), (-1, 2)):
        expected, given = documented(q[0], q[0], q[0], window_size=window), {"window_size": form(torch.tensor(window))}
        assert_close(compat.flash_attn_func(q, q, q, **given)[0], expected)
        assert_close(compat.flash_attn_varlen_func(q[0], q[0], q[0], offsets, offsets, 9, 9, **given), expected)
        assert_close(compat.flash_attn_with_kvcache(q, q, q, **given)[0], expected)
    for bad in ([1.5, 2.0], [1, 2, 3], [[1], [2]], [True, False]):
        with pytest.raises(ValueError, match=r"window(_size)? must be"):
            compat.flash_attn_func(q, q, q, window_size=form(torch.tensor(bad)))


def test_the_packed_forms():
    qkv, offsets = randn(1, 9, 3, 2, 16), ints(0, 9)
    q, kv = qkv[:, :, 0], qkv[:, :, 1:]
    expected = documented(*qkv[0].unbind(1), causal=True)
    assert_close(compat.flash_attn_qkvpacked_func(qkv, 0.0, None, True)[0], expected)
    assert_close(compat.flash_attn_kvpacked_func(q, kv, causal=True)[0], expected)
    assert_close(compat.flash_attn_varlen_qkvpacked_func(qkv[0], offsets, 9, causal=True), expected)
    assert_close(compat.flash_attn_varlen_kvpacked_func(q[0], kv[0], offsets, offsets, 9, 9, causal=True), expected)
    assert_values(compat.flash_attn_qkvpacked_func(qkv, dropout_p=1.0), 0)


def test_return_attn_probs_gives_the_log_sum_exp():
    qkv = randn(2, 9, 3, 2, 16)
    scores = torch.einsum("bihd,bjhd->bhij", qkv[:, :, 0], qkv[:, :, 1]) / 4
    expected = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf).logsumexp(-1)
    out, lse, probabilities = compat.flash_attn_qkvpacked_func(qkv, causal=True, return_attn_probs=True)
    assert_close((out, lse), (compat.flash_attn_qkvpacked_func(qkv, causal=True), expected))
    assert probabilities is None
    packed = qkv.flatten(0, 1), ints(0, 9, 18), 9
    found = compat.flash_attn_varlen_qkvpacked_func(*packed, causal=True, return_attn_probs=True)
    assert_close(found[:2], (out.flatten(0, 1), expected.transpose(0, 1).flatten(1)))


def rotated(x, angles, interleaved):
    """Applies RoPE to x [S, H, D] with angles [S, pairs], as complex numbers."""
    pairs, x = angles.shape[1], x.clone()
    real, imaginary = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    roped = torch.complex(x[..., real], x[..., imaginary]) * torch.polar(torch.ones_like(angles), angles)[:, None]
    x[..., real], x[..., imaginary] = roped.real, roped.imag
    return x


@pytest.mark.parametrize(
    ("layout", "queries", "interleaved", "options"),
    [
        ("rows", 1, True, {"num_splits": 3}),
        ("rows", 20, False, {"causal": True, "softcap": 2.0}),
        ("picked rows", 3, False, {}),
        ("pages", 5, True, {"window_size": (30, 0), "num_splits": 2}),
    ],
)
def test_kvcache_appends_rotates_and_ignores_the_rest(layout, queries, interleaved, options):
    lengths, starts, new, capacity = [75, 0], [4, 0], 3, 96
    table = {"rows": ints([0], [1]), "picked rows": ints([2], [0]), "pages": ints([7, 0, 3, 5], [2, -1, -1, -1])}[
        layout
    ]
    size = capacity // table.shape[1]
    caches = [zeros(8, size, 2, 24) + torch.nan for _ in "kv"]

    def places(sequence, first, end):
        positions = torch.arange(first, end, device=DEVICE)
        return table[sequence, positions // size], positions % size

    for cache, sequence in itertools.product(caches, range(2)):
        cache[places(sequence, starts[sequence], lengths[sequence])] = randn(
            lengths[sequence] - starts[sequence], 2, 24
        )
    q, k, v, angles, slopes = (
        randn(2, queries, 6, 24),
        randn(2, new, 2, 24),
        randn(2, new, 2, 24),
        randn(99, 8),
        randn(6).abs(),
    )
    k_cache, v_cache = (cache.clone() for cache in caches)
    picks = {"picked rows": {"cache_batch_idx": table[:, 0]}, "pages": {"block_table": table}}.get(layout, {})
    out, lse = compat.flash_attn_with_kvcache(
        q, *caches, k, v, angles.cos(), angles.sin(), ints(*lengths), cache_leftpad=ints(*starts),
        rotary_interleaved=interleaved, alibi_slopes=slopes, return_softmax_lse=True, **picks, **options,
    )  # fmt: skip

    options = {name: value for name, value in options.items() if name != "num_splits"}
    for sequence, length in enumerate(lengths):
        k_cache[places(sequence, length, length + new)] = rotated(
            k[sequence], angles[length : length + new], interleaved
        )
        v_cache[places(sequence, length, length + new)] = v[sequence]
        roped = rotated(q[sequence], angles[length : length + (queries if options else 1)], interleaved)
        held = places(sequence, starts[sequence], length + new)
        assert_close(out[sequence], documented(roped, k_cache[held], v_cache[held], slopes, **options))
    torch.testing.assert_close(caches, [k_cache, v_cache], equal_nan=True)
    assert lse.shape == (2, 6, queries)


def test_kvcache_takes_a_plain_length_or_none_and_has_no_backward():
    q, cache = randn(1, 1, 2, 16, grad=True), randn(1, 9, 1, 16)
    assert_close(compat.flash_attn_with_kvcache(q, cache, cache)[0], documented(q[0], cache[0], cache[0]))
    out = compat.flash_attn_with_kvcache(q, cache, cache, cache_seqlens=4)
    assert_close(out[0], documented(q[0], cache[0, :4], cache[0, :4]))
    with pytest.raises(RuntimeError, match="has no backward"):
        out.sum().backward()
    with pytest.raises(RuntimeError, match="has no backward"):
        compat.flash_attn_with_kvcache(q.detach(), cache, cache, alibi_slopes=randn(2, grad=True)).sum().backward()


def test_kvcache_compiles_with_its_writes():
    q, lengths, caches = randn(2, 1, 2, 16), ints(3, 5), randn(2, 2, 8, 2, 16)
    compiled = torch.compile(compat.flash_attn_with_kvcache, fullgraph=True, backend=COMPILER)
    results = []
    for function in (compat.flash_attn_with_kvcache, compiled):
        k_cache, v_cache = (cache.clone() for cache in caches)
        results.append([function(q, k_cache, v_cache, q, q, cache_seqlens=lengths), k_cache, v_cache])
    assert_close(*results)


on_the_host = pytest.mark.skipif(DEVICE != "cpu", reason="values on a GPU are not read by the host")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cache_seqlens": None}, "cache_seqlens must say where"),
        ({"cache_seqlens": 8}, "must stay within the cache"),
        pytest.param({"cache_seqlens": ints(0, 8)}, "must stay within the cache", marks=on_the_host),
        pytest.param({"cache_batch_idx": ints(0, 2)}, "must stay within the cache", marks=on_the_host),
        ({"cache_batch_idx": ints(0, 1), "block_table": ints([0], [1])}, "give one of them"),
        ({"k": zeros(2, 1, 1, 16)}, r"k must have shape \[2, new tokens, 2, 16\], got \[2, 1, 1, 16\]"),
        ({"rotary_cos": zeros(8, 9)}, "rotary_cos must have shape"),
        ({"alibi_slopes": zeros(3)}, "alibi_slopes must have shape"),
        ({"window_size": 4}, "window_size must be"),
    ],
)
def test_a_bad_argument_is_named_and_the_cache_is_kept(change, message):
    q, cache = randn(2, 1, 2, 16), zeros(2, 8, 2, 16)
    with pytest.raises(ValueError, match=message):
        compat.flash_attn_with_kvcache(q, cache, cache, **{"k": q, "v": q, "cache_seqlens": 0} | change)
    assert_values(cache, 0, atol=0)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("offsets", [3, (4, 0)], ids=str)
@pytest.mark.parametrize("form", ["batch", "in place", "packed"])
def test_apply_rotary_emb_and_its_gradient(form, offsets, interleaved):
    x, upstream, angles = randn(2, 5, 3, 16).requires_grad_(), randn(2, 5, 3, 16), randn(9, 6)
    starts, given = ((offsets,) * 2, offsets) if isinstance(offsets, int) else (offsets, ints(*offsets))
    source, lengths = (x.flatten(0, 1), ints(0, 5, 10)) if form == "packed" else (x * 1, None)
    out = compat.apply_rotary_emb(source, angles.cos(), angles.sin(), interleaved, form == "in place", given, lengths)
    assert (out is source) == (form == "in place")
    out.backward(upstream.view_as(out))
    for row, start in enumerate(starts):
        assert_close(out.view_as(x)[row], rotated(x[row].detach(), angles[start : start + 5], interleaved))
        assert_close(x.grad[row], rotated(upstream[row], -angles[start : start + 5], interleaved))


def test_apply_rotary_emb_refuses_tables_that_are_too_short_or_too_wide():
    with pytest.raises(ValueError, match="6 positions, and x needs 2 to 6"):
        compat.apply_rotary_emb(randn(1, 5, 2, 16), randn(6, 8), randn(6, 8), seqlen_offsets=2)
    with pytest.raises(ValueError, match=r"cos must have shape \[positions, 1 to 8\]"):
        compat.apply_rotary_emb(randn(1, 5, 2, 16), randn(6, 16), randn(6, 16))


def test_a_padded_batch_goes_through_varlen_attention_and_back():
    qkv, mask = randn(3, 6, 3, 2, 16).requires_grad_(), ints([0, 0, 1, 1, 1, 1], [0] * 6, [1, 1, 1, 0, 0, 0])
    packed, indices, offsets, longest, used = compat.unpad_input(qkv, mask)
    assert (offsets.tolist(), longest, used.tolist(), offsets.dtype) == ([0, 4, 4, 7], 4, [4, 0, 3], torch.int32)
    out = compat.pad_input(compat.flash_attn_varlen_qkvpacked_func(packed, offsets, longest), indices, 3, 6)
    expected = torch.zeros_like(out)
    expected[0, 2:], expected[2, :3] = documented(*qkv[0, 2:].unbind(1)), documented(*qkv[2, :3].unbind(1))
    assert_close(out, expected)
    assert_close(*(torch.autograd.grad(each.square().sum(), qkv) for each in (out, expected)))
    with pytest.raises(ValueError, match=r"attention_mask must have shape \[3, 6\], got \[3, 5\]"):
        compat.unpad_input(qkv, mask[:, 1:])


def test_unpadding_keeps_unused_slots_and_splits_rows_of_several_sequences():
    x = torch.arange(8.0, device=DEVICE).view(2, 4, 1)
    tokens, _, offsets, longest, used = compat.unpad_input(x, x[..., 0] % 4 < 1, x[..., 0] == 5)
    assert (tokens.flatten().tolist(), offsets.tolist(), longest, used.tolist()) == ([0, 4, 5], [0, 1, 3], 2, [1, 1])
    _, indices, offsets, longest = compat.unpad_input_for_concatenated_sequences(x, ints([2, 1, 0, 0], [4, 0, 0, 0]))
    assert (indices.tolist(), offsets.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 2, 3, 7], 4)
