"""A linear layer, with all that follows it element by element."""

from dataclasses import dataclass, field

from torch import Tensor

from megawatt.engines.decode.megakernel.lowering import Fields, Lowering
from megawatt.engines.decode.megakernel.stages.base import Buffer, Input, Stage, TwinRun
from megawatt.engines.decode.megakernel.stages.matrix import Matrix, Nonlinearity, lower_matrices
from megawatt.runtime.arithmetic import ceil_div


@dataclass(frozen=True, eq=False, kw_only=True)
class GemvStage(Stage):
    """Applies its fields in their order. A network's last stage is one of these, and gives the logits."""

    input: Input
    matrix: Matrix
    up: Matrix | None = None  # with it, `matrix` is the gate
    nonlinearity: Nonlinearity = field(default_factory=Nonlinearity)
    scale: float = 1.0
    clip: float | None = None
    softcap: float | None = None
    times: Buffer | None = None  # as wide as `out`, or of width 1
    residual: Buffer | None = None
    writes_logits: bool = False  # in the place of `out`; the build sets it

    def twin(self, run: TwinRun) -> Tensor:
        x = self.input.read(run)
        y = self.nonlinearity.apply(self.matrix.apply(x), None if self.up is None else self.up.apply(x)) * self.scale
        y = y if self.clip is None else y.clamp(-self.clip, self.clip)
        y = y if self.softcap is None else (y / self.softcap).tanh() * self.softcap
        y = y if self.times is None else y * run.values[self.times]
        return y if self.residual is None else y + run.values[self.residual]

    def lower(self, lowering: Lowering) -> Fields:
        return {
            "first_block": lowering.first_block(ceil_div(self.out.width, 16 if self.up is None else 8)),
            "outputs": lowering.integer(self.out.width),
            "out": None if self.writes_logits else lowering.output(self.out),
            "input": self.input.lower(lowering, self.matrix.fp8_input),
            "matrix": lower_matrices(lowering, self.matrix, self.up),
            "nonlinearity": self.nonlinearity.lower(),
            "scale": float(self.scale),
            "clip": float(self.clip or 0),
            "softcap": float(self.softcap or 0),
            "times": lowering.buffer(self.times),
            "times_one_number": self.times is not None and self.times.width == 1,
            "residual": lowering.buffer(self.residual),
        }
