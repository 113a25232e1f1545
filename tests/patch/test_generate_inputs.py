"""Calls of generate with embeddings, positions or images, and models that prepare their own inputs."""

import itertools
from functools import wraps

import peft
import pytest
import torch
import transformers
from decoding import GEMMA4, WINDOWED, assert_our_loop, exactly, given, left_padded, model_of, with_ours
from support import DEVICE, randn
from tiny import DELTA, SIZES, assert_near, tokens

import megawatt
from megawatt.patch.integrations.transformers.decoding.support import CACHE_NAMES

pytestmark = pytest.mark.usefixtures("reference_ops")
WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True}
IMAGE, START = 60, 59
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 1, "out_hidden_size": 32}
QWEN_VISION |= {"patch_size": 2, "temporal_patch_size": 1, "num_position_embeddings": 16}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}}
MULTIMODAL = {
    "gemma3": (WINDOWED, VISION | {"image_size": 8, "patch_size": 4}),
    "gemma4": (WINDOWED | GEMMA4, VISION | {"num_key_value_heads": 1, "head_dim": 16, "pooling_kernel_size": 2}),
    "qwen3_vl": (MROPE, QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "qwen3_5": (DELTA, QWEN_VISION),
}


def assert_same_logits(pair, **options):
    """Compares both our loop of steps in Python and the one that runs ahead."""
    expected, found = (model.generate(**options, **WITH_LOGITS) for model in pair)
    assert_near(torch.stack(found.logits), torch.stack(expected.logits), 1e-4)
    assert torch.equal(pair[1].generate(**options), expected.sequences)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_embeddings_positions_and_any_mask(family):
    pair, inputs = with_ours(model_of(family, num_hidden_layers=1)), left_padded(6)
    ids, mask = inputs.values()
    holes = mask * torch.tensor([[1, 0, 1, 1, 1, 0], [1, 1, 1, 1, 0, 1]], device=DEVICE)
    for options in (
        {"inputs_embeds": randn(2, 6, 32), "attention_mask": mask},
        {"inputs_embeds": randn(2, 6, 32), "input_ids": ids, "repetition_penalty": 5.0},
        inputs | {"position_ids": 3 * tokens(2, 6)},
        {"input_ids": ids, "attention_mask": holes},
        inputs | {"prefill_chunk_size": 4},
    ):
        assert_same_logits(pair, **options, **exactly(4))
    assert_our_loop(pair[1])


def multimodal_pair(family):
    text, vision = MULTIMODAL[family]
    config = transformers.AutoConfig.for_model(family, text_config=SIZES | text, vision_config=vision)
    config.image_token_id, config.vision_start_token_id, config.mm_tokens_per_image = IMAGE, START, 4
    model = transformers.AutoModelForImageTextToText.from_config(config).to(DEVICE).eval()
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    return with_ours(model)


def with_images(family):
    """Returns two prompts, each with an image of four tokens."""
    ids = torch.tensor([[5, 6, START, *[IMAGE] * 4, 7, 8], [0, 0, START, *[IMAGE] * 4, 9, 3]], device=DEVICE)
    inputs, kinds = {"input_ids": ids, "attention_mask": (ids != 0).long()}, (ids == IMAGE).long()
    if family == "gemma3":
        return inputs | {"token_type_ids": kinds, "pixel_values": randn(2, 3, 8, 8)}
    if family == "gemma4":
        places = torch.tensor([[[x, y] for y in range(4) for x in range(4)]] * 2, device=DEVICE)
        return inputs | {"mm_token_type_ids": kinds, "pixel_values": randn(2, 16, 768), "image_position_ids": places}
    grid = torch.tensor([[1, 4, 4]] * 2, device=DEVICE)
    return inputs | {"mm_token_type_ids": kinds, "pixel_values": randn(32, 12), "image_grid_thw": grid}


@pytest.mark.parametrize("family", MULTIMODAL)
def test_images_go_through_the_stock_prompt_once_and_then_our_steps(family, monkeypatch):
    pair, inputs, encodings = multimodal_pair(family), with_images(family), itertools.count()
    encode = (kind := type(pair[1].model)).get_image_features
    monkeypatch.setattr(
        kind, "get_image_features", wraps(encode)(lambda *a, **k: (next(encodings), encode(*a, **k))[1])
    )
    assert_same_logits(pair, **inputs, **exactly(4))
    assert next(encodings) == 3
    assert_our_loop(pair[1])
    pair[1].lm_head.register_forward_hook(lambda *_: None)  # which is found only after the call has been prepared
    assert torch.equal(*(model.generate(**inputs, **exactly(2)) for model in pair))
    assert next(encodings) == 6


def test_a_second_turn_after_an_image_keeps_its_positions():
    def logits_of(model):
        cache = given(model, transformers.DynamicCache(config=model.config))
        text = torch.cat((model.generate(**inputs, **exactly(2), **cache), tokens(2, 3) % START), 1)
        mask = torch.cat((inputs["attention_mask"], torch.ones_like(text[:, 9:])), 1)
        return torch.stack(model.generate(text, attention_mask=mask, **exactly(3), **cache, **WITH_LOGITS).logits)

    (stock, ours), inputs = multimodal_pair("qwen3_vl"), with_images("qwen3_vl")
    assert_near(logits_of(ours), logits_of(stock), 1e-4)
    assert_our_loop(ours)


def cache_of(inputs):
    return next(inputs[name] for name in CACHE_NAMES if name in inputs)


PREPARATIONS = {
    "reads the length": (lambda inputs: cache_of(inputs).get_seq_length(), None),
    "changes tokens": (lambda inputs: inputs.update(input_ids=60 - inputs["input_ids"]), None),
    "changes positions": (lambda inputs: inputs.update(position_ids=2 * inputs["position_ids"]), None),
    "changes the mask": (lambda inputs: inputs["attention_mask"][:, 3:-4].zero_(), "a mask of its own"),
    "changes the cache": (
        lambda inputs: cache_of(inputs).get_seq_length() == 8 and cache_of(inputs).layers[0].values.neg_(),
        "reads its cache",
    ),
}


@pytest.mark.parametrize("name", PREPARATIONS)
def test_a_model_s_own_preparation_runs_for_every_step(name):
    class Own(transformers.LlamaForCausalLM):
        def prepare_inputs_for_generation(self, input_ids, **kwargs):
            inputs = super().prepare_inputs_for_generation(input_ids, **kwargs)
            calls.append((input_ids.tolist(), cache_of(inputs).get_seq_length()))
            edit(inputs)
            return inputs

    (edit, reason), calls, stock = PREPARATIONS[name], [], model_of("llama", num_hidden_layers=1)
    stock.__class__ = Own
    ours = with_ours(stock)[1]
    expected, found = (model.generate(**left_padded(6), **exactly(5), **WITH_LOGITS) for model in (stock, ours))
    assert_near(torch.stack(found.logits), torch.stack(expected.logits), 1e-4)
    assert calls[:5] == calls[5:]
    if reason is None:
        assert_our_loop(ours)
    else:
        assert reason in megawatt.explain(ours).fallbacks[""]


@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_prompt_learning_is_left_to_the_stock_loop(kind):
    config = kind(task_type="CAUSAL_LM", num_virtual_tokens=2)
    pair = [(torch.manual_seed(0), peft.get_peft_model(each, config))[1] for each in with_ours(model_of("llama"))]
    assert torch.equal(*(model.generate(**left_padded(5), **exactly(3)) for model in pair))
    assert "a wrapper prepares its inputs" in str(megawatt.explain(pair[1]))
