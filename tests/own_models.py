"""Tiny models in the styles that people copy from: nanoGPT, Meta's Llama reference and the original DiT."""

import copy
import math

import torch
import torch.nn.functional as F
from support import DEVICE, randn
from tiny import assert_near
from torch import nn

import megawatt
from megawatt.runtime.private import pytree

WIDTH, HEADS, VOCAB = 32, 2, 72
TOLERANCE = 1e-4 if DEVICE == "cpu" else 4e-3


def ready(make):
    """Returns the model with weights of which none is zero or one, so that every gradient is tested."""
    torch.manual_seed(0)
    model = make()
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) * 0.05
    return model.to(DEVICE)


def with_stock(make, **options):
    stock = ready(make)
    return megawatt.optimize(copy.deepcopy(stock), **options), stock


def ids(batch=2, length=12):
    return torch.randint(VOCAB, (batch, length), device=DEVICE)


def results_of(model, call, seed=0):
    """Returns the outputs of `call(model)`, and the gradients of the first scalar among them or else of all."""
    torch.manual_seed(seed)
    outputs = [x for x in pytree.tree_leaves(call(model)) if isinstance(x, torch.Tensor)]
    loss = next((x for x in outputs if x.ndim == 0), None)
    loss = sum(x.float().sub(1).square().mean() for x in outputs) if loss is None else loss
    weights = [x for x in model.parameters() if x.requires_grad]
    grads = torch.autograd.grad(loss, weights, allow_unused=True) if loss.requires_grad else []
    return [x.detach() for x in outputs], grads


def assert_same_step(ours, stock, call, tolerance=TOLERANCE, seed=0):
    (outputs, grads), (expected, expected_grads) = (results_of(model, call, seed) for model in (ours, stock))
    for pair in zip(outputs, expected, strict=True):
        assert_near(*pair, tolerance)
    assert [x is None for x in grads] == [x is None for x in expected_grads]
    if grads:
        assert_near(
            *(torch.cat([x.flatten() for x in each if x is not None]) for each in (grads, expected_grads)), tolerance
        )


def ops_of(model):
    return set(megawatt.explain(model).backends)


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(WIDTH)), nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, 1e-5)


class CausalAttention(nn.Module):
    def __init__(self, flash):
        super().__init__()
        self.flash, self.c_attn, self.c_proj = flash, nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.drop = nn.Dropout(0.0)
        self.register_buffer("allowed", torch.ones(64, 64).tril().view(1, 1, 64, 64))

    def forward(self, x):
        B, T, C = x.size()
        q, k, v = (each.view(B, T, HEADS, C // HEADS).transpose(1, 2) for each in self.c_attn(x).split(C, dim=2))
        if self.flash:
            y = F.scaled_dot_product_attention(q, k, v, attn_mask=None, dropout_p=0, is_causal=True)
        else:
            scores = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
            scores = scores.masked_fill(self.allowed[:, :, :T, :T] == 0, float("-inf"))
            y = self.drop(F.softmax(scores, dim=-1)) @ v
        return self.drop(self.c_proj(y.transpose(1, 2).contiguous().view(B, T, C)))


class NanoBlock(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.ln_1, self.attn, self.ln_2 = Norm(), attention, Norm()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH), nn.Dropout(0.0))

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class NanoGpt(nn.Module):
    def __init__(self, flash=True, attention=CausalAttention, block=NanoBlock):
        super().__init__()
        blocks = nn.ModuleList(block(attention(flash)) for _ in range(2))
        self.body = nn.ModuleDict(
            {"wte": nn.Embedding(VOCAB, WIDTH), "wpe": nn.Embedding(64, WIDTH), "h": blocks, "ln_f": Norm()}
        )
        self.lm_head = nn.Linear(WIDTH, VOCAB, bias=False)
        self.body.wte.weight = self.lm_head.weight

    def hidden(self, idx):
        length = idx.size(1)
        assert length <= 64, f"a sequence of {length} tokens is too long"
        x = self.body.wte(idx) + self.body.wpe(torch.arange(0, length, dtype=torch.long, device=idx.device))
        for block in self.body.h:
            x = block(x)
        return self.body.ln_f(x)

    def forward(self, idx, targets=None):
        x = self.hidden(idx)
        if targets is None:
            return self.lm_head(x[:, [-1], :]), None
        logits = self.lm_head(x)
        return logits, F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1), ignore_index=-1)


class RmsNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.eps, self.weight = 1e-6, nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        wide = x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)).type_as(x) * self.weight


def turned(x, turns):
    numbers = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    shape = [n if axis in (1, 3) else 1 for axis, n in enumerate(numbers.shape)]
    return torch.view_as_real(numbers * turns.view(*shape)).flatten(3).type_as(x)


def for_each_query_head(x, count):
    batch, length, heads, size = x.shape
    return x[:, :, :, None, :].expand(batch, length, heads, count, size).reshape(batch, length, heads * count, size)


class MetaAttention(nn.Module):
    def __init__(self, caches):
        super().__init__()
        self.wq, self.wo = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.wk, self.wv = (nn.Linear(WIDTH, WIDTH // HEADS, bias=False) for _ in range(2))
        self.cache = torch.zeros(2, 2, 64, 1, WIDTH // HEADS) if caches else None

    def forward(self, x, start, turns, mask):
        batch, length, _ = x.shape
        q, k, v = (layer(x).view(batch, length, -1, WIDTH // HEADS) for layer in (self.wq, self.wk, self.wv))
        q, k = turned(q, turns), turned(k, turns)
        if self.cache is not None:
            self.cache = self.cache.to(q)
            self.cache[0, :batch, start : start + length], self.cache[1, :batch, start : start + length] = k, v
            k, v = self.cache[:, :batch, : start + length]
        k, v = (for_each_query_head(each, HEADS).transpose(1, 2) for each in (k, v))
        scores = torch.matmul(q.transpose(1, 2), k.transpose(2, 3)) / math.sqrt(WIDTH // HEADS)
        if mask is not None:
            scores = scores + mask
        attended = torch.matmul(F.softmax(scores.float(), dim=-1).type_as(q), v)
        return self.wo(attended.transpose(1, 2).contiguous().view(batch, length, -1))


class SwiGlu(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w3 = (nn.Linear(WIDTH, 88, bias=False) for _ in range(2))
        self.w2 = nn.Linear(88, WIDTH, bias=False)

    def forward(self, x):
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class MetaBlock(nn.Module):
    def __init__(self, caches):
        super().__init__()
        self.attention, self.feed_forward = MetaAttention(caches), SwiGlu()
        self.attention_norm, self.ffn_norm = RmsNorm(), RmsNorm()

    def forward(self, x, start, turns, mask):
        h = x + self.attention(self.attention_norm(x), start, turns, mask)
        return h + self.feed_forward(self.ffn_norm(h))


class MetaLlama(nn.Module):
    def __init__(self, caches=False):
        super().__init__()
        self.embeddings, self.norm = nn.Embedding(VOCAB, WIDTH), RmsNorm()
        self.layers, self.output = (
            nn.ModuleList(MetaBlock(caches) for _ in range(2)),
            nn.Linear(WIDTH, VOCAB, bias=False),
        )
        angles = torch.outer(torch.arange(64.0), 1e4 ** -(torch.arange(8) / 8))
        self.turns = torch.polar(torch.ones_like(angles), angles).to(DEVICE)

    def forward(self, tokens, start=0):
        length, h, mask = tokens.shape[1], self.embeddings(tokens), None
        self.turns = self.turns.to(h.device)
        if length > 1:
            mask = torch.triu(torch.full((length, length), float("-inf"), device=h.device), diagonal=1)
            mask = (torch.hstack([mask.new_zeros(length, start), mask]) if start else mask).type_as(h)
        for layer in self.layers:
            h = layer(h, start, self.turns[start : start + length], mask)
        return self.output(self.norm(h)).float()


def modulated(x, shift, scale):
    return x * (1 + scale.unsqueeze(1)) + shift.unsqueeze(1)


class DitBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = (nn.LayerNorm(WIDTH, elementwise_affine=False, eps=1e-6) for _ in range(2))
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU("tanh"), nn.Linear(4 * WIDTH, WIDTH))
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(WIDTH, 6 * WIDTH))

    def attend(self, x):
        batch, length, _ = x.shape
        q, k, v = self.qkv(x).reshape(batch, length, 3, HEADS, -1).permute(2, 0, 3, 1, 4).unbind(0)
        weights = (q * q.shape[-1] ** -0.5 @ k.transpose(-2, -1)).softmax(dim=-1)
        return self.proj((weights @ v).transpose(1, 2).reshape(batch, length, WIDTH))

    def forward(self, x, c):
        shift1, scale1, gate1, shift2, scale2, gate2 = self.modulation(c).chunk(6, dim=1)
        x = x + gate1.unsqueeze(1) * self.attend(modulated(self.norm1(x), shift1, scale1))
        return x + gate2.unsqueeze(1) * self.mlp(modulated(self.norm2(x), shift2, scale2))


class Dit(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.labels = nn.Conv2d(4, WIDTH, 2, 2), nn.Embedding(11, WIDTH)
        self.time = nn.Sequential(nn.Linear(16, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH))
        self.positions = nn.Parameter(torch.randn(1, 16, WIDTH), requires_grad=False)
        self.blocks, self.out = nn.ModuleList(DitBlock() for _ in range(2)), nn.Linear(WIDTH, 16)

    def forward(self, x, t, y):
        angles = t[:, None].float() * torch.exp(-math.log(1e4) * torch.arange(8) / 8).to(device=t.device)[None]
        if self.training:  # for classifier-free guidance
            y = torch.where(torch.rand(y.shape[0], device=y.device) < 0.5, 10, y)
        c = self.time(torch.cat([angles.cos(), angles.sin()], dim=-1)) + self.labels(y)
        x = self.patches(x).flatten(2).transpose(1, 2) + self.positions
        for block in self.blocks:
            x = block(x, c)
        return torch.einsum("nhwpqc->nchpwq", self.out(x).reshape(-1, 4, 4, 2, 2, 4)).reshape(-1, 4, 8, 8)


def dit_inputs():
    return randn(3, 4, 8, 8), randn(3).abs() * 100, torch.tensor([1, 5, 9], device=DEVICE)
