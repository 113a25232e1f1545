"""What is known of a model for as long as it is unchanged, and the choice of a decode engine for it."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from megawatt.engines.decode.cache import KVCache
from megawatt.engines.decode.int8 import Int8Weights
from megawatt.engines.decode.loop import Engine, run_prefill
from megawatt.engines.decode.megakernel import engine as megakernel
from megawatt.engines.decode.network import Network
from megawatt.engines.decode.portable import ForwardFn, PortableEngine
from megawatt.graph.guard import Guard
from megawatt.patch.base import is_plain, why_a_part_must_be_called
from megawatt.patch.fused import require_bare_parts
from megawatt.patch.integrations.transformers.attention import runs_our_attention
from megawatt.patch.integrations.transformers.config import why_sdpa_is_rebound
from megawatt.patch.integrations.transformers.decoding.capture_check import CaptureCheck, check_capture
from megawatt.patch.integrations.transformers.decoding.model_copy import Patcher, optimized_copy
from megawatt.patch.integrations.transformers.decoding.request import CACHE_NAMES
from megawatt.patch.integrations.transformers.decoding.structure import has_static_rope, network_of
from megawatt.runtime.backends import Backend, Dispatcher, within_an_op
from megawatt.runtime.cuda import why_no_hopper
from megawatt.runtime.device import why_no_triton
from megawatt.runtime.forcing import forced_backend
from megawatt.runtime.modes import modes
from megawatt.runtime.refusal import Refusal

_LAYER_TYPES = {"full_attention", "sliding_attention"}
_MAX_IDLE_CACHE_BYTES = 1 << 30  # a larger one is not kept between calls


class ModelAnalysis:
    """Which engines can run a model. The constructor raises Refusal if none can.

    With `allow_eager`, a model with code that no replay may skip still gets an engine, whose steps call that code.
    """

    def __init__(self, model: Any, int8: bool, patcher: Patcher, allow_eager: bool) -> None:
        check_supported(model)
        self.model, self.weight, self._allow_eager = model, model.get_input_embeddings().weight, allow_eager
        if int8 and (reason := why_no_triton(self.weight)) is not None:
            raise Refusal(f"int8 runs only on our kernels, and {reason}")
        self._patcher = patcher
        self.int8_weights = Int8Weights() if int8 else None
        self.guard, self.why_hooked = Guard(model), None
        self.guard.add_reader(why_sdpa_is_rebound)
        self._state = self._current_state()
        try:
            require_bare_parts(model, self.guard, with_root=True)
        except Refusal as refusal:
            self.why_hooked = str(refusal)
        self.max_length = getattr(model.config, "max_position_embeddings", None) or sys.maxsize
        # RoPE works at any position, whereas a learned position embedding ends.
        rope = getattr(model.config, "rope_parameters", None)
        self.hard_max_length = sys.maxsize if rope else self.max_length
        if rope and rope.get("rope_type", "default") != "default":  # scaled RoPE extends the context
            self.max_length = int(self.max_length * max(rope.get("factor") or 1, 1))
        self.idle: list[Engine] = []
        self._lock = threading.Lock()

    def is_current(self) -> bool:
        return self.guard.holds() and self._current_state() == self._state

    @functools.cached_property
    def network(self) -> Network | str:
        """Returns the model as the megakernel takes it, or the reason that the megakernel cannot."""
        try:
            why_not = self.why_hooked or why_sdpa_is_rebound()
            return why_not or network_of(self.model, self.guard)
        except Refusal as refusal:
            return str(refusal)

    @functools.cached_property
    def forward(self) -> ForwardFn:
        is_usable = self.int8_weights is None and runs_our_attention(self.model)
        runner = self.model if is_usable else optimized_copy(self.model, self._patcher, self.int8_weights)
        if not runs_our_attention(runner):
            raise Refusal("its attention cannot be ours")
        if not is_usable:
            self.guard.add_root(runner)
        return _forward_of(runner)

    @functools.cached_property
    def capture_check(self) -> CaptureCheck:
        """Returns whether the portable engine may skip the model's Python, and capture a CUDA graph."""
        if self.why_hooked:
            return CaptureCheck(self.why_hooked)
        return check_capture(self.forward, self.guard, self.weight.device)

    def require_cache_equivalence(self) -> None:
        """Raises Refusal if `use_cache=False`, which recomputes all tokens in each step, could give other results."""
        with self._lock, torch.inference_mode(False), torch.no_grad():
            check = self.capture_check if isinstance(self.network, str) else None
        has_user_code = check is not None and (check.why_stock or check.has_user_code)
        if has_user_code or not has_static_rope(self.model.config):
            raise Refusal("it was asked for use_cache=False, with which this model may compute something else")

    def prefill(self, prompt: Tensor, starts: list[int], max_new_tokens: int) -> tuple[Engine, Tensor]:
        """Returns an engine that the caller owns until `release`, and the prompt's last logits."""
        with self._lock, within_an_op.set_to(True), torch.inference_mode(False), torch.no_grad():
            engine: Engine = _engines(self, len(prompt))
            if self.int8_weights is not None:
                self.int8_weights.refresh()
        return engine, run_prefill(engine, prompt, starts, max_new_tokens)

    def release(self, engine: Engine) -> None:
        """Keeps the engine for the next call, which may be on another stream."""
        if self.weight.is_cuda:
            torch.cuda.current_stream(self.weight.device).synchronize()
        with self._lock:
            self.idle = [engine] if engine.is_healthy and engine.cache.nbytes <= _MAX_IDLE_CACHE_BYTES else []

    def engine(self, backend: str, batch: int) -> Engine:
        if self.idle and len((idle := self.idle.pop()).cache.starts) == batch:
            return idle
        cache = KVCache(batch, self.weight.device)
        if backend == "cuda" and isinstance(self.network, Network):
            return megakernel.MegakernelEngine(self.network, cache, self.int8_weights)
        why_stock, why_no_graph, _ = self.capture_check
        if why_stock is None:
            why_no_graph = "the reference backend has none" if backend == "reference" else why_no_graph
            return PortableEngine(self.forward, cache, why_no_graph)
        if not self._allow_eager or self.int8_weights is not None:  # int8 runs a copy, which would get the side effects
            raise Refusal(why_stock)
        return PortableEngine(_forward_of(self.model), cache, why_stock)

    def why_no_megakernel(self, batch: int) -> str | None:
        forced = forced_backend("decode")
        return _why_no_megakernel(self, batch) if forced in (None, "cuda") else f"the {forced} backend was forced"

    def _current_state(self) -> object:
        """Returns what an engine assumes beyond the guard: the global modes, and each tensor's identity and address."""
        tensors: list[Any] = [
            x for module in self.guard.modules for x in (*module._parameters.values(), *module._buffers.values())
        ]
        with torch.inference_mode(False), torch.no_grad():
            return modes(), [(id(x), is_plain(x) and x.data_ptr()) for x in tensors]


class AnalysisCache:
    """Keeps a model's analysis, and makes a new one whenever the model has changed."""

    def __init__(self, model: Any, int8: bool, patcher: Patcher, allow_eager: bool = False) -> None:
        self.model, self.int8, self._patcher, self._allow_eager = model, int8, patcher, allow_eager
        self._analysis: ModelAnalysis | None = None
        self._lock = threading.Lock()

    def current(self) -> ModelAnalysis:
        with self._lock:
            if self._analysis is None or not self._analysis.is_current():
                self._analysis = None  # frees its memory first
                # A trainer's wrapper would invalidate each new guard, and making one takes as long as several steps.
                if not self._allow_eager and (reason := why_a_part_must_be_called(self.model, with_root=True)):
                    raise Refusal(reason)
                self._analysis = ModelAnalysis(self.model, self.int8, self._patcher, self._allow_eager)
            return self._analysis


def check_supported(model: Any) -> None:
    """Raises Refusal for a kind of model that no engine runs."""
    config = model.config
    if config.is_encoder_decoder or config.get_text_config() is not config or getattr(config, "add_cross_attention", 0):
        raise Refusal("it is not a decoder of text alone")
    is_stateful = getattr(model, "_is_stateful", False) or not model._supports_default_dynamic_cache()
    if is_stateful or not _LAYER_TYPES.issuperset(getattr(config, "layer_types", None) or ()):
        raise Refusal("it has layers with another state than keys and values")
    if any(vars(each).get("is_causal") is False for each in (config, *model.modules())):
        raise Refusal("its attention is not causal")
    masks_window = hasattr(sys.modules.get(type(model).__module__), "create_sliding_window_causal_mask")
    if (
        getattr(config, "sliding_window", None)
        and not masks_window
        and type(model).__module__.startswith("transformers")
    ):
        raise Refusal("its window is kept by the stock cache alone")
    _cache_name(model)
    devices = {weight.device for weight in model.parameters()}
    if len(devices) > 1 or torch.device("meta") in devices:
        raise Refusal("its weights are not all on one device")
    if any(type(weight) is not nn.Parameter for weight in model.parameters()):
        raise Refusal("its weights are sharded or quantised")


def _forward_of(model: Any) -> ForwardFn:
    from megawatt.patch.integrations.transformers.decoding import forward

    return forward.ModelForward(model, _cache_name(model))


def _cache_name(model: Any) -> str:
    arguments = inspect.signature(type(model).forward).parameters
    name = next((name for name in CACHE_NAMES if name in arguments), None)
    if name is None or "position_ids" not in arguments:
        raise Refusal("its forward takes no positions, or no cache")
    return name


def _why_no_megakernel(analysis: ModelAnalysis, batch: int) -> str | None:
    weight = analysis.weight
    if (reason := why_no_hopper(weight, weight.dtype)) is not None:
        return reason
    if torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") != weight.dtype:
        return "autocast asks for another dtype than the weights have"
    network = analysis.network
    return network if isinstance(network, str) else megakernel.why_not(network, batch)


def _backend(name: str, why_not: Callable[..., str | None]) -> Backend:
    return Backend(name, lambda analysis, batch: analysis.engine(name, batch), why_not)


_engines = Dispatcher(
    "decode",
    _backend("cuda", _why_no_megakernel),
    _backend("triton", lambda analysis, _: why_no_triton(analysis.weight)),
    _backend("reference", lambda *_: None),
)
