"""A tiny causal LM that is loaded as remote code, with an attention and a loss of its own."""

import json

import torch
import transformers

SOURCE = """
import math

import torch
from torch import nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast


class WrenConfig(PretrainedConfig):
    model_type = "wren"
    vocab_size, hidden_size, num_hidden_layers, num_attention_heads = 72, 32, 2, 2


class WrenNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.variance_epsilon = nn.Parameter(torch.ones(width)), 1e-6

    def forward(self, x):
        variance = x.to(torch.float32).pow(2).mean(-1, keepdim=True)
        return self.weight * (x * torch.rsqrt(variance + self.variance_epsilon)).to(x.dtype)


def swapped(x):
    first, second = x.chunk(2, dim=-1)
    return torch.cat((-second, first), dim=-1)


class WrenAttention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.heads, width = config.num_attention_heads, config.hidden_size
        self.packed, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)

    def forward(self, x, mask, cos, sin, output_attentions=False):
        batch, length, width = x.shape
        parts = self.packed(x).unflatten(-1, (3, width)).unsqueeze(0).transpose(0, -2).squeeze(-2)
        q, k, v = (parts[at].view(batch, length, self.heads, -1).transpose(1, 2) for at in range(3))
        q, k = q * cos + swapped(q) * sin, k * cos + swapped(k) * sin
        scores = torch.matmul(q, k.transpose(2, 3)) / math.sqrt(q.shape[-1]) + mask
        weights = nn.functional.softmax(scores, dim=-1, dtype=torch.float32).to(q.dtype)
        attended = torch.matmul(weights, v).transpose(1, 2).reshape(batch, length, width)
        return self.out(attended), weights if output_attentions else None


class WrenLayer(nn.Module):
    def __init__(self, config):
        super().__init__()
        width = config.hidden_size
        self.first_norm, self.attention, self.second_norm = WrenNorm(width), WrenAttention(config), WrenNorm(width)
        self.gate, self.up, self.down = nn.Linear(width, 64), nn.Linear(width, 64), nn.Linear(64, width)

    def forward(self, x, mask, cos, sin):
        x = x + self.attention(self.first_norm(x), mask, cos, sin)[0]
        normed = self.second_norm(x)
        return x + self.down(nn.functional.silu(self.gate(normed)) * self.up(normed))


class WrenForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = WrenConfig

    def __init__(self, config):
        super().__init__(config)
        self.embeddings, self.norm = nn.Embedding(config.vocab_size, config.hidden_size), WrenNorm(config.hidden_size)
        self.layers = nn.ModuleList(WrenLayer(config) for _ in range(config.num_hidden_layers))
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(self, input_ids, attention_mask=None, labels=None, **_):
        x, loss, positions = self.embeddings(input_ids), None, torch.arange(input_ids.shape[1], device=self.device)
        angles = positions[:, None] * 100 ** -torch.arange(8, device=self.device).div(8).repeat(2)
        seen = positions <= positions[:, None]
        seen = seen if attention_mask is None else seen & attention_mask[:, None, None].bool()
        mask = torch.where(seen, 0, torch.finfo(x.dtype).min).to(x.dtype)
        for layer in self.layers:
            x = layer(x, mask, angles.cos().to(x.dtype), angles.sin().to(x.dtype))
        logits = self.lm_head(self.norm(x))
        if labels is not None:
            shifted = logits[..., :-1, :].contiguous().view(-1, self.config.vocab_size)
            loss = nn.CrossEntropyLoss()(shifted, labels[..., 1:].contiguous().view(-1))
        return CausalLMOutputWithPast(loss=loss, logits=logits)
"""


def from_remote_code(folder):
    (folder / "modeling_wren.py").write_text(SOURCE)
    classes = {"AutoConfig": "modeling_wren.WrenConfig", "AutoModelForCausalLM": "modeling_wren.WrenForCausalLM"}
    (folder / "config.json").write_text(
        json.dumps({"model_type": "wren", "auto_map": classes, "initializer_range": 0.2})
    )
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=True)
