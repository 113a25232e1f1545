import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_accurate, assert_values, needs_fp8, randn, tensor, zeros

from megawatt import ops
from megawatt.ops.matmul.operands import quantized
from megawatt.ops.norm import op as norm_op
from megawatt.ops.norm.op import norm

pytestmark = pytest.mark.usefixtures("triton_forced")


def test_gradient_of_a_sum():
    x = tensor([[1, 2, 3, 4]] * 2, grad=True)
    ops.rms_norm(x).sum().backward()
    assert_values(x.grad, [0.2434, 0.1217, 0, -0.1217])


def test_a_gradient_shared_with_the_residual_is_not_overwritten():
    x = tensor([1, 2, 3, 4], grad=True)
    (ops.rms_norm(x) + x).backward(torch.ones_like(x))
    assert_values(x.grad, [1.2434, 1.1217, 1, 0.8783])


def test_padding_columns_stay_out_of_the_variance():
    assert_values(ops.layer_norm(tensor([10, 11, 12])), [-1.2247, 0, 1.2247])


@pytest.mark.parametrize("width", [1024, 20_000])
def test_variance_survives_a_large_mean(width):
    assert_values(ops.layer_norm(tensor([4097, 4095] * (width // 2))), [1, -1] * (width // 2), atol=1e-3)
    assert_values(ops.layer_norm(tensor([100] * (width - 1))), 0, atol=0)


def test_fp16_squares_do_not_overflow():
    assert_values(ops.rms_norm(tensor([300] * 8, torch.float16)), 1)


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
def test_the_widest_row(name):
    assert_accurate(name, {"x": randn(1, 262_144, grad=True), "weight": randn(262_144, grad=True)})


def test_no_rows_give_a_zero_weight_gradient():
    weight = randn(8, grad=True)
    y = ops.rms_norm(zeros(3, 0, 8, grad=True), weight)
    y.sum().backward()
    assert y.shape == (3, 0, 8)
    assert_values(weight.grad, 0, atol=0)


def test_row_offsets_past_32_bits():
    storage = torch.empty(2**31 + 64, dtype=torch.bfloat16, device=DEVICE)  # untouched pages cost nothing
    x = storage.as_strided((3, 16), (2**30, 1)).copy_(randn(3, 16))
    torch.testing.assert_close(ops.rms_norm(x), ops.rms_norm(x.contiguous()))
    torch.testing.assert_close(ops.softmax(x), ops.softmax(x.contiguous()))
    torch.testing.assert_close(ops.swiglu(x, x), ops.swiglu(x.contiguous(), x.contiguous()))
    labels = tensor([1, 2, 3], torch.int64)
    torch.testing.assert_close(ops.cross_entropy(x, labels), ops.cross_entropy(x.contiguous(), labels))
    heads = x.view(3, 1, 1, 16)
    torch.testing.assert_close(ops.attention(heads, heads, heads), heads)
    torch.testing.assert_close(ops.rope(heads, heads, zeros(1, 16) + 1, zeros(1, 16))[1], heads)


def saved_by(call):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()) or x, lambda x: x):
        return call(), saved


def test_invertible_keeps_the_output_and_not_the_input():
    x, residual, weight, bias = randn(4, 32, grad=True), randn(4, 32), 1 + 0.1 * randn(32), 0.1 * randn(32)
    y, saved = saved_by(lambda: ops.layer_norm(x, weight, bias, invertible=True))
    assert y.data_ptr() in saved
    assert x.data_ptr() not in saved
    (y, total), saved = saved_by(lambda: ops.add_layer_norm(x, residual, weight, bias, invertible=True))
    assert y.data_ptr() in saved
    assert not {x.data_ptr(), residual.data_ptr(), total.data_ptr()} & set(saved)


def test_invertible_with_a_zero_weight():
    x, weight = tensor([1, 2, 3, 4], grad=True), tensor([1, 0, 1, 1], grad=True)
    ops.layer_norm(x, weight, invertible=True).sum().backward()
    assert_values(weight.grad, [-1.3416, -0.4472, 0.4472, 1.3416])
    torch.testing.assert_close(x.grad, torch.autograd.grad(ops.layer_norm(x, weight).sum(), x)[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("small", "shift"), [(1e-3, 1.0), (1e-7, 0.0), (1e-30, 0.1), (0.5, 1.0)])
def test_invertible_with_a_tiny_weight(dtype, small, shift):
    weight = tensor([small, 1] * 16, dtype, grad=True)
    inputs = {"x": randn(40, 32, dtype=dtype, grad=True), "weight": weight, "bias": tensor([shift] * 32, dtype, True)}
    assert_accurate("layer_norm", inputs | {"invertible": True})


@pytest.mark.parametrize("width", [256, 768, 1151])
def test_dropout_is_replayed_in_the_backward_and_follows_the_seed(width):
    x, residual = (randn(64, width).abs() + 1).requires_grad_(), zeros(64, width, grad=True)
    torch.manual_seed(1)
    normed, total = ops.add_layer_norm(x, residual, dropout=0.25)
    factor = (total != 0) / 0.75
    assert abs((total == 0).float().mean() - 0.25) < 0.015
    torch.testing.assert_close(total, x * factor)
    torch.testing.assert_close(normed, ops.layer_norm(total.detach()))
    torch.autograd.backward((normed, total), (randn(64, width), randn(64, width)))
    torch.testing.assert_close(x.grad, residual.grad * factor)
    assert not torch.equal(ops.add_layer_norm(x, residual, dropout=0.25)[1], total)
    torch.manual_seed(1)
    assert torch.equal(ops.add_layer_norm(x, residual, dropout=0.25)[1], total)
    assert_values(ops.add_layer_norm(x, residual, dropout=1.0)[1], 0, atol=0)


def test_without_a_backward_no_statistics_are_stored(monkeypatch):
    x, forward, calls = randn(19, 70, grad=True), norm_op._kernel.forward, []
    monkeypatch.setattr(norm_op._kernel, "forward", lambda *given: calls.append(forward(*given)) or calls[-1])
    assert torch.equal(ops.layer_norm(x), ops.layer_norm(x.detach()))
    assert [len(results[-1]) for results in calls] == [19, 0]


@needs_fp8
@pytest.mark.parametrize("width", [256, 520, 768, 1151, 1536, 2560])
def test_the_fp8_copy_is_the_output_rounded_with_a_scale_for_each_128(width):
    x = (randn(19, width) * torch.linspace(0.1, 9, width, device=DEVICE)).bfloat16()
    normed, _ = norm(x, None, None, None, center=True, eps=1e-5, precision="fp8")
    copy = quantized.get(normed)
    scales = copy.scales[:, :19].mT.repeat_interleave(128, 1)[:, :width]
    amax = F.pad(normed.float().abs(), (0, -width % 128)).unflatten(1, (-1, 128)).amax(2)
    torch.testing.assert_close(scales[:, ::128], amax / 448)
    # Half a step of e4m3, among its normal numbers and below them.
    torch.testing.assert_close(copy.values.float(), normed.float() / scales, rtol=2**-4, atol=2**-10)


@pytest.mark.parametrize(("option", "value"), [("eps", -1.0), ("eps", float("nan")), ("dropout", 1.5)])
def test_a_bad_option_is_named(option, value):
    with pytest.raises(ValueError, match=f"^{option} must be .* got {value}"):
        ops.add_layer_norm(zeros(2, 4), zeros(2, 4), **{option: value})
