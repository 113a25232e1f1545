"""Language models with published shapes and random weights, and real text to train them on."""

import importlib
import sysconfig
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

LLAMA_1B = {
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
}
LLAMA_8B = LLAMA_1B | {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "tie_word_embeddings": False,
}
SMOLLM2_135M = {
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49_152,
}
TINY = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 256,
}


def transformers() -> Any:
    try:
        return importlib.import_module("transformers")
    except ImportError as error:
        raise ModuleNotFoundError("this needs transformers: pip install 'transformers>=5.17'") from error


def llama(shape: dict[str, int], device: str, dtype: torch.dtype, seed: int = 0) -> Any:
    """The same weights for the same seed, up to the rounding to `dtype`."""
    config = transformers().LlamaConfig(**{"tie_word_embeddings": True} | shape, max_position_embeddings=131_072)
    torch.manual_seed(seed)
    with torch.device(device):
        model = transformers().LlamaForCausalLM(config)
    for parameter in model.parameters():  # the rotary frequencies stay in fp32, as from_pretrained leaves them
        parameter.data = parameter.data.to(dtype)
    return model.train()


def library_source(size: int) -> bytes:
    """The source of Python's standard library, repeated if there is less of it than `size`."""
    text = b""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        if len(text) < size:
            text += path.read_bytes()
    return (text * (size // len(text) + 1))[:size]


def byte_batches(steps: int, rows: int, length: int, device: str) -> Tensor:
    """[steps, rows, length], with each byte as a token and the rows shuffled."""
    tokens = torch.frombuffer(bytearray(library_source(steps * rows * length)), dtype=torch.uint8).view(-1, length)
    order = torch.randperm(len(tokens), generator=torch.Generator().manual_seed(0))
    return tokens[order].view(steps, rows, length).long().to(device)
