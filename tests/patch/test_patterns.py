"""Modules that nobody listed: matched by what they compute, and left alone when that differs."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, randn
from tiny import assert_near, assert_same_gradients
from torch import nn

import megawatt

pytestmark = pytest.mark.usefixtures("triton_forced")


def optimized_twin(stock, *inputs):
    """Checks that the result is the stock one, and returns the report."""
    stock = stock.to(DEVICE)
    with torch.no_grad():
        for parameter in stock.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    ours = copy.deepcopy(stock)
    with warnings.catch_warnings(action="ignore"):
        megawatt.optimize(ours)
    found, theirs = ours(*inputs), stock(*inputs)
    assert_near(found, theirs)
    if theirs.requires_grad:
        for output in (found, theirs):
            output.sin().sum().backward()
        assert_same_gradients(ours, stock)
    return megawatt.explain(ours)


class MyNorm(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.weight, self.eps, self.formula = nn.Parameter(torch.ones(16)), 1e-5, formula

    def forward(self, x):
        return self.formula(x, self.weight, self.eps)


def mean_square(x):
    return x.square().mean(-1, keepdim=True)


@pytest.mark.parametrize(
    "norm",
    [
        nn.RMSNorm(16),
        nn.LayerNorm(16, bias=False),
        nn.LayerNorm(16, elementwise_affine=False),
        MyNorm(lambda x, w, eps: x * torch.rsqrt(mean_square(x) + eps) * (1 + w)),
        MyNorm(lambda x, w, eps: w * (x / torch.sqrt((x * x).mean(dim=-1, keepdim=True) + eps))),
        MyNorm(lambda x, w, eps: (x - x.mean(-1, True)) * (x.var(-1, False, True) + eps).pow(-0.5) * w + w),
        MyNorm(lambda x, w, eps: F.rms_norm(x.clamp(-1, 1), (16,), w, eps)),
    ],
)
def test_a_norm_is_taken(norm):
    assert optimized_twin(norm, randn(3, 16)).backends


@pytest.mark.parametrize(
    "norm",
    [
        nn.LayerNorm((3, 16)),
        MyNorm(lambda x, w, eps: x / (mean_square(x).sqrt() + eps) * w),
        MyNorm(lambda x, w, eps: (x - x.mean(-1, keepdim=True)) * torch.rsqrt(x.var(-1, keepdim=True) + eps) * w),
        MyNorm(lambda x, w, eps: x * torch.rsqrt(mean_square(x).detach() + eps) * w),
        MyNorm(lambda x, w, eps: x * torch.rsqrt(mean_square(x.clamp(-1, 1)) + eps) * w),
        MyNorm(lambda x, w, eps: (x * torch.rsqrt(mean_square(x) + eps)).half().float() * w),
    ],
    ids=["two dimensions", "eps outside the root", "unbiased variance", "detached", "clamped", "rounded"],
)
def test_a_near_miss_is_left_alone_with_a_reason(norm):
    report = optimized_twin(norm, randn(3, 16))
    assert not report.patched
    assert report.skipped[""].startswith("norm: ")


@pytest.mark.parametrize(("family", "name"), [("llama", "LlamaRMSNorm"), ("gemma2", "Gemma2RMSNorm")])
def test_a_norm_keeps_its_familys_output_dtype(family, name):
    stock = getattr(pytest.importorskip(f"transformers.models.{family}.modeling_{family}"), name)(16).to(DEVICE)
    x = randn(3, 16, dtype=torch.bfloat16)
    assert_near(megawatt.optimize(copy.deepcopy(stock))(x), stock(x), 0.01)


class FeedForward(nn.Module):
    def __init__(self, activation, bias=False):
        super().__init__()
        self.w1, self.w3, self.w2 = nn.Linear(16, 24, bias), nn.Linear(16, 24, bias), nn.Linear(24, 16, bias)
        self.activation = activation

    def forward(self, x):
        return self.w2(self.w3(x) * self.activation(self.w1(x)))


@pytest.mark.parametrize(
    ("activation", "bias", "op"),
    [
        (F.silu, False, "gated_mlp"),
        (F.gelu, True, "gated_mlp"),
        (nn.GELU("tanh"), False, "gated_mlp"),
        (nn.ReLU(), True, "gated_mlp"),
        (nn.Hardswish(), False, None),
        (lambda x: x * torch.sigmoid(1.702 * x), False, None),
    ],
)
def test_a_gated_mlp_is_known_by_its_values(activation, bias, op):
    backends = optimized_twin(FeedForward(activation, bias), randn(3, 16)).backends
    assert list(backends) == ([op] if op else ["linear", "qkv"])


class NormedFeedForward(FeedForward):
    def __init__(self, activation):
        super().__init__(activation)
        self.norm = nn.RMSNorm(24)

    def forward(self, x):
        return self.w2(self.norm(self.w3(x) * self.activation(self.w1(x))))


@pytest.mark.parametrize(("activation", "op"), [(F.silu, "swiglu"), (F.gelu, "geglu")])
def test_a_gate_is_fused_alone_before_a_norm(activation, op):
    backends = optimized_twin(NormedFeedForward(activation), randn(3, 16)).backends
    assert set(backends) == {op, "rms_norm", "linear", "qkv"}


class Block(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.mix, self.norm, self.feed, self.body = (
            FeedForward(torch.tanh),
            nn.RMSNorm(16),
            FeedForward(torch.tanh),
            body,
        )

    def forward(self, x, twice=False):
        h = self.body(self, x, twice)
        return h + self.feed(self.norm(h))


def without_gradient(block, x, _):
    with torch.no_grad():
        mixed = block.mix(x)
    return x + mixed


def test_a_trace_made_without_gradients_is_not_reused_with_them():
    block, x = Block(without_gradient).to(DEVICE), randn(3, 16)
    with torch.no_grad():
        megawatt.optimize(block)(x)
    block(x).sum().backward()
    assert block.mix.w1.weight.grad is None


@pytest.mark.parametrize(
    ("body", "fused"),
    [
        (lambda block, x, twice: x + (block.mix(block.mix(x)) if twice else block.mix(x)), True),
        (lambda block, x, _: x + 0.5 * block.mix(x), True),
        (lambda block, x, _: x + block.mix(x) if x.sum() > 0 else x + x, False),
        (lambda block, x, _: x + (block.mix(x) if isinstance(x, torch.Tensor) else x), True),
        (lambda block, x, _: x + block.mix(x).flip(0), True),
        (lambda block, x, _: x + block.mix(x) / len(x), True),
        (without_gradient, False),
    ],
    ids=["a flag", "a scale", "a value", "a type", "another op", "a size", "no_grad"],
)
def test_a_block_is_fused_only_if_its_forward_can_be_followed(body, fused):
    report = optimized_twin(Block(body), randn(3, 16), True)
    assert ("add_rms_norm" in report.backends) == fused
    assert ("" in report.skipped) != fused
