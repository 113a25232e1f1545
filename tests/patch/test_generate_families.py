"""Each kind of model on the graph engine, against stock: its logits, its returned cache and its kernels."""

import gc
import weakref
from collections import Counter

import pytest
import torch
import transformers
from decoding import (
    GEMMA4,
    WINDOWED,
    assert_our_loop,
    exactly,
    idle_session,
    left_padded,
    model_of,
    stepped_logits,
    stock_logits,
    with_ours,
)
from quantised_models import dequantised, in_int4, in_nf4
from support import DEVICE
from tiny import DELTA, SIZES, assert_near, tokens, with_adapters

import megawatt
from megawatt.engines.decode import cache, graph_engine, loop, prompts, views
from megawatt.engines.decode.cache import DecodeCache
from megawatt.engines.decode.graph_engine import GraphEngine
from megawatt.patch.integrations.transformers.decoding import request_cache
from megawatt.runtime.device import interpreting
from megawatt.runtime.replay.cache import paused

FAMILIES = [
    "gemma2", "gemma4_text", "deepseek_v3", "gpt_oss", "qwen3_5_text", "qwen3_next", "nemotron_h", "granitemoehybrid",
    "falcon_h1", "lfm2",
]  # fmt: skip
ON_KERNELS = ["gemma4_text", "deepseek_v3", "gpt_oss", "qwen3_5_text", "nemotron_h"]


def assert_steps_past_a_page_s_edge(family):
    model, inputs = model_of(family), left_padded(66, (0, 61))
    decoder = megawatt.Decoder(model)
    assert_near(stepped_logits(decoder, 63, **inputs), stock_logits(model, **inputs)[:, 62:], 1e-4)
    return decoder._step_state.session.engine


@pytest.mark.parametrize("family", FAMILIES)
def test_the_reference_engine_gives_stock_s_logits(family):
    with megawatt.use_backend("reference"):
        assert isinstance(assert_steps_past_a_page_s_edge(family), GraphEngine)


@pytest.mark.parametrize("family", ON_KERNELS)
def test_a_fused_trace_gives_stock_s_logits_on_our_kernels(family):
    with megawatt.use_backend("triton", ops="decode"):
        plan = assert_steps_past_a_page_s_edge(family).plan
    assert plan.why_no_graph is None
    assert plan.why_not_fused is None


@pytest.mark.parametrize(
    "family", ["gemma4_text", "deepseek_v3", "qwen3_next", "granitemoehybrid", "falcon_h1", "lfm2"]
)
@pytest.mark.usefixtures("reference_ops")
def test_the_text_and_the_returned_cache_are_stock_s(family):
    (stock, ours), inputs = with_ours(model_of(family)), left_padded(4, (0, 2))
    free = stock.generate(**inputs, **exactly(4))
    options = {"eos_token_id": [int(free[0, 4]), int(free[1, 7])], "max_new_tokens": 9, "return_dict_in_generate": True}
    found, expected = (model.generate(**inputs, **options) for model in (ours, stock))
    assert torch.equal(found.sequences, expected.sequences)
    assert_our_loop(ours)
    caches = [result[1] for result in (found, expected)]
    assert caches[0].get_seq_length() == caches[1].get_seq_length()
    for layer, stock_layer in zip(*(each.layers for each in caches), strict=True):
        assert type(layer) is type(stock_layer)
        for name, x in vars(stock_layer).items():
            pairs = (
                zip(vars(layer)[name].values(), x.values(), strict=True)
                if type(x) is dict
                else [(vars(layer)[name], x)]
            )
            for own, theirs in pairs:
                if isinstance(theirs, torch.Tensor):
                    assert_near(own, theirs, 1e-4)
                else:
                    assert own == theirs, name


@pytest.mark.usefixtures("reference_ops")
def test_steps_that_ran_ahead_are_undone_in_the_returned_cache(monkeypatch):
    monkeypatch.setattr(loop.TokenCopy, "is_done", lambda _: False)  # as on a GPU that is behind the host
    stock, ours = with_ours(model_of("mistral", num_hidden_layers=1))
    options = {"inputs": tokens(1, 62), "max_new_tokens": 30, "return_dict_in_generate": True}
    options["eos_token_id"] = int(stock.generate(options["inputs"], **exactly(2))[0, -1])
    found, expected = (model.generate(**options)[1].layers[0] for model in (ours, stock))
    assert found.get_seq_length() == expected.get_seq_length() <= 63
    assert_near(found.keys, expected.keys)


@pytest.mark.usefixtures("reference_ops")
def test_a_long_text_outgrows_its_first_pages_and_reuses_those_of_its_window(monkeypatch):
    monkeypatch.setattr(graph_engine, "_MIN_PAGES", 1)
    monkeypatch.setattr(loop, "MAX_RESERVED", 8)
    model, inputs = model_of("gemma2", max_position_embeddings=512), left_padded(390, (0, 100))
    decoder = megawatt.Decoder(model)
    assert_near(stepped_logits(decoder, 101, **inputs), stock_logits(model, **inputs)[:, 100:], 1e-4)
    table = decoder._step_state.session.engine.cache.page_table
    assert [int(table(layer)[0].count_nonzero()) for layer in (0, 1)] == [2, 7]


@pytest.mark.usefixtures("reference_ops", "dry_runs")
@torch.no_grad()
def test_some_rows_step_and_roll_back_through_a_recurrent_state():
    (stock, ours), inputs = with_ours(model_of("qwen3_5_text")), left_padded(7, (0, 1))
    ids, expected = inputs["input_ids"], stock_logits(stock, **inputs)
    ours.generate(**inputs, max_new_tokens=1)
    plans, state = ours.generate.analyses.current().plans, DecodeCache(2, ids.device, history=4)
    engine = GraphEngine(state, plans.step)
    prompts.PromptRunner(state, plans.prompt, ours.config.hidden_size)(ids[:, :4], [0, 1], 8, False)
    for step_tokens in (ids[:, 4], ids[:, 0], ids[:, 1]):
        loop.run_step(engine, step_tokens, [0, 1])
    state.rollback([2, 3])
    assert_near(loop.run_step(engine, ids[1:, 4], [1]), expected[1:, 4], 1e-4)
    assert_near(loop.run_step(engine, ids[:, 5].flip(0), [1, 0]).flip(0), expected[:, 5], 1e-4)


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_moe"])
@pytest.mark.usefixtures("reference_ops")
def test_rows_that_have_ended_leave_the_batch(family, monkeypatch):
    for name, value in (("_COLUMN_BUCKETS", (2,)), ("_SHRINK_INTERVAL", 4), ("_MIN_STEPS_TO_SHRINK", 2)):
        monkeypatch.setattr(loop, name, value)
    monkeypatch.setattr(loop, "_MAX_STEPS_AHEAD", 0)
    (stock, ours), inputs, seen = with_ours(model_of(family)), left_padded(4, (0, 2, 1, 0)), []
    options = {"max_new_tokens": 12, "repetition_penalty": 1.3}
    options["eos_token_id"] = stock.generate(**inputs, **options)[[0, 2], 4].tolist()
    step = GraphEngine.step
    monkeypatch.setattr(GraphEngine, "step", lambda *args: (seen.append(args[3].tolist()), step(*args))[1])
    assert torch.equal(ours.generate(**inputs, **options), expected := stock.generate(**inputs, **options))
    assert seen[0][:3] == [0, 1, 0]
    assert len(seen[-1]) == 2
    assert torch.equal(ours.generate(**inputs, **options, do_sample=True, top_k=1), expected)


@pytest.mark.skipif(not interpreting(), reason="it counts the interpreter's launches")
def test_a_layer_s_step_is_eight_kernels(monkeypatch):
    def launches(layers):
        model, counts = model_of("qwen3", torch.bfloat16, num_hidden_layers=layers), Counter()
        with megawatt.use_backend("triton"), paused.set_to(True), monkeypatch.context() as patch:
            (decoder := megawatt.Decoder(model)).prefill(tokens(2, 16))
            patch.setattr("megawatt.runtime.interpreter.interpret", lambda k, *_, **__: counts.update([k.fn.__name__]))
            with torch.profiler.profile() as profile:
                decoder.step(tokens(2, 1))
        return counts + Counter(x.name for x in profile.events() if x.name in ("aten::copy_", "aten::add", "aten::mul"))

    for_one = launches(2) - launches(1)
    for_one.pop("attention_combine_kernel", None)  # so few rows split their keys
    assert for_one.total() == 8, for_one
    assert for_one["page_append_kernel"] == 1


@pytest.mark.usefixtures("reference_ops")
def test_a_mixer_with_a_bias_gets_no_padding_of_ours():
    stock, ours = with_ours(model_of("lfm2", conv_bias=True))
    assert_near(megawatt.Decoder(ours).prefill(tokens(1, 2)), stock(tokens(1, 2)).logits[:, -1])


@pytest.mark.usefixtures("reference_ops")
def test_an_adapter_s_dropout_applies_in_training_mode():
    model = with_adapters(model_of("llama", num_hidden_layers=1), lora_dropout=0.5, task_type="CAUSAL_LM").train()
    decoder, inputs = megawatt.Decoder(model), left_padded(6)
    first, second = (stepped_logits(decoder, 4, **inputs) for _ in range(2))
    assert (first != second).any(2).all()
    assert decoder._step_state.session.engine.plan.why_not_fused is None
    model.eval()
    assert_near(stepped_logits(decoder, 4, **inputs), stock_logits(model, **inputs)[:, 3:])


@pytest.mark.usefixtures("reference_ops")
def test_longrope_is_traced_on_both_sides_of_its_original_length():
    rope = {"rope_type": "longrope", "rope_theta": 10.0, "short_factor": [1.0] * 8, "long_factor": [9.0] * 8}
    sizes = {"num_hidden_layers": 1, "original_max_position_embeddings": 8}
    stock, ours = with_ours(model_of("phi3", rope_parameters=rope, initializer_range=0.5, **sizes))
    for length in (4, 9, 5):
        assert torch.equal(*(x.generate(**left_padded(length), **exactly(4)) for x in (ours, stock)))
        assert idle_session(ours).engine.plan.why_not_fused is None
    ends = {"max_new_tokens": 99, "eos_token_id": stock.generate(tokens(1, 4), **exactly(3))[0, -1].item()}
    assert torch.equal(*(x.generate(tokens(1, 4), **ends) for x in (ours, stock)))
    assert_our_loop(ours)
    assert torch.equal(*(x.generate(**left_padded(6), **exactly(4)) for x in (ours, stock)))
    assert "drops or reads its cache" in megawatt.explain(ours).fallbacks[""]


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
MULTIMODAL = {
    "gemma3": (WINDOWED, VISION | {"image_size": 8, "patch_size": 4}, "token_type_ids"),
    "gemma4": (WINDOWED | GEMMA4, VISION | {"num_key_value_heads": 1, "head_dim": 16}, "mm_token_type_ids"),
    "qwen3_5": (DELTA, {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 1}, "mm_token_type_ids"),
}


@pytest.mark.parametrize("family", MULTIMODAL)
@pytest.mark.usefixtures("reference_ops")
def test_a_model_of_text_and_images_takes_our_loop_for_text(family):
    text, vision, kinds = MULTIMODAL[family]
    config = transformers.AutoConfig.for_model(family, text_config=SIZES | text, vision_config=vision)
    config.image_token_id = 1  # within the vocabulary, as in a checkpoint
    stock, ours = with_ours(transformers.AutoModelForImageTextToText.from_config(config).to(DEVICE).eval())
    inputs, analyses = left_padded(6) | exactly(3), set()
    inputs[kinds] = torch.zeros_like(inputs["input_ids"])
    for _ in range(2):
        assert torch.equal(ours.generate(**inputs), stock.generate(**inputs))
        analyses.add(ours.generate.analyses.current())
    assert_our_loop(ours)
    assert len(analyses) == 1
    assert idle_session(ours).engine.plan.why_not_fused is None


@pytest.mark.usefixtures("reference_ops")
def test_a_replayed_request_follows_the_settings_and_the_prompt(monkeypatch):
    stock, ours = with_ours(model_of("llama", num_hidden_layers=1))

    def assert_same(prompt, **options):
        text = ours.generate(prompt, **options)
        assert torch.equal(text, stock.generate(prompt, **options))
        return text

    for length in (3, 3, 3, 5):
        text = assert_same(tokens(2, length), max_new_tokens=3)
    with monkeypatch.context() as patch:
        patch.setattr(request_cache, "parse_request", None)
        assert_same(tokens(2, 4), max_new_tokens=3)
    assert_same(left_padded(6)["input_ids"], max_new_tokens=3)  # whose mask transformers infers
    stock.generation_config.eos_token_id = ours.generation_config.eos_token_id = text[:, 5].tolist()
    assert assert_same(tokens(2, 5), max_new_tokens=3).shape[1] == 6
    for length in (3, 3, 3, 5):
        assert assert_same(tokens(1, length, 1), max_length=7, min_length=7).shape[1] == 7


EDITS = {
    "a hook": lambda model, calls: model.model.norm.register_forward_hook(lambda *_: calls.append(1)),
    "an attribute": lambda model, _: setattr(model.model.norm, "variance_epsilon", 10.0),
    "a setting": lambda model, _: setattr(model.generation_config, "temperature", 0.1),
    "freed memory": lambda model, _: model.double(),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("length", [3, 20], ids=["the same bucket", "another"])
@pytest.mark.usefixtures("reference_ops")
def test_a_call_that_starts_before_its_guards_fail_leaves_no_trace(edit, length, monkeypatch):
    (_, fresh), (_, used) = (with_ours(model_of("llama", num_hidden_layers=1)) for _ in range(2))
    options, started, begin = {"do_sample": True, **exactly(4)}, [], DecodeCache.begin
    for _ in range(3):
        used.generate(tokens(2, 3), **options)
    cache = idle_session(used).engine.cache
    monkeypatch.setattr(DecodeCache, "begin", lambda self, *args: (started.append(self), begin(self, *args))[1])

    def outcome(model):
        EDITS[edit](model, calls := [])
        torch.manual_seed(1)
        return model.generate(tokens(2, length), **options).tolist(), calls, torch.rand(1, device=cache.device).item()

    assert outcome(used) == outcome(fresh)
    assert (cache in started) == (edit != "freed memory")


@pytest.mark.usefixtures("reference_ops")
def test_a_state_of_the_model_keeps_its_cache_only_once_it_has_come_back():
    stock, ours = with_ours(model_of("llama", num_hidden_layers=1))
    options, analyses, holding = {"inputs": tokens(2, 3), **exactly(4)}, set(), []
    for eps in (1e-6, 10.0) * 2:
        stock.model.norm.variance_epsilon = ours.model.norm.variance_epsilon = eps
        assert torch.equal(ours.generate(**options), stock.generate(**options))
        analyses.add(ours.generate.analyses.current())
        holding.append(sum(each.idle_bytes() > 0 for each in analyses))
    assert holding == [1, 1, 2, 2]


@pytest.mark.parametrize(
    ("owner", "name"),
    [(views, "append"), (cache, "_extended"), (views.StepView, "commit")],
    ids=["prompt", "growth", "capture"],
)
@pytest.mark.usefixtures("reference_ops")
def test_running_out_of_memory_is_a_clear_error_that_frees_the_call_s_memory(owner, name, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("injected")

    (stock, ours), made, build = with_ours(model_of("llama", num_hidden_layers=1)), [], DecodeCache.__init__
    monkeypatch.setattr(
        DecodeCache, "__init__", lambda self, *args: (made.append(weakref.ref(self)), build(self, *args))[1]
    )
    monkeypatch.setattr("megawatt.patch.integrations.transformers.decoding.analysis.MAX_RESERVED", 1)
    options = {"inputs": tokens(1, 63), **exactly(4)}
    gc.disable()
    try:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, fail)
            with pytest.raises(torch.OutOfMemoryError, match=r"1 sequence.*freed.*injected") as caught:
                ours.generate(**options)
        assert [each() for each in made] == [None], f"{caught.value} still holds the cache"
    finally:
        gc.enable()
    monkeypatch.undo()
    assert torch.equal(ours.generate(**options), stock.generate(**options))
    assert_our_loop(ours)


@pytest.mark.parametrize("quantise", [in_nf4, lambda model: in_int4(model, group=16)], ids=["nf4", "int4"])
def test_a_quantised_model_has_a_fused_trace(quantise):
    model = quantise(model_of("llama", num_hidden_layers=1, hidden_size=64, intermediate_size=64, head_dim=32))
    dense, inputs = dequantised(model), left_padded(6)
    assert torch.equal(
        megawatt.optimize(model).generate(**inputs, **exactly(3)), dense.generate(**inputs, **exactly(3))
    )
    assert_our_loop(model)
    assert idle_session(model).engine.plan.why_not_fused is None


@pytest.mark.usefixtures("reference_ops")
def test_under_autocast_the_cache_has_attention_s_dtype():
    stock, ours = with_ours(model_of("llama", num_hidden_layers=1))
    with torch.autocast(DEVICE, torch.bfloat16):
        decoder, inputs = megawatt.Decoder(ours), left_padded(6)
        found, expected = stepped_logits(decoder, 4, **inputs), stock_logits(stock, **inputs)[:, 3:]
    assert_near(found, expected.float(), 3e-2)
    engine = decoder._step_state.session.engine
    assert (engine.cache.pages[0][0].dtype, engine.plan.why_not_fused) == (torch.bfloat16, None)


@pytest.mark.usefixtures("reference_ops")
def test_a_forward_that_has_no_trace_runs_on_the_pages_and_says_so():
    stock, ours = with_ours(model_of("doge", num_hidden_layers=1))  # which computes with its mask and its values
    assert torch.equal(*(model.generate(**left_padded(6), **exactly(4)) for model in (ours, stock)))
    assert_our_loop(ours)
    assert "not as a whole" in megawatt.explain(ours).fallbacks[""]
