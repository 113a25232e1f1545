"""Trains a small diffusion policy that steers around an obstacle, on either side, and samples paths from it.

    python examples/diffusion_policy.py [TRAINING_STEPS]

It needs diffusers, and runs on a CPU too, where PyTorch's own ops do the work.
"""

import sys

import torch
from diffusers import DDPMScheduler
from torch import Tensor, nn

import megawatt

HORIZON, WIDTH, NOISE_LEVELS = 16, 64, 50


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Conv1d(WIDTH, WIDTH, 5, padding=2), nn.GroupNorm(8, WIDTH), nn.Mish())
        self.film = nn.Linear(WIDTH, 2 * WIDTH)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        scale, shift = self.film(condition)[..., None].chunk(2, 1)
        return x + (self.layers(x) * scale + shift)


class Policy(nn.Module):
    """Predicts a path [B, 2, HORIZON] from a noisy one and its goal."""

    def __init__(self) -> None:
        super().__init__()
        self.time, self.goal = nn.Embedding(NOISE_LEVELS, WIDTH), nn.Linear(1, WIDTH)
        self.position_embedding = nn.Parameter(torch.randn(WIDTH, HORIZON))
        self.first, self.last = nn.Conv1d(2, WIDTH, 5, padding=2), nn.Conv1d(WIDTH, 2, 1)
        self.blocks = nn.ModuleList(Block() for _ in range(4))

    def forward(self, path: Tensor, timestep: Tensor, goal: Tensor) -> Tensor:
        x, condition = self.first(path) + self.position_embedding, torch.tanh(self.time(timestep) + self.goal(goal))
        for block in self.blocks:
            x = block(x, condition)
        return self.last(x)


def demonstrations(count: int, device: str) -> tuple[Tensor, Tensor]:
    """Returns paths from (-1, 0) to (1, goal) that swing out to the left or to the right, and their goals."""
    progress, goal = torch.linspace(0, 1, HORIZON, device=device), 0.6 * torch.rand(count, 1, device=device) - 0.3
    side = torch.randint(2, (count, 1), device=device) * 2 - 1
    y = goal * progress + 0.6 * side * torch.sin(torch.pi * progress)
    return torch.stack(((2 * progress - 1).expand(count, -1), y), 1), goal


def main(steps: int = 600) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    policy = megawatt.optimize(Policy().to(device))
    scheduler = DDPMScheduler(NOISE_LEVELS, beta_schedule="squaredcos_cap_v2", prediction_type="sample")
    optimizer = torch.optim.AdamW(policy.parameters(), 2e-3)
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in range(1, steps + 1):
        (paths, goals), timesteps = demonstrations(64, device), torch.randint(NOISE_LEVELS, (64,), device=device)
        noisy = scheduler.add_noise(paths, torch.randn_like(paths), timesteps)
        loss = nn.functional.mse_loss(policy(noisy, timesteps, goals), paths)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        decay.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.4f}")

    sampler = megawatt.Sampler(policy.eval(), scheduler, steps=NOISE_LEVELS)
    goals = torch.linspace(-0.3, 0.3, 32, device=device)[:, None]
    paths = sampler(torch.randn(32, 2, HORIZON, device=device), goals)
    miss, clearance = (paths[:, 1, -1:] - goals).abs().mean(), paths.norm(dim=1).amin(1).mean()
    lefts = int((paths[:, 1, HORIZON // 2] > 0).sum())
    print(f"32 paths: {lefts} pass on the left; mean clearance {clearance:.2f}; mean miss of the goal {miss:.3f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
