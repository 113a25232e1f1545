"""A network of conv1d layers as one kernel: on Hopper, or else with its source run on the CPU."""

import copy

import emulator
import pytest
import torch
import torch.nn.functional as F
from sanitizer import assert_clean, each_tool
from support import DEVICE, randn
from torch import nn

from megawatt.graph.call import Call
from megawatt.graph.guard import Guard
from megawatt.graph.rewriter import Options
from megawatt.graph.rules import conv_chains, convolutions, fused
from megawatt.graph.sizes import Sizes
from megawatt.graph.trace import trace
from megawatt.harness.policy import Policy
from megawatt.measure.accuracy import OUTPUT_FACTOR, check_accuracy
from megawatt.ops.conv.sm90 import chain
from megawatt.runtime.device import is_hopper
from megawatt.runtime.targets import TARGETS


@pytest.fixture(autouse=True)
def _on_hopper(monkeypatch):
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        if is_hopper(randn(1)):
            yield
        elif DEVICE == "cpu" and emulator.IS_AVAILABLE:
            monkeypatch.setattr(conv_chains, "why_no_hopper", lambda _: None)
            for module in (conv_chains, chain):
                monkeypatch.setattr(module, "device_info", lambda _: TARGETS["sm_90"]._replace(sm_count=3))
            with emulator.emulating(seed=1):
                yield
        else:
            pytest.skip("needs a Hopper GPU, or g++ and no GPU")


def chains_in(model, *inputs):
    """Asserts that the fused model is accurate. Returns the number of layers in each chain, and those left alone."""
    model = model.to(DEVICE).eval()
    for x in model.parameters():
        x += 0.2 * torch.randn_like(x) if x.ndim == 1 else 0
    call, guard = Call(inputs, {}), Guard(model)
    traced = trace(model, call, guard, Sizes(call.sizes), "proved")
    program, _ = fused(traced.program, Options(frozenset(["resnet"])))
    found = program.compile()(*traced.held(guard), *call.inputs)
    plain, exact = model(*inputs), copy.deepcopy(model).double()(*(x.double() for x in inputs))
    for each in zip(found, *(x if isinstance(x, tuple) else [x] for x in (plain, exact)), strict=True):
        assert check_accuracy("output", *each, OUTPUT_FACTOR).ok
    lengths = [len(node.args[0].layers) for node in program.nodes if node.target is conv_chains._run]
    return lengths, sum(node.kind == convolutions.CONV1D for node in program.nodes)


@pytest.mark.parametrize(
    ("widths", "batch", "horizon", "actions"),
    [
        ((16, 32, 48), 1, 16, 2),
        ((24, 136), 2, 12, 7),
        ((8, 16, 24), 3, 4, 4),
        pytest.param((256, 512, 1024), 1, 16, 2, marks=pytest.mark.gpu),
        pytest.param((256, 512, 1024), 2, 16, 7, marks=pytest.mark.gpu),
        pytest.param((512, 1024, 2048), 1, 16, 14, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_a_policy_is_one_kernel(widths, batch, horizon, actions):
    lengths, alone = chains_in(Policy(widths, actions), randn(batch, horizon, actions), randn(1), randn(batch, 10))
    assert (len(lengths), alone) == (1, 0)


class Branches(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv1d(6, 6, 3, padding=1, bias=bool(at % 2)) for at in range(6))
        self.join, self.up = nn.Conv1d(12, 6, 2), nn.ConvTranspose1d(6, 5, 3, 3)
        self.norm, self.between = nn.GroupNorm(2, 6), between

    def forward(self, x, embedding):
        a = F.gelu(self.norm(self.convs[0](x) + embedding) * embedding + embedding)
        b = self.convs[2](self.convs[1](a)) + x
        c = self.convs[4](self.convs[3](self.between(b))) * embedding + embedding
        both = torch.cat((self.convs[5](c) + a, x), 1)
        return self.up(self.join(both)), both, a


@pytest.mark.parametrize(("between", "lengths"), [(lambda x: x, [8]), (torch.sin, [3, 5])], ids=["whole", "cut"])
def test_a_chain_gives_what_others_read_and_ends_at_any_other_op(between, lengths):
    assert chains_in(Branches(between), randn(2, 5, 6).mT, randn(2, 6, 1)) == (lengths, 0)


def test_too_many_positions_leave_each_layer_its_own_kernel():
    assert chains_in(Branches(lambda x: x), randn(1, 6, 40), randn(1, 6, 1)) == ([], 8)


@pytest.mark.gpu
@each_tool
def test_the_sanitizer_finds_nothing(tool):
    program = """
from megawatt.ops.conv.sm90.chain import run_chain
from megawatt.ops.conv.sm90.chain_plan import ChainLayer, ConvChain

layers = (
    ChainLayer((0,), None, 5, 1, 2, False, 4, 1e-5, True, False),
    ChainLayer((1, 1), 1, 3, 1, 1, False, 4, 1e-5, True, True),
    ChainLayer((2,), None, 4, 2, 1, True, 0, 0.0, False, True),
)
chain, tensors = ConvChain(2, ((7, 4), (140, 4), (140, 4), (9, 8)), layers, "mish"), [torch.randn(2, 7, 4).cuda()]
for shape, channels in (((140, 7, 5), 140), ((140, 280, 3), 140), ((140, 9, 4), 9)):
    tensors += [torch.randn(shape).cuda(), *(torch.randn(2, channels).cuda() for _ in range(8))]
assert all(y.isfinite().all() for y in run_chain(*tensors, chain))
"""
    assert_clean(tool, program)
