"""Checkpointed layers that share one CUDA graph give what plain launch plans do, bit for bit."""

import copy
import gc
import weakref

import pytest
import torch
from support import DEVICE
from tiny import SMALL, build, tokens, with_adapters

import megawatt
from megawatt.graph import runner
from megawatt.runtime.replay import staged_graphs
from megawatt.runtime.replay.graph_pool import GraphPool

pytestmark = pytest.mark.usefixtures("repeatable")


@pytest.fixture
def launches(monkeypatch):
    """Counts the launches of CUDA graphs. On a CPU their bodies run instead."""
    seen = []
    monkeypatch.setattr(runner, "_MIN_SHARERS", 2)
    if DEVICE == "cuda":
        replay = torch.cuda.CUDAGraph.replay
        monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: seen.append(1) or replay(graph))
    else:
        monkeypatch.setattr(staged_graphs, "stream_key", lambda _: "cpu")
        monkeypatch.setattr(
            staged_graphs.StagedGraphs, "_run", lambda _, __, staged, xs: seen.append(1) or staged.plan.body.replay(xs)
        )
    return seen


def trained(model, lengths):
    """Returns each loss, with that of a pass without gradients, and then the weights."""
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    torch.manual_seed(0)
    for length in lengths:
        ids = tokens(2, length, length)
        mask = torch.arange(length, device=DEVICE) < ids.new_tensor([[length], [length // 3]])
        inputs = {"input_ids": ids, "attention_mask": mask.long(), "use_cache": False}
        with torch.no_grad():
            losses.append(model(**inputs).logits)
        (loss := model(**inputs, labels=ids.where(mask, -100)).loss).backward()
        losses.append(loss.detach())
        optimizer.step()
        optimizer.zero_grad()
    return [*losses, *model.parameters()]


def assert_same_on_graphs(model, lengths, launches):
    model.gradient_checkpointing_enable()
    plain = trained(megawatt.optimize(copy.deepcopy(model), skip="graph"), lengths)
    assert not launches
    torch.testing.assert_close(trained(megawatt.optimize(model), lengths), plain, rtol=0, atol=0)
    assert len(launches) >= len(lengths)


@pytest.mark.usefixtures("triton_forced")
def test_layers_with_adapters_and_dropout_share_a_graph(launches):
    model = with_adapters(build(**SMALL | {"num_hidden_layers": 2}), lora_dropout=0.2)
    assert_same_on_graphs(model, (6, 6), launches)


@pytest.mark.gpu
@pytest.mark.parametrize("has_adapters", [False, True])
def test_many_buckets_share_a_pool_and_their_graphs_are_freed_with_the_model(has_adapters, launches, monkeypatch):
    sizes = {"hidden_size": 256, "head_dim": 128, "intermediate_size": 512, "max_position_embeddings": 1024}
    model = build("qwen3", torch.bfloat16, **sizes, initializer_range=0.02)
    model = with_adapters(model, lora_dropout=0.2) if has_adapters else model
    captured, capture = [], GraphPool.capture
    monkeypatch.setattr(GraphPool, "capture", lambda *a: captured.append(weakref.ref(graph := capture(*a))) or graph)
    assert_same_on_graphs(model, (200, 301, 500, 250, 900, 333, 800), launches)
    assert len(captured) >= 6
    del model
    gc.collect()
    assert not any(graph() for graph in captured)
