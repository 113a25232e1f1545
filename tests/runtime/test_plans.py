"""A replayed call gives what a plain one does, bit for bit."""

import copy

import pytest
import torch
from support import DEVICE, SPECS, randn
from torch import nn

import megawatt
from megawatt import ops
from megawatt.harness.check import outputs_of
from megawatt.runtime.device import is_hopper
from megawatt.runtime.replay import cache as plans
from megawatt.runtime.replay.plan import LaunchPlan

BF16 = torch.bfloat16
BACKENDS = ["triton", *["sm90", "vendor"] * is_hopper(randn(1))]


@pytest.fixture
def replays(monkeypatch):
    seen, replay = [], LaunchPlan.replay
    monkeypatch.setattr(LaunchPlan, "replay", lambda plan, tensors: seen.append(plan) or replay(plan, tensors))
    return seen


def forward_backward(function, leaves, seed):
    torch.manual_seed(seed)
    outputs = outputs_of(function())
    return [*outputs, *torch.autograd.grad(outputs, leaves, [torch.randn_like(x) for x in outputs], allow_unused=True)]


def assert_replays_match(function, leaves, rounds=4):
    for seed in range(rounds):
        with torch.no_grad():
            for leaf in leaves:
                leaf.data = leaf * 0.9  # new values, at a new address
        found = forward_backward(function, leaves, seed)
        if seed >= 2:
            with plans.paused.set_to(True):
                torch.testing.assert_close(found, forward_backward(function, leaves, seed), rtol=0, atol=0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
@pytest.mark.usefixtures("repeatable")
def test_a_replayed_op_matches_a_plain_call(spec, backend, replays):
    inputs = (spec.large_samples if DEVICE == "cuda" else spec.samples)[0].inputs(BF16, DEVICE)
    leaves = [x for x in inputs.values() if isinstance(x, torch.Tensor) and x.requires_grad]
    try:
        with megawatt.use_backend(backend, ops=spec.name):
            assert_replays_match(lambda: spec.op(**inputs), leaves)
    except megawatt.Unsupported:
        assert backend != "triton"
        pytest.skip("the op has no such backend")
    if spec.name == "token_logprobs":  # whose token count seldom repeats
        assert not replays
        return
    # The vendor may be PyTorch's own op, and labels on the host are read in both directions.
    assert replays or backend == "vendor" or (spec.name, DEVICE) == ("cross_entropy", "cpu")


@pytest.mark.usefixtures("triton_forced")
def test_inputs_that_shared_memory_in_the_recording_need_not_later(replays):
    for _ in range(3):
        ops.swiglu(*randn(2, 4, 64).unbind())
    gate, up = randn(4, 64), randn(4, 64)
    torch.testing.assert_close(ops.swiglu(gate, up), nn.functional.silu(gate) * up)
    assert len(replays) == 1


@pytest.mark.parametrize("outside", ["value", "tensor"])
def test_a_launcher_that_looks_outside_its_layouts_is_not_replayed(outside, replays):
    state = [randn(3)]
    run = plans.planned(lambda x: (x * (x.sum().item() if outside == "value" else state[0]),))
    for _ in range(5):
        x, state[0] = randn(3), randn(3)
        torch.testing.assert_close(run(x)[0], x * (x.sum() if outside == "value" else state[0]))
    assert replays == []


def encoder_layer(**options):
    layer = nn.TransformerEncoderLayer(64, 1, 144, 0.1, "gelu", batch_first=True, device=DEVICE, dtype=BF16, **options)
    return megawatt.optimize(layer)


@pytest.mark.parametrize("backend", BACKENDS[:2])
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.usefixtures("repeatable")
def test_a_block_becomes_one_node(backend, norm_first):
    layer, x = encoder_layer(norm_first=norm_first), randn(2, 9, 64, dtype=BF16, grad=True)
    padding = torch.arange(9, device=DEVICE).expand(2, 9) > 6 if backend == "triton" else None
    layer.linear1.bias.requires_grad_(False)
    with megawatt.use_backend("triton"), megawatt.use_backend(backend, ops=["qkv", "attention", "linear", "mlp"]):
        leaves = [x, *(p for p in layer.parameters() if p.requires_grad)]
        assert_replays_match(lambda: layer(x, src_key_padding_mask=padding), leaves)
        other = megawatt.optimize(megawatt.restore(copy.deepcopy(layer)))
        assert "Region" in other(x, src_key_padding_mask=padding).grad_fn.name()
    assert megawatt.explain(other).backends["attention"] == [backend]


@pytest.mark.usefixtures("triton_forced")
def test_a_block_follows_its_settings_and_hooks():
    layer, x, seen = encoder_layer().eval(), randn(1, 5, 64, dtype=BF16), []
    layer.linear2.weight.register_hook(lambda grad: seen.append(grad))
    for _ in range(4):
        before = layer(x)
    assert "Region" in before.grad_fn.name()
    assert seen == []  # the recording's own backward reaches no parameter
    layer.norm2.eps = 3.0
    assert layer(x).std() < 0.6 * before.std()
    layer.norm2.eps = 1e-5
    layer.self_attn.register_forward_hook(lambda *_: seen.append("called"))
    assert torch.equal(layer(x), before)
    assert seen == ["called"]


def test_on_the_reference_a_block_keeps_its_second_derivative():
    layer, x = encoder_layer(), randn(1, 5, 64, dtype=BF16, grad=True)
    with megawatt.use_backend("reference"):
        for _ in range(4):
            out = layer(x)
    (grad,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
    assert grad.requires_grad


@pytest.mark.usefixtures("triton_forced")
def test_a_block_differentiates_twice_but_not_to_second_order():
    layer, x = encoder_layer(), randn(1, 5, 64, dtype=BF16, grad=True)
    for _ in range(3):
        out = layer(x)
    total = out.mul_(randn(1, 5, 64)).sum(1).sum()
    first, second = (torch.autograd.grad(total, x, retain_graph=True)[0] for _ in range(2))
    assert first.abs().sum() > 0
    assert torch.equal(first, second)
    with pytest.raises(RuntimeError, match="block kernel has no second derivative"):
        torch.autograd.grad(total, x, create_graph=True)


def test_a_plan_in_use_outlasts_many_shapes_that_come_once(monkeypatch):
    monkeypatch.setattr(plans, "_MAX_KEYS", 4)
    plans.forget()
    plans.store("used", used := object())
    plans.store("unused", object())
    for shape in range(20):
        plans.look_up(shape)
        assert plans.look_up("used") == (used, False)
    assert plans.look_up("unused") == (None, False)


@pytest.mark.gpu
def test_a_call_on_another_gpu_than_the_current_one_is_replayed(replays, monkeypatch):
    last = torch.cuda.device_count() - 1
    if not last:  # the only GPU seems not to be current, except within torch.cuda.device
        depth, enter, leave = [], torch.cuda.device.__enter__, torch.cuda.device.__exit__
        monkeypatch.setattr(torch.cuda.device, "__enter__", lambda self: depth.append(enter(self)))
        monkeypatch.setattr(torch.cuda.device, "__exit__", lambda *given: depth.pop() or leave(*given))
        monkeypatch.setattr(plans.private, "current_device", lambda: 0 if depth else 1)
    x = torch.randn(4, 64, device=f"cuda:{last}", requires_grad=True)
    with megawatt.use_backend("triton"):
        assert_replays_match(lambda: ops.rms_norm(x), [x])
    assert replays
    assert torch.cuda.current_device() == 0
