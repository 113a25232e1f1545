"""FlashAttention in Gluon, for Hopper. It leaves the statistics of the portable kernels, and so mixes with them."""

from typing import Any

import torch

from megawatt.ops.attention import configs, kernel
from megawatt.ops.attention.kernel.arguments import AttentionResults
from megawatt.ops.attention.kernel.backward import Backward, backward_queries, fill_sink_gradient
from megawatt.ops.attention.problem import Operands
from megawatt.ops.attention.sm90.backward import backward
from megawatt.ops.attention.sm90.forward import forward
from megawatt.runtime.autograd import Tensors
from megawatt.runtime.launch_modes import launches_skipped


def hopper_attention_forward(*arguments: Any) -> AttentionResults:
    operands, options = Operands(*arguments[:-1]), arguments[-1]
    if launches_skipped() or configs.has_few_queries(operands, options):
        return kernel.attention_forward(*arguments)
    results = AttentionResults.empty(operands, options)
    operands.note_flops(options, backward=False)
    forward(operands, options, results)
    return results


def hopper_attention_backward(*arguments: Any) -> Tensors:
    call = Backward.of(*arguments)
    if launches_skipped() or not (call.needs[1] and call.needs[2]):
        return kernel.attention_backward(*arguments)  # which leaves out what is not needed
    dq, dk, dv, dsinks, *_ = grads = call.empty_gradients()
    fused = dq is not None and not call.deterministic and configs.hopper_backward(call.operands, call.options).fused
    call.operands.note_flops(call.options, backward=True)
    delta = backward_queries(call, None if fused else dq)
    total = torch.zeros_like(dq, dtype=torch.float32) if fused else None
    backward(call, delta, total, dk, dv)
    if total is not None:
        dq.copy_(total)
    fill_sink_gradient(call, delta, dsinks)
    return tuple(grads)
