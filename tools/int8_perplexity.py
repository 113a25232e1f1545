"""Prints a model's perplexity with its weights as they are, and as `precision="int8"` rounds them. Needs no GPU.

The text is the start of Python's own help topics, so it differs a little between versions of Python.
"""

import argparse
import math
import platform
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from megawatt.engines.decode.int8 import fake_quantize

WINDOW = 1024  # tokens, each scored from those before it in its window


def perplexity(model: Any, windows: Tensor) -> float:
    return math.exp(sum(float(model(row, labels=row).loss) for row in windows.split(1)) / len(windows))


def round_linear_layers(model: nn.Module) -> None:
    """Gives each linear layer a new, rounded parameter, so that an embedding tied to the head keeps its values."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.weight = nn.Parameter(fake_quantize(layer.weight))
        elif isinstance(layer, transformers.Conv1D):
            layer.weight = nn.Parameter(fake_quantize(layer.weight.t()).t())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", metavar="MODEL")
    parser.add_argument("--windows", type=int, default=16, metavar="N", help=f"of {WINDOW} tokens; default: 16")
    arguments = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer("\n".join(text for _, text in sorted(topics.items())), verbose=False).input_ids
    if not 1 <= arguments.windows <= len(tokens) // WINDOW:
        parser.error(f"--windows must be from 1 to {len(tokens) // WINDOW}")
    windows = torch.tensor(tokens[: arguments.windows * WINDOW]).view(-1, WINDOW)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    before = perplexity(model, windows)
    round_linear_layers(model)
    after = perplexity(model, windows)
    print(f"{arguments.model}, {len(windows)} x {WINDOW} tokens of the help of Python {platform.python_version()}")
    print(f"perplexity: {before:.3f} as it is, {after:.3f} in int8 ({after / before - 1:+.2%})")


if __name__ == "__main__":
    main()
