"""A training step, and its time, memory and energy."""

import gc
import statistics
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megawatt.measure.resources import GIB, STEADY_STATE_SECONDS, joules_per_call
from megawatt.measure.timing import wall_ms


class Trainer:
    """Runs forward, backward and a fused AdamW update."""

    def __init__(self, model: nn.Module, learning_rate: float = 1e-4) -> None:
        self.model = model
        self.optimizer = torch.optim.AdamW(
            [p for p in model.parameters() if p.requires_grad], learning_rate, fused=True
        )

    def loss(self, batch: dict[str, Any]) -> Tensor:
        loss: Tensor = self.model(**batch, use_cache=False).loss
        return loss

    def backward(self, batch: dict[str, Any]) -> Tensor:
        loss = self.loss(batch)
        loss.backward()
        return loss.detach()

    def update(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()

    def step(self, batch: dict[str, Any]) -> Tensor:
        loss = self.backward(batch)
        self.update()
        return loss

    def step_with_metrics(self, batch: dict[str, Any]) -> Tensor:
        """Takes one step, and returns its loss and gradient norm."""
        loss, grads = self.backward(batch), [p.grad for p in self.model.parameters() if p.grad is not None]
        norms = torch.stack([torch.linalg.vector_norm(grad, dtype=torch.float32) for grad in grads])
        self.update()
        return torch.stack((loss.float(), norms.norm())).cpu()


class StepCost(NamedTuple):
    ms: float
    gib: float  # the peak of all allocations, weights and optimizer state included
    joules: float | None


def step_cost(trainer: Trainer, batch: dict[str, Any]) -> StepCost:
    """Returns the median cost of synchronized steps of a warmed-up trainer. Long steps vary less, so fewer run."""
    torch.cuda.reset_peak_memory_stats()
    steps = 11 if wall_ms(lambda: trainer.step(batch)) < 500 else 5
    ms = statistics.median(wall_ms(lambda: trainer.step(batch)) for _ in range(steps))
    gib = torch.cuda.max_memory_allocated() / GIB
    return StepCost(ms, gib, joules_per_call(lambda: trainer.step(batch), STEADY_STATE_SECONDS))


def release_memory() -> None:
    """Frees dead models and the allocator's cache. An optimized model has reference cycles, so this collects first."""
    gc.collect()
    torch.cuda.empty_cache()
