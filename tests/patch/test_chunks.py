"""Chunked prefill against the stock forward on each row alone."""

import pytest
import torch
from decoding import model_of
from support import DEVICE
from tiny import assert_near, tokens

import megawatt
from megawatt.engines.decode.cache import DecodeCache
from megawatt.engines.decode.chunks import ChunkRunner
from megawatt.engines.decode.graph_engine import GraphEngine
from megawatt.engines.decode.loop import run_step
from megawatt.runtime.refusal import Refusal

CHUNKS = [{2: 70, 0: 1}, {0: 9}, {1: 3, 2: 20, 0: 2}, {2: 1}]


def runner_of(model, rows=3):
    plans = megawatt.Decoder(model)._analyses.current().plans
    return ChunkRunner(DecodeCache(rows, torch.device(DEVICE), plans.layout.windows), plans.chunk, 32), plans


@torch.no_grad()
def assert_chunks_give_stock_s_logits(model, chunks=CHUNKS, offset=0):
    text, (runner, plans) = tokens(3, 100), runner_of(model)
    positions = torch.arange(100, device=DEVICE).expand(3, -1) + offset
    expected, cache = model(text, position_ids=positions, use_cache=False).logits, runner.cache
    cache.offsets[:] = [offset] * 3
    for chunk in chunks:
        parts = [text[row, cache.lengths[row] :][:count] for row, count in chunk.items()]
        logits = runner(torch.cat(parts), list(chunk), list(chunk.values()))
        assert_near(logits, torch.stack([expected[row, cache.lengths[row] - 1] for row in chunk]), 1e-4)
        for pages in cache.pages.values():
            pages[0][0] = pages[1][0] = torch.nan  # what a row reads in place of the pages that have left a window
    return runner, plans, text, expected


@pytest.mark.slow
@pytest.mark.usefixtures("reference_ops")
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma4_text", "deepseek_v3", "gpt_oss"])
def test_chunks_give_stock_s_logits_and_steps_go_on_from_them(family):
    runner, plans, text, expected = assert_chunks_give_stock_s_logits(model_of(family))
    rows, lengths = [0, 1, 2], list(runner.cache.lengths)
    logits = run_step(GraphEngine(runner.cache, plans.step), text[rows, lengths], rows)
    assert_near(logits, expected[rows, lengths], 1e-4)


def test_chunks_on_our_kernels():
    assert_chunks_give_stock_s_logits(model_of("qwen3"), [{1: 5, 0: 2}, {0: 3}] * 3)


def test_the_reference_backend_takes_chunks_at_an_offset():
    with megawatt.use_backend("reference"):
        assert_chunks_give_stock_s_logits(model_of("gpt2"), offset=7)


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_a_recurrent_model_is_refused_before_anything_is_written(backend):
    with megawatt.use_backend(backend, ops="decode"):
        runner, _ = runner_of(model_of("lfm2"))
        with pytest.raises(Refusal, match="recurrent layers"):
            runner(tokens(1, 4)[0], [0], [4])
    assert (runner.cache.lengths, runner.cache.nbytes) == ([0, 0, 0], 0)


def test_code_that_mixes_tokens_is_refused():
    class Centred(torch.nn.Module):
        def forward(self, x):
            return x - x.mean(1, keepdim=True)

    model = model_of("llama")
    model.model.layers[0].mlp = Centred()
    with pytest.raises(Refusal, match="mix tokens outside attention, in mean"):
        runner_of(model)[0](tokens(1, 4)[0], [0], [4])
