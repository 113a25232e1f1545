"""The accuracy check catches wrong kernels."""

import dataclasses

import pytest
import torch
import triton
import triton.language as tl
from support import DEVICE, SPECS

from megawatt.cli import main
from megawatt.harness.check import check_case
from megawatt.measure.accuracy import check_accuracy
from megawatt.ops.softmax import kernel

SOFTMAX = SPECS["softmax"]
ODD_WIDTH = next(case for case in SOFTMAX.samples if case.name == "37 x 1001")


@triton.jit
def _unmasked_softmax_kernel(
    y_ptr, x_ptr, stride_x, count, width, WIDE: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.arange(0, COLS)[None, :]
    mask = (rows < count) & (cols < width)
    exp = tl.exp(tl.load(x_ptr + rows * stride_x + cols, mask, 0.0).to(tl.float32))
    tl.store(y_ptr + rows * width + cols, exp / tl.sum(exp, 1, keep_dims=True), mask)


def test_a_wrong_kernel_is_caught(monkeypatch, capsys):
    assert not check_case(SOFTMAX, ODD_WIDTH, "triton", torch.float32, DEVICE).failures
    monkeypatch.setattr(kernel, "softmax_forward_kernel", _unmasked_softmax_kernel)
    assert "output 0" in [e.name for e in check_case(SOFTMAX, ODD_WIDTH, "triton", torch.float32, DEVICE).failures]
    assert main(["check", "softmax"]) == 1
    assert "FAILED" in capsys.readouterr().out


def test_a_wrong_gradient_is_caught():
    def softmax(x):
        y = SOFTMAX.op(x)
        y.register_hook(lambda grad: grad * 1.03)
        return y

    outcome = check_case(dataclasses.replace(SOFTMAX, op=softmax), ODD_WIDTH, "triton", torch.bfloat16, DEVICE)
    assert [error.name for error in outcome.failures] == ["dx"]


@pytest.mark.parametrize("last", [1.5, 9.0, torch.nan, torch.inf])
def test_the_accuracy_rule_is_the_same_in_chunks(last, monkeypatch):
    exact = torch.linspace(1, 1.5, 1000, dtype=torch.float64).index_fill(0, torch.tensor([3]), -torch.inf)
    arguments = "y", exact.bfloat16().index_fill(0, torch.tensor([999]), last), exact.bfloat16(), exact, 2
    whole = check_accuracy(*arguments)
    monkeypatch.setattr("megawatt.measure.accuracy._CHUNK", 64)
    assert check_accuracy(*arguments)[1:] == pytest.approx(whole[1:], nan_ok=True)
    assert whole.ok == (last == 1.5)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda x: x.index_fill(0, torch.tensor([7]), 0.5),
        lambda x: x.index_fill(0, torch.tensor([7]), torch.nan),
        lambda x: x.float(),
        lambda x: x[None],
        lambda x: None,
    ],
    ids=["one element", "nan", "dtype", "shape", "missing"],
)
def test_the_accuracy_rule_catches_a_corrupt_result(corrupt):
    exact = torch.linspace(1, 2, 100_000, dtype=torch.float64)
    assert check_accuracy("y", exact.bfloat16(), exact.bfloat16(), exact, 2).ok
    assert not check_accuracy("y", corrupt(exact.bfloat16()), exact.bfloat16(), exact, 2).ok
