"""Attention over the paged KV cache, with the norms and the rope of its heads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from megawatt.engines.decode.megakernel.stages.base import Heads, Norm, Stage, TwinRun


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
