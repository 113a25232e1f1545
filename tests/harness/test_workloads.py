"""The whole-model benchmarks, on tiny shapes."""

import contextlib
import sys
import threading
import types
from functools import partial

import accelerate
import pytest
import torch
import transformers
from support import DEVICE

from megawatt.harness import (
    decoding,
    decoding_checks,
    decoding_contenders,
    decoding_rows,
    denoising,
    finetuning,
    interleaving,
    longest,
    loops,
    models,
    workloads,
)
from megawatt.harness.contenders import Selection
from megawatt.harness.denoisers import NETWORKS, diffusers
from megawatt.harness.first_step import FirstStep, FirstStepCheck, Tolerance
from megawatt.harness.interleaving import Budget, Meter, time_interleaved, time_training
from megawatt.harness.liger import IsolatedGlobals
from megawatt.harness.random_text import random_rows
from megawatt.harness.results import Row
from megawatt.harness.stepping import SteppedTrainer
from megawatt.measure.resources import GIB
from megawatt.measure.roofline import published
from megawatt.patch.explain import explain
from megawatt.patch.optimize import optimize
from megawatt.runtime.backends import use_backend

SMALL = models.TINY | {"head_dim": 32, "tie_word_embeddings": False, "initializer_range": 0.1}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@pytest.fixture(autouse=True)
def _runs_without_a_gpu(monkeypatch):
    if DEVICE == "cpu":
        for name in ("synchronize", "reset_peak_memory_stats", "max_memory_allocated", "max_memory_reserved"):
            monkeypatch.setattr(torch.cuda, name, lambda: 0)
    with use_backend("reference") if DEVICE == "cpu" else contextlib.nullcontext():  # the interpreter takes minutes
        yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def bench(name, *contenders):
    table = workloads.WORKLOADS[name](name, published(), Selection(contenders or ("stock", "megawatt")))
    return {row.contender: row for row in table.rows}


def shrink(monkeypatch, jobs, name, **changes):
    job = jobs[name]
    shape = job.architecture.shape | SMALL | (EXPERTS if "moe" in name else {})
    small = {"architecture": job.architecture._replace(shape=shape), "device": DEVICE, "budget": Budget(2)}
    monkeypatch.setitem(jobs, name, job._replace(**small | changes))


def shrink_trainer(monkeypatch, name):
    job = finetuning.JOBS[name]
    sampling = {"max_completion_length": 8, "generation_kwargs": {"min_new_tokens": 8}}
    config = job.config | (sampling | {"per_device_train_batch_size": 16} if name == "grpo" else {})
    columns = dict.fromkeys(job.columns, (10, 30))
    shrink(monkeypatch, finetuning.JOBS, name, columns=columns, rows=2, config=config, warmup=min(job.warmup, 2))
    monkeypatch.setattr(finetuning, "SPARE_BATCHES", 1)


def assert_timed(rows):
    assert all(row.ms > 0 and not row.wrong for row in rows.values()), rows


def assert_wrong(row):
    assert (row.wrong, row.ms, row.note[:5]) == (True, None, "WRONG")


@pytest.mark.parametrize("name", finetuning.JOBS)
def test_trainers_alternate_on_the_same_batches(name, monkeypatch, capsys):
    shrink_trainer(monkeypatch, name)
    seen, threads, step = [], set(), transformers.Trainer.training_step

    def training_step(trainer, model, inputs, *rest):
        assert trainer.args.bf16
        assert model.is_gradient_checkpointing
        ids = [row["prompt"].split() for row in inputs] if name == "grpo" else inputs["input_ids"].tolist()
        seen.append((trainer, ids))
        threads.add(threading.current_thread())
        return step(trainer, model, inputs, *rest)

    def send(*_, **__):
        pytest.fail("telemetry was sent")

    monkeypatch.setattr(transformers.Trainer, "training_step", training_step)
    monkeypatch.setattr("huggingface_hub.utils._telemetry._start_telemetry_thread", send)
    monkeypatch.setattr(interleaving, "joules_per_call", lambda *_: None)
    rows = bench(name)
    assert_timed(rows)
    assert "stock in 2 paired runs" in rows["megawatt"].note
    stock, ours = dict.fromkeys(trainer for trainer, _ in seen)
    assert [trainer for trainer, _ in seen[-4:]] == [stock, ours, ours, stock]
    batches = [[ids for trainer, ids in seen if trainer is each] for each in (stock, ours)]
    assert batches[0] == batches[1]
    assert len(set(map(str, batches[1]))) == len(batches[1])
    assert capsys.readouterr().out == ""
    assert not any(thread.is_alive() for thread in threads)


def with_doubled_gradient(model):
    def double(module, inputs, output):
        return 2 * output - output.detach()

    model.get_decoder().norm.register_forward_hook(double)
    return model


@pytest.mark.parametrize("name", finetuning.JOBS)
def test_a_trainer_with_a_wrong_gradient_is_not_timed(name, monkeypatch):
    shrink_trainer(monkeypatch, name)
    monkeypatch.setattr(finetuning, "optimize", with_doubled_gradient)
    assert_wrong(bench(name)["megawatt"])


@pytest.mark.parametrize("first", [FirstStep(1.1, 1), FirstStep(1, float("nan"))], ids=str)
def test_a_wrong_loss_or_a_nan_fails_the_check(first):
    row, check = Row("megawatt", "ours"), FirstStepCheck(Tolerance())
    assert check.passes(Row("stock", "peer"), FirstStep(1, 1))
    assert not check.passes(row, first)
    assert_wrong(row)


def test_the_slowest_step_leaves_out_the_first_five(monkeypatch):
    steps, row = iter([900, 800, 700, 600, 10, 70, 11, 12, 13]), Row("stock", "peer")  # from the second step on
    monkeypatch.setattr(interleaving, "wall_ms", lambda run: run())
    monkeypatch.setattr(interleaving, "joules_per_call", lambda *_: None)
    time_training([row], lambda _: (FirstStep(1, 1), steps.__next__), 3, Budget(7), Tolerance())
    assert row.ms == 13
    assert row.note.endswith("slowest step after the fifth 70 ms")


def shrink_loop(monkeypatch, name):
    lengths = (16, 16) if loops.JOBS[name].nf4 else (10, 30)
    shrink(monkeypatch, loops.JOBS, name, rows=2, lengths=lengths, warmup=2)
    monkeypatch.setattr(finetuning, "SPARE_BATCHES", 1)
    for package in loops.JOBS[name].packages:
        pytest.importorskip(package)


@pytest.mark.parametrize("name", loops.JOBS)
def test_loops_alternate_on_the_same_fresh_batches_and_only_liger_sees_its_globals(name, monkeypatch, capsys):
    shrink_loop(monkeypatch, name)
    job, seen, loss = loops.JOBS[name], [], loops.LoopTrainer.loss
    modeling = sys.modules[transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(job.architecture.config())].__module__]
    rope = modeling.apply_rotary_pos_emb

    def recorded_loss(trainer, batch):
        assert trainer.model.training
        assert trainer.model.is_gradient_checkpointing == (name != "ragged")
        seen.append((trainer, batch["input_ids"].tolist(), modeling.apply_rotary_pos_emb is not rope))
        return loss(trainer, batch)

    monkeypatch.setattr(loops.LoopTrainer, "loss", recorded_loss)
    monkeypatch.setattr(loops, "apply_liger", lambda _: setattr(modeling, "apply_rotary_pos_emb", partial(rope)))
    monkeypatch.setattr("megawatt.harness.first_step.why_missing", lambda _: None)
    monkeypatch.setattr(interleaving, "joules_per_call", lambda *_: None)
    assert_timed(bench(name, "stock", "megawatt", "Liger"))
    stock, ours, liger = trainers = dict.fromkeys(trainer for trainer, *_ in seen)
    assert [trainer for trainer, *_ in seen[-6:]] == [stock, ours, liger, liger, ours, stock]
    assert [trainer for trainer in trainers if explain(trainer.model).patched] == [ours]
    assert all(rebound == (trainer is liger) for trainer, _, rebound in seen)
    batches = [[ids for trainer, ids, _ in seen if trainer is each] for each in trainers]
    assert batches[0] == batches[1] == batches[2]
    assert len({str(ids) if job.nf4 else len(ids[0]) for ids in batches[0]}) == 4
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("name", ["ragged", "qlora"])
def test_a_loop_with_a_wrong_gradient_is_not_timed(name, monkeypatch):
    shrink_loop(monkeypatch, name)
    monkeypatch.setattr(loops, "optimize", with_doubled_gradient)
    assert_wrong(bench(name)["megawatt"])


def test_ragged_batches_have_the_lengths_of_sft_and_no_labels_on_a_third():
    job = loops.JOBS["ragged"]._replace(device="cpu")
    rows = iter(random_rows(finetuning.JOBS["sft"].columns, 8, 5, 16))
    for batch in job.batches(3):
        assert batch["attention_mask"][:, -1].any()
        for ids, mask, labels in zip(*(tensor.tolist() for tensor in batch.values()), strict=True):
            length = len(next(rows)["text"].split())
            assert mask == [1] * length + [0] * (len(ids) - length)
            assert labels == [-100] * (length // 3) + ids[length // 3 : length] + [-100] * (len(ids) - length)


def test_a_model_in_nf4_has_nested_scales_and_a_16_bit_head():
    bitsandbytes = pytest.importorskip("bitsandbytes")
    model = models.Architecture("llama", models.TINY).build_in_nf4(DEVICE)
    layers = [module for module in model.model.modules() if isinstance(module, torch.nn.Linear)]
    assert model.is_loaded_in_4bit
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert (model.lm_head.weight.dtype, len(layers)) == (torch.bfloat16, 14)
    for layer in layers:
        state = layer.weight.quant_state
        assert (state.quant_type, state.nested, layer.compute_dtype) == ("nf4", True, torch.bfloat16)
        std = bitsandbytes.functional.dequantize_4bit(layer.weight.data, state).float().std().item()
        assert std == pytest.approx(0.02, rel=0.1)


PEAK_GIB = {
    "whole logits": lambda tokens: 6.5 + tokens / 500,
    "checkpoints": lambda tokens: 7 + tokens / 1700,
    "tiles past a size": lambda tokens: 7 + tokens / 4000 + min(tokens, 8192) / 3000,
    "a flat start": lambda tokens: max(12, 6.5 + tokens / 1700),
}


@pytest.mark.parametrize("usable", [1, 0.93, 0.8])  # fragmentation wastes the rest
@pytest.mark.parametrize("name", PEAK_GIB)
def test_the_search_brackets_the_longest_length_in_few_steps(name, usable):
    tried = []

    def try_length(length):
        tried.append(length)
        return longest.Fit(length, gib, 1) if (gib := PEAK_GIB[name](length)) <= usable * longest.CAP_GIB else None

    fit, too_long = longest.search(try_length, 2048, 131_072)
    assert len(tried) == len(set(tried)) <= 11
    assert sum(fit.length / 2 < length <= fit.length for length in tried) <= 4
    assert try_length(fit.length)
    assert not try_length(too_long)
    assert too_long - fit.length <= max(0.04 * fit.length, 256)


def test_the_search_ends_at_the_limit_or_at_a_first_failure():
    assert longest.search(lambda length: longest.Fit(length, 7, 1), 2048, 10_000) == ((10_000, 7, 1), None)
    assert longest.search(lambda _: None, 2048, 10_000) == (None, 2048)


def test_the_longest_length_is_found_under_the_cap_which_is_then_lifted(monkeypatch):
    shrink_loop(monkeypatch, "qlora-8b")
    fractions, loss = [1.0], loops.LoopTrainer.loss

    def loss_that_runs_out_of_memory(trainer, batch):
        assert fractions[-1] == pytest.approx(0.25, rel=0.1)
        if batch["input_ids"].shape[1] > (50 if explain(trainer.model).patched else 25):
            raise torch.OutOfMemoryError
        return loss(trainer, batch)

    monkeypatch.setitem(longest.JOBS, "qlora-longest", loops.JOBS["qlora-8b"])
    monkeypatch.setattr(longest, "_GRANULE", 8)
    monkeypatch.setattr(loops.LoopTrainer, "loss", loss_that_runs_out_of_memory)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: torch.cuda.memory_allocated() + 3 * GIB)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (96 * GIB, 96 * GIB))
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda: fractions[-1])
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", fractions.append)
    stock, ours = bench("qlora-longest").values()
    assert "24 tokens fit, and 32 do not" in stock.note
    assert "48 tokens fit, and 56 do not" in ours.note
    assert ours.note.endswith("2.00× the best peer's length")
    assert (ours.gib, fractions[-1]) == (pytest.approx(3, rel=0.1), 1.0)
    monkeypatch.setattr(loops, "optimize", with_doubled_gradient)
    assert_wrong(bench("qlora-longest")["megawatt"])


def test_lengths_that_must_repeat_are_refused():
    with pytest.raises(ValueError, match="4 batches of different lengths"):
        random_rows({"text": (1, 3)}, 2, 4, 16)


def test_globals_that_a_trainer_rebinds_hold_only_in_its_steps_and_its_errors_surface(monkeypatch):
    modeling, callbacks, seen = types.SimpleNamespace(rope="stock"), [], []
    monkeypatch.setitem(sys.modules, "modeling", modeling)

    def train():
        modeling.rope = "Liger"
        for divisor in (1, 0):
            callbacks[0].on_step_begin()
            seen.append((modeling.rope, 1 / divisor))

    trainer = types.SimpleNamespace(train=train, add_callback=callbacks.append)
    model = type("Model", (transformers.PreTrainedModel,), {"__module__": "modeling"})(transformers.PreTrainedConfig())
    stepped = SteppedTrainer(trainer, IsolatedGlobals(model))
    assert (modeling.rope, seen) == ("stock", [])
    stepped.step()
    assert (modeling.rope, seen) == ("stock", [("Liger", 1)])
    with pytest.raises(ZeroDivisionError):
        stepped.step()
    stepped.close()
    assert modeling.rope == "stock"


def test_meters_leave_out_the_memory_of_others_keep_the_budget_and_survive_a_peer(monkeypatch):
    gpu = types.SimpleNamespace(held=0, peak=0, joules=0)

    def allocate(gib):
        gpu.held += gib * GIB
        gpu.peak = max(gpu.peak, gpu.held)

    def meter(name, role, weights, ms, steps=10, shared=0):
        def run():
            allocate(1), allocate(-1)
            gpu.joules += 100
            return 1.0 * ms

        with (made := Meter(Row(name, role), steps, shared * GIB)).active():
            allocate(weights)
            made.run = run
        return made

    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: gpu.held)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: gpu.peak)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: setattr(gpu, "peak", gpu.held))
    monkeypatch.setattr(interleaving, "wall_ms", lambda run: run())
    monkeypatch.setattr(interleaving, "joules_per_call", lambda *_: 30)
    monkeypatch.setattr(interleaving, "PowerMonitor", lambda: types.SimpleNamespace(read=lambda: gpu.joules))
    allocate(1)
    stock, ours, broken = (
        meter("stock", "peer", 3, 2000, shared=1),
        meter("megawatt", "ours", 1, 1000, steps=20, shared=1),
        meter("a", "peer", 1, None),
    )
    time_interleaved([stock, ours, broken], Budget(5, seconds=3))
    assert stock.row == Row("stock", "peer", 200, gib=5, joules=10)
    note = "4.00× stock in 2 paired runs (quartiles 4.00 to 4.00)"
    assert ours.row == Row("megawatt", "ours", 50, gib=3, joules=1.5, note=note)
    assert len(ours.times) == 3
    assert (broken.row.ms, broken.row.gib, broken.row.note[:9]) == (None, None, "TypeError")


def shrink_decode(monkeypatch, name, **changes):
    """Also leaves the GPU's timer out, so that a step alone takes 1 ms."""
    job = decoding.JOBS[name]
    shrink(monkeypatch, decoding.JOBS, name, **{"new_tokens": 4, "batch": min(job.batch, 2)} | changes)
    if name == "hybrid-decode":
        job = decoding.JOBS[name]
        heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "full_attention_interval": 2}
        decoding.JOBS[name] = job._replace(architecture=job.architecture._replace(shape=job.architecture.shape | heads))
    for module in (decoding, decoding_rows):
        monkeypatch.setattr(module, "time_side_by_side", lambda runs, **_: dict.fromkeys(runs, (1.0, 1.0)))
    monkeypatch.setattr(interleaving, "joules_per_call", lambda *_: None)
    for contender in decoding.JOBS[name].contenders:
        pytest.importorskip(contender.package)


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
        model = transformers.AutoModelForCausalLM.from_config(decoding.JOBS["moe-decode-30b"].architecture.config())
    layer = 2048 * (2 * 4096 + 2 * 512 + 128 + 8 * 3 * 768)
    assert decoding.bytes_per_step(model.bfloat16()) == pytest.approx(2 * (48 * layer + 2048 * 151_936), rel=1e-3)


@pytest.mark.parametrize(
    ("name", "compared"), [("decode", ["megawatt, adapters"]), ("decode-8b", ["megawatt, NF4", "megawatt, int4"])]
)
def test_adapters_and_4_bit_weights_are_compared_with_the_plain_model(name, compared, monkeypatch):
    chosen = tuple(each for each in decoding.JOBS[name].contenders if each.build or each.name == "megawatt")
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


@pytest.mark.parametrize("name", ["gemma-decode", "hybrid-decode"])
def test_the_compiled_peer_is_one_graph_that_generates_what_stock_does(name, monkeypatch):
    shrink_decode(monkeypatch, name)
    model, graphs = decoding.JOBS[name].architecture.build(DEVICE).float(), []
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


@pytest.fixture
def tiny_unet(monkeypatch):
    def make():
        blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
        return diffusers().UNet2DConditionModel(
            block_out_channels=(32,), layers_per_block=1, cross_attention_dim=8, **blocks
        )

    def inputs(randn):
        timestep = torch.full((2,), 500, device=DEVICE)
        return {"sample": randn(2, 4, 4, 4), "timestep": timestep, "encoder_hidden_states": randn(2, 3, 8)}

    monkeypatch.setitem(NETWORKS, "unet", NETWORKS["unet"]._replace(make=make, inputs=inputs, device=DEVICE))
    monkeypatch.setattr(denoising, "SAMPLER_STEPS", 4)
    monkeypatch.setattr(denoising, "wall_ms", lambda run: 100.0)


@pytest.mark.usefixtures("tiny_unet")
def test_the_unet_has_a_row_for_a_step_in_a_sampler():
    assert {name: row.ms for name, row in bench("unet").items()} == {
        "stock": 100,
        "megawatt": 100,
        "megawatt, in a Sampler": 25,
    }
    assert list(bench("unet", "stock")) == ["stock"]


@pytest.mark.usefixtures("tiny_unet")
def test_a_wrong_sample_is_not_timed(monkeypatch):
    def slightly_off(model):
        model.conv_out.weight.data *= 1.2
        return optimize(model)

    monkeypatch.setattr(denoising, "optimize", slightly_off)
    assert_wrong(bench("unet", "megawatt")["megawatt, in a Sampler"])


@pytest.mark.parametrize(
    "name", ["sft", "qlora", "qlora-longest", "beam", "decode-rows", "first-step", "first-call", "first-denoise"]
)
def test_a_workload_with_no_selected_contender_builds_nothing(name):
    assert bench(name, "cuDNN") == {}


@pytest.mark.parametrize("name", ["train", "moe-train"])
def test_training_runs_only_the_selected_contenders(name, monkeypatch):
    monkeypatch.setitem(workloads.JOBS, name, workloads.JOBS[name]._replace(batch=dict))
    monkeypatch.setattr(workloads, "_measure", lambda *_: None)
    assert list(bench(name)) == ["stock", "megawatt", "megawatt, FP8"]


def test_a_failed_checkpoint_is_unwound_on_the_thread_of_its_trainer():
    """On another thread, it would pop another trainer's saved-tensor hooks."""
    closed_on = []

    def hooks():
        try:
            yield
        finally:
            closed_on.append(threading.current_thread())

    def train():
        suspended = hooks()
        next(suspended)
        raise KeyError

    with pytest.raises(KeyError):
        SteppedTrainer(types.SimpleNamespace(train=train, add_callback=id), contextlib.nullcontext())
    assert len(closed_on) == 1
    assert closed_on[0] is not threading.current_thread()
