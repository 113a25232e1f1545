"""Attention over the paged KV cache, with the norms and the rope of its heads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from megawatt.engines.decode.cache import PAGE_TOKENS
from megawatt.engines.decode.megakernel.lowering import (
    CONSUMER_WARPS,
    FLOATS,
    BufferRegion,
    Fields,
    Lowering,
    StepState,
    expect,
    require,
)
from megawatt.engines.decode.megakernel.stages.base import Heads, Norm, Stage, TwinRun
from megawatt.runtime.arithmetic import ceil_div, clamp, next_power_of_two

_MAX_SPLITS = 16


class RopeTables(NamedTuple):
    """A rope of each head's first `width` elements. It pairs their halves, or neighbours if `interleaved`.

    `tables(length)` returns cos and sin for a step whose longest row has `length` tokens, the new one included. They
    are contiguous, fp32 and [at least length, width / 2]. It is called in every step, and returns the same tensors for
    as long as they hold.
    """

    width: int
    tables: Callable[[int], tuple[Tensor, Tensor]]
    interleaved: bool = False

    def apply(self, x: Tensor, positions: Tensor) -> Tensor:
        cos, sin = (table[positions, None].to(x) for table in self.tables(int(positions.max()) + 1))
        axis, shape = (-1, (-1, 2)) if self.interleaved else (-2, (2, -1))
        a, b = x[..., : self.width].unflatten(-1, shape).unbind(axis)
        rotated = torch.stack((a * cos - b * sin, b * cos + a * sin), axis).flatten(-2)
        return torch.cat((rotated, x[..., self.width :]), -1)

    def lower(self, lowering: Lowering) -> Fields:
        require(self.width % 4 == 0, "it takes a rope whose width is a multiple of 4")
        lowering.ropes[self.tables] = None

        def table(which: int, state: StepState) -> Tensor:
            return expect(state.ropes[self.tables][which], torch.float32, self.width // 2)

        cos, sin = (lowering.late_address(partial(table, which)) for which in range(2))
        return {"width": self.width, "interleaved": self.interleaved, "cos": cos, "sin": sin}


class HeadNorm(NamedTuple):
    """Heads, and the RMSNorm that each goes through. A norm across all heads is an `AddStage` before this."""

    heads: Heads
    norm: Norm | None = None

    def read(self, run: TwinRun) -> Tensor:
        x = self.heads.read(run)
        return x if self.norm is None else self.norm.apply(x)


@dataclass(frozen=True, eq=False, kw_only=True)
class AttentionStage(Stage):
    """A layer that shares an earlier one's keys repeats that one's `layer`, `k` and `v`, and does not append."""

    mixes_tokens = True

    layer: int  # in the cache
    q: HeadNorm
    k: HeadNorm
    v: HeadNorm
    scale: float
    rope: RopeTables | None = None
    window: int | None = None  # which counts the query's own key
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]
    gate: Heads | None = None  # the output is multiplied by its sigmoid
    appends: bool = True

    def twin(self, run: TwinRun) -> Tensor:
        q, k, v = (each.read(run) for each in (self.q, self.k, self.v))
        if self.rope is not None:
            q, k = self.rope.apply(q, run.positions), self.rope.apply(k, run.positions)
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q, k) * self.scale
        scores = scores if self.softcap is None else (scores / self.softcap).tanh() * self.softcap
        order = torch.arange(len(q), device=q.device)
        distances = order[:, None] - order
        scores = scores.masked_fill((distances < 0) | (distances >= (self.window or len(q))), -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        total = total if self.sinks is None else total.logaddexp(self.sinks.to(q)[:, None, None])
        out = torch.einsum("hqk,khd->qhd", (scores - total).exp(), v)
        return (out if self.gate is None else out * self.gate.read(run).sigmoid()).flatten(1)

    def lower(self, lowering: Lowering) -> Fields:
        _, heads, width, *_ = self.q.heads
        kv_heads, team_warps = self.k.heads.heads, next_power_of_two(ceil_div(width, 128))
        require(width <= 512 and width % (16 * team_warps) == 0, f"it takes no heads of {width}")
        require(self.k.heads.width == self.v.heads.width == width, "its keys and values differ in width")
        require(heads * width % 32 == 0, "it takes widths that are multiples of 32")
        # An MMA has 8 queries: a group's heads, or a draft's tokens, and then each head needs a team.
        teams, tokens = CONSUMER_WARPS // team_warps, lowering.columns // lowering.rows
        group = max(n for n in range(1, 1 + (teams if lowering.is_draft else 8)) if heads // kv_heads % n == 0)
        tasks, queries = lowering.rows * heads // group, tokens if lowering.is_draft else group
        scratch_bytes = teams * (4 * queries * (width + 4) + 64) + tokens * (group + 2) * (2 * width + 16)
        lowering.at_least(scratch_bytes=scratch_bytes, head_bytes=2 * width)
        max_splits = clamp(lowering.blocks // tasks, 1, _MAX_SPLITS)
        max_unsplit_keys = lowering.unsplit_slots * 4096 // next_power_of_two(width)
        split_out = None
        if max_splits > 1:
            offset = lowering.allocate(max_splits * tasks * group * tokens * width * 4, BufferRegion.SPLITS)
            split_out = lowering.late_integer(lambda _: lowering.region_bytes[BufferRegion.EVERY_STEP] + offset)

        def pages(which: int, state: StepState) -> Tensor:
            return expect(state.cache.pages[self.layer][which], lowering.dtype, kv_heads, PAGE_TOKENS, width)

        parts = {"q": self.q, "k": self.k, "v": self.v}
        return {
            "first_block": lowering.first_block(heads if lowering.is_draft else tasks),
            "out": lowering.output(self.out),
            "split_out": split_out,
            **{name: part.heads.lower(lowering) for name, part in parts.items()},
            "gate": self.gate and self.gate.lower(lowering),
            **{f"{name}_norm": part.norm and part.norm.lower(lowering, width) for name, part in parts.items()},
            "rope": self.rope and self.rope.lower(lowering),
            "heads": heads, "kv_heads": kv_heads, "group": group, "max_splits": max_splits,
            "max_unsplit_keys": max_unsplit_keys, "window": self.window and min(self.window, 1 << 30),
            "scale": float(self.scale), "softcap": float(self.softcap or 0), "appends": self.appends,
            "sinks": lowering.tensor(self.sinks, *FLOATS),
            "keys": lowering.late_address(partial(pages, 0)),
            "values": lowering.late_address(partial(pages, 1)),
            "page_table": lowering.late_address(lambda state: state.cache.page_table(self.layer)),
            "table_pitch": lowering.late_integer(lambda state: state.cache.page_table(self.layer).stride(0)),
        }  # fmt: skip
