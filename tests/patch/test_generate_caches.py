"""Calls of generate that continue the caller's cache, and calls whose rows have equal prompts."""

import random

import pytest
import torch
import torch.nn.functional as F
import transformers
from decoding import assert_our_loop, assert_same_caches, exactly, given, idle_session, left_padded, model_of, with_ours
from tiny import tokens

import megawatt
from megawatt.engines.decode.cache import PAGE_TOKENS
from megawatt.patch.integrations.transformers.decoding.stock_forward import StockForward

pytestmark = pytest.mark.usefixtures("reference_ops")
CACHES = {
    "dynamic": lambda config: transformers.DynamicCache(config=config),
    "without a config": lambda _: transformers.DynamicCache(),
    "static": lambda config: transformers.StaticCache(config, 120),
}


def converse(model, cache, turns, count=3, **options):
    """Returns the text of a conversation. Each turn is tokens and their mask."""
    text, mask = (x[:, :0] for x in turns[0].values())
    for turn in turns:
        text, mask = (torch.cat(pair, 1) for pair in zip((text, mask), turn.values(), strict=True))
        text = model.generate(text, attention_mask=mask, **exactly(count), **given(model, cache), **options)
        mask = F.pad(mask, (0, count), value=1)
    return text


def assert_same_conversation(pair, turns, kind="dynamic", **options):
    caches = [CACHES[kind](model.config) for model in pair]
    expected, found = (converse(model, cache, turns, **options) for model, cache in zip(pair, caches, strict=True))
    assert torch.equal(found, expected)
    assert_same_caches(*reversed(caches))


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        pytest.param("llama", "dynamic", marks=pytest.mark.smoke),
        *(("gemma3_text", kind) for kind in CACHES),
        *((family, "dynamic") for family in ("gpt2", "deepseek_v3", "gemma4_text")),
        ("gemma4_text", "without a config"),
    ],
)
def test_a_conversation_runs_none_of_the_model_s_python(family, kind, monkeypatch):
    monkeypatch.setattr(StockForward, "prefill", None)
    pair, turns = with_ours(model_of(family)), [left_padded(90, (0, 87)), left_padded(4, (0, 0), 1)]
    assert_same_conversation(pair, turns, kind, disable_compile=True)
    assert_our_loop(pair[1])


@pytest.mark.parametrize(("family", "starts"), [("llama", (2, 0)), ("qwen3_next", (0, 0)), ("falcon_h1", (0, 0))])
def test_a_turn_with_padding_or_on_a_recurrent_state_is_continued_too(family, starts):
    pair = with_ours(model_of(family))
    assert_same_conversation(pair, [left_padded(5, (0, 2)), left_padded(4, starts, 1), left_padded(1, (0, 0), 2)])
    assert_our_loop(pair[1])


RANDOM_OPTIONS = {
    "eos_token_id": list(range(3, 61, 9)),
    "repetition_penalty": 1.4,
    "no_repeat_ngram_size": 2,
    "stopping_criteria": [lambda ids, _: ids[:, -1] % 9 == 0],
}


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
def test_any_conversation_with_any_options_is_stock_s(family):
    (stock, ours), rng = with_ours(model_of(family)), random.Random(0)
    for rows in (1, 3, 1, 2, 1):
        caches, text = [CACHES["dynamic"](stock.config) for _ in range(2)], tokens(rows, 0)
        for turn in range(3):
            new = tokens(rows, rng.choice([1, 5, 61]), turn)[[rng.randrange(rows) for _ in range(rows)]]
            text = torch.cat((text, new), 1)
            options = {name: value for name, value in RANDOM_OPTIONS.items() if rng.random() < 0.4}
            options |= {
                "inputs": text,
                "attention_mask": torch.ones_like(text),
                "max_new_tokens": rng.choice([1, 2, 9]),
            }
            drafts = {"prompt_lookup_num_tokens": 4} if rows == 1 and rng.random() < 0.5 else {}
            with torch.inference_mode(rows == 1):
                text = ours.generate(**options, **drafts, **given(ours, caches[0]))
                assert torch.equal(text, stock.generate(**options, **given(stock, caches[1]))), options
            assert_same_caches(*caches)
    assert_our_loop(ours)


def test_a_static_cache_that_is_shorter_than_the_window_is_ours_until_it_may_overflow():
    pair = with_ours(model_of("mistral", num_hidden_layers=1, sliding_window=200))
    assert_same_conversation(pair, [left_padded(5), left_padded(3, (0, 0), 1)], "static", disable_compile=True)
    assert_our_loop(pair[1])
    assert_same_conversation(pair, [left_padded(119)], "static", disable_compile=True)
    assert "may be too short" in megawatt.explain(pair[1]).fallbacks[""]


def test_padding_within_a_window_is_left_to_the_stock_loop():
    pair = with_ours(model_of("mistral", num_hidden_layers=1))
    assert_same_conversation(pair, [left_padded(5, (0, 2)), left_padded(3, (2, 0), 1)])
    assert "room in a sliding window" in megawatt.explain(pair[1]).fallbacks[""]


@pytest.mark.parametrize("how", ["an end token", "an error", "only the new tokens"])
def test_a_cache_that_a_forward_filled_ends_as_stock_s_does(how):
    class Cancel:
        count = 0

        def put(self, _):
            self.count += 1
            if self.count == 4:
                raise KeyboardInterrupt

    def cache_after(model):
        model(prompt[:, :5], **given(model, cache := transformers.DynamicCache()))
        options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": 20, **given(model, cache)}
        if how == "an error":
            with pytest.raises(KeyboardInterrupt):
                model.generate(prompt, streamer=Cancel(), **options)
        else:
            new = prompt[:, 5:] if how == "only the new tokens" else prompt
            result = model.generate(new, eos_token_id=end, return_dict_in_generate=True, **options)
            assert cache in result.values()
        return cache

    (stock, ours), prompt = with_ours(model_of("llama", num_hidden_layers=1)), tokens(1, 8)
    end = int(stock.generate(prompt, **exactly(3))[0, -1])
    with torch.no_grad():
        assert_same_caches(cache_after(ours), cache_after(stock))
    assert_our_loop(ours)


def test_a_cache_that_does_more_or_that_a_rule_reads_is_left_to_the_stock_loop():
    class Counting(transformers.DynamicCache):
        pass

    ours, cache = with_ours(model_of("llama", num_hidden_layers=1))[1], transformers.DynamicCache()
    ours.generate(tokens(1, 3), max_new_tokens=2, **given(ours, Counting()))
    assert "cache of another kind" in megawatt.explain(ours).fallbacks[""]
    stop = [lambda *_: cache.get_seq_length() == 5]
    assert ours.generate(tokens(1, 3), **exactly(9), stopping_criteria=stop, **given(ours, cache)).shape[1] == 6


def test_another_model_s_cache_is_an_error_and_the_next_call_works():
    (stock, ours), other = with_ours(model_of("llama")), model_of("llama", head_dim=32)
    other.generate(tokens(1, 3), max_new_tokens=1, **given(other, cache := transformers.DynamicCache()))
    with pytest.raises(ValueError, match="another shape"):
        ours.generate(tokens(1, 6), max_new_tokens=2, **given(ours, cache))
    assert cache.get_seq_length() == 3
    assert torch.equal(*(model.generate(tokens(1, 6), max_new_tokens=2) for model in (ours, stock)))


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_next"])
def test_equal_prompts_run_once_and_share_their_pages(family):
    def differ(ids, scores):
        return scores + 99 * F.one_hot((torch.arange(5, device=ids.device) + ids.shape[1]) % 50, scores.shape[1])

    (stock, ours), inputs = with_ours(model_of(family)), left_padded(2 * PAGE_TOKENS + 3, (0, 3))
    inputs = {name: x[[1, 0, 1, 1, 0]] for name, x in inputs.items()}
    options = inputs | exactly(4) | {"logits_processor": [differ], "return_dict_in_generate": True}
    found, expected = (model.generate(**options) for model in (ours, stock))
    assert torch.equal(found.sequences, expected.sequences)
    assert_same_caches(found[-1], expected[-1])
    table = idle_session(ours).engine.cache.pools[None].table
    assert [len(table[:, entry].unique()) for entry in range(3)] == [2, 2, 5]
    assert_our_loop(ours)
