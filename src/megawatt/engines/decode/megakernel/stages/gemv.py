"""A linear layer, with all that follows it element by element."""

from dataclasses import dataclass, field

from torch import Tensor

from megawatt.engines.decode.megakernel.stages.base import Buffer, Input, Stage, TwinRun
from megawatt.engines.decode.megakernel.stages.matrix import Matrix, Nonlinearity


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

    def twin(self, run: TwinRun) -> Tensor:
        x = self.input.read(run)
        y = self.nonlinearity.apply(self.matrix.apply(x), None if self.up is None else self.up.apply(x)) * self.scale
        y = y if self.clip is None else y.clamp(-self.clip, self.clip)
        y = y if self.softcap is None else (y / self.softcap).tanh() * self.softcap
        y = y if self.times is None else y * run.values[self.times]
        return y if self.residual is None else y + run.values[self.residual]
