"""What is known of a model while it stays as it is, and the engines that are made from that."""

import functools
import inspect
import sys
import threading
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from megawatt.engines.decode.cache import Cache
from megawatt.engines.decode.int8 import Copies
from megawatt.engines.decode.loop import Engine, begin
from megawatt.engines.decode.megakernel import engine as megakernel
from megawatt.engines.decode.network import Network
from megawatt.engines.decode.portable import Forward, Portable
from megawatt.patch.base import Mismatch, has_own_forward, is_plain
from megawatt.patch.decoding.request import CACHE_NAMES
from megawatt.patch.decoding.structure import network_of
from megawatt.patch.patterns.attention import IMPLEMENTATION
from megawatt.patch.patterns.projections import is_adapted
from megawatt.runtime.backends import Backend, Dispatcher, forcing, within_an_op
from megawatt.runtime.cuda import why_no_hopper
from megawatt.runtime.device import why_no_triton

_SCALARS = {bool, int, float, str}
_LAYER_TYPES = {"full_attention", "sliding_attention"}
_SPARE_CACHE_BYTES = 1 << 30  # a larger one is not kept between calls


def state_of(model: nn.Module) -> list[Any]:
    """Changes with all that an engine takes for granted: parts, addresses, settings and hooks. Not with values."""
    autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    state: list[Any] = [forcing(), autocast, torch_module._has_any_global_hook(), _scalars(vars(model)["config"])]
    modules: list[Any] = [model]
    for module in modules:
        own = vars(module)
        modules += [child for child in own["_modules"].values() if child is not None]
        state += (
            id(module),
            _scalars(module),
            id(own.get("forward")),
            *own["_forward_hooks"],
            *own["_forward_pre_hooks"],
        )
        for tensor in (*own["_parameters"].values(), *own["_buffers"].values()):
            state.append((tensor.data_ptr(), tensor.shape, tensor.dtype) if is_plain(tensor) else id(tensor))
        if "scaling" in own and is_adapted(module):
            state.append(repr((module.scaling, module.active_adapters, module.merged_adapters)))
    return state


def _scalars(owner: Any) -> list[Any]:
    return [value for value in vars(owner).values() if type(value) in _SCALARS]


class Reading:
    """Making one raises Mismatch for a model that no engine takes."""

    def __init__(self, model: Any, int8: bool) -> None:
        check_kind(model)
        self.model, self.weight = model, model.get_input_embeddings().weight
        if int8 and (reason := why_no_triton(self.weight)) is not None:
            raise Mismatch(f"int8 runs only on our kernels, and {reason}")
        self.copies = Copies() if int8 else None
        self.is_hooked = torch_module._has_any_global_hook() or any(map(_is_hooked, model.modules()))
        self.limit = getattr(model.config, "max_position_embeddings", None) or sys.maxsize
        # Rotations go on for ever, where a table of positions ends.
        rope = getattr(model.config, "rope_parameters", None)
        self.hard_limit = sys.maxsize if rope else self.limit
        if rope and rope.get("rope_type", "default") != "default":  # which is scaled so as to go further
            self.limit = int(self.limit * max(rope.get("factor") or 1, 1))
        self.spare: list[Engine] = []
        self._lock = threading.Lock()

    @functools.cached_property
    def network(self) -> Network | str:
        """Or the reason that it is none."""
        try:
            return "a part is hooked or wrapped" if self.is_hooked else network_of(self.model)
        except Mismatch as mismatch:
            return str(mismatch)

    @functools.cached_property
    def forward(self) -> Forward:
        from megawatt.patch.decoding import forward, twin

        is_ready = self.copies is None and self.model.config._attn_implementation == IMPLEMENTATION
        runner = self.model if is_ready else twin.twin_of(self.model, self.copies)
        if runner.config._attn_implementation != IMPLEMENTATION:
            raise Mismatch("its attention cannot be ours")
        return forward.Forward(runner, _cache_name(runner))

    def prefilled(self, prompt: Tensor, starts: list[int], expected: int) -> tuple[Engine, Tensor]:
        """An engine that is the caller's alone, and the first logits."""
        with self._lock, within_an_op(), torch.inference_mode(False), torch.no_grad():
            engine: Engine = _engines(self, len(prompt))
            if self.copies is not None:
                self.copies.refresh()
        return engine, begin(engine, prompt, starts, expected)

    def take_back(self, engine: Engine) -> None:
        """For the next call, which may be on another stream."""
        if self.weight.is_cuda:
            torch.cuda.current_stream(self.weight.device).synchronize()
        with self._lock:
            self.spare = [engine] if engine.is_sound and engine.cache.bytes <= _SPARE_CACHE_BYTES else []

    def engine(self, backend: str, batch: int) -> Engine:
        if self.spare and len((spare := self.spare.pop()).cache.starts) == batch:
            return spare
        cache = Cache(batch, self.weight.device)
        if backend == "cuda" and isinstance(self.network, Network):
            return megakernel.Megakernel(self.network, cache, self.copies)
        return Portable(self.forward, cache, captures=backend == "triton" and not self.is_hooked)


class Reader:
    def __init__(self, model: Any, int8: bool) -> None:
        self.model, self.int8, self._lock = model, int8, threading.Lock()
        self._state: list[Any] = []
        self._reading: Reading | None = None

    def current(self) -> Reading:
        with self._lock:
            if (state := state_of(self.model)) != self._state or self._reading is None:
                self._reading = None  # its memory first
                self._state, self._reading = state, Reading(self.model, self.int8)
            return self._reading


def check_kind(model: Any) -> None:
    config = model.config
    if config.is_encoder_decoder or config.get_text_config() is not config or getattr(config, "add_cross_attention", 0):
        raise Mismatch("it is not a decoder of text alone")
    is_stateful = getattr(model, "_is_stateful", False) or not model._supports_default_dynamic_cache()
    if is_stateful or not _LAYER_TYPES.issuperset(getattr(config, "layer_types", None) or ()):
        raise Mismatch("it has layers with another state than keys and values")
    if any(vars(module).get("is_causal") is False for module in model.modules()):
        raise Mismatch("its attention is not causal")
    masks_window = hasattr(sys.modules.get(type(model).__module__), "create_sliding_window_causal_mask")
    if (
        getattr(config, "sliding_window", None)
        and not masks_window
        and type(model).__module__.startswith("transformers")
    ):
        raise Mismatch("its window is kept by the stock cache alone")
    _cache_name(model)
    devices = {weight.device for weight in model.parameters()}
    if len(devices) > 1 or torch.device("meta") in devices:
        raise Mismatch("its weights are not all on one device")
    if any(type(weight) is not nn.Parameter for weight in model.parameters()):
        raise Mismatch("its weights are sharded or quantised")


def _cache_name(model: Any) -> str:
    arguments = inspect.signature(type(model).forward).parameters
    name = next((name for name in CACHE_NAMES if name in arguments), None)
    if name is None or "position_ids" not in arguments:
        raise Mismatch("its forward takes no positions, or no cache")
    return name


def _is_hooked(module: nn.Module) -> bool:
    """transformers leaves hooks behind once it has collected hidden states, which do nothing unless it does again."""
    hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
    foreign = any("output_capturing" not in getattr(hook, "__module__", "") for hook in hooks)
    return foreign or has_own_forward(module) or "_hf_hook" in vars(module)


def _why_no_megakernel(reading: Reading, batch: int) -> str | None:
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
