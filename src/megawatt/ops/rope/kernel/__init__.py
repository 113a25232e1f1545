"""The launchers of rotary position embedding (RoPE), with or without an RMSNorm of each head before it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megawatt.ops.rope.kernel.norm_backward import norm_rope_backward
from megawatt.ops.rope.kernel.rotation import launch_rope
from megawatt.ops.rope.options import RopeOptions
from megawatt.ops.rope.reference import rotate_half
from megawatt.runtime.autograd import Tensors


def rope_forward(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    options: RopeOptions,
) -> Tensors:
    return launch_rope(q, k, cos, sin, (q_weight, k_weight), options, transposed=False)


def rope_backward(
    dq_out: Tensor | None,
    dk_out: Tensor | None,
    q: Tensor | None,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    needs: Sequence[bool],
    options: RopeOptions,
) -> Tensors:
    needs_dq, needs_dk, needs_dcos, needs_dsin, needs_dq_weight, needs_dk_weight = needs
    pairs = [(grad, x) for grad, x in ((dq_out, q), (dk_out, k)) if grad is not None]
    any_grad, _ = pairs[0]
    no_heads = any_grad[:, :0]  # stands in for q or k, and launches no programs
    dq_out = dq_out if dq_out is not None and (needs_dq or needs_dq_weight) else no_heads
    dk_out = dk_out if dk_out is not None and (needs_dk or needs_dk_weight) else no_heads
    has_q, has_k = dq_out is not no_heads, dk_out is not no_heads
    if options.eps is not None:
        assert q is not None
        assert k is not None
        wanted = needs_dq and has_q, needs_dk and has_k, needs_dq_weight and has_q, needs_dk_weight and has_k
        dq, dk, *dweights = norm_rope_backward(
            (dq_out, dk_out), (q, k), cos, sin, (q_weight, k_weight), wanted, options
        )
        return dq, dk, None, None, *dweights
    dq, dk = launch_rope(dq_out, dk_out, cos, sin, (None, None), options, transposed=True)

    def table_gradient(table: Tensor, rotated: bool) -> Tensor:
        rotary_dim = table.shape[-1]
        total = torch.zeros_like(table, dtype=torch.float32)
        for grad, x in pairs:
            assert x is not None
            part = rotate_half(x[..., :rotary_dim], options.interleaved) if rotated else x[..., :rotary_dim]
            total += (grad[..., :rotary_dim].float() * part).sum(1).sum_to_size(table.shape)
        return total.to(table.dtype)

    return (
        dq if has_q else None,
        dk if has_k else None,
        table_gradient(cos, rotated=False) if needs_dcos else None,
        table_gradient(sin, rotated=True) if needs_dsin else None,
    )
