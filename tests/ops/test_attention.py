import pytest
import torch
from support import DEVICE, assert_values, randn, tensor, zeros

import megawatt
from megawatt import ops
from megawatt.runtime.backend_log import BackendLog

pytestmark = pytest.mark.usefixtures("triton_forced", "poisoned")


def ramp(queries, keys, batch=1):
    """Returns q = k = 0 and a v whose row j is j + 1, so that the output is the mean of the visible rows' numbers."""
    v = torch.arange(1.0, keys + 1, device=DEVICE)[:, None].repeat(batch, 1, 1, 16)
    return zeros(batch, 1, queries, 16, grad=True), zeros(batch, 1, keys, 16, grad=True), v.requires_grad_()


def offsets(*values):
    return tensor(values, torch.int32)


@pytest.mark.parametrize(
    ("queries", "keys", "options", "expected"),
    [
        (2, 4, {"causal": True}, [2, 2.5]),
        (4, 2, {"causal": True}, [0, 0, 1, 1.5]),
        (4, 4, {"causal": True, "window": 2}, [1, 1.5, 2.5, 3.5]),
        (4, 4, {"window": 2}, [1.5, 2, 3, 3.5]),
        (4, 4, {"window": (0, -1)}, [2.5, 3, 3.5, 4]),
        (4, 4, {"window": 2**40, "scale": 0.0}, [2.5] * 4),
        (2, 0, {}, [0, 0]),
    ],
)
def test_edges(queries, keys, options, expected):
    inputs = ramp(queries, keys)
    out = ops.attention(*inputs, **options)
    assert_values(out[0, 0, :, 0], expected)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(out.sum(), inputs))


def test_a_row_that_sees_nothing():
    inputs = ramp(2, 4)
    out, lse = ops.attention(*inputs, mask=tensor([[False] * 4, [True] * 4], torch.bool), return_lse=True)
    assert_values(out[0, 0, :, 0], [0, 2.5])
    assert_values(lse, [-torch.inf, 1.3863])
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(out.sum(), inputs))


def test_only_the_last_of_many_keys_is_visible():
    assert_values(ops.attention(*ramp(1, 300), mask=torch.arange(300, device=DEVICE) == 299), 300)


def test_the_empty_blocks_of_a_mask_are_not_read():
    q, k, v = randn(1, 2, 70, 16, grad=True), randn(1, 1, 384, 16), randn(1, 1, 384, 16)
    k[:, :, 128:256] = v[:, :, 128:256] = torch.nan
    kept = v[0, 0, :, 0].isfinite()
    for queries in (q, q[:, :, :2]):
        outs = ops.attention(queries, k, v, mask=kept), ops.attention(queries, k[:, :, kept], v[:, :, kept])
        torch.testing.assert_close(*((out, *torch.autograd.grad(out.sum(), q)) for out in outs))


def test_a_deterministic_gradient_of_a_bias_on_keys(request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    bias = zeros(3, grad=True)
    ops.attention(*ramp(70, 3, batch=2), bias=bias).sum().backward()
    assert_values(bias.grad / 70, [-10.667, 0, 10.667], atol=1e-3)


def test_fp16_scores_do_not_overflow():
    q, v = zeros(1, 1, 4, 64, dtype=torch.float16) + 200, ramp(4, 4)[2].detach().half()
    assert_values(ops.attention(q, q, v), 2.5)


def test_gradient_of_a_broadcast_bias():
    bias = zeros(1, 1, 1, 3, grad=True)
    ops.attention(*ramp(1, 3, batch=2), bias=bias).sum().backward()
    assert_values(bias.grad, [-10.667, 0, 10.667], atol=1e-3)


@pytest.mark.parametrize("low", [torch.finfo(torch.float32).min, -1e9])
def test_a_row_of_very_low_bias_is_uniform(low):
    q, k, v = ramp(1, 4)
    out = ops.attention(q, k, v, bias=zeros(4) + low)
    out.sum().backward()
    assert_values(out, 2.5)
    assert_values(v.grad, 0.25)


def test_gradient_of_the_lse():
    q, _, v = ramp(1, 4)
    _, lse = ops.attention(q, v.detach(), v, return_lse=True)
    lse.sum().backward()
    assert_values(lse, 1.3863)
    assert_values(q.grad, 0.625)


def test_ragged_sequences():
    q, k, v = randn(5, 2, 16, grad=True), randn(6, 2, 16, grad=True), randn(6, 2, 16, grad=True)
    out = ops.attention_varlen(q, k, v, offsets(0, 0, 3, 5), offsets(0, 2, 6, 6))
    out.sum().backward()
    for nothing in (out[3:], q.grad[3:], k.grad[:2], v.grad[:2]):
        assert_values(nothing, 0, atol=0)
    torch.testing.assert_close(
        out[:3], ops.attention(*(x.transpose(0, 1) for x in (q[:3], k[2:], v[2:]))).transpose(0, 1)
    )


def test_padding_rows_may_hold_nan():
    inputs = [
        randn(8, 2, 16).index_fill(0, tensor([0, 5, 6, 7], torch.int64), torch.nan).requires_grad_() for _ in "qkv"
    ]
    out = ops.attention_varlen(*inputs, offsets(1, 3, 5, 5, 5), causal=True)
    for result in (out, *torch.autograd.grad(out, inputs, inputs[0].detach())):
        assert result.isfinite().all()
        assert_values(result[[0, 5, 6, 7]], 0, atol=0)


@pytest.mark.skipif(DEVICE != "cpu", reason="offsets on a GPU are not read by the host")
@pytest.mark.parametrize("values", [(0, 5, 3), (0, 9), (-1, 4)])
def test_bad_offsets_raise(values):
    with pytest.raises(ValueError, match="cu_seqlens_q must be non-decreasing"):
        ops.attention_varlen(*[zeros(8, 1, 16)] * 3, offsets(*values))


def test_dropout_is_replayed_and_follows_the_seed():
    q, k = randn(2, 2, 64, 16, grad=True), randn(2, 1, 64, 16, grad=True)
    v = torch.eye(64, device=DEVICE).expand(2, 1, 64, 64).clone().requires_grad_()  # the output is the weights

    def run(seed):
        torch.manual_seed(seed)
        return torch.utils.checkpoint.checkpoint(ops.attention, q, k, v, dropout=0.5, use_reentrant=False)

    out, upstream = run(1), randn(2, 2, 64, 64)
    kept = out != 0
    expected = ((q @ k.mT / 4).softmax(-1) * kept * 2) @ v
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, (q, k, v), upstream) for y in (out, expected)), atol=1e-4, rtol=1e-4
    )
    assert torch.equal(run(1), out)
    # Any two masks, and any two neighbouring rows or columns, agree half of the time.
    pairs = [(kept, run(2) != 0), (kept[0], kept[1]), (kept[:, 0], kept[:, 1]), (kept, True)]
    for a, b in [*pairs, (kept, kept.roll(1, 2)), (kept, kept.roll(1, 3))]:
        assert abs((a == b).float().mean() - 0.5) < 0.025


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"window": 0}, "window must be"),
        ({"window": (1, 2, 3)}, "window must be"),
        ({"softcap": -1.0}, "softcap must be positive"),
        ({"dropout": 2.0}, "dropout must be"),
        ({"bias": zeros(3, 4)}, r"bias must have a shape that broadcasts to \[1, 4, 4, 4\], got \[3, 4\]"),
        (
            {"k": zeros(1, 3, 4, 16), "v": zeros(1, 3, 4, 16)},
            "k must have a number of heads that divides the 4 of q, got 3",
        ),
    ],
)
def test_a_bad_argument_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        ops.attention(**dict.fromkeys("qkv", zeros(1, 4, 4, 16)) | change)


def test_a_repeated_call_still_follows_its_modes_and_its_options():
    q, k, v = (randn(1, 2, 9, 16) for _ in range(3))
    expected = [ops.attention(q, k, v, causal=causal) for causal in (False, True)]
    for _ in range(5):
        with BackendLog() as log:
            assert all(torch.equal(ops.attention(q, k, v, causal=bool(i)), out) for i, out in enumerate(expected))
        assert log.entries == {("attention", "triton")}
        with torch.autocast(q.device.type, torch.bfloat16):
            assert ops.attention(q, k, v).dtype == torch.bfloat16
        with megawatt.use_backend("reference"), BackendLog() as log:
            ops.attention(q, k, v)
        assert log.entries == {("attention", "reference")}
        assert ops.attention(q.detach().requires_grad_(), k, v).requires_grad
