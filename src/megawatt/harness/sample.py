"""`megawatt sample`: one image from a diffusers pipeline."""

import inspect
from typing import Any

import torch

from megawatt.harness.denoisers import diffusers
from megawatt.patch.optimize import optimize


def sample_image(name: str, prompt: str | None, seed: int | None, **options: Any) -> Any:
    """Returns one PIL image. `options` go to the pipeline, and None leaves an option at its default."""
    on_gpu = torch.cuda.is_available()
    pipelines = diffusers().DiffusionPipeline
    # A pipeline without a tokenizer is small, and hands its result to NumPy, which has no bfloat16.
    is_large = on_gpu and "tokenizer" in pipelines.load_config(name)
    pipe = pipelines.from_pretrained(name, dtype=torch.bfloat16 if is_large else torch.float32)
    parameters = inspect.signature(pipe.__call__).parameters
    options = {option: value for option, value in options.items() if value is not None}
    if "prompt" in parameters or "class_labels" in parameters:
        if prompt is None:
            raise ValueError("it needs a prompt" if "prompt" in parameters else "it needs a class, as its prompt")
        if "prompt" in parameters:
            options["prompt"] = prompt
        else:
            options["class_labels"] = _class_labels(pipe, prompt)
    elif prompt is not None:
        raise ValueError("it takes no prompt")
    if unknown := options.keys() - parameters.keys():
        raise ValueError(f"it takes no {min(unknown)}")
    optimize(pipe.to("cuda" if on_gpu else "cpu"))
    generator = torch.Generator().manual_seed(torch.seed() if seed is None else seed)
    images = getattr(pipe(**options, generator=generator), "images", None)
    if not images or not hasattr(images[0], "save"):
        raise ValueError("it returns no images")
    return images[0]


def _class_labels(pipe: Any, prompt: str) -> list[int]:
    if not prompt.isdecimal():
        return list(pipe.get_label_ids([prompt]))
    if int(prompt) >= (count := pipe.transformer.config.num_embeds_ada_norm):
        raise ValueError(f"its classes are numbered from 0 to {count - 1}, and got {prompt}")
    return [int(prompt)]
