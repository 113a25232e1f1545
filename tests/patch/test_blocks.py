"""Whole blocks: what is fused across modules, what is saved, adapters and FP8."""

import copy
import pickle

import pytest
import torch
import transformers
from support import DEVICE, needs_fp8, randn, saved_bytes
from tiny import assert_near, assert_same_gradients, assert_same_step, batch, build, node_names, twins
from torch import nn
from torch.utils.checkpoint import checkpoint

import megawatt
from megawatt.ops.matmul.operands import quantized
from megawatt.ops.norm import invertible

pytestmark = pytest.mark.usefixtures("triton_forced")
WIDTH, HIDDEN = 144, 160


def encoder_layer(kind=nn.TransformerEncoderLayer, **options):
    torch.manual_seed(0)
    layer = kind(WIDTH, 2, HIDDEN, **{"dropout": 0.0, "batch_first": True, "device": DEVICE} | options)
    with torch.no_grad():
        for parameter in (*layer.norm1.parameters(), *layer.norm2.parameters()):
            parameter += 0.1 * torch.randn_like(parameter)
    return layer


def assert_same_pass(stock, ours, call=lambda model, x: model(x)):
    x = randn(2, 5, WIDTH)
    outputs = [call(model, x.clone().requires_grad_()) for model in (ours, stock)]
    for output in outputs:
        output.backward(x)
    assert_near(*outputs)
    assert_same_gradients(ours, stock)


def saved_per_token(model):
    def saved(tokens):
        x = randn(1, tokens, WIDTH, grad=True)
        return saved_bytes(lambda: model(x), model.parameters())

    return (saved(32) - saved(16)) // (16 * 4)


@pytest.mark.parametrize("options", [{"activation": "gelu"}, {"norm_first": True, "bias": False}], ids=str)
def test_an_encoder_layer_is_one_block(options):
    stock = encoder_layer(**options)
    ours = megawatt.optimize(copy.deepcopy(stock))
    assert_same_pass(stock, ours)
    report = megawatt.explain(ours)
    assert (report.patched[""], report.fallbacks) == ("block", {})
    assert {"qkv", "attention", "linear", "add_layer_norm", "mlp"} <= set(report.backends)
    # The input, q, k, v, attention's output, the MLP's pre-activation, and one tensor for each later norm.
    widths = 6 if ours.norm_first else 7
    assert saved_per_token(ours) == pytest.approx(widths * WIDTH + HIDDEN, abs=8)


def test_a_norm_is_inverted_only_while_its_weights_allow(monkeypatch):
    stock, checks = nn.Sequential(encoder_layer(), encoder_layer()), []
    ours, check = megawatt.optimize(copy.deepcopy(stock)), invertible._check_all_norms
    monkeypatch.setattr(invertible, "_check_all_norms", lambda: checks.append(check()))
    ours(randn(1, 2, WIDTH))
    checks.clear()
    for model in (stock, ours):
        model[1].norm1.weight.data[3] = 0
    assert_same_pass(stock, ours)
    assert len(checks) == 1


def test_the_caller_may_write_into_a_blocks_output():
    stock = nn.Sequential(encoder_layer(), nn.ReLU(inplace=True), encoder_layer(), nn.ReLU(inplace=True))
    assert_same_pass(stock, megawatt.optimize(copy.deepcopy(stock)))


def test_a_checkpoint_around_one_part_of_a_block():
    stock, ours = twins(num_hidden_layers=1)
    attention = ours.model.layers[0].self_attn
    attention.forward = lambda forward=attention.forward, **named: checkpoint(forward, use_reentrant=False, **named)
    assert_same_step(stock, ours, batch() | {"use_cache": False})


def test_dropout_in_a_block_is_replayed_by_a_checkpoint():
    ours, x = megawatt.optimize(encoder_layer(dropout=0.3)), randn(2, 5, WIDTH, grad=True)
    results = []
    for call in (ours, lambda x: checkpoint(ours, x, use_reentrant=False)):
        torch.manual_seed(1)
        results.append(torch.autograd.grad(call(x), x, x)[0])
    assert_near(*results)
    assert not torch.equal(ours(x), ours(x))


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_module_is_pytorchs_layer_and_needs_no_causal_mask(norm_first):
    stock, ours = (
        encoder_layer(kind, norm_first=norm_first)
        for kind in (nn.TransformerEncoderLayer, megawatt.nn.TransformerBlock)
    )
    mask = nn.Transformer.generate_square_subsequent_mask(5, DEVICE)
    assert_same_pass(stock, ours, lambda model, x: model(x, mask if model is stock else None, is_causal=True))


def test_berts_mlp_is_fused_across_its_two_modules():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.BertConfig(**sizes, vocab_size=61, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    stock = transformers.BertForMaskedLM(config).to(DEVICE)
    ours = megawatt.optimize(copy.deepcopy(stock))
    assert_near(ours(**batch()).loss, stock(**batch()).loss)
    assert {"mlp", "qkv", "add_layer_norm"} <= set(megawatt.explain(ours).backends)
    assert megawatt.verify(ours, **batch()).ok
    ours.bert.encoder.layer[0].intermediate.register_forward_hook(lambda *args: args[2] * 0)
    assert ours(**batch()).loss != stock(**batch()).loss


def test_a_decoder_layer_keeps_no_output_of_a_norm_and_adds_in_an_epilogue():
    ours = megawatt.optimize(build(num_hidden_layers=1))
    norm, kept = ours.model.layers[0].input_layernorm, []
    normed = norm(ours.model.embed_tokens(batch()["input_ids"]))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        hidden = ours.model(batch()["input_ids"], output_hidden_states=False).last_hidden_state
    assert not any(x.shape == normed.shape and torch.allclose(x, normed) for x in kept)
    assert type(hidden.grad_fn.next_functions[0][0]).__name__ == "MegawattMlpBackward"


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_lora_layers_keep_their_adapters(family):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", init_lora_weights=False)
    stock = peft.get_peft_model(build(family, num_hidden_layers=1), config)
    ours = megawatt.optimize(copy.deepcopy(stock))
    assert_same_step(stock, ours, batch())
    assert sum("Adapted" in name for name in node_names(ours(batch()["input_ids"]).logits)) == 4
    with torch.no_grad():
        with stock.disable_adapter(), ours.disable_adapter():
            assert_near(ours(**batch()).loss, stock(**batch()).loss)
        assert_near(ours.merge_and_unload()(**batch()).loss, stock(**batch()).loss)


@needs_fp8
@pytest.mark.parametrize("norm_first", [False, True])
def test_a_norm_quantises_its_output_as_the_gemm_would(norm_first, monkeypatch):
    ours = encoder_layer(megawatt.nn.TransformerBlock, norm_first=norm_first, precision="fp8")
    unfused, x, found = copy.deepcopy(ours), randn(2, 70, WIDTH, grad=True), []
    lookup = quantized.get
    # A recomputed output is summed in another order, and a last bit can change its rounding to FP8.
    monkeypatch.setattr("megawatt.runtime.recompute.offer", lambda *_: None)
    monkeypatch.setattr(quantized, "get", lambda x: found.append(lookup(x)) or found[-1])
    ours(x).backward(x)
    assert sum(each is not None for each in found) == 1 + norm_first
    monkeypatch.setattr(quantized, "get", lambda _: None)
    unfused(x).backward(x)
    assert_same_gradients(ours, unfused, 1e-6)


@needs_fp8
@pytest.mark.parametrize("compiled", [False, True])
def test_fp8_is_close_lasts_through_a_pickle_and_can_be_switched_off(compiled):
    stock = build(num_hidden_layers=1)
    ours = pickle.loads(pickle.dumps(megawatt.optimize(copy.deepcopy(stock), precision="fp8")))
    logits = (torch.compile(ours, backend="aot_eager") if compiled else ours)(batch()["input_ids"]).logits
    exact = stock(batch()["input_ids"]).logits
    assert 0.01 * exact.norm() < (logits - exact).norm() < 0.2 * exact.norm()
    assert_same_step(stock, megawatt.optimize(ours), batch())
