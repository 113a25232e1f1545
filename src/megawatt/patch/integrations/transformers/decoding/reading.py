"""What is known of a model while it stays as it is, and the engines that are made from that."""

import functools
import inspect
import sys
import threading
from typing import Any

import torch
from torch import Tensor, nn

from megawatt.engines.decode.cache import KVCache
from megawatt.engines.decode.int8 import Int8Weights
from megawatt.engines.decode.loop import Engine, begin
from megawatt.engines.decode.megakernel import engine as megakernel
from megawatt.engines.decode.network import Network
from megawatt.engines.decode.portable import Forward, Portable
from megawatt.graph.guard import Guard
from megawatt.patch.base import is_plain, why_a_part_must_be_called
from megawatt.patch.fused import require_bare_parts
from megawatt.patch.integrations.transformers.attention import runs_our_attention
from megawatt.patch.integrations.transformers.config import why_sdpa_is_rebound
from megawatt.patch.integrations.transformers.decoding.request import CACHE_NAMES
from megawatt.patch.integrations.transformers.decoding.structure import has_fixed_rotations, network_of
from megawatt.patch.integrations.transformers.decoding.trial import Verdict, judged
from megawatt.runtime.backends import Backend, Dispatcher, within_an_op
from megawatt.runtime.cuda import why_no_hopper
from megawatt.runtime.device import why_no_triton
from megawatt.runtime.forcing import forced_backend
from megawatt.runtime.modes import modes
from megawatt.runtime.refusal import Refusal

_LAYER_TYPES = {"full_attention", "sliding_attention"}
_SPARE_CACHE_BYTES = 1 << 30  # a larger one is not kept between calls


class ModelAnalysis:
    """Making one raises Refusal for a model that no engine takes.

    With `runs_any_code`, a model with code that no replay may skip still gets an engine, whose steps call it.
    """

    def __init__(self, model: Any, int8: bool, runs_any_code: bool) -> None:
        check_kind(model)
        self.model, self.weight, self._runs_any_code = model, model.get_input_embeddings().weight, runs_any_code
        if int8 and (reason := why_no_triton(self.weight)) is not None:
            raise Refusal(f"int8 runs only on our kernels, and {reason}")
        self.copies = Int8Weights() if int8 else None
        self.guard, self.why_hooked = Guard(model), None
        self.guard.add_reader(why_sdpa_is_rebound)
        self._state = self._current_state()
        try:
            require_bare_parts(model, self.guard, with_root=True)
        except Refusal as refusal:
            self.why_hooked = str(refusal)
        self.limit = getattr(model.config, "max_position_embeddings", None) or sys.maxsize
        # Rotations go on for ever, where a table of positions ends.
        rope = getattr(model.config, "rope_parameters", None)
        self.hard_limit = sys.maxsize if rope else self.limit
        if rope and rope.get("rope_type", "default") != "default":  # which is scaled so as to go further
            self.limit = int(self.limit * max(rope.get("factor") or 1, 1))
        self.spare: list[Engine] = []
        self._lock = threading.Lock()

    def is_current(self) -> bool:
        return self.guard.holds() and self._current_state() == self._state

    @functools.cached_property
    def network(self) -> Network | str:
        """Is the model as the megakernel takes it, or the reason that it cannot."""
        try:
            why_not = self.why_hooked or why_sdpa_is_rebound()
            return why_not or network_of(self.model, self.guard)
        except Refusal as refusal:
            return str(refusal)

    @functools.cached_property
    def forward(self) -> Forward:
        from megawatt.patch.integrations.transformers.decoding import twin

        is_ready = self.copies is None and runs_our_attention(self.model)
        runner = self.model if is_ready else twin.twin_of(self.model, self.copies)
        if not runs_our_attention(runner):
            raise Refusal("its attention cannot be ours")
        if not is_ready:
            self.guard.add_root(runner)
        return _forward_of(runner)

    @functools.cached_property
    def verdict(self) -> Verdict:
        """Says what the portable engine may do."""
        return Verdict(self.why_hooked) if self.why_hooked else judged(self.forward, self.guard, self.weight.device)

    def require_that_a_cache_changes_nothing(self) -> None:
        """Without a cache, each step computes all tokens anew."""
        with self._lock, torch.inference_mode(False), torch.no_grad():
            is_the_user_s = isinstance(self.network, str) and (self.verdict.why_stock or self.verdict.has_users_code)
        if is_the_user_s or not has_fixed_rotations(self.model.config):
            raise Refusal("it was asked for use_cache=False, with which this model may compute something else")

    def prefilled(self, prompt: Tensor, starts: list[int], expected: int) -> tuple[Engine, Tensor]:
        """Returns an engine that is the caller's alone, and the first logits."""
        with self._lock, within_an_op(), torch.inference_mode(False), torch.no_grad():
            engine: Engine = _engines(self, len(prompt))
            if self.copies is not None:
                self.copies.refresh()
        return engine, begin(engine, prompt, starts, expected)

    def take_back(self, engine: Engine) -> None:
        """Keeps the engine for the next call, which may be on another stream."""
        if self.weight.is_cuda:
            torch.cuda.current_stream(self.weight.device).synchronize()
        with self._lock:
            self.spare = [engine] if engine.is_sound and engine.cache.bytes <= _SPARE_CACHE_BYTES else []

    def engine(self, backend: str, batch: int) -> Engine:
        if self.spare and len((spare := self.spare.pop()).cache.starts) == batch:
            return spare
        cache = KVCache(batch, self.weight.device)
        if backend == "cuda" and isinstance(self.network, Network):
            return megakernel.Megakernel(self.network, cache, self.copies)
        why_stock, why_no_graph, _ = self.verdict
        if why_stock is None:
            why_no_graph = "the reference backend has none" if backend == "reference" else why_no_graph
            return Portable(self.forward, cache, why_no_graph)
        if not self._runs_any_code or self.copies is not None:  # int8 needs a twin, on which the effects would land
            raise Refusal(why_stock)
        return Portable(_forward_of(self.model), cache, why_stock)

    def why_no_megakernel(self, batch: int) -> str | None:
        forced = forced_backend("decode")
        return _why_no_megakernel(self, batch) if forced in (None, "cuda") else f"the {forced} backend was forced"

    def _current_state(self) -> Any:
        """An engine also takes the very tensors and their addresses for granted."""
        tensors: list[Any] = [
            x for module in self.guard.modules for x in (*module._parameters.values(), *module._buffers.values())
        ]
        with torch.inference_mode(False), torch.no_grad():
            return modes(), [(id(x), is_plain(x) and x.data_ptr()) for x in tensors]


class AnalysisCache:
    def __init__(self, model: Any, int8: bool, runs_any_code: bool = False) -> None:
        self.model, self.int8, self._runs_any_code = model, int8, runs_any_code
        self._reading: ModelAnalysis | None = None
        self._lock = threading.Lock()

    def current(self) -> ModelAnalysis:
        with self._lock:
            if self._reading is None or not self._reading.is_current():
                self._reading = None  # its memory first
                # A trainer's wrapper would void each new guard, and making one takes as long as several steps.
                if not self._runs_any_code and (reason := why_a_part_must_be_called(self.model, with_root=True)):
                    raise Refusal(reason)
                self._reading = ModelAnalysis(self.model, self.int8, self._runs_any_code)
            return self._reading


def check_kind(model: Any) -> None:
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


def _forward_of(model: Any) -> Forward:
    from megawatt.patch.integrations.transformers.decoding import forward

    return forward.Forward(model, _cache_name(model))


def _cache_name(model: Any) -> str:
    arguments = inspect.signature(type(model).forward).parameters
    name = next((name for name in CACHE_NAMES if name in arguments), None)
    if name is None or "position_ids" not in arguments:
        raise Refusal("its forward takes no positions, or no cache")
    return name


def _why_no_megakernel(reading: ModelAnalysis, batch: int) -> str | None:
    weight = reading.weight
    if (reason := why_no_hopper(weight, weight.dtype)) is not None:
        return reason
    if torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") != weight.dtype:
        return "autocast asks for another dtype than the weights have"
    network = reading.network
    return network if isinstance(network, str) else megakernel.why_not(network, batch)


def _backend(name: str, why_not: Any) -> Backend:
    return Backend(name, lambda reading, batch: reading.engine(name, batch), why_not)


_engines = Dispatcher(
    "decode",
    _backend("cuda", _why_no_megakernel),
    _backend("triton", lambda reading, _: why_no_triton(reading.weight)),
    _backend("reference", lambda *_: None),
)
