"""The list of stages that a reading of a model fills, and what the readers of its parts share."""

from typing import Any, Literal, NamedTuple

from megawatt.engines.decode.megakernel.stages import (
    AddStage,
    AttentionStage,
    Buffer,
    GemvStage,
    Input,
    Matrix,
    RopeTables,
    Stage,
)
from megawatt.patch.integrations.transformers.decoding.reader.matrices import matrix_of, shape_of
from megawatt.patch.integrations.transformers.decoding.reader.probes import PartProbes
from megawatt.patch.integrations.transformers.decoding.reader.small_sizes import HIDDEN
from megawatt.runtime.refusal import Refusal


class LayerVariant(NamedTuple):
    """The choices that only a layer's code shows. The proof finds them by trying each variant on the small copy."""

    rope_pairs: Literal["halves", "neighbours"] | None = None
    is_parallel: bool = False  # the MLP reads the layer's input
    router_normalizes: bool = True
    router_sigmoid: bool = False


class StageBuilder:
    def __init__(self, config: Any, probes: PartProbes, ropes: dict[str, RopeTables]) -> None:
        self.config, self.probes, self.ropes = config, probes, ropes
        self.stages: list[Stage] = []
        self.shared_keys: dict[str, AttentionStage] = {}  # by layer type
        self.layer_inputs: list[Buffer] = []  # Gemma 4's, for each layer

    def emit(self, stage: Stage) -> Buffer:
        self.stages.append(stage)
        return stage.out

    def normed(self, hidden: Buffer, norm: Any) -> Input:
        """Returns a buffer of the model's hidden size, after a norm if that is not None."""
        return Input(hidden, None if norm is None else self.probes.norm(norm, HIDDEN))

    def gemv(self, source: Input, layer: Any, **fields: Any) -> Buffer:
        matrix = layer if isinstance(layer, Matrix) else matrix_of(layer)
        rows, cols = shape_of(matrix)
        if cols != source.buffer.width:
            raise Refusal(f"a layer with {cols} inputs follows one with {source.buffer.width} outputs")
        return self.emit(GemvStage(out=Buffer(rows), input=source, matrix=matrix, **fields))

    def add(self, source: Input, residual: Buffer | None = None, **fields: Any) -> Buffer:
        return self.emit(AddStage(out=Buffer(source.buffer.width), input=source, residual=residual, **fields))
