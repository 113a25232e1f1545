"""Reads what comes before the layers and after them: the embeddings, and the head."""

from typing import Any

from torch import Tensor, nn

from megawatt.engines.decode.megakernel.stages import Buffer, EmbedStage, Input
from megawatt.patch.base import is_plain
from megawatt.patch.integrations.transformers.decoding.reader.builder import StageBuilder
from megawatt.patch.integrations.transformers.decoding.reader.matrices import matrix_of
from megawatt.patch.integrations.transformers.decoding.reader.parts import ModelParts, find
from megawatt.runtime.refusal import Refusal


def read_embedding(builder: StageBuilder, parts: ModelParts) -> Buffer:
    table, positions = _table_of(parts.embedding), parts.position_embedding
    scale = _scale_of(parts.embedding) * getattr(parts.body, "embedding_multiplier", 1.0)
    position_table = None if positions is None else _table_of(positions)
    hidden = builder.emit(
        EmbedStage(
            out=Buffer(table.shape[1]), table=table, scale=scale, position_table=position_table, **_placeholders(parts)
        )
    )
    if hasattr(parts.body, "embed_tokens_per_layer"):
        _read_layer_inputs(builder, parts, hidden)
    return hidden


def read_head(builder: StageBuilder, parts: ModelParts, hidden: Buffer) -> Buffer:
    scale = getattr(parts.root, "logit_scale", 1.0) / (find(builder.config, "logits_scaling") or 1.0)
    softcap = find(builder.config, "final_logit_softcapping")
    logits = builder.gemv(builder.normed(hidden, parts.final_norm), parts.head, scale=scale, softcap=softcap)
    if any(isinstance(stage, EmbedStage) and len(stage.table) < logits.width for stage in builder.stages):
        raise Refusal("its head has tokens that its embedding has not")
    return logits


def _placeholders(parts: ModelParts) -> dict[str, Any]:
    """Returns the tokens of images and sound, which Gemma 4 embeds as padding."""
    config = parts.root.config
    if not hasattr(config, "audio_token_id"):
        return {}
    tokens = (find(config, f"{kind}_token_id") for kind in ("image", "video", "audio"))
    return {"placeholders": tuple(each for each in tokens if each is not None), "padding": parts.config.pad_token_id}


def _table_of(embedding: nn.Embedding) -> Tensor:
    if embedding.max_norm is not None or not is_plain(embedding.weight):
        raise Refusal("an embedding is renormalised, sharded or quantised")
    return embedding.weight


def _scale_of(embedding: Any) -> float:
    scale = getattr(embedding, "embed_scale", 1.0)
    # Gemma rounds it to the weights' dtype, and was trained so.
    return float(scale.to(embedding.weight.dtype) if isinstance(scale, Tensor) else scale)


def _read_layer_inputs(builder: StageBuilder, parts: ModelParts, hidden: Buffer) -> None:
    """Reads Gemma 4's input for each layer: an embedding of its own, plus a projection of the main one."""
    body, count = parts.body, len(parts.layers)
    width, embedding, source = body.hidden_size_per_layer_input, body.embed_tokens_per_layer, Input(hidden)
    spans = [slice(at * width, (at + 1) * width) for at in range(count)]
    table, scale = _table_of(embedding).detach(), _scale_of(embedding)
    embedded = [
        builder.emit(EmbedStage(out=Buffer(width), table=table[:, span], scale=scale, **_placeholders(parts)))
        for span in spans
    ]
    matrix, scale = matrix_of(body.per_layer_model_projection), body.per_layer_model_projection_scale
    if matrix.adapter is not None and matrix.adapter.dropout:
        raise Refusal("the projection of its per-layer inputs has an adapter with dropout")  # one mask for all layers
    projected = [builder.gemv(source, matrix._replace(rows=span), scale=scale) for span in spans]
    norm = builder.probes.norm(body.per_layer_projection_norm, width)
    builder.layer_inputs = [
        builder.add(Input(each, norm), residual, scale=body.per_layer_input_scale)
        for each, residual in zip(projected, embedded, strict=True)
    ]
