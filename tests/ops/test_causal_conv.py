"""What is particular to the causal convolution: states, packing and document starts."""

import itertools
import re

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, SPECS, assert_accurate, assert_values, randn, saved_bytes, tensor

import megawatt
from megawatt import ops
from megawatt.ops.causal_conv.kernel import chunks
from megawatt.ops.causal_conv.op import causal_conv1d_in_parts
from megawatt.runtime.offline import compiling_for
from megawatt.runtime.replay import cache as plans

pytestmark = pytest.mark.usefixtures("triton_forced")
BF16 = torch.bfloat16
OFFSETS = [0, 1, 1, 3, 22, 26, 48]


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    for name in ("TILES", "SMALL_TILES"):
        tiles = chunks.ConvTiles(*(tile._replace(tokens=16) for tile in getattr(chunks, name)))
        monkeypatch.setattr(chunks, name, tiles)
    with plans.paused.set_to(True):
        yield


def starts_at(tokens, *positions):
    return torch.isin(torch.arange(tokens), torch.tensor(positions))[None].to(DEVICE)


def with_dx(x, dy, *args, **options):
    x = x.detach().requires_grad_()
    y = ops.causal_conv1d(x, *args, activation="silu", **options)
    return torch.cat((y, torch.autograd.grad(y, x, dy)[0]))


@pytest.mark.parametrize("backend", ["triton", "reference"])
def test_it_is_a_padded_depthwise_conv1d(backend):
    x, weight, bias = randn(2, 19, 8), randn(8, 4), randn(8)
    expected = F.silu(F.conv1d(x.mT.double(), weight[:, None].double(), bias.double(), padding=3, groups=8))
    with megawatt.use_backend(backend):
        assert_values(ops.causal_conv1d(x, weight, bias, activation="silu"), expected[..., :19].mT, 1e-5)


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
@pytest.mark.parametrize("packing", ["cu_seqlens", "starts"])
def test_a_packed_document_equals_its_lone_run_beside_nan(packing, dtype):
    x, dy, weight, bias = (randn(*shape, dtype=dtype) for shape in ((1, 48, 8), (1, 48, 8), (8, 4), (8,)))
    x[:, 22:26] = dy[:, 22:26] = torch.nan
    marks = tensor(OFFSETS, torch.int32) if packing == "cu_seqlens" else starts_at(48, *OFFSETS)
    lone = [with_dx(x[:, a:b], dy[:, a:b], weight, bias) for a, b in itertools.pairwise(OFFSETS)]
    torch.testing.assert_close(
        with_dx(x, dy, weight, bias, **{packing: marks}), torch.cat(lone, 1), atol=0, rtol=0, equal_nan=True
    )


@pytest.mark.parametrize("taps", [2, 4, 7])
@pytest.mark.parametrize("position", [0, 3, 7, 13, 15, 16, 17, 33, 34])
def test_a_start_may_lie_anywhere_in_a_chunk(position, taps):
    inputs = {"x": randn(1, 35, 8, grad=True), "weight": randn(8, taps, grad=True), "starts": starts_at(35, position)}
    assert_accurate("causal_conv1d", inputs | {"initial_state": randn(1, 8, 6, grad=True), "return_state": True})


@pytest.mark.parametrize("split", [0, 1, 2, 16, 18, 19])
def test_passing_the_state_on_equals_the_whole(split):
    leaves = x, weight, state = randn(1, 19, 8, grad=True), randn(8, 4, grad=True), randn(1, 8, 4, grad=True)
    options, upstream = {"activation": "silu", "return_state": True}, (randn(1, 19, 8), randn(1, 8, 3))
    whole = ops.causal_conv1d(x, weight, initial_state=state, **options)
    first, middle = ops.causal_conv1d(x[:, :split], weight, initial_state=state, **options)
    second, final = ops.causal_conv1d(x[:, split:], weight, initial_state=middle, **options)
    parts = torch.cat((first, second), 1), final
    torch.testing.assert_close(parts, whole, atol=0, rtol=0)
    torch.testing.assert_close(*(torch.autograd.grad(outputs, leaves, upstream) for outputs in (parts, whole)))


@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize("offsets", [[3, 3, 5], [5], [18, 20]])
def test_tokens_outside_every_sequence_give_zeros_and_may_hold_nan(offsets):
    outside = torch.ones(40, dtype=torch.bool, device=DEVICE)
    outside[offsets[0] : offsets[-1]] = False
    x, dy = (randn(1, 40, 8).masked_fill(outside[:, None], torch.nan) for _ in range(2))
    leaves = x.requires_grad_(), randn(8, 4, grad=True), randn(8, grad=True)
    y = ops.causal_conv1d(*leaves, activation="silu", cu_seqlens=tensor(offsets, torch.int64))
    dx, dweight, dbias = torch.autograd.grad(y, leaves, dy)
    assert_values(torch.cat((y, dx))[:, outside], 0, 0)
    assert all(each.isfinite().all() for each in (y, dx, dweight, dbias))


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_silu_does_not_overflow(dtype):
    x = tensor([[[-8192, -100, 100, 8192]]], dtype)
    found = with_dx(x, torch.ones_like(x), tensor([[0, 1]] * 4, dtype))
    assert_values(found[:, 0], [[0, 0, 100, 8192], [0, 0, 1, 1]])


@pytest.mark.parametrize("unit", [256, 8], ids=["whole blocks of columns", "concatenated"])
def test_its_output_may_come_in_three_parts(unit):
    widths, starts = [unit, 2 * unit, unit + 16], starts_at(19, 7)
    inputs = [randn(*shape).requires_grad_() for shape in ((1, 19, sum(widths)), (sum(widths), 4), (sum(widths),))]
    dys = [randn(1, 19, width) + at for at, width in enumerate(widths)]
    expected = ops.causal_conv1d(*inputs, activation="silu", starts=starts).split(widths, -1)
    found = causal_conv1d_in_parts(*inputs, "silu", starts, widths)
    torch.testing.assert_close(*((*parts, *torch.autograd.grad(parts, inputs, dys)) for parts in (found, expected)))


@pytest.mark.compile
def test_gradients_in_parts_are_loaded_as_a_whole_one_is():
    x = torch.empty(2, 512, 6144, dtype=BF16, device="meta", requires_grad=True)
    weight, loads = x.new_empty(6144, 4), []
    for run in (
        lambda: causal_conv1d_in_parts(x, weight, None, None, None, [2048] * 3),
        lambda: [ops.causal_conv1d(x, weight)],
    ):
        with compiling_for("sm_90") as builds:
            torch.autograd.backward(parts := run(), [x.new_empty(part.shape) for part in parts])
        loads.append(sorted(re.findall(r"LDG\S*", builds[1].assembly)))
    assert loads[0] == loads[1]


def test_it_saves_only_x():
    x, weight = randn(1, 20, 8, grad=True), randn(8, 4, grad=True)
    assert saved_bytes(lambda: ops.causal_conv1d(x, weight, activation="silu"), [weight]) == x.nbytes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": randn(8, 1)}, r"weight must have shape \[8, 2 or more\]"),
        ({"activation": "gelu"}, "activation must be one of"),
        ({"initial_state": randn(1, 8, 2)}, r"initial_state must have shape \[1, 8, 3 or more\]"),
        ({"x": randn(2, 5, 8), "cu_seqlens": tensor([0, 5], torch.int32)}, r"\[1, T, ...\] with cu_seqlens"),
        ({"starts": starts_at(4, 0)}, r"starts must have shape \[1, 5\]"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        ops.causal_conv1d(**{"x": randn(1, 5, 8), "weight": randn(8, 4)} | changes)


@pytest.mark.parametrize("offsets", [[-1, 5], [0, 6], [0, 4, 3]])
def test_bad_offsets_on_the_host_are_an_error(offsets):
    with pytest.raises(ValueError, match="cu_seqlens must be non-decreasing"):
        ops.causal_conv1d(torch.randn(1, 5, 8), torch.randn(8, 4), cu_seqlens=torch.tensor(offsets))


@pytest.mark.compile
@pytest.mark.parametrize("case", SPECS["causal_conv1d"].benchmarks[1:], ids=lambda case: case.name)
def test_its_main_loops_keep_wide_accesses_and_do_not_spill(case, monkeypatch):
    monkeypatch.undo()  # the short chunks
    with compiling_for("sm_90") as builds:
        y = ops.causal_conv1d(**case.inputs(BF16, "meta"))
        y.backward(torch.empty_like(y))
    forward, backward = builds[:2]
    assert "LDGSTS" in backward.assembly  # its loads are pipelined
    for build in (forward, backward):
        assert build.spilled_bytes == 0
        assert set(re.findall(r"(?:LDGSTS|STG)\S*?(\.64|\.128)? ", build.assembly)) <= {".64", ".128"}
