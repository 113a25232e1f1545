"""A tiny gpt-oss checkpoint, with its experts in the published MXFP4 layout."""

import json

import safetensors.torch
import torch
from tiny import SMALL, build

SHAPE = SMALL | {"hidden_size": 32, "intermediate_size": 64, "num_local_experts": 3, "num_experts_per_tok": 2}
EXPERTS = "model.layers.0.mlp.experts"


def packed(shape, low=120, high=124):
    experts, cols, rows = shape
    generator = torch.Generator().manual_seed(rows)
    blocks = torch.randint(256, (experts, rows, cols // 32, 16), dtype=torch.uint8, generator=generator)
    return blocks, torch.randint(low, high, blocks.shape[:-1], dtype=torch.uint8, generator=generator)


def write_checkpoint(folder):
    build("gpt_oss", **SHAPE).save_pretrained(folder)
    state = safetensors.torch.load_file(folder / "model.safetensors")
    for name in (f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"):
        state[f"{name}_blocks"], state[f"{name}_scales"] = packed(state.pop(name).shape)
    safetensors.torch.save_file(state, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
