"""torch.nn.MultiheadAttention, and the encoders of torch.nn, which stand between it and its caller."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megawatt.graph.monitor import depends_on
from megawatt.graph.origin import Stock
from megawatt.graph.tracer import active_tracer
from megawatt.nn.masks import as_additive
from megawatt.nn.multihead import AttentionCall, MultiheadAttention, attend, why_stock
from megawatt.patch import floor
from megawatt.patch.base import (
    Findings,
    ForwardPatch,
    Patch,
    each_module,
    has_own_forward,
    is_plain,
    patch_of,
    require_class_forward,
)
from megawatt.runtime.refusal import Refusal

_STOCK = Stock.of(nn.MultiheadAttention, "forward")
_FORWARDS = (nn.MultiheadAttention.forward, MultiheadAttention.forward)


class MultiheadPatch(ForwardPatch):
    pattern = "attention"
    module: nn.MultiheadAttention

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.floor = floor.Floor(module, replays=False)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        key = AttentionCall(*args, **kwargs).key
        if is_plain(key) and not self.precision and self.floor.applies(key, self.module.training):
            return self.fall_back(floor.REASON, *args, **kwargs)
        return self.compiled(*args, **kwargs)

    def compiled(self, *args: Any, **kwargs: Any) -> Any:
        call = AttentionCall(*args, **kwargs)
        reason = why_rebound(self.module) or why_stock(self.module, call, self.precision)
        if reason is None:
            return attend(self.module, call, self.precision), None
        self.note_fallback(reason)
        return self.stock(*args, **kwargs)

    def monitored(self, *args: Any, **kwargs: Any) -> Any:
        """Gives a trace of the user's code functions that the rules know, or has that module call this one."""
        if (tracer := active_tracer.value) is None or not any(patch.is_users for patch in tracer.scope):
            return self.stock(*args, **kwargs)
        call, module = AttentionCall(*args, **kwargs), self.module
        has_extras = module.bias_k is not None or module.add_zero_attn or module.in_proj_weight is None
        has_masks = call.key_padding_mask is not None or (call.attn_mask is not None) != call.is_causal
        is_simple = call.query is call.key is call.value and call.query.ndim == 3 and not call.need_weights
        if has_extras or has_masks or not is_simple or depends_on(_STOCK.why_rebound):
            raise Refusal("its nn.MultiheadAttention has a mask or other options, and is fused by itself")
        return _self_attention(module, call.query, call.is_causal), None


def _self_attention(module: nn.MultiheadAttention, x: Tensor, is_causal: bool) -> Tensor:
    x = x if module.batch_first else x.transpose(0, 1)
    parts = F.linear(x, module.in_proj_weight, module.in_proj_bias).chunk(3, -1)
    q, k, v = (part.unflatten(2, (module.num_heads, -1)).transpose(1, 2) for part in parts)
    heads = F.scaled_dot_product_attention(q, k, v, None, module.dropout * module.training, is_causal)
    out = F.linear(heads.transpose(1, 2).flatten(2), module.out_proj.weight, module.out_proj.bias)
    return out if module.batch_first else out.transpose(0, 1).contiguous()


class EncoderLayerPatch(ForwardPatch):
    """A patch that turns off the layer's native inference op, which skips its attention, wherever ours would run."""

    pattern = "attention"
    module: nn.TransformerEncoderLayer

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Any:
        layer = self.module
        masks = as_additive(src_mask, src.dtype), as_additive(src_key_padding_mask, src.dtype)
        native = layer.activation_relu_or_gelu
        if layer.training or not native or not self._ours_runs(src, *masks, is_causal):
            return self.stock(src, *masks, is_causal)
        layer.activation_relu_or_gelu = 0  # read only to choose the native op
        try:
            return self.stock(src, *masks, is_causal)
        finally:
            layer.activation_relu_or_gelu = native

    compiled = forward

    def _ours_runs(self, x: Tensor, mask: Tensor | None, padding: Tensor | None, is_causal: bool) -> bool:
        attention = self.module.self_attn
        if patch_of(attention, self.pattern) is None:
            return False
        call = AttentionCall(x, x, x, padding, need_weights=False, attn_mask=mask, is_causal=is_causal)
        reason = why_stock(attention, call, self.precision)
        if reason is not None:
            self.note_fallback(reason)
        return reason is None


class EncoderPatch(ForwardPatch):
    """A patch that lets an encoder's boolean masks reach our kernel as booleans."""

    pattern = "attention"
    module: nn.TransformerEncoder

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Any:
        # Any other layer might write into the floats, and the booleans would not show it.
        if all(is_stock_layer(layer) for layer in self.module.layers):
            mask, src_key_padding_mask = as_additive(mask, src.dtype), as_additive(src_key_padding_mask, src.dtype)
        return self.stock(src, mask, src_key_padding_mask, is_causal)

    compiled = forward


def why_rebound(attention: nn.Module) -> str | None:
    if type(attention).forward not in _FORWARDS:
        return "its class has a forward of its own"
    return None if torch.compiler.is_compiling() else _STOCK.why_rebound()


def find(root: nn.Module) -> Findings:
    return each_module(root, "attention", _match)


def _match(module: Any) -> Patch | None:
    if isinstance(module, nn.MultiheadAttention):
        if (reason := why_rebound(module)) is not None:
            raise Refusal(reason)
        require_class_forward(module)
        return MultiheadPatch(module)
    if _takes_layer(module):
        return EncoderLayerPatch(module, site=module.self_attn)
    if type(module).forward is nn.TransformerEncoder.forward and not has_own_forward(module):
        layers = list(module.layers)
        if layers and all(map(_takes_layer, layers)):
            return EncoderPatch(module, site=layers[0].self_attn)
    return None


def _takes_layer(layer: Any) -> bool:
    return is_stock_layer(layer) and not has_own_forward(layer) and not has_own_forward(layer.self_attn)


def is_stock_layer(layer: Any) -> bool:
    kind, stock = type(layer), nn.TransformerEncoderLayer
    same = all(getattr(kind, name, None) is getattr(stock, name) for name in ("forward", "_sa_block", "_ff_block"))
    return same and type(layer.self_attn).forward in _FORWARDS
