"""A `Network` over a whole prompt, on our ops. A short prompt waits for the host, so a layer is one launch plan."""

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


def prefill(network: Network, cache: KVCache, prompt: Tensor, rotations: list[Tensor]) -> Tensor:
    """Fills the cache, and returns the last token's fp32 logits. `rotations` are cos and sin, by position."""
    places, starts = torch.arange(prompt.shape[1], device=prompt.device), cache.starts[:, None]
    cos, sin = (table[(places - starts).clamp(min=0)] for table in rotations)
    spans = {
        window: torch.stack((torch.maximum(places + 1 - window, starts), torch.maximum(places + 1, starts)), 1).int()
        for window in {layer.window for layer in network.layers}
    }
    settings = network.head_size, network.eps, network.scale, network.activation
    change = network.embedding[prompt]
    stream = torch.zeros_like(change)
    with within_an_op(), torch.autocast(prompt.device.type, enabled=False):
        for index, layer in enumerate(network.layers):
            weights = *layer.norms, *(x for matrix in layer.matrices for x in matrix)
            change, stream, keys, values = _layer(change, stream, cos, sin, spans[layer.window], settings, *weights)
            cache.fill(index, keys, values)
        last = add_rms_norm(change[:, -1], stream[:, -1], network.norm, eps=network.eps)[0]
        return linear(last, *network.head).float()


@planned
def _layer(
    change: Tensor, stream: Tensor, cos: Tensor, sin: Tensor, spans: Tensor, settings: Any, *weights: Any
) -> Any:
    (head_size, eps, scale, activation), (attention_norm, mlp_norm, q_norm, k_norm) = settings, weights[:4]
    wq, wk, wv, out, gate, up, down = zip(weights[4::2], weights[5::2], strict=True)
    x, stream = add_rms_norm(change, stream, attention_norm, eps=eps)
    q, k, v = (each.unflatten(2, (-1, head_size)) for each in qkv(x, wq[0], wk[0], wv[0], wq[1], wk[1], wv[1]))
    if q_norm is not None:
        q, k = rms_norm(q, q_norm, eps=eps), rms_norm(k, k_norm, eps=eps)
    q, k, v = *rope(q.transpose(1, 2), k.transpose(1, 2), cos, sin), v.transpose(1, 2)
    attended = attention_with_spans(q, k, v, spans, scale=scale).transpose(1, 2).flatten(2)
    x, stream = add_rms_norm(linear(attended, *out), stream, mlp_norm, eps=eps)
    return feed_forward(x, gate, up, down, activation), stream, k, v
