"""The whole-model benchmarks, on tiny shapes."""

import contextlib
import sys
import threading
import types

import accelerate
import pytest
import torch
import transformers
from support import DEVICE

from megawatt.harness import decoding, denoising, finetuning, interleaving, models, workloads
from megawatt.harness.contenders import Selection
from megawatt.harness.denoisers import NETWORKS, diffusers
from megawatt.harness.interleaving import Budget, Meter, time_interleaved
from megawatt.harness.random_text import random_rows
from megawatt.harness.results import Row
from megawatt.harness.stepping import SteppedTrainer
from megawatt.measure.resources import GIB
from megawatt.measure.roofline import published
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
    monkeypatch.setattr(finetuning, "_SPARE_BATCHES", 1)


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


@pytest.mark.parametrize("name", finetuning.JOBS)
def test_a_trainer_with_a_wrong_gradient_is_not_timed(name, monkeypatch):
    def with_doubled_gradient(model):
        def double(module, inputs, output):
            return 2 * output - output.detach()

        model.model.norm.register_forward_hook(double)
        return model

    shrink_trainer(monkeypatch, name)
    monkeypatch.setattr(finetuning, "optimize", with_doubled_gradient)
    assert_wrong(bench(name)["megawatt"])


@pytest.mark.parametrize("first", [{"loss": 1.1, "grad_norm": 1}, {"loss": 1, "grad_norm": float("nan")}], ids=str)
def test_a_wrong_loss_or_a_nan_fails_the_check(first):
    row = Row("megawatt", "ours")
    assert not finetuning._check(row, first, {"loss": 1, "grad_norm": 1}, finetuning.Tolerance())
    assert_wrong(row)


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
    stepped = SteppedTrainer(trainer, type("Model", (), {"__module__": "modeling"}))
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

    def meter(name, role, weights, ms):
        def run():
            allocate(1), allocate(-1)
            gpu.joules += 100
            return 1.0 * ms

        with (made := Meter(Row(name, role))).active():
            allocate(weights)
            made.run = run
        return made

    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: gpu.held)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: gpu.peak)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: setattr(gpu, "peak", gpu.held))
    monkeypatch.setattr(interleaving, "wall_ms", lambda run: run())
    monkeypatch.setattr(interleaving, "joules_per_call", lambda *_: 30)
    monkeypatch.setattr(interleaving, "PowerMonitor", lambda: types.SimpleNamespace(read=lambda: gpu.joules))
    stock, ours, broken = (
        meter("stock", "peer", 4, 2000),
        meter("megawatt", "ours", 2, 500),
        meter("a", "peer", 1, None),
    )
    time_interleaved([stock, ours, broken], Budget(5, seconds=3), steps=10)
    assert stock.row == Row("stock", "peer", 200, gib=5, joules=10)
    note = "4.00× stock in 2 paired runs (quartiles 4.00 to 4.00)"
    assert ours.row == Row("megawatt", "ours", 50, gib=3, joules=3, note=note)
    assert len(ours.times) == 5
    assert (broken.row.ms, broken.row.gib, broken.row.note[:9]) == (None, None, "TypeError")


SHORT = ["chat-turn", "moe-decode", "beam"]


@pytest.mark.parametrize("name", SHORT)
def test_generate_is_timed_and_names_its_loop(name, monkeypatch):
    shrink(monkeypatch, decoding.JOBS, name, new_tokens=8)
    rows = bench(name)
    assert_timed(rows)
    assert "engine" in rows["megawatt"].note or "stock loop" in rows["megawatt"].note


@pytest.mark.parametrize("name", SHORT)
def test_generate_with_a_wrong_layer_is_not_timed(name, monkeypatch):
    shrink(monkeypatch, decoding.JOBS, name, new_tokens=8)
    monkeypatch.setattr(
        decoding, "optimize", lambda model, **_: model.model.layers[1].self_attn.o_proj.weight.data.neg_()
    )
    assert_wrong(bench(name, "megawatt")["megawatt"])


def test_each_chat_turn_starts_from_the_same_cache():
    model, fed = models.Architecture("llama", SMALL).build(DEVICE), []
    generate = decoding.generation(model, decoding.random_prompt(model, 1, 12), {}, cached=9)
    model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].shape[1]))
    assert torch.equal(generate(2), generate(2))
    assert fed == [3, 1, 3, 1]


@pytest.mark.usefixtures("triton_forced")
def test_decode_checks_our_decode_loop(monkeypatch):
    one_layer = models.Architecture("llama", SMALL | {"num_hidden_layers": 1})
    extra = (
        decoding.DecodeContender("megawatt, portable engine", backend="triton"),
        decoding.DecodeContender("torch.compile"),
    )
    shrink(
        monkeypatch,
        decoding.JOBS,
        "decode",
        architecture=one_layer,
        prompt=3,
        new_tokens=2,
        extra_contenders=extra,
        budget=Budget(1),
    )
    monkeypatch.setattr(decoding, "time_side_by_side", lambda runs, **_: dict.fromkeys(runs, (1.0, 1.0)))
    rows = bench("decode", "megawatt")
    assert list(rows) == ["megawatt", "megawatt, one step alone", "megawatt, portable engine"]
    assert_timed(rows)
    assert "by the triton engine" in rows["megawatt, portable engine"].note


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


@pytest.mark.parametrize("name", ["sft", "beam", "first-step", "first-call", "first-denoise"])
def test_a_workload_with_no_selected_contender_builds_nothing(name):
    assert bench(name, "cuDNN") == {}


def test_training_runs_only_the_selected_contenders(monkeypatch):
    monkeypatch.setitem(workloads.JOBS, "train", workloads.JOBS["train"]._replace(batch=dict))
    monkeypatch.setattr(workloads, "_measure", lambda *_: None)
    assert list(bench("train")) == ["stock", "megawatt", "megawatt, FP8"]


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
        SteppedTrainer(types.SimpleNamespace(train=train, add_callback=id), torch.nn.Linear)
    assert len(closed_on) == 1
    assert closed_on[0] is not threading.current_thread()
