"""Each kind of the megakernel's stages, on small models: on a GPU, or else with its source run on the CPU."""

import copy

import emulator
import pytest
import quantised_models
import tiny
import torch
from stepping import assert_accurate, build, drafted_logits, left_padded, prefilled, sized, stepped_logits
from support import DEVICE, as_older_gpu, has_megakernel
from torch.multiprocessing.reductions import StorageWeakRef

import megawatt
from megawatt.engines.decode import int8
from megawatt.engines.decode.loop import run_step
from megawatt.engines.decode.megakernel import build as megakernel_build
from megawatt.engines.decode.megakernel import engine, lowering
from megawatt.engines.decode.megakernel.lowering import split_address
from megawatt.measure.accuracy import check_accuracy
from megawatt.patch.integrations.quantized.mxfp4 import Mxfp4Weight
from megawatt.runtime.backends import registry
from megawatt.runtime.emulation import emulated
from megawatt.runtime.replay.static_graph import gc_disabled
from megawatt.runtime.targets import TARGETS

BF16, FP16 = torch.bfloat16, torch.float16
SMALL = sized(64, 96, 4, 2, 16)
WINDOWED = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 48}
DELTA |= {"layer_types": ["linear_attention", "full_attention"]}
GEMMA4 = {"num_hidden_layers": 4, "layer_types": 2 * WINDOWED["layer_types"], "num_kv_shared_layers": 2}
GEMMA4 |= {"global_head_dim": 512, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 1001}
GPT_OSS = SMALL | WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 1.0}
ONE_GROUP = {"n_group": 1, "n_routed_experts": 70, "routed_scaling_factor": 2.5, "first_k_dense_replace": 1}
CASES = {
    "llama": ("llama", BF16, 1, sized(64, 1184, 4, 1, 96, attention_bias=True, mlp_bias=True)),
    "sixteen rows, and an input in parts": ("qwen3", FP16, 13, sized(64, 2080, 2, 2, 16, num_hidden_layers=1)),
    "gemma2": ("gemma2", BF16, 2, sized(64, 96, 2, 1, 256) | WINDOWED),
    "gemma4": ("gemma4_text", BF16, 2, sized(64, 96, 2, 1, 32) | WINDOWED | GEMMA4),
    "phi3": ("phi3", FP16, 3, SMALL | {"partial_rotary_factor": 0.5}),
    "glm4, in two groups of heads": ("glm4", BF16, 1, sized(64, 96, 16, 1, 16)),
    "olmo2": ("olmo2", BF16, 2, SMALL),
    "gpt2": ("gpt2", FP16, 2, sized(160, 96, 5, 5, 32)),
    "gpt_neox": ("gpt_neox", BF16, 2, SMALL),
    "qwen3_moe": ("qwen3_moe", BF16, 3, SMALL | EXPERTS),
    "experts that come one by one": ("mixtral", BF16, 9, sized(64, 1056, 2, 1, 16, num_local_experts=3)),
    "glm4_moe": ("glm4_moe", FP16, 1, sized(128, 96, 2, 1, 16) | EXPERTS | ONE_GROUP),
    "gpt_oss": ("gpt_oss", BF16, 2, GPT_OSS),
    "qwen3_5": ("qwen3_5_text", BF16, 1, SMALL | DELTA),
    "qwen3_next": ("qwen3_next", FP16, 3, SMALL | DELTA | EXPERTS | {"shared_expert_intermediate_size": 32}),
}
# With no unsplit slots a row is split by its keys, and with many by its heads.
DRAFTS = {
    "three heads to a key": ("llama", BF16, 0, sized(96, 96, 3, 1, 128, num_hidden_layers=1)),
    "gpt_oss": ("gpt_oss", BF16, 6, GPT_OSS | {"sliding_window": 5}),
    "gemma4": ("gemma4_text", BF16, 0, CASES["gemma4"][3]),
    "qwen3_next": ("qwen3_next", FP16, 0, CASES["qwen3_next"][3]),
}
WIDE = sized(128, 2304, 2, 1, 64, num_hidden_layers=1, mlp_bias=True)
FORMATS = {
    "nf4": (BF16, 1, quantised_models.in_nf4),
    "nf4, not nested": (FP16, 9, lambda model: quantised_models.in_nf4(model, nested=False)),
    "int4": (BF16, 2, quantised_models.in_int4),
    "int4, one row": (FP16, 1, quantised_models.in_int4),
    "int4 with zero points": (FP16, 3, lambda model: quantised_models.in_int4(model, 32, symmetric=False)),
    "int4 with zero points, one row": (BF16, 1, lambda model: quantised_models.in_int4(model, 32, symmetric=False)),
    "fp8 by channel": (FP16, 1, quantised_models.in_fp8),
    "fp8 by block": (BF16, 2, lambda model: quantised_models.in_fp8(model, 128)),
    "fp8 by block, one row": (FP16, 1, lambda model: quantised_models.in_fp8(model, 128)),
}


@pytest.fixture(autouse=True)
def _forced(monkeypatch):
    # Even short rows are then split between blocks.
    monkeypatch.setattr(megakernel_build, "CONFIG", megakernel_build.MegakernelConfig(max_unsplit_slots=0))
    with megawatt.use_backend("cuda", ops="decode"), torch.no_grad():
        if has_megakernel():
            yield
        elif DEVICE == "cpu" and emulator.IS_AVAILABLE:
            monkeypatch.setattr(engine, "why_not_on", lambda _: None)
            monkeypatch.setattr(engine, "gpu_of", lambda _: (emulated() or TARGETS["sm_90"])._replace(sm_count=5))
            others = megawatt.use_backend("reference", ops=set(registry) - {"decode"})
            with emulator.emulating(seed=1) as allow, others:
                for module in (lowering, engine):
                    monkeypatch.setattr(module, "split_address", lambda x: split_address(allow(x)))
                yield
        else:
            pytest.skip("needs an NVIDIA GPU, or g++ and no GPU")


def assert_steps_follow(model, batch, stock=None, prompt=63):
    ids, mask = left_padded(batch, prompt + 3, DEVICE)  # over a page's edge
    assert_accurate(stepped_logits(megawatt.Decoder(model), ids, mask, prompt), stock or model, ids, mask)


@pytest.mark.parametrize("case", CASES)
def test_steps_meet_the_accuracy_rule(case):
    family, dtype, batch, sizes = CASES[case]
    assert_steps_follow(build(family, dtype, sizes), batch)


def assert_drafts_follow(model, stock=None, prompt=51):
    ids, mask = left_padded(1, prompt + 15, DEVICE)
    stepper = prefilled(model, ids[:, :prompt])
    assert_accurate(drafted_logits(stepper, ids, [(8, 0), (1, 7), (1, 0), (3, 2), (2, 0)]), stock or model, ids, mask)
    widest = 8 if engine.gpu_of(stepper.network).capability == 90 else stepper._draft_shape.columns
    assert set(stepper.launchers) == {(1, False), (widest, True)}


@pytest.mark.parametrize("case", [pytest.param(x, marks=pytest.mark.slow) if x == "gemma4" else x for x in DRAFTS])
def test_a_draft_is_verified_in_one_step_and_rolled_back(case, monkeypatch):
    family, dtype, unsplit_slots, sizes = DRAFTS[case]
    monkeypatch.setattr(megakernel_build, "CONFIG", megakernel_build.MegakernelConfig(max_unsplit_slots=unsplit_slots))
    assert_drafts_follow(build(family, dtype, sizes))


@pytest.mark.parametrize("case", ["gemma2", "gpt2"])
def test_a_position_is_the_slot_plus_the_row_s_offset(case):
    family, dtype, _, sizes = CASES[case]
    model, (ids, _) = build(family, dtype, sizes), left_padded(2, 40, DEVICE)
    positions, stepper = torch.arange(40, device=DEVICE).repeat(2, 1), prefilled(model, ids[:, :38])
    positions[:, 38:] += ids.new_tensor([[-30], [2500]])
    stepper.cache.offsets[:] = -30, 2500
    found = torch.stack([run_step(stepper, column.contiguous(), [0, 1]) for column in ids.t()[38:]], 1)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": positions}
    plain, exact = (each(**inputs).logits[:, 38:] for each in (model, copy.deepcopy(model).double()))
    assert check_accuracy("logits", found, plain, exact, 2).ok
    stepper.cache.offsets[0] = -41
    with pytest.raises(ValueError, match="positions must be in"):
        run_step(stepper, ids[:, 0].contiguous(), [0, 1])


def aligned(model):
    for weight in model.parameters():
        weight.data = weight.data.clone()  # on a CPU they lie in the checkpoint's file
    return model


@pytest.mark.parametrize("name", FORMATS)
def test_quantised_weights_are_read_as_they_are_loaded(name):
    dtype, batch, quantise = FORMATS[name]
    model = aligned(quantise(build("llama", dtype, WIDE)))
    assert_steps_follow(model, batch, quantised_models.dequantised(model), prompt=25)


@pytest.mark.parametrize(
    ("case", "layout"), [("gemma4", 0), ("gpt2", 1), ("qwen3_next", 1), ("fp8 by block", 1), ("nf4", 2), ("int4", -1)]
)
def test_the_code_for_99_kb_and_no_tma_meets_the_accuracy_rule(case, layout, monkeypatch):
    monkeypatch.setattr(engine, "gpu_of", lambda _: as_older_gpu()._replace(sm_count=5))
    monkeypatch.setattr(megakernel_build, "_LAYOUTS", megakernel_build._LAYOUTS[layout:])
    if case in CASES:
        family, dtype, batch, sizes = CASES[case]
        assert_steps_follow(build(family, dtype, sizes), batch)
    else:
        dtype, batch, quantise = FORMATS[case]
        model = aligned(quantise(build("llama", dtype, WIDE)))
        assert_steps_follow(model, batch, quantised_models.dequantised(model), prompt=25)


@pytest.mark.parametrize("strategy", ["token", "group", "tensor"])
def test_an_input_is_rounded_to_fp8_where_the_checkpoint_says_so(strategy):
    """The head alone is quantised, so that no earlier rounding decides where this one falls."""
    model = build("llama", BF16, sized(256, 96, 2, 1, 16, num_hidden_layers=1, tie_word_embeddings=False))
    for layer in (model.model.layers[0].self_attn.o_proj, model.model.layers[0].mlp.down_proj):
        layer.weight.zero_()
    model.model.norm.weight.fill_(1)
    e4m3, how = quantised_models.E4M3, {"strategy": strategy, "dynamic": strategy != "tensor"}
    inputs = e4m3 | how | ({"group_size": 64} if strategy == "group" else {})
    model = quantised_models.compressed(
        model, e4m3 | {"strategy": "channel"}, inputs, "float-quantized", ["lm_head"], []
    )
    ids, mask = left_padded(3, 12, DEVICE)
    found = stepped_logits(megawatt.Decoder(aligned(model)), ids, mask, 9)
    dense = quantised_models.dequantised(model)
    expected = dense(ids).logits[:, 9:]
    unrounded = dense.model(ids).last_hidden_state[:, 9:] @ dense.lm_head.weight.T
    assert (found - expected).norm() < 0.2 * (unrounded - expected).norm()


@pytest.mark.parametrize("batch", [1, 2])
def test_mxfp4_experts_are_read_as_they_are_loaded(batch):
    stock = build("gpt_oss", BF16, GPT_OSS | {"intermediate_size": 128})
    model = copy.deepcopy(stock)
    for packed, dense in zip(*((x.mlp.experts for x in each.model.layers) for each in (model, stock)), strict=True):
        for name in ("gate_up_proj", "down_proj"):
            count, cols, rows = getattr(dense, name).shape
            blocks = torch.randint(256, (count, rows, cols // 32, 16), dtype=torch.uint8, device=DEVICE)
            blocks *= getattr(dense, name).any(1)[..., None, None]  # which keeps the routers' margins
            scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8, device=DEVICE)
            weight = Mxfp4Weight(blocks, scales, BF16)
            setattr(packed, name, torch.nn.Parameter(weight, requires_grad=False))
            getattr(dense, name).copy_(weight)
    assert_steps_follow(model, batch, stock, prompt=25)


def test_int8_is_the_model_with_its_weights_rounded():
    model, (ids, mask) = build("llama", BF16, SMALL | {"mlp_bias": True}), left_padded(2, 9, DEVICE)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):  # so that the prompt, which reads these, agrees with the steps
            layer.weight.copy_(int8.fake_quantize(layer.weight))
    found = stepped_logits(megawatt.Decoder(model, precision="int8"), ids, mask, 6)
    assert_accurate(found, model, ids, mask)
    assert not torch.equal(found, stepped_logits(megawatt.Decoder(model), ids, mask, 6))


@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_a_changed_model_does_not_keep_its_old_int8_weights(backend, monkeypatch):
    model, ids = build("llama", BF16, SMALL | {"num_hidden_layers": 1}), left_padded(1, 3, DEVICE)[0]
    made, quantize = [], int8._quantize

    def note_and_quantize(*triples):
        made.extend(StorageWeakRef(values.untyped_storage()) for values in triples[1::3])
        quantize(*triples)

    monkeypatch.setattr(int8, "_quantize", note_and_quantize)
    decoder = megawatt.Decoder(model, precision="int8")
    with gc_disabled(), megawatt.use_backend(backend, ops="decode"):
        decoder.generate(ids, max_new_tokens=2, min_new_tokens=2)
        old = made.copy()
        assert not all(each.expired() for each in old)
        model.model.norm.variance_epsilon *= 2
        decoder.generate(ids, max_new_tokens=1)
        assert all(each.expired() for each in old)


def with_adapters(family, sizes, targets="all-linear", rank=12, **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=targets, init_lora_weights=False, **options)
    return peft.get_peft_model(build(family, BF16, sizes), config).eval()


@pytest.mark.parametrize(
    ("family", "targets", "batch", "dtype"),
    [("llama", "all-linear", 1, torch.float32), ("phi3", "all-linear", 3, BF16), ("llama", ["up_proj"], 9, BF16)],
)
def test_adapters_are_read_where_they_lie(family, targets, batch, dtype):
    model, (ids, mask) = with_adapters(family, SMALL, targets), left_padded(batch, 26, DEVICE)
    factors = [x for name, x in model.named_parameters() if "lora_" in name]
    for x in factors:
        x.data = x.data.to(dtype)
    decoder = megawatt.Decoder(model)
    for _ in range(2):
        assert_accurate(stepped_logits(decoder, ids, mask, 24), model.get_base_model(), ids, mask)
        for x in factors:
            x.data.add_(0.1 * torch.randn_like(x))  # as an optimizer's step


@pytest.mark.slow
def test_a_draft_goes_through_quantised_weights_and_their_adapters():
    model = aligned(quantised_models.in_nf4(build("llama", BF16, SMALL | {"intermediate_size": 128, "head_dim": 32})))
    model, dense = (tiny.with_adapters(each).eval() for each in (model, quantised_models.dequantised(model)))
    assert_drafts_follow(model, dense.get_base_model(), prompt=5)


def test_adapters_drop_out_in_training_mode_as_stock_s_do():
    model = with_adapters("llama", SMALL | {"num_hidden_layers": 1}, ["down_proj"], lora_dropout=0.3).train()
    ids, decoder = torch.full((16, 2), 5, device=DEVICE), megawatt.Decoder(model)
    torch.manual_seed(1)
    found = torch.cat([stepped_logits(decoder, ids, torch.ones_like(ids), 1)[:, 0] for _ in range(8)])
    expected = model(ids.repeat(64, 1)).logits[:, 1].float()
    assert len(found.unique(dim=0)) == len(found)
    assert 0.9 < found.std(0).mean() / expected.std(0).mean() < 1.1
    assert (found.mean(0) - expected.mean(0)).norm() < 0.2 * expected.std(0).norm()
    torch.manual_seed(1)
    assert torch.equal(found[:16], stepped_logits(decoder, ids, torch.ones_like(ids), 1)[:, 0])


@pytest.mark.parametrize("count", [1, 2])
def test_steps_repeat_after_a_rollback_of_any_count(count):
    family, dtype, batch, sizes = CASES["qwen3_next"]
    (ids, mask), rows = left_padded(batch, 12, DEVICE), list(range(batch))
    stepper, columns = prefilled(build(family, dtype, sizes), ids[:, :8], mask[:, :8]), ids.t().contiguous()
    expected = torch.stack([run_step(stepper, tokens, rows) for tokens in columns[8:]])
    stepper.cache.rollback([count] * batch)
    assert torch.equal(torch.stack([run_step(stepper, tokens, rows) for tokens in columns[-count:]]), expected[-count:])


def test_a_finished_row_changes_no_state_and_no_other_row():
    family, dtype, batch, sizes = CASES["qwen3_next"]
    decoder, (ids, mask) = megawatt.Decoder(build(family, dtype, sizes)), left_padded(batch, 10, DEVICE)
    expected = stepped_logits(decoder, ids, mask, 8)
    decoder.prefill(ids[:, :8], mask[:, :8])
    stepper = decoder._step_state.session.engine
    before, running = stepper.cache.states[0].clone(), torch.tensor([1, 0, 1], dtype=torch.int32, device=DEVICE)
    for at in range(2):
        found = run_step(stepper, ids[:, 8 + at].contiguous(), list(range(batch)), running)
        assert torch.equal(found[::2], expected[::2, at])
    assert (stepper.cache.states[0] != before).flatten(2).any(2).tolist() == [[True, False, True]]
