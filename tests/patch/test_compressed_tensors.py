"""Checkpoints of compressed-tensors give stock's results once optimized, and their weights stay packed."""

import copy
import gc

import peft
import pytest
import safetensors.torch
import torch
from quantised_models import BY_TOKEN, E4M3, compressed, dequantised, in_fp8, in_int4, in_nf4
from support import DEVICE, randn
from tiny import assert_near, assert_ran, batch, build, tokens

import megawatt
from megawatt.harness.models import Architecture
from megawatt.harness.quantized_models import build_in_int4
from megawatt.ops.matmul.formats.reference import dequantize
from megawatt.patch import floor
from megawatt.patch.integrations.quantized import input_quantization, weight_operand
from megawatt.runtime.refusal import Refusal

pytest.importorskip("compressed_tensors")
UP = "model.layers.0.mlp.up_proj"
INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}
WEIGHT_ONLY = {
    "int4": lambda model: in_int4(model, 16),
    "int4 with zero points": lambda model: in_int4(model, 16, symmetric=False),
    "int4 by channel": lambda model: in_int4(model, None, symmetric=False),
    "int8": lambda model: compressed(model, INT8 | {"symmetric": False}, form="naive-quantized"),
    "fp8 by tensor": lambda model: in_fp8(model, "tensor"),
    "fp8 by channel": in_fp8,
    "fp8 by block": lambda model: in_fp8(model, (32, 16)),
}
FP8_INPUTS = {
    "by token": BY_TOKEN,
    "by group": BY_TOKEN | {"strategy": "group", "group_size": 16},
    "static": E4M3 | {"strategy": "tensor"},
}


def small(dtype=torch.float32):
    return build("qwen2", dtype, num_hidden_layers=1)


def pair(make):
    stock = make(small())
    return stock, megawatt.optimize(copy.deepcopy(stock))


def is_packed(model):
    layers = [x for x in model.modules() if isinstance(x, torch.nn.Linear) and hasattr(x, "weight_scale")]
    return bool(layers) and all(layer.quantization_status == "compressed" for layer in layers)


def assert_same_logits(stock, ours, tolerance=2e-5):
    with torch.no_grad():
        assert_near(*(model(tokens(1, 5), use_cache=False).logits for model in (ours, stock)), tolerance)


def assert_same_gradients(stock, ours, tolerance=1e-4):
    found, expected = (model(**batch(1, 5), use_cache=False).loss for model in (ours, stock))
    trained = [{name: x for name, x in model.named_parameters() if x.requires_grad} for model in (ours, stock)]
    assert trained[0].keys() == trained[1].keys()
    assert_near(found, expected, tolerance)
    gradients = (
        torch.autograd.grad(loss, [each[name] for name in trained[0]], allow_unused=True)
        for loss, each in zip((found, expected), trained, strict=True)
    )
    for a, b in zip(*gradients, strict=True):
        assert (a is None) == (b is None)
        if b is not None:
            assert_near(a, b, tolerance)


def with_lora(model, **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("name", [*WEIGHT_ONLY, "nf4"])
def test_an_operand_is_the_librarys_weight_over_the_models_own_memory(name):
    model = (WEIGHT_ONLY | {"nf4": in_nf4})[name](small(torch.bfloat16))
    operand = weight_operand(layer := model.get_submodule(UP))
    assert torch.equal(dequantize(operand), dequantised(model).get_submodule(UP).weight)
    assert operand.values.data_ptr() in [x.data_ptr() for x in layer.parameters()]
    assert weight_operand(model.lm_head) is None


@pytest.mark.parametrize("name", ["int4 with zero points", "fp8 by block"])
def test_a_model_is_fused_and_stays_packed(name, triton_forced):
    stock, ours = pair(WEIGHT_ONLY[name])
    assert_same_logits(stock, ours)
    assert "dequantize" not in megawatt.explain(ours).backends
    assert_same_gradients(stock, ours)
    assert_ran(ours, "quantized_linear", "dequantize", "rope", "gated_mlp")
    report = megawatt.explain(ours)
    assert (report.share, report.stock, report.skipped) == (1, {}, {})
    assert is_packed(ours)
    assert not is_packed(stock)


@pytest.mark.parametrize("name", FP8_INPUTS)
def test_quantised_inputs_are_rounded_and_pass_no_gradient(name, triton_forced):
    stock, ours = pair(lambda model: in_fp8(model, inputs=FP8_INPUTS[name]))
    # A value that differs in its last bit may round to another e4m3.
    assert_same_logits(stock, ours, tolerance := 5e-2 if DEVICE == "cuda" else 1e-4)
    assert_same_gradients(stock, ours, tolerance)
    assert_ran(ours, "quantize_input", "quantized_linear", "rope")
    assert is_packed(ours)
    for layer in (ours.get_submodule(UP), dequantised(in_fp8(small(), inputs=FP8_INPUTS[name])).get_submodule(UP)):
        assert input_quantization(layer).group == FP8_INPUTS[name].get("group_size")
        with pytest.raises(Refusal, match="round their inputs"):
            weight_operand(layer)
    assert weight_operand(ours.get_submodule(UP), takes_quantized_input=True).values.dtype == torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("weights", "inputs", "reason"),
    [
        (INT8, None, "no kernel reads int8 weights in the format pack-quantized"),
        (INT8, INT8 | {"strategy": "token", "dynamic": True}, "quantises its input, to int8 by token"),
    ],
    ids=["W8A16", "W8A8"],
)
def test_the_library_computes_what_no_kernel_does(weights, inputs, reason, triton_forced):
    stock, ours = pair(lambda model: compressed(model, weights, inputs))
    assert_same_gradients(stock, ours, 5e-2 if inputs and DEVICE == "cuda" else 1e-4)
    assert_ran(ours, "rope", "swiglu")
    assert reason in megawatt.explain(ours).stock[UP]
    assert is_packed(ours)
    with pytest.raises(Refusal, match=reason):
        weight_operand(ours.get_submodule(UP))


def test_reordered_columns_are_refused():
    layer = in_int4(small(), 16).get_submodule(UP)
    layer.weight_g_idx = torch.nn.Parameter(torch.randperm(32) // 16, requires_grad=False)  # as older releases load it
    with pytest.raises(Refusal, match="g_idx"):
        weight_operand(layer)


def test_a_quantised_head_stays_packed_and_an_embedding_is_expanded(triton_forced):
    weights, options = E4M3 | {"strategy": "channel"}, {"targets": ("Linear", "Embedding"), "ignore": ()}
    stock, ours = pair(lambda model: compressed(model, weights, **options))
    assert_same_gradients(stock, ours)
    assert is_packed(ours)


def test_layers_that_fall_back_to_stock_code_read_their_packed_weights(monkeypatch):
    monkeypatch.setattr(floor, "is_on", lambda x: True)
    stock, ours = pair(WEIGHT_ONLY["int4"])
    assert_same_logits(stock, ours)
    assert_same_gradients(stock, ours)
    assert floor.REASON in megawatt.explain(ours).fallbacks["model.layers.0"]
    assert_near(torch.compile(ours.get_submodule(UP), backend="eager")(x := randn(2, 32)), stock.get_submodule(UP)(x))
    assert is_packed(ours)


@pytest.mark.parametrize("name", ["int4", "fp8 by channel"])
def test_adapters_train_on_packed_weights_and_merging_expands_their_layers(name, triton_forced):
    stock, ours = pair(WEIGHT_ONLY[name])
    stock, ours = with_lora(dequantised(stock)), with_lora(ours)
    assert_same_gradients(stock, ours)
    assert (megawatt.explain(ours).share, is_packed(ours)) == (1, True)
    stock, ours = stock.merge_and_unload(), ours.merge_and_unload()
    assert_same_logits(stock, ours)
    assert is_packed(ours.model.layers[0].mlp.down_proj)
    assert not megawatt.explain(ours).skipped


def test_it_is_saved_loaded_cast_and_restored(tmp_path, triton_forced):
    stock, ours = pair(WEIGHT_ONLY["int4 with zero points"])
    assert_same_logits(dequantised(stock), ours := copy.deepcopy(megawatt.optimize(ours)))
    for name, model in (("stock", stock), ("ours", ours)):
        model.save_pretrained(tmp_path / name)
    saved = [safetensors.torch.load_file(tmp_path / name / "model.safetensors") for name in ("stock", "ours")]
    torch.testing.assert_close(*saved, atol=0, rtol=0)

    saved[0][f"{UP}.weight_zero_point"] ^= 0x31313131
    for model in (stock, ours):
        model.load_state_dict(saved[0])
    assert_same_logits(dequantised(stock), ours)
    assert ours.get_submodule(UP).double().weight.dtype == torch.float64
    ours.get_submodule(UP).float()

    megawatt.restore(ours)
    gc.collect()
    assert [set(vars(module)) for module in ours.modules()] == [set(vars(module)) for module in stock.modules()]
    assert dict(ours.named_buffers()).keys() == dict(stock.named_buffers()).keys()
    assert torch.equal(*(model(tokens()).logits for model in (ours, stock)))
    assert not is_packed(ours)


def test_a_model_that_stock_code_has_expanded_is_reported(triton_forced):
    stock, ours = pair(WEIGHT_ONLY["int4"])
    megawatt.restore(ours)(tokens())
    assert_same_gradients(stock, megawatt.optimize(ours))
    assert "quantised" in megawatt.explain(ours).stock[UP]


@pytest.mark.parametrize("name", ["int4", "fp8 with rounded inputs"])
def test_generate_and_a_decoder_leave_the_weights_packed(name):
    make = WEIGHT_ONLY.get(name, lambda model: in_fp8(model, inputs=BY_TOKEN))
    model, options = make(small().eval()), {"max_new_tokens": 3, "do_sample": False}
    expected = dequantised(model).generate(tokens(2, 3), **options)
    assert torch.equal(megawatt.Decoder(model).generate(tokens(2, 3), **options), expected)
    assert torch.equal(megawatt.optimize(model).generate(tokens(2, 3), **options), expected)
    assert is_packed(model)
    assert "stock loop" not in str(megawatt.explain(model))


def test_the_benchmarks_model_is_loaded_packed():
    sizes = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    model = build_in_int4(Architecture("llama", sizes | {"vocab_size": 64}), DEVICE)
    operand = weight_operand(model.get_submodule(UP))
    assert (operand.format.block, operand.values.device.type) == (128, DEVICE)
    assert dequantize(operand).float().std().item() == pytest.approx(model.config.initializer_range, rel=0.05)
    assert_same_logits(dequantised(model), megawatt.optimize(model), 2e-2)
