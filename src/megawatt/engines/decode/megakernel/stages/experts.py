"""A mixture of experts, from its router's logits to its sum. Only the chosen experts are read."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from megawatt.engines.decode.megakernel.stages.base import Buffer, Input, Stage, TwinRun
from megawatt.engines.decode.megakernel.stages.matrix import Matrix, Nonlinearity


class Router(NamedTuple):
    """Takes the `top_k` largest scores. They are the logits' softmax, or each one's sigmoid."""

    logits: Buffer
    top_k: int
    normalizes: bool = True  # the chosen scores, to a sum of 1
    sigmoid: bool = False
    choice_bias: Tensor | None = None  # [experts], added to the scores for the choice alone
    scale: float = 1.0
    expert_scales: Tensor | None = None  # [experts]

    def weights(self, run: TwinRun) -> Tensor:
        """Returns [T, experts], with zeros for those that are not chosen."""
        logits = run.values[self.logits]
        scores = logits.sigmoid() if self.sigmoid else logits.softmax(1)
        chosen = (scores if self.choice_bias is None else scores + self.choice_bias.to(scores)).topk(self.top_k).indices
        weights = torch.zeros_like(scores).scatter(1, chosen, scores.gather(1, chosen))
        weights = (weights / weights.sum(1, keepdim=True) if self.normalizes else weights) * self.scale
        return weights if self.expert_scales is None else weights * self.expert_scales.to(weights)


@dataclass(frozen=True, eq=False, kw_only=True)
class ExpertsStage(Stage):
    input: Input
    router: Router
    gate: Matrix
    up: Matrix
    down: Matrix
    nonlinearity: Nonlinearity = field(default_factory=Nonlinearity)
    residual: Buffer | None = None

    def twin(self, run: TwinRun) -> Tensor:
        x, weights = self.input.read(run), self.router.weights(run)
        y = x.new_zeros(len(x), self.out.width) if self.residual is None else run.values[self.residual]
        for expert in weights.any(0).nonzero()[:, 0].tolist():
            where = expert, weights.shape[1]
            hidden = self.nonlinearity.apply(self.gate.apply(x, *where), self.up.apply(x, *where))
            y = y + weights[:, expert, None] * self.down.apply(hidden, *where)
        return y
