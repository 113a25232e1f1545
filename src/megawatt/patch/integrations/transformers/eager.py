"""The model's own eager attention function, and the calls for which it must run."""

import sys
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import output_capturing

from megawatt.graph import monitor
from megawatt.graph.origin import origin_of
from megawatt.graph.tracer import active_tracer
from megawatt.patch.fused import FusedPatch
from megawatt.patch.integrations.hooks import hooks_see_output
from megawatt.patch.integrations.transformers.mask import SpanMask
from megawatt.runtime.modes import checkpoint_choices
from megawatt.runtime.private import has_global_hooks

NEEDS_EAGER = "it is eager, and had a ready-made mask or a query that sees no key"
_LAYERS = (GradientCheckpointingLayer, PreTrainedModel)  # whose callers get weights only by asking


def why_eager(module: nn.Module, mask: Any, options: dict[str, Any], is_eager: bool) -> str | None:
    """Returns the reason that the eager function must run, if there is one. `is_eager` says that it does in stock."""
    # Some models keep output_attentions from their attention function, and collect the weights by hooks.
    collected = output_capturing._active_collector.get() or ()
    if options.get("output_attentions") or any("attentions" in name for name in collected):
        return "it was asked for its weights"
    if not is_eager:
        return None
    if not (mask is None or isinstance(mask, SpanMask)):
        return NEEDS_EAGER
    if torch.compiler.is_compiling():
        return "it is eager, and hooked" if module._forward_hooks else None
    if (tracer := active_tracer.value) is not None and not isinstance(tracer.guard.root, _LAYERS):
        monitor.depends_on(_trace_is_observed)
    is_observed, (taken, _) = _is_observed(sys._getframe()), checkpoint_choices()
    if taken is not None:  # a hook may have come or gone since the forward
        is_observed = taken.setdefault((module, "weights"), is_observed)
    return "it is eager, and your code gets its weights" if is_observed else None


def run_eager(module: nn.Module, *arguments: Any, mask: Tensor | None, is_eager: bool, options: dict[str, Any]) -> Any:
    """Calls the eager function on q, k and v, with the mask that it would have had."""
    q, k, _ = arguments
    files = (sys.modules[base.__module__] for base in type(module).__mro__)
    eager = next((file.eager_attention_forward for file in files if hasattr(file, "eager_attention_forward")), None)
    if eager is None:
        return sdpa_attention_forward(module, *arguments, mask, **options)
    if mask is None and is_causal(module, q, options):
        mask = torch.ones((q.shape[2], k.shape[2]), dtype=torch.bool, device=q.device).tril()[None, None]
    if mask is not None and mask.dtype == torch.bool and not is_eager:
        mask = torch.where(mask, q.new_zeros(()), torch.finfo(q.dtype).min)
    return eager(module, *arguments, mask, **options)


def is_causal(module: nn.Module, q: Tensor, options: dict[str, Any]) -> bool:
    causal = options.get("is_causal")
    return bool(getattr(module, "is_causal", True) if causal is None else causal) and q.shape[2] > 1


def _is_observed(frame: FrameType | None) -> bool:
    """Returns whether a hook or the user's code lies on the way from this frame out to the enclosing layer."""
    while frame is not None and not has_global_hooks():
        # A recomputation cannot see past its checkpoint, and must do what the forward did.
        if origin_of(frame.f_code, frame.f_globals) == "user" or frame.f_globals is vars(torch.utils.checkpoint):
            return True
        if frame.f_code.co_name == "_wrapped_call_impl":
            if isinstance(module := frame.f_locals["self"], _LAYERS):
                return False
            if hooks_see_output(module):
                return True
        frame = frame.f_back
    return frame is not None


def _trace_is_observed() -> bool:
    """Looks only outside the traced module, so that tracing and checking the guard give the same answer."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code is not FusedPatch.entry_for.__code__:
        frame = frame.f_back
    return _is_observed(frame)
