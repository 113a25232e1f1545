"""A Transformer block on our kernels. The module here and the patch of `optimize` share this forward."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megawatt.nn.multihead import Call, attend, why_stock
from megawatt.ops.matmul.engines import check_precision
from megawatt.ops.mlp.op import feed_forward
from megawatt.ops.norm.invertible import vetted
from megawatt.ops.norm.op import norm
from megawatt.ops.precision import result_dtype

_ACTIVATIONS: dict[Any, str] = {F.relu: "relu", F.gelu: "gelu", F.silu: "silu", F.mish: "mish"}
_ACTIVATION_MODULES: dict[type, str] = {nn.ReLU: "relu", nn.GELU: "gelu", nn.SiLU: "silu", nn.Mish: "mish"}
PARTS = {"linear1": nn.Linear, "linear2": nn.Linear, "norm1": nn.LayerNorm, "norm2": nn.LayerNorm}
PARTS |= dict.fromkeys(("dropout", "dropout1", "dropout2"), nn.Dropout)


class TransformerBlock(nn.TransformerEncoderLayer):
    """`is_causal=True` needs no mask, so with `norm_first=True` this is a decoder's block too.

    It reads its parts' weights and does not call them, as MultiheadAttention does with its own.
    """

    def __init__(self, *args: Any, precision: str | None = None, **kwargs: Any) -> None:
        check_precision(precision)
        super().__init__(*args, **kwargs)
        if activation_name(self.activation) is None:
            raise ValueError(f"activation must be a ReLU, GELU, SiLU or Mish, got {self.activation!r}")
        self.precision = precision

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        if src.is_nested or not has_stock_parts(self):
            return super().forward(src, src_mask, src_key_padding_mask, is_causal)

        def attention(x: Tensor) -> Tensor:
            call = Call(x, x, x, src_key_padding_mask, False, src_mask, is_causal=is_causal)
            if is_causal and src_mask is None:
                length = x.shape[1 if x.ndim == 3 and self.self_attn.batch_first else 0]
                # With the hint, only the mask's shape is read.
                call = call._replace(attn_mask=x.new_empty((), dtype=torch.bool).expand(length, length))
            if why_stock(self.self_attn, call, self.precision) is None:
                return attend(self.self_attn, call, self.precision)
            if is_causal and src_mask is None:
                call = call._replace(attn_mask=x.new_ones((length, length), dtype=torch.bool).triu(1))
            out: Tensor = self.self_attn(*call)[0]
            return out

        return run_block(self, src, attention, self.precision)


def activation_name(activation: Any) -> str | None:
    if not isinstance(activation, nn.Module):
        return _ACTIVATIONS.get(activation)
    name = _ACTIVATION_MODULES.get(type(activation))
    return "gelu_tanh" if name == "gelu" and activation.approximate == "tanh" else name


def has_stock_parts(layer: nn.TransformerEncoderLayer) -> bool:
    known = all(type(getattr(layer, name)) is kind for name, kind in PARTS.items())
    return known and activation_name(layer.activation) is not None


def run_block(layer: Any, x: Tensor, attention: Callable[[Tensor], Tensor], precision: str | None) -> Tensor:
    """For a layer that `has_stock_parts`."""

    def mlp(x: Tensor, residual: Tensor | None = None) -> Tensor:
        first, last = ((linear.weight, linear.bias) for linear in (layer.linear1, layer.linear2))
        activation = activation_name(layer.activation)
        return feed_forward(x, first, None, last, activation, rate_of(layer.dropout), residual, precision)

    def add_norm(
        module: Any, x: Tensor, residual: Tensor | None, dropout: float, invertible: bool = False
    ) -> tuple[Tensor, Tensor]:
        dtype = result_dtype("layer_norm", torch.promote_types(x.dtype, (x if residual is None else residual).dtype), x)
        return norm(
            x, residual, module.weight, module.bias, center=True, eps=module.eps, dropout=dropout, fork=True,
            vetted=invertible and vetted(module, dtype), remade=True, precision=precision,
        )  # fmt: skip

    rate = rate_of(layer.dropout2)
    if layer.norm_first:
        normed, x = add_norm(layer.norm1, x, None, 0.0)
        normed, x = add_norm(layer.norm2, attention(normed), x, rate_of(layer.dropout1))
        return x + F.dropout(mlp(normed), rate) if rate else mlp(normed, x)
    x = add_norm(layer.norm1, attention(x), x, rate_of(layer.dropout1), invertible=True)[0]
    # The caller may write into this output, so the backward cannot work from it.
    return add_norm(layer.norm2, mlp(x), x, rate)[0]


def rate_of(dropout: nn.Dropout) -> float:
    return float(dropout.p) if dropout.training else 0.0
