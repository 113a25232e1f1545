"""FlashAttention-2 in portable Triton, with every option."""

from typing import Any

from megawatt.ops.attention import configs
from megawatt.ops.attention.kernel.arguments import AttentionResults, addressable
from megawatt.ops.attention.kernel.backward import attention_backward
from megawatt.ops.attention.kernel.forward import tiled_forward
from megawatt.ops.attention.kernel.split import split_forward
from megawatt.ops.attention.problem import Operands
from megawatt.runtime.launch_modes import launches_skipped

__all__ = ["attention_backward", "attention_forward"]


def attention_forward(*arguments: Any) -> AttentionResults:
    q, k, v, *others, options = arguments
    operands = Operands(addressable(q), addressable(k), addressable(v), *others)
    results = AttentionResults.empty(operands, options)
    if not launches_skipped.value and results.out.numel():
        operands.count_flops(options, backward=False)
        (split_forward if configs.has_few_queries(operands, options) else tiled_forward)(operands, options, results)
    return results
