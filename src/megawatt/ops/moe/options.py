"""The layers and the scalar options of the experts."""

from typing import NamedTuple

from torch import Tensor


class ExpertLayer(NamedTuple):
    """One linear layer of every expert. With an adapter, its weight is `weight + lora_b @ lora_a`."""

    weight: Tensor  # [E, out, in]
    bias: Tensor | None = None  # [E, out]
    lora_a: Tensor | None = None  # [E, rank, in]
    lora_b: Tensor | None = None  # [E, out, rank]


class LayerNeeds(NamedTuple):
    """A flag for each tensor of an `ExpertLayer`, which says whether it needs a gradient."""

    weight: bool
    bias: bool
    lora_a: bool
    lora_b: bool


class ExpertGate(NamedTuple):
    """The activation that an expert computes between its two GEMMs. `ops.moe` documents the fields."""

    activation: str = "silu"
    layout: str = "halves"  # or "interleaved", or "none" for an expert that has no up projection
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0


class MoeOptions(NamedTuple):
    engine: str
    fp8: bool
    saves_input: bool
    saves_preactivation: bool
    activation: str
    layout: str
    limit: float | None
    alpha: float
    up_offset: float

    @property
    def gate(self) -> ExpertGate:
        return ExpertGate(self.activation, self.layout, self.limit, self.alpha, self.up_offset)
