"""A norm and a residual connection that follow a GEMV, and so cannot be its epilogue."""

from dataclasses import dataclass

from torch import Tensor

from megawatt.engines.decode.megakernel.lowering import FLOATS, Fields, Lowering
from megawatt.engines.decode.megakernel.stages.base import Buffer, Input, Stage, TwinRun


@dataclass(frozen=True, eq=False, kw_only=True)
class AddStage(Stage):
    """Computes `(input + residual) * scale * factor`."""

    input: Input
    residual: Buffer | None = None
    scale: float = 1.0
    factor: Tensor | None = None  # one number

    def twin(self, run: TwinRun) -> Tensor:
        x = self.input.read(run)
        x = (x if self.residual is None else x + run.values[self.residual]) * self.scale
        return x if self.factor is None else x * self.factor.to(x)

    def lower(self, lowering: Lowering) -> Fields:
        lowering.at_least(whole_width=self.out.width)
        return {
            "first_block": lowering.first_block(0),
            "out": lowering.output(self.out),
            "input": self.input.lower(lowering),
            "residual": lowering.buffer(self.residual),
            "factor": lowering.tensor(self.factor, *FLOATS),
            "scale": float(self.scale),
        }
