"""The megakernel's prefill, on our ops. A short prompt is host-bound, so each layer is one launch plan."""

from typing import Any

import torch
from torch import Tensor

from megawatt.engines.decode.cache import KVCache
from megawatt.engines.decode.network import Network
from megawatt.ops import add_rms_norm, linear, qkv, rms_norm, rope
from megawatt.ops.attention.op import attention_with_spans
from megawatt.ops.mlp.op import feed_forward
from megawatt.runtime.backends import within_an_op
from megawatt.runtime.replay.cache import planned


def prefill(network: Network, cache: KVCache, prompt: Tensor, rope_tables: list[Tensor]) -> Tensor:
    """Fills the KV cache, and returns the last token's fp32 logits. `rope_tables` are cos and sin, by position."""
    slots, starts = torch.arange(prompt.shape[1], device=prompt.device), cache.starts[:, None]
    cos, sin = (table[(slots - starts).clamp(min=0)] for table in rope_tables)
    spans = {
        window: torch.stack((torch.maximum(slots + 1 - window, starts), torch.maximum(slots + 1, starts)), 1).int()
        for window in {layer.window for layer in network.layers}
    }
    settings = network.head_dim, network.eps, network.scale, network.activation
    hidden = network.embedding[prompt]
    residual = torch.zeros_like(hidden)
    with within_an_op.set_to(True), torch.autocast(prompt.device.type, enabled=False):
        for index, layer in enumerate(network.layers):
            weights = *layer.norms, *(x for matrix in layer.matrices for x in matrix)
            hidden, residual, keys, values = _layer(hidden, residual, cos, sin, spans[layer.window], settings, *weights)
            cache.fill(index, keys, values)
        last = add_rms_norm(hidden[:, -1], residual[:, -1], network.norm, eps=network.eps)[0]
        return linear(last, *network.lm_head).float()


@planned
def _layer(
    hidden: Tensor,
    residual: Tensor,
    cos: Tensor,
    sin: Tensor,
    spans: Tensor,
    settings: tuple[int, float, float, str],
    *weights: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the MLP's output, the residual that it is yet to be added to, and the layer's keys and values.

    `weights` is flat, as a launch plan needs: the four norms, then each linear layer's weight and bias.
    """
    (head_dim, eps, scale, activation), (attention_norm, mlp_norm, q_norm, k_norm) = settings, weights[:4]
    (wq, bq), (wk, bk), (wv, bv), out, gate, up, down = zip(weights[4::2], weights[5::2], strict=True)
    x, residual = add_rms_norm(hidden, residual, attention_norm, eps=eps)
    q, k, v = (each.unflatten(2, (-1, head_dim)) for each in qkv(x, wq, wk, wv, bq, bk, bv))
    if q_norm is not None:
        q, k = rms_norm(q, q_norm, eps=eps), rms_norm(k, k_norm, eps=eps)
    q, k, v = *rope(q.transpose(1, 2), k.transpose(1, 2), cos, sin), v.transpose(1, 2)
    attended = attention_with_spans(q, k, v, spans, scale=scale).transpose(1, 2).flatten(2)
    x, residual = add_rms_norm(linear(attended, *out), residual, mlp_norm, eps=eps)
    return feed_forward(x, gate, up, down, activation), residual, k, v
