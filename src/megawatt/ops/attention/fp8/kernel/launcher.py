"""The launcher that the Triton and the Hopper kernels share."""

from collections.abc import Callable

import torch
from torch import Tensor

from megawatt.ops.attention.fp8.problem import Fp8Options, QuantizedHeads, visible_pairs
from megawatt.ops.attention.kernel.arguments import empty_in_layout_of
from megawatt.runtime.launch_modes import launches_skipped
from megawatt.runtime.observer import count_gemm_flops


def quantize_and_attend(
    quantize: Callable[..., QuantizedHeads],
    attend: Callable[[QuantizedHeads, Tensor, int, bool], None],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    options: Fp8Options,
) -> tuple[Tensor]:
    """Runs a backend's pre-pass, and then its attention kernel."""
    out = empty_in_layout_of(q, v.shape[3])
    if not launches_skipped.value:
        pairs = q.shape[:2].numel() * visible_pairs(q.shape[2], v.shape[2], options.causal)
        count_gemm_flops(2 * pairs * (q.shape[3] + v.shape[3]), torch.float8_e4m3fn)
        attend(quantize(q, k, v, key_mask, options), out, k.shape[2], options.causal)
    return (out,)
