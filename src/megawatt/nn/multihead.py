"""torch.nn.MultiheadAttention on our kernel. The module here and the patch of `optimize` share this forward."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megawatt.nn.linear import is_worth_calling, project
from megawatt.nn.masks import mask_and_bias
from megawatt.nn.sdpa import causal_from_top_left, why_sdpa_is_better
from megawatt.ops.attention.op import attention_varlen, attention_with_spans
from megawatt.ops.matmul.op import projections
from megawatt.ops.precision import matmul_dtype
from megawatt.runtime import private
from megawatt.runtime.autograd import needs_gradient


class MultiheadAttention(nn.MultiheadAttention):
    """PyTorch's MultiheadAttention on our kernel.

    Pass `need_weights=False`. Our kernel never builds the attention weights, so a call for them runs PyTorch's.
    """

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        call = AttentionCall(
            query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
        )
        return (attend(self, call), None) if why_stock(self, call) is None else super().forward(*call)


class AttentionCall(NamedTuple):
    """The arguments of MultiheadAttention's forward."""

    query: Tensor
    key: Tensor
    value: Tensor
    key_padding_mask: Tensor | None = None
    need_weights: bool = True
    attn_mask: Tensor | None = None
    average_attn_weights: bool = True
    is_causal: bool = False


def why_stock(module: nn.MultiheadAttention, call: AttentionCall, precision: str | None = None) -> str | None:
    """Returns the reason to leave a call to PyTorch, if any. A bad input is one, so that the error is PyTorch's."""
    if call.need_weights:
        return "it was asked for its weights; pass need_weights=False if they are not used"
    masks = [mask for mask in (call.attn_mask, call.key_padding_mask) if mask is not None]
    weight = module.q_proj_weight if module.in_proj_weight is None else module.in_proj_weight
    tensors = [call.query, call.key, call.value, weight, *masks]
    if any(type(x) is not Tensor and type(x) is not nn.Parameter for x in tensors):
        return "its inputs or weights were not plain tensors"
    if call.is_causal and call.attn_mask is None:
        return "it was given is_causal without a mask"
    if any(x.is_nested for x in tensors):
        if masks or not _is_packed_inference(module, call):
            return "it was given nested tensors, outside self-attention in inference"
    elif not _shapes_fit(module, call):
        return "its inputs were empty, or their shapes did not fit"
    dtypes = (torch.float32, matmul_dtype(call.query))
    for mask in masks:
        known = matmul_dtype(mask) in dtypes if mask.is_floating_point() else mask.dtype == torch.bool
        if not known or mask.device != call.query.device:
            return "a mask had another dtype or device than its inputs"
    return None if precision else why_sdpa_is_better(call.query, module.head_dim)


def attend(module: nn.MultiheadAttention, call: AttentionCall, precision: str | None = None) -> Tensor:
    """Returns the attention's output, for a call that `why_stock` has passed."""
    if call.query.is_nested:
        return _attend_packed(module, call.query, precision)
    q, k, v = _project(module, call.query, call.key, call.value, precision)
    if q.ndim == 3:
        q, k, v = q[None], k[None], v[None]
    sequence_first = call.query.ndim == 3 and not module.batch_first
    q, k, v = (x.permute((1, 2, 0, 3) if sequence_first else (0, 2, 1, 3)) for x in (q, k, v))  # [B, H, S, D]
    keys = k.shape[2]
    k, v = _with_extra_keys(module, k, module.bias_k), _with_extra_keys(module, v, module.bias_v)
    extra_keys = k.shape[2] - keys

    hinted = _hint_replaces_mask(call, extra_keys)
    spans, causal = causal_from_top_left(q, k) if hinted else (None, False)
    mask, bias = mask_and_bias(None if hinted else call.attn_mask, call.key_padding_mask, q, extra_keys)
    dropout = module.dropout if module.training else 0.0
    out = attention_with_spans(q, k, v, spans, causal=causal, mask=mask, bias=bias, dropout=dropout)
    out = out.permute((2, 0, 1, 3) if sequence_first else (0, 2, 1, 3)).reshape(call.query.shape)
    return project(out, module.out_proj.weight, module.out_proj.bias, precision)


def _attend_packed(module: nn.MultiheadAttention, nested: Tensor, precision: str | None) -> Tensor:
    """Runs varlen self-attention on a nested tensor, which TransformerEncoder makes of padded input in inference."""
    sizes, starts = nested._nested_tensor_size(), nested._nested_tensor_storage_offsets()
    tokens = nested.values()[: nested.numel()].view(-1, module.embed_dim)
    offsets = F.pad(sizes[:, 0].cumsum(0), (1, 0)).to(tokens.device, non_blocking=True)
    out = attention_varlen(*_project(module, tokens, tokens, tokens, precision), offsets)
    out = project(out.flatten(1), module.out_proj.weight, module.out_proj.bias, precision)
    return private.nested_from_buffer(out.flatten(), sizes, nested._nested_tensor_strides(), starts)


def _project(
    module: nn.MultiheadAttention, query: Tensor, key: Tensor, value: Tensor, precision: str | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns q, k and v as [..., H, D] views. Projections that read the same tensor share one GEMM."""
    separate = module.q_proj_weight, module.k_proj_weight, module.v_proj_weight
    weights = separate if module.in_proj_weight is None else module.in_proj_weight.chunk(3)
    biases = [None] * 3 if module.in_proj_bias is None else module.in_proj_bias.chunk(3)
    if key is value and is_worth_calling("qkv", key, precision):
        first = 0 if query is key else 1
        parts = [*projections(key, weights[first:], biases[first:], precision)]
        parts = [project(query, weights[0], biases[0], precision), *parts] if first else parts
    elif key is value and query is key and module.in_proj_weight is not None:
        parts = [*F.linear(query, module.in_proj_weight, module.in_proj_bias).chunk(3, -1)]
    else:
        parts = [project(*each, precision) for each in zip((query, key, value), weights, biases, strict=True)]
    q, k, v = (part.unflatten(-1, (-1, module.head_dim)) for part in parts)
    return q, k, v


def _with_extra_keys(module: nn.MultiheadAttention, x: Tensor, learned: Tensor | None) -> Tensor:
    if learned is not None:
        x = torch.cat((x, learned.to(x.dtype).view(1, -1, 1, module.head_dim).expand(x.shape[0], -1, -1, -1)), 2)
    return F.pad(x, (0, 0, 0, 1)) if module.add_zero_attn else x


def _hint_replaces_mask(call: AttentionCall, extra_keys: int) -> bool:
    """Returns whether `is_causal` may be used in place of `attn_mask`.

    With a padding mask PyTorch reads `attn_mask` after all, so there the hint stands only for a plain square one.
    """
    mask = call.attn_mask
    if not call.is_causal or mask is None:
        return False
    square = mask.ndim == 2 and mask.shape[0] == mask.shape[1]
    return call.key_padding_mask is None or (square and not mask.requires_grad and not extra_keys)


def _shapes_fit(module: nn.MultiheadAttention, call: AttentionCall) -> bool:
    query, key, value = call.query, call.key, call.value
    if query.ndim not in (2, 3) or key.ndim != query.ndim or query.numel() == 0 or key.numel() == 0:
        return False
    axis = 1 if query.ndim == 3 and module.batch_first else 0
    queries, keys = query.shape[axis], key.shape[axis]
    batch = (query.shape[1 - axis],) if query.ndim == 3 else ()
    matrices = module.num_heads * (batch[0] if batch else 1)
    tokens = (*batch, keys) if module.batch_first else (keys, *batch)
    scores = (queries, keys) if call.attn_mask is None or call.attn_mask.ndim == 2 else (matrices, queries, keys)
    return (
        query.shape[-1] == module.embed_dim
        and key.shape == (*tokens, module.kdim)
        and value.shape == (*tokens, module.vdim)
        and (call.key_padding_mask is None or call.key_padding_mask.shape == (*batch, keys))
        and (call.attn_mask is None or call.attn_mask.shape == scores)
    )


def _is_packed_inference(module: nn.MultiheadAttention, call: AttentionCall) -> bool:
    x = call.query
    if torch.compiler.is_compiling() or x is not call.key or x is not call.value:
        return False
    if module.training or not module.batch_first or module.bias_k is not None or module.add_zero_attn:
        return False
    if needs_gradient(x, *module.parameters()) or x.ndim != 3 or x.numel() == 0 or not x.is_contiguous():
        return False
    # The sizes live on the host.
    return bool((x._nested_tensor_size()[:, 1] == module.embed_dim).all())
