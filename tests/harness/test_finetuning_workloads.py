"""The benchmarks of fine-tuning, on tiny shapes."""

import contextlib
import sys
import threading
import types
from functools import partial

import pytest
import torch
import transformers
from support import DEVICE
from tiny_benchmarks import assert_timed, assert_wrong, bench, shrink

from megawatt.harness import (
    finetuning,
    interleaving,
    longest,
    loops,
    models,
)
from megawatt.harness.liger import IsolatedGlobals
from megawatt.harness.random_text import random_rows
from megawatt.harness.stepping import SteppedTrainer
from megawatt.measure.resources import GIB
from megawatt.patch.explain import explain

pytestmark = pytest.mark.usefixtures("benchmarks_on_any_device")


def shrink_trainer(monkeypatch, name):
    job = finetuning.JOBS[name]
    sampling = {"max_completion_length": 8, "generation_kwargs": {"min_new_tokens": 8}}
    config = job.config | (sampling | {"per_device_train_batch_size": 16} if name == "grpo" else {})
    columns = dict.fromkeys(job.columns, (10, 30))
    shrink(monkeypatch, finetuning.JOBS, name, columns=columns, rows=2, config=config, warmup=min(job.warmup, 2))
    monkeypatch.setattr(finetuning, "SPARE_BATCHES", 1)


@pytest.mark.parametrize("name", finetuning.JOBS)
@pytest.mark.slow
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
@pytest.mark.slow
def test_a_trainer_with_a_wrong_gradient_is_not_timed(name, monkeypatch):
    shrink_trainer(monkeypatch, name)
    monkeypatch.setattr(finetuning, "optimize", with_doubled_gradient)
    assert_wrong(bench(name)["megawatt"])


def shrink_loop(monkeypatch, name):
    lengths = (16, 16) if loops.JOBS[name].nf4 else (10, 30)
    shrink(monkeypatch, loops.JOBS, name, rows=2, lengths=lengths, warmup=2)
    monkeypatch.setattr(finetuning, "SPARE_BATCHES", 1)
    for package in loops.JOBS[name].packages:
        pytest.importorskip(package)


@pytest.mark.parametrize("name", loops.JOBS)
@pytest.mark.slow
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
