"""Models with the quantised layers of bitsandbytes and torchao are fused, and train, save and merge as stock does."""

import contextlib
import copy
import gc
import weakref

import accelerate
import peft
import pytest
import torch
import transformers
from support import DEVICE, randn
from tiny import (
    DELTA,
    WORDS,
    assert_near,
    assert_ran,
    assert_same_gradients,
    batch,
    build,
    node_names,
    tokenizer,
    tokens,
)
from torch import nn

import megawatt
from megawatt.graph import quantized, runner
from megawatt.patch.integrations.quantized.bitsandbytes import FEW_ROWS
from megawatt.runtime.replay import cache

bnb = pytest.importorskip("bitsandbytes", "0.50")
LAYER = "model.layers.0"
BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def _no_shared_state():
    cache.forget()
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def dense_weights(monkeypatch):
    """Gathers a weak reference to the memory of each weight that a forward dequantises."""
    found, dequantize = [], quantized.dequantize

    def noting(weight):
        found.append(weakref.ref((dense := dequantize(weight)).untyped_storage()))
        return dense

    monkeypatch.setattr(quantized, "dequantize", noting)
    return found


def replace_layers(root, make):
    for parent in list(root.modules()):
        for name, child in list(parent.named_children()):
            if type(child) is nn.Linear:
                layer = make(child.in_features, child.out_features, child.bias is not None)
                layer.load_state_dict(child.state_dict())
                setattr(parent, name, layer.to(DEVICE))


def in_4_bits(family="qwen2", dtype=torch.float32, **options):
    """Returns a model of one layer, by default in NF4 with nested scales, biases and widths of 32 and 48."""
    options = {"quant_type": "nf4", "compute_dtype": dtype} | options
    model = build(family, dtype, num_hidden_layers=1)
    replace_layers(model.model, lambda *args: bnb.nn.Linear4bit(*args, **options))
    model.is_loaded_in_4bit = True
    return model


def with_lora(model, **options):
    torch.manual_seed(1)
    options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options))


def pair(make):
    return make(), megawatt.optimize(make())


def assert_same_step(stock, ours, tolerance=1e-4, context=contextlib.nullcontext, shape=(1, 5)):
    with context():
        found, expected = (model(**batch(*shape), use_cache=False).loss for model in (ours, stock))
    for model, loss in ((ours, found), (stock, expected)):
        model.zero_grad()
        loss.backward()
    assert_near(found, expected, tolerance / 5)
    assert_same_gradients(ours, stock, tolerance)


def assert_freed(storages):
    gc.collect()  # Triton's interpreter leaves cycles
    assert storages
    assert all(storage() is None for storage in storages)


def assert_all_ours(model, op="dequantize"):
    report = megawatt.explain(model)
    assert (report.share, report.stock, report.skipped) == (1, {}, {})
    assert_ran(model, op, "rope")  # which is fused only within a trace


@pytest.mark.parametrize(
    "options",
    [{"quant_type": "fp4", "compress_statistics": False}, {"family": "phi3", "quant_storage": BF16}],
    ids=str,
)
def test_a_4_bit_model_is_fused_and_keeps_no_dense_weight(options, dense_weights, triton_forced):
    stock, ours = pair(lambda: in_4_bits(**options))
    assert_same_step(stock, ours)
    loss = ours(**batch(1, 5), use_cache=False).loss
    assert_freed(dense_weights)
    assert "MegawattMlpBackward" in node_names(loss)
    assert_all_ours(ours)


@pytest.mark.parametrize("case", ["default backends", "reference", "no rule for layers"])
def test_pytorchs_own_gemm_keeps_no_dense_weight_either(case, dense_weights):
    def make():
        return with_lora(in_4_bits(), target_modules=["o_proj"])

    stock, ours = make(), megawatt.optimize(make(), only=["rope"] if case == "no rule for layers" else None)
    for model in (stock, ours):
        model.get_input_embeddings().requires_grad_()
    with megawatt.use_backend(case) if case == "reference" else contextlib.nullcontext():
        loss = ours(**batch(1, 5), use_cache=False).loss
        assert "MegawattFrozenLinearBackward" in node_names(loss)
        assert_freed(dense_weights)
        assert_same_step(stock, ours)


def test_a_layer_with_adapters_is_replayed_as_one_region_that_saves_no_weight(
    dense_weights, monkeypatch, triton_forced
):
    monkeypatch.setattr(runner, "_MIN_SHARERS", 1)  # as in a deep model, whose regions are recorded at once
    stock, ours = with_lora(in_4_bits()), with_lora(megawatt.optimize(in_4_bits()))
    assert_same_step(stock, ours)
    dense_weights.clear()
    loss = ours(**batch(1, 5), use_cache=False).loss
    assert not dense_weights  # no Python ran for any op
    assert node_names(loss).count("MegawattRegionBackward") == 1
    node = loss.grad_fn
    while node.name() != "MegawattRegionBackward":
        node = node.next_functions[0][0]
    assert {(32, 32), (16, 32), (48, 32), (32, 48)}.isdisjoint(x.shape for x in node.saved_tensors)
    assert_all_ours(ours)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_model_prepared_for_kbit_training_is_checkpointed_under_autocast(use_reentrant, triton_forced):
    def make():
        model = peft.prepare_model_for_kbit_training(in_4_bits(dtype=BF16), use_gradient_checkpointing=False)
        model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
        return with_lora(model, target_modules=["q_proj", "o_proj"])

    stock, ours = pair(make)
    for _ in range(2):  # in the first, bitsandbytes casts its biases in place, which no trace may do
        assert_same_step(stock, ours, 5e-2, lambda: torch.autocast(DEVICE, BF16))
    assert_all_ours(ours)
    assert_ran(ours, "gated_mlp")


def test_adapters_are_disabled_merged_and_unloaded(triton_forced):
    stock, ours = pair(lambda: with_lora(in_4_bits()))

    def logits():
        with torch.no_grad():
            found, expected = (model(tokens(1, 5), use_cache=False).logits for model in (ours, stock))
        assert_near(found, expected)
        return expected

    adapted = logits()
    with stock.disable_adapter(), ours.disable_adapter():
        assert not torch.allclose(logits(), adapted, atol=0.1)
    assert torch.equal(logits(), adapted)
    packed = weakref.ref(ours.get_submodule(f"base_model.model.{LAYER}.mlp.up_proj").weight.untyped_storage())
    with pytest.warns(UserWarning, match="rounding"):
        stock, ours = stock.merge_and_unload(), ours.merge_and_unload()
    assert_freed([packed])
    logits()
    assert_all_ours(ours, "quantized_linear")


CHANGES = {
    "scales": lambda weight: setattr(weight.quant_state, "offset", weight.quant_state.offset * 2),
    "values": lambda weight: setattr(weight, "data", weight.data.flip(0)),
    "format": lambda weight: setattr(weight.quant_state, "quant_type", "fp4"),
}


def test_a_change_to_a_weight_or_its_state_is_noticed(triton_forced):
    stock, ours = (model.get_submodule(f"{LAYER}.mlp") for model in pair(lambda: in_4_bits(compute_dtype=None)))
    x = randn(2, 3, 32, grad=True)
    for change in CHANGES.values():
        for _ in range(4):
            before = ours(x)
        for module in (stock, ours):
            change(module.up_proj.weight)
        assert_near(ours(x), expected := stock(x))
        assert not torch.allclose(before, expected, atol=0.01)
    assert_ran(ours, "dequantize")


@pytest.mark.gpu
def test_a_moved_model_leaves_nothing_on_the_gpu_and_comes_back(triton_forced):
    stock, ours = pair(in_4_bits)
    assert_same_step(stock, ours)
    weight = ours.get_submodule(f"{LAYER}.mlp.up_proj").weight
    storages = [weakref.ref(x.untyped_storage()) for x in (weight, weight.quant_state.absmax)]
    ours.to("cpu")
    assert_freed(storages)
    assert_same_step(stock, ours.to(DEVICE))
    assert_all_ours(ours)


def test_a_model_from_transformers_is_saved_copied_and_restored(tmp_path, triton_forced):
    def load(name, **options):
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name, device_map={"": DEVICE}, **options)

    build(num_hidden_layers=1).save_pretrained(tmp_path / "dense")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    stock, ours = pair(lambda: load("dense", quantization_config=config).train())
    assert_same_step(stock, ours)
    assert_all_ours(ours)
    ours.save_pretrained(tmp_path / "saved")
    for model in (load("saved").train(), copy.deepcopy(ours)):
        assert_same_step(stock, model)
    megawatt.restore(ours)
    assert torch.equal(*(model(tokens()).logits for model in (ours, stock)))
    assert [set(vars(module)) for module in ours.modules()] == [set(vars(module)) for module in stock.modules()]


def test_the_number_of_rows_chooses_the_gemm():
    stock, ours = (model.get_submodule(f"{LAYER}.mlp") for model in pair(in_4_bits))
    with torch.no_grad():
        for _ in range(5):
            assert_near(ours(x := randn(1, 1, 32)), stock(x))
        assert FEW_ROWS in megawatt.explain(ours).fallbacks[""]
        assert "quantized_linear" not in megawatt.explain(ours).backends
        assert_near(ours(x := randn(2, 4, 32)), stock(x))
        assert_ran(ours, "quantized_linear")
        assert "dequantize" not in megawatt.explain(ours).backends
        assert_near(ours(x := randn(2, 257, 32)), stock(x))  # which differs only in a dynamic size
    assert_ran(ours, "dequantize")


def test_generate_gives_stocks_tokens():
    stock, ours = pair(in_4_bits)
    with torch.no_grad():
        assert torch.equal(*(x.generate(tokens(2, 3), max_new_tokens=6, do_sample=False) for x in (ours, stock)))


class Rescaled(nn.Module):
    """An MLP that reads its dense weight as DoRA does. On the CPU, PEFT's own code replaces the weight in each call."""

    def __init__(self, mlp):
        super().__init__()
        self.gate_proj, self.down_proj = mlp.gate_proj, mlp.down_proj

    def forward(self, x):
        weight = self.gate_proj.weight
        dense = bnb.functional.dequantize_4bit(weight.data, weight.quant_state)
        return self.down_proj(nn.functional.silu(self.gate_proj(x) / dense.norm(dim=1)))


def test_a_recurrent_layer_in_4_bits_is_traced_whole(triton_forced):
    def make():
        model = build("qwen3_5_text", **DELTA | {"layer_types": ["linear_attention"], "num_hidden_layers": 1})
        replace_layers(
            model.model, lambda *args: bnb.nn.Linear4bit(*args, quant_type="nf4", compute_dtype=torch.float32)
        )
        return model

    stock, ours = pair(make)
    assert_same_step(stock, ours)
    report = megawatt.explain(ours)
    assert (report.share, report.skipped, report.fallbacks) == (1, {}, {})


def test_a_weight_that_the_forward_dequantises_is_traced(triton_forced):
    stock, ours = pair(lambda: Rescaled(in_4_bits().get_submodule(f"{LAYER}.mlp")))
    for _ in range(2):  # the first use of a library's op caches it, which is a change of state
        assert_near(ours(x := randn(2, 3, 32, grad=True)), stock(x))
    assert_ran(ours, "dequantize")


@pytest.mark.gpu
def test_dora_over_4_bits_is_traced_and_keeps_no_dense_weight(dense_weights, triton_forced):
    stock, ours = pair(lambda: with_lora(in_4_bits(), use_dora=True, target_modules=["v_proj"]))
    for _ in range(2):
        assert_same_step(stock, ours)
    loss = ours(**batch(1, 6), use_cache=False).loss
    assert_freed(dense_weights)
    assert loss.requires_grad
    assert_all_ours(ours)


@pytest.mark.gpu
def test_the_default_backends_train_and_decode_in_bfloat16():
    def make():
        sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8, "head_dim": 64}
        model = build("llama", BF16, initializer_range=0.02, max_position_embeddings=1024, **sizes)
        replace_layers(model.model, lambda *args: bnb.nn.Linear4bit(*args, BF16, quant_type="nf4"))
        model.is_loaded_in_4bit = True
        return with_lora(model, r=16)

    stock, ours = pair(make)
    for _ in range(7):  # the last are CUDA graphs
        assert_same_step(stock, ours, 1e-1, shape=(4, 1024))
    with torch.no_grad():
        for seed in range(5):
            assert_near(
                *(model(tokens(1 + seed % 2, 1, seed), use_cache=False).logits for model in (ours, stock)), 5e-2
            )
    assert "dequantize" in megawatt.explain(ours).backends
    assert FEW_ROWS in str(megawatt.explain(ours))


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.time, self.mix = nn.Linear(1, 8), nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))

    def forward(self, x, t):
        return self.mix(x + self.time(t.view(1, 1) / 1000))


def test_a_sampler_hoists_no_dense_weight(dense_weights, triton_forced):
    diffusers, model, x = pytest.importorskip("diffusers"), Denoiser().to(DEVICE), randn(2, 65, 8)
    replace_layers(model.mix, lambda *args: bnb.nn.Linear4bit(*args, torch.float32))
    found = megawatt.Sampler(model, scheduler := diffusers.DDIMScheduler(), steps=2)(x)
    assert len(dense_weights) >= 4  # two layers, in each step or in the plain call and the capture
    scheduler.set_timesteps(2, DEVICE)
    with torch.no_grad():
        for t in scheduler.timesteps:
            x = scheduler.step(model(x, t), t, x).prev_sample
    assert_near(found, x, 1e-3)


def test_sft_follows_stock(tmp_path, triton_forced):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    data = [{"text": " ".join(WORDS[at] for at in tokens(1, 3 + seed % 3, seed)[0].tolist())} for seed in range(6)]
    options = {"max_steps": 3, "per_device_train_batch_size": 2, "learning_rate": 1e-2, "adam_epsilon": 1e-3}
    options |= {"report_to": "none", "save_strategy": "no", "logging_steps": 1, "use_cpu": DEVICE == "cpu"}

    def run(model):
        trainer = trl.SFTTrainer(
            model,
            trl.SFTConfig(str(tmp_path), bf16=False, **options),
            train_dataset=datasets.Dataset.from_list(data),
            processing_class=tokenizer(),
            peft_config=peft.LoraConfig(r=4, target_modules="all-linear"),
        )
        trainer.train()
        figures = [entry[name] for entry in trainer.state.log_history[:3] for name in ("loss", "grad_norm")]
        return figures, torch.cat([x.flatten() for name, x in model.named_parameters() if "lora_B" in name])

    stock, ours = pair(in_4_bits)
    (found, weights), (expected, stock_weights) = (torch.manual_seed(0) and run(model) for model in (ours, stock))
    assert found == pytest.approx(expected, rel=1e-4)
    assert_near(weights, stock_weights, 1e-3)
    assert_ran(ours, "dequantize", "rope")


def test_llm_int8_runs_its_own_forward_within_a_fused_layer(triton_forced):
    def make():
        options = {"has_fp16_weights": False, "threshold": 6.0}
        model = build("qwen2", num_hidden_layers=1)
        replace_layers(model.model, lambda *args: bnb.nn.Linear8bitLt(*args, **options))
        model.is_loaded_in_8bit = True
        return with_lora(model, target_modules=["v_proj"])

    stock, ours = pair(make)
    for _ in range(2):  # on a GPU, an activation that differs in its last bit may round to another integer
        assert_same_step(stock, ours, 5e-2 if DEVICE == "cuda" else 1e-4)
    assert_ran(ours, "rope", "swiglu", "add_rms_norm")
    report = megawatt.explain(ours)
    assert len(report.stock) == 7
    assert all("LLM.int8()" in reason for reason in report.stock.values())
    assert not any("forward" in vars(module) for module in megawatt.restore(ours).modules())


def by_torchao(model, name, **options):
    quantization = pytest.importorskip("torchao.quantization")
    options = {key: quantization.PerGroup(x) if key.endswith("granularity") else x for key, x in options.items()}
    config = getattr(quantization, name)(**options)
    config.set_inductor_config = False  # or it would turn on TF32 for the whole process
    quantization.quantize_(model.model, config)
    return model


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Int8WeightOnlyConfig", {}),
        ("IntxWeightOnlyConfig", {"granularity": 16, "weight_dtype": torch.int4}),
        ("Float8WeightOnlyConfig", {}),
    ],
    ids=["int8", "grouped int4", "fp8"],
)
def test_torchaos_weight_only_tensors_are_operands(name, options, dense_weights, triton_forced):
    stock, ours = (by_torchao(x, name, **options) for x in pair(lambda: build("qwen2", num_hidden_layers=1)))
    assert_same_step(stock, ours)
    assert len(dense_weights) >= 7
    assert_all_ours(ours)


def test_lora_over_torchao_is_ours(triton_forced):
    with pytest.warns(UserWarning, match="get_apply_tensor_subclass"):
        stock, ours = pair(lambda: with_lora(by_torchao(build(num_hidden_layers=1), "Int8WeightOnlyConfig")))
    assert_same_step(stock, ours)
    assert_all_ours(ours)


def test_torchao_multiplies_where_it_quantises_activations(triton_forced):
    name = "Int8DynamicActivationIntxWeightConfig"
    stock, ours = pair(lambda: by_torchao(build(num_hidden_layers=1), name, weight_granularity=16))
    with torch.no_grad():
        assert_near(*(model(tokens(2, 5), use_cache=False).logits for model in (ours, stock)), 2e-2)
    assert_ran(ours, "rope", "swiglu")
    assert "activations" in megawatt.explain(ours).stock[f"{LAYER}.mlp.up_proj"]
