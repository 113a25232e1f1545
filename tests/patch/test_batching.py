"""`generate_batch` and its manager on our engine, against the stock model on each prompt alone."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from decoding import model_of
from support import DEVICE
from tiny import tokens, with_adapters
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching import ContinuousBatchingManager, PagedAttentionCache

import megawatt
from megawatt.engines.decode.batch_engine import BatchEngine
from megawatt.patch.integrations.transformers.batching import scheduling, session
from megawatt.runtime import pausing
from megawatt.runtime.threads import holding_others, why_thread_unsafe

pytestmark = [pytest.mark.usefixtures("reference_ops"), pytest.mark.slow]
LENGTHS = [3, 70, 1, 20, 130]


@pytest.fixture
def chunks(monkeypatch):
    """Lists the counts of tokens in each chunk."""
    seen, prefill = [], BatchEngine.prefill
    monkeypatch.setattr(BatchEngine, "prefill", lambda *args: (seen.append(args[3]), prefill(*args))[1])
    return seen


def pair(family="llama", **changes):
    stock = model_of(family, **changes)
    return stock, megawatt.optimize(copy.deepcopy(stock))


@pytest.fixture(scope="module")
def llamas():
    return pair()


def prompt_of(length, seed=0):
    return tokens(1, length, seed)[0].tolist()


def prompts_of(lengths):
    return [prompt_of(length, seed) for seed, length in enumerate(lengths)]


def greedy(count=4, **options):
    return GenerationConfig(**{"max_new_tokens": count, "do_sample": False, "eos_token_id": -1} | options)


@torch.no_grad()
def logits_for(stock, result):
    text = torch.tensor([result.prompt_ids + result.generated_tokens[:-1]], device=DEVICE)
    return stock(text, use_cache=False).logits[0, len(result.prompt_ids) - 1 :]


def assert_greedy(stock, results, count=4):
    assert results
    for result in results:
        assert (result.error, len(result.generated_tokens)) == (None, count)
        assert result.generated_tokens == logits_for(stock, result).argmax(1).tolist()


def result_of(manager, *args, **options):
    manager.add_request(*args, **options)
    return manager.get_result(timeout=60)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma4_text", "deepseek_v3", "gpt_oss"])
def test_requests_join_and_leave_and_give_stock_s_tokens(family, chunks):
    (stock, ours), prompts = pair(family), prompts_of(LENGTHS)
    config = ContinuousBatchingConfig(max_batch_tokens=48, max_requests_per_batch=3)
    results = ours.generate_batch(prompts, greedy(), config)
    assert [result.prompt_ids for result in results.values()] == prompts
    assert_greedy(stock, results.values())
    assert max(map(sum, chunks)) == 48
    assert sum(map(sum, chunks)) == sum(LENGTHS)
    report = megawatt.explain(ours)
    assert "decode" in report.backends
    assert "stock loop" not in str(report)


def test_results_equal_those_of_the_stock_manager(llamas):
    prompts = prompts_of([3, 9, 5])
    config = ContinuousBatchingConfig(num_blocks=8, block_size=64, max_batch_tokens=64, return_logprobs=True)
    free = llamas[1].generate_batch(prompts, greedy(5))
    generation = greedy(5, eos_token_id=[free["req_0"].generated_tokens[1]], suppress_tokens=[7])
    expected, found = (model.generate_batch(prompts, generation, config, record_timestamps=True) for model in llamas)
    assert list(found) == list(expected)
    assert len(found["req_0"].generated_tokens) <= 2
    for ours, stock in zip(found.values(), expected.values(), strict=True):
        assert (ours.generated_tokens, ours.status) == (stock.generated_tokens, stock.status)
        assert ours.logprobs == pytest.approx(stock.logprobs, abs=1e-4)
        assert len(ours.timestamps) == len(stock.timestamps)
        assert ours.created_time <= ours.lifespan[0] <= ours.lifespan[1]


def test_generate_with_a_paged_cache_is_batched(llamas, chunks):
    (stock, ours), prompts = llamas, tokens(2, 5)
    found = ours.generate(prompts, cache_implementation="paged", max_new_tokens=3, eos_token_id=-1)
    assert found[0].tolist() == stock.generate(prompts, max_new_tokens=3, eos_token_id=None).tolist()
    assert chunks == [[5, 5]]


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_shared_prefix_is_computed_once(family, chunks):
    (stock, ours), prefix = pair(family), prompt_of(128, 9)
    with ours.continuous_batching_context_manager(greedy()) as manager:
        manager.add_requests([prefix + tail for tail in prompts_of([5, 5, 5])])
        results = [manager.get_result(timeout=60) for _ in range(3)]
        results.append(first_turn := result_of(manager, prefix + prompt_of(62)))
        results.append(result_of(manager, first_turn.prompt_ids + first_turn.generated_tokens))
    assert_greedy(stock, results)
    assert chunks == [[133, 5, 5], [62], [2]]


def test_sequences_of_one_request_share_its_prompt_and_are_sampled_apart(llamas, chunks):
    generation = GenerationConfig(max_new_tokens=8, do_sample=True, top_k=5, num_return_sequences=3, eos_token_id=-1)
    texts = []
    for _ in range(2):
        with llamas[1].continuous_batching_context_manager(
            generation, continuous_batching_config=ContinuousBatchingConfig(seed=3)
        ) as manager:
            manager.add_request(prompt_of(66), "a")
            results = [manager.get_result(timeout=60) for _ in range(3)]
        texts.append({result.request_id: tuple(result.generated_tokens) for result in results})
    assert texts[0] == texts[1]
    assert set(texts[0]) == {"a", "a__child#0", "a__child#1"}
    assert len(set(texts[0].values())) == 3
    assert chunks == [[66, 2, 2]] * 2
    for result in results:
        best = logits_for(llamas[0], result).topk(5).indices.tolist()
        assert all(token in choices for token, choices in zip(result.generated_tokens, best, strict=True))


@pytest.mark.parametrize("logprobs", [False, True])
def test_samples_follow_stock_s_distribution(llamas, logprobs):
    generation = GenerationConfig(max_new_tokens=1, do_sample=True, temperature=0.7, top_k=4, eos_token_id=-1)
    config = ContinuousBatchingConfig(seed=0, return_logprobs=logprobs)
    results = list(llamas[1].generate_batch([[5]] * 1100, generation, config).values())
    scores, best = (logits_for(llamas[0], results[0])[0] / 0.7).topk(4)
    counts = torch.tensor([sum(x.generated_tokens == [token] for x in results) for token in best.tolist()])
    expected = scores.softmax(0).cpu() * len(results)
    assert counts.sum() == len(results)
    assert ((counts - expected) ** 2 / expected).sum() < 16.3  # chi-squared with 3 degrees of freedom, p = 0.001


def test_a_request_streams_has_its_own_options_and_can_be_cancelled(llamas):
    stock, ours = llamas
    generation = GenerationConfig(max_new_tokens=4, do_sample=True, temperature=2.0, top_k=50, eos_token_id=-1)
    config = ContinuousBatchingConfig(per_request_processors=True)
    with ours.continuous_batching_context_manager(generation, continuous_batching_config=config) as manager:
        manager.add_request(prompt_of(4), "endless", max_new_tokens=10**9)
        manager.add_request(prompt_of(6), "streamed", streaming=True, max_new_tokens=5, top_k=1)
        parts = list(manager.request_id_iter("streamed"))
        assert "temperature must be positive" in result_of(manager, [5], temperature=0.0).error
        assert "Unknown logit_processor_kwargs" in result_of(manager, [5], min_p=0.1).error
        manager.cancel_request("endless")
        assert len(result_of(manager, [5], "endless").generated_tokens) == 4
    assert manager.get_result(timeout=0) is None
    assert [part.generated_tokens for part in parts] == [parts[-1].generated_tokens[:n] for n in range(1, 6)]
    assert_greedy(stock, parts[-1:], 5)


def test_requests_with_different_options_share_a_step(llamas):
    generation = GenerationConfig(max_new_tokens=6, do_sample=True, temperature=50.0, top_k=61, eos_token_id=-1)
    config = ContinuousBatchingConfig(per_request_processors=True, seed=0)
    manager = llamas[1].init_continuous_batching(generation, config)
    for index, options in enumerate([{"top_k": 1}, {}, {"temperature": 1e-4}, {"top_k": 1}]):
        manager.add_request(prompt_of(3, index), str(index), **options)
    manager.start()
    manager.stop()
    first, free, *others = (manager.get_result(timeout=0) for _ in range(4))
    assert_greedy(llamas[0], [first, *others], 6)
    assert free.generated_tokens != logits_for(llamas[0], free).argmax(1).tolist()


def test_bad_requests_fail_while_the_others_finish():
    stock, ours = pair("gpt2", max_position_embeddings=16)
    results = list(ours.generate_batch([[], [5, 61], prompt_of(17), prompt_of(15), [5, 6]], greedy()).values())
    causes = "must not be empty", "[0, 60], got 5 to 61", *["at most 16 tokens (max_position_embeddings)"] * 2
    assert all(cause in result.error for cause, result in zip(causes, results, strict=False))
    assert len(results[3].generated_tokens) == 2
    assert_greedy(stock, results[4:])


def test_a_full_cache_preempts_requests_and_fails_only_those_that_cannot_fit_alone(llamas, chunks):
    stock, ours = llamas
    config = ContinuousBatchingConfig(num_blocks=2, block_size=64, safety_margin=0.0)
    results = list(ours.generate_batch(prompts_of([62, 63, 129, 127]), greedy(6), config).values())
    assert_greedy(stock, results[:2], 6)
    assert "has 129 tokens, and the KV cache can hold 128" in results[2].error
    assert "cannot hold this request's 129 tokens" in results[3].error
    assert sum(map(sum, chunks)) > 62 + 63 + 127


def test_running_out_of_memory_makes_the_batches_smaller(llamas, monkeypatch):
    prefill = BatchEngine.prefill

    def limited(engine, chunk, *args):
        if len(chunk) > 64 or 60 in chunk:
            raise torch.OutOfMemoryError("none left")
        return prefill(engine, chunk, *args)

    monkeypatch.setattr(BatchEngine, "prefill", limited)
    *results, failed = llamas[1].generate_batch([[5] * 90, [6] * 30, [60]], greedy()).values()
    assert_greedy(llamas[0], results)
    assert "no memory for it: none left" in failed.error


def test_a_fault_fails_the_requests_and_the_next_call_works(llamas, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(BatchEngine, "step", lambda *_: 1 / 0)
        assert llamas[1].generate_batch([[5, 6]], greedy())["req_0"].error == "division by zero"
    assert_greedy(llamas[0], llamas[1].generate_batch([[5, 6]], greedy()).values())


def test_a_hard_stop_fails_what_is_left(llamas):
    manager = llamas[1].init_continuous_batching(greedy(10**9))
    manager.start()
    first = result_of(manager, [5, 6], streaming=True)
    manager.stop(hard_stop=True)
    *_, last = iter(lambda: manager.get_result(timeout=0), None)
    assert (first.error, last.error) == (None, "the manager was stopped before this request had ended")


def test_a_running_manager_follows_the_weights_and_the_adapters():
    stock, prompt = with_adapters(model_of("llama")), prompt_of(70)
    ours = megawatt.optimize(copy.deepcopy(stock))
    config = ContinuousBatchingConfig(return_logprobs=True)

    def assert_current():
        result = result_of(manager, prompt)
        assert result.logprobs == pytest.approx(logits_for(stock, result).log_softmax(1).amax(1).tolist(), abs=1e-4)

    with ours.continuous_batching_context_manager(greedy(), continuous_batching_config=config) as manager:
        assert_current()
        for model in (stock, ours):
            model.get_base_model().model.layers[0].self_attn.v_proj.lora_B.default.weight.data *= -3
        assert_current()
        with stock.disable_adapter(), ours.disable_adapter():
            assert_current()


def test_the_stock_loop_takes_over_from_an_unknown_scheduler(monkeypatch):
    stock, ours = pair()
    monkeypatch.delattr(scheduling.Blocks, "use_prefix_sharing")
    monkeypatch.delattr(scheduling._OverOurCache, "_infer_request_tokens")
    config = ContinuousBatchingConfig(num_blocks=8, block_size=16, max_batch_tokens=16)
    assert_greedy(stock, ours.generate_batch([[5, 6], [7]], greedy(), config).values())
    assert "asks its cache for use_prefix_sharing" in str(megawatt.explain(ours))


def test_the_stock_loop_takes_over_when_a_hook_comes():
    (stock, ours), calls = pair(), []
    config = ContinuousBatchingConfig(num_blocks=8, block_size=16, max_batch_tokens=16)
    with ours.continuous_batching_context_manager(greedy(), continuous_batching_config=config) as manager:
        results = [result_of(manager, [5, 6])]
        ours.model.norm.register_forward_hook(lambda *_: calls.append(1))
        results.append(result_of(manager, [7, 8]))
    assert_greedy(stock, results)
    assert len(calls) >= 4
    assert ours.config._attn_implementation == stock.config._attn_implementation
    assert "the stock loop batched its requests, since its part model.norm is hooked" in str(megawatt.explain(ours))
    assert type(ours.init_continuous_batching(greedy(), config)) is ContinuousBatchingManager


def test_the_engine_is_kept_without_a_large_cache_and_goes_with_restore(monkeypatch):
    monkeypatch.setattr(session, "_MAX_IDLE_CACHE_BYTES", 0)
    (stock, ours), engines = pair(), []
    for lengths in ([3], [3], [3] * 300):
        with ours.continuous_batching_context_manager(greedy(2), persistent_manager=True) as manager:
            manager.add_requests(prompts_of(lengths))
            assert_greedy(stock, [manager.get_result(timeout=60) for _ in lengths][:2], 2)
            engines.append(weakref.ref(manager.batch_processor.session.engine))
        assert engines[-1]() is engines[0]()
        assert engines[0]().cache.nbytes == 0
    assert ours.init_continuous_batching() is manager
    ours.destroy_cached_continuous_batching_manager()
    megawatt.restore(ours)
    gc.collect()
    assert engines[0]() is None
    assert "init_continuous_batching" not in vars(ours)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, copy.copy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_batches_with_its_own_model(llamas, duplicate):
    other = duplicate(llamas[1])
    assert other.init_continuous_batching.__self__ is other


@pytest.mark.skipif(not hasattr(PagedAttentionCache, "release_memory"), reason="this release cannot do that")
def test_a_paused_manager_gives_back_its_memory_and_goes_on(llamas):
    with llamas[1].continuous_batching_context_manager(greedy(30)) as manager:
        result_of(manager, [5, 6], "a", streaming=True)
        with manager.pause(release_memory=True) as released:
            assert released > manager.batch_processor.session.engine.cache.nbytes == 0
        assert_greedy(llamas[0], list(manager.request_id_iter("a"))[-1:], 30)


def test_a_thread_that_waits_for_results_stands_still_for_a_capture(llamas, monkeypatch):
    step, reasons = BatchEngine.step, []

    def watched(*args):
        before = why_thread_unsafe()
        with holding_others.value():
            reasons.append((before, why_thread_unsafe()))
        return step(*args)

    monkeypatch.setattr(BatchEngine, "step", watched)
    monkeypatch.setattr(pausing, "_MAX_WAIT_SECONDS", 5)
    llamas[1].generate_batch([[5, 6]], greedy(3))
    assert "MainThread" in reasons[0][0]
    assert [within for _, within in reasons] == [None, None]
