"""A layer whose router logits are collected is replayed, and the collector gets what it gets in stock."""

import sys

import accelerate
import pytest
import torch
from support import DEVICE
from tiny import (
    LEFT,
    PYTORCHS_CHECKPOINT,
    RIGHT,
    assert_near,
    assert_same_gradients,
    assert_same_step,
    batch,
    moe_twins,
    node_names,
    padded,
)

import megawatt
from megawatt.runtime.replay import cache as plans

pytestmark = pytest.mark.usefixtures("triton_forced")
CHECKPOINTS = {
    "none": None,
    "own": {"use_reentrant": False},
    "reentrant": {"use_reentrant": True},
    "pytorchs": {"use_reentrant": False} | PYTORCHS_CHECKPOINT,
}


def collecting(family="qwen3_moe", checkpoint="none", **changes):
    pair = moe_twins(family, output_router_logits=True, router_aux_loss_coef=1.0, **changes)
    for model in pair if CHECKPOINTS[checkpoint] else ():
        model.gradient_checkpointing_enable(CHECKPOINTS[checkpoint])
    return pair


def assert_replayed_whole(model):
    report = megawatt.explain(model)
    assert "as a whole" not in str(report.fallbacks)
    assert not report.skipped


@pytest.mark.parametrize("checkpoint", [pytest.param("own", marks=pytest.mark.smoke), "none", "reentrant", "pytorchs"])
def test_the_caller_gets_stocks_logits_and_their_gradients(checkpoint, monkeypatch):
    monkeypatch.setattr(plans, "_PLAIN_CALLS", 0)
    stock, ours = collecting(checkpoint=checkpoint, num_hidden_layers=2)
    found, expected = outputs = [model(**padded()) for model in (ours, stock)]
    for output in outputs:
        for logits in (x for x in output.router_logits if x.requires_grad):
            logits.retain_grad()
        output.loss.backward()
    for a, b in zip(found.router_logits, expected.router_logits, strict=True):
        assert_near(a, b)
        assert a.requires_grad == b.requires_grad == (checkpoint != "reentrant")
        assert checkpoint == "reentrant" or assert_near(a.grad, b.grad, 1e-4) is None
    assert_near(found.aux_loss, expected.aux_loss)
    assert_same_gradients(ours, stock)
    assert_replayed_whole(ours)


def test_a_checkpointed_layer_replays_regions_and_runs_no_python_of_the_model(monkeypatch):
    monkeypatch.setattr(plans, "_PLAIN_CALLS", 0)
    monkeypatch.setattr("megawatt.graph.runner._MIN_SHARERS", 1)
    stock, ours = collecting(checkpoint="own")
    assert_same_step(stock, ours, batch(2, 5))
    loss = ours(**batch(2, 5)).loss
    monkeypatch.setattr(type(ours.model.layers[0]), "forward", None)
    assert "MegawattRegionBackward" in node_names(loss)
    loss.backward()


def test_casting_the_outputs_as_accelerate_does_reads_no_padding(rows_run):
    def aux_loss_of(model):
        forward = accelerate.utils.convert_outputs_to_fp32(torch.autocast(DEVICE, torch.bfloat16)(model))
        return forward(**padded()).aux_loss

    stock, ours = collecting(experts_implementation="eager")
    assert_near(aux_loss_of(ours), aux_loss_of(stock), 2e-2)
    assert rows_run == [15] * 2


def test_the_auxiliary_loss_alone_gives_the_last_experts_no_gradient(rows_run):
    stock, ours = collecting(checkpoint="own")
    for model in (stock, ours):
        model(**padded()).aux_loss.backward()
    assert_same_gradients(ours, stock)
    assert ours.model.layers[0].mlp.experts.down_proj.grad is None
    assert rows_run == [15] * 2


@pytest.mark.parametrize(
    ("family", "checkpoint", "ranges", "kept"),
    [
        ("qwen3_moe", "own", RIGHT, 15),
        ("qwen2_moe", "reentrant", RIGHT, 15),
        ("gpt_oss", "none", RIGHT, 15),
        ("mixtral", "none", LEFT, 16),
    ],
)
def test_the_auxiliary_loss_does_not_read_the_padding(family, checkpoint, ranges, kept, rows_run):
    stock, ours = collecting(family, checkpoint, num_hidden_layers=2)
    assert_same_step(stock, ours, padded(ranges))
    assert rows_run == [kept] * 3
    assert_replayed_whole(ours)


@pytest.mark.parametrize("is_users", [True, False], ids=["the user's loss", "no mask"])
def test_a_loss_that_reads_the_padding_gets_stocks_logits_there(is_users, rows_run, monkeypatch):
    def load_balancing_loss_func(logits, experts, top_k, attention_mask):
        return sum(x.logsumexp(-1).square().mean() for x in logits) if is_users else balance(logits, experts, top_k)

    stock, ours = collecting(checkpoint="own", num_hidden_layers=2)
    balance = (file := sys.modules[type(stock).__module__]).load_balancing_loss_func
    monkeypatch.setattr(file, "load_balancing_loss_func", load_balancing_loss_func)
    assert_same_step(stock, ours, padded())
    assert rows_run[:4] == [15, 15, 15, "padded"]


def test_lengths_that_vary_run_in_buckets_unless_the_caller_keeps_the_logits(rows_run):
    stock, ours = collecting()
    for length in (3, 4, 5):
        assert_same_step(stock, ours, batch(2, length) | {"use_cache": False})
    assert rows_run == [10] * 2
    found, expected = [model(**batch(2, 6), use_cache=False) for model in (ours, stock)]
    assert_near(*found.router_logits, *expected.router_logits)
    assert rows_run == [10] * 2
    assert "may read the router logits" in megawatt.explain(ours).fallbacks["model"]


def test_calls_with_and_without_the_logits_may_alternate_before_a_backward():
    stock, ours = collecting(checkpoint="pytorchs")
    for model in (stock, ours):
        outputs = [model(**batch(2, 5), output_router_logits=wanted) for wanted in (False, True, False)]
        assert [len(x.router_logits or ()) for x in outputs] == [0, 1, 0]
        sum(x.loss for x in outputs).backward()
    assert_same_gradients(ours, stock)
    assert_replayed_whole(ours)


def test_the_users_hook_on_a_router_runs_on_every_call():
    stock, ours = collecting()
    assert_same_step(stock, ours, padded())
    seen = []
    ours.model.layers[0].mlp.gate.register_forward_hook(lambda module, args, output: seen.append(output[0].shape))
    for _ in range(2):
        assert_same_step(stock, ours, padded())
    assert seen == [(27, 4)] * 2


def test_hidden_states_of_chosen_layers_come_with_the_logits_from_a_checkpoint():
    pair = collecting(checkpoint="own", num_hidden_layers=2)
    expected, found = [model(**batch(2, 5), output_hidden_states=[0, 1]) for model in pair]
    for name in ("hidden_states", "router_logits"):
        assert_near(*(torch.stack(x[name][:2]) for x in (found, expected)))
