"""A Transformer block on our kernels. The module here and the patch of `optimize` share this forward."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megawatt.nn.masks import as_given
from megawatt.nn.multihead import AttentionCall, attend, why_stock
from megawatt.ops.matmul.engines import check_precision
from megawatt.ops.mlp.op import feed_forward
from megawatt.ops.norm.invertible import module_is_invertible
from megawatt.ops.norm.op import norm
from megawatt.ops.precision import matmul_dtype, result_dtype
from megawatt.runtime.replay.region import replayed

_ACTIVATIONS: dict[Any, str] = {F.relu: "relu", F.gelu: "gelu", F.silu: "silu", F.mish: "mish"}
_ACTIVATION_MODULES: dict[type, str] = {nn.ReLU: "relu", nn.GELU: "gelu", nn.SiLU: "silu", nn.Mish: "mish"}
PARTS = {"linear1": nn.Linear, "linear2": nn.Linear, "norm1": nn.LayerNorm, "norm2": nn.LayerNorm}
PARTS |= dict.fromkeys(("dropout", "dropout1", "dropout2"), nn.Dropout)


class TransformerBlock(nn.TransformerEncoderLayer):
    """PyTorch's TransformerEncoderLayer on our kernels.

    `is_causal=True` needs no mask, so with `norm_first=True` this is a decoder's block too.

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

        call = hinted = AttentionCall(src, src, src, src_key_padding_mask, False, src_mask, is_causal=is_causal)
        if maskless := is_causal and src_mask is None:
            length = src.shape[1 if src.ndim == 3 and self.self_attn.batch_first else 0]
            # With the hint, only the mask's shape is read.
            hinted = call._replace(attn_mask=src.new_empty((), dtype=torch.bool).expand(length, length))
        if why_stock(self.self_attn, hinted, self.precision) is None:
            return run_block(self, hinted, self.precision, calls_attention=False)
        if maskless:
            call = call._replace(attn_mask=src.new_ones((length, length), dtype=torch.bool).triu(1))
        return run_block(self, call, self.precision, calls_attention=True)


def activation_name(activation: Any) -> str | None:
    if not isinstance(activation, nn.Module):
        return _ACTIVATIONS.get(activation)
    name = _ACTIVATION_MODULES.get(type(activation))
    return "gelu_tanh" if name == "gelu" and activation.approximate == "tanh" else name


def has_stock_parts(layer: nn.TransformerEncoderLayer) -> bool:
    known = all(type(getattr(layer, name)) is kind for name, kind in PARTS.items())
    return known and activation_name(layer.activation) is not None


def run_block(layer: Any, call: AttentionCall, precision: str | None, *, calls_attention: bool) -> Tensor:
    """Runs a layer that `has_stock_parts`. `call` is its attention's call, on the layer's input.

    Unless the attention module must be called, all the code is ours, and the block becomes one pair of launch plans.
    """
    x, attention = call.query, layer.self_attn
    dtype = result_dtype("layer_norm", torch.promote_types(matmul_dtype(x), x.dtype), x)
    invertible = not layer.norm_first and module_is_invertible(layer.norm1, dtype)
    if calls_attention or torch.compiler.is_compiling():
        return _block(layer, call, precision, invertible, calls_attention)

    def on_tensors(x: Tensor, mask: Tensor | None, padding: Tensor | None, *parameters: Tensor | None) -> list[Tensor]:
        own = call._replace(query=x, key=x, value=x, attn_mask=mask, key_padding_mask=padding)
        return [_block(_with_parameters(layer, dict(zip(names, parameters, strict=True))), own, precision, invertible)]

    owners = attention, attention.out_proj, layer.linear1, layer.linear2, layer.norm1, layer.norm2
    names = [(owner, name) for owner in owners for name in owner._parameters]
    settings = (
        *(name for _, name in names), precision, invertible, bool(call.is_causal), layer.norm_first,
        activation_name(layer.activation), layer.norm1.eps, layer.norm2.eps,
        *map(rate_of, (layer.dropout, layer.dropout1, layer.dropout2)), attention.training and attention.dropout,
        attention.head_dim, attention.batch_first, attention.add_zero_attn,
    )  # fmt: skip
    masks = map(as_given, (call.attn_mask, call.key_padding_mask))
    out = replayed(on_tensors, settings, (x, *masks, *(owner._parameters[name] for owner, name in names)))
    return _block(layer, call, precision, invertible) if out is None else out[0]


def _with_parameters(module: Any, parameters: Mapping[tuple[nn.Module, str], Tensor | None]) -> Any:
    """Returns a shallow copy of the module and its children, with the given parameters in place of their own."""
    clone = object.__new__(type(module))
    vars(clone).update(
        vars(module),
        _parameters={name: parameters.get((module, name), own) for name, own in module._parameters.items()},
        _modules={name: child and _with_parameters(child, parameters) for name, child in module._modules.items()},
    )
    return clone


def _block(
    layer: Any, call: AttentionCall, precision: str | None, invertible: bool, calls_attention: bool = False
) -> Tensor:
    def attention(x: Tensor) -> Any:
        own = call._replace(query=x, key=x, value=x)
        if not calls_attention:
            return attend(layer.self_attn, own, precision)
        masks = {"attn_mask": own.attn_mask, "key_padding_mask": own.key_padding_mask, "is_causal": own.is_causal}
        return layer.self_attn(x, x, x, need_weights=False, **masks)[0]

    def mlp(x: Tensor, residual: Tensor | None = None) -> Tensor:
        first, last = ((linear.weight, linear.bias) for linear in (layer.linear1, layer.linear2))
        activation = activation_name(layer.activation)
        return feed_forward(x, first, None, last, activation, rate_of(layer.dropout), residual, precision)

    def add_norm(
        module: Any, x: Tensor, residual: Tensor | None, dropout: float, invertible: bool = False
    ) -> tuple[Tensor, Tensor]:
        return norm(
            x, residual, module.weight, module.bias, center=True, eps=module.eps, dropout=dropout, fork=True,
            known_invertible=invertible, recompute_output=True, precision=precision,
        )  # fmt: skip

    x, rate = call.query, rate_of(layer.dropout2)
    if layer.norm_first:
        normed, x = add_norm(layer.norm1, x, None, 0.0)
        normed, x = add_norm(layer.norm2, attention(normed), x, rate_of(layer.dropout1))
        return x + F.dropout(mlp(normed), rate) if rate else mlp(normed, x)
    x = add_norm(layer.norm1, attention(x), x, rate_of(layer.dropout1), invertible)[0]
    # The caller may write into this output, so the backward cannot work from it.
    return add_norm(layer.norm2, mlp(x), x, rate)[0]


def rate_of(dropout: nn.Dropout) -> float:
    return float(dropout.p) if dropout.training else 0.0
