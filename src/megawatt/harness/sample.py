"""`megawatt sample`: one picture from a pipeline of diffusers."""

import inspect
from typing import Any

import torch

from megawatt.harness.denoisers import diffusers
from megawatt.patch.optimize import optimize


def sample_image(name: str, prompt: str | None, seed: int | None, **options: Any) -> Any:
    """The pipeline shows its own progress. Its options have its names, and None leaves one at its default."""
    on_gpu = torch.cuda.is_available()
    pipelines = diffusers().DiffusionPipeline
    # One that reads no text is small, and hands its result to NumPy, which has no bfloat16.
    is_large = on_gpu and "tokenizer" in pipelines.load_config(name)
    pipe = pipelines.from_pretrained(name, dtype=torch.bfloat16 if is_large else torch.float32)
    takes = inspect.signature(pipe.__call__).parameters
    options = {option: value for option, value in options.items() if value is not None}
    if "prompt" in takes or "class_labels" in takes:
        if prompt is None:
            raise ValueError("it needs a prompt" if "prompt" in takes else "it needs a class, as its prompt")
        if "prompt" in takes:
            options["prompt"] = prompt
        else:
            options["class_labels"] = _classes(pipe, prompt)
    elif prompt is not None:
        raise ValueError("it takes no prompt")
    if unknown := options.keys() - takes.keys():
        raise ValueError(f"it takes no {min(unknown)}")
    optimize(pipe.to("cuda" if on_gpu else "cpu"))
    generator = torch.Generator().manual_seed(torch.seed() if seed is None else seed)
    pictures = getattr(pipe(**options, generator=generator), "images", None)
    if not pictures or not hasattr(pictures[0], "save"):
        raise ValueError("it makes no pictures")
    return pictures[0]


def _classes(pipe: Any, prompt: str) -> Any:
    if not prompt.isdecimal():
        return pipe.get_label_ids([prompt])
    if int(prompt) >= (count := pipe.transformer.config.num_embeds_ada_norm):
        raise ValueError(f"its classes are numbered from 0 to {count - 1}, and got {prompt}")
    return [int(prompt)]
