"""Identical layers share their regions, so a new shape is recorded once, under a checkpoint too."""

import contextlib
import copy
import functools
import gc
import weakref

import peft
import pytest
import torch
from support import DEVICE, randn
from tiny import (
    PYTORCHS_CHECKPOINT,
    assert_near,
    assert_same_gradients,
    assert_same_step,
    batch,
    build,
    node_names,
    twins,
)
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import megawatt
from megawatt.graph import runner
from megawatt.runtime.replay import cache, region

pytestmark = pytest.mark.usefixtures("triton_forced")
LAYERS = 3


@pytest.fixture(autouse=True)
def recordings(monkeypatch):
    seen, record = [], region._record
    monkeypatch.setattr(runner, "_MIN_SHARERS", LAYERS)
    monkeypatch.setattr(region, "_record", lambda *args: seen.append(None) or record(*args))
    cache.forget()
    return seen


def padded(length):
    mask = torch.arange(length, device=DEVICE) < torch.tensor([[length], [length - 2]], device=DEVICE)
    inputs = batch(2, length)
    return inputs | {"labels": inputs["labels"].where(mask, -100), "attention_mask": mask.long(), "use_cache": False}


def checkpointed(models, options=PYTORCHS_CHECKPOINT):
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": False, **options})
    assert_same_step(*models, padded(4))  # in which the layers are traced
    return models


@pytest.mark.parametrize(("options", "node"), [(PYTORCHS_CHECKPOINT, "Region"), ({}, "Checkpoint")], ids=str)
def test_a_new_shape_is_recorded_by_one_layer_and_replayed_by_all(options, node, recordings):
    stock, ours = checkpointed(twins(num_hidden_layers=LAYERS), options)
    recordings.clear()
    assert_same_step(stock, ours, padded(6))
    assert len(recordings) == 1
    assert node_names(ours.model(**padded(6)).last_hidden_state).count(f"Megawatt{node}Backward") == LAYERS


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_adapters_with_dropout_draw_the_same_in_the_recomputation(use_reentrant, recordings):
    config = peft.LoraConfig(r=4, lora_dropout=0.3, target_modules="all-linear", init_lora_weights=False)
    ours = megawatt.optimize(peft.get_peft_model(build(num_hidden_layers=LAYERS), config))
    ours.gradient_checkpointing_enable({"use_reentrant": use_reentrant, **PYTORCHS_CHECKPOINT})
    plain = copy.deepcopy(ours)
    for model, mode in ((ours, contextlib.nullcontext), (plain, lambda: cache.paused.set_to(True))):
        torch.manual_seed(0)
        with mode():
            for length in (4, 5):
                model(**padded(length)).loss.backward()
    assert recordings
    assert_same_gradients(ours, plain)


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    "mode", [torch.autograd.detect_anomaly, lambda: FlopCounterMode(display=False), lambda: cache.paused.set_to(True)]
)
@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_a_mode_around_one_direction_does_not_upset_a_checkpoint(direction, mode):
    stock, ours = checkpointed(twins(num_hidden_layers=LAYERS))
    stock(**padded(5)).loss.backward()
    with mode() if direction == "forward" else contextlib.nullcontext():
        loss = ours(**padded(5)).loss
    cache.forget()
    with mode() if direction == "backward" else contextlib.nullcontext():
        loss.backward()
    assert_same_gradients(ours, stock)


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("part", ["model.layers.1.mlp.up_proj", "linear1", "self_attn"])
def test_a_hook_around_one_direction_does_not_upset_a_checkpoint(direction, part):
    if part.startswith("model"):
        models, run = checkpointed(twins(num_hidden_layers=LAYERS)), lambda model: model(**padded(5)).loss
    else:
        layer, x = torch.nn.TransformerEncoderLayer(16, 2, 32, 0.0, device=DEVICE), randn(3, 2, 16)
        models = layer, megawatt.optimize(copy.deepcopy(layer))
        run = lambda model: (checkpoint(model, x, use_reentrant=False) * x).sum()  # noqa: E731
    for model in models:
        hook = functools.partial(model.get_submodule(part).register_forward_hook, lambda *_: None)
        with hook() if direction == "forward" else contextlib.nullcontext():
            loss = run(model)
        with hook() if direction == "backward" else contextlib.nullcontext():
            loss.backward()
    assert_same_gradients(*models)


@pytest.mark.parametrize(
    ("lay_out", "options"),
    [(lambda x: x.mT.contiguous().mT, each) for each in (PYTORCHS_CHECKPOINT, {})]
    + [(lambda x: x.repeat(1, 2, 1)[:, :5], PYTORCHS_CHECKPOINT)],
)
def test_a_checkpoint_may_recompute_from_a_dense_copy(lay_out, options):
    models = checkpointed(twins(num_hidden_layers=LAYERS), options)
    for model in models:
        for _ in range(2):
            embedded = lay_out(model.model.embed_tokens(batch(1, 5)["input_ids"]))
            with saved_tensors_hooks(lambda x: x.new_empty(x.shape).copy_(x), lambda x: x):
                hidden = model.model(inputs_embeds=embedded, use_cache=False).last_hidden_state
            hidden[..., 0].sum().backward()
    assert_same_gradients(*models)


@pytest.mark.parametrize(("name", "value"), [("scaling", 0.9), ("is_causal", False)])
@torch.no_grad()
def test_a_layer_with_another_setting_has_its_own_region(name, value, recordings):
    models = twins(num_hidden_layers=LAYERS + 1)
    for model in models:
        setattr(model.model.layers[2].self_attn, name, value)
    for length in (4, 5, 5):
        assert_near(*(model(**batch(2, length), use_cache=False).logits for model in models))
    assert recordings


@torch.no_grad()
def test_a_second_model_explains_what_it_replayed_and_does_not_keep_the_first_alive():
    first, second = (megawatt.optimize(build(num_hidden_layers=LAYERS)) for _ in range(2))
    for model in (first, first, second):
        model(**padded(5))
    assert megawatt.explain(second).backends == megawatt.explain(first).backends
    dropped = weakref.ref(first.model.layers[-1].self_attn)
    del first
    gc.collect()
    assert dropped() is None
