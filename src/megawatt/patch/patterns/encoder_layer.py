"""torch.nn.TransformerEncoderLayer as a block. Its forward asks too much of its input to be traced."""

from typing import Any

from torch import Tensor, nn

from megawatt.graph.origin import Stock
from megawatt.nn.block import PARTS, has_stock_parts, run_block
from megawatt.nn.masks import as_additive
from megawatt.nn.multihead import AttentionCall, why_stock
from megawatt.patch import floor
from megawatt.patch.base import ForwardPatch, Patch, has_own_forward, is_plain, patch_of, why_not_bypassed
from megawatt.patch.patterns.fp8 import takes
from megawatt.patch.patterns.multihead import is_stock_layer, why_rebound
from megawatt.runtime.device import why_no_kernel
from megawatt.runtime.forcing import forced_backend
from megawatt.runtime.modes import checkpoint_choices

_STOCK = [Stock.of(nn.TransformerEncoderLayer, name) for name in ("forward", "_sa_block", "_ff_block")]
_STOCK += [
    Stock.of(kind, "forward") for kind in (nn.Linear, nn.LayerNorm, nn.Dropout, nn.ReLU, nn.GELU, nn.SiLU, nn.Mish)
]


class EncoderBlockPatch(ForwardPatch):
    pattern = "block"
    module: nn.TransformerEncoderLayer

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.floor = floor.Floor(module, replays=True)

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Any:
        if is_plain(src) and not self.precision and self.floor.applies(src, self.module.training):
            return self.fall_back(floor.REASON, src, src_mask, src_key_padding_mask, is_causal)
        if (reason := self._why_stock(src)) is not None:
            self.note_fallback(reason)
            return self.stock(src, src_mask, src_key_padding_mask, is_causal)
        mask, padding = as_additive(src_mask, src.dtype), as_additive(src_key_padding_mask, src.dtype)
        call, attention = AttentionCall(src, src, src, padding, False, mask, is_causal=is_causal), self.module.self_attn
        ours = patch_of(attention, "attention") and not (_why_called(attention) or why_rebound(attention))
        bypasses = ours and why_stock(attention, call, self.precision) is None
        return run_block(self.module, call, self.precision, calls_attention=not bypasses)

    def _why_stock(self, x: Any) -> str | None:
        layer = self.module
        if not is_plain(x) or x.ndim not in (2, 3) or x.shape[-1] != layer.self_attn.embed_dim:
            return "its input was nested, or not a plain tensor of its width"
        if forced_backend("mlp") is None and self.precision is None:
            if (reason := why_no_kernel(x)) is not None:
                return reason
            if x.is_cuda and x.itemsize == 4 and not layer.training:
                return "PyTorch's native op is faster for inference in fp32"
        if not (has_stock_parts(layer) and is_stock_layer(layer)):
            return "a part or its class has been replaced"
        for name in (*PARTS, "activation"):
            if isinstance(part := getattr(layer, name), nn.Module) and (state := _why_called(part)):
                return f"its part {name} is {state}"
        if (reason := next(filter(None, map(Stock.why_rebound, _STOCK)), None)) is not None:
            return reason
        norms = layer.norm1, layer.norm2
        norms_plain = all(each is None or is_plain(each) for norm in norms for each in norm._parameters.values())
        if not (norms_plain and takes(layer.linear1, x) and is_plain(layer.linear2.weight)):
            return "its weights are not plain tensors beside its input"
        return None


def _why_called(part: nn.Module) -> str | None:
    reason, (taken, _) = why_not_bypassed(part), checkpoint_choices()
    return reason if taken is None else taken.setdefault(part, reason)  # a hook may have come or gone since the forward


def match(module: Any) -> Patch | None:
    return EncoderBlockPatch(module) if is_stock_layer(module) and not has_own_forward(module) else None
