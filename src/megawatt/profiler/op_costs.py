"""The kind of each PyTorch op, and the minimum FLOPs and bytes that it needs."""

import functools
import importlib
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megawatt.runtime import private
from megawatt.runtime.replay import aten

_GEMMS = {
    "mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "_scaled_mm", "_int_mm", "_addmm_activation",
    "_grouped_mm",
}  # fmt: skip
_GEMMS_WITH_ADDEND = {"addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation"}  # whose first argument is the addend
_REDUCTIONS = {"sum", "mean", "amax", "amin", "max", "min", "var", "std", "var_mean", "std_mean", "logsumexp", "prod"}
_POINTWISE = {"native_dropout", "native_dropout_backward", "masked_fill", "where", "tril", "triu", "floor_divide"}
_COPIES = {"clone", "copy", "_to_copy", "cat", "stack", "constant_pad_nd", "repeat", "slice_backward", "roll", "flip"}
_FREE = aten.ALLOCATIONS | {
    "_unsafe_view", "detach", "lift_fresh", "resize", "set", "record_stream", "is_pinned", "is_same_size",
    "_reshape_alias", "unsafe_split",
}  # fmt: skip
# These touch only as much of their first argument as they gather from it or scatter into it.
_GATHERS = {"embedding", "index", "index_select", "gather", "take", "nll_loss_forward", "nll_loss_backward"}
_SCATTERS = {"index_put", "index_copy", "index_add", "scatter", "scatter_add", "_index_put_impl"}
# These do not read the tensor that they overwrite.
_WRITE_ONLY = {"copy", "fill", "zero", "normal", "uniform", "bernoulli", "random", "exponential"}


class OpInfo(NamedTuple):
    kind: str | None  # None for a view or an allocation
    name: str  # without the trailing underscore of an in-place op
    written: tuple[str, ...]
    parameters: tuple[str, ...]


class TensorTraffic(NamedTuple):
    tensor: Tensor
    bytes: int  # which may be fewer than the tensor has


class GroupedRead(NamedTuple):
    """A weight [E, ...] whose groups without rows are not read."""

    weight: Tensor
    fraction: Callable[[], float]  # of the groups that are read. It is called after the run, so it may read a tensor


class OpWork(NamedTuple):
    flops: float
    unit: str  # a key of Roofline.flops_per_second
    reads: list[TensorTraffic]
    writes: list[TensorTraffic]
    grouped: GroupedRead | None = None


@functools.cache
def op_info(op: Any) -> OpInfo:
    name, arguments = op.overloadpacket.__name__.removesuffix("_"), private.schema_of(op).arguments
    written = tuple(each.name for each in arguments if each.is_write)
    return OpInfo(_kind_of(op, name), name, written, tuple(each.name for each in arguments))


def work_of(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> OpWork:
    kind, name, written, parameters = op_info(op)
    arguments = dict(zip(parameters, args, strict=False)) | dict(kwargs)
    unread = {key for key in written if name in _WRITE_ONLY or key not in parameters[: len(args)]}
    reads_only_metadata = name.endswith("_like") or name.startswith("new_")
    inputs = [] if reads_only_metadata else tensors_in(value for key, value in arguments.items() if key not in unread)
    outputs = tensors_in((result, *map(arguments.get, written)))
    reads, writes = traffic_of(inputs), traffic_of(outputs)
    if name in _GATHERS and reads and writes:
        source = name == "nll_loss_backward" and len(reads) > 1
        gathered = reads[-1].bytes if name.startswith("nll") else writes[0].bytes
        reads[source] = reads[source]._replace(bytes=min(reads[source].bytes, gathered))
    elif name in _SCATTERS and written and len(reads) > 1:
        reads[0] = writes[0] = reads[0]._replace(bytes=min(reads[0].bytes, reads[-1].bytes))
    if kind == "gemm":
        a, b = operands_of(name, args)
        n = b.shape[-1] if b.ndim > 1 else 1
        grouped = _grouped_read(a, b, arguments.get("offs"))
        return OpWork(2.0 * a.numel() * n, unit_of(a.dtype, "matmul"), reads, writes, grouped)
    if kind == "attention":
        return OpWork(
            _attention_flops(arguments, "backward" in name), unit_of(arguments["query"].dtype, "matmul"), reads, writes
        )
    if (formula := _formula_of(op)) is not None:
        flops = formula(*args, **kwargs, out_val=result)
        return OpWork(float(flops), unit_of(inputs[0].dtype, "conv"), reads, writes)
    has_flops = kind in ("pointwise", "reduction")
    return OpWork(float(max((x.numel() for x in (*inputs, *outputs)), default=0) * has_flops), "fp32", reads, writes)


def _grouped_read(a: Tensor, b: Tensor, ends: Tensor | None) -> GroupedRead | None:
    if ends is None or a.ndim == b.ndim:  # two matrices are grouped along K, and read whole
        return None
    weight, rows = (b, len(a)) if b.ndim == 3 else (a, b.shape[1])
    if ends.is_meta:  # as many groups as the rows can reach
        return GroupedRead(weight, lambda: min(rows / max(len(ends), 1), 1))
    return GroupedRead(weight, functools.partial(nonempty_fraction, ends))


def nonempty_fraction(ends: Tensor) -> float:
    """Returns the fraction of the groups that have a row, given the row at which each ends."""
    return sum(start < end for start, end in itertools.pairwise([0, *ends.tolist()])) / max(len(ends), 1)


def operands_of(name: str, args: Sequence[Any]) -> Sequence[Tensor]:
    return args[1:3] if name in _GEMMS_WITH_ADDEND else args[:2]


def unit_of(dtype: torch.dtype, flag: str) -> str:
    if dtype == torch.float32 and private.fp32_precision("cuda", flag) == "tf32":
        return "tf32"
    return {1: "fp8", 2: "bf16"}.get(dtype.itemsize, "fp32")


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Returns the distinct dense tensors in `values` and in its containers."""
    dense = (x for x in aten.tensors_in(list(values)) if x.layout == torch.strided and not x.is_nested)
    return list({id(x): x for x in dense}.values())


def traffic_of(tensors: Iterable[Tensor]) -> list[TensorTraffic]:
    """Pairs each tensor with the bytes that reading or writing it touches."""
    return [TensorTraffic(x, x.itemsize * (x.numel() if x.is_contiguous() else _distinct_elements(x))) for x in tensors]


def _distinct_elements(x: Tensor) -> int:
    """Counts the elements of `x` with each broadcast axis taken once."""
    return math.prod(size if stride else min(size, 1) for size, stride in zip(x.shape, x.stride(), strict=True))


@functools.cache
def _formula_of(op: Any) -> Callable[..., int] | None:
    """Returns the op's formula from torch.utils.flop_counter, if any. That imports Triton, so it is imported late."""
    formulas: Mapping[object, Callable[..., int]] = importlib.import_module("torch.utils.flop_counter").flop_registry
    return formulas.get(op.overloadpacket)


def _kind_of(op: Any, name: str) -> str | None:
    if op.is_view or name in _FREE or torch.Tag.inplace_view in op.tags or op.namespace in ("profiler", "prim"):
        return None
    if op.namespace != "aten":
        return launcher_kind(name) if op.namespace == "megawatt" else "other"
    if name in _GEMMS:
        return "gemm"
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
    """Returns the kind of a megawatt launcher. "fused" becomes "fused gemm" once the launcher reports FLOPs."""
    return "fused attention" if "attention" in name else "fused"


def _attention_flops(arguments: Mapping[str, Any], backward: bool) -> float:
    """Counts two GEMMs over the query-key pairs that a causal mask keeps, or five for the backward."""
    q, k_len, v = arguments["query"], arguments["key"].shape[-2], arguments["value"]
    q_len = q.shape[-2]
    triangle = min(q_len, k_len)
    pairs = triangle * (triangle + 1) / 2 + (q_len - triangle) * k_len if arguments.get("is_causal") else q_len * k_len
    return float(2 * q.shape[:-2].numel() * pairs * (q.shape[-1] + v.shape[-1]) * (2.5 if backward else 1))
