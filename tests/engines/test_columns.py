"""A step's columns on the graph engine: several positions of one row, and positions that differ from the slots."""

import pytest
import torch
import transformers
from decoding import model_of
from stepping import drafted_logits, prefilled
from tiny import SIZES, assert_near, tokens

import megawatt
from megawatt.engines.decode.loop import run_step
from megawatt.patch.integrations.transformers.decoding.reader.rope import has_one_rope
from megawatt.runtime.backends import registry

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _graph_engine():
    with megawatt.use_backend("triton"), torch.no_grad():
        yield


def ops_on(backend):
    return megawatt.use_backend(backend, ops=set(registry) - {"decode"})


@pytest.mark.parametrize(
    ("family", "backend"),
    [("gemma2", "triton"), *((each, "reference") for each in ("deepseek_v3", "qwen3_next", "nemotron_h", "lfm2"))],
)
def test_a_draft_is_verified_in_one_step_and_rolled_back(family, backend):
    model, ids = model_of(family), tokens(1, 70)
    with ops_on(backend):
        engine = prefilled(model, ids[:, :55])
        found = drafted_logits(engine, ids, [(8, 0), (1, 7), (1, 0), (5, 3)])
    assert_near(found, model(ids, use_cache=False).logits[:, 55:], 1e-4)
    assert {key[0] for key in engine._steps} == {1, 8}


@pytest.mark.parametrize(("family", "backend"), [("llama", "triton"), ("qwen3_5_text", "reference")])
def test_each_of_several_rows_may_take_several_positions(family, backend):
    model, ids = model_of(family), tokens(2, 16)
    with ops_on("reference"), megawatt.use_backend(backend, ops="decode"):
        engine = prefilled(model, ids[:, :6])
        found = run_step(engine, torch.cat((ids[1, 6:16], ids[0, 6:8])), [1] * 10 + [0] * 2)
        with pytest.raises(ValueError, match="must be adjacent"):
            run_step(engine, ids[0, :3], [0, 1, 0])
    expected = model(ids, use_cache=False).logits
    assert_near(found, torch.cat((expected[1, 6:16], expected[0, 6:8])), 1e-4)


@pytest.mark.parametrize("family", ["mistral", "gpt2"])
def test_a_position_is_the_slot_plus_the_row_s_offset(family):
    model, ids = model_of(family), tokens(2, 12)
    positions = torch.arange(12, device=ids.device).repeat(2, 1)
    positions[:, 9:] += ids.new_tensor([[-6], [100]])
    with ops_on("reference"):
        engine = prefilled(model, ids[:, :9])
        engine.cache.offsets[:] = -6, 100
        found = torch.stack([run_step(engine, column.contiguous(), [0, 1]).clone() for column in ids.t()[9:]], 1)
    assert_near(found, model(ids, attention_mask=torch.ones_like(ids), position_ids=positions).logits[:, 9:], 1e-4)


def test_a_rope_that_follows_the_length_is_one_only_between_its_edges():
    def config(**rope):
        return transformers.LlamaConfig(**SIZES, rope_parameters={"rope_theta": 100.0, "factor": 4.0} | rope)

    factors = {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8, "original_max_position_embeddings": 64}
    lengths = (1, 64), (64, 65), (65, 255), (65, 300)
    expected = {"linear": [True] * 4, "longrope": [True, False, True, True], "dynamic": [True, True, True, False]}
    for kind, answers in expected.items():
        own = config(rope_type=kind, **factors if kind == "longrope" else {})
        assert [has_one_rope(own, *each) for each in lengths] == answers
