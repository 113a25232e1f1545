"""generate and Decoder against the stock loop. The models are in fp32, so they run on the graph engine."""

import copy
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
from support import DEVICE
from tiny import LISTED, assert_near, build, tokens, twins

import megawatt
from megawatt.engines.decode import int8
from megawatt.patch.integrations.transformers.decoding import analysis_cache


def padded(length=6):
    mask = (torch.arange(length, device=DEVICE) >= torch.tensor([[0], [3]], device=DEVICE)).long()
    return {"input_ids": tokens(2, length) * mask, "attention_mask": mask}


def assert_ours_generated(model):
    report = megawatt.explain(model)
    assert report.backends["decode"] == ["triton"]
    assert "stock loop" not in str(report)


def test_sampling_from_a_diverged_model_raises():
    model = megawatt.optimize(build(num_hidden_layers=1)).eval()
    model.generate(**padded(), max_new_tokens=1, do_sample=True)
    assert_ours_generated(model)
    model.lm_head.weight.data[5] = torch.nan
    with pytest.raises(RuntimeError, match="logits contain nan"):
        model.generate(**padded(), max_new_tokens=1, do_sample=True)


class Collector:
    def __init__(self):
        self.seen = []

    def put(self, value):
        self.seen.append((value.device.type, value.tolist(), torch.is_grad_enabled()))

    def end(self):
        self.seen.append("end")


@pytest.mark.parametrize("family", [pytest.param("llama", marks=pytest.mark.smoke), *LISTED[1:], "granite", "gpt_neox"])
def test_greedy_text_is_stock_s(family):
    stock, ours = (model.eval() for model in twins(family))
    options = padded() | {"max_new_tokens": 4, "min_new_tokens": 4}
    assert torch.equal(ours.generate(**options), stock.generate(**options))
    assert_ours_generated(ours)


@pytest.mark.parametrize("family", ["mistral", "gpt2"])
def test_a_decoder_steps_to_stock_s_logits_and_leaves_the_model_alone(family):
    model, inputs = build(family, num_hidden_layers=1).eval(), padded(11)
    ids, mask = inputs.values()
    expected = model(**inputs, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    decoder = megawatt.Decoder(model)
    found = [decoder.prefill(ids[:, :4], mask[:, :4]), *(decoder.step(ids[:, at]) for at in range(4, 11))]
    assert_near(torch.stack(found, 1), expected[:, 3:])
    assert megawatt.explain(model).patched == {}
    assert model.config._attn_implementation == "sdpa"


def test_ends_streamers_and_returned_caches_are_stock_s():
    stock, ours = twins(num_hidden_layers=1)
    free = stock.generate(**padded(), max_new_tokens=5, min_new_tokens=5, repetition_penalty=1.5)
    options = {"eos_token_id": [int(free[0, 7]), int(free[1, 9])], "repetition_penalty": 1.5, "max_new_tokens": 10**6}
    streamers = Collector(), Collector()
    found, expected = (
        model.generate(**padded(), **options, streamer=streamer, return_dict_in_generate=True)
        for model, streamer in zip((ours, stock), streamers, strict=True)
    )
    assert type(found) is type(expected)
    assert torch.equal(found.sequences, expected.sequences)
    assert found.sequences.shape[1] <= 10
    assert streamers[0].seen == streamers[1].seen
    assert_near(*(x.past_key_values.layers[0].keys[0] for x in (found, expected)))
    assert_ours_generated(ours)


@pytest.mark.smoke
def test_padding_counts_as_a_repetition_only_if_it_does_in_stock():
    (stock, ours), inputs = twins(num_hidden_layers=1), padded()
    best = stock.generate(**inputs, max_new_tokens=1, repetition_penalty=100.0)[1, -1]
    inputs["input_ids"][1, :3] = best
    assert torch.equal(*(each.generate(**inputs, max_new_tokens=1, repetition_penalty=100.0) for each in (ours, stock)))
    assert_ours_generated(ours)


def test_seeds_repeat_and_a_stream_is_the_same_text(monkeypatch):
    decoder, options = (
        megawatt.Decoder(build(num_hidden_layers=1)),
        {"do_sample": True, "top_p": 0.9, "max_new_tokens": 4},
    )
    texts = [(torch.manual_seed(seed), decoder.generate(tokens(2, 3), **options))[1] for seed in (1, 2)]
    monkeypatch.setattr(analysis_cache, "ModelAnalysis", None)  # the model is unchanged, so it is not analysed again
    torch.manual_seed(1)
    assert torch.equal(torch.stack(list(decoder.stream(tokens(2, 3), **options)), 1), texts[0][:, 3:])
    assert not torch.equal(*texts)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"attention_mask": torch.tensor([[2, 2, 2]], device=DEVICE)}, "other values than 0 and 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_we_cannot_honour_goes_to_the_stock_loop(options, reason):
    stock, ours = twins(num_hidden_layers=1)
    assert torch.equal(*(model.generate(tokens(1, 3), max_new_tokens=2, **options) for model in (ours, stock)))
    assert reason in str(megawatt.explain(ours))
    with pytest.raises(ValueError, match=reason):
        megawatt.Decoder(ours).generate(tokens(1, 3), max_new_tokens=2, **options)


@pytest.mark.parametrize(
    ("family", "reason"), [("bert", "not causal"), ("moshi", "window"), ("bloom", "of its own|no positions")]
)
def test_an_unsupported_model_goes_to_the_stock_loop(family, reason):
    window = {"sliding_window": 2} if family == "moshi" else {}
    stock, ours = (model.eval() for model in twins(family, num_hidden_layers=1, **window))
    assert torch.equal(*(model.generate(tokens(1, 3), max_new_tokens=2) for model in (ours, stock)))
    assert re.search(reason, megawatt.explain(ours).fallbacks[""])


@pytest.mark.parametrize("family", ["mamba", "rwkv"])
def test_a_decoder_refuses_a_state_that_its_cache_cannot_hold(family):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family))
    with pytest.raises(ValueError, match=r"another state|no cache"):
        megawatt.Decoder(model)


def test_a_hook_that_comes_later_still_sees_every_step():
    model, calls = megawatt.optimize(build(num_hidden_layers=1)), []
    model.generate(tokens(1, 3), max_new_tokens=2)
    model.model.norm.register_forward_hook(lambda *_: calls.append(1))
    model.generate(tokens(1, 3), max_new_tokens=4, min_new_tokens=4)
    assert len(calls) == 4


def test_adapters_count_when_added_switched_off_and_merged():
    config = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False}
    stock, ours = (
        (torch.manual_seed(1), peft.get_peft_model(model, peft.LoraConfig(**config, task_type="CAUSAL_LM")))[1]
        for model in twins(num_hidden_layers=1)
    )
    options = {"input_ids": tokens(2, 3), "max_new_tokens": 4}
    adapted = stock.generate(**options)
    assert torch.equal(ours.generate(**options), adapted)
    with stock.disable_adapter(), ours.disable_adapter():
        assert torch.equal(plain := ours.generate(**options), stock.generate(**options))
    assert not torch.equal(plain, adapted)
    assert torch.equal(ours.merge_and_unload().generate(**options), adapted)
    assert_ours_generated(ours)


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
@pytest.mark.usefixtures("dry_runs")
@torch.no_grad()
def test_int8_steps_follow_the_live_weights(family):
    model, ids = build(family, num_hidden_layers=1, tie_word_embeddings=False).eval(), tokens(2, 2)
    decoder = megawatt.Decoder(model, precision="int8")
    for _ in range(2):
        rounded = copy.deepcopy(model)
        for layer in rounded.modules():
            if isinstance(layer, torch.nn.Linear | transformers.Conv1D):
                weight = layer.weight.data if isinstance(layer, torch.nn.Linear) else layer.weight.data.t()
                weight.copy_(int8.fake_quantize(weight))
        found, cached = (decoder.prefill(ids), decoder.step(ids[:, 0]))[1], model(ids).past_key_values
        assert_near(found, rounded(ids[:, :1], past_key_values=copy.deepcopy(cached)).logits[:, 0])
        assert (found - model(ids[:, :1], past_key_values=cached).logits[:, 0]).norm() > 1e-3 * found.norm()
        model.lm_head.weight.data.neg_()  # which leaves no trace, as a merge does


def test_without_triton_a_decoder_runs_and_refuses_int8(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    model, ids = build(num_hidden_layers=1).cpu(), tokens(1, 3).cpu()
    assert torch.equal(*(each.generate(ids, max_new_tokens=2) for each in (megawatt.Decoder(model), model)))
    with pytest.raises(ValueError, match="int8 runs only on our kernels"):
        megawatt.Decoder(model, precision="int8").generate(ids, max_new_tokens=2)


def test_two_threads_each_get_their_own_text():
    stock, ours = twins(num_hidden_layers=1)
    prompts = [tokens(1, 3 + seed, seed) for seed in range(4)]
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda prompt: ours.generate(prompt, max_new_tokens=5).tolist(), prompts))
    assert found == [stock.generate(prompt, max_new_tokens=5).tolist() for prompt in prompts]


def test_an_interrupt_leaves_it_usable():
    class Interrupting(Collector):
        def put(self, value):
            super().put(value)
            if len(self.seen) == 3:
                raise KeyboardInterrupt

    stock, ours = twins(num_hidden_layers=1)
    with pytest.raises(KeyboardInterrupt), torch.inference_mode():
        ours.generate(tokens(1, 3), max_new_tokens=50, min_new_tokens=50, streamer=Interrupting())
    assert torch.equal(*(model.generate(tokens(1, 4), max_new_tokens=3) for model in (ours, stock)))


def test_bad_input_gets_a_clear_error():
    decoder = megawatt.Decoder(build(max_position_embeddings=8))
    with pytest.raises(ValueError, match=r"at most 8 tokens.*got 9"):
        decoder.generate(tokens(1, 9), max_new_tokens=1)
    with pytest.raises(IndexError, match=r"\[0, 60\]"):
        decoder.prefill(tokens(1, 2) + 61)
    with pytest.raises(RuntimeError, match="needs a prefill"):
        decoder.step(tokens(1, 1)[0])
    with pytest.raises(TypeError, match="causal language model"):
        megawatt.Decoder(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="precision"):
        megawatt.optimize(torch.nn.LayerNorm(2), precision="int8")
    learned = megawatt.optimize(build("gpt2", max_position_embeddings=8, num_hidden_layers=1))
    assert learned.generate(tokens(1, 7), max_new_tokens=2, min_new_tokens=2).shape == (1, 9)
    with pytest.raises(ValueError, match="at most 8 tokens"):
        learned.generate(tokens(1, 7), max_new_tokens=3, min_new_tokens=3)


def test_copies_generate_for_themselves_and_restore_undoes_it():
    model = megawatt.optimize(build(num_hidden_layers=1))
    text = model.generate(tokens(1, 3), max_new_tokens=2)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(other.generate(tokens(1, 3), max_new_tokens=2), text)
        assert other.generate.module is other is not model
        assert copy.deepcopy(other).generate.module is not other
    assert vars(megawatt.restore(model)).keys() == vars(build(num_hidden_layers=1)).keys()


def test_a_shallow_copy_generates_with_its_own_settings():
    model = megawatt.optimize(build(num_hidden_layers=1))
    model.generation_config.update(max_new_tokens=2, eos_token_id=None)
    other = copy.copy(model)
    other.generation_config = copy.deepcopy(model.generation_config)
    other.generation_config.max_new_tokens = 4
    assert [each.generate(tokens(1, 3)).shape[1] for each in (model, other)] == [5, 7]
    assert "shallow copy" in str(megawatt.explain(other))


@pytest.mark.hub
def test_a_pipeline_takes_our_loop():
    try:
        pipeline = transformers.pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    pipeline.model.model.layers = pipeline.model.model.layers[:1]
    pipeline.model.config.num_hidden_layers = 1
    options = {"text_inputs": "def add(", "max_new_tokens": 3, "do_sample": False}
    expected = pipeline(**options)
    megawatt.optimize(pipeline.model)
    assert pipeline(**options) == expected
    assert_ours_generated(pipeline.model)
