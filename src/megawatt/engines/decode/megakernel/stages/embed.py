"""The lookup of each column's token."""

from dataclasses import dataclass

from torch import Tensor

from megawatt.engines.decode.megakernel.stages.base import Stage, TwinRun


@dataclass(frozen=True, eq=False, kw_only=True)
class EmbedStage(Stage):
    table: Tensor  # [tokens, width]; its rows may have gaps between them
    scale: float = 1.0
    position_table: Tensor | None = None  # [positions, width], added after the scale

    def twin(self, run: TwinRun) -> Tensor:
        x = self.table[run.tokens].to(run.dtype) * self.scale
        return x if self.position_table is None else x + self.position_table[run.positions].to(x)
