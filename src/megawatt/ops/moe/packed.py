"""The forward of quantised experts for few tokens, which reads only the chosen experts and widens them in registers."""

from typing import Any

from torch import Tensor

from megawatt.ops.matmul.formats.kernel.few_rows import quantized_gemm
from megawatt.ops.matmul.formats.weight import QuantizedWeight
from megawatt.ops.matmul.gemm import Rows, empty_matrix
from megawatt.ops.moe.kernel.gate import run_gate
from megawatt.ops.moe.kernel.routing import route
from megawatt.ops.moe.kernel.sums import combine
from megawatt.ops.moe.launchers import ExpertGemms
from megawatt.ops.moe.options import ExpertGate
from megawatt.runtime.replay.cache import planned
from megawatt.tiles.rows import as_rows


@planned
def packed_forward(x: Tensor, indices: Tensor, weights: Tensor, experts: int, gate: ExpertGate, *fields: Any) -> Any:
    """Runs the experts. For each layer, `fields` has those of its `ExpertLayer` but the weight, then the weight's."""
    gemms = ExpertGemms("triton", False, routing := route(indices, weights, experts), gate)
    z = _linear(gemms, Rows(as_rows(x), routing.tokens), *fields[: len(fields) // 2])
    hidden = empty_matrix(z, len(z), z.shape[1] // (1 if gate.layout == "none" else 2))
    run_gate(z, hidden, routing, gate)
    y = _linear(gemms, Rows(hidden), *fields[len(fields) // 2 :])
    return (combine(y, routing, x.shape[:-1], is_weighted=True),)


def _linear(
    gemms: ExpertGemms, rows: Rows, bias: Tensor | None, lora_a: Tensor | None, lora_b: Tensor | None, *weight: Any
) -> Tensor:
    y = quantized_gemm(rows.values, QuantizedWeight(*weight), bias, gemms.routing.ends, rows.sources)
    adapter = gemms.adapter_term(rows, lora_a, lora_b)
    return y if adapter is None else y.add_(gemms.matmul(Rows(adapter.a), adapter.b))
