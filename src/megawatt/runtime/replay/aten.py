"""Classifies ATen ops: what they write, whether they read values, and what a CUDA graph can hold."""

from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from megawatt.runtime.private import pytree, schema_of

ALLOCATIONS = frozenset({"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"})
GEMMS = frozenset({"addmm", "baddbmm", "bmm", "mm"})
ZEROS = frozenset({"new_zeros", "zeros", "zeros_like"})
_FILLS = ZEROS | {"full", "full_like", "new_ones", "ones", "ones_like"}
_INDEXING = frozenset({"index", "index_put", "index_put_"})
_ELEMENTWISE = frozenset({torch.Tag.pointwise, torch.Tag.reduction})
_CAPTURE_SAFE = ALLOCATIONS | GEMMS | _FILLS | {
    "_log_softmax", "_log_softmax_backward_data", "_softmax", "_softmax_backward_data", "_to_copy", "_unsafe_view",
    "arange", "cat", "constant_pad_nd", "convolution", "convolution_backward", "copy_", "cumsum", "fill_",
    "gelu", "gelu_backward", "native_dropout", "native_dropout_backward", "native_layer_norm",
    "native_layer_norm_backward", "promote_types", "rand", "randint", "randn", "scalar_tensor", "select_backward",
    "slice_backward", "stack", "topk", "upsample_nearest2d", "upsample_nearest2d_backward", "zero_",
}  # fmt: skip
_SIZE_PRESERVING = ALLOCATIONS | GEMMS | _FILLS | {
    "embedding", "expand", "gather", "index", "index_select", "nll_loss_forward", "nll_loss2d_forward",
}  # fmt: skip


def name_of(op: Any) -> str:
    return str(op.overloadpacket.__name__)


def storage_of(x: Tensor) -> StorageWeakRef:
    """Returns a key for the tensor's memory that does not keep it alive."""
    return StorageWeakRef(x.untyped_storage())


def tensors_in(tree: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, Tensor)]


def written_by(op: Any, args: Any, kwargs: Any) -> set[StorageWeakRef]:
    if not (schema := schema_of(op)).is_mutable:
        return set()
    given = dict(zip((formal.name for formal in schema.arguments), args, strict=False)) | kwargs
    return set(map(storage_of, tensors_in([given.get(formal.name) for formal in schema.arguments if formal.is_write])))


def reads_values(op: Any, args: Any) -> bool:
    """Returns whether the op hands Python a value, or makes a tensor whose shape depends on values."""
    if (name := name_of(op)) in _INDEXING:
        return name == "index" and any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1])
    tags = op.tags
    return name == "is_nonzero" or torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags


def needs_host(op: Any, args: Any, result: Any) -> bool:
    """Returns whether the op, which has run, waits for the GPU or takes a value from the host's memory."""
    name = name_of(op)
    result = () if name.startswith("_scaled_dot_product") else result  # whose seed is on the host outside a capture
    given = [x for each in (result, *args) for x in (each if isinstance(each, tuple | list) else [each])]
    on_gpu = {x.is_cuda for x in given if isinstance(x, Tensor)}
    masks = name in _INDEXING and any(x is not None and x.dtype == torch.bool for x in args[1])
    waits = masks or reads_values(op, args) or name in ("lift_fresh", "_grouped_mm")
    return True in on_gpu and (False in on_gpu or waits)


def is_capture_safe(op: Any) -> bool:
    """Returns whether the op is known neither to wait for the GPU nor to fail on arbitrary values."""
    if op is None or op.namespace != "aten" or torch.Tag.data_dependent_output in op.tags:
        return False
    return op.is_view or name_of(op) in _CAPTURE_SAFE or _is_elementwise_or_attention(op)


def keeps_sizes(op: Any) -> bool:
    """Returns whether each axis of the op's result is an axis of an argument, or a size that it was given."""
    return name_of(op) in _SIZE_PRESERVING or _is_elementwise_or_attention(op)


def _is_elementwise_or_attention(op: Any) -> bool:
    return name_of(op).startswith("_scaled_dot_product") or not _ELEMENTWISE.isdisjoint(op.tags)
