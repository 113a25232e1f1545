"""Reads a decoder layer: its two branches, with their norms and residual connections."""

import dataclasses
import itertools
from typing import Any

from megawatt.engines.decode.megakernel.stages import AddStage, Buffer, Input
from megawatt.patch.integrations.transformers.decoding.reader.attention import read_attention
from megawatt.patch.integrations.transformers.decoding.reader.builder import LayerVariant, StageBuilder
from megawatt.patch.integrations.transformers.decoding.reader.delta_rule import read_delta_rule
from megawatt.patch.integrations.transformers.decoding.reader.feed_forward import (
    read_feed_forward,
    read_mlp_beside_experts,
    read_mlp_inner,
)
from megawatt.patch.integrations.transformers.decoding.reader.parts import OUT_PROJECTIONS, LayerParts, find, require
from megawatt.runtime.refusal import Refusal


def variants_of(builder: StageBuilder, parts: LayerParts) -> list[LayerVariant]:
    """Returns the variants that a layer with these parts may be, the most common first."""
    has_rope = parts.layer_type in builder.ropes and not parts.is_recurrent
    pairs: Any = ("halves", "neighbours", None) if has_rope else (None,)
    is_plain = parts.moe is None and parts.after_mixer is None and parts.after_mlp is None
    routers = itertools.product((False, True), (True, False)) if parts.moe else [(False, True)]
    choices = itertools.product(routers, (False, True) if is_plain else (False,), pairs)
    return [
        LayerVariant(each, is_parallel, normalizes, sigmoid) for (sigmoid, normalizes), is_parallel, each in choices
    ]


def read_layer(builder: StageBuilder, parts: LayerParts, variant: LayerVariant, index: int, hidden: Buffer) -> Buffer:
    layer, source = parts.module, builder.normed(hidden, parts.before_mixer)
    scale, out_projection = float(getattr(layer, "residual_multiplier", 1.0)), require(parts.mixer, *OUT_PROJECTIONS)
    mixer = (
        read_delta_rule(builder, parts.mixer, source)
        if parts.is_recurrent
        else read_attention(builder, parts, variant, source)
    )
    if variant.is_parallel:
        assert parts.mlp is not None
        source = source if parts.before_mlp is None else builder.normed(hidden, parts.before_mlp)
        inner, mixed = read_mlp_inner(builder, parts.mlp, source), builder.emit(mixer)
        hidden = builder.gemv(Input(inner), parts.mlp.down, scale=scale, residual=hidden)
        return builder.gemv(Input(mixed), out_projection, scale=scale, residual=hidden)
    hidden = _project_back(builder, builder.emit(mixer), out_projection, parts.after_mixer, hidden, scale)
    hidden = _feed_forward(builder, parts, variant, hidden, scale)
    if builder.layer_inputs:
        activation, times = builder.probes.activation(layer.act_fn), builder.layer_inputs[index]
        gated = builder.gemv(Input(hidden), layer.per_layer_input_gate, nonlinearity=activation, times=times)
        hidden = _project_back(builder, gated, layer.per_layer_projection, layer.post_per_layer_input_norm, hidden)
    if (factor := find(layer, "layer_scalar")) is not None:
        if not isinstance(last := builder.stages[-1], AddStage) or factor.numel() != 1:
            raise Refusal("its layer_scalar is not one number that follows a norm")
        builder.stages[-1] = dataclasses.replace(last, factor=factor)
    return hidden


def _project_back(
    builder: StageBuilder, inner: Buffer, projection: Any, norm: Any, residual: Buffer, scale: float = 1.0
) -> Buffer:
    if norm is None:
        return builder.gemv(Input(inner), projection, scale=scale, residual=residual)
    return builder.add(builder.normed(builder.gemv(Input(inner), projection), norm), residual)


def _feed_forward(
    builder: StageBuilder, parts: LayerParts, variant: LayerVariant, hidden: Buffer, scale: float
) -> Buffer:
    source = builder.normed(hidden, parts.before_mlp)
    if parts.after_mlp is None:
        return read_feed_forward(builder, parts, variant, source, hidden, scale)
    if parts.moe is not None and parts.moe.block is parts.module:
        out = read_mlp_beside_experts(builder, parts, variant, hidden)
    else:
        out = read_feed_forward(builder, parts, variant, source, None, 1.0)
    return builder.add(builder.normed(out, parts.after_mlp), hidden)
