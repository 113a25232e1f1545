"""The steps that record launch plans need no more memory than the others."""

import gc
import itertools
import types

import pytest
import torch
from support import DEVICE
from tiny import batch, build

import megawatt
from megawatt.runtime.replay import cache as plans
from megawatt.runtime.replay.recorder import Recorder
from megawatt.runtime.replay.triton_launch import described

MODELS = {"llama": {}, "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 48}}


@pytest.fixture(autouse=True)
def _without_garbage_collection():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(autouse=True)
def _records_launches_as_on_a_gpu(monkeypatch):
    """On a CPU no kernel runs, since sizes do not depend on values."""
    if DEVICE == "cpu":
        compiled = types.SimpleNamespace(run=lambda *_: None, function=None, packed_metadata=None)

        def call(recorder, _, kernel, grid, *args, **constants):
            recorder.launched(*described(kernel, compiled, grid, args, constants))

        monkeypatch.setattr("megawatt.runtime.interpreter.interpret", lambda *_, **__: None)
        monkeypatch.setattr(Recorder, "call", call)


def peak_and_kept_bytes(step):
    """Returns the peak of a call's allocations, and how much of them outlives it."""
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        step()
        return [torch.cuda.memory_stats()[f"requested_bytes.all.{name}"] - before for name in ("peak", "current")]
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    allocated = list(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    return max(allocated), allocated[-1]


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.usefixtures("triton_forced")
def test_a_recording_neither_raises_the_peak_nor_keeps_a_tensor(family, checkpoints):
    model = megawatt.optimize(build(family, torch.bfloat16, num_hidden_layers=3, **MODELS[family]), skip="graph")
    if checkpoints:
        model.gradient_checkpointing_enable()

    def step():
        model(**batch(4, 128), use_cache=False).loss.backward()
        model.zero_grad()

    plans.forget()
    with plans.paused.set_to(True):
        step()  # it takes what is allocated once, such as cuBLAS's workspace
        plain, _ = peak_and_kept_bytes(step)
    peaks, kept = zip(*(peak_and_kept_bytes(step) for _ in range(6)), strict=True)
    assert max(kept) <= 0
    assert max(peaks) <= 1.01 * max(plain, peaks[-1])
