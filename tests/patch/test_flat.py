"""Padded batches that run flat, and layers that checkpoint themselves."""

import copy
import inspect
import pickle
from collections import Counter

import pytest
import torch
from support import COMPILER, DEVICE
from tiny import (
    BOTH,
    LEFT,
    RIGHT,
    SMALL,
    assert_near,
    assert_same_gradients,
    assert_same_step,
    build,
    node_names,
    padded,
    twins,
    with_adapters,
)
from torch.multiprocessing.reductions import StorageWeakRef

import megawatt
from megawatt.graph import tiling
from megawatt.graph.runner import Runner
from megawatt.patch.integrations.transformers.mask import with_spans

pytestmark = pytest.mark.usefixtures("triton_forced")


@pytest.mark.parametrize(
    ("family", "ranges", "kept"),
    [("qwen3", RIGHT, 15), ("mistral", LEFT, 16), ("gpt2", BOTH, 15), ("olmo", RIGHT, 15), ("granite_swa", RIGHT, 15)],
    ids=str,
)
def test_only_the_real_tokens_are_computed(family, ranges, kept, rows_run):
    stock, ours = twins(family, **SMALL | {"num_hidden_layers": 2})
    assert_same_step(stock, ours, padded(ranges))
    assert rows_run == [kept] * 3


def test_labelled_padding_is_computed_late_and_then_with_the_rest(rows_run):
    stock, ours = twins(**SMALL)
    assert_same_step(stock, ours, padded() | {"labels": padded()["input_ids"]})
    assert rows_run[:3] == [15, 15, "padded"]
    rows_run.clear()
    ours(**padded()).loss.backward()
    assert rows_run == []
    assert "any padding was computed" in megawatt.explain(ours).fallbacks["model"]


def through_a_local(model, inputs):
    out = model(**inputs)
    out.loss.backward()
    return out["loss"]


def through_a_wrapper(model, inputs):
    def call():
        return model(**inputs)

    loss = call().loss
    loss.backward()
    return loss


def with_a_cache(model, inputs):
    return through_a_local(model, inputs | {"use_cache": True})


@pytest.mark.parametrize("step", [through_a_local, through_a_wrapper, with_a_cache])
def test_a_caller_that_takes_only_the_loss_gets_a_flat_batch(step, rows_run):
    stock, ours = twins(**SMALL)
    assert_near(step(ours, padded()), step(stock, padded()))
    assert_same_gradients(ours, stock)
    assert rows_run == [15, 15]


def kept_logits(model, inputs):
    return model(**inputs).logits


def kept_in_a_branch(model, inputs):
    out = model(**inputs)
    return out.loss if inputs is None else out.logits


def kept_by_a_closure(model, inputs):
    out = model(**inputs)
    out.loss.item()
    return (lambda: out.logits)()


def kept_through_locals(model, inputs):
    out = model(**inputs)
    out.loss.item()
    return locals()["out"].logits


def kept_by_a_hook(path, register, pick):
    def keep(model, inputs):
        kept = []
        getattr(model.get_submodule(path), register)(lambda *given: kept.append(pick(*given)))
        model(**inputs).loss.item()
        return kept[0]

    return pytest.param(keep, id=f"{register} of {path or 'the model'}")


@pytest.mark.parametrize(
    "keep",
    [
        kept_logits,
        kept_in_a_branch,
        kept_by_a_closure,
        kept_through_locals,
        kept_by_a_hook("", "register_forward_hook", lambda _, __, out: out.logits),
        kept_by_a_hook("model", "register_forward_hook", lambda _, __, out: out[0]),
        kept_by_a_hook("model.norm", "register_forward_pre_hook", lambda _, args: args[0]),
        kept_by_a_hook("lm_head", "register_forward_pre_hook", lambda _, args: args[0]),
    ],
)
def test_what_a_caller_keeps_outlives_an_edit_of_the_weights_that_leaves_no_trace(keep):
    found = []
    for model in twins(**SMALL):
        model(**padded()).loss.backward()
        kept = keep(model, padded())
        for weight in model.parameters():
            weight.data.mul_(2)
        found.append(kept + 0)
    assert_near(*found)


def test_a_function_compiled_as_one_graph_takes_the_logits():
    torch.compiler.reset()
    penalty, (stock, ours) = (
        torch.compile(lambda x: x.square().mean(), backend=COMPILER, fullgraph=True),
        twins(**SMALL),
    )
    for model in (stock, ours):
        out = model(**padded())
        (out.loss + penalty(out.logits)).backward()
    assert type(out.logits) is not torch.Tensor
    assert_same_gradients(ours, stock)


def test_a_debugger_gets_stocks_logits_before_the_backward_and_an_error_after_it(rows_run):
    def step(model, backward):
        out = model(**padded())
        if backward:
            out.loss.backward()
        return inspect.currentframe().f_locals["out"].logits + 0

    stock, ours = twins(**SMALL)
    with pytest.raises(RuntimeError, match="skipped the padding"):
        step(ours, True)
    assert_near(step(ours, False), step(stock, False))
    assert rows_run[:2] == [15, 15]


def test_hidden_states_and_hooks_get_the_padded_batch(rows_run):
    stock, ours = twins(**SMALL)
    found, expected = (model(**padded(), output_hidden_states=True).hidden_states[-1] for model in (ours, stock))
    assert_near(found, expected)
    ours.model.layers[0].register_forward_hook(lambda *_: None)
    assert_same_step(stock, ours, padded())
    assert rows_run == []


def test_a_layer_that_mixes_tokens_keeps_them_in_place(rows_run):
    class Shifting(torch.nn.Module):
        def forward(self, x):
            return x.roll(1, 1)

    stock = build(**SMALL)
    stock.model.layers[0].mlp.act_fn = Shifting()
    ours = megawatt.optimize(copy.deepcopy(stock))
    assert_same_step(stock, ours, padded())
    assert rows_run == []
    assert "its roll may mix tokens" in megawatt.explain(ours).fallbacks["model"]


@pytest.mark.smoke
def test_a_mask_that_a_lambda_makes_lets_the_batch_run_flat(rows_run):
    dense = {"first_k_dense_replace": 1, "layer_types": ["full_attention"]}
    with megawatt.use_backend("reference"):
        assert_same_step(*twins("dots1", **SMALL, **dense), padded())
    assert rows_run == [15, 15]


def test_a_mask_with_holes_keeps_only_its_own_batch_padded(rows_run):
    stock, ours = twins(**SMALL)
    inputs = padded()
    inputs["attention_mask"][0, 4] = 0
    assert_same_step(stock, ours, inputs)
    assert "a mask has holes" in megawatt.explain(ours).fallbacks["model"]
    ours(**padded()).loss.item()
    assert rows_run == [15, 15]


@pytest.mark.parametrize("is_eager", [False, True])
def test_a_dense_mask_gets_spans_only_if_they_describe_it(is_eager):
    def dense(*rows):
        seen = torch.tensor([[[[each == "x" for each in row] for row in rows]]], device=DEVICE)
        return torch.where(seen, 0, torch.finfo().min) if is_eager else seen

    mask = dense("x...", "xxx.", "xxx.", ".xx.")
    assert with_spans(mask, is_eager).spans.tolist() == [[[0, 0, 0, 1], [1, 3, 3, 3]]]
    assert with_spans(mask, is_eager).ranges == [(0, 3)]
    with_a_hole, falling = dense("x..", "xx.", "x.x"), dense("xxx", "xx.", "xxx")
    with_empty_rows = dense("...", ".x.", "...")
    for each in (with_a_hole, falling, mask - 1 if is_eager else mask.float(), *[with_empty_rows] * is_eager):
        assert with_spans(each, is_eager) is each
    if not is_eager:
        assert with_spans(with_empty_rows, False).spans.tolist() == [[[1, 1, 2], [1, 2, 2]]]


def test_lengths_that_vary_share_one_launch_plan(rows_run):
    stock, ours = twins(**SMALL)
    for length in (5, 6, 9, 10, 11, 12, 13):
        inputs = padded([(0, length)], length)
        stock.zero_grad()
        ours.zero_grad()
        assert_same_step(stock, ours, inputs)
    assert rows_run[::2] == [9, 10, 11, 12, 13]
    assert "MegawattRegionBackward" in node_names(ours(**padded([(0, 14)], 14)).loss)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_layer_with_adapters_is_one_node(reentrant, rows_run):
    stock, ours = twins("qwen3", **SMALL)
    stock, ours = with_adapters(stock), with_adapters(ours)
    for model in (stock, ours):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for seed in range(3):
        stock.zero_grad()
        ours.zero_grad()
        assert_same_step(stock, ours, padded(seed=seed))
    with torch.no_grad(), stock.disable_adapter(), ours.disable_adapter():
        assert_near(ours(**padded()).loss, stock(**padded()).loss)
    ours(**padded()).loss.backward()
    assert "padded" not in rows_run
    loss = ours(**padded()).loss
    assert node_names(loss).count("MegawattCheckpointBackward") == 1
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(megawatt.optimize(build(**SMALL))))):
        twin(**padded()).loss.backward()


@pytest.mark.smoke
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_hooked_layer_is_traced_whole_within_pytorchs_checkpoint(reentrant):
    stock, ours = twins(**SMALL)
    calls = Counter()
    for model in (stock, ours):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.model.layers[0].register_forward_pre_hook(lambda layer, _: calls.update([layer]))
    assert_same_step(stock, ours, padded())
    assert len(set(calls.values())) == 1
    assert not megawatt.explain(ours).skipped
    assert ours.model.layers[0].gradient_checkpointing


@pytest.mark.smoke
def test_only_some_layers_may_be_checkpointed(rows_run):
    stock, ours = twins(**SMALL | {"num_hidden_layers": 2})
    ours.gradient_checkpointing_enable(every_n_layers=2)
    for _ in range(3):
        loss = ours(**padded()).loss
    assert node_names(loss).count("MegawattCheckpointBackward") == 1
    assert_same_step(stock, ours, padded())
    assert set(rows_run) == {15}


@pytest.mark.smoke
@pytest.mark.parametrize("max_untiled", [tiling.MAX_UNTILED, 700], ids=["whole", "tiled"])
@pytest.mark.parametrize("offload", [False, True])
def test_offloaded_checkpoints_free_the_inputs_of_the_layers(offload, max_untiled, monkeypatch):
    def noting_its_input(self, held, x, *others):
        inputs.append(StorageWeakRef(x.untyped_storage()))
        return checkpointed(self, held, x, *others)

    checkpointed = Runner.checkpointed
    monkeypatch.setattr(Runner, "checkpointed", noting_its_input)
    monkeypatch.setattr(tiling, "MAX_UNTILED", max_untiled)
    monkeypatch.setattr(torch.cpu, "is_available", lambda: False)  # or PyTorch pins the copies, which needs a GPU
    stock, ours = twins(**SMALL | {"num_hidden_layers": 2})
    ours.gradient_checkpointing_enable(offload=offload)
    for _ in range(3):
        inputs = []
        loss = ours(**padded()).loss
        assert [each.expired() for each in inputs] == [offload] * 2
    loss.backward()
    stock(**padded()).loss.backward()
    assert_same_gradients(stock, ours)


@pytest.mark.parametrize("max_untiled", [tiling.MAX_UNTILED, 700], ids=["whole", "tiled"])
def test_a_recomputation_drops_what_its_forward_dropped(max_untiled, monkeypatch):
    monkeypatch.setattr(tiling, "MAX_UNTILED", max_untiled)
    model = with_adapters(megawatt.optimize(build(**SMALL)), lora_dropout=0.5)
    model.gradient_checkpointing_enable()
    weights = [x for x in model.parameters() if x.requires_grad]

    def loss_at(step):
        torch.manual_seed(0)
        with torch.no_grad():
            for weight, change in zip(weights, direction, strict=True):
                weight += step * change
        return model(**padded()).loss

    direction = [torch.zeros_like(x) for x in weights]
    for _ in range(4 if max_untiled > 700 else 2):  # until it is flat, and has a plan
        loss = loss_at(0)
    assert ("_TilesBackward" if max_untiled == 700 else "MegawattCheckpointBackward") in node_names(loss)
    direction = torch.autograd.grad(loss, weights)
    slope = sum(x.square().sum() for x in direction)
    step = 2e-3 / slope
    assert_near((loss_at(step).detach() - loss_at(-2 * step).detach()) / (2 * step), slope, 5e-3)


def test_a_long_checkpointed_layer_runs_in_tiles(monkeypatch):
    monkeypatch.setattr(tiling, "MAX_UNTILED", 700)
    stock, ours = twins(**SMALL)
    for model in (stock, ours):
        model.gradient_checkpointing_enable()
    assert_same_step(stock, ours, padded())
    assert "_TilesBackward" in node_names(ours(**padded()).loss)


def cache_of(out):
    return out[2]  # which transformers has renamed


def test_the_cache_that_a_training_step_returns_is_stocks(rows_run):
    stock, ours = twins("mistral", **SMALL)
    for length in (6, 7, 8):
        inputs = padded([(0, length), (3, length)], length) | {"use_cache": True}
        found, expected = (model(**inputs) for model in (ours, stock))
    for out in (found, expected):
        (out.loss + cache_of(out).layers[0].values.square().mean()).backward()
    assert_near(*(cache_of(out).layers[0].keys for out in (found, expected)))
    assert_same_gradients(ours, stock)
    assert rows_run == [16, 16]


@pytest.mark.parametrize("training", [True, False])
def test_trls_head_gets_a_flat_batch_from_the_first_call(training, rows_run, monkeypatch):
    utils = pytest.importorskip("trl.trainer.utils")
    monkeypatch.setattr(utils, "_use_triton", lambda _: True)  # on a CPU, it would score the padding too
    found = []
    for model in twins(**SMALL):
        utils.add_fused_lm_head(model.train(training))
        with torch.set_grad_enabled(training):
            found.append(model(**padded(LEFT), fused_lm_head=True).log_probs)
    assert_near(*found)
    assert rows_run == [16, 16]
