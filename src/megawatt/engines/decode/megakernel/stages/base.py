"""What all stages share: the buffers that they pass to each other, and the norms that they apply on reading one."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from megawatt.engines.decode.megakernel.lowering import FLOATS, Fields, Lowering, require
from megawatt.ops.matmul.formats.weight import InputQuantization


@dataclass(frozen=True, eq=False)
class Buffer:
    """A vector of activations for each column. One stage writes it, once in a step."""

    width: int


@dataclass
class TwinRun:
    """One whole sequence, as it goes through the twins."""

    tokens: Tensor  # [T]
    positions: Tensor  # [T], for ropes and tables of positions; windows count tokens
    dtype: torch.dtype
    values: dict[Buffer, Tensor] = field(default_factory=dict)  # [T, width]


@dataclass(frozen=True, eq=False, kw_only=True)
class Stage(ABC):
    out: Buffer
    mixes_tokens: ClassVar[bool] = False  # so that a draft's columns need a struct of their own, `Draft<Kind>`

    @abstractmethod
    def twin(self, run: TwinRun) -> Tensor:
        """Returns what the stage writes to `out`, for each token."""

    @abstractmethod
    def lower(self, lowering: Lowering) -> Fields:
        """Returns the fields of its C++ config. Raises Refusal if its struct cannot run it."""


class Norm(NamedTuple):
    """RMSNorm, or LayerNorm if it `centers`. It multiplies by `weight + offset`, if it has a weight."""

    eps: float
    weight: Tensor | None = None
    bias: Tensor | None = None
    offset: float = 0.0
    centers: bool = False

    def apply(self, x: Tensor) -> Tensor:
        x = x - x.mean(-1, keepdim=True) if self.centers else x
        x = x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        x = x if self.weight is None else x * (self.weight.to(x) + self.offset)
        return x if self.bias is None else x + self.bias.to(x)

    def lower(self, lowering: Lowering, width: int) -> Fields:
        require(all(x is None or x.shape == (width,) for x in (self.weight, self.bias)), "a norm has another shape")
        return {
            "is_on": True, "centers": self.centers, "eps": float(self.eps), "offset": float(self.offset),
            "weight": lowering.tensor(self.weight, align=16), "bias": lowering.tensor(self.bias, align=16),
        }  # fmt: skip


class Input(NamedTuple):
    """A whole buffer, after a norm. Consecutive stages with the same one load it once."""

    buffer: Buffer
    norm: Norm | None = None

    def read(self, run: TwinRun) -> Tensor:
        x = run.values[self.buffer]
        return x if self.norm is None else self.norm.apply(x)

    def lower(self, lowering: Lowering, fp8: InputQuantization | None = None) -> Fields:
        width, is_plain = self.buffer.width, self.norm is None and fp8 is None
        require(width % 32 == 0, "it takes widths that are multiples of 32")
        lowering.input_widths.add(width)
        lowering.at_least(whole_width=0 if is_plain else width)
        return {
            "id": lowering.buffer(self.buffer, None if is_plain else (id(self.norm), rounding_key(fp8))),
            "width": width,
            "norm": self.norm and self.norm.lower(lowering, width),
            "fp8": fp8 and _lower_rounding(lowering, fp8),
        }


def rounding_key(fp8: InputQuantization | None) -> Hashable:
    """Returns a key that is equal for two roundings with one result. A static scale is frozen with its weight."""
    return fp8 and (fp8.group, None if fp8.static_scale is None else float(fp8.static_scale))


def _lower_rounding(lowering: Lowering, fp8: InputQuantization) -> Fields:
    require(fp8.group in (None, 8, 16, 32, 64, 128, 256), f"it rounds no input in groups of {fp8.group}")
    return {"is_on": True, "group": fp8.group, "static_scale": lowering.tensor(fp8.static_scale, *FLOATS)}


class Heads(NamedTuple):
    """Heads within a buffer. They lie in runs of `group` adjacent ones, which begin `stride` apart from `start` on."""

    buffer: Buffer
    heads: int
    width: int
    start: int = 0
    stride: int = 0  # 0 if there are no gaps
    group: int = 1

    def offset(self, head: int) -> int:
        return (
            self.start + head // self.group * (self.stride or self.group * self.width) + head % self.group * self.width
        )

    def read(self, run: TwinRun) -> Tensor:
        """Returns [T, heads, width]."""
        x = run.values[self.buffer]
        return torch.stack([x.narrow(1, self.offset(head), self.width) for head in range(self.heads)], 1)

    def lower(self, lowering: Lowering) -> Fields:
        require(self.width == 1 or not (self.start % 2 or self.stride % 2), "a head begins at an odd element")
        return {
            "buffer": lowering.buffer(self.buffer), "buffer_width": self.buffer.width, "width": self.width,
            "start": self.start, "stride": self.offset(self.group) - self.start, "group": self.group,
        }  # fmt: skip
