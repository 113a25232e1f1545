"""The reader: a model's stages compute its logits, or it is refused for the right reason."""

import copy

import pytest
import quantised_models
import tiny
import torch
import transformers
from support import DEVICE
from torch import nn

import megawatt
from megawatt.engines.decode.megakernel.stages import AttentionStage, ExpertsStage, GemvStage
from megawatt.graph.guard import Guard
from megawatt.ops.matmul.formats.weight import QuantizedWeight
from megawatt.patch.integrations.quantized.mxfp4 import Mxfp4Weight
from megawatt.patch.integrations.transformers.decoding.reader import network_of
from megawatt.runtime.refusal import Refusal

WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
GROUPED_QUERIES = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
GEMMA4 = WINDOWED | {"global_head_dim": 32, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 3.0}
PER_LAYER = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 61}
SHARED_KEYS = {"num_hidden_layers": 4, "layer_types": 2 * WINDOWED["layer_types"], "num_kv_shared_layers": 2}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 16}
DELTA = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_value_head_dim": 32}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.3, "attention_multiplier": 0.1, "logits_scaling": 4.0}
ONE_GROUP = {"n_group": 1, "n_routed_experts": 8, "routed_scaling_factor": 2.5, "first_k_dense_replace": 1}
FAMILIES = {
    "llama": GROUPED_QUERIES | {"attention_bias": True, "mlp_bias": True},
    "mistral": {},
    "qwen2": WINDOWED | {"use_sliding_window": True},
    "qwen3": {"rms_norm_eps": 3e-3},
    "smollm3": {"no_rope_layers": [1, 0]},
    "gemma": {},
    "gemma2": {},
    "gemma3_text": WINDOWED,
    "gemma4_text": GEMMA4 | PER_LAYER | SHARED_KEYS,
    "gemma4_text experts": GEMMA4 | GEMMA4_EXPERTS | {"attention_k_eq_v": True, "num_global_key_value_heads": 2},
    "phi3": GROUPED_QUERIES | {"partial_rotary_factor": 0.5},
    "glm": {},
    "glm4": {},
    "granite": GRANITE,
    "olmo": {"clip_qkv": 0.8},
    "olmo2": GROUPED_QUERIES,
    "olmo3": WINDOWED,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "gpt_neox sequential": {"use_parallel_residual": False},
    "cohere2": WINDOWED,
    "phi": {},
    "starcoder2": {},
    "qwen3_moe": {"num_experts": 16},
    "qwen2_moe": {},
    "mixtral": {},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "flex_olmo": {"num_experts": 4, "num_experts_per_tok": 2},  # a norm follows experts whose weights do not sum to 1
    "granitemoe": GRANITE | {"num_local_experts": 4},
    "glm4_moe": ONE_GROUP,
    "gpt_oss": WINDOWED,
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": {},
    "qwen3_next": DELTA,
}
EDGE = 8
ROPES = {
    "linear": {"factor": 3.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 64},
    "longrope": {
        "short_factor": [1.5] * 8,
        "long_factor": [4.0] * 8,
        "factor": 32.0,
        "original_max_position_embeddings": EDGE,
    },
    "dynamic": {"factor": 4.0},
}


def build(family="llama", **changes):
    presets = tiny.MOE_FAMILIES.get(family, {}) | tiny.RECURRENT_FAMILIES.get(family, {})
    return randomised(tiny.build(family, **presets | changes))


def randomised(model):
    """Fills the tensors that start out as all zeros or all ones, and would hide a difference."""
    with torch.no_grad():
        for name, x in (*model.named_parameters(), *model.named_buffers()):
            if x.is_floating_point() and x.min() == x.max() and "embed_scale" not in name:
                x += 0.3 * torch.randn_like(x)
    return model.eval()


def read(model):
    return network_of(model, Guard(model))


def assert_computes(network, model, length=11):
    tokens = tiny.tokens(1, length)
    with torch.no_grad():
        ours = network.twin_logits(tokens[0], torch.arange(length, device=DEVICE), torch.float64)
        tiny.assert_near(ours.float(), model(tokens, use_cache=False).logits[0], 1e-5)


def assert_refused(model, reason):
    with pytest.raises(Refusal, match=reason):
        read(model)


def stages_of(network, kind):
    return [stage for stage in network.stages if isinstance(stage, kind)]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_computes_stocks_logits(name):
    model = build(name.split()[0], **FAMILIES[name])
    network = read(model)
    assert_computes(network, model)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter *= 1 + 0.1 * torch.randn_like(parameter)
    assert_computes(network, model)  # so it holds no copy of a weight


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_an_optimized_model_is_read_and_left_as_it_was(family):
    stock = build(family)
    guard, random_state = Guard(model := megawatt.optimize(copy.deepcopy(stock))), torch.get_rng_state()
    assert_computes(network_of(model, guard), stock)
    assert guard.holds()
    assert torch.equal(torch.get_rng_state(), random_state)


def with_images(family, text, vision, **options):
    config = transformers.AutoConfig.for_model(family, text_config=tiny.SIZES | text, vision_config=vision, **options)
    return randomised(transformers.AutoModelForImageTextToText.from_config(config).to(DEVICE))


def test_the_text_decoder_of_a_model_of_images():
    vision = tiny.SMALL | {"intermediate_size": 16, "image_size": 28, "patch_size": 14}
    model = with_images("gemma3", WINDOWED, vision, mm_tokens_per_image=4, image_token_index=7)
    assert_computes(read(model), model)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_vl_moe", "qwen2_5_vl", "qwen2_vl"])
def test_a_rope_of_three_axes_is_a_plain_one_for_text(family):
    text = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}}
    text |= tiny.MOE_FAMILIES["qwen3_moe"] if family.endswith("moe") else {}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 32}
    model = with_images(family, text, vision | {"embed_dim": 16, "deepstack_visual_indexes": [0]})
    assert_computes(read(model), model)


def test_a_model_that_embeds_its_placeholders_as_padding():
    model = with_images("gemma4", GEMMA4 | PER_LAYER, None, image_token_id=int(tiny.tokens(1)[0, 4]))
    assert_computes(read(model), model)


@pytest.mark.parametrize("kind", ROPES)
def test_a_scaled_rope_follows_the_length(kind):
    rope = {"rope_type": kind, "rope_theta": 100.0} | ROPES[kind]
    model = build(rope_parameters=rope, max_position_embeddings=EDGE if kind == "dynamic" else 256)
    network = network_of(model, guard := Guard(model))
    for length in (EDGE - 1, EDGE, EDGE + 1, EDGE + 5, 3):
        assert_computes(network, copy.deepcopy(model), length)
    assert guard.holds()
    tables = stages_of(network, AttentionStage)[0].rope.tables
    assert tables(3) is tables(EDGE - 1)
    assert all(len(x) >= 5000 and x.is_contiguous() and x.dtype == torch.float32 for x in tables(5000))


def test_gemmas_embedding_scale_is_rounded_as_in_stock():
    model = tiny.build("gemma", torch.bfloat16)
    assert read(model).stages[0].scale == float(torch.tensor(32**0.5).bfloat16()) != 32**0.5


@pytest.mark.parametrize("buffer", ["rotary_emb.inv_freq", "embed_tokens.embed_scale"])
def test_the_guard_sees_an_edit_of_a_buffer_that_was_read_by_value(buffer):
    network_of(model := build("gemma"), guard := Guard(model))
    model.model.get_buffer(buffer).data.mul_(0.5)
    assert not guard.holds()
    assert_computes(read(model), model)


def test_projections_of_one_input_are_consecutive_and_the_small_ones_come_first():
    stages = read(build("qwen2_moe", num_hidden_layers=1)).stages
    _, q, k, v, _, _, router, shared_gate, shared, experts, down, _ = stages
    assert q.input is k.input is v.input
    assert router.input is shared_gate.input is shared.input is experts.input
    assert (experts.router.logits, shared.times, down.residual) == (router.out, shared_gate.out, experts.out)


FOLLOWED = {
    "scaling": lambda layer: setattr(layer.self_attn, "scaling", 0.7),
    "activation": lambda layer: setattr(layer.mlp, "act_fn", nn.Mish()),
    "epsilon": lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 0.02),
    "norm": lambda layer: setattr(layer, "input_layernorm", nn.LayerNorm(32, device=DEVICE)),
}


@pytest.mark.parametrize("edit", FOLLOWED)
def test_an_edit_of_one_layer_is_followed(edit):
    model = build()
    FOLLOWED[edit](model.model.layers[1])
    assert_computes(read(model), model)


def subclass(module):
    def forward(self, *args, **kwargs):
        return super(type(self), self).forward(*args, **kwargs)

    module.__class__ = type("Own", (type(module),), {"forward": forward})


REFUSED = {
    "subclass": (subclass, "not a library's code"),
    "forward": (lambda layer: setattr(layer.mlp, "forward", lambda x: x), "layers.1.mlp is wrapped"),
    "hook": (lambda layer: layer.mlp.register_forward_hook(lambda *_: None), "layers.1.mlp is hooked"),
    "activation": (lambda layer: setattr(layer.mlp, "act_fn", nn.Hardtanh(0, 500)), "its activation, Hardtanh"),
    "norm": (lambda layer: setattr(layer, "input_layernorm", nn.Tanh()), "its Tanh is neither"),
    "norm by dtype": (lambda layer: setattr(layer, "input_layernorm", nn.RMSNorm(32)), "fixed epsilon"),
    "unknown part": (lambda layer: setattr(layer.self_attn, "indexer", nn.Linear(2, 2)), "self_attn.indexer.weight"),
    "not causal": (lambda layer: setattr(layer.self_attn, "is_causal", False), "not causal"),
    "place in the cache": (lambda layer: setattr(layer.self_attn, "layer_idx", 0), "repeated or moved"),
    "unused multiplier": (lambda layer: setattr(layer, "residual_multiplier", 1.001), "layer 1 has parts"),
    "dropout": (lambda layer: setattr(layer.self_attn.train(), "attention_dropout", 1e-9), "has dropout"),
}


@pytest.mark.parametrize("edit", REFUSED)
def test_an_edit_of_one_layer_is_refused(edit):
    model, (change, reason) = build(), REFUSED[edit]
    change(model.model.layers[1])
    assert_refused(model, reason)


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("llama", {"sliding_window": 200}, "layer 0 has parts"),  # which only its cache would apply
        ("llama", {"clip_qkv": 1e6}, "layer 0 has parts"),  # which its code does not read
        ("ministral3", {}, "layer 0 has parts"),  # whose queries grow with far positions
        ("glm4_moe", {}, "groups of experts"),
        ("deepseek_v3", {}, "latent attention"),
        ("granitemoehybrid", {}, "the recurrence of its"),
    ],
)
def test_a_model_that_computes_something_else_is_refused(family, changes, reason):
    assert_refused(build(family, **changes), reason)


def test_layers_that_stock_skips_are_refused():
    model = build()
    model.config.num_hidden_layers = 1
    assert_refused(model, "does not run its layers")


def test_a_routers_noise_is_refused_only_in_training():
    model = build("mixtral", router_jitter_noise=0.1)
    assert_computes(read(model), model)
    assert_refused(model.train(), "draws random numbers")


def test_the_users_attention_function_is_refused(monkeypatch):
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", lambda *_, **__: None)
    assert_refused(build(), "not one of transformers' own")


def adapted(family="llama", **options):
    return tiny.with_adapters(build(family), **options).eval()


def adapters_of(model):
    return [stage.matrix.adapter for stage in stages_of(read(model.get_base_model()), GemvStage)[:-1]]


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", ["llama", "phi3", "gpt2"])
def test_adapters_are_read_where_they_lie(family):
    model = adapted(family, use_rslora=True)
    network = network_of(base := model.get_base_model(), guard := Guard(base))
    with torch.no_grad():
        for parameter in (x for name, x in model.named_parameters() if "lora_" in name):
            parameter *= 1.5
    assert guard.holds()
    assert_computes(network, model)
    next(module for module in model.modules() if hasattr(module, "lora_A")).scaling["default"] = 0.1
    assert not guard.holds()


def test_an_adapters_dropout_applies_only_in_training():
    model = adapted(lora_dropout=0.25)
    assert {adapter.dropout for adapter in adapters_of(model)} == {0.0}
    assert {adapter.dropout for adapter in adapters_of(model.train())} == {0.25}


def test_a_disabled_or_merged_adapter_is_none():
    model = adapted()
    with model.disable_adapter():
        assert set(adapters_of(model)) == {None}
    model.merge_adapter()
    assert set(adapters_of(model)) == {None}


@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"use_dora": True}, "only plain LoRA"),
        ({"lora_bias": True}, "adapter has a bias"),
        ({"modules_to_save": ["lm_head"]}, "ModulesToSaveWrapper"),
        ({"modules_to_save": ["embed_tokens"]}, "ModulesToSaveWrapper"),
        ({"modules_to_save": ["norm"]}, "norm.original_module.weight"),
    ],
)
def test_other_adapters_are_refused(options, reason):
    assert_refused(adapted(**options).get_base_model(), reason)


def test_of_several_adapters_only_one_may_be_active():
    model = adapted()
    model.add_adapter("second", copy.deepcopy(model.peft_config["default"]))
    model.set_adapter("second")
    assert_computes(read(model.get_base_model()), model)
    model.base_model.set_adapter(["default", "second"])
    assert_refused(model.get_base_model(), "several active adapters")


def test_experts_in_mxfp4_stay_packed():
    model = build("gpt_oss", intermediate_size=32, num_hidden_layers=1)
    experts = model.model.layers[0].mlp.experts
    for name, rows in (("gate_up_proj", 64), ("down_proj", 32)):
        blocks = torch.randint(256, (4, rows, 1, 16), dtype=torch.uint8, device=DEVICE)
        weight = Mxfp4Weight(blocks, torch.full_like(blocks[..., 0], 123), torch.float32)
        setattr(experts, name, nn.Parameter(weight, requires_grad=False))
    network = read(model)
    assert isinstance(stages_of(network, ExpertsStage)[0].gate.weight, QuantizedWeight)
    assert_computes(network, model)


@pytest.mark.parametrize("form", ["nf4", "int4"])
def test_quantised_layers_stay_packed_under_their_adapters(form):
    model = build(hidden_size=64, intermediate_size=64, head_dim=32, num_hidden_layers=1)
    model = quantised_models.in_nf4(model) if form == "nf4" else quantised_models.in_int4(model, group=32)
    dense = quantised_models.dequantised(model)
    model, dense = (tiny.with_adapters(each).eval().get_base_model() for each in (megawatt.optimize(model), dense))
    network = read(model)
    assert all(isinstance(stage.matrix.weight, QuantizedWeight) for stage in stages_of(network, GemvStage)[:-1])
    assert_computes(network, dense)
