"""The benchmarks of decoding, on tiny shapes."""

from functools import partial

import pytest
import torch
import transformers
from support import DEVICE
from tiny_benchmarks import EXPERTS, SMALL, assert_timed, assert_wrong, bench, shrink

from megawatt.harness import (
    decoding,
    decoding_checks,
    decoding_contenders,
    decoding_rows,
    interleaving,
    models,
)
from megawatt.harness.decoding_jobs import JOBS
from megawatt.harness.interleaving import Budget
from megawatt.patch.optimize import optimize

pytestmark = pytest.mark.usefixtures("benchmarks_on_any_device")


def shrink_decode(monkeypatch, name, **changes):
    """Also leaves the GPU's timer out, so that a step alone takes 1 ms."""
    job = JOBS[name]
    shrink(monkeypatch, JOBS, name, **{"new_tokens": 4, "batch": min(job.batch, 2)} | changes)
    if name == "hybrid-decode":
        job = JOBS[name]
        heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "full_attention_interval": 2}
        JOBS[name] = job._replace(architecture=job.architecture._replace(shape=job.architecture.shape | heads))
    for module in (decoding, decoding_rows):
        monkeypatch.setattr(module, "time_side_by_side", lambda runs, **_: dict.fromkeys(runs, (1.0, 1.0)))
    monkeypatch.setattr(interleaving, "joules_per_call", lambda *_: None)
    for contender in JOBS[name].contenders:
        pytest.importorskip(contender.package)
        if contender.package == "bitsandbytes":  # or some CPUs would repack the weights, which stock code then runs
            monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)


def with_a_wrong_layer(model, **options):
    layer = model.get_decoder().layers[1]
    weight = layer.mlp.experts.down_proj if hasattr(layer.mlp, "experts") else layer.self_attn.o_proj.weight
    weight.data = -weight.data  # not in place, since the contenders share their weights
    return optimize(model, **options)


@pytest.mark.parametrize("name", ["chat-turn", "beam"])
def test_generate_is_timed_and_names_its_loop(name, monkeypatch):
    shrink_decode(monkeypatch, name, new_tokens=8)
    rows = bench(name)
    assert_timed(rows)
    assert "engine" in rows["megawatt"].note or "stock loop" in rows["megawatt"].note


@pytest.mark.parametrize("name", ["gemma-decode", "moe-decode-30b", "hybrid-decode", "batch-decode", "nf4-decode"])
@pytest.mark.slow
def test_each_kind_of_model_is_timed_on_a_decode_engine(name, monkeypatch):
    shrink_decode(monkeypatch, name, max_stock_tokens=2)
    rows = bench(name)
    assert list(rows) == ["stock", "megawatt", "megawatt, one step alone"]
    assert_timed(rows)
    assert "by the" in rows["megawatt"].note
    assert rows["stock"].note.endswith("2 out")


@pytest.mark.parametrize("name", ["chat-turn", "beam", "moe-decode", "batch-decode"])
def test_generate_with_a_wrong_layer_is_not_timed(name, monkeypatch):
    shrink_decode(monkeypatch, name, new_tokens=8)
    monkeypatch.setattr(decoding, "optimize", with_a_wrong_layer)
    assert_wrong(row := bench(name, "megawatt")["megawatt"])
    assert "fell back" not in row.note


def test_a_fallback_that_begins_during_the_timing_is_noted(monkeypatch):
    shrink_decode(monkeypatch, "batch-decode")
    optimized, time_interleaved = [], decoding.time_interleaved

    def hook_and_time(*arguments):
        optimized[0].lm_head.register_forward_hook(lambda *_: None)
        time_interleaved(*arguments)

    monkeypatch.setattr(decoding, "optimize", lambda model, **options: optimized.append(optimize(model, **options)))
    monkeypatch.setattr(decoding, "time_interleaved", hook_and_time)
    assert "while it was timed, the stock loop generated" in bench("batch-decode", "megawatt")["megawatt"].note


def test_a_generate_that_is_not_ours_is_not_timed(monkeypatch):
    shrink_decode(monkeypatch, "batch-decode")
    monkeypatch.setattr(decoding, "optimize", partial(optimize, skip="generate"))
    assert_wrong(row := bench("batch-decode", "megawatt")["megawatt"])
    assert "fell back" in row.note


@pytest.mark.parametrize(
    ("errors", "agrees"),
    [([0.01, 0.1], True), ([0.03, 0.03], False), ([0.01] * 31 + [1], False), ([0.01] * 31 + [torch.nan], False)],
    ids=["half rerouted", "all a little wrong", "one step wrong", "NaN"],
)
def test_the_check_of_experts_allows_only_for_rerouted_steps(errors, agrees):
    exact, errors = torch.ones(1, 32, 8), torch.tensor(errors).repeat(32 // len(errors))[:, None]
    assert decoding_checks.logits_agree(exact + errors, [exact + 0.01, exact], has_experts=True) == agrees


def test_reference_logits_are_those_of_a_whole_fp32_copy_and_leave_the_model_alone():
    model = models.Architecture("qwen3_moe", SMALL | EXPERTS | {"tie_word_embeddings": True}).build(DEVICE)
    ids = decoding.random_prompt(model, 2, 6)
    baseline, exact = decoding_checks.reference_logits(model, ids, 6)
    assert torch.equal(baseline, model(ids).logits)
    model.set_experts_implementation("eager")
    assert torch.equal(exact, model.float()(ids).logits)


def test_a_step_reads_the_head_but_no_embedding_and_only_its_own_experts():
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(JOBS["moe-decode-30b"].architecture.config())
    layer = 2048 * (2 * 4096 + 2 * 512 + 128 + 8 * 3 * 768)
    assert decoding.bytes_per_step(model.bfloat16()) == pytest.approx(2 * (48 * layer + 2048 * 151_936), rel=1e-3)


@pytest.mark.parametrize(
    ("name", "compared"), [("decode", ["megawatt, adapters"]), ("decode-8b", ["megawatt, NF4", "megawatt, int4"])]
)
@pytest.mark.slow
def test_adapters_and_4_bit_weights_are_compared_with_the_plain_model(name, compared, monkeypatch):
    chosen = tuple(each for each in JOBS[name].contenders if each.build or each.name == "megawatt")
    wide = models.Architecture("llama", SMALL | {"hidden_size": 128, "head_dim": 64})  # int4 has groups of 128
    shrink_decode(monkeypatch, name, contenders=chosen, architecture=wide)
    assert_timed(rows := bench(name))
    assert [row.contender for row in rows.values() if "× the speed of" in row.note] == compared


def test_a_short_call_is_split_into_its_steps_and_the_rest(monkeypatch):
    shrink_decode(monkeypatch, "short-call", new_tokens=8)
    monkeypatch.setattr(interleaving, "wall_ms", lambda run: 11.0)
    assert [row.ms for row in bench("short-call").values()] == [11, 11, 1, 3]


def test_each_batch_has_its_own_checked_step(monkeypatch):
    shrink_decode(monkeypatch, "decode")
    monkeypatch.setattr(decoding_rows, "BATCHES", (1, 3))
    assert_timed(rows := bench("decode-rows"))
    assert list(rows) == ["stock, batch 1", "megawatt, batch 1", "stock, batch 3", "megawatt, batch 3"]
    assert "engine" in rows["megawatt, batch 3"].note
    monkeypatch.setattr(decoding_rows, "optimize", with_a_wrong_layer)
    assert_wrong(bench("decode-rows", "megawatt")["megawatt, batch 3"])


@pytest.mark.slow
def test_a_draft_s_step_is_checked_and_timed_beside_a_plain_one(monkeypatch):
    shrink_decode(monkeypatch, "decode")
    monkeypatch.setattr(decoding_rows, "DRAFT_CONTEXTS", (5,))
    assert_timed(rows := bench("decode-draft"))
    names = "stock, 8 positions", "megawatt, 1 position", "megawatt, 8 positions"
    assert list(rows) == [f"{name} after 5 tokens" for name in names]
    monkeypatch.setattr(decoding_rows, "optimize", with_a_wrong_layer)
    assert_wrong(bench("decode-draft", "megawatt")["megawatt, 8 positions after 5 tokens"])


@pytest.mark.parametrize("name", ["gemma-decode", "hybrid-decode"])
def test_the_compiled_peer_is_one_graph_that_generates_what_stock_does(name, monkeypatch):
    shrink_decode(monkeypatch, name)
    model, graphs = JOBS[name].architecture.build(DEVICE).float(), []
    prompt, options = decoding.random_prompt(model, 1, 5), decoding_contenders.compiling_options(model, 11, {})
    config = options["compile_config"]
    config.backend, config.options, config._compile_all_devices = (
        lambda graph, _: graphs.append(graph) or graph,
        None,
        True,
    )
    torch.compiler.reset()
    generate, expected = decoding.generation(model, prompt, options), decoding.generation(model, prompt, {})(6)
    assert all(torch.equal(generate(6), expected) for _ in range(2))
    assert len(graphs) == 1


def test_each_chat_turn_starts_from_the_same_cache():
    model, fed = models.Architecture("llama", SMALL).build(DEVICE), []
    generate = decoding.generation(model, decoding.random_prompt(model, 1, 12), {}, cached=9)
    model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].shape[1]))
    assert torch.equal(generate(2), generate(2))
    assert fed == [3, 1, 3, 1]


@pytest.mark.usefixtures("triton_forced")
def test_decode_checks_our_decode_loop(monkeypatch):
    one_layer = models.Architecture("llama", SMALL | {"num_hidden_layers": 1})
    chosen = decoding_contenders.OURS, decoding_contenders.GRAPH_ENGINE, decoding_contenders.COMPILED
    shrink_decode(
        monkeypatch, "decode", architecture=one_layer, prompt=3, new_tokens=2, contenders=chosen, budget=Budget(1)
    )
    rows = bench("decode", "megawatt")
    assert list(rows) == ["megawatt", "megawatt, one step alone", "megawatt, graph engine"]
    assert_timed(rows)
    assert "by the triton engine" in rows["megawatt, graph engine"].note
