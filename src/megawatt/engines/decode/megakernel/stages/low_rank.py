"""An adapter's first factor. A pass makes these stages, from the adapters of the GEMVs."""

from dataclasses import dataclass

from torch import Tensor

from megawatt.engines.decode.megakernel.lowering import FLOATS, Fields, Lowering, require
from megawatt.engines.decode.megakernel.stages.base import Input, Stage, TwinRun
from megawatt.engines.decode.megakernel.stages.matrix import LoraFactors

_MAX_RANK = 128


@dataclass(frozen=True, eq=False, kw_only=True)
class LowRankStage(Stage):
    """Its output is in fp32, so `out` is twice as wide as the rank."""

    input: Input
    adapter: LoraFactors

    def twin(self, run: TwinRun) -> Tensor:
        return self.adapter.project(self.input.read(run))

    def lower(self, lowering: Lowering) -> Fields:
        a, _, scale, dropout, _ = self.adapter
        require(len(a) <= _MAX_RANK, f"it takes adapters of a rank up to {_MAX_RANK}")
        lowering.has_dropout |= dropout > 0
        return {
            "first_block": lowering.first_block(len(a)),
            "out": lowering.output(self.out),
            "input": self.input.lower(lowering),
            "rank": len(a),
            "a": lowering.tensor(a, *FLOATS, align=16),
            "scale": lowering.real(scale),
            "dropout": lowering.real(dropout) if dropout else None,
        }
