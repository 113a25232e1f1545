"""Chooses how a model's forward runs over our cache: as a fused trace, or else as its own Python."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from megawatt.engines.decode.int8 import Int8Weights
from megawatt.engines.decode.views import ForwardPlan
from megawatt.graph.guard import Guard
from megawatt.patch.integrations.transformers.attention import runs_our_attention
from megawatt.patch.integrations.transformers.decoding.capture_check import CaptureCheck, check_capture
from megawatt.patch.integrations.transformers.decoding.forward import ModelForward
from megawatt.patch.integrations.transformers.decoding.model_copy import Patcher, optimized_copy
from megawatt.patch.integrations.transformers.decoding.traced import TracedForward
from megawatt.runtime.refusal import Refusal

_NO_TRACE = "the reference backend has none"


class ForwardPlans:
    """The plans of one model, made when first needed. Each method raises Refusal if its Python must run as it is.

    Without `traces`, every plan runs the model's Python, and none is captured. `on_growth` is called after the guard
    may have gained tensors.
    """

    def __init__(
        self,
        model: Any,
        guard: Guard,
        patcher: Patcher,
        int8_weights: Int8Weights | None,
        traces: bool,
        on_growth: Callable[[], None],
    ) -> None:
        self._guard, self._traces, self._on_growth = guard, traces, on_growth
        self._device = model.get_input_embeddings().weight.device
        runner = model if _has_our_attention(model) else self._copy(model, patcher, None)
        self._prompts = ModelForward(runner, {})
        self.layout = self._prompts.layout
        self._steps_runner = runner if int8_weights is None else None
        self._int8_copy = functools.partial(optimized_copy, model, patcher, int8_weights)
        self._traced: dict[ModelForward, TracedForward] = {}
        self._lock = threading.RLock()

    def prompt(self, rows: int, length: int) -> ForwardPlan:
        with self._lock:
            if isinstance(plan := self._plan(self._prompts, rows, length, False), str):
                self._require_replayable()
                return ForwardPlan(self._prompts, plan)
            return plan

    def step(self, columns: int, length: int) -> ForwardPlan:
        """Returns the plan for a step. A prompt's plan must have been made, which shows the recurrent states."""
        with self._lock:
            plan = self._plan(self._steps, columns, length, True)
            if not isinstance(plan, str) and plan.why_no_graph is None:
                return plan
            self._require_replayable()
            return ForwardPlan(self._steps, self.capture_check.why_no_graph if self._traces else _NO_TRACE)

    @functools.cached_property
    def capture_check(self) -> CaptureCheck:
        with self._lock:
            check = check_capture(self._steps, self._guard, self._device, self.layout.windows)
            self._on_growth()
            return check

    @functools.cached_property
    def _steps(self) -> ModelForward:
        if self._steps_runner is not None:
            return self._prompts
        self._guard.add_root(runner := self._int8_copy())
        return ModelForward(runner, self._prompts.shapes)

    def _copy(self, model: Any, patcher: Patcher, int8_weights: Int8Weights | None) -> nn.Module:
        if not _has_our_attention(runner := optimized_copy(model, patcher, int8_weights)):
            raise Refusal("its attention cannot be ours")
        self._guard.add_root(runner)
        return runner

    def _plan(self, forward: ModelForward, rows: int, length: int, is_step: bool) -> ForwardPlan | str:
        if not self._traces:
            return _NO_TRACE
        if forward not in self._traced:
            self._traced[forward] = TracedForward(forward, self._guard, self._device, self._on_growth)
        with torch.inference_mode(False), torch.no_grad():
            return self._traced[forward].plan(rows, length, is_step)

    def _require_replayable(self) -> None:
        if (reason := self.capture_check.why_stock) is not None:
            raise Refusal(reason)


def _has_our_attention(model: Any) -> bool:
    return runs_our_attention(model if model.config.get_text_config() is model.config else model.get_decoder())
