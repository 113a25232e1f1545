"""What kind of work an op of PyTorch is, and the least FLOPs and bytes that it takes."""

import functools
import importlib
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.runtime import private
from megawatt.runtime.replay.aten import ALLOCATIONS

_PRODUCTS = {
    "mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "_scaled_mm", "_int_mm", "_addmm_activation",
    "_grouped_mm",
}  # fmt: skip
_WITH_A_TERM = {"addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation"}  # which comes before the operands
_REDUCTIONS = {"sum", "mean", "amax", "amin", "max", "min", "var", "std", "var_mean", "std_mean", "logsumexp", "prod"}
_POINTWISE = {"native_dropout", "native_dropout_backward", "masked_fill", "where", "tril", "triu", "floor_divide"}
_COPIES = {"clone", "copy", "_to_copy", "cat", "stack", "constant_pad_nd", "repeat", "slice_backward", "roll", "flip"}
_FREE = ALLOCATIONS | {
    "_unsafe_view", "detach", "lift_fresh", "resize", "set", "record_stream", "is_pinned", "is_same_size",
    "_reshape_alias", "unsafe_split",
}  # fmt: skip
# These touch only as much of their first argument as they pick from it, or put into it.
_PICKING = {"embedding", "index", "index_select", "gather", "take", "nll_loss_forward", "nll_loss_backward"}
_PLACING = {"index_put", "index_copy", "index_add", "scatter", "scatter_add", "_index_put_impl"}
_BLIND = {"copy", "fill", "zero", "normal", "uniform", "bernoulli", "random", "exponential"}  # to what they overwrite


class CountRule(NamedTuple):
    kind: str | None  # None for a view or an allocation
    name: str  # without the mark of an op in place
    written: tuple[str, ...]
    parameters: tuple[str, ...]


class OpWork(NamedTuple):
    flops: float
    unit: str  # of a roofline
    reads: list[tuple[Tensor, int]]  # each with the bytes that are touched
    writes: list[tuple[Tensor, int]]


@functools.cache
def rule_of(op: Any) -> CountRule:
    name, arguments = op.overloadpacket.__name__.removesuffix("_"), private.schema_of(op).arguments
    written = tuple(each.name for each in arguments if each.is_write)
    return CountRule(_kind_of(op, name), name, written, tuple(each.name for each in arguments))


def work_of(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> OpWork:
    kind, name, written, parameters = rule_of(op)
    given = dict(zip(parameters, args, strict=False)) | dict(kwargs)
    unread = {key for key in written if name in _BLIND or key not in parameters[: len(args)]}
    only_a_model = name.endswith("_like") or name.startswith("new_")
    inputs = [] if only_a_model else tensors_in(value for key, value in given.items() if key not in unread)
    outputs = tensors_in((result, *map(given.get, written)))
    reads, writes = sized(inputs), sized(outputs)
    if name in _PICKING and reads and writes:
        at = name == "nll_loss_backward" and len(reads) > 1
        reads[at] = reads[at][0], min(reads[at][1], reads[-1][1] if name.startswith("nll") else writes[0][1])
    elif name in _PLACING and written and len(reads) > 1:
        reads[0] = writes[0] = reads[0][0], min(reads[0][1], reads[-1][1])
    if kind == "product":
        a, b = operands_of(name, args)
        columns = b.shape[-1] if b.ndim > 1 else 1
        return OpWork(2.0 * a.numel() * columns, unit_of(a.dtype, "matmul"), reads, writes)
    if kind == "attention":
        return OpWork(
            _attention_flops(given, "backward" in name), unit_of(given["query"].dtype, "matmul"), reads, writes
        )
    if (formula := _formula_of(op)) is not None:
        flops = formula(*args, **kwargs, out_val=result)
        return OpWork(float(flops), unit_of(inputs[0].dtype, "conv"), reads, writes)
    counted = kind in ("pointwise", "reduction")
    return OpWork(float(max((x.numel() for x in (*inputs, *outputs)), default=0) * counted), "fp32", reads, writes)


def operands_of(name: str, args: Sequence[Any]) -> Sequence[Tensor]:
    return args[1:3] if name in _WITH_A_TERM else args[:2]


def unit_of(dtype: torch.dtype, flag: str) -> str:
    if dtype == torch.float32 and private.fp32_precision("cuda", flag) == "tf32":
        return "tf32"
    return {1: "fp8", 2: "bf16"}.get(dtype.itemsize, "fp32")


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The dense ones, each once."""
    found: dict[int, Tensor] = {}
    for value in values:
        if isinstance(value, tuple | list):
            found |= {id(x): x for x in tensors_in(value)}
        elif isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested:
            found[id(value)] = value
    return list(found.values())


def sized(tensors: Iterable[Tensor]) -> list[tuple[Tensor, int]]:
    return [(x, x.itemsize * (x.numel() if x.is_contiguous() else _distinct_elements(x))) for x in tensors]


def _distinct_elements(x: Tensor) -> int:
    """A broadcast axis is read once."""
    return math.prod(size if stride else min(size, 1) for size, stride in zip(x.shape, x.stride(), strict=True))


@functools.cache
def _formula_of(op: Any) -> Any:
    """PyTorch's own, or one that a library has registered there. Importing them imports Triton."""
    return importlib.import_module("torch.utils.flop_counter").flop_registry.get(op.overloadpacket)


def _kind_of(op: Any, name: str) -> str | None:
    if op.is_view or name in _FREE or torch.Tag.inplace_view in op.tags or op.namespace in ("profiler", "prim"):
        return None
    if op.namespace != "aten":
        return launcher_kind(name) if op.namespace == "megawatt" else "other"
    if name in _PRODUCTS:
        return "product"
    if name.startswith("_scaled_dot_product"):
        return "attention"
    if "convolution" in name and _formula_of(op) is not None:
        return "convolution"
    if name.startswith(("_foreach", "_fused_ada", "_fused_sgd")):
        return "optimizer"
    if name in _COPIES:
        return "copy"
    if name in _REDUCTIONS or "softmax" in name or "_norm" in name:
        return "reduction"
    return "pointwise" if torch.Tag.pointwise in op.tags or name in _POINTWISE else "other"


def launcher_kind(name: str) -> str:
    """Of one of ours, until it turns out to multiply."""
    return "fused attention" if "attention" in name else "fused"


def _attention_flops(given: Mapping[str, Any], backward: bool) -> float:
    """Two products, over the pairs that a causal call keeps. The backward has five."""
    q, keys, v = given["query"], given["key"].shape[-2], given["value"]
    queries = q.shape[-2]
    triangle = min(queries, keys)
    pairs = triangle * (triangle + 1) / 2 + (queries - triangle) * keys if given.get("is_causal") else queries * keys
    return float(2 * q.shape[:-2].numel() * pairs * (q.shape[-1] + v.shape[-1]) * (2.5 if backward else 1))
