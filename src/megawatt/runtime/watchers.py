"""What may be looking at a call, and so needs to see its own ops."""

import torch
from torch.autograd import forward_ad


def is_traced() -> bool:
    """By a compiler, `torch.jit` or a transform of `torch.func`."""
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._get_tracing_state() is not None
    )


def is_watched() -> bool:
    """Checkpointing, for one, needs a recomputation to save what its forward did, even if a tape was made between."""
    return (
        is_traced()
        or torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
        or torch.is_anomaly_enabled()
    )
