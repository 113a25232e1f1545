"""Each part of a dense model's layer reaches a fused op, however its forward spells it."""

import copy
from collections import Counter, UserDict

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from support import DEVICE, randn
from tiny import BOTH, LEFT, RIGHT, SIZES, assert_near, assert_same_step, batch, build, padded, tokens
from torch import nn

import megawatt
from megawatt.graph.call import Call, DynamicSizes
from megawatt.graph.filling import SliceFilling
from megawatt.graph.guard import Guard
from megawatt.graph.rewriter import Options
from megawatt.graph.rules import PATTERNS, fused
from megawatt.graph.sizes import Sizes
from megawatt.graph.trace import trace
from megawatt.graph.tracer import FILLED_UNSEEN, active_tracer
from megawatt.graph.undo import unchanging
from megawatt.ops.rope.reference import rotate_half
from megawatt.patch.base import patch_of
from megawatt.runtime.refusal import Refusal
from megawatt.runtime.replay import cache as plans

pytestmark = pytest.mark.usefixtures("triton_forced")
LATENT = {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 16, "kv_lora_rank": 16, "q_lora_rank": 16}
GEMMA4 = {"global_head_dim": 32, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 61}
FAMILIES = {
    "qwen3": {},
    "gemma3_text": {},
    "gemma4_text": GEMMA4
    | {"layer_types": ["full_attention"], "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "phi3": {"partial_rotary_factor": 0.5},
    "glm4": {},
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 1, "experts_implementation": "eager"},
    "deepseek_v3": LATENT | {"head_dim": 8, "num_key_value_heads": 2},
}
# What a norm, a rotation or a gate leaves behind if no rule takes it.
UNFUSED = {"rsqrt", "pow", "neg", "sub", "stack", "repeat_interleave", "chunk", "silu", "gelu"}


def step_inputs():
    return batch(2, 5) | {"use_cache": False}


def calls_in(program):
    return Counter(node.kind or getattr(node.target, "__name__", "") for node in program.nodes)


def programs_of(model):
    """Returns the fused program of each layer that has run, or of its attention if the layer has none."""
    patches = (patch_of(module, name) for module in model.modules() for name in ("block", "projections"))
    entries = (entry for x in patches if x and x.traces for found in x.traces.entries.values() for entry in found)
    return [entry.result.trace.program for entry in entries if not isinstance(entry.result, str)]


def rope_options_in(program):
    return [x for node in program.nodes for x in node.args if type(x).__name__ == "RopeOptions"]


def with_lora(model):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))


@pytest.mark.parametrize("family", FAMILIES)
def test_q_and_k_take_one_rope_with_their_norms_and_unrotated_columns(family):
    stock = build(family, num_hidden_layers=1, **FAMILIES[family])
    ours = megawatt.optimize(copy.deepcopy(stock))
    assert_same_step(stock, ours, step_inputs())
    (program,) = programs_of(ours)
    (options,) = rope_options_in(program)
    assert (options.eps is not None) == hasattr(stock.model.layers[0].self_attn, "q_norm")
    assert UNFUSED.isdisjoint(calls := calls_in(program))
    assert calls["cat"] == (family == "deepseek_v3")  # of its keys
    assert not any("rope" in reason for reason in megawatt.explain(ours).skipped.values())


@pytest.mark.parametrize(("family", "dtype"), [("qwen3", torch.bfloat16), ("gemma4_text", torch.float32)], ids=str)
def test_normed_heads_meet_the_accuracy_rule_under_autocast(family, dtype):
    model = build(family, dtype, num_hidden_layers=1, **FAMILIES[family])
    for norm in (model.model.layers[0].self_attn.q_norm, model.model.layers[0].self_attn.k_norm):
        norm.float()
    with torch.autocast(DEVICE, torch.bfloat16):
        report = megawatt.verify(megawatt.optimize(model), **batch())
    assert report.ok, report
    assert {x.eps for program in programs_of(model) for x in rope_options_in(program)} == {1e-6}


def test_merged_layers_with_adapters_give_their_gradients_in_one_piece():
    stock = with_lora(build("phi3", num_hidden_layers=1))
    ours = megawatt.optimize(copy.deepcopy(stock))
    assert_same_step(stock, ours, step_inputs())
    calls = calls_in(*programs_of(ours))
    assert [calls[name] for name in ("split", "merged_glu", "chunk", "__getitem__")] == [1, 1, 0, 0]


def sharing_twins():
    kinds = {"layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1, "num_key_value_heads": 2}
    stock = build("gemma4_text", **GEMMA4, **kinds)
    return stock, megawatt.optimize(copy.deepcopy(stock))


@pytest.mark.parametrize("checkpoints", [False, True])
def test_layers_that_share_keys_and_values_are_traced_whole(checkpoints, monkeypatch):
    monkeypatch.setattr(plans, "_PLAIN_CALLS", 0)  # so that the second step is recorded
    stock, ours = sharing_twins()
    if checkpoints:
        ours.gradient_checkpointing_enable({"use_reentrant": False})
    for _ in range(1 if checkpoints else 2):
        assert_same_step(stock, ours, step_inputs())
    assert not megawatt.explain(ours).skipped
    assert {len(program.outputs) for program in programs_of(ours)} == {1, 3}


@pytest.mark.smoke
@pytest.mark.parametrize(("checkpoints", "ranges"), [(False, LEFT), (True, RIGHT)], ids=str)
def test_layers_that_share_keys_and_values_run_flat(checkpoints, ranges, rows_run):
    stock, ours = sharing_twins()
    if checkpoints:
        ours.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same_step(stock, ours, padded(ranges))
    assert rows_run == [15 + (ranges == LEFT)] * 3
    with megawatt.use_backend("reference"):
        assert_same_step(stock, ours, padded(ranges) | {"labels": padded(ranges)["input_ids"]})
    assert "padded" in rows_run


def test_shared_keys_keep_their_padding_under_a_hook_or_a_reentrant_checkpoint(rows_run):
    def with_a_hook(model):
        def keep(_, __, kwargs):
            kept.append(kwargs["shared_kv_states"]["full_attention"])

        model.model.layers[1].self_attn.register_forward_pre_hook(keep, with_kwargs=True)

    def reentrant(model):
        model.gradient_checkpointing_enable({"use_reentrant": True})

    kept = []
    for change, reason in ((with_a_hook, "sees the keys"), (reentrant, "reentrant")):
        stock, ours = sharing_twins()
        change(stock), change(ours)
        with megawatt.use_backend("reference"):
            assert_same_step(stock, ours, padded())
        assert reason in megawatt.explain(ours).fallbacks["model"]
    torch.testing.assert_close(*kept, atol=1e-4, rtol=1e-4)
    assert rows_run == []


@pytest.mark.smoke
def test_the_callers_mapping_gets_the_shared_keys_and_values_and_decoding_reads_them():
    stock, ours = (model.eval() for model in sharing_twins())
    mapping = getattr(transformers.cache_utils, "KVSharingDict", UserDict)  # later releases copy any other kind
    theirs, found = mapping(), mapping()
    stock.model(tokens(1, 3), shared_kv_states=theirs)
    ours.model(tokens(1, 3), shared_kv_states=found)
    assert list(found) == ["full_attention"]
    torch.testing.assert_close(found.data, theirs.data, atol=1e-4, rtol=1e-4)
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    assert torch.equal(ours.generate(tokens(1, 3), **options), stock.generate(tokens(1, 3), **options))


def with_an_image(family):
    """Returns a model of text and images, and inputs in which token 60 stands for a part of one image."""
    text, ids = SIZES | {"num_hidden_layers": 1}, tokens(1, 8).clamp(max=56)
    vision = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 2}
    ids[0, 2:6] = 60
    if family == "gemma3":
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 4}
        settings = {"mm_tokens_per_image": 4, "image_token_index": 60}
        inputs = {"pixel_values": randn(1, 3, 4, 4), "token_type_ids": (ids == 60).long()}
    else:
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
        vision |= {"depth": 1, "num_heads": 1, "out_hidden_size": 32, "deepstack_visual_indexes": [0]}
        settings = {"image_token_id": 60}
        grid = torch.tensor([[1, 4, 4]], device=DEVICE)
        inputs = {"pixel_values": randn(16, 24), "image_grid_thw": grid, "mm_token_type_ids": (ids == 60).long()}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config).to(DEVICE).train()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("language_model" in name)
        if not parameter.any():  # as Gemma's projection of images is at first
            nn.init.normal_(parameter, std=0.2)
    return model, inputs | {"input_ids": ids, "labels": ids.masked_fill(ids == 60, -100), "use_cache": False}


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_the_language_model_is_fused_beside_an_image(family, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    stock, inputs = with_an_image(family)
    ours = megawatt.optimize(copy.deepcopy(stock))
    assert_same_step(stock, ours, inputs)
    (program,) = programs_of(ours.model.language_model)
    assert [x.eps for x in rope_options_in(program)] == [1e-6]
    assert UNFUSED.isdisjoint(calls_in(program))
    assert "linear_cross_entropy" in megawatt.explain(ours).backends


@pytest.mark.parametrize(("attention", "padding"), [("sdpa", (3, 0)), ("eager", (0, 3))])
def test_the_dense_masks_of_a_batch_with_images_let_it_run_flat(attention, padding, rows_run, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    stock, inputs = with_an_image("gemma3")
    stock.set_attn_implementation(attention)
    ours, ids = megawatt.optimize(copy.deepcopy(stock)), F.pad(inputs["input_ids"], padding)
    ids = torch.cat((ids, F.pad(tokens(1, 2).clamp(max=56), (0, 9))))
    inputs |= {"input_ids": ids, "attention_mask": (ids > 0).long(), "token_type_ids": (ids == 60).long()}
    assert_same_step(stock, ours, inputs | {"labels": ids.masked_fill(ids % 60 == 0, -100)})
    assert rows_run == [10 + bool(padding[0])] * 2


@pytest.mark.parametrize("family", ["phi3", "ministral3"])
def test_an_empty_slice_and_a_scale_by_position_run_flat(family, rows_run):
    stock = build(family, num_hidden_layers=1)
    if family == "ministral3":
        stock.config.rope_parameters["original_max_position_embeddings"] = 2  # so that the scale differs by position
    with megawatt.use_backend("reference"):
        assert_same_step(stock, megawatt.optimize(copy.deepcopy(stock)), padded(BOTH))
    assert rows_run == [15, 15]


def fused_twin(function, *shapes):
    """Fuses a function of tensors, checks its outputs and gradients, and returns the program."""
    holder, inputs = nn.Module(), [randn(*shape, grad=at < 2) for at, shape in enumerate(shapes)]
    vars(holder)["forward"] = function

    def filling(*args):
        with SliceFilling(active_tracer.value):
            return function(*args)

    call, guard = Call(inputs, {}, DynamicSizes()), Guard(holder)
    traced = trace(filling, call, guard, Sizes(call.sizes), "asked")
    program, _ = fused(traced.program, Options(PATTERNS, has_dynamic_sizes=True))
    found, expected = program.compile()(*traced.held(guard), *inputs, *call.sizes), function(*inputs)
    weights = [torch.randn_like(x) for x in expected]
    grads = (torch.autograd.grad(x, inputs[:2], weights, materialize_grads=True) for x in (found, expected))
    for ours, theirs in zip((*found, *next(grads)), (*expected, *next(grads)), strict=True):
        assert_near(ours, theirs)
    return program


def rotated(x, cos, sin):
    return x * cos[:, None] + rotate_half(x, False) * sin[:, None]


def as_complex(x, cos, sin):
    numbers = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(numbers * torch.complex(cos, sin)[:, None]).flatten(3).type_as(x)


def pairwise(x, cos, sin, wrong=False):
    (a, b), cos, sin = x.unflatten(-1, (-1, 2)).unbind(-1), cos[:, None], sin[:, None]
    return torch.stack((a * cos - b * sin, (b if wrong else a) * sin + b * cos), -1).flatten(-2)


def normed(x):
    return F.rms_norm(x, x.shape[-1:], eps=0.1)


# Each has the width of its tables for a head of 16, and the fields of the options that it must come to, if any.
SPELLINGS = {
    "complex": (as_complex, 8, {"tables": "complex"}),
    "pairwise": (pairwise, 8, {"tables": "pairs", "interleaved_out": True}),
    "not a rotation": (lambda *args: pairwise(*args, wrong=True), 8, None),
    "normed, at the end": (
        lambda x, *tables: torch.cat(((y := normed(x))[..., :4], rotated(y[..., 4:], *tables)), -1),
        12,
        {"at_end": True, "eps": 0.1},
    ),
    "parts that change places": (
        lambda x, *tables: torch.cat((x[..., 12:], rotated(x[..., :12], *tables)), -1),
        12,
        {"at_end": False},
    ),
    "a norm that is read twice": (lambda x, *tables: rotated(y := normed(x), *tables) + y, 16, {"eps": None}),
    "a LayerNorm": (lambda x, *tables: rotated(F.layer_norm(x, (16,)), *tables), 16, {"eps": None}),
}


@pytest.mark.parametrize(("rotate", "width", "expected"), SPELLINGS.values(), ids=SPELLINGS)
def test_a_rotation_is_fused_as_far_as_it_matches(rotate, width, expected):
    def both(q, k, cos, sin):
        return rotate(q, cos, sin), rotate(k, cos, sin)

    found = rope_options_in(fused_twin(both, (2, 4, 3, 16), (2, 1, 3, 16), (2, 3, width), (2, 3, width)))
    assert [{name: getattr(x, name) for name in expected or ()} for x in found] == [expected] * bool(expected)


@pytest.mark.parametrize("gate_half", [0, 1])
def test_either_half_may_be_the_gate(gate_half):
    def gated(x, y):
        halves = (x * y).split(12, -1)
        return (halves[1 - gate_half] * F.gelu(halves[gate_half], approximate="tanh"),)

    assert calls_in(fused_twin(gated, (2, 3, 24), (2, 3, 24)))["merged_glu"] == 1


def filled(a, b, between=lambda *_: None, end=8):
    out = a.new_empty(*a.shape[:-1], 8)
    out[..., 4:end].copy_(b := b[..., : end - 4] * 2)
    between(out, b)
    out[..., :4].copy_(a)
    return (out * 3,)


def test_slices_that_fill_an_empty_tensor_are_a_cat():
    calls = calls_in(fused_twin(filled, (2, 3, 4), (2, 3, 4)))
    assert (calls["cat"], calls["new_empty"]) == (1, 0)


@pytest.mark.parametrize(
    "options",
    [{"end": 7}, {"between": lambda out, _: out.zero_()}, {"between": lambda _, b: b.mul_(2)}],
    ids=["a gap", "another write", "a changed source"],
)
def test_other_ways_to_fill_it_are_refused(options):
    with pytest.raises(Refusal, match=FILLED_UNSEEN):
        fused_twin(lambda a, b: filled(a, b, **options), (2, 3, 4), (2, 3, 4))


def test_a_change_to_a_module_s_bookkeeping_is_refused_and_undone():
    module, register = nn.Identity(), nn.Module.register_state_dict_pre_hook
    guard = Guard(module)
    guard.add_code(register.__code__, register.__globals__)
    with pytest.raises(Refusal, match="changes the module"), unchanging(guard):
        register(module, print)
    assert not module._state_dict_pre_hooks


def test_the_first_use_of_an_op_s_overload_is_no_change():
    library = torch.library.Library("first_use", "DEF")
    library.define("same(Tensor x) -> Tensor")
    guard = Guard(nn.Identity())
    guard.add_binding({"op": torch.ops.first_use.same}, "op")
    with unchanging(guard):
        overload = torch.ops.first_use.same.default
    assert torch.ops.first_use.same.default is overload
