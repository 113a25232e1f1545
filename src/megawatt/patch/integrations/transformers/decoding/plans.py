"""Chooses how a model's forward runs over our cache: as a fused trace, or else as its own Python."""

import functools
from typing import Any

import torch
from torch import nn

from megawatt.engines.decode.chunks import ChunkView
from megawatt.engines.decode.int8 import Int8Weights
from megawatt.engines.decode.views import ForwardPlan, PromptView, StepView
from megawatt.patch.integrations.transformers.attention import runs_our_attention
from megawatt.patch.integrations.transformers.decoding.capture_check import CaptureCheck, check_capture
from megawatt.patch.integrations.transformers.decoding.forward import ModelForward, View
from megawatt.patch.integrations.transformers.decoding.model_copy import Patcher, optimized_copy
from megawatt.patch.integrations.transformers.decoding.model_guard import ModelGuard
from megawatt.patch.integrations.transformers.decoding.traced import TracedForward
from megawatt.runtime.forcing import forces_reference
from megawatt.runtime.refusal import Refusal


class ForwardPlans:
    """The plans of one model, made when first needed. Each method raises Refusal if its Python must run as it is.

    Without `traces`, every plan runs the model's Python, and none is captured.
    """

    def __init__(self, guard: ModelGuard, patcher: Patcher, int8_weights: Int8Weights | None, traces: bool) -> None:
        model: Any = guard.root
        weight = model.get_input_embeddings().weight
        self._guard, self._traces, self._device = guard, traces, weight.device
        # Neither a trace nor the capture check looks into our ops, whose references may wait for the device.
        has_references = weight.is_cuda and (forces_reference() or weight.dtype == torch.float64)
        self._why_never = "some of its ops run as their references" if has_references or not traces else None
        self._copy = functools.partial(optimized_copy, model, patcher)
        runner = model if _has_our_attention(model) else self._guarded_copy(None)
        self._prompts, self._int8_weights = ModelForward(runner, {}), int8_weights
        self.layout = self._prompts.layout
        self._traced: dict[ModelForward, TracedForward] = {}
        self.run_python = False  # some plan calls the model

    def prompt(self, rows: int, length: int) -> ForwardPlan:
        with self._guard.lock:
            if isinstance(plan := self._plan(self._prompts, PromptView, rows, length, length), str):
                self._require_replayable()
                return ForwardPlan(self._prompts, plan, why_not_fused=plan)
            return plan._replace(why_no_graph=self._why_never or plan.why_no_graph)

    def chunk(self, rows: int, tokens: int, keys: int) -> ForwardPlan:
        """Returns the plan for rows that are packed into one. It raises Refusal if their tokens could mix."""
        kinds = getattr(self._prompts.model.config.get_text_config(), "layer_types", None) or ()
        if not {"full_attention", "sliding_attention"}.issuperset(kinds):
            raise Refusal("it cannot take a prompt in chunks, since it has recurrent layers")
        with self._guard.lock:
            if not isinstance(plan := self._plan(self._prompts, ChunkView, rows, tokens, keys), str):
                return plan._replace(why_no_graph=self._why_never or plan.why_no_graph)
            if self._traces:
                raise Refusal(f"it cannot take a prompt in chunks, since {plan}")
            self._require_replayable()
            if self._prompts.shapes or self.capture_check.has_user_code:
                raise Refusal("it cannot take a prompt in chunks, since it has recurrent layers or code of yours")
            return ForwardPlan(self._prompts, plan, why_not_fused=plan)

    def step(self, columns: int, length: int) -> ForwardPlan:
        """Returns the plan for a step. A prompt's plan must have been made, which shows the recurrent states."""
        with self._guard.lock:
            plan = self._plan(self._steps, StepView, columns, 1, length)
            if not isinstance(plan, str) and plan.why_no_graph is None:
                return plan._replace(why_no_graph=self._why_never)
            self._require_replayable()
            why_no_graph = self._why_never or self.capture_check.why_no_graph
            return ForwardPlan(
                self._steps, why_no_graph, why_not_fused=plan if isinstance(plan, str) else plan.why_no_graph
            )

    @functools.cached_property
    def capture_check(self) -> CaptureCheck:
        with self._guard.growing():
            return check_capture(self._steps, self._guard, self._device, self.layout.windows)

    @functools.cached_property
    def _steps(self) -> ModelForward:
        if self._int8_weights is None:
            return self._prompts
        return ModelForward(self._guarded_copy(self._int8_weights), self._prompts.shapes)

    def _guarded_copy(self, int8_weights: Int8Weights | None) -> nn.Module:
        if not _has_our_attention(runner := self._copy(int8_weights)):
            raise Refusal("its attention cannot be ours")
        with self._guard.growing():
            self._guard.add_root(runner)
        return runner

    def _plan(self, forward: ModelForward, kind: type[View], *sizes: int) -> ForwardPlan | str:
        if not self._traces:
            return "the reference backend has no trace"
        if forward not in self._traced:
            self._traced[forward] = TracedForward(forward, self._guard, self._device)
        with torch.inference_mode(False), torch.no_grad():
            return self._traced[forward].plan(kind, *sizes)

    def _require_replayable(self) -> None:
        if (reason := self.capture_check.why_stock) is not None:
            raise Refusal(reason)
        self.run_python = True


def _has_our_attention(model: Any) -> bool:
    return runs_our_attention(model if model.config.get_text_config() is model.config else model.get_decoder())
