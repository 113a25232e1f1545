"""A model as the list of stages that the megakernel runs."""

from typing import NamedTuple

import torch
from torch import Tensor

from megawatt.engines.decode.megakernel.stages import Stage
from megawatt.engines.decode.megakernel.stages.base import TwinRun


class Network(NamedTuple):
    """Each stage reads only what earlier ones wrote, and the last writes the logits."""

    stages: tuple[Stage, ...]
    dtype: torch.dtype  # of the activations
    device: torch.device

    def twin_logits(self, tokens: Tensor, positions: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns the logits [T, V] of one sequence, computed in `dtype` by the stages' twins."""
        run = TwinRun(tokens, positions, dtype)
        for stage in self.stages:
            run.values[stage.out] = stage.twin(run)
        return run.values[self.stages[-1].out]
