"""Whole calls of generate in 16 bits on both engines, once their prompts, chunks and steps are CUDA graphs."""

import copy

import pytest
import torch
import transformers
from decoding import assert_our_loop, exactly, given
from stepping import VOCAB_SIZE, assert_accurate, build, sized
from support import has_megakernel

import megawatt

pytestmark = pytest.mark.gpu
STEPS, WITH_LOGITS = 12, {"return_dict_in_generate": True, "output_logits": True}
LAYERS = {
    "gemma3_text": {"sliding_window": 50, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 16},
}


@pytest.fixture(params=["cuda", pytest.param("triton", marks=pytest.mark.slow)], autouse=True)
def _engine(request):
    if request.param == "cuda" and not has_megakernel():
        pytest.skip("needs an NVIDIA GPU")
    with megawatt.use_backend(request.param, ops="decode"), torch.no_grad():
        yield


def pair_of(family):
    stock = build(family, torch.bfloat16, sized(256, 512, 4, 2, 64, **LAYERS[family]))
    return stock, megawatt.optimize(copy.deepcopy(stock))


def random_tokens(rows, length):
    return torch.randint(3, VOCAB_SIZE, (rows, length), device="cuda")


def assert_logits(result, stock):
    text = result.sequences[:, :-1]
    assert_accurate(torch.stack(result.logits, 1), stock, text, torch.ones_like(text))


@pytest.mark.parametrize("family", LAYERS)
def test_each_turn_of_a_conversation_with_equal_prompts_meets_the_accuracy_rule(family):
    stock, ours = pair_of(family)
    for _ in range(3):
        cache, text = given(ours, transformers.DynamicCache(config=ours.config)), random_tokens(2, 70)[[0, 1, 0, 0]]
        for outputs in ({"return_dict_in_generate": True}, WITH_LOGITS, WITH_LOGITS):
            result = ours.generate(
                text, attention_mask=torch.ones_like(text), do_sample=True, **exactly(STEPS), **cache, **outputs
            )
            text = torch.cat((result.sequences, random_tokens(4, 9)), 1)
        assert_logits(result, stock)
    assert_our_loop(ours)


@pytest.mark.parametrize("family", LAYERS)
def test_drafts_and_shifted_positions_meet_the_accuracy_rule(family):
    (stock, ours), prompt = pair_of(family), random_tokens(1, 60)
    shifted = {"position_ids": 5 + torch.arange(60, device="cuda")[None]}  # which no attention score can tell
    for options in ({"assistant_model": stock}, {"prompt_lookup_num_tokens": 7}, shifted):
        text = ours.generate(prompt, **exactly(3 * STEPS), **options)
        assert_logits(result := ours.generate(prompt, **exactly(3 * STEPS), **options, **WITH_LOGITS), stock)
        assert torch.equal(text[:, :64], result.sequences[:, :64])
    assert_our_loop(ours)
