"""The patch of a model that loops over its layers, which lets them run flat and checkpoint themselves."""

import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from megawatt.graph.guard import target_of
from megawatt.graph.origin import is_library
from megawatt.patch.base import ForwardPatch, Patch, patch_of, why_not_bypassed
from megawatt.patch.flat.batch import FlatBatch, active_batch, is_cache
from megawatt.patch.flat.hidden import Readers
from megawatt.patch.integrations.hooks import collected_outputs
from megawatt.patch.integrations.transformers import checkpoint, loss
from megawatt.runtime.modes import checkpointing, may_be_reentrant

_TRL_FORWARD = "add_fused_lm_head.<locals>._fused_forward"
_RECENT_CALLS = 8  # lengths vary if these had three shapes; a step may call the model several times on one
_FIRST_PAUSE = 64  # calls after a layer could not run flat, or its padding was read; each pause is twice the last


class StackPatch(ForwardPatch):
    pattern = "stack"

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._start_over()

    def _start_over(self) -> None:
        self._shapes, self._readers = deque[torch.Size](maxlen=_RECENT_CALLS), Readers()
        self._checkpoints: dict[int, checkpoint.LayerCheckpoint] = {}
        self._paused_calls, self._next_pause, self._calls_not_flat = 0, _FIRST_PAUSE, 0

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # This call may lead to a step of the optimizer, and not be flat itself. DPO's reference pass cannot.
        if self._readers.results and torch.is_grad_enabled():
            self._readers.complete()
        if not (self.module.training or (kwargs.get("use_cache") is False and _is_under_trl_head())):
            return self.stock(*args, **kwargs)
        # Both passes of a checkpoint further out must take one path.
        if checkpointing() or may_be_reentrant(True) or torch.is_inference_mode_enabled():
            return self.stock(*args, **kwargs)
        layers = _layers_of(self.module)
        bare = [x for x in layers if why_not_bypassed(x) is None and patch_of(x, "block")]
        batch = self._batch_for(args, kwargs, layers if len(bare) == len(layers) else ())
        swapped = [] if _asks_for_more(self.module, kwargs) else self._swap_checkpoints(bare)
        outer, active_batch.value = active_batch.value, batch
        try:
            return self.stock(*args, **kwargs)
        finally:
            active_batch.value = outer
            for own in swapped:
                own[checkpoint.ATTRIBUTE] = target_of(own[checkpoint.ATTRIBUTE])
            if batch is not None and batch.why_not is not None:
                self._note_padding(batch.why_not)
                self._calls_not_flat = self._pause()

    def _swap_checkpoints(self, layers: list[nn.Module]) -> list[dict[str, Any]]:
        """Gives each layer our checkpoint function. Keeping the same object makes its guard cheaper."""
        swapped = []
        for at, own in enumerate(map(vars, layers)):
            if checkpoint.is_known(function := own.get(checkpoint.ATTRIBUTE)):
                if at not in self._checkpoints or self._checkpoints[at].target is not function:
                    self._checkpoints[at] = checkpoint.LayerCheckpoint(function)
                own[checkpoint.ATTRIBUTE] = self._checkpoints[at]
                swapped.append(own)
        return swapped

    def _batch_for(self, args: Any, kwargs: Any, layers: Any) -> FlatBatch | None:
        first = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.ndim > 1), None)
        self._calls_not_flat = max(self._calls_not_flat - 1, 0)
        # Only a cache that the model makes for itself is known to be empty.
        if first is None or self._calls_not_flat or any(is_cache(x) for x in (*args, *kwargs.values())):
            return None
        # A gradient does not pass through the hidden states that a flat layer hands to the next.
        if not layers or _asks_for_more(self.module, kwargs) or not is_library(type(self.module).forward):
            if isinstance(kwargs.get("attention_mask"), Tensor):
                self._note_padding("a hook, an output or the user's own code sees the states between its layers")
            return None
        self._shapes.append(first.shape[:2])
        last = (x for x in self.module.children() if not x._modules and why_not_bypassed(x) is None)
        return FlatBatch({*layers, *last}, self._readers if self._may_drop() else None, len(set(self._shapes)) > 2)

    def _may_drop(self) -> bool:
        """Returns whether the caller is expected to read only the positions that have labels."""
        if self._readers.has_read:
            self._readers.has_read, self._paused_calls = False, self._pause()
            self._note_padding("its result was read there, or was still referenced in the backward")
        self._paused_calls = max(self._paused_calls - 1, 0)
        return not self._paused_calls and (loss.expects_unread_logits() or _is_under_trl_head())

    def _pause(self) -> int:
        self._next_pause *= 2
        return self._next_pause // 2

    def _note_padding(self, reason: str) -> None:
        self.note_fallback(f"any padding was computed, since {reason}")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_readers": None, "_checkpoints": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_over()


def helpers_in(root: nn.Module) -> Iterator[Patch]:
    for module in root.modules():
        has_config = hasattr(vars(module).get("config"), "_attn_implementation")
        if has_config and any(patch_of(layer, "block") for layer in _layers_of(module)):
            yield StackPatch(module)


def _layers_of(module: nn.Module) -> list[nn.Module]:
    return [layer for child in module.children() if type(child) is nn.ModuleList for layer in child]


def _asks_for_more(model: Any, kwargs: dict[str, Any]) -> bool:
    """Returns whether a call wants results from within its layers, which hooks that it has yet to add will collect."""
    settings = {**vars(target_of(model.config)), **{name: x for name, x in kwargs.items() if x is not None}}
    wanted = (name.lstrip("_") for name, x in settings.items() if x is True)
    return bool(collected_outputs()) or any(name.startswith("output_") and name != "output_past" for name in wanted)


def _is_under_trl_head() -> bool:
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_qualname != _TRL_FORWARD:
        frame = frame.f_back
    return frame is not None and frame.f_locals.get("fused_lm_head") is True
