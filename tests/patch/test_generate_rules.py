"""Calls of generate with logits processors, stopping criteria and scores."""

import pytest
import torch
import transformers
from decoding import assert_our_loop, assert_same_caches, exactly, given, left_padded, model_of, with_ours
from tiny import assert_near, tokenizer, tokens

import megawatt
from megawatt.patch.integrations.transformers.decoding.callbacks import Reach, reach_of

pytestmark = pytest.mark.usefixtures("reference_ops")
WITH_SCORES = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


@pytest.fixture
def pair():
    return with_ours(model_of("llama", num_hidden_layers=1))


def test_each_kind_of_rule_gives_stock_s_text_and_scores(pair):
    (stock, ours), inputs = pair, left_padded(6) | {"max_new_tokens": 6}
    free = stock.generate(**inputs)
    first, second = free[0, 6:8].tolist()
    rules = [
        {"no_repeat_ngram_size": 1},
        {"bad_words_ids": [[first, second]], "suppress_tokens": [int(free[1, 6])]},
        {"sequence_bias": [[[first], -30.0]], "forced_eos_token_id": 2},
        {"prefix_allowed_tokens_fn": lambda row, ids: [3 + row, 9 + len(ids)]},
        {"logits_processor": [lambda _, scores: -scores]},
        {"logits_processor": [transformers.MinLengthLogitsProcessor(8, first, free.device)]},
        {"guidance_scale": 3.0},
        {"max_time": 0.0},
        {"stopping_criteria": [transformers.MaxLengthCriteria(14)]},
        {"stopping_criteria": [transformers.EosTokenCriteria(second)]},
        {"stopping_criteria": [lambda ids, _: ids[:, -1] == second], "eos_token_id": None},
    ]
    for options in rules:
        found, expected = (model.generate(**inputs, **options, **WITH_SCORES) for model in (ours, stock))
        assert "eos_token_id" in options or not torch.equal(expected.sequences, free), options
        assert torch.equal(found.sequences, expected.sequences), options
        assert torch.equal(ours.generate(**inputs, **options), expected.sequences), options
        for name in ("scores", "logits"):
            assert_near(*(torch.stack(x[name]).clamp(min=-99) for x in (found, expected)), 1e-4)
    assert_our_loop(ours)


def test_stop_strings_end_each_row_where_stock_does(pair):
    (stock, ours), inputs, words = pair, left_padded(6) | {"max_new_tokens": 8}, tokenizer()
    words.add_tokens(["abcdef"])  # with which transformers finds each token's text
    free = stock.generate(**inputs)
    options = {"stop_strings": [f"w{free[0, 7]}", f"w{free[1, 9]}"], "tokenizer": words}
    assert torch.equal(text := ours.generate(**inputs, **options), stock.generate(**inputs, **options))
    assert text.shape[1] <= 10
    assert_our_loop(ours)
    with pytest.raises(ValueError, match="tokenizer"):
        ours.generate(**inputs, stop_strings="w3")


def test_the_users_rules_see_what_they_would_in_the_stock_loop(pair):
    def calls_of(model):
        calls = []

        def process(ids, scores):
            calls.append((ids.tolist(), scores.dtype, scores.argmax(1).tolist(), torch.is_grad_enabled()))
            return scores

        def stop(ids, scores):
            calls.append((ids.tolist(), len(scores)))
            return len(calls) > 5

        model.generate(
            **left_padded(4), **exactly(9), logits_processor=[process], stopping_criteria=[stop], **WITH_SCORES
        )
        return calls

    assert calls_of(pair[1]) == calls_of(pair[0])
    assert_our_loop(pair[1])


@pytest.mark.parametrize("outputs", [{}, WITH_SCORES], ids=["warpers in the sampler", "warpers in Python"])
def test_sampling_after_a_processor_keeps_its_distribution(pair, outputs):
    (stock, ours), rows = pair, 4000
    options = {"do_sample": True, "temperature": 0.7, "top_k": 5, "top_p": 0.9, "max_new_tokens": 1}
    options["logits_processor"] = [lambda _, scores: scores.flip(1)]
    expected = stock.generate(tokens(1, 3), **options, **WITH_SCORES).scores[0][0].softmax(0)
    result = ours.generate(tokens(1, 3), num_return_sequences=rows, **options, **outputs)
    counts = (result.sequences if outputs else result)[:, -1].bincount(minlength=len(expected))
    assert 1 < (expected > 0).sum() <= 5
    assert ((counts - rows * expected).abs() <= 4.5 * (rows * expected * (1 - expected)).sqrt()).all()
    assert_our_loop(ours)


def test_a_processor_that_allows_no_token_is_an_error_when_sampling(pair):
    with pytest.raises(RuntimeError, match="allow no token"):
        pair[1].generate(tokens(1, 3), max_new_tokens=2, do_sample=True, logits_processor=[lambda _, x: x - torch.inf])


def test_a_rule_that_changes_the_model_is_followed_and_soon_left_to_the_stock_loop(pair):
    def outcome(model):
        norm, cache = model.model.layers[0].input_layernorm, transformers.DynamicCache()

        def steer(ids, scores):
            norm.variance_epsilon = 5.0 if ids.shape[1] > 7 else 1e-6
            return scores

        text = model.generate(**left_padded(6), **exactly(6), logits_processor=[steer], **given(model, cache))
        norm.variance_epsilon = 1e-6
        return text, cache

    (stock, ours), notes = pair, []
    expected = outcome(stock)
    assert not torch.equal(expected[0], stock.generate(**left_padded(6), **exactly(6)))
    for _ in range(3):
        text, cache = outcome(ours)
        assert torch.equal(text, expected[0])
        assert_same_caches(cache, expected[1])
        notes.append(megawatt.explain(ours).fallbacks[""])
    assert "changed in the course of the call" in notes[0]
    assert "the stock loop generated" in notes[2]


class Application:
    def __init__(self):
        self.model, self.cache, self.is_cancelled = torch.nn.Linear(1, 1), transformers.DynamicCache(), False

    def cancels(self, *_):
        return self.is_cancelled

    def reads_cache(self, *_):
        return self.length() > 9

    def length(self):
        return self.cache.get_seq_length()

    def reflects(self, name):
        return getattr(self, name)


GLOBAL = Application()


def test_what_a_callback_can_reach_is_found_by_the_names_in_its_code():
    application, words = Application(), tokenizer()
    assert reach_of([application.cancels, transformers.TextIteratorStreamer(words), lambda: words.decode]) == Reach()
    assert reach_of([application.reads_cache]) == Reach(cache=True)
    assert reach_of([lambda: GLOBAL.model]) == Reach(model=True)
    assert reach_of([lambda weights=(application.model.weight,): weights]) == Reach(model=True)
    assert reach_of([application.reflects]) == Reach(True, True)
