"""A 1-D U-Net with the shape of Diffusion Policy's (Chi et al., 2023), written as its users would write it."""

import itertools
import math

import torch
from torch import Tensor, nn


def _block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv1d(inputs, outputs, 5, padding=2), nn.GroupNorm(8, outputs), nn.Mish())


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, conditions: int) -> None:
        super().__init__()
        self.first, self.second = _block(inputs, outputs), _block(outputs, outputs)
        self.film = nn.Sequential(nn.Mish(), nn.Linear(conditions, 2 * outputs))
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv1d(inputs, outputs, 1)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        scale, shift = self.film(condition)[..., None].chunk(2, 1)
        y: Tensor = self.second(scale * self.first(x) + shift) + self.shortcut(x)
        return y


class _Level(nn.Module):
    def __init__(self, inputs: int, outputs: int, conditions: int, resample: nn.Module) -> None:
        super().__init__()
        self.first, self.second = _Residual(inputs, outputs, conditions), _Residual(outputs, outputs, conditions)
        self.resample = resample

    def forward(self, x: Tensor, condition: Tensor) -> tuple[Tensor, Tensor]:
        x = self.second(self.first(x, condition), condition)
        return self.resample(x), x


class Policy(nn.Module):
    """Predicts the noise in actions [B, horizon, actions], given observations [B, observed]."""

    def __init__(self, widths: tuple[int, ...] = (256, 512, 1024), actions: int = 2, observed: int = 10) -> None:
        super().__init__()
        self.clock, conditions = widths[0], widths[0] + observed
        self.time = nn.Sequential(
            nn.Linear(self.clock, 4 * self.clock), nn.Mish(), nn.Linear(4 * self.clock, self.clock)
        )
        self.down = nn.ModuleList(
            _Level(narrow, wide, conditions, nn.Identity() if wide == widths[-1] else nn.Conv1d(wide, wide, 3, 2, 1))
            for narrow, wide in itertools.pairwise((actions, *widths))
        )
        self.middle = _Level(widths[-1], widths[-1], conditions, nn.Identity())
        self.up = nn.ModuleList(
            _Level(2 * wide, narrow, conditions, nn.ConvTranspose1d(narrow, narrow, 4, 2, 1))
            for wide, narrow in itertools.pairwise(widths[::-1])
        )
        self.head = nn.Sequential(_block(widths[0], widths[0]), nn.Conv1d(widths[0], actions, 1))

    def forward(self, actions: Tensor, timestep: Tensor, observations: Tensor) -> Tensor:
        half = self.clock // 2
        rates = torch.exp(torch.arange(half, device=actions.device) * (-math.log(10_000) / (half - 1)))
        angles = timestep.expand(len(actions))[:, None] * rates
        condition = torch.cat(
            (self.time(torch.cat((angles.sin(), angles.cos()), 1).to(actions.dtype)), observations), 1
        )
        x, skips = actions.mT, []
        for level in self.down:
            x, skip = level(x, condition)
            skips.append(skip)
        x = self.middle(x, condition)[0]
        for level in self.up:
            x = level(torch.cat((x, skips.pop()), 1), condition)[0]
        noise: Tensor = self.head(x).mT
        return noise
