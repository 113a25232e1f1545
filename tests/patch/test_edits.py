"""A model that is edited between calls, in random ways, keeps matching a stock model with the same edits.

EXAMPLES=N sets how many runs of edits there are, and FIRST_EXAMPLE the seed of the first.
"""

import collections
import copy
import functools
import os
import pickle
import random

import diffusers
import pytest
import tiny
import torch
from denoisers import assert_agree, ready, timestep, unet
from diffusers.models import activations, resnet
from support import DEVICE, randn
from torch import nn
from transformers.models.llama import modeling_llama

import megawatt
from megawatt.graph.guard import Guard

EXAMPLES = int(os.environ.get("EXAMPLES", 12 if DEVICE == "cuda" else 2))
FIRST = int(os.environ.get("FIRST_EXAMPLE", 0))
every_seed = pytest.mark.parametrize(
    "seed", [pytest.param(FIRST + at, marks=[pytest.mark.slow] * (at >= 4)) for at in range(EXAMPLES)]
)
GAIN = 1.0


def _closure():
    gain = 1.0

    def read():
        return gain

    def write(value):
        nonlocal gain
        gain = value

    return read, write


read_closure, write_closure = _closure()


class Activation(nn.Module):
    """A pure module, which is replayed for as long as nothing that it reads has changed."""

    shared = 1.0

    def __init__(self):
        super().__init__()
        self.beta, self.options, self.factors = 1.0, {"gain": 1.0}, [1.0, 1.0]
        self.shift = torch.zeros(1, device=DEVICE)

    def forward(self, x):
        gain = self.options["gain"] * self.factors[-1] * self.shared * GAIN * read_closure()
        return x * torch.sigmoid(self.beta * x) * gain + self.shift


class Mirrored(Activation):
    def forward(self, x):
        return -super().forward(-x)


class Wrapper(nn.Module):
    def __init__(self, inner, gain, log):
        super().__init__()
        self.inner, self.gain, self.log = inner, gain, log

    def forward(self, *args, **kwargs):
        out = self.inner(*args, **kwargs)
        if self.log is not None:
            self.log.append(("wrapper", out.detach().clone()))
        return out * self.gain


def logging_forward(module, log, gain, *args, **kwargs):
    out = type(module).forward(module, *args, **kwargs)
    log.append(("forward", out.detach().clone()))
    return out * gain


def hook(log, gain, module, args, out):
    log.append(("hook", out.detach().clone()))
    return out * gain


def pre_hook(log, gain, module, args):
    log.append(("pre hook", args[0].detach().clone()))
    return args[0] * gain, *args[1:]


class Twins:
    """A stock and an optimized model. All that an edit leaves in one can be pickled, and its log is copied with it."""

    def __init__(self, stock, monkeypatch, seed):
        stock.set_submodule(self.activation, Activation())
        stock.log = []
        self.models, self.monkeypatch = [stock, megawatt.optimize(copy.deepcopy(stock))], monkeypatch
        self.random, self.history, self.rebound = random.Random(seed), [], {}
        self.rows, self.length, self.calls = 2, 4, 0

    def each(self, path):
        """Returns the part in either twin, and looks through wrappers."""
        parts = self.models
        for name in filter(None, path.split(".")):
            parts = [getattr(part, name) for part in parts]
            while isinstance(parts[0], Wrapper):
                parts = [part.inner for part in parts]
        return parts

    def logged(self, path):
        return zip(self.each(path), (model.log for model in self.models), strict=True)

    def choose(self, options):
        self.history.append(chosen := self.random.choice(options))
        return chosen

    def edit(self, edit):
        self.history.append(edit.__name__)
        edit(self, self.random.uniform(1.5, 2) ** self.random.choice([-1, 1]))  # enough to change a token

    def check(self):
        self.calls += 1
        results = []
        for model in self.models:
            torch.manual_seed(self.calls)
            results.append(self.call(model))
        logs = [model.log for model in self.models]
        try:
            self.compare(results[1], results[0])
            assert [name for name, _ in logs[1]] == [name for name, _ in logs[0]]
            for (_, theirs), (_, ours) in zip(*logs, strict=True):
                assert_agree(ours, theirs, 5)
        except AssertionError as error:
            error.add_note(f"after {self.history}")
            raise
        for log in logs:
            log.clear()


def instance_attribute(twins, value):
    for part in twins.each(twins.activation):
        part.beta = 3 * value


def entry_of_a_dict(twins, value):
    for part in twins.each(twins.activation):
        part.options["gain"] = value


def entry_of_a_list(twins, value):
    for part in twins.each(twins.activation):
        part.factors[-1:] = [value] if value < 1 else [1.0, value]


def class_attribute(twins, value):
    twins.monkeypatch.setattr(Activation, "shared", value)


def global_variable(twins, value):
    twins.monkeypatch.setitem(globals(), "GAIN", value)


def closure_variable(twins, value):
    write_closure(value)


def tensor_in_place(twins, value):
    for part in twins.each(twins.activation):
        part.shift.fill_(value - 1)


def subclass(twins, value):
    for part in twins.each(twins.activation):
        part.__class__ = Mirrored if type(part) is Activation else Activation


def wrapper(twins, value):
    (parent, _, name), logs = twins.choose(twins.parts).rpartition("."), twins.choose([True, False])
    for owner, log in twins.logged(parent):
        part = getattr(owner, name)
        setattr(owner, name, part.inner if isinstance(part, Wrapper) else Wrapper(part, value, log if logs else None))


def instance_forward(twins, value):
    for part, log in twins.logged(twins.choose(twins.parts)):
        part.forward = functools.partial(logging_forward, part, log, value)


def forward_hook(twins, value):
    for part, log in twins.logged(twins.choose(twins.parts)):
        part.register_forward_hook(functools.partial(hook, log, value))


def forward_pre_hook(twins, value):
    for part, log in twins.logged(twins.choose(twins.parts)):
        part.register_forward_pre_hook(functools.partial(pre_hook, log, value))


def rebound_function(twins, value):
    owner, name = place = twins.choose(twins.functions)
    original = twins.rebound.setdefault(place, getattr(owner, name))
    twins.monkeypatch.setattr(owner, name, lambda *args, **kwargs: original(*args, **kwargs) * value)


def hooks_removed(twins, value):
    for part in (part for model in twins.models for part in model.modules()):
        part._forward_hooks.clear()
        part._forward_pre_hooks.clear()


def forwards_removed(twins, value):
    for part in (part for model in twins.models for part in model.modules()):
        if isinstance(part.forward, functools.partial):
            del part.forward


def wrappers_removed(twins, value):
    for parent, _, name in (path.rpartition(".") for path in twins.parts):
        for owner in twins.each(parent):
            if isinstance(part := getattr(owner, name), Wrapper):
                setattr(owner, name, part.inner)


def functions_restored(twins, value):
    for (owner, name), original in twins.rebound.items():
        twins.monkeypatch.setattr(owner, name, original)


def deep_copy(twins, value):
    twins.models = list(map(copy.deepcopy, twins.models))


def shallow_copy(twins, value):
    twins.models = list(map(copy.copy, twins.models))


def pickled(twins, value):
    twins.models = [pickle.loads(pickle.dumps(model)) for model in twins.models]


def train_or_eval(twins, value):
    for model in twins.models:
        model.train(not model.training)


def parameter_replaced(twins, value):
    """Replaces a weight. One that is registered anew comes last among its module's, as after `prune.remove`."""
    path, anew = twins.choose([*twins.alike, twins.norm]), twins.choose([True, False])
    for part in twins.each(path):
        weight = nn.Parameter(part.weight.detach() * value)
        if anew:
            del part.weight
        part.weight = weight


def parameter_tied(twins, value):
    first, second = twins.random.sample(twins.alike, 2)
    for one, other in zip(twins.each(first), twins.each(second), strict=True):
        one.weight = other.weight


def new_sizes(twins, value):
    """Changes the input's shape. With two tokens, the gradients of q and k would be nothing but rounding."""
    twins.rows, twins.length = twins.choose([(1, 3), (1, 4), (2, 3), (2, 6), (3, 3)])


EDITS = [
    instance_attribute, entry_of_a_dict, entry_of_a_list, class_attribute, global_variable, closure_variable,
    tensor_in_place, subclass, wrapper, instance_forward, forward_hook, forward_pre_hook, rebound_function, deep_copy,
    shallow_copy, pickled, train_or_eval, parameter_replaced, parameter_tied, new_sizes,
]  # fmt: skip
UNDOINGS = {
    wrapper: wrappers_removed,
    instance_forward: forwards_removed,
    forward_hook: hooks_removed,
    forward_pre_hook: hooks_removed,
    rebound_function: functions_restored,
}


def run(twins, seed):
    """Makes half of the edits and checks after each. An even seed and the next share a shuffle, so the two make all."""
    edits = random.Random(seed // 2).sample(EDITS, len(EDITS))[seed % 2 :: 2]
    for _ in range(4):  # launch plans are recorded on later calls
        twins.check()
    twins.assert_ours_ran()
    pending = collections.deque()
    for edit in edits:
        twins.edit(edit)
        twins.check()
        if edit in UNDOINGS:
            pending.append(UNDOINGS[edit])
        # Hooks that stayed for good would keep all later edits from meeting a replay.
        while pending and twins.random.random() < 0.7:
            twins.edit(pending.popleft())
            twins.check()
        for _ in range(twins.repeats):
            twins.check()


class Llama(Twins):
    activation, norm = "model.layers.0.mlp.act_fn", "model.layers.0.post_attention_layernorm"
    alike = tuple(f"model.layers.0.self_attn.{name}_proj" for name in "qkvo")
    parts = (activation, norm, *alike[::3], "model.layers.0.mlp", "model.layers.0", "model.norm")
    functions = (
        (modeling_llama, "rotate_half"),
        (modeling_llama.LlamaMLP, "forward"),
        (modeling_llama.LlamaRMSNorm, "forward"),
        (nn.functional, "linear"),
    )
    repeats = 3 if DEVICE == "cuda" else 0

    def __init__(self, monkeypatch, seed):
        stock = tiny.build(num_hidden_layers=1, hidden_size=16, num_attention_heads=1)
        super().__init__(stock, monkeypatch, seed)


class Training(Llama):
    def call(self, model):
        model.zero_grad()
        output = model(**tiny.batch(self.rows, self.length, self.calls))
        output.loss.backward()
        return output

    def compare(self, ours, theirs):
        tiny.assert_near(ours.loss, theirs.loss)
        tiny.assert_near(ours.logits, theirs.logits)
        tiny.assert_same_gradients(*self.models[::-1])

    def assert_ours_ran(self):
        backends = megawatt.explain(self.models[1]).backends
        assert backends["attention"] == backends["add_rms_norm"] == ["triton"]


class Generating(Llama):
    def call(self, model):
        prompt = tiny.tokens(self.rows, self.length, self.calls)
        return model.generate(prompt, max_new_tokens=3, min_new_tokens=3)

    def compare(self, ours, theirs):
        assert torch.equal(ours, theirs)

    def assert_ours_ran(self):
        report = megawatt.explain(self.models[1])
        assert "decode" in report.backends
        assert "stock loop" not in str(report)


class Denoising(Twins):
    block = "down_blocks.0.attentions.0.transformer_blocks.0"
    activation, norm = "down_blocks.0.resnets.0.nonlinearity", f"{block}.norm1"
    alike = (f"{block}.attn1.to_q", f"{block}.attn1.to_k", f"{block}.attn1.to_v", f"{block}.attn2.to_q")
    parts = (activation, norm, alike[2], f"{block}.ff", "down_blocks.0.resnets.0", "conv_norm_out", "conv_out")
    functions = ((resnet.ResnetBlock2D, "forward"), (activations.GEGLU, "gelu"), (nn.functional, "silu"))
    repeats = Llama.repeats

    def __init__(self, monkeypatch, seed):
        blocks = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("UpBlock2D",)}
        stock = ready(functools.partial(unet, block_out_channels=(8,), **blocks))
        del stock.up_blocks[0]  # more of the same parts, which cost the interpreter seconds
        super().__init__(stock, monkeypatch, seed)
        self.rows, self.length = 1, 2

    @torch.no_grad()
    def call(self, model):
        return model(randn(self.rows, 4, 2, self.length), timestep(self.calls), randn(self.rows, 3, 12)).sample

    def compare(self, ours, theirs):
        assert_agree(ours, theirs, 5 if DEVICE == "cpu" else 1)

    def assert_ours_ran(self):
        report = megawatt.explain(self.models[1])
        assert "group_norm" in report.backends
        assert "as a whole" not in str(report)


class Sampling(Denoising):
    sampler = None

    @torch.no_grad()
    def call(self, model):
        x, condition, scheduler = (
            randn(self.rows, 4, 2, self.length),
            randn(self.rows, 3, 12),
            diffusers.DDIMScheduler(),
        )
        if model is self.models[1]:
            if self.sampler is None or self.sampler.model is not model:
                self.sampler = megawatt.Sampler(model, scheduler, steps=2)
            return self.sampler(x, condition)
        scheduler.set_timesteps(2, device=DEVICE)
        for t in scheduler.timesteps:
            x = scheduler.step(model(x, t, condition).sample, t, x).prev_sample
        return x

    def assert_ours_ran(self):
        assert "called in each step" not in repr(self.sampler)


@pytest.fixture(autouse=True)
def _global_state(monkeypatch):
    monkeypatch.setattr(read_closure.__closure__[0], "cell_contents", 1.0)


@every_seed
def test_training_follows_every_edit(seed, monkeypatch):
    run(Training(monkeypatch, seed), seed)


@every_seed
def test_generate_follows_every_edit(seed, monkeypatch):
    run(Generating(monkeypatch, seed), seed)


@every_seed
@pytest.mark.parametrize("kind", [Denoising, Sampling])
def test_a_denoiser_follows_every_edit(kind, seed, monkeypatch):
    run(kind(monkeypatch, seed), seed)


def test_a_guard_sees_the_edits_that_leave_a_dicts_version_alone():
    module = nn.Module()
    module.factors, module.order = [1.0, 2.0], collections.OrderedDict(a=1, b=2)
    guard = Guard(module)
    guard.add_code(compile("factors, order", "", "eval"), {})
    module.factors = [1.0, 2.0]
    assert guard.holds()
    module.factors[0] = 3.0
    assert not guard.holds()
    module.factors[0] = 1.0
    assert guard.holds()
    module.order.move_to_end("a")
    assert not guard.holds()
