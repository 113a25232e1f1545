"""The lookup of each column's token."""

from dataclasses import dataclass

from torch import Tensor

from megawatt.engines.decode.megakernel.lowering import Fields, Lowering, require
from megawatt.engines.decode.megakernel.stages.base import Stage, TwinRun
from megawatt.runtime.arithmetic import ceil_div

_MAX_PLACEHOLDERS = 4


@dataclass(frozen=True, eq=False, kw_only=True)
class EmbedStage(Stage):
    table: Tensor  # [tokens, width]; its rows may have gaps between them
    scale: float = 1.0
    position_table: Tensor | None = None  # [positions, width], added after the scale
    placeholders: tuple[int, ...] = ()  # tokens that are looked up as `padding`
    padding: int = 0

    def twin(self, run: TwinRun) -> Tensor:
        is_placeholder = (run.tokens[:, None] == run.tokens.new_tensor(self.placeholders)).any(1)
        x = self.table[run.tokens.masked_fill(is_placeholder, self.padding)].to(run.dtype) * self.scale
        return x if self.position_table is None else x + self.position_table[run.positions].to(x)

    def lower(self, lowering: Lowering) -> Fields:
        tokens, width = self.table.shape
        require(self.table.stride(1) == 1 and not (width % 2 or self.table.stride(0) % 2), "its embedding has gaps")
        require(len(self.placeholders) <= _MAX_PLACEHOLDERS, "it embeds too many tokens as padding")
        if self.position_table is not None:
            lowering.position_count = min(lowering.position_count, len(self.position_table))
        return {
            "first_block": lowering.first_block(ceil_div(lowering.columns * width, 512)),
            "out": lowering.output(self.out),
            "table": lowering.address(self.table, align=4),
            "position_table": lowering.tensor(self.position_table, align=4),
            "width": width,
            "tokens": tokens,
            "pitch": self.table.stride(0),
            "scale": float(self.scale),
            "padding": self.padding,
            "placeholders": dict(zip("abcd", self.placeholders, strict=False)),
        }
