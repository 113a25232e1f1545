"""A 1-D U-Net with the shape of Diffusion Policy's (Chi et al., 2023), written as its users would write it."""

import itertools
import math

import torch
from torch import Tensor, nn


def _block(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(nn.Conv1d(in_channels, out_channels, 5, padding=2), nn.GroupNorm(8, out_channels), nn.Mish())


class _ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, cond_dim: int) -> None:
        super().__init__()
        self.first, self.second = _block(in_channels, out_channels), _block(out_channels, out_channels)
        self.film = nn.Sequential(nn.Mish(), nn.Linear(cond_dim, 2 * out_channels))
        self.shortcut = nn.Identity() if in_channels == out_channels else nn.Conv1d(in_channels, out_channels, 1)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        scale, shift = self.film(condition)[..., None].chunk(2, 1)
        y: Tensor = self.second(scale * self.first(x) + shift) + self.shortcut(x)
        return y


class _UNetLevel(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, cond_dim: int, resample: nn.Module) -> None:
        super().__init__()
        self.first = _ResidualBlock(in_channels, out_channels, cond_dim)
        self.second = _ResidualBlock(out_channels, out_channels, cond_dim)
        self.resample = resample

    def forward(self, x: Tensor, condition: Tensor) -> tuple[Tensor, Tensor]:
        x = self.second(self.first(x, condition), condition)
        return self.resample(x), x


class Policy(nn.Module):
    """Predicts the noise in actions [B, horizon, action_dim], given observations [B, obs_dim]."""

    def __init__(self, widths: tuple[int, ...] = (256, 512, 1024), action_dim: int = 2, obs_dim: int = 10) -> None:
        super().__init__()
        self.time_dim, cond_dim = widths[0], widths[0] + obs_dim
        self.time = nn.Sequential(
            nn.Linear(self.time_dim, 4 * self.time_dim), nn.Mish(), nn.Linear(4 * self.time_dim, self.time_dim)
        )
        self.down = nn.ModuleList(
            _UNetLevel(narrow, wide, cond_dim, nn.Identity() if wide == widths[-1] else nn.Conv1d(wide, wide, 3, 2, 1))
            for narrow, wide in itertools.pairwise((action_dim, *widths))
        )
        self.middle = _UNetLevel(widths[-1], widths[-1], cond_dim, nn.Identity())
        self.up = nn.ModuleList(
            _UNetLevel(2 * wide, narrow, cond_dim, nn.ConvTranspose1d(narrow, narrow, 4, 2, 1))
            for wide, narrow in itertools.pairwise(widths[::-1])
        )
        self.head = nn.Sequential(_block(widths[0], widths[0]), nn.Conv1d(widths[0], action_dim, 1))

    def forward(self, actions: Tensor, timestep: Tensor, observations: Tensor) -> Tensor:
        half = self.time_dim // 2
        frequencies = torch.exp(torch.arange(half, device=actions.device) * (-math.log(10_000) / (half - 1)))
        angles = timestep.expand(len(actions))[:, None] * frequencies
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
