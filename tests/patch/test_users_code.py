"""The user's own Python runs as it would without optimize: its state, its branches, its effects and its hooks."""

import collections
import copy
import os
import types

import diffusers
import pytest
import torch
import torch.nn.functional as F
from denoisers import FAMILIES, assert_agree, ready, timestep, unet
from diffusers.models.attention_processor import AttnProcessor2_0
from support import DEVICE, randn
from tiny import (
    CALLS,
    SMALL,
    assert_near,
    assert_ran,
    assert_same_gradients,
    assert_same_steps,
    build,
    twins,
)
from torch import nn
from torch.nn.utils import parametrizations, prune
from transformers.models.llama import modeling_llama

import megawatt

WIDTH = SMALL["hidden_size"]
SCALE = 1.0
# On a GPU, modules this small would otherwise be left to PyTorch.
forced = pytest.mark.usefixtures("triton_forced")


def pair(make):
    stock = ready(make).train()
    return stock, megawatt.optimize(copy.deepcopy(stock))


def assert_same_passes(stock, ours, count=1, shape=(2, 3)):
    for _ in range(count):
        x, upstream, seed = randn(*shape, WIDTH), randn(*shape, WIDTH), int(torch.randint(1000, ()))
        results = []
        for model in (ours, stock):
            model.zero_grad()
            torch.manual_seed(seed)
            (out := model(given := x.clone().requires_grad_())).backward(upstream)
            results.append((out, given.grad))
        for each in zip(*results, strict=True):
            assert_near(*each, 1e-4)
        assert_same_gradients(ours, stock)


class Mlp(nn.Module):
    scale = 1.0

    def __init__(self, read=lambda self: 1.0):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = nn.Linear(WIDTH, 24), nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH)
        self.read, self.options, self.cfg = read, {"scale": 1.0}, types.SimpleNamespace(alpha=1.0)
        self.table, self.tensor = collections.UserDict(scale=1.0), torch.ones((), device=DEVICE)

    def forward(self, x):
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x)) * self.read(self)


class Block(nn.Module):
    def __init__(self, inner=None):
        super().__init__()
        self.inner, self.norm, self.last = inner or Mlp(), nn.LayerNorm(WIDTH), nn.Identity()

    def forward(self, x):
        return self.last(self.norm(x + self.inner(x)))


def _reading_a_module():
    settings = types.ModuleType("settings")
    settings.scale = 1.0
    return lambda self: settings.scale, lambda mlp, patch: patch.setattr(settings, "scale", 3.0)


STATES = {
    "a dict": (lambda self: self.options["scale"], lambda mlp, _: mlp.options.update(scale=3.0)),
    "a UserDict": (lambda self: self.table["scale"], lambda mlp, _: mlp.table.update(scale=3.0)),
    "a class attribute": (lambda self: self.scale, lambda _, patch: patch.setattr(Mlp, "scale", 3.0)),
    "a global": (lambda self: SCALE, lambda _, patch: patch.setitem(globals(), "SCALE", 3.0)),
    "a config": (lambda self: self.cfg.alpha, lambda mlp, _: setattr(mlp.cfg, "alpha", 3.0)),
    "a tensor's item": (lambda self: self.tensor.item(), lambda mlp, _: mlp.tensor.fill_(3)),
    "a module of settings": _reading_a_module(),
    "the environment": (
        lambda self: float(os.environ.get("MLP_SCALE", "1")),
        lambda _, patch: patch.setenv("MLP_SCALE", "3"),
    ),
}


@forced
@pytest.mark.parametrize("state", STATES)
def test_a_change_to_what_a_forward_reads_is_followed(state, monkeypatch):
    read, change = STATES[state]
    stock, ours = pair(lambda: Block(Mlp(read)))
    assert_same_passes(stock, ours, CALLS)
    assert_ran(ours)
    before = stock(x := randn(2, 3, WIDTH))
    for model in (stock, ours):
        change(model.inner, monkeypatch)
    assert not torch.allclose(stock(x), before)
    assert_same_passes(stock, ours, CALLS)
    assert megawatt.verify(ours, x).ok


class Swish(nn.Module):
    def __init__(self):
        super().__init__()
        self.beta = 1.0

    def forward(self, x):
        return x * torch.sigmoid(self.beta * x)


def test_an_activation_that_was_silu_follows_its_beta():
    stock = build(**SMALL)
    stock.model.layers[0].mlp.act_fn = Swish()
    ours = megawatt.optimize(copy.deepcopy(stock))
    assert_same_steps(stock, ours, CALLS)
    assert_ran(ours, "attention")
    for model in (stock, ours):
        model.model.layers[0].mlp.act_fn.beta = 10.0
    assert_same_steps(stock, ours, CALLS)


@forced
def test_a_norm_that_was_pruned_for_good_keeps_its_weight_and_bias_apart():
    stock, ours = pair(Block)
    assert_same_passes(stock, ours, CALLS)
    assert_ran(ours, "add_layer_norm")
    for model in (stock, ours):
        prune.remove(prune.l1_unstructured(model.norm, "weight", 0.3), "weight")
    assert_same_passes(stock, ours)


@forced
def test_a_weight_that_is_tied_to_another_one_than_before_is_followed():
    stock, ours = pair(lambda: Block(nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3)))))
    for other in (1, 2):
        for model in (stock, ours):
            model.inner[0].weight = model.inner[other].weight
        assert_same_passes(stock, ours, CALLS)
    assert_ran(ours, "add_layer_norm")


class Detaching(nn.Linear):
    def forward(self, x):
        hidden = F.linear(x, self.weight, self.bias).sin()
        return hidden * 2 + hidden.detach_()


@forced
def test_a_tensor_that_is_detached_in_place_passes_no_gradient():
    stock, ours = pair(lambda: Block(Detaching(WIDTH, WIDTH)))
    assert_same_passes(stock, ours, CALLS)
    assert_ran(ours)


class Scaling(AttnProcessor2_0):
    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        return super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask) * SCALE


class Collecting(AttnProcessor2_0):
    def __init__(self):
        self.outputs = []

    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        self.outputs.append(super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask))
        return self.outputs[-1]


def unets(processor):
    blocks = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("UpBlock2D",)}
    stock = ready(lambda: unet(block_out_channels=(8,), **blocks))
    stock.set_attn_processor(processor)
    return stock, megawatt.optimize(copy.deepcopy(stock))


@torch.no_grad()
def denoised(model, x, condition, steps):
    scheduler = diffusers.DDIMScheduler()
    scheduler.set_timesteps(steps, device=DEVICE)
    for t in scheduler.timesteps:
        x = scheduler.step(model(x, t, condition).sample, t, x).prev_sample
    return x


@torch.no_grad()
def test_a_processor_follows_the_global_that_it_multiplies_by(monkeypatch):
    (stock, ours), inputs = unets(Scaling()), (randn(1, 4, 2, 2), timestep(), randn(1, 3, 12))
    for _ in range(CALLS):
        assert_agree(ours(*inputs), before := stock(*inputs))
    assert_ran(ours, "group_norm")
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert not torch.allclose(stock(*inputs).sample, before.sample, atol=1e-2)
    assert_agree(ours(*inputs), stock(*inputs))


def test_a_sampler_follows_the_global_that_a_processor_multiplies_by(monkeypatch):
    (stock, ours), inputs = unets(Scaling()), (randn(1, 4, 2, 2), randn(1, 3, 12))
    sampler = megawatt.Sampler(ours, diffusers.DDIMScheduler(), steps=2)
    for scale in (1.0, 1.0, 5.0):
        monkeypatch.setitem(globals(), "SCALE", scale)
        assert_agree(sampler(*inputs), denoised(stock, *inputs, 2), 5 if DEVICE == "cpu" else 1)
    assert "called in each step" not in repr(sampler)


@pytest.mark.parametrize("loop", ["the user's", "Sampler's"])
def test_a_processor_collects_its_outputs_at_every_step(loop):
    (stock, ours), inputs = unets(Collecting()), (randn(1, 4, 2, 2), randn(1, 3, 12))
    denoised(stock, *inputs, 5)
    if loop == "Sampler's":
        megawatt.Sampler(ours, diffusers.DDIMScheduler(), steps=5)(*inputs)
    else:
        denoised(ours, *inputs, 5)
    found, expected = (next(iter(model.attn_processors.values())).outputs for model in (ours, stock))
    assert len(found) == 2 * 5
    assert_agree(found, expected, 5)
    assert_ran(ours, "group_norm")


class Skipping(Block):
    def forward(self, x):
        if torch.rand([]) < 0.5:
            return x * 1
        return self.norm(x + self.inner(x))


class Keeping(Block):
    def __init__(self):
        super().__init__()
        self.states = []

    def forward(self, x):
        hidden = self.norm(x + self.inner(x))
        self.states.append(hidden)
        return hidden


@forced
def test_a_block_that_is_skipped_at_random_takes_both_paths():
    stock, ours = pair(Skipping)
    x, skips = randn(2, 3, WIDTH), []
    for model in (ours, stock):
        torch.manual_seed(1)
        skips.append([torch.equal(model(x), x) for _ in range(20)])
    assert skips[0] == skips[1]
    assert set(skips[0]) == {True, False}
    assert_same_passes(stock, ours, CALLS)
    assert_ran(ours, "layer_norm")


@forced
def test_a_block_that_keeps_its_hidden_states_has_one_for_each_call():
    stock, ours = pair(Keeping)
    for calls in range(1, CALLS + 3):
        assert_same_passes(stock, ours)
        assert [type(x) for x in ours.states] == [torch.Tensor] * calls
    for each in zip(ours.states, stock.states, strict=True):
        assert_near(*each)
    assert_ran(ours, "layer_norm")


@forced
def test_relu_in_place_after_a_sum_and_a_norm_trains():
    stock, ours = pair(Block)
    outer = [nn.Sequential(copy.deepcopy(model), nn.ReLU(inplace=True)) for model in (stock, ours)]
    stock.last, ours.last = nn.ReLU(inplace=True), nn.ReLU(inplace=True)
    for models in (outer, (stock, ours)):
        assert_same_passes(*models, CALLS + 2)
        assert_ran(models[1], "add_layer_norm")


def test_a_model_built_after_rope_was_rebound_uses_the_new_function(monkeypatch):
    first = twins(**SMALL)
    assert_same_steps(*first, CALLS)
    assert_ran(first[1], "rope")
    original = modeling_llama.apply_rotary_pos_emb
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: original(q, k, cos, -sin))
    second = twins(**SMALL)
    assert_same_steps(*second, CALLS)
    assert_ran(second[1], "attention")
    assert_same_steps(*first)


def test_rebinding_the_forward_of_an_mlp_s_class_takes_effect(monkeypatch):
    stock, ours = twins(**SMALL)
    assert_same_steps(stock, ours, CALLS)
    assert_ran(ours, "attention")
    with monkeypatch.context() as patch:
        patch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: self.down_proj(self.up_proj(x).tanh()))
        assert_same_steps(stock, ours, CALLS)
        assert ours.model.layers[0].mlp.gate_proj.weight.grad is None
    assert_same_steps(stock, ours)


@torch.no_grad()
def test_a_denoiser_s_class_may_get_a_forward_without_its_signature(monkeypatch):
    stock = ready(unet)
    ours, original = megawatt.optimize(copy.deepcopy(stock)), type(stock).forward
    monkeypatch.setattr(type(stock), "forward", lambda *args, **kwargs: original(*args, **kwargs).sample * 2)
    args, kwargs = FAMILIES["sd15"][1]()
    assert_agree(ours(*args, **kwargs), stock(*args, **kwargs))


@forced
def test_a_hook_may_write_into_a_norm_s_output_through_data():
    stock, ours = twins(**SMALL)
    assert_same_steps(stock, ours)
    for model in (stock, ours):
        norm = model.model.layers[0].post_attention_layernorm
        norm.register_forward_hook(lambda _, args, out: out.data[..., :8].zero_().any() or None)
    assert_same_steps(stock, ours, CALLS)
    assert_ran(ours, "rms_norm", "gated_mlp")


@forced
def test_a_forward_that_catches_an_error_of_some_shapes_takes_the_branch_of_the_real_ones():
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.positions = nn.LayerNorm(WIDTH), nn.Parameter(torch.randn(3, WIDTH))

        def forward(self, x):
            try:
                return self.norm(x + self.positions)
            except RuntimeError:
                return self.norm(x)

    stock, ours = pair(Layer)
    for length in (3, 4):
        assert_same_passes(stock, ours, shape=(2, length))
    assert_ran(ours, "layer_norm")


def test_a_rebound_function_of_pytorch_is_applied_once(monkeypatch):
    (stock, ours), original = twins(**SMALL), F.linear
    assert_same_steps(stock, ours, CALLS)
    assert_ran(ours, "attention")
    monkeypatch.setattr(F, "linear", lambda *args: original(*args) * 1.5)
    assert_same_steps(stock, ours, CALLS)


def test_a_wrapper_of_the_forward_of_attention_s_class_runs_in_every_call(monkeypatch):
    stock, ours = twins(**SMALL)
    assert_same_steps(stock, ours, CALLS)
    original, callers = modeling_llama.LlamaAttention.forward, []

    def forward(self, *args, **kwargs):
        callers.append(self)
        out, weights = original(self, *args, **kwargs)
        return out / 2, weights

    monkeypatch.setattr(modeling_llama.LlamaAttention, "forward", forward)
    assert_same_steps(stock, ours, CALLS)
    assert callers == [model.model.layers[0].self_attn for model in (ours, stock)] * CALLS
    assert_ran(ours, "attention")


def test_a_head_whose_weight_changes_with_each_read_trains_as_stock():
    stock = build(**SMALL)
    parametrizations.spectral_norm(stock.lm_head)
    assert_same_steps(stock, megawatt.optimize(copy.deepcopy(stock)), 2)


RARE = {
    "input by name": lambda self, x: F.gelu(input=self.norm(x + x)) * x,
    "a SiLU of integers": lambda self, x: self.norm(x + (whole := x.long()) * torch.sigmoid(whole)),
    "a scale of 1 + a mask": lambda self, x: self.bare(x + x) * (1 + (self.norm.weight > 0)).float(),
    "the type of a size": lambda self, x: self.norm(x + x) * (1 + (type(x.shape[1]) is int)),
}


class Rare(Block):
    def __init__(self, function):
        super().__init__()
        self.bare, self.function = nn.LayerNorm(WIDTH, elementwise_affine=False), function

    def forward(self, x):
        return self.function(self, x + self.inner(x))


@forced
@pytest.mark.parametrize("name", RARE)
def test_code_that_only_resembles_a_rule_gives_stock_s_results(name):
    stock, ours = pair(lambda: Rare(RARE[name]))
    assert_same_passes(stock, ours)
    assert_ran(ours)


@forced
def test_a_setting_that_is_made_anew_and_alike_keeps_the_trace_and_is_still_followed():
    stock, ours = pair(lambda: Block(Mlp(STATES["a dict"][0])))
    assert_same_passes(stock, ours)
    (entries,) = map(list, ours.forward.traces.entries.values())
    ours.inner.options = {"scale": 1.0}
    assert_same_passes(stock, ours, 2)
    assert list(ours.forward.traces.entries.values()) == [entries]
    for model in (stock, ours):
        model.inner.options["scale"] = 3.0
    assert_same_passes(stock, ours)
