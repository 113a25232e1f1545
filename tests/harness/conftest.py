"""Fixtures of the harness's tests."""

import contextlib

import accelerate
import pytest
import torch
from support import DEVICE

from megawatt.runtime.backends import use_backend


@pytest.fixture
def benchmarks_on_any_device(monkeypatch):
    if DEVICE == "cpu":
        for name in ("synchronize", "reset_peak_memory_stats", "max_memory_allocated", "max_memory_reserved"):
            monkeypatch.setattr(torch.cuda, name, lambda: 0)
    with use_backend("reference") if DEVICE == "cpu" else contextlib.nullcontext():  # the interpreter takes minutes
        yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
