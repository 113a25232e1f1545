"""Models with random weights, as `from_pretrained` loads a checkpoint of compressed-tensors."""

from typing import Any

import torch
from torch import Tensor

from megawatt.harness.models import Architecture, transformers

_GROUP = 128
_W4A16 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": _GROUP}
_INT4_STD = 4.32  # of a value that is uniform from -7 to 7


def build_in_int4(architecture: Architecture, device: str) -> Any:
    """Returns such a model in W4A16 with groups of 128. Each weight is drawn packed, so none is ever dense."""
    config = architecture.config()
    with torch.device("meta"):
        empty = transformers().AutoModelForCausalLM.from_config(config)
    config.quantization_config = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _W4A16}},
        "ignore": ["lm_head"],
    }
    torch.manual_seed(0)
    weights, std = dict[str, Tensor](), config.initializer_range
    for name, weight in empty.named_parameters():
        owner = empty.get_submodule(name.rpartition(".")[0])
        if isinstance(owner, torch.nn.Linear) and weight.ndim == 2 and owner is not empty.get_output_embeddings():
            weights |= {f"{name}_{part}": x for part, x in _packed(weight.shape, std, device).items()}
        else:
            dense = torch.ones(weight.shape, dtype=torch.bfloat16, device=device)
            weights[name] = dense if dense.ndim == 1 else dense.normal_(std=std)
    device_map = {"": torch.empty(0, device=device).device}
    return type(empty).from_pretrained(
        None, config=config, state_dict=weights, dtype=torch.bfloat16, device_map=device_map
    )


def _packed(shape: torch.Size, std: float, device: str) -> dict[str, Tensor]:
    rows, cols = shape
    low, high = torch.randint(1, 16, (2, rows, cols // 2), dtype=torch.uint8, device=device)
    scales = torch.empty((rows, cols // _GROUP), dtype=torch.bfloat16, device=device).uniform_(0.8, 1.2)
    words = (low | high << 4).view(torch.int32)
    return {"packed": words, "scale": scales * (std / _INT4_STD), "shape": torch.tensor(shape)}
