"""token_logprobs and the divergence, beyond the contract of every op."""

import functools
import math

import pytest
import torch
from support import DEVICE, assert_accurate, assert_values, randn, tensor

import megawatt
from megawatt import ops
from megawatt.harness.check import run_forward_backward
from megawatt.measure.accuracy import GRADIENT_FACTOR, check_accuracy
from megawatt.ops.logprobs import divergence_launchers, gradients, launchers, reference
from megawatt.ops.logprobs.divergence import token_divergence
from megawatt.ops.logprobs.kernel import divergence as divergence_kernel
from megawatt.ops.logprobs.op import token_statistics
from megawatt.ops.logprobs.options import DivergenceOptions, LogprobOptions
from megawatt.ops.loss import kernel as loss_kernel
from megawatt.ops.matmul import dispatch
from megawatt.runtime.backends import registry

pytestmark = pytest.mark.usefixtures("triton_forced", "poisoned")
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture(params=["triton", "vendor"])
def engine(request, monkeypatch):
    """Forces each engine on chunks and slices of 16 rows. Without a GPU, the vendor's GEMMs are PyTorch's."""
    monkeypatch.setattr(gradients, "_TILE", 16)
    monkeypatch.setattr(launchers, "_SCRATCH_BYTES", 1)
    monkeypatch.setattr(divergence_launchers, "_MAX_ELEMENTS", 1)
    for name in ("token_logprobs", "token_divergence"):
        anywhere = [backend._replace(why_not=lambda *_: None) for backend in registry[name].backends]
        monkeypatch.setattr(registry[name], "backends", anywhere)
    with megawatt.use_backend(request.param):
        yield request.param


@pytest.fixture
def gemms(monkeypatch):
    counted = []
    monkeypatch.setattr(dispatch, "count_gemm_flops", lambda flops, _: counted.append(flops))
    return counted


def head(tokens, width, classes, dtype=FP32, trains=False):
    weight = (randn(classes, width) * 2 * width**-0.5).to(dtype).requires_grad_(trains)
    return randn(tokens, width, dtype=dtype, grad=True), weight, randn(classes, dtype=dtype, grad=trains)


def as_head(logits):
    """Returns a frozen head whose logits are its input."""
    return logits, torch.eye(logits.shape[1], dtype=logits.dtype, device=DEVICE)


def everything(dtype, scale=1.0, softcap=None):
    return LogprobOptions(dtype, scale, softcap, entropy=True, log_sum_squares=True, mean_logit=True, is_top1=True)


@pytest.mark.parametrize("trains", [False, True])
def test_several_chunks_and_slices(engine, trains):
    x, weight, bias = head(19, 8, 37, BF16, trains)
    target = torch.randint(37, (19,), device=DEVICE).index_fill(0, tensor([2, 17], torch.long), -100)
    inputs = {"x": x, "weight": weight, "bias": bias, "target": target, "return_entropy": trains}
    assert_accurate("token_logprobs", inputs, engine)


@pytest.mark.parametrize(("trains", "of_entropy", "expected"), [(False, False, 2), (False, True, 4), (True, False, 4)])
def test_a_frozen_head_takes_two_gemms(gemms, trains, of_entropy, expected):
    x, weight, _ = head(3, 8, 32, trains=trains)
    results = ops.token_logprobs(x, weight, tensor([1, 2, 3], torch.long), return_entropy=True)
    results[of_entropy].sum().backward()
    assert gemms == [2 * 3 * 8 * 32] * expected


def test_the_statistics_of_rows_of_several_blocks_and_ties(monkeypatch):
    monkeypatch.setattr(loss_kernel, "clamp", lambda _, low, __: low)  # blocks of 256
    logits = randn(7, 600, dtype=BF16)
    logits[:4, [5, 300, 599]] = 9.0
    logits[4, 400] = 9.0
    target = tensor([5, 300, 599, 7, 400, -100, 0], torch.long)
    found = token_statistics(*as_head(logits), None, target, everything(BF16, 0.5, 20.0))
    expected = reference.token_statistics(20 * torch.tanh(logits.double() / 40), target)
    assert found.is_top1.tolist() == expected[4].tolist() == [True, False, False, False, True, False, False]
    for ours, exact in zip(found[:4], expected, strict=False):
        assert_values(ours, exact, atol=1e-5)


@pytest.mark.parametrize(("dtype", "trains"), [(BF16, False), (FP16, False), (FP32, True)], ids=str)
def test_a_probability_near_one_keeps_its_digits(dtype, trains):
    x, weight = as_head(tensor([[0, 32, 2, 0]], dtype, grad=True))
    logprob = ops.token_logprobs(x, weight.requires_grad_(trains), tensor([1], torch.long), temperature=1.1)
    others = tensor([-32, -math.inf, -30, -32], torch.float64).div(1.1).exp()
    assert_values(logprob / others.sum(), -1)
    logprob.backward(tensor([1.1 / others.sum().item()]))
    assert_values(x.grad[0], tensor([0, 1, 0, 0]) - others / others.sum(), atol=1e-2)


def test_words_masked_by_the_bias_and_an_infinite_gradient_of_an_ignored_token_give_no_nan():
    x, weight, bias = head(2, 8, 20)
    bias[5:] = -math.inf
    target, upstream = tensor([3, -100], torch.long), tensor([1, math.inf])
    for index in range(2):
        found = ops.token_logprobs(x, weight, target, bias=bias, return_entropy=True)[index]
        expected = reference.token_logprobs(x, weight[:5], target, bias=bias[:5], return_entropy=True)[index]
        assert_values(found, expected)
        assert_values(*(torch.autograd.grad(each, x, upstream)[0] for each in (found, expected)))


def test_one_class_is_certain():
    x, weight, _ = head(2, 8, 1)
    logprobs, entropy = ops.token_logprobs(x, weight, tensor([0, 0], torch.int32), return_entropy=True)
    assert_values(torch.cat([logprobs, entropy, torch.autograd.grad(logprobs.sum(), x)[0].flatten()]), 0, atol=0)


def test_bad_options_are_named():
    x, weight, _ = head(1, 8, 4)
    with pytest.raises(ValueError, match="temperature must be positive"):
        ops.token_logprobs(x, weight, tensor([0], torch.long), temperature=0)
    if DEVICE == "cpu":  # a GPU asserts
        with pytest.raises(IndexError, match=r"target must be in \[0, 3\]"):
            ops.token_logprobs(x, weight, tensor([4], torch.long))


def divergence_of(beta, teacher, x, weight, bias):
    options = DivergenceOptions(beta, x.dtype, 0.8, None, x.dtype, 1.2, 6.0)
    return token_divergence((x, weight, bias), teacher, options)


@pytest.mark.parametrize(
    ("beta", "dtype", "trains"), [(0.0, BF16, False), (0.3, FP32, True), (1.0, FP16, False)], ids=str
)
def test_the_divergence_meets_the_accuracy_rule(engine, beta, dtype, trains):
    student = dict(zip(("x", "weight", "bias"), head(17, 8, 21, dtype, trains), strict=True))
    run = functools.partial(divergence_of, beta, head(17, 16, 21, dtype, trains=True))
    found = run_forward_backward(run, student)
    with megawatt.use_backend("reference"):
        baseline = run_forward_backward(run, student)
        in_float64 = {name: x.detach().double().requires_grad_(x.requires_grad) for name, x in student.items()}
        exact = run_forward_backward(run, in_float64)
    errors = [check_accuracy(name, found[name], baseline[name], x, GRADIENT_FACTOR) for name, x in exact.items()]
    assert [error for error in errors if not error.ok] == []


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
def test_the_divergence_keeps_its_digits_near_agreement_and_near_certainty(beta, gemms, monkeypatch):
    monkeypatch.setattr(divergence_kernel, "clamp", lambda _, low, __: low)  # blocks of 128
    teacher = randn(3, 300).mul(64).round().div(64)  # few digits, so that any GEMM is exact
    student = teacher + randn(3, 300).sign() / 1024
    student[1:, 200], teacher[1, 200] = 24, 25
    options = DivergenceOptions(beta, FP32, 1.0, None, FP32, 1.0, None)
    found, _ = token_divergence((*as_head(student.requires_grad_()), None), (*as_head(teacher), None), options)
    exact, _ = reference.token_divergence(student.double(), teacher.double(), beta)
    grad, exact_grad = (torch.autograd.grad(each.sum(), student)[0] for each in (found, exact))
    assert_values(found / exact, 1, atol=1e-3)
    assert_values((grad - exact_grad).norm(dim=1) / exact_grad.norm(dim=1), 0, atol=1e-3)
    assert len(gemms) == 3
