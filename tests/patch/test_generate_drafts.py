"""Calls of generate with prompt lookup or an assistant model."""

import copy

import pytest
import torch
import transformers
from decoding import assert_our_loop, assert_same_caches, exactly, given, model_of, with_ours
from tiny import assert_near, tokens

import megawatt
from megawatt.engines.decode.graph_engine import GraphEngine

pytestmark = pytest.mark.usefixtures("reference_ops")


@pytest.fixture
def widths(monkeypatch):
    """Lists the number of positions in each step, of the graph engine."""
    seen, step = [], GraphEngine.step
    monkeypatch.setattr(GraphEngine, "step", lambda self, x, *args: (seen.append(len(x)), step(self, x, *args))[1])
    monkeypatch.setattr(GraphEngine, "position_cost", 0.0)
    return seen


def assistant_of(model):
    """Returns a copy that is often right, and sometimes wrong."""
    assistant = copy.deepcopy(model)
    assistant.lm_head.weight.data += 0.03 * torch.randn_like(assistant.lm_head.weight)
    return assistant


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5_text"])
def test_greedy_text_and_the_cache_are_those_of_plain_search(family, widths):
    (stock, ours), options = with_ours(model_of(family)), exactly(12)
    prompt = torch.cat((stock.generate(tokens(1, 4), **options), tokens(1, 4)), 1)
    for drafts in ({"prompt_lookup_num_tokens": 10}, {"assistant_model": assistant_of(stock)}):
        widths.clear()
        caches = [transformers.DynamicCache(config=stock.config) for _ in range(2)]
        found = ours.generate(prompt, **options, **drafts, **given(ours, caches[0]))
        assert torch.equal(found, stock.generate(prompt, **options, **given(stock, caches[1])))
        assert_same_caches(*caches)
        assert 1 < max(widths) <= 8
    assert_our_loop(ours)


def test_rules_and_seeds_give_with_drafts_what_they_give_without(widths):
    stock, ours = with_ours(model_of("llama", num_hidden_layers=1))
    assistant, sampling = assistant_of(stock), {"do_sample": True, "top_k": 3, "repetition_penalty": 1.3}
    rules = {"stopping_criteria": [lambda ids, _: ids.shape[1] == 13], "output_scores": True}
    for options in (sampling, rules, sampling | rules):
        options = options | {"inputs": tokens(1, 4), "return_dict_in_generate": True, **exactly(12)}
        widths.clear()
        plain, drafted = (
            (torch.manual_seed(3), ours.generate(**options, assistant_model=each))[1] for each in (None, assistant)
        )
        assert torch.equal(drafted.sequences, plain.sequences)
        assert_same_caches(drafted[-1], plain[-1])
        if plain.scores:
            assert_near(*(torch.stack(x.scores).clamp(min=-99) for x in (drafted, plain)), 1e-4)
        assert max(widths) > 1
    assert_our_loop(ours)


def test_what_stock_refuses_is_still_its_error_and_a_hooked_assistant_still_runs():
    (stock, ours), calls = with_ours(model_of("llama", num_hidden_layers=1)), []
    with pytest.raises(ValueError, match="batch_size = 1"):
        ours.generate(tokens(2, 3), max_new_tokens=2, prompt_lookup_num_tokens=2)
    with pytest.raises(ValueError, match="tokenizers"):
        ours.generate(tokens(1, 3), max_new_tokens=2, assistant_model=model_of("llama", vocab_size=70))
    stock.lm_head.register_forward_hook(lambda *_: calls.append(1))
    ours.generate(tokens(1, 3), max_new_tokens=3, assistant_model=stock)
    assert calls
    assert "its assistant cannot run" in megawatt.explain(ours).fallbacks[""]
