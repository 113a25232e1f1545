"""The weights of a layer's experts in MXFP4, as gpt-oss's checkpoints store them."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from megawatt.graph.composite import COMPOSITES, Composite
from megawatt.graph.tracer import Tracer
from megawatt.ops.matmul.formats.op import dequantize
from megawatt.ops.matmul.formats.weight import QuantizedWeight, WeightFormat
from megawatt.runtime import private

aten = torch.ops.aten
BLOCK = 32


class Mxfp4Weight(Tensor):
    """A frozen weight [E, in, out] that holds `blocks` [E, out, in / 32, 16] and `scales` [E, out, in / 32].

    It can be moved, cast and copied. Any other op reads a dense copy, so stock code works on it too.
    """

    blocks: Tensor
    scales: Tensor
    __torch_function__ = private.disabled_torch_function

    def __new__(cls, blocks: Tensor, scales: Tensor, dtype: torch.dtype) -> "Mxfp4Weight":
        if {blocks.dtype, scales.dtype} != {torch.uint8} or scales.ndim != 3 or blocks.shape != (*scales.shape, 16):
            found = " and ".join(f"{x.dtype} {list(x.shape)}" for x in (blocks, scales))
            raise ValueError(f"MXFP4 needs uint8 blocks [E, out, n, 16] and uint8 scales [E, out, n], got {found}")
        experts, rows, count = scales.shape
        weight = private.wrapper_subclass(cls, (experts, count * BLOCK, rows), dtype=dtype, device=blocks.device)
        weight.blocks, weight.scales = blocks, scales
        return weight

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["blocks", "scales"], self.dtype

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], dtype: torch.dtype, *_: Any) -> "Mxfp4Weight":
        return Mxfp4Weight(parts["blocks"], parts["scales"], dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Mxfp4Weight(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if op in (aten.detach.default, aten.alias.default):
            return cls(first.blocks, first.scales, first.dtype)
        dtype = kwargs.get("dtype")
        if op in (aten.clone.default, aten._to_copy.default) and (dtype is None or dtype.is_floating_point):
            parts = (x.to(kwargs.get("device") or x.device, copy=True) for x in (first.blocks, first.scales))
            return cls(next(parts), next(parts), dtype or first.dtype)
        if type(first) is cls and private.schema_of(op).arguments[0].is_write:
            if op is not aten.copy_.default or type(args[1]) is not cls:
                raise RuntimeError(
                    "MXFP4 weights cannot be changed, so they can be neither trained nor merged with an adapter; "
                    "load the model with transformers.Mxfp4Config(dequantize=True) for that"
                )
            first.blocks.copy_(args[1].blocks)
            first.scales.copy_(args[1].scales)
            return first
        args, kwargs = private.pytree.tree_map_only(cls, _dense, (args, kwargs))
        return op(*args, **kwargs)


def operand_of(weight: Mxfp4Weight, dtype: torch.dtype) -> QuantizedWeight:
    """Returns the weight as one matrix [E * out, in]."""
    experts, cols, rows = weight.shape
    return QuantizedWeight(WeightFormat(experts * rows, cols, BLOCK, dtype, True), weight.blocks, weight.scales)


def expanded(operand: QuantizedWeight) -> Tensor:
    """Returns the dense weight [E, in, out] of an operand, with `in` innermost."""
    return dequantize(operand).view(*operand.scales.shape[:2], -1).mT


def _dense(weight: Mxfp4Weight) -> Tensor:
    return expanded(operand_of(weight, weight.dtype)).contiguous()


def _refuse(tracer: Tracer, *_: Any) -> NoReturn:
    tracer.refuse("it multiplies by MXFP4 experts as by one matrix")


COMPOSITES[f"{__name__}.{Mxfp4Weight.__name__}"] = Composite(linear=_refuse)
