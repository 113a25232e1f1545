"""Attention with FlexAttention's BlockMask, with a mask on the keys alone, and with sliding tiles."""

import math

import pytest
import torch
from support import DEVICE, assert_accurate, assert_values, randn, tensor
from torch.nn.attention.flex_attention import BlockMask, and_masks, create_block_mask, create_mask, flex_attention

import megawatt
from megawatt import ops
from megawatt.harness.check import run_forward_backward
from megawatt.ops.attention.block_mask import cases, packing
from megawatt.ops.attention.block_mask.states import block_states, to_dense

pytestmark = pytest.mark.usefixtures("poisoned")
BF16 = torch.bfloat16


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def qkv(batch, heads, kv_heads, queries, keys, width=64, dtype=BF16, grad=True):
    shapes = {"q": (heads, queries), "k": (kv_heads, keys), "v": (kv_heads, keys)}
    return {name: randn(batch, *shape, width, dtype=dtype, grad=grad) for name, shape in shapes.items()}


def causal(b, h, q, k):
    return k <= q


def same_document(documents):
    return lambda b, h, q, k: documents[b, q] == documents[b, k]


def documents_of(*rows):
    return torch.stack([torch.repeat_interleave(tensor(lengths, torch.int64)) for lengths in rows])


def mask_of(mask_mod, batch, heads, queries, keys, size=128):
    return create_block_mask(mask_mod, batch, heads, queries, keys, DEVICE, size)


def whole(block_mask, batch=1, heads=1):
    return to_dense(block_mask, range(batch), range(heads), range(block_mask.seq_lengths[0]))


def unpacked(block_mask, batch=1, heads=1):
    """Returns the boolean mask that the kernels are given."""
    slots, bits = packing.pack_blocks(block_mask, batch, heads)
    blocks = (bits[..., None] >> torch.arange(64, device=DEVICE) & 1).flatten(2).bool()[slots]
    queries, keys = block_mask.seq_lengths
    return blocks.transpose(3, 4).flatten(4).flatten(2, 3)[..., :queries, :keys].expand(batch, heads, -1, -1)


@pytest.mark.parametrize("size", [128, 64, (64, 128), 256, 16, (96, 200), 1024], ids=str)
def test_a_packed_mask_is_its_mask_mod(size):
    documents, reach = documents_of([150, 3, 247], [400]), tensor([30, 300, 0], torch.int64)
    mask_mod = and_masks(same_document(documents), lambda b, h, q, k: (q - k).abs() < reach[h])
    block_mask, expected = mask_of(mask_mod, 2, 3, 400, 333, size), create_mask(mask_mod, 2, 3, 400, 333, DEVICE)
    assert torch.equal(unpacked(block_mask, 2, 3), expected)
    assert torch.equal(whole(block_mask, 2, 3), expected)


def test_mask_mod_applies_to_partial_blocks_alone_and_gets_the_real_head():
    one, zero = tensor([[[1, 0]]], torch.int32), tensor([[[[0], [0]]]], torch.int32)
    block_mask = BlockMask.from_kv_blocks(
        one, zero, one, zero + 1, 64, lambda b, h, q, k: k % 2 == h, (128, 128), compute_q_blocks=False
    )
    expected = torch.zeros(1, 2, 128, 128, dtype=torch.bool, device=DEVICE)
    expected[0, 0, :64, 0:64:2] = expected[0, 1, :64, 1:64:2] = expected[0, :, :64, 64:] = True
    assert torch.equal(unpacked(block_mask, 1, 2), expected)
    assert torch.equal(whole(block_mask, 1, 2), expected)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_long_lists_with_stray_entries_give_the_same_table(dtype):
    counts = tensor([[0, 290, 7], [400, 1, 300]], dtype)
    indices = torch.randint(-2, 303, (2, 300, 3), dtype=dtype, device=DEVICE).mT
    block_mask = BlockMask.from_kv_blocks(
        counts, indices, counts.flip(1) // 2, indices.flip(2), 64, None, (192, 300 * 64), compute_q_blocks=False
    )
    assert torch.equal(packing.pack_blocks(block_mask, 1, 2).slots, block_states(block_mask).int())


def test_only_partial_blocks_are_evaluated_and_only_once(monkeypatch):
    evaluated, bits_of = [], packing._bits_of
    monkeypatch.setattr(packing, "_bits_of", lambda *args: evaluated.append(len(args[1])) or bits_of(*args))
    block_mask = mask_of(same_document(documents_of([1024 + 5, 1024 - 5])), None, None, 2048, 2048)
    for _ in range(3):
        packed = packing.pack_blocks(block_mask, 1, 8)
    assert (evaluated, packed.slots.shape) == ([31], (1, 1, 16, 16))


@pytest.mark.parametrize("inference", [False, True])
def test_a_change_to_anything_that_the_mask_reads_is_seen(inference):
    with torch.inference_mode(inference):
        state = {"shift": tensor([0], torch.int64), "period": 2}
        block_mask = mask_of(lambda b, h, q, k: (k + state["shift"][0]) % state["period"] == 0, None, None, 70, 200)
        changes = (
            lambda: state["shift"].add_(1),
            lambda: state.update(shift=tensor([2], torch.int64)),
            lambda: state.update(period=3),
            lambda: block_mask.kv_num_blocks.fill_(1),
            lambda: block_mask.kv_indices.fill_(1),
            lambda: setattr(block_mask, "mask_mod", lambda b, h, q, k: q < 9),
        )
        for change in changes:
            before = unpacked(block_mask)
            change()
            assert torch.equal(unpacked(block_mask), whole(block_mask))
            assert not torch.equal(unpacked(block_mask), before)


def test_a_write_that_no_version_shows_is_followed_or_refused():
    counts, indices, limit = (
        torch.ones(1, 1, 2, dtype=torch.int32, device=DEVICE),
        torch.zeros(1, 1, 2, 2, dtype=torch.int32, device=DEVICE),
        torch.tensor(9),
    )
    plain, with_mod = (
        BlockMask.from_kv_blocks(counts, indices, mask_mod=each) for each in (None, lambda b, h, q, k: k < limit)
    )
    assert packing.pack_blocks(plain, 1, 1).slots.tolist() == [[[[1, 0], [1, 0]]]]
    indices.data[0, 0, 1, 0] = 1
    assert packing.pack_blocks(plain, 1, 1).slots.tolist() == [[[[1, 0], [0, 1]]]]
    assert packing.pack_blocks(with_mod, 1, 1) is packing.pack_blocks(with_mod, 1, 1)
    limit.data += 1
    with pytest.raises(RuntimeError, match="increment_version"):
        packing.pack_blocks(with_mod, 1, 1)


def test_a_mask_first_used_in_inference_mode_can_train(triton_forced):
    inputs, block_mask = qkv(1, 1, 1, 70, 70, 16), mask_of(causal, None, None, 70, 70)
    with torch.inference_mode():
        ops.attention(**inputs, block_mask=block_mask)
    assert_accurate("attention", inputs | {"block_mask": block_mask})


MASKS = {
    "documents": lambda: (
        (2, 2, 1, 260, 260),
        mask_of(same_document(documents_of([9, 251], [130, 130])), 2, 1, 260, 260),
    ),
    "by head": lambda: (
        (1, 2, 1, 150, 270),
        mask_of(lambda b, h, q, k: (k < q + 200 * h) & (q > 70), 1, 2, 150, 270, 64),
    ),
    "small blocks": lambda: ((1, 1, 1, 140, 200), mask_of(lambda b, h, q, k: (q - k).abs() < 50, 1, 1, 140, 200, 32)),
    "few queries": lambda: ((1, 4, 2, 3, 1100), mask_of(lambda b, h, q, k: k // 300 == h + q, 1, 4, 3, 1100)),
    "nothing": lambda: ((1, 1, 1, 130, 130), mask_of(lambda b, h, q, k: k < 0, 1, 1, 130, 130)),
}


@pytest.mark.parametrize("name", MASKS)
def test_accuracy(backend, name):
    shape, block_mask = MASKS[name]()
    assert_accurate("attention", qkv(*shape) | {"block_mask": block_mask}, backend)


def test_other_options_apply_within_the_blocks(backend):
    inputs = qkv(1, 2, 1, 200, 260) | {"causal": True, "window": 150, "softcap": 5.0, "sinks": randn(2, grad=True)}
    inputs["block_mask"] = cases.random_blocks(0.7, 64, cases.stripes)(inputs["q"], inputs["k"])
    assert_accurate("attention", inputs | {"return_lse": True}, backend)


@pytest.mark.slow
def test_a_mask_and_a_bias_apply_within_the_blocks():
    inputs = qkv(1, 1, 1, 70, 140, 16) | {"mask": randn(140) > 0, "bias": randn(70, 140, grad=True)}
    assert_accurate("attention", inputs | {"block_mask": mask_of(causal, None, None, 70, 140)})


def test_empty_blocks_are_not_read(backend):
    inputs, block_mask = qkv(1, 1, 1, 200, 384), mask_of(lambda b, h, q, k: (k // 128 != 1) & (q < 128), 1, 1, 200, 384)
    with torch.no_grad():
        inputs["k"][:, :, 128:256] = inputs["v"][:, :, 128:256] = torch.nan
    results = run_forward_backward(ops.attention, inputs | {"block_mask": block_mask})
    assert all(result.isfinite().all() for result in results.values())
    for nothing in (results["output 0"][:, :, 128:], results["dq"][:, :, 128:], results["dk"][:, :, 128:256]):
        assert_values(nothing, 0, atol=0)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_the_result_is_flex_attentions(triton_forced):
    shape, block_mask = MASKS["by head"]()
    inputs = qkv(*shape, 16, torch.float32, grad=False).values()
    expected = flex_attention(*inputs, block_mask=block_mask, enable_gqa=True)
    torch.testing.assert_close(ops.attention(*inputs, block_mask=block_mask), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("width", "size", "deterministic"),
    [(128, 128, False), (64, 128, False), slow(128, 64, True), slow(80, (128, 64), False), slow(256, 128, False)],
)
def test_many_blocks(backend, width, size, deterministic, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    inputs, noise = qkv(2, 8, 2, 1500, 1300, width), randn(2, 12, 11)
    block_mask = mask_of(lambda b, h, q, k: noise[b, q // 128, k // 128] + k % 100 / 99 > 1, 2, None, 1500, 1300, size)
    torch.use_deterministic_algorithms(deterministic, warn_only=True)
    assert_accurate("attention", inputs | {"block_mask": block_mask}, backend)


@pytest.mark.parametrize("compiler", ["aot_eager", slow("inductor")])
@pytest.mark.parametrize("listed", [False, True], ids=["mask_mod", "lists alone"])
def test_compiles_into_one_graph_that_serves_other_masks(triton_forced, listed, compiler):
    inputs, documents = qkv(1, 1, 1, 150, 150, 16), documents_of([150])
    torch.compiler.reset()
    compiled = torch.compile(ops.attention, fullgraph=True, backend=compiler)
    for at, lengths in enumerate(([150], [30, 120])):
        documents.copy_(documents_of(lengths))
        block_mask = mask_of(same_document(documents), None, None, 150, 150, 64)
        if listed:
            lists = block_mask.kv_num_blocks, block_mask.kv_indices
            block_mask = BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=64, seq_lengths=(150, 150))
        with torch.compiler.set_stance("fail_on_recompile" if at else "default"):
            found = run_forward_backward(compiled, inputs | {"block_mask": block_mask})
        torch.testing.assert_close(found, run_forward_backward(ops.attention, inputs | {"block_mask": block_mask}))


@pytest.mark.gpu
@pytest.mark.parametrize("inference", [False, True])
def test_a_repeated_call_does_not_wait_for_the_gpu(backend, inference, request):
    request.addfinalizer(lambda: torch.cuda.set_sync_debug_mode("default"))
    with torch.inference_mode(inference):
        inputs, documents = qkv(1, 2, 2, 3000, 3000, grad=not inference), documents_of([1000, 2000])
        block_mask = mask_of(same_document(documents), None, None, 3000, 3000)
        for at in range(5):
            out = ops.attention(**inputs, block_mask=block_mask)
            torch.cuda.set_sync_debug_mode("error")
            documents += at % 2
            if not inference:
                out.backward(out.detach())
        torch.cuda.set_sync_debug_mode("default")
        torch.testing.assert_close(out, ops.attention(**inputs, block_mask=block_mask), rtol=0, atol=0)


@pytest.mark.gpu
def test_a_cuda_graph_follows_the_lists_and_the_captured_tensors(backend):
    inputs, documents, graph = qkv(1, 2, 2, 3000, 3000, grad=False), documents_of([1000, 2000]), torch.cuda.CUDAGraph()
    block_mask = mask_of(same_document(documents), None, None, 3000, 3000)
    ops.attention(**inputs, block_mask=block_mask)
    with torch.cuda.graph(graph):
        out = ops.attention(**inputs, block_mask=block_mask)
    documents.copy_(documents_of([700, 300, 1500, 500]))
    other = mask_of(same_document(documents), None, None, 3000, 3000)
    for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"):
        getattr(block_mask, name).copy_(getattr(other, name))
    graph.replay()
    assert torch.equal(out, ops.attention(**inputs, block_mask=other))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: randn(70, 70) > 0, TypeError, "block_mask must be FlexAttention's BlockMask, got Tensor"),
        (lambda: mask_of(causal, 1, 1, 70, 128), ValueError, r"made for the lengths \[70, 70\], got \[70, 128\]"),
        (
            lambda: mask_of(causal, 1, 2, 70, 70),
            ValueError,
            r"batch and heads that broadcast to \[2, 4\], got \[1, 2\]",
        ),
        (lambda: mask_of(causal, 1, 1, 70, 70).to("meta"), ValueError, "block_mask.kv_num_blocks must be on device"),
        (lambda: mask_of(causal, 2, 1, 70, 70)[0], RuntimeError, "sliced BlockMask"),
    ],
)
def test_a_bad_mask_is_named(triton_forced, make, error, message):
    with pytest.raises(error, match=message):
        ops.attention(**qkv(2, 4, 2, 70, 70), block_mask=make())


def padding(keys):
    """Returns [3, 1, 1, keys]: a hole between a text and an image, padding at both ends, and nothing but padding."""
    index = torch.arange(keys, device=DEVICE)
    return torch.stack(((index < 9) | (index >= 300), (index >= 130) & (index < keys - 70), index < 0))[:, None, None]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["sm90"], indirect=True)
@pytest.mark.parametrize(
    ("low", "heads", "width", "options"),
    [
        (None, 16, 128, {}),
        slow(None, 4, 64, {"causal": True}),
        slow(-math.inf, 4, 256, {}),
        slow(-10000.0, 16, 64, {}),
        (torch.finfo(BF16).min, 4, 128, {"causal": True}),
    ],
)
def test_padded_keys_on_hopper(backend, low, heads, width, options):
    mask = padding(555)
    term = {"mask": mask} if low is None else {"bias": torch.where(mask, 0, low).to(BF16).expand(3, heads, 1100, 555)}
    assert_accurate("attention", qkv(3, heads, 2, 1100, 555, width) | term | options, backend)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["sm90"], indirect=True)
@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.slow
def test_any_bias_on_the_keys_on_hopper(backend, learned):
    bias = randn(3, 4, 1, 500).masked_fill(~padding(500), -1e9).requires_grad_(learned)
    mask = torch.arange(500, device=DEVICE) % 9 > 0
    inputs = qkv(3, 4, 2, 300, 500, 128) | {"bias": bias, "mask": mask}
    assert_accurate("attention", {name: x[:2] if x.ndim == 4 else x for name, x in inputs.items()}, backend)
    results = run_forward_backward(ops.attention, inputs)  # the last sample's bias rounds all of its scores away
    assert_values(results["output 0"][2, 0], inputs["v"][2, 0, mask].float().mean(0), atol=2e-3)
    assert all(result.isfinite().all() for result in results.values())


def in_window(grid, tile, window):
    """Returns the sliding-tile mask in the model's order, from its definition."""
    axes = []
    for size, side, width in zip(grid, tile, window, strict=True):
        tiles = range(math.ceil(size / side))
        runs = [tiles[first : first + width] for first in range(max(len(tiles) - width, 0) + 1)]
        nearest = [min(runs, key=lambda run: abs(run[0] + width // 2 - at // side)) for at in range(size)]
        axes.append(tensor([[other // side in run for other in range(size)] for run in nearest]))
    return torch.kron(torch.kron(axes[0], axes[1]), axes[2]).bool()


@pytest.mark.parametrize(
    ("grid", "tile", "window", "text", "text_first", "has_partial"),
    [
        ((6, 16, 24), (2, 8, 8), (1, 2, 3), 0, False, False),
        ((6, 16, 8), (2, 8, 8), (2, 1, 1), 77, True, False),
        ((7, 13, 11), (2, 4, 4), (3, 3, 5), 9, False, True),
    ],
)
def test_sliding_tiles(grid, tile, window, text, text_first, has_partial):
    order, inverse, block_mask = ops.sliding_tile_mask(
        grid, tile, window, text_tokens=text, text_first=text_first, device=DEVICE
    )
    sides = (text, 0) if text_first else (0, text)
    expected = torch.nn.functional.pad(in_window(grid, tile, window), sides * 2, value=True)
    assert torch.equal(unpacked(block_mask)[0, 0][inverse][:, inverse], expected)
    assert torch.equal(create_mask(block_mask.mask_mod, 1, 1, *expected.shape, DEVICE)[0, 0], expected[order][:, order])
    assert block_mask.kv_num_blocks.any() == has_partial


def test_sliding_tiles_are_not_evaluated_again_in_a_cuda_graph(monkeypatch):
    with torch.inference_mode():
        block_mask = ops.sliding_tile_mask((3, 7, 9), (2, 4, 4), (1, 1, 2), device=DEVICE).block_mask
        packed = packing.pack_blocks(block_mask, 1, 2)
    monkeypatch.setattr(packing, "is_capturing", lambda _: True)
    assert packing.pack_blocks(block_mask, 2, 4) is packed


@pytest.mark.parametrize(("tile", "message"), [((4, 4), r"tile must be \(frames"), ((4, 0, 4), "each size of tile")])
def test_a_bad_tile_is_named(tile, message):
    with pytest.raises(ValueError, match=message):
        ops.sliding_tile_mask((8, 8, 8), tile, (1, 1, 1))


class SlidingTileProcessor:
    """Wan's self-attention over sliding tiles, as a user writes it."""

    def __init__(self, tiles):
        self.tiles = tiles

    def __call__(self, attn, hidden_states, encoder_hidden_states, attention_mask, rotary_emb):
        order, inverse, block_mask = self.tiles
        x, cos, sin = (each[:, order] for each in (hidden_states, *rotary_emb))
        q, k, v = attn.norm_q(attn.to_q(x)), attn.norm_k(attn.to_k(x)), attn.to_v(x)
        q, k, v = (each.unflatten(2, (attn.heads, -1)).transpose(1, 2) for each in (q, k, v))
        q, k = ops.rope(q, k, cos[:, :, 0], sin[:, :, 0], interleaved=True)
        out = ops.attention(q, k, v, block_mask=block_mask)
        return attn.to_out[0](out.transpose(1, 2).flatten(2))[:, inverse]


@pytest.mark.usefixtures("reference_ops")
def test_sliding_tiles_in_wan():
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=1, attention_head_dim=24, in_channels=4, out_channels=4, text_dim=16, freq_dim=16,
        ffn_dim=32, num_layers=1, rope_max_seq_len=32,
    ).to(DEVICE).requires_grad_(False)  # fmt: skip
    arguments, sizes = (randn(1, 4, 3, 14, 18), tensor([500]), randn(1, 8, 16)), ((3, 7, 9), (2, 4, 4), (1, 1, 2))
    attention = model.blocks[0].attn1
    with attention.register_forward_pre_hook(lambda _, args: (*args[:2], in_window(*sizes), args[3])):
        expected = model(*arguments).sample
    assert not torch.allclose(model(*arguments).sample, expected, atol=1e-3)

    attention.set_processor(SlidingTileProcessor(ops.sliding_tile_mask(*sizes, device=DEVICE)))
    torch.testing.assert_close(model(*arguments).sample, expected, atol=1e-4, rtol=1e-4)
    megawatt.optimize(model)
    for _ in range(3):
        torch.testing.assert_close(model(*arguments).sample, expected, atol=1e-4, rtol=1e-4)
