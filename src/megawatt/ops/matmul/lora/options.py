"""The scalar options that the LoRA op passes to its launchers."""

from typing import NamedTuple

import torch


class AdapterOptions(NamedTuple):
    engine: str
    fp8: bool
    scale: float
    dropout: float
    first_mask: int  # of those that one seed gives; each layer takes the next
    dtype: torch.dtype  # of the adapters' GEMMs
    may_split: bool  # few rows may take split-K, since a second launch costs the host nothing


class DoraOptions(NamedTuple):
    scale: float
