"""Host-bound calls that are not replayed fall back to stock code, and give its exact results."""

import copy
import functools
import pickle

import pytest
import torch
from support import DEVICE, randn
from tiny import DELTA, PYTORCHS_CHECKPOINT, SMALL, assert_same_gradients, assert_same_step, batch, build, tokens, twins
from torch import nn
from torch.utils.checkpoint import checkpoint

import megawatt
from megawatt.patch import floor
from megawatt.patch.base import ForwardPatch
from megawatt.patch.optimize import suspended
from megawatt.runtime.backend_log import BackendLog


@pytest.fixture(autouse=True)
def _on_any_device(monkeypatch, _no_small_input_fallback):
    monkeypatch.setattr(floor, "is_on_gpu", lambda _: True)


def runs_ours(function, *args, **kwargs):
    before = BackendLog.count()
    function(*args, **kwargs)
    return BackendLog.count() > before


def padded(length):
    inputs = batch(2, length)
    return inputs | {"attention_mask": (torch.arange(length, device=DEVICE) < length - 1).expand(2, -1).long()}


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
@torch.no_grad()
def test_small_inference_is_stock_s_bit_for_bit_and_soon_calls_no_patch_of_a_layer(family, monkeypatch):
    (stock, ours), called, call = (x.eval() for x in twins(family, **SMALL)), [], ForwardPatch.__call__
    monkeypatch.setattr(ForwardPatch, "__call__", lambda *a, **k: called.append(a[0].pattern) or call(*a, **k))
    for length in (6, 6, 6, 4):
        called.clear()
        assert torch.equal(ours(**padded(length)).logits, stock(**padded(length)).logits)
    assert set(called) - {"expert adapters"} == {"loss", "head", "mask", "stack"}
    assert floor.REASON in str(megawatt.explain(ours))
    assert not megawatt.explain(ours).backends
    for model in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        with floor.ignored.set_to(True):
            assert runs_ours(model, **padded(4))


@torch.no_grad()
def test_a_recurrence_is_ours_on_a_small_input_even_after_calls_in_which_it_was_not():
    model = twins("qwen3_5_text", **DELTA)[1].eval()
    with suspended(model):
        assert not any(runs_ours(model, tokens(1, 4)) for _ in range(3))
    assert runs_ours(model, tokens(1, 4))
    assert list(megawatt.explain(model).backends) == ["causal_conv1d", "gated_delta_rule"]


@torch.no_grad()
def test_a_larger_input_after_small_ones_is_ours(monkeypatch):
    ours = twins(**SMALL)[1].eval()
    monkeypatch.setattr(floor, "_MIN_WORK", 10 * 16 * floor._MIN_WORK_OF_AN_ELEMENT)
    assert [runs_ours(ours, tokens(1, length)) for length in (9, 9, 9, 10, 9)] == [False, False, False, True, False]


def test_training_that_cannot_run_flat_falls_back_while_its_shapes_do_not_repeat():
    stock, ours = twins(**SMALL, output_hidden_states=True)
    ran = [runs_ours(assert_same_step, stock, ours, padded(n)) for n in (3, 4, 5, 8, 7, 6, 2, 2, 2, 2)]
    assert ran == [True] * 3 + [False] * 5 + [True] * 2


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_recomputes_on_the_path_that_its_forward_took(use_reentrant):
    stock, ours = twins("gpt2", **SMALL, attn_pdrop=0.3, resid_pdrop=0.3)
    for model in (stock, ours):
        model.gradient_checkpointing_enable({"use_reentrant": use_reentrant, **PYTORCHS_CHECKPOINT})
        torch.manual_seed(0)
        for _ in range(4):
            model(**padded(5), use_cache=False).loss.backward()
    torch.testing.assert_close(*([x.grad for x in model.parameters()] for model in (ours, stock)))


@pytest.mark.parametrize(("family", "is_ours"), [("llama", True), ("gpt2", False), ("mixtral", True)])
def test_the_stock_loop_runs_our_layers_only_if_their_replay_saves_launches(family, is_ours):
    (stock, ours), options = (x.eval() for x in twins(family, **SMALL)), {"num_beams": 2, "max_new_tokens": 5}
    assert torch.equal(ours.generate(tokens(1, 3), **options), stock.generate(tokens(1, 3), **options))
    assert bool(megawatt.explain(ours).backends) == is_ours


@torch.no_grad()
def test_a_step_of_many_rows_is_stock_s_and_does_not_affect_one_of_few():
    ours = twins(**SMALL)[1].eval()
    assert [runs_ours(ours, tokens(rows, 1)) for rows in (17, 17, 17, 16)] == [False, False, False, True]


def test_pytorch_s_encoder_keeps_its_native_op_for_a_small_input():
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True).to(DEVICE), randn(2, 3, 16)
    ours = megawatt.optimize(copy.deepcopy(layer))
    assert runs_ours(ours, x)
    assert not runs_ours(ours.self_attn, x, x, x, need_weights=False)
    with torch.no_grad():
        assert torch.equal(ours.eval()(x), layer.eval()(x))


def test_verify_checks_our_kernels_on_a_small_batch():
    ours = twins(**SMALL)[1].eval()
    assert megawatt.verify(ours, **batch()).ok
    assert "rms_norm" in megawatt.explain(ours).backends


def _checkpoint_layers(model):
    model.gradient_checkpointing_enable({"use_reentrant": False, **PYTORCHS_CHECKPOINT})
    return lambda: model(**batch(2, 5)).loss


def _checkpoint_attention(model):
    attention = model.model.layers[0].self_attn
    attention.forward = functools.partial(checkpoint, attention.forward, use_reentrant=False)
    return lambda: model(**padded(5)).loss


def _checkpoint_all(model):
    return lambda: checkpoint(lambda: model(**batch(2, 5)).loss, use_reentrant=False)


@pytest.mark.parametrize("family", ["mistral", "gemma2"])
@pytest.mark.parametrize("prepare", [_checkpoint_layers, _checkpoint_attention, _checkpoint_all])
def test_a_small_call_s_recomputation_takes_the_path_of_its_forward(family, prepare):
    stock = build(family, **SMALL, use_cache=False)
    ours = copy.deepcopy(stock)
    steps = [prepare(model) for model in (stock, ours)]
    megawatt.optimize(ours)
    for _ in range(6):  # on the way, the patches may be taken out of the call
        for step in steps:
            step().backward()
    assert_same_gradients(ours, stock)


@torch.no_grad()
def test_restore_works_within_a_call_that_has_no_patches():
    _, ours = twins(**SMALL)
    for _ in range(4):
        ours.eval()(tokens())
    ours.model.embed_tokens.register_forward_hook(lambda *_: megawatt.restore(ours) and None)
    ours(tokens())
    assert not any("forward" in vars(module) for module in ours.modules())
