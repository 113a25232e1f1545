"""A model as the list of stages that the megakernel runs."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from megawatt.engines.decode.megakernel.stages import Stage
from megawatt.engines.decode.megakernel.stages.base import TwinRun


@dataclass(frozen=True, eq=False)
class Network:
    """Each stage reads only what earlier ones wrote, and the last writes the logits."""

    stages: tuple[Stage, ...]
    dtype: torch.dtype  # of the activations
    device: torch.device
    builds: dict[object, Any] = field(default_factory=dict)  # kept here so that they are freed with the weights

    @property
    def vocab_size(self) -> int:
        return self.stages[-1].out.width

    def twin_logits(self, tokens: Tensor, positions: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns the logits [T, V] of one sequence, computed in `dtype` by the stages' twins."""
        run = TwinRun(tokens, positions, dtype)
        for stage in self.stages:
            run.values[stage.out] = stage.twin(run)
        return run.values[self.stages[-1].out]
