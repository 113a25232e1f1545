"""The `demo`, `generate` and `sample` commands. They import late, since Triton reads its settings at import."""

import argparse
import io
from pathlib import Path

import torch

from megawatt.cli.terminal import UsageError, announce, can_write, grid, new_console, new_progress, unused_path
from megawatt.runtime.cache import save_file

_NO_GPU = "No GPU: stock PyTorch ops ran on the CPU, so this says nothing of megawatt's speed."


def demo(arguments: argparse.Namespace) -> int:
    """Train a model with and without megawatt, and compare the two runs."""
    from megawatt.harness.demo import run_demo

    _check_folder(arguments.model or "")
    with new_progress() as progress:
        task = progress.add_task("", total=None)
        try:
            demo = run_demo(arguments.model, lambda text: announce(progress, task, text))
        except ValueError as error:
            if arguments.model is None:
                raise
            raise UsageError(f"cannot train {arguments.model}: {error}") from error
    runs = demo.stock, demo.optimized
    rows = [
        [f"loss, step {step + 1}", *(f"{run.losses[step]:.4f}" for run in runs), ""]
        for step in range(len(runs[0].losses))
    ]
    if demo.stock.cost is not None and demo.optimized.cost is not None:
        for label, stock, ours in zip(
            ("ms per step", "peak GiB", "joules per step"), demo.stock.cost, demo.optimized.cost, strict=True
        ):
            rows.append(
                [label, f"{stock:.1f}", f"{ours:.1f}", f"{ours / stock:.0%}"]
                if stock and ours
                else [label, "not measured", "", ""]
            )
    console = new_console()
    console.print(demo.optimized.explanation, "", sep="\n", soft_wrap=True)
    console.print(
        f"{demo.description}, on {torch.cuda.get_device_name() if demo.stock.cost else 'the CPU'}", soft_wrap=True
    )
    console.print(grid(("", "stock", "megawatt", "of stock" if demo.stock.cost else ""), rows))
    if demo.stock.cost is None:
        console.print(
            "No GPU: the Triton kernels ran in the interpreter. This shows correctness, not speed.", soft_wrap=True
        )
    console.print("The losses agree." if demo.losses_agree else "The losses DIFFER.")
    return 0 if demo.losses_agree else 1


def generate(arguments: argparse.Namespace) -> int:
    """Stream a model's completion of a prompt, and report its speed and energy; or hold a conversation."""
    from megawatt.harness.chat import converse
    from megawatt.harness.generate import TextGenerator

    _check_folder(arguments.model)
    if arguments.prompt is None and not arguments.chat:
        raise UsageError("give a prompt, or --chat to hold a conversation")
    sampling = {name: value for name in ("temperature", "top_p") if (value := getattr(arguments, name)) is not None}
    options = {"do_sample": False} if arguments.temperature == 0 else sampling | {"do_sample": True} if sampling else {}
    options["max_new_tokens"] = arguments.max_new_tokens
    try:
        generator = TextGenerator(arguments.model, arguments.precision, arguments.chat)
        if arguments.prompt is None:
            converse(generator.model, generator.tokenizer, arguments.seed, **options)
            return 0
        cost = generator.generate(arguments.prompt, arguments.chat, arguments.seed, **options)
    except ValueError as error:
        raise UsageError(f"cannot generate with {arguments.model}: {error}") from error
    energy = "not measured" if cost.joules is None else f"{cost.joules / cost.tokens:.3g}"
    print(f"\n{cost.tokens} tokens; tokens per second: {cost.tokens / cost.seconds:.1f}; joules per token: {energy}")
    if not generator.on_gpu:
        print(_NO_GPU)
    return 0


def sample(arguments: argparse.Namespace) -> int:
    """Sample one image from a diffusion pipeline, and save it as a PNG."""
    from megawatt.harness.sample import sample_image

    _check_folder(arguments.model)
    output = arguments.output or unused_path("sample-{}.png")
    if not can_write(output):
        raise UsageError(f"--output needs a file that can be written, and got {str(output)!r}")
    if arguments.steps is not None and arguments.steps < 1:
        raise UsageError(f"--steps must be at least 1, and got {arguments.steps}")
    options = {"num_inference_steps": arguments.steps, "guidance_scale": arguments.guidance_scale}
    try:
        image = sample_image(arguments.model, arguments.prompt, arguments.seed, **options)
    except ValueError as error:
        raise UsageError(f"cannot sample from {arguments.model}: {error}") from error
    image.save(png := io.BytesIO(), format="PNG")
    save_file(output, png.getvalue())
    print(f"Wrote {output}, {image.width} x {image.height}")
    if not torch.cuda.is_available():
        print(_NO_GPU)
    return 0


def _check_folder(model: str) -> None:
    """Raises for a path that does not exist, which the loaders would report as a malformed name on the Hub."""
    if model.startswith((".", "/")) and not Path(model).exists():
        raise UsageError(f"there is no folder {model}")
