"""Modules of a user's own, which do what a trace could get wrong."""

import contextlib
import cProfile
import random
import sys
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from denoisers import assert_agree, reasons, twins
from support import DEVICE, randn
from torch import nn

import megawatt

SETTINGS = {"gain": 1.0}
ARRAY = np.ones(4, "f")


class Block(nn.Module):
    def __init__(self, after, **options):
        super().__init__()
        self.conv, self.norm, self.after = nn.Conv2d(8, 8, 3, padding=1, **options), nn.GroupNorm(2, 8), after
        self.statistics, self.calls, self.seen = nn.BatchNorm2d(8), 0, []

    def forward(self, x):
        return self.after(self, x, self.norm(self.conv(x))) * SETTINGS["gain"]


def assert_same_calls(stock, ours, count=2, shape=(2, 8, 3, 4)):
    for seed in range(count):
        x, results = randn(*shape) + seed, []
        for model in (ours, stock):
            random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
            given = x.clone()
            results.append([model(given), given, torch.rand(1, device=DEVICE), *model.buffers()])
        assert_agree(*results)
        assert results[0][0].stride() == results[1][0].stride()


def _adds_in_place(_, x, y):
    y += x
    y[:, :2] = 0
    return F.silu(y, inplace=True).mul_(2)


def _writes_through_a_view(_, x, y):
    y[:, :2].neg_()
    return y


def _counts(block, x, y):
    block.calls += 1
    return y * block.calls


def _without_gradients(_, x, y):
    with torch.no_grad():
        largest = y.amax()
    return y / largest


class _Reversed(torch.autograd.Function):
    forward, backward = staticmethod(lambda _, y: y * 1), staticmethod(lambda _, grad: -grad)


def _fills(_, x, y):
    out = torch.empty_like(y)
    out[..., ::2], out[..., 1::2] = x[..., ::2], y[..., 1::2]
    return out


RECORDED = {
    "filled in parts": _fills,
    "in place": _adds_in_place,
    "a view": lambda _, x, y: y.view(len(x), -1),
    "bits": lambda _, x, y: y.view(torch.bfloat16)[..., 1::2].float().clamp(-1e-3, 1e-3).sign(),
    "noise": lambda _, x, y: y + torch.randn_like(y) - torch.randn_like(y) + 0 * torch.rand(3, device=DEVICE).sum(),
    "constants": lambda _, x, y: y * torch.tensor([1.0, 2, 3, 4], device=DEVICE) + torch.arange(4, device=DEVICE),
    "twice": lambda block, x, y: F.mish(y) + y + block.conv(y) / 3,
    "by position": lambda _, x, y: F.silu(y * x[:, :1] + x[..., :1]),
    "by sample": lambda _, x, y: F.gelu(y * x[:, :1, :1, :1] + x[:1, :, :1, :1], approximate="tanh"),
    "reordered": lambda _, x, y: F.silu(y[[1, 0]]),
}
REFUSED = {
    "values in a tensor": lambda _, x, y: y if x.mean() > 0.5 else -y,
    "through index": lambda _, x, y: y + y[x > 0].sum(),
    "_local_scalar_dense": lambda _, x, y: y[:, : (x[0, :, 0, 0] > 1).sum() + 1].mean(1),
    "tolist": lambda _, x, y: y * x.flatten().tolist()[0],
    "another view": _writes_through_a_view,
    "writes into an argument": lambda _, x, y: y + x.mul_(2),
    "a part of the module": lambda block, x, y: block.statistics.train()(y),
    "sets an attribute": _counts,
    "changes the module": lambda block, x, y: block.seen.append(1) or y * len(block.seen),
    "uses rand": lambda _, x, y: y * random.random() * np.random.rand(),
    "an empty tensor": lambda _, x, y: y + (torch.empty_like(y) > 0) * 0,
    "gradients": _without_gradients,
    "uses _Reversed": lambda _, x, y: _Reversed.apply(y),
    "uses ARRAY": lambda _, x, y: y + torch.from_numpy(ARRAY).to(DEVICE),
    "uses _assert_async": lambda _, x, y: torch._assert_async(y.isfinite().all()) or y,
    "uses print": lambda _, x, y: print(end="") or y,
    "it calls torch.": lambda _, x, y: torch.manual_seed(5) and y,
}


@pytest.mark.parametrize("name", RECORDED)
def test_is_fused_and_still_the_same(name):
    stock, ours = twins(lambda: Block(RECORDED[name]))
    assert_same_calls(stock, ours)
    assert reasons(ours) == ""
    assert "group_norm" in megawatt.explain(ours).backends


@pytest.mark.parametrize("reason", REFUSED)
def test_runs_as_it_is_and_says_why(reason):
    stock, ours = twins(lambda: Block(REFUSED[reason]))
    assert_same_calls(stock, ours, 3)
    assert reason in reasons(ours)
    assert "group_norm" in megawatt.explain(ours).backends


@contextlib.contextmanager
def unseen():
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


BUFFERS = {
    "empty": lambda y: torch.empty(y.shape, device=y.device),
    "empty_like": torch.empty_like,
    "empty_permuted": lambda y: torch.empty_permuted(y.shape, (0, 1, 2, 3), device=y.device),
    "empty_strided": lambda y: torch.empty_strided(y.shape, y.stride(), device=y.device),
    "new": lambda y: y.new(y.shape),
    "new_empty": lambda y: y.new_empty(y.shape),
    "new_empty_strided": lambda y: y.new_empty_strided(y.shape, y.stride()),
}


@pytest.mark.parametrize("allocation", BUFFERS)
def test_a_buffer_that_an_extension_fills_unseen(allocation):
    def after(_, x, y):
        out = BUFFERS[allocation](y)
        with unseen():
            out.copy_(y.detach().cos())
        return out + y

    stock, ours = twins(lambda: Block(after))
    assert_same_calls(stock, ours, 3)
    assert "an empty tensor" in reasons(ours)


TARGETS = {"a result": lambda x, y: y, "an argument": lambda x, y: x, "a full buffer": lambda x, y: torch.ones_like(y)}


@pytest.mark.parametrize("home", ["theirs", types.ModuleType("theirs")], ids=["named", "module"])
@pytest.mark.parametrize("target", TARGETS)
@torch.no_grad()
def test_an_extension_is_stopped_before_it_writes(target, home, monkeypatch):
    kernel = torch._C._nn.silu_  # stands in for a function of pybind, which takes a minute to build
    monkeypatch.setattr(kernel, "__module__", home)

    def extension(*args):
        with unseen():
            kernel(*args)

    def after(_, x, y):
        extension(out := TARGETS[target](x, y))
        return out + y

    stock, ours = twins(lambda: Block(after))
    assert_same_calls(stock, ours, 3)
    assert "uses kernel, which cannot be guarded" in reasons(ours)
    assert sys.gettrace() is None


def test_a_profiler_of_python_outlives_a_trace():
    stock, ours = twins(lambda: Block(RECORDED["twice"]))
    with cProfile.Profile():
        hook = sys.getprofile()
        assert_same_calls(stock, ours)
        assert sys.getprofile() is hook
    assert reasons(ours) == ""


@pytest.mark.parametrize(
    "options", [{"padding_mode": "circular"}, {"groups": 4}, {"dilation": 1, "stride": 2}, {"bias": False}], ids=str
)
def test_any_conv2d(options):
    assert_same_calls(*twins(lambda: Block(lambda _, x, y: F.silu(y), **options)))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv1d(3, 8, 5, padding=2),
        lambda: nn.Conv1d(3, 8, 3, padding="same", dilation=2),
        lambda: nn.Conv1d(3, 8, 3, padding=1, padding_mode="reflect"),
        lambda: nn.ConvTranspose1d(3, 8, 4, 2, 1),
        lambda: nn.ConvTranspose1d(3, 8, 3, 2, output_padding=1),
        lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 8, 3)),
    ],
)
@pytest.mark.parametrize("trains", [False, True])
def test_any_conv1d(make, trains):
    stock, ours = twins(lambda: nn.Sequential(make(), nn.GroupNorm(4, 8), nn.Mish(), nn.Conv1d(8, 35, 2)))
    with torch.set_grad_enabled(trains):
        assert_same_calls(stock, ours, shape=(2, 3, 19))
    assert reasons(ours) == ""


def test_a_global_is_guarded(monkeypatch):
    stock, ours = twins(lambda: Block(RECORDED["twice"]))
    assert_same_calls(stock, ours, 1)
    monkeypatch.setitem(SETTINGS, "gain", 3.0)
    assert_same_calls(stock, ours, 1)
    monkeypatch.setitem(globals(), "SETTINGS", {"gain": -1.0})
    assert_same_calls(stock, ours, 1)


def test_a_result_that_was_new_is_not_the_input():
    _, ours = twins(lambda: Block(lambda _, x, y: x * 1))
    x = randn(2, 8, 3, 4)
    assert ours(x).data_ptr() != x.data_ptr()


def test_a_caller_who_never_repeats_stops_paying_for_traces():
    stock, ours = twins(lambda: nn.Sequential(nn.Conv1d(3, 4, 1), nn.GroupNorm(2, 4)))
    for length in range(2, 22):
        assert_same_calls(stock, ours, 1, (1, 3, length))
    assert "too often" in reasons(ours)


def test_a_bad_input_gets_the_stock_error():
    _, ours = twins(lambda: Block(RECORDED["twice"]))
    with pytest.raises(RuntimeError, match="to have 8 channels"):
        ours(randn(2, 5, 3, 4))
