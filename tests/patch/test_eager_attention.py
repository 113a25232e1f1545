"""A model that was loaded with eager attention keeps that function's meaning of a mask, and its weights."""

import contextlib
import copy
import functools
import pickle

import pytest
import tiny_models
import torch
import transformers
from support import DEVICE, randn
from tiny import CALLS, SIZES, assert_near, assert_ran, assert_same_gradients, assert_same_step, batch, build, tokens
from torch.utils.checkpoint import checkpoint
from transformers import masking_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import megawatt

LENGTH = 6
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1, "sliding_window": 3, "experts_implementation": "eager"}


def twins(family="llama", attention="eager", **changes):
    stock = build(family, num_hidden_layers=1, **changes)
    stock.set_attn_implementation(attention)
    return stock, megawatt.optimize(copy.deepcopy(stock))


def padded(*rows):
    inputs, mask = batch(len(rows), LENGTH), torch.tensor(rows, device=DEVICE)
    return inputs | {"labels": inputs["labels"].where(mask.bool(), -100), "attention_mask": mask}


def reasons(model):
    return " ".join(megawatt.explain(model).fallbacks.values())


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
@pytest.mark.parametrize("inputs", [lambda: batch(2, LENGTH), lambda: padded([1] * 6, [1, 1, 1, 1, 0, 0])])
def test_it_runs_on_our_kernel_while_each_query_sees_a_key(family, inputs):
    stock, ours = twins(family)
    assert_same_step(stock, ours, inputs())
    assert_ran(ours, "attention_varlen")
    assert reasons(ours) == ""


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
@pytest.mark.parametrize("checkpoints", [False, True])
def test_the_last_token_of_left_padding_is_trained_on_as_in_stock(family, checkpoints):
    stock, ours = twins(family)
    if checkpoints:
        ours.gradient_checkpointing_enable()
    for _ in range(CALLS):
        assert_same_step(stock, ours, padded([1] * 6, [0, 0, 1, 1, 1, 1]))
    assert "a query that sees no key" in reasons(ours)


def test_with_sinks_left_padding_stays_on_our_kernel():
    stock, ours = twins("gpt_oss", **EXPERTS)
    assert_same_step(stock, ours, padded([1] * 6, [0, 0, 1, 1, 1, 1]))
    assert_ran(ours, "attention_varlen")


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.int64])
def test_a_ready_made_mask_is_added_to_the_scores(dtype):
    mask = torch.full((2, 1, LENGTH, LENGTH), -9, device=DEVICE).triu(1).to(dtype)
    assert_near(*(model(tokens(2, LENGTH), attention_mask=mask).logits for model in reversed(twins())))


def test_no_mask_means_that_every_key_is_seen():
    stock, ours = twins()
    for model in (stock, ours):
        model.model.layers[0].register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | {"attention_mask": None}), with_kwargs=True
        )
    assert_same_step(stock, ours, batch(2, LENGTH))
    assert_ran(ours, "attention")


def test_a_hook_that_comes_after_the_first_call_gets_the_weights():
    (stock, ours), seen = twins(), []
    assert_same_step(stock, ours, batch(2, LENGTH))
    for model in (ours, stock):
        with model.model.layers[0].self_attn.register_forward_hook(lambda _, args, out: seen.append(out[1])):
            model(tokens(2, LENGTH))
    assert_near(*seen)
    assert "your code gets its weights" in reasons(ours)


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_hook_around_one_direction_does_not_upset_a_checkpoint(direction):
    stock, ours = twins()
    ours.gradient_checkpointing_enable()
    hooked = functools.partial(ours.model.layers[0].self_attn.register_forward_hook, lambda *_: None)
    with hooked() if direction == "forward" else contextlib.nullcontext():
        loss = ours(**batch(2, LENGTH)).loss
    with hooked() if direction == "backward" else contextlib.nullcontext():
        loss.backward()
    stock(**batch(2, LENGTH)).loss.backward()
    assert_same_gradients(ours, stock)


def test_a_hook_on_a_module_that_passes_the_weights_on_gets_them():
    config, seen = transformers.BertConfig(**SIZES | {"num_hidden_layers": 1}, attn_implementation="eager"), []
    stock = transformers.BertModel(config).to(DEVICE).eval()
    for model in (megawatt.optimize(copy.deepcopy(stock)), stock):
        model(tokens(2, LENGTH))
        model.encoder.layer[0].attention.register_forward_hook(lambda _, args, out: seen.append(out[1]))
        model(tokens(2, LENGTH))
    assert_near(*seen)


def test_a_reentrant_checkpoint_around_attention_recomputes_the_same_dropout():
    ours, seen = twins(attention_dropout=0.5)[1], []
    attention = ours.model.layers[0].self_attn
    attention.o_proj.register_forward_hook(lambda _, args, out: seen.append(out.detach()))
    x = randn(2, LENGTH, 32).requires_grad_()
    rope = ours.model.rotary_emb(x, torch.arange(LENGTH, device=DEVICE)[None])
    checkpoint(attention, x, rope, use_reentrant=True)[0].sum().backward()
    assert_near(*seen)


def test_a_direct_call_gets_the_weights():
    x, found = randn(2, LENGTH, 32), []
    for model in reversed(twins()):
        rope = model.model.rotary_emb(x, torch.arange(LENGTH, device=DEVICE)[None])
        model.model.layers[0].mlp.register_forward_hook(lambda *_: None)  # so that attention has its own trace
        model.model.layers[0](x, position_embeddings=rope)
        found.append(model.model.layers[0].self_attn(x, position_embeddings=rope, attention_mask=None)[1])
    assert_near(*found)


@pytest.mark.parametrize(("attention", "value"), [("eager", -1e9), ("sdpa", False)])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("alias", [lambda x: x, lambda x: x.detach(), lambda x: x.data])
def test_a_write_into_the_mask_is_seen(attention, value, mode, alias):
    def knock_out(_, args, kwargs):
        alias(kwargs["attention_mask"])[:, :, 3, 1] = value

    (stock, ours), inputs = twins(attention=attention), padded([1, 1, 1, 1, 1, 0])
    with mode():
        before = ours(**inputs).loss
        for model in (stock, ours):
            model.model.layers[0].register_forward_pre_hook(knock_out, with_kwargs=True)
        assert_near(after := ours(**inputs).loss, stock(**inputs).loss)
    assert abs(after - before) > 1e-3


def test_the_caller_may_reuse_its_mask_before_the_backward():
    grads = []
    for model in reversed(twins(attention="sdpa")):
        mask = torch.tensor([[1, 0, 1, 1, 1, 1]], device=DEVICE).bool()
        loss = model(**batch(1, LENGTH), attention_mask=mask).loss
        mask.fill_(True)
        grads += torch.autograd.grad(loss, model.model.layers[0].self_attn.k_proj.weight)
    assert_near(*grads, 1e-4)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_only_a_lookup_in_the_registry_sees_our_name(attention):
    config = twins(attention=attention)[1].model.layers[0].self_attn.config

    def looks_up():
        return ALL_ATTENTION_FUNCTIONS.get(config._attn_implementation)

    def branches():
        return None if config._attn_implementation == "sdpa" else ALL_ATTENTION_FUNCTIONS.get("flex_attention")

    assert (looks_up() is ALL_ATTENTION_FUNCTIONS["megawatt"]) == (attention == "sdpa")
    assert (branches() is None) == (attention == "sdpa")
    assert config._attn_implementation == attention
    assert isinstance(config, transformers.LlamaConfig)
    copy.copy(config).hidden_size = 7
    assert config.hidden_size == 32


def test_left_padding_is_right_where_only_some_layers_have_sinks():
    stock = next(tiny_models.candidates("causal", "mimo_v2_flash")).to(DEVICE)
    assert {layer.self_attn.sinks is None for layer in stock.model.layers} == {False, True}
    with megawatt.use_backend("reference"):
        assert_same_step(stock, megawatt.optimize(copy.deepcopy(stock)), padded([0, 0, 1, 1, 1, 1], [1] * LENGTH))


@pytest.mark.smoke
@pytest.mark.skipif(not hasattr(masking_utils, "build_attention_mask_from_topk"), reason="transformers is older")
def test_a_mask_of_selected_keys_is_the_one_that_sdpa_would_get():
    configs = [model.model.layers[0].self_attn.config for model in twins(attention="sdpa")]
    selected, q = torch.tensor([[[-1], [1]]], device=DEVICE), randn(1, 1, 2, 16)
    torch.testing.assert_close(*(masking_utils.build_attention_mask_from_topk(x, selected, q, 2) for x in configs))


def test_restore_also_reaches_a_module_that_was_built_from_the_config_of_an_optimized_one():
    ours = twins(attention="sdpa")[1]
    layer = ours.model.layers[0]
    layer.self_attn = type(layer.self_attn)(layer.self_attn.config, 0)
    assert b"megawatt" not in pickle.dumps(megawatt.restore(ours))
