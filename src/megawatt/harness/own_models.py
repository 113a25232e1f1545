"""Language models as people write them by hand, in plain PyTorch. They stand for the user's code."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class GptBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.attention_norm, self.mlp_norm = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        parts = self.qkv(self.attention_norm(x)).split(width, dim=2)
        q, k, v = (part.view(batch, length, self.heads, -1).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).reshape(batch, length, width))
        out: Tensor = x + self.down(F.gelu(self.up(self.mlp_norm(x))))
        return out


class Gpt(nn.Module):
    def __init__(self, layers: int = 12, width: int = 768, heads: int = 12, vocab_size: int = 50304) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, width), nn.Embedding(1024, width)
        self.blocks = nn.ModuleList(GptBlock(width, heads) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocab_size, bias=False)
        self.head.weight = self.tokens.weight
        _initialise(self)

    def forward(self, ids: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        for block in self.blocks:
            x = block(x)
        logits = self.head(self.norm(x))
        return logits, F.cross_entropy(logits.view(-1, logits.shape[-1]), targets.view(-1))


class RmsNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).type_as(x) * self.scale


def rotated(x: Tensor, turns: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns[None, :, None]).flatten(3).type_as(x)


class LlamaBlock(nn.Module):
    def __init__(self, width: int, hidden: int, heads: int, kv_heads: int) -> None:
        super().__init__()
        self.head_dim, self.group = width // heads, heads // kv_heads
        self.attention_norm, self.mlp_norm = RmsNorm(width), RmsNorm(width)
        self.wq, self.wk, self.wv, self.wo = (
            nn.Linear(width, n * self.head_dim, bias=False) for n in (heads, kv_heads, kv_heads, heads)
        )
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = (layer(normed).unflatten(2, (-1, self.head_dim)) for layer in (self.wq, self.wk, self.wv))
        q, k = rotated(q, turns), rotated(k, turns)
        k, v = (each.repeat_interleave(self.group, dim=2) for each in (k, v))
        attended = F.scaled_dot_product_attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True
        )
        x = x + self.wo(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        out: Tensor = x + self.down(F.silu(self.gate(normed)) * self.up(normed))
        return out


class Llama(nn.Module):
    """A Llama that leaves the loss to the training loop. Its default sizes are those of Llama-3.2-1B."""

    def __init__(
        self, layers: int = 16, width: int = 2048, heads: int = 32, kv_heads: int = 8, vocab_size: int = 128256
    ) -> None:
        super().__init__()
        self.tokens, self.norm = nn.Embedding(vocab_size, width), RmsNorm(width)
        self.blocks = nn.ModuleList(LlamaBlock(width, 4 * width, heads, kv_heads) for _ in range(layers))
        angles = torch.outer(torch.arange(4096), 5e5 ** -(torch.arange(0, width // heads, 2) / (width // heads)))
        self.turns: Tensor
        self.register_buffer("turns", torch.polar(torch.ones_like(angles), angles))
        _initialise(self)

    def forward(self, ids: Tensor) -> Tensor:
        x, turns = self.tokens(ids), self.turns[: ids.shape[1]]
        for block in self.blocks:
            x = block(x, turns)
        return F.linear(self.norm(x), self.tokens.weight)


def _initialise(model: nn.Module) -> None:
    for weight in model.parameters():
        if weight.ndim == 2:
            nn.init.normal_(weight, std=0.02)
