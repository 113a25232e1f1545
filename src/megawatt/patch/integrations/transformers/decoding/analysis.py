"""What is known of a model for as long as it is unchanged, and the choice of a decode engine for it."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from megawatt.engines.decode.cache import DecodeCache
from megawatt.engines.decode.graph_engine import GraphEngine
from megawatt.engines.decode.int8 import Int8Weights
from megawatt.engines.decode.loop import MAX_RESERVED, Engine
from megawatt.engines.decode.megakernel import engine as megakernel
from megawatt.engines.decode.megakernel.build import MAX_COLUMNS
from megawatt.engines.decode.megakernel.network import Network
from megawatt.engines.decode.prompts import Padding, PromptRunner
from megawatt.graph.guard import Guard
from megawatt.patch import idle_memory
from megawatt.patch.fused import require_bare_parts
from megawatt.patch.integrations.trainers import autocast_of, is_being_trained, why_decoding_must_call
from megawatt.patch.integrations.transformers.config import why_sdpa_is_rebound
from megawatt.patch.integrations.transformers.decoding.call import GenerateCall
from megawatt.patch.integrations.transformers.decoding.model_copy import Patcher
from megawatt.patch.integrations.transformers.decoding.model_guard import ModelGuard
from megawatt.patch.integrations.transformers.decoding.reader import network_of
from megawatt.patch.integrations.transformers.decoding.reader.clone import bare_clone
from megawatt.patch.integrations.transformers.decoding.reader.rope import has_static_rope
from megawatt.patch.integrations.transformers.decoding.request import Request
from megawatt.patch.integrations.transformers.decoding.request_cache import RequestCache
from megawatt.patch.integrations.transformers.decoding.support import check_supported
from megawatt.runtime.backends import Backend, Dispatcher, within_an_op
from megawatt.runtime.device import why_no_triton
from megawatt.runtime.forcing import forced_backend
from megawatt.runtime.refusal import Refusal

if TYPE_CHECKING:
    from megawatt.patch.integrations.transformers.decoding.plans import ForwardPlans

MAX_IDLE_CACHE_BYTES = 1 << 30  # of all the caches that are kept between calls
_MAX_IDLE_SESSIONS = 4


class DecodeSession(NamedTuple):
    """An engine, and the function that runs prompts into its cache. One call owns it at a time."""

    engine: Engine
    run_prompt: Callable[[Tensor, list[int], int, bool], tuple[Tensor, Padding]]

    def prefill(self, prompt: Tensor, starts: list[int], steps: int, keeps_padding: bool) -> tuple[Tensor, Padding]:
        with torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as stack:
            if steps and isinstance(self.engine, megakernel.MegakernelEngine):
                stack.enter_context(self.engine.precompiling())  # while the prompt's kernels compile
            return self.run_prompt(prompt, starts, min(steps, MAX_RESERVED), keeps_padding)


class ModelAnalysis:
    """Finds which engines can run a model, and keeps their sessions. The constructor raises Refusal if none can.

    With `allow_eager`, a model with code that no replay may skip still gets an engine, whose steps call that code.
    """

    def __init__(self, model: Any, int8: bool, patcher: Patcher, allow_eager: bool) -> None:
        check_supported(model)
        self.model, self.weight, self._allow_eager = model, model.get_input_embeddings().weight, allow_eager
        if int8 and (reason := why_no_triton(self.weight)) is not None:
            raise Refusal(f"int8 runs only on our kernels, and {reason}")
        self.patcher = patcher
        self.int8_weights = Int8Weights() if int8 else None
        self.guard, self.why_hooked = ModelGuard(model), None
        self.guard.add_reader(why_sdpa_is_rebound)
        try:
            require_bare_parts(model, self.guard, why_decoding_must_call)
        except Refusal as refusal:
            self.why_hooked = str(refusal)
        config = model.config.get_text_config()
        self.has_static_rope = has_static_rope(config)
        self.autocast, self._is_being_trained = autocast_of(model), is_being_trained(model)
        self.max_length = getattr(config, "max_position_embeddings", None) or sys.maxsize
        # RoPE works at any position, as do layers with no positions at all, whereas a learned position embedding ends.
        rope = getattr(config, "rope_parameters", None)
        self.hard_max_length = sys.maxsize if rope or getattr(model, "_is_stateful", False) else self.max_length
        if rope and rope.get("rope_type", "default") != "default":  # scaled RoPE extends the context
            self.max_length = int(self.max_length * max(rope.get("factor") or 1, 1))
        self.megakernel_verdicts: dict[int, str | None] = {}  # why not, by the number of rows
        self.idle: dict[tuple[int, int], DecodeSession] = {}  # by their rows and their history, the latest last
        self._requests, self._lock = RequestCache(model, self.guard), self.guard.lock

    def parse(self, call: GenerateCall) -> Request:
        with self._lock:
            return self._requests.parse(call)

    def unchecked_request(self, call: GenerateCall) -> tuple[Request, Guard] | None:
        """Returns a recorded request and its guard, if the call may start before any guard has been checked."""
        with self._lock:
            if not self.idle or self.plans.run_python or not self.guard.defer_check():
                return None
            found = self._requests.unchecked(call)
            return found if found and found[0].uses_cache and (len(found[0].prompt), 1) in self.idle else None

    @functools.cached_property
    def network(self) -> Network | str:
        """Returns the model as the megakernel takes it, or the reason that the megakernel cannot."""
        try:
            with self.guard.growing():
                # Of the wrappers that the model itself may have, only autocast changes a result.
                return self.why_hooked or why_sdpa_is_rebound() or network_of(bare_clone(self.model), self.guard)
        except Refusal as refusal:
            return str(refusal)

    @functools.cached_property
    def plans(self) -> "ForwardPlans":
        from megawatt.patch.integrations.transformers.decoding.trained_plans import TrainedPlans

        traces = forced_backend("decode") != "reference" and why_no_triton(self.weight) is None
        return TrainedPlans(self.guard, self.patcher, self.int8_weights, traces)

    def require_cache_equivalence(self) -> None:
        """Raises Refusal if `use_cache=False`, which recomputes all tokens in each step, could give other results."""
        with self._lock, torch.inference_mode(False), torch.no_grad():
            check = None if self.why_hooked else self.plans.capture_check
        if check is None or check.why_stock or check.has_user_code or not self.has_static_rope:
            raise Refusal("it was asked for use_cache=False, with which this model may compute something else")

    def acquire(self, rows: int, length: int, history: int = 1) -> DecodeSession:
        """Returns a session for prompts of this shape, which the caller owns until `release`."""
        if self._is_being_trained:
            idle_memory.free_for_training(self.model)  # as an evaluation's cache
        with self._lock, within_an_op.set_to(True), torch.inference_mode(False), torch.no_grad():
            session: DecodeSession = _engines(self, rows, length, history)
            if self.int8_weights is not None:
                self.int8_weights.refresh()
        return session

    def release(self, session: DecodeSession) -> None:
        """Keeps a session for the next call, which may be on another stream."""
        if self.weight.is_cuda:
            torch.cuda.current_stream(self.weight.device).synchronize()
        if session.engine.is_healthy and isinstance(session.run_prompt, PromptRunner):
            with self._lock:
                self.idle[len(session.engine.cache.lengths), session.engine.cache.history] = session
                if self._is_being_trained:
                    self.free_idle_memory()
                else:
                    idle_memory.holders.add(self)
                while len(self.idle) > _MAX_IDLE_SESSIONS or self.idle_bytes() > MAX_IDLE_CACHE_BYTES:
                    del self.idle[next(iter(self.idle))]

    def free_idle_memory(self) -> None:
        """Gives back the idle sessions' pages and graphs. The plans, and a megakernel's builds, stay."""
        with self._lock:
            idle_memory.holders.discard(self)
            for key, (engine, _) in list(self.idle.items()):
                engine.cache.free()
                if isinstance(engine, megakernel.MegakernelEngine):
                    self.idle[key] = DecodeSession(engine, self._prompt_runner(engine.cache))
                else:
                    del self.idle[key]

    def free_for_training(self, part: nn.Module) -> None:
        if part in self.guard.modules:
            self.free_idle_memory()

    def session(self, backend: str, rows: int, length: int, history: int) -> DecodeSession:
        if (idle := self.idle.pop((rows, history), None)) is not None:
            return idle
        if self.why_hooked:
            return self._eager_session(rows, self.why_hooked)
        cache = DecodeCache(rows, self.weight.device, self.plans.layout.windows, history)
        prompts = self._prompt_runner(cache)
        try:
            prompts.plan_and_length(rows, length)
            if backend != "cuda" or isinstance(self.network, str):
                return DecodeSession(GraphEngine(cache, self.plans.step), prompts)
        except Refusal as refusal:
            if backend == "cuda":
                raise
            return self._eager_session(rows, str(refusal))
        return DecodeSession(megakernel.MegakernelEngine(self.network, cache, self.int8_weights), prompts)

    def _prompt_runner(self, cache: DecodeCache) -> PromptRunner:
        return PromptRunner(cache, self.plans.prompt, self.weight.shape[1])

    def _eager_session(self, rows: int, reason: str) -> DecodeSession:
        from megawatt.patch.integrations.transformers.decoding.eager_engine import EagerEngine

        if not self._allow_eager or self.int8_weights is not None:  # int8 runs a copy, which would get the side effects
            raise Refusal(reason)
        engine = EagerEngine(self.model, DecodeCache(rows, self.weight.device))
        return DecodeSession(engine, engine.prefill)

    def why_no_megakernel(self, rows: int) -> str | None:
        forced = forced_backend("decode")
        return _why_no_megakernel(self, rows) if forced in (None, "cuda") else f"the {forced} backend was forced"

    def idle_bytes(self) -> int:
        return sum(session.engine.cache.nbytes for session in self.idle.values())


def _why_no_megakernel(analysis: ModelAnalysis, rows: int, *_: int) -> str | None:
    weight = analysis.weight
    if (reason := megakernel.why_not_on(weight)) is not None:
        return reason
    callers = "cuda", torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
    dtype, is_on = (analysis.autocast or callers)[1:]
    if is_on and dtype != weight.dtype:
        return "autocast asks for another dtype than the weights have"
    if rows > MAX_COLUMNS:  # which spares the reading of the model
        return f"it takes batches of up to {MAX_COLUMNS}, and got {rows}"
    if rows not in analysis.megakernel_verdicts:
        network = analysis.network
        analysis.megakernel_verdicts[rows] = network if isinstance(network, str) else megakernel.why_not(network, rows)
    return analysis.megakernel_verdicts[rows]


def _backend(name: str, why_not: Callable[..., str | None]) -> Backend:
    return Backend(name, lambda analysis, *shape: analysis.session(name, *shape), why_not)


_engines = Dispatcher(
    "decode",
    _backend("cuda", _why_no_megakernel),
    _backend("triton", lambda analysis, *_: why_no_triton(analysis.weight)),
    _backend("reference", lambda *_: None),
)
