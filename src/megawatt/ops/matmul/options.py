"""The scalar options that the GEMM ops pass to their launchers."""

from typing import NamedTuple


class MatmulOptions(NamedTuple):
    engine: str


class LayerOptions(NamedTuple):
    engine: str
    fp8: bool
    activation: str = "identity"
    dropout: float = 0.0
    # What the backward will want.
    keeps_input: bool = False
    keeps_sums: bool = False
    closes_later: bool = False  # an MLP's last product is left to its op


class AdapterOptions(NamedTuple):
    engine: str
    fp8: bool
    scale: float
