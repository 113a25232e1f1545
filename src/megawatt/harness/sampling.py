"""Benchmarks of whole pipelines: the text encoders, a few steps of the denoiser, and the VAE."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from megawatt.harness.bench import why_missing
from megawatt.harness.contenders import Selection, role_of
from megawatt.harness.pipelines import PIPELINES, PROMPT, BenchPipeline
from megawatt.harness.results import Row, Table
from megawatt.harness.training import release_memory
from megawatt.measure.resources import GIB
from megawatt.measure.roofline import Roofline
from megawatt.measure.timing import wall_ms
from megawatt.patch.optimize import optimize, restore

_MAX_ERROR = 0.1  # against stock's image, relative to its spread. Both are in bf16, and fp32 would not fit


def bench_pipeline(name: str, _: Roofline, selection: Selection) -> Table:
    recipe, missing = PIPELINES[name], why_missing("diffusers") or why_missing("transformers")
    table = Table(name, f"{recipe.label}, bf16", f"one call of {recipe.arguments['num_inference_steps']} steps")
    table.rows = [Row(x, role_of(x), note=missing or "") for x in ("stock", "megawatt") if selection.selects(x)]
    if missing or not table.rows:
        return table
    try:
        sample = partial(recipe.sample, pipeline := recipe.build())
        expected = sample().cpu()
        for row in table.rows:
            (optimize if row.role == "ours" else restore)(pipeline)
            _measure(sample, expected, row)
    except torch.OutOfMemoryError:
        for row in table.rows:
            row.note = row.note if row.ms else "out of memory"
    return table


def _measure(sample: Callable[..., Tensor], expected: Tensor, row: Row) -> None:
    first_ms = wall_ms(sample)
    if not (error := _error_of(sample().cpu(), expected)) <= _MAX_ERROR:
        row.mark_wrong(f"it is {error:.2g} away from stock's image")
        return
    release_memory()
    torch.cuda.reset_peak_memory_stats()
    row.ms = min(wall_ms(sample) for _ in range(2))
    row.gib = torch.cuda.max_memory_reserved() / GIB
    if row.role == "ours":
        row.note = f"the first call took {(first_ms - row.ms) / 1000:.1f} s longer"
    # Some networks have a shape for each length. The rows take different ones, since cuDNN keeps a plan for each.
    new_ms = [wall_ms(partial(sample, prompt=PROMPT + "." * n)) for n in ((1, 2) if row.role == "ours" else (3, 4))]
    row.add_note(f"two prompts of new lengths took {new_ms[0]:.0f} and {new_ms[1]:.0f} ms")


def _error_of(image: Tensor, expected: Tensor) -> float:
    return float((image.float() - expected.float()).square().mean().sqrt() / expected.float().std())


def first_image_ms() -> float:
    return _extra_wait_ms(PIPELINES["flux-pipeline"])


def first_video_ms() -> float:
    return _extra_wait_ms(PIPELINES["wan-pipeline"])


def _extra_wait_ms(recipe: BenchPipeline) -> float:
    """Returns how much longer `optimize` and the first call take than the second call."""
    pipeline = recipe.build()
    return wall_ms(lambda: recipe.sample(optimize(pipeline))) - wall_ms(lambda: recipe.sample(pipeline))
