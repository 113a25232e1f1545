"""The scalar options that the GEMM ops pass to their launchers."""

from typing import NamedTuple


class MatmulOptions(NamedTuple):
    engine: str


class LayerOptions(NamedTuple):
    engine: str
    fp8: bool
    activation: str = "identity"
    dropout: float = 0.0
    # What the forward saves for the backward.
    saves_input: bool = False
    saves_preactivation: bool = False
    defers_last_gemm: bool = False  # the op runs an MLP's last GEMM itself, after its tensors are saved
