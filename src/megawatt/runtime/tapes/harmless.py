"""The ops of PyTorch that are known neither to wait for the card nor to mind what values they get.

Others may do either without saying so. The one would fail the capture of a graph, and the other a rehearsal.
"""

from typing import Any

import torch

ALLOCATIONS = frozenset({"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"})
_TAGS = frozenset({torch.Tag.pointwise, torch.Tag.reduction})
_OTHERS = ALLOCATIONS | {
    "_log_softmax", "_log_softmax_backward_data", "_softmax", "_softmax_backward_data", "_to_copy", "_unsafe_view",
    "addmm", "arange", "baddbmm", "bmm", "cat", "constant_pad_nd", "convolution", "convolution_backward", "copy_",
    "fill_", "full", "full_like", "gelu", "gelu_backward", "mm", "native_dropout", "native_dropout_backward",
    "native_layer_norm", "native_layer_norm_backward", "new_ones", "new_zeros", "ones", "ones_like", "promote_types",
    "randint", "scalar_tensor", "select_backward", "slice_backward", "stack", "upsample_nearest2d",
    "upsample_nearest2d_backward", "zero_", "zeros", "zeros_like",
}  # fmt: skip


def is_harmless(op: Any) -> bool:
    if op is None or op.namespace != "aten" or torch.Tag.data_dependent_output in op.tags:
        return False
    name = op.overloadpacket.__name__
    return op.is_view or name in _OTHERS or name.startswith("_scaled_dot_product") or not _TAGS.isdisjoint(op.tags)
