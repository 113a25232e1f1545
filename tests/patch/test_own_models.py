"""Whole models that no library of ours knows, against stock: timm's, torchvision's, and some written by hand."""

import copy
import gc
import pickle
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from own_models import (
    VOCAB,
    WIDTH,
    CausalAttention,
    Dit,
    MetaLlama,
    NanoBlock,
    NanoGpt,
    assert_same_step,
    dit_inputs,
    ids,
    ops_of,
    ready,
    results_of,
    with_stock,
)
from remote_code import from_remote_code
from support import COMPILER, DEVICE, randn, slow_on_a_gpu
from tiny import assert_near
from torch import nn
from torch.utils.checkpoint import checkpoint

import megawatt
from megawatt.harness import own_models
from megawatt.measure.accuracy import GRADIENT_FACTOR, check_accuracy
from megawatt.patch import floor
from megawatt.patch.base import ForwardPatch
from megawatt.patch.own import traced
from megawatt.runtime.backend_log import BackendLog
from megawatt.runtime.replay.region import MegawattRegion

VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2}
SWIN = {"img_size": 16, "patch_size": 2, "window_size": 4, "embed_dim": 16, "depths": (2, 1), "num_heads": (1, 2)}
BLOCK = {"attention", "qkv", "mlp", "add_layer_norm"}
LLAMA = {"attention", "qkv", "rope", "gated_mlp", "add_rms_norm", "linear_cross_entropy"}


def of_timm(name, **options):
    return lambda: pytest.importorskip("timm").create_model(name, num_classes=5, drop_path_rate=0.5, **options)


def of_torchvision():
    return pytest.importorskip("torchvision").models.VisionTransformer(32, 8, 2, 2, 32, 64, num_classes=5)


def on_images(size=32):
    return lambda model: model(randn(3, 3, size, size).to(next(model.parameters()).dtype))


def with_targets(model):
    return model(ids(), ids())


def with_loss_outside(model):
    tokens = ids()
    return F.cross_entropy(model(tokens)[:, :-1].reshape(-1, VOCAB), tokens[:, 1:].flatten())


MODELS = {
    "nanogpt": (NanoGpt, with_targets, BLOCK | {"linear_cross_entropy"}),
    "nanogpt written out": (lambda: NanoGpt(flash=False), with_targets, BLOCK | {"linear_cross_entropy"}),
    "meta": (MetaLlama, with_loss_outside, LLAMA),
    "dit": (Dit, lambda model: model(*dit_inputs()), BLOCK),
    "benchmark's gpt": (lambda: own_models.Gpt(2, WIDTH, 2, VOCAB), with_targets, BLOCK | {"linear_cross_entropy"}),
    "benchmark's llama": (lambda: own_models.Llama(2, WIDTH, 2, 1, VOCAB), with_loss_outside, LLAMA),
    "vit": (of_timm("vit_base_patch16_224", **VIT), on_images(), BLOCK),
    "deit": (of_timm("deit_tiny_distilled_patch16_224", **VIT), on_images(), BLOCK),
    "deit3": (of_timm("deit3_small_patch16_224", **VIT | {"init_values": 0.5}), on_images(), BLOCK),
    "eva": (of_timm("eva02_tiny_patch14_224", **VIT), on_images(), BLOCK - {"mlp"} | {"rope", "gated_mlp"}),
    "swin": (of_timm("swin_tiny_patch4_window7_224", **SWIN), on_images(16), BLOCK),
    "convnext": (of_timm("convnext_tiny", depths=(1, 1, 2, 1), dims=(16,) * 4), on_images(64), {"mlp", "layer_norm"}),
    "torchvision": (of_torchvision, on_images(), BLOCK),
}


@pytest.mark.usefixtures("reference_ops")
@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_one_trace_and_equals_stock_with_the_same_draws(name):
    make, call, ops = MODELS[name]
    ours, stock = with_stock(make)
    for seed in range(2):
        assert_same_step(ours, stock, call, seed=seed)
    assert ops <= ops_of(ours)
    assert megawatt.explain(ours).patched[""] == "own"
    assert not megawatt.explain(ours).fallbacks
    with torch.no_grad():
        assert_same_step(ours.eval(), stock.eval(), call)


@pytest.mark.usefixtures("triton_forced")
@pytest.mark.parametrize(
    "name",
    [
        "nanogpt",
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in ("nanogpt written out", "meta", "dit", "deit3", "eva", "swin")
        ),
    ],
)
def test_under_autocast_replayed_steps_are_as_accurate_as_stock(name, monkeypatch):
    make, call, _ = MODELS[name]
    (ours, stock), replays, backward = with_stock(make), [], MegawattRegion.backward
    monkeypatch.setattr(MegawattRegion, "backward", lambda *given: replays.append(1) or backward(*given))
    mixed = torch.autocast(DEVICE, torch.bfloat16)(call)
    for seed in range(6 if DEVICE == "cuda" else 4):
        runs = (results_of(*each, seed)[1] for each in ((ours, mixed), (stock, mixed), (stock, call)))
        grads = [torch.cat([x.flatten() for x in each if x is not None]) for each in runs]
        assert check_accuracy("gradients", *grads, GRADIENT_FACTOR).ok
    assert replays


@pytest.mark.usefixtures("reference_ops")
@pytest.mark.parametrize("make", [NanoGpt, lambda: NanoGpt(False), MetaLlama], ids=["sdpa", "mask", "rope"])
def test_ever_new_lengths_end_in_one_trace(make, traced):
    ours, stock = with_stock(make)
    for length in (5, 6, 7, 8, 9, 30, 64):
        traced.clear()
        call = (
            (lambda m, n=length: m(ids(3, n))) if make is MetaLlama else (lambda m, n=length: m(ids(3, n), ids(3, n)))
        )
        assert_same_step(ours, stock, call)
        assert bool(traced) == (length <= 8)
    assert not megawatt.explain(ours).fallbacks
    with pytest.raises((AssertionError, RuntimeError)):
        ours(ids(3, 65), ids(3, 65)) if make is not MetaLlama else ours(ids(3, 65))


@pytest.mark.usefixtures("reference_ops")
def test_code_that_needs_fixed_sizes_gets_them_for_a_shape_that_returns(traced):
    ours, stock = with_stock(Dit)
    inputs = [randn(9, 4, 8, 8), randn(9), torch.arange(9, device=DEVICE)]
    for batch in (2, 3, 5, 7, 7, 7):
        traced.clear()
        assert_same_step(ours, stock, lambda model, n=batch: model(*(x[:n] for x in inputs)))
    assert not traced
    assert len(ours.forward._fixed) == 4


@pytest.mark.usefixtures("reference_ops")
@torch.no_grad()
def test_a_cache_that_the_model_writes_holds_what_stocks_does():
    (ours, stock), tokens = with_stock(lambda: MetaLlama(caches=True)), ids(2, 9)
    for start, end in ((0, 5), (5, 6), (6, 9)):
        assert_near(*(model.eval()(tokens[:, start:end], start) for model in (ours, stock)), 4e-3)
    assert_near(*(model.layers[1].attention.cache for model in (ours, stock)), 4e-3)
    assert {"gated_mlp", "rms_norm"} <= ops_of(ours)


class CountingAttention(CausalAttention):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


class KeepingAttention(CausalAttention):
    def forward(self, x):
        self.last = super().forward(x)
        return self.last


class SkippingBlock(NanoBlock):
    def forward(self, x):
        return x if random.random() < 0.5 else super().forward(x)


@pytest.mark.usefixtures("reference_ops")
@pytest.mark.parametrize(
    "parts", [{"attention": CountingAttention}, {"attention": KeepingAttention}, {"block": SkippingBlock}], ids=str
)
def test_effects_happen_in_every_call_and_the_functions_around_them_are_still_ours(parts):
    ours, stock = with_stock(lambda: NanoGpt(**parts))
    for seed in range(4):
        assert_same_step(ours, stock, lambda model, seed=seed: random.seed(seed) or with_targets(model), seed=seed)
        for mine, theirs in zip(ours.body.h, stock.body.h, strict=True):
            assert getattr(mine.attn, "calls", 0) == getattr(theirs.attn, "calls", 0)
            assert_near(*(getattr(each.attn, "last", torch.ones(1)) for each in (mine, theirs)), 4e-3)
    assert {"attention", "mlp", "linear_cross_entropy"} <= ops_of(ours)


class CachingAttention(CausalAttention):
    length = 0

    def forward(self, x):
        if x.shape[1] != self.length:
            self.length, self.ramp = x.shape[1], torch.linspace(1, 2, x.shape[1], device=x.device)[:, None]
        return super().forward(x * self.ramp)


@pytest.mark.usefixtures("reference_ops")
def test_a_table_that_is_made_for_each_new_length_does_not_stop_the_trace(traced):
    ours, stock = with_stock(lambda: NanoGpt(attention=CachingAttention))
    for length in (5, 5, 5, 9, 9, 9, 5, 5, 5):
        traced.clear()
        assert_same_step(ours, stock, lambda model, n=length: model(ids(2, n), ids(2, n)))
        assert ours.body.h[1].attn.length == length
    assert not traced
    assert ours.forward.has_run


@pytest.mark.usefixtures("reference_ops")
def test_edits_between_calls_are_followed():
    models, seen = with_stock(lambda: NanoGpt(flash=False)), []
    edits = (
        lambda model: model.body.h[0].attn.allowed.data.fill_(1),
        lambda model: setattr(model.body.h[1].attn, "flash", True),
        lambda model: model.body.h[0].mlp[0].requires_grad_(False),
        lambda model: model.body.h[1].mlp[1].register_forward_hook(lambda _, __, out: seen.append(1) or out * 2),
        lambda model: model.lm_head.register_forward_hook(lambda _, __, out: out + out.mean()),
        lambda model: model.body.h.append(copy.deepcopy(model.body.h[0])),
    )
    for edit in (lambda _: None, *edits):
        for model in models:
            edit(model)
        assert_same_step(*models, with_targets)
    assert len(seen) == 6


class CheckpointedBlock(NanoBlock):
    is_reentrant = False

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=self.is_reentrant)


@pytest.mark.usefixtures("reference_ops")
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_the_users_checkpoints_recompute_with_the_same_dropout(is_reentrant, monkeypatch):
    monkeypatch.setattr(CheckpointedBlock, "is_reentrant", is_reentrant)
    models = with_stock(lambda: NanoGpt(flash=False, block=CheckpointedBlock))
    for length in range(3, 9):
        for model in models:
            model.body.h[0].mlp[3].p = 0.5 * is_reentrant  # which then keeps stock's stream too
            model.zero_grad()
            torch.manual_seed(length)
            sum(model(ids(2, n), ids(2, n))[1] for n in (length, length + 9, length)).backward()
        assert_near(*(torch.cat([x.grad.flatten() for x in model.parameters()]) for model in models), 4e-3)
    assert {"attention", "mlp", "linear_cross_entropy"} <= ops_of(models[0])


@slow_on_a_gpu
@pytest.mark.usefixtures("reference_ops")
@pytest.mark.parametrize("what", ["model", "block"])
def test_the_users_compile_gives_the_same_step(what):
    torch.compiler.reset()
    ours, stock = with_stock(NanoGpt)
    (ours if what == "model" else ours.body.h[0]).compile(backend=COMPILER, fullgraph=True)
    assert_same_step(ours, stock, with_targets)
    assert ("linear_cross_entropy" in ops_of(ours)) == (what == "block")


@pytest.mark.usefixtures("reference_ops")
def test_a_model_with_remote_code_trains_and_generates_as_stock(tmp_path):
    stock = from_remote_code(tmp_path).to(DEVICE).train()
    ours, tokens = megawatt.optimize(copy.deepcopy(stock)), ids(2, 9)
    mask = torch.arange(9, device=DEVICE) < torch.tensor([[9], [6]], device=DEVICE)
    assert_same_step(ours, stock, lambda model: model(tokens, attention_mask=mask.long(), labels=tokens))
    assert {"attention", "rope", "gated_mlp", "add_rms_norm", "linear_cross_entropy"} <= ops_of(ours)
    texts = (model.eval().generate(tokens[:1], max_new_tokens=4, use_cache=False) for model in (ours, stock))
    assert torch.equal(*texts)


@pytest.mark.usefixtures("reference_ops")
def test_copies_run_alone_and_restore_frees_everything():
    ours, stock = with_stock(NanoGpt)
    with_targets(ours)
    for other in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_same_step(other, stock, with_targets)
        assert other.forward.module is other
    assert megawatt.verify(ours, ids(), ids()).ok
    megawatt.restore(ours)
    assert not any("forward" in vars(part) for part in ours.modules())
    weight = weakref.ref(ours.lm_head.weight)
    del ours
    gc.collect()
    assert weight() is None


@pytest.mark.usefixtures("reference_ops")
@pytest.mark.parametrize(
    ("skip", "absent"), [("attention", "attention"), ("loss", "linear_cross_entropy"), ("own", "attention")]
)
def test_a_skipped_pattern_stays_stock(skip, absent):
    ours, stock = with_stock(NanoGpt, skip=skip)
    assert_same_step(ours, stock, with_targets)
    assert absent not in ops_of(ours)
    assert "mlp" in ops_of(ours)


def test_a_network_of_convolutions_is_left_alone():
    with pytest.warns(UserWarning, match="changed nothing"):
        megawatt.optimize(pytest.importorskip("torchvision").models.resnet18())


def test_small_inference_calls_no_patch_within_and_small_training_is_replayed(monkeypatch):
    monkeypatch.setattr(floor, "is_on_gpu", lambda _: True)
    (ours, stock), called, call = with_stock(NanoGpt), [], ForwardPatch.__call__
    monkeypatch.setattr(ForwardPatch, "__call__", lambda *a, **k: called.append(a[0].module) or call(*a, **k))
    with torch.no_grad():
        for _ in range(2):  # the second takes the shortcut
            assert torch.equal(*(model.eval()(ids(1, 4).zero_())[0] for model in (ours, stock)))
        assert called == [ours, ours]
        monkeypatch.setattr(ForwardPatch, "__call__", call)
        for each in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
            next(each.parameters()).zero_()
            assert not torch.equal(*(model(ids(1, 4).zero_())[0] for model in (each, stock)))
        before = BackendLog.count()
        with floor.ignored.set_to(True):
            ours(ids(1, 4))
        assert BackendLog.count() > before
    before = BackendLog.count()
    with_targets(ours.train())
    assert BackendLog.count() > before


def replays_of(model, monkeypatch):
    """Returns a list that grows with each replay of the model's graphs, which begin at its third small call."""
    monkeypatch.setattr(floor, "is_on_gpu", lambda _: True)
    monkeypatch.setattr(traced, "_CALLS_BEFORE_A_GRAPH", 1)
    monkeypatch.setattr(traced, "_CALLS_AFTER_A_REFUSAL", 1)
    replays, run = [], model.forward._graphs.run
    monkeypatch.setattr(model.forward._graphs, "run", lambda *args: (run(*args), replays.append(1))[0])
    return replays


@torch.no_grad()
def test_repeated_small_inference_is_replayed_bit_for_bit_and_follows_every_change(monkeypatch):
    models = [model.eval() for model in with_stock(NanoGpt)]
    replays, seen, kept = replays_of(models[0], monkeypatch), [], []
    for change, is_replayed in (
        (lambda _: None, True),
        (lambda model: next(model.parameters()).data.neg_(), True),
        (lambda model: [setattr(x, "data", x.data * 2) for x in model.parameters()], True),
        (lambda model: [setattr(x, "eps", 1.0) for x in model.modules() if hasattr(x, "eps")], True),
        (lambda model: next(model.children()).register_forward_hook(lambda *_: seen.append(1)), False),
    ):
        replays.clear()
        for model in models:
            change(model)
        for _ in range(4):
            tokens = ids(2, 5).random_(8)
            kept.append([model(tokens)[0] for model in models])
        assert bool(replays) == is_replayed
    assert all(torch.equal(*pair) for pair in kept)


class Counting(NanoGpt):
    calls = 0

    def forward(self, *args):
        self.calls += 1
        return super().forward(*args)


@torch.no_grad()
def test_small_inference_with_a_side_effect_runs_its_python_every_time(monkeypatch):
    model = megawatt.optimize(ready(Counting)).eval()
    replays = replays_of(model, monkeypatch)
    for _ in range(12):
        model(ids(1, 4))
    assert (model.calls, replays) == (12, [])


class TwoLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 2)

    def forward(self, x):
        return self.b(self.a(x).relu())


def test_a_small_network_of_few_layers_trains_on_stock_code(monkeypatch):
    monkeypatch.setattr(floor, "is_on_gpu", lambda _: True)
    model, before = megawatt.optimize(ready(TwoLayers)), BackendLog.count()
    for _ in range(4):
        model(randn(16, 8)).sum().backward()
    assert BackendLog.count() == before
