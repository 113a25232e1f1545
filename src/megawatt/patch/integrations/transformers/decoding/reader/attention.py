"""Reads an attention module, up to its output projection."""

import dataclasses
import inspect
from typing import Any

from megawatt.engines.decode.megakernel.stages import AttentionStage, Buffer, HeadNorm, Heads, Input
from megawatt.patch.integrations.transformers.decoding.reader.builder import LayerVariant, StageBuilder
from megawatt.patch.integrations.transformers.decoding.reader.matrices import matrix_of, shape_of
from megawatt.patch.integrations.transformers.decoding.reader.parts import (
    OUT_PROJECTIONS,
    SLIDING,
    LayerParts,
    find,
    require,
)
from megawatt.runtime.refusal import Refusal


def read_attention(builder: StageBuilder, parts: LayerParts, variant: LayerVariant, source: Input) -> AttentionStage:
    """Emits the projections, and returns the stage that follows them."""
    module = parts.mixer
    window = builder.config.sliding_window if parts.layer_type == SLIDING else None
    _check_supported(module, builder.config, window)
    width = require(module, "head_dim", "head_size")
    heads = shape_of(matrix_of(require(module, *OUT_PROJECTIONS)))[1] // width
    q, k, v, gate = _project(builder, module, source, heads, width)
    rope = builder.ropes[parts.layer_type] if variant.rope_pairs else None
    fields: dict[str, Any] = {
        "out": Buffer(heads * width),
        "q": _normed(builder, q, find(module, "q_norm", "q_layernorm")),
        "scale": float(module.scaling),
        "rope": rope._replace(interleaved=True) if rope and variant.rope_pairs == "neighbours" else rope,
        "window": window,
        "softcap": find(module, "attn_logit_softcapping"),
        "sinks": find(module, "sinks"),
        "gate": gate,
    }
    if k is None or v is None:
        return dataclasses.replace(builder.shared_keys[parts.layer_type], appends=False, **fields)
    keys = _normed(builder, k, find(module, "k_norm", "k_layernorm"))
    values = _normed(builder, v, find(module, "v_norm"))
    stage = AttentionStage(layer=module.layer_idx, k=keys, v=values, **fields)
    if getattr(module, "store_full_length_kv", False):
        builder.shared_keys[parts.layer_type] = stage
    return stage


def _check_supported(module: Any, config: Any, window: int | None) -> None:
    """Refuses what the proof cannot see, since it runs eager attention without a cache."""
    if not getattr(module, "is_causal", True):
        raise Refusal("its attention is not causal")
    if "get_seq_length" in inspect.unwrap(type(module).forward).__code__.co_names:
        raise Refusal("its attention depends on the length of its cache")
    if "flash" in config._attn_implementation and (getattr(module, "sliding_window", window) or None) != window:
        raise Refusal("its attention has another window than its config")


def _project(
    builder: StageBuilder, module: Any, source: Input, heads: int, width: int
) -> tuple[Heads, Heads | None, Heads | None, Heads | None]:
    """Returns q, k, v and the output's gate. A layer that shares an earlier one's keys has no k and v."""

    def project(layer: Any) -> Heads:
        out = builder.gemv(source, layer, clip=find(builder.config, "clip_qkv"))
        return Heads(out, out.width // width, width)

    if (fused := find(module, "query_key_value")) is not None:  # q, k and v of one head after another
        out = project(fused).buffer
        q, k, v = (Heads(out, heads, width, at * width, 3 * width) for at in range(3))
        return q, k, v, None
    if (fused := find(module, "qkv_proj", "c_attn")) is not None:
        out = project(fused).buffer
        kv_heads = (out.width // width - heads) // 2
        k, v = (Heads(out, kv_heads, width, (heads + at * kv_heads) * width) for at in range(2))
        return Heads(out, heads, width), k, v, None
    q, gate = project(require(module, "q_proj")), None
    if q.heads == 2 * heads:
        q, gate = (Heads(q.buffer, heads, width, at * width, 2 * width) for at in range(2))
    if getattr(module, "is_kv_shared_layer", False):
        return q, None, None, gate
    k = project(require(module, "k_proj"))
    return q, k, k if module.v_proj is None else project(module.v_proj), gate


def _normed(builder: StageBuilder, heads: Heads, module: Any) -> HeadNorm:
    if module is None:
        return HeadNorm(heads)
    weight = getattr(module, "weight", None)
    if heads.heads > 1 and weight is not None and weight.shape == (heads.buffer.width,):
        out = builder.add(Input(heads.buffer, builder.probes.norm(module, heads.buffer.width)))
        return HeadNorm(heads._replace(buffer=out))
    norm = builder.probes.norm(module, heads.width)
    if norm.centers or norm.bias is not None:
        raise Refusal("its heads have a LayerNorm, and the stage has only an RMSNorm")
    return HeadNorm(heads, norm)
