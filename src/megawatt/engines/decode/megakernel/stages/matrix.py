"""A linear layer as a GEMV's operand, and the nonlinearity after it."""

import re
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megawatt.engines.decode.megakernel.lowering import FLOATS, Cpp, Fields, Lowering, require
from megawatt.engines.decode.megakernel.stages.base import Buffer, rounding_key
from megawatt.engines.decode.megakernel.stages.formats import format_of, lower_scales, lower_values, shape_of
from megawatt.ops.matmul.formats.reference import dequantize, quantize_input
from megawatt.ops.matmul.formats.weight import InputQuantization, QuantizedWeight
from megawatt.ops.moe.reference import ACTIVATIONS


class LoraFactors(NamedTuple):
    """An unmerged adapter, which adds `scale * b @ a @ dropout(x)`. Each factor may be in 16 bits or in fp32."""

    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank]
    scale: float
    dropout: float = 0.0  # 0 outside training mode
    projected: Buffer | None = None  # the output of its `LowRankStage`, once it has one

    def project(self, x: Tensor) -> Tensor:
        return self.scale * F.dropout(x, self.dropout) @ self.a.to(x).T


class Matrix(NamedTuple):
    """A linear layer, or some of its outputs. The tensors are the model's own, and whole.

    A dense weight is [out, in], contiguous or the transpose of a contiguous tensor. The experts' has a first axis for
    them, as has their bias; if it is quantised, its rows are those of one expert after another.
    """

    weight: Tensor | QuantizedWeight
    bias: Tensor | None = None
    adapter: LoraFactors | None = None
    rows: slice | None = None  # the outputs that are taken
    fp8_input: InputQuantization | None = None  # which the adapter does not see

    def apply(self, x: Tensor, expert: int = 0, experts: int = 1) -> Tensor:
        weight = dequantize(self.weight) if isinstance(self.weight, QuantizedWeight) else self.weight
        weight = weight if weight.ndim == 3 else weight.unflatten(0, (experts, -1))
        bias = None if self.bias is None else self.bias.view(experts, -1)[expert].to(x)
        y = F.linear(
            x if self.fp8_input is None else quantize_input(x, self.fp8_input).to(x), weight[expert].to(x), bias
        )
        if (adapter := self.adapter) is not None:
            y = y + adapter.project(x) @ adapter.b.to(x).T
        return y if self.rows is None else y[:, self.rows]

    def outputs(self, experts: int) -> range:
        return range(shape_of(self.weight, experts)[0])[self.rows or slice(None)]

    def lower(self, lowering: Lowering, experts: int) -> Fields:
        (total, k), rows, form = shape_of(self.weight, experts), self.outputs(experts), format_of(self.weight)
        fields = {
            "format": Cpp(f"Format::{form}"),
            "k": k,
            "rows_each": total if experts > 1 or form == "transposed" else None,
            "row_step": rows.step,
            "up_shift": None,
            "values": lower_values(lowering, self.weight),
            "first_row": None if self.rows is None else lowering.integer(rows.start),
            "bias": lowering.tensor(self.bias, *FLOATS),
            **lower_scales(lowering, self.weight),
        }
        if (adapter := self.adapter) is None:
            return fields
        require(adapter.projected is not None, "its experts have adapters")
        b, low_rank = lowering.tensor(adapter.b, *FLOATS), lowering.buffer(adapter.projected)
        return fields | {"rank": len(adapter.a), "lora_b": b, "low_rank": low_rank}


class Nonlinearity(NamedTuple):
    """An activation, gated if there is an up projection. The other fields are gpt-oss's, as in `ops.moe`."""

    activation: str = "identity"  # one of `ops.moe`'s, or "sigmoid"
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0

    def apply(self, gate: Tensor, up: Tensor | None) -> Tensor:
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), None if up is None else up.clamp(-self.limit, self.limit)
        function = torch.sigmoid if self.activation == "sigmoid" else ACTIVATIONS[self.activation]
        y = function(gate * self.alpha) / self.alpha
        return y if up is None else y * (up + self.up_offset)

    def lower(self) -> Fields:
        plain = {"sigmoid": "identity", "relu2": "relu"}.get(self.activation, self.activation)
        return {
            "activation": Cpp(f"Activation::{plain}"), "is_sigmoid": self.activation == "sigmoid",
            "squares": self.activation == "relu2", "limit": float(self.limit or 0), "alpha": float(self.alpha),
            "up_offset": float(self.up_offset),
        }  # fmt: skip


def lower_matrices(lowering: Lowering, matrix: Matrix, up: Matrix | None, experts: int = 1) -> Fields:
    """Returns a `MatrixConfig`. The up projection's parameters follow the gate's, in the same layout."""
    if format_of(matrix.weight) == "transposed":
        _check_transposed(matrix, up, experts)
    start = len(lowering.words)
    fields = matrix.lower(lowering, experts)
    if up is None:
        return fields
    require(rounding_key(up.fp8_input) == rounding_key(matrix.fp8_input), "its gate and up round their input apart")
    shift = len(lowering.words) - start
    require(_layout(up.lower(lowering, experts)) == _layout(fields), "its gate and up projections differ in format")
    return {**fields, "up_shift": shift}


def _layout(fields: Fields) -> object:
    return {name: re.sub(r"^{\d+", "", x) if isinstance(x, Cpp) else x for name, x in fields.items()}


def _check_transposed(matrix: Matrix, up: Matrix | None, experts: int) -> None:
    """A tile of a transposed weight is 16 adjacent outputs."""
    total, rows = shape_of(matrix.weight, experts)[0], matrix.outputs(experts)
    is_interleaved = up is not None and up.outputs(experts) == range(rows.start + 1, rows.stop + 1, 2)
    if up is not None and isinstance(up.weight, Tensor) and isinstance(matrix.weight, Tensor):
        is_interleaved &= up.weight.data_ptr() == matrix.weight.data_ptr()
    is_adjacent = rows.step == 1 if up is None else is_interleaved
    is_aligned = not (total % 8 or rows.start % 8 or len(rows) * rows.step % 16)
    require(is_adjacent and is_aligned, "it reads a transposed weight only in runs of 16 outputs")
