"""The kinds of stage. Each has a class with its PyTorch twin, and a struct in the header of the same name."""

from megawatt.engines.decode.megakernel.stages.add import AddStage
from megawatt.engines.decode.megakernel.stages.attention import AttentionStage, HeadNorm, RopeTables
from megawatt.engines.decode.megakernel.stages.base import Buffer, Heads, Input, Norm, Stage
from megawatt.engines.decode.megakernel.stages.delta_rule import DeltaRuleStage
from megawatt.engines.decode.megakernel.stages.embed import EmbedStage
from megawatt.engines.decode.megakernel.stages.experts import ExpertsStage, Router
from megawatt.engines.decode.megakernel.stages.gemv import GemvStage
from megawatt.engines.decode.megakernel.stages.matrix import LoraFactors, Matrix, Nonlinearity

__all__ = [
    "AddStage", "AttentionStage", "Buffer", "DeltaRuleStage", "EmbedStage", "ExpertsStage", "GemvStage", "HeadNorm",
    "Heads", "Input", "LoraFactors", "Matrix", "Nonlinearity", "Norm", "RopeTables", "Router", "Stage",
]  # fmt: skip
