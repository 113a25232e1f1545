"""Training on graphs gives what plain launch plans do, bit for bit."""

import copy
import gc
import weakref

import pytest
import torch
import transformers
from denoisers import FAMILIES, ready
from support import DEVICE
from tiny import SIZES, SMALL, batch, build, tokens, with_adapters

import megawatt
from megawatt.graph import runner
from megawatt.runtime.replay import plan_graphs, static_plan
from megawatt.runtime.replay.graph_pool import GraphPool
from megawatt.runtime.replay.plan_graphs import PlanGraphs

pytestmark = pytest.mark.usefixtures("repeatable")
WIDE = {"hidden_size": 256, "head_dim": 128, "intermediate_size": 512}


@pytest.fixture
def launches(monkeypatch):
    """Counts the launches of CUDA graphs. On a CPU their bodies run instead."""
    seen = []
    if DEVICE == "cuda":
        replay = torch.cuda.CUDAGraph.replay
        monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: seen.append(1) or replay(graph))
        return seen
    monkeypatch.setattr(static_plan, "_SMALL_BYTES", 3000)  # so that some tensors are staged and some are not
    monkeypatch.setattr(plan_graphs, "stream_key", lambda _: "cpu")
    monkeypatch.setattr(PlanGraphs, "_run", lambda _, graphed, xs: seen.append(1) or graphed.plan.body.replay(xs))
    return seen


def llama(rows=2, length=11, **changes):
    def loss_of(model, step):
        return model(**batch(rows, length, step), use_cache=False).loss

    return build(**{"dtype": torch.bfloat16, "num_hidden_layers": 1} | changes), loss_of


def bert_with_dropout():
    model = transformers.BertForMaskedLM(transformers.BertConfig(**SIZES | {"num_hidden_layers": 1})).to(DEVICE)
    return model.train(), lambda model, step: model(**batch(seed=step)).loss


def denoiser(family):
    def loss_of(model, _):
        args, kwargs = FAMILIES[family][1]()
        return model(*args, **kwargs)[0].square().mean()

    return ready(FAMILIES[family][0]).train(), loss_of


def trained(model, loss_of, steps, between):
    """Trains with two forwards for each backward and two steps of gradient accumulation, keeping every loss."""
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.01), []
    torch.manual_seed(0)
    for step in range(steps):
        loss = loss_of(model, step) + loss_of(model, -step)
        loss.backward()
        losses.append(loss.detach())
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
        between(step)
    return losses, model.state_dict()


def assert_trains_the_same(stock, loss_of, steps, launches, between=lambda _: None):
    plain = trained(megawatt.optimize(copy.deepcopy(stock), skip="graph"), loss_of, steps, between)
    assert not launches
    torch.testing.assert_close(trained(megawatt.optimize(stock), loss_of, steps, between), plain, rtol=0, atol=0)


@pytest.mark.parametrize("make", [llama, bert_with_dropout])
@pytest.mark.usefixtures("triton_forced")
def test_a_layer_trains_the_same_on_graphs(make, launches):
    assert_trains_the_same(*make(), 16 if DEVICE == "cuda" else 3, launches)
    assert len(launches) >= (32 if DEVICE == "cuda" else 4)


@pytest.mark.usefixtures("triton_forced")
def test_lengths_that_only_recur_get_no_graph(monkeypatch):
    ours, asked, replay = megawatt.optimize(llama()[0]), [], PlanGraphs.replay
    monkeypatch.setattr(PlanGraphs, "replay", lambda *given: asked.append(1) or replay(*given))
    for lengths, expected in (([3, 3, 4] * 3, 0), ([3] * 4, 1)):
        for length in lengths:
            ours(**batch(1, length), use_cache=False)
        assert len(asked) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_large_tensors_and_a_cache_that_is_emptied(dtype, launches):
    stock, loss_of = llama(16, 256, dtype=dtype, num_hidden_layers=3, **WIDE)
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        assert_trains_the_same(stock, loss_of, 40, launches, lambda step: step == 20 and torch.cuda.empty_cache())
    assert len(launches) >= 40 * 12 // 2


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["sd15", "dit"])
def test_a_denoiser_trains_the_same_on_graphs(family, launches):
    stock, loss_of = denoiser(family)
    ours = megawatt.optimize(copy.deepcopy(stock))
    found, expected = (trained(model, loss_of, 20, lambda _: None) for model in (ours, stock))
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=2e-4)
    assert len(launches) >= 24


@pytest.mark.gpu
def test_addresses_that_keep_moving_end_the_attempt(launches):
    (stock, loss_of), kept = llama(16, 256, **WIDE), []
    ours = megawatt.optimize(stock)
    for step in range(50):
        kept.append(loss_of(ours, step))
        kept[-1].backward(retain_graph=True)
    assert not launches
    ((entry,),) = ours.model.layers[0].forward.traces.entries.values()
    assert [segment.graphs._plans for segment in entry.result.runner.segments] == [{}]


@pytest.mark.gpu
def test_restore_frees_the_memory_of_the_graphs(launches):
    ours, loss_of = llama()
    trained(megawatt.optimize(ours), loss_of, 6, lambda _: None)
    gc.collect()
    held = torch.cuda.memory_allocated()
    megawatt.restore(ours)
    gc.collect()
    assert launches
    assert torch.cuda.memory_allocated() <= held - static_plan.STAGING_BYTES


def trained_on_lengths(model, lengths):
    """Returns each loss, with the logits of a pass without gradients, and then the weights."""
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


@pytest.fixture
def assert_same_on_shared_graphs(launches, monkeypatch):
    monkeypatch.setattr(runner, "_MIN_SHARERS", 2)

    def check(model, lengths, checkpoints):
        if checkpoints:
            model.gradient_checkpointing_enable()
        plain = trained_on_lengths(megawatt.optimize(copy.deepcopy(model), skip="graph"), lengths)
        assert not launches
        torch.testing.assert_close(trained_on_lengths(megawatt.optimize(model), lengths), plain, rtol=0, atol=0)
        assert len(launches) >= len(lengths)

    return check


@pytest.mark.usefixtures("triton_forced")
def test_checkpointed_layers_with_adapters_and_dropout_share_a_graph(assert_same_on_shared_graphs):
    model = with_adapters(build(**SMALL | {"num_hidden_layers": 2}), lora_dropout=0.2)
    assert_same_on_shared_graphs(model, (6, 6), checkpoints=True)


@pytest.mark.usefixtures("triton_forced")
def test_layers_share_a_graph_for_each_direction_once_lengths_vary(assert_same_on_shared_graphs, monkeypatch):
    graphed, found = PlanGraphs._graphed, []
    monkeypatch.setattr(PlanGraphs, "_graphed", lambda *a: found.append((a[0]._stages_all, x := graphed(*a))) or x)
    assert_same_on_shared_graphs(build("qwen3", **SMALL | {"num_hidden_layers": 2}), (3, 4, 7, 8), checkpoints=False)
    assert len(found) >= 2
    assert all(stages_all and each is not None for stages_all, each in found)


@pytest.mark.gpu
@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("has_adapters", [False, True])
def test_many_buckets_share_a_pool_and_their_graphs_are_freed_with_the_model(
    has_adapters, checkpoints, assert_same_on_shared_graphs, monkeypatch
):
    model = build("qwen3", torch.bfloat16, **WIDE, max_position_embeddings=1024, initializer_range=0.02)
    model = with_adapters(model, lora_dropout=0.2) if has_adapters else model
    captured, capture = [], GraphPool.capture
    monkeypatch.setattr(GraphPool, "capture", lambda *a: captured.append(weakref.ref(graph := capture(*a))) or graph)
    assert_same_on_shared_graphs(model, (200, 301, 500, 250, 900, 333, 800), checkpoints)
    assert len(captured) >= 6
    del model
    gc.collect()
    assert not any(graph() for graph in captured)
