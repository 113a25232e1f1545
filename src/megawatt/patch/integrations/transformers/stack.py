"""The patch of a model that loops over its layers, which lets them run flat and checkpoint themselves."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from megawatt.graph.origin import is_library
from megawatt.graph.proxy import target_of
from megawatt.patch import idle_memory
from megawatt.patch.base import ForwardPatch, Patch, patch_of, why_not_bypassed
from megawatt.patch.flat.batch import FlatBatch, active_batch, is_cache
from megawatt.patch.integrations.collector import ROUTER_LOGITS, collected_outputs
from megawatt.patch.integrations.hooks import CHECKPOINT
from megawatt.patch.integrations.transformers import checkpoint, shared_kv
from megawatt.patch.integrations.transformers.callers import what_is_kept
from megawatt.patch.integrations.transformers.head import head_reads_only_labels
from megawatt.patch.integrations.transformers.recurrent.routing import is_mixer
from megawatt.runtime.modes import checkpointing, may_be_reentrant

_RECENT_CALLS = 8  # lengths vary if these had three shapes; a step may call the model several times on one
_FIRST_PAUSE = 64  # calls after a layer could not run flat, or its padding was read; each pause is twice the last
_STATES_ARE_SEEN = "a hook, an output or the user's own code sees the states between its layers"


class StackPatch(ForwardPatch):
    pattern = "stack"

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._is_recurrent = any(map(is_mixer, module.modules()))
        self._start_over()

    def _start_over(self) -> None:
        self._shapes = deque[torch.Size](maxlen=_RECENT_CALLS)
        self._checkpoints: dict[int, checkpoint.LayerCheckpoint] = {}
        self._paused_calls, self._next_pause, self._calls_not_flat = 0, _FIRST_PAUSE, 0

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if idle_memory.holders and torch.is_grad_enabled() and self.module.training:
            idle_memory.free_for_training(self.module)
        if not (self.module.training or (kwargs.get("use_cache") is False and what_is_kept() == "logprobs")):
            return self.stock(*args, **kwargs)
        # Both passes of a checkpoint further out must take one path.
        if checkpointing() or may_be_reentrant(True) or torch.is_inference_mode_enabled():
            return self.stock(*args, **kwargs)
        layers = _layers_of(self.module)
        bare = [] if _asks_for_more(self.module, kwargs) else list(filter(_is_bare, layers))
        batch = self._batch_for(args, kwargs, layers if len(bare) == len(layers) else ())
        # Nothing could read the KV cache. Without a mask, dropping it would also turn on the detection of packing.
        if batch and batch.on_read and "use_cache" in kwargs and _has_mask(kwargs):
            kwargs["use_cache"] = False
        swapped = self._swap_checkpoints(bare)
        outer, active_batch.value = active_batch.value, batch
        try:
            return self.stock(*args, **kwargs)
        finally:
            active_batch.value = outer
            for own in swapped:
                own[CHECKPOINT] = target_of(own[CHECKPOINT])
            if batch is not None and batch.why_not is not None:
                self._note_padding(batch.why_not)
                self._calls_not_flat = self._pause()
            elif batch is not None and batch.keeps_state and _has_mask(kwargs):
                self._note_padding("its recurrent layers have left padding or a cache")
            elif batch is not None and batch.met_other_mask:
                self._note_padding("a mask has holes, is dense, or has other padding than the first")

    def _swap_checkpoints(self, layers: list[nn.Module]) -> list[dict[str, Any]]:
        """Gives each layer our checkpoint function. Keeping the same object makes its guard cheaper."""
        swapped = []
        for at, own in enumerate(map(vars, layers)):
            if checkpoint.is_known(function := own.get(CHECKPOINT)):
                if at not in self._checkpoints or self._checkpoints[at].target is not function:
                    self._checkpoints[at] = checkpoint.LayerCheckpoint(function)
                own[CHECKPOINT] = self._checkpoints[at]
                swapped.append(own)
        return swapped

    def _batch_for(self, args: Any, kwargs: Any, layers: Any) -> FlatBatch | None:
        first = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.ndim > 1), None)
        self._calls_not_flat = max(self._calls_not_flat - 1, 0)
        # Only a cache that the model makes for itself is known to be empty.
        if first is None or self._calls_not_flat or any(is_cache(x) for x in (*args, *kwargs.values())):
            return None
        # A gradient does not pass through the hidden states that a flat layer hands to the next.
        is_seen = not layers or not is_library(type(self.module).forward)
        if (reason := _STATES_ARE_SEEN if is_seen else shared_kv.why_not_flat(layers, kwargs)) is not None:
            if _has_mask(kwargs):
                self._note_padding(reason)
            return None
        self._shapes.append(first.shape[:2])
        last = (x for x in self.module.children() if not x._modules and why_not_bypassed(x) is None)
        on_read, varies = self._note_read if self._may_drop() else None, len(set(self._shapes)) > 2
        return FlatBatch({*layers, *last}, on_read, varies, self._is_recurrent)

    def _may_drop(self) -> bool:
        """Returns whether the hidden states can be read only before the model's call returns, or in its backward."""
        self._paused_calls = max(self._paused_calls - 1, 0)
        later = itertools.dropwhile(lambda child: type(child) is not nn.ModuleList, self.module.children())
        if self._paused_calls or any(map(why_not_bypassed, later)):
            return False
        kept = what_is_kept()
        return kept == "logprobs" or (kept == "loss" and head_reads_only_labels())

    def _note_read(self) -> None:
        self._paused_calls = self._paused_calls or self._pause()
        self._note_padding("a label, a gradient or the model's own code read it")

    def _pause(self) -> int:
        self._next_pause *= 2
        return self._next_pause // 2

    def _note_padding(self, reason: str) -> None:
        self.note_fallback(f"any padding was computed, since {reason}")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_checkpoints": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_over()


def helpers_in(root: nn.Module) -> Iterator[Patch]:
    return map(StackPatch, stacks_in(root))


def stacks_in(root: nn.Module) -> Iterator[nn.Module]:
    for module in root.modules():
        has_config = hasattr(vars(module).get("config"), "_attn_implementation")
        if has_config and any(patch_of(layer, "block") for layer in _layers_of(module)):
            yield module


def _has_mask(kwargs: dict[str, Any]) -> bool:
    return isinstance(kwargs.get("attention_mask"), Tensor | dict)


def _is_bare(layer: nn.Module) -> bool:
    return why_not_bypassed(layer) is None and patch_of(layer, "block") is not None


def _layers_of(module: nn.Module) -> list[nn.Module]:
    """Returns the members of the model's lists. A list without parameters, as of ropes, holds no layers."""
    lists = (child for child in module.children() if type(child) is nn.ModuleList)
    return [member for members in lists if next(members.parameters(), None) is not None for member in members]


def _asks_for_more(model: Any, kwargs: dict[str, Any]) -> bool:
    """Returns whether a call wants results that no replay supplies, which hooks that it has yet to add will collect."""
    settings = {**vars(target_of(model.config)), **{name: x for name, x in kwargs.items() if x is not None}}
    flags = (name.lstrip("_") for name, x in settings.items() if x is True)
    wanted = {name.removeprefix("output_") for name in flags if name.startswith("output_")}
    selects_layers = not isinstance(settings.get("output_hidden_states"), bool | None)
    return selects_layers or not wanted.union(collected_outputs().split()) <= {"past", ROUTER_LOGITS}
