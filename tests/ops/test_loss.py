from unittest import mock

import pytest
import torch
from support import DEVICE, assert_accurate, assert_values, randn, tensor, zeros

from megawatt import ops
from megawatt.ops.loss import chunks
from megawatt.ops.matmul.kernel import tiled

pytestmark = pytest.mark.usefixtures("triton_forced")
on_host = pytest.mark.skipif(DEVICE != "cpu", reason="labels on a GPU are not read by the host")


def labels(*values):
    return tensor(values, torch.int64)


def fused(logits, target, **options):
    """Runs linear_cross_entropy through an identity, so that one test serves both ops."""
    return ops.linear_cross_entropy(logits, torch.eye(logits.shape[-1], device=DEVICE), target, **options)


both = pytest.mark.parametrize("loss", [ops.cross_entropy, fused])


def test_the_last_class_of_an_odd_vocabulary():
    assert_values(ops.cross_entropy(zeros(1, 131_073), labels(131_072)), 11.7835)


@pytest.mark.parametrize(
    ("width", "stride"), [(3, 3), (9, 9), (24, 24), (301, 301), (301, 320), (301, 309), (304, 307)]
)
@pytest.mark.parametrize(
    "options", [{}, {"label_smoothing": 0.1, "softcap": 3.0}], ids=["plain", "smoothed and capped"]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.usefixtures("poisoned")
def test_rows_at_every_misalignment(width, stride, options, dtype):
    logits = randn(17, stride, dtype=dtype)
    logits[:, width:] = torch.nan
    logits[::2, 0] += 5  # the largest logit is in a row's head
    logits[1::2, width - 1] += 5  # or in its tail
    target = labels(*[0, width - 1, -100, width // 2, 1] * 3, 0, -100)
    inputs = {"logits": logits[:, :width].requires_grad_(), "target": target, "reduction": "none"}
    assert_accurate("cross_entropy", inputs | options)


def test_the_widest_row():
    assert_accurate("cross_entropy", {"logits": randn(1, 262_144, grad=True), "target": labels(262_143)})


@both
@pytest.mark.parametrize(("reduction", "expected"), [("mean", torch.nan), ("sum", 0), ("none", 0)])
def test_all_labels_ignored(loss, reduction, expected):
    logits = zeros(2, 4, grad=True)
    result = loss(logits, labels(-100, -100), reduction=reduction)
    result.sum().backward()
    assert_values(result, expected)
    assert_values(logits.grad, 0, atol=0)


@both
@on_host
@pytest.mark.parametrize("label", [4, -1, 2**32])
def test_a_label_out_of_range_raises(loss, label):
    with pytest.raises(IndexError, match=rf"target must be in \[0, 3\].*got {label}"):
        loss(zeros(2, 4), labels(0, label))


@both
def test_each_token_may_have_its_own_weight(loss):
    logits = zeros(2, 2, grad=True)
    (loss(logits, labels(0, 1), reduction="none") * tensor([0, 3])).sum().backward()
    assert_values(logits.grad, [[0, 0], [1.5, -1.5]])


@both
def test_softcap_tames_large_logits(loss):
    logits = tensor([[1e4, -1e4]], grad=True)
    result = loss(logits, labels(1), softcap=30.0)
    result.backward()
    assert_values(result, 60)
    assert_values(logits.grad, 0)


@both
def test_ignore_index_may_be_a_class(loss):
    logits, target = randn(4, 5), labels(0, 2, 0, 4)
    expected = torch.nn.functional.cross_entropy(logits, target, ignore_index=0)
    torch.testing.assert_close(loss(logits, target.int(), ignore_index=0), expected)


def test_masked_classes_and_ignored_nan_rows_do_no_harm():
    logits = tensor([[0, -torch.inf, 0], [torch.nan] * 3], grad=True)
    result = ops.cross_entropy(logits, labels(0, -100))
    result.backward()
    assert_values(result, 0.6931)
    assert_values(logits.grad, [[-0.5, 0, 0.5], [0, 0, 0]])


def test_a_frozen_input_and_a_frozen_weight():
    weight = zeros(2, 2, grad=True)
    loss = ops.linear_cross_entropy(tensor([[1, 1]]), weight, labels(0))
    loss.backward()
    assert_values(loss, 0.6931)
    assert_values(weight.grad, [[-0.5, -0.5], [0.5, 0.5]])

    frozen, saved = randn(32, 8), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        ops.linear_cross_entropy(randn(3, 8, grad=True), frozen, labels(0, 1, 2))
    assert [x.data_ptr() for x in saved if x.shape == frozen.shape] == [frozen.data_ptr()]


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_fp16_loss_scaling_comes_before_rounding(reduction):
    tokens, weight = 8, zeros(32_000, 1, dtype=torch.float16, grad=True)
    loss = ops.linear_cross_entropy(
        zeros(tokens, 1, dtype=torch.float16) + 1, weight, labels(*[0] * tokens), reduction=reduction
    )
    (loss.mean() * 4096).backward()
    assert_values(weight.grad[1:], 4096 / 32_000, atol=2e-4)


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_chunks_add_up_in_fp32_and_no_chunk_holds_all_the_logits(monkeypatch, reduction):
    held, launch = [], chunks.launch_cross_entropy
    monkeypatch.setattr(chunks, "chunk_tokens", lambda *_: 3)
    monkeypatch.setattr(chunks, "launch_cross_entropy", lambda x, *a, **k: held.append(len(x)) or launch(x, *a, **k))
    x, weight, bias = (randn(*shape, dtype=torch.bfloat16, grad=True) for shape in ((100, 16), (21, 16), (21,)))
    target = torch.randint(21, (100,), device=DEVICE)
    assert_accurate(
        "linear_cross_entropy", {"x": x, "weight": weight, "bias": bias, "target": target, "reduction": reduction}
    )
    assert max(held) == 3


def test_an_infinite_logit_at_the_label_gives_no_plausible_loss():
    x, weight = tensor([[torch.inf, 0.0]]), tensor([[1.0, 0.0], [-1.0, 0.0]])
    assert ops.linear_cross_entropy(x, weight, labels(0)).isnan()


@on_host
def test_ignored_tokens_cost_no_gemm_flops():
    def flops(target):
        with mock.patch.object(tiled, "run", wraps=tiled.run) as run:
            ops.linear_cross_entropy(randn(4, 8, grad=True), randn(16, 8, grad=True), target).backward()
        return sum(term.a.numel() * term.b.shape[1] for call in run.call_args_list for term in call.args[0])

    assert 4 * flops(labels(1, -100, -100, -100)) == flops(labels(1, 2, 3, 4)) > 0


@both
@pytest.mark.parametrize(
    ("option", "value"), [("reduction", "max"), ("label_smoothing", 2), ("softcap", 0), ("z_loss", -1)]
)
def test_a_bad_option_is_named(loss, option, value):
    with pytest.raises(ValueError, match=f"^{option} must be .*got {value!r}"):
        loss(zeros(2, 4), labels(0, 1), **{option: value})
