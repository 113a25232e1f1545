"""The scalar options that the op passes to its launchers."""

from typing import NamedTuple


class AdapterOptions(NamedTuple):
    engine: str
    fp8: bool
    scale: float
