"""A mixture of experts, from its router's logits to its sum. Only the chosen experts are read."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from megawatt.engines.decode.megakernel.lowering import FLOATS, Fields, Lowering, require
from megawatt.engines.decode.megakernel.stages.base import Buffer, Input, Stage, TwinRun
from megawatt.engines.decode.megakernel.stages.matrix import Matrix, Nonlinearity, lower_matrices
from megawatt.runtime.arithmetic import ceil_div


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

    def lower(self, lowering: Lowering) -> Fields:
        require(self.logits.width <= 512 and self.top_k <= 32, "it takes up to 32 of up to 512 experts")
        lowering.at_least(max_experts=self.logits.width, max_top_k=self.top_k)
        return {
            "logits": lowering.buffer(self.logits), "experts": self.logits.width, "top_k": self.top_k,
            "normalizes": self.normalizes, "sigmoid": self.sigmoid, "scale": float(self.scale),
            "choice_bias": lowering.tensor(self.choice_bias, *FLOATS),
            "expert_scales": lowering.tensor(self.expert_scales, *FLOATS),
        }  # fmt: skip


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

    def lower(self, lowering: Lowering) -> Fields:
        experts, top_k = self.router.logits.width, self.router.top_k
        intermediate = len(self.gate.outputs(experts))
        require(intermediate % 32 == 0, "it takes widths that are multiples of 32")
        lowering.input_widths.add(top_k * intermediate)
        return {
            "first_block": lowering.first_block(top_k * intermediate // 8),
            "first_down_block": lowering.first_block(ceil_div(self.out.width, 16)),
            "out": lowering.output(self.out),
            "hidden": lowering.output(Buffer(top_k * intermediate)),
            "input": self.input.lower(lowering),
            "router": self.router.lower(lowering),
            "gate_up": lower_matrices(lowering, self.gate, self.up, experts),
            "down": lower_matrices(lowering, self.down, None, experts),
            "nonlinearity": self.nonlinearity.lower(),
            "width": self.out.width,
            "residual": lowering.buffer(self.residual),
        }
