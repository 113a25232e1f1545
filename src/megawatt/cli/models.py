"""The commands that run a model. They import late, since Triton reads its settings when it is imported."""

import argparse
import io

import torch

from megawatt.cli.terminal import UsageError, announce, can_write, grid, new_console, new_progress, unused
from megawatt.runtime.cache import save_file

_NO_GPU = "No GPU: PyTorch's own ops ran on the CPU, so this says nothing of megawatt's speed."


def demo(arguments: argparse.Namespace) -> int:
    """Train a model stock and optimized, and compare."""
    from megawatt.harness.demo import run_demo

    with new_progress() as progress:
        task = progress.add_task("", total=None)
        try:
            demo = run_demo(arguments.model, lambda text: announce(progress, task, text))
        except ValueError as error:
            if arguments.model is None:
                raise
            raise UsageError(f"cannot train {arguments.model}: {error}") from error
    both = demo.stock, demo.optimized
    rows = [
        [f"loss, step {step + 1}", *(f"{run.losses[step]:.4f}" for run in both), ""]
        for step in range(len(both[0].losses))
    ]
    if demo.stock.cost is not None and demo.optimized.cost is not None:
        for label, stock, ours in zip(
            ("ms a step", "peak GiB", "joules a step"), demo.stock.cost, demo.optimized.cost, strict=True
        ):
            rows.append(
                [label, f"{stock:.1f}", f"{ours:.1f}", f"{ours / stock:.0%}"]
                if stock and ours
                else [label, "not measured", "", ""]
            )
    console = new_console()
    console.print(demo.optimized.explanation, "", sep="\n", soft_wrap=True)
    console.print(
        f"{demo.subject}, on {torch.cuda.get_device_name() if demo.stock.cost else 'the CPU'}", soft_wrap=True
    )
    console.print(grid(("", "stock", "megawatt", "of stock" if demo.stock.cost else ""), rows))
    if demo.stock.cost is None:
        console.print(
            "No GPU: the Triton kernels ran in the interpreter. This shows correctness, not speed.", soft_wrap=True
        )
    console.print("The losses agree." if demo.losses_agree else "The losses DIFFER.")
    return 0 if demo.losses_agree else 1


def generate(arguments: argparse.Namespace) -> int:
    """Stream a model's text for a prompt, and say what it cost."""
    from megawatt.harness.generate import TextGenerator

    given = {name: value for name in ("temperature", "top_p") if (value := getattr(arguments, name)) is not None}
    options = {"do_sample": False} if arguments.temperature == 0 else given | {"do_sample": True} if given else {}
    try:
        writer = TextGenerator(arguments.model, arguments.precision)
        cost = writer.write(
            arguments.prompt, arguments.chat, arguments.seed, max_new_tokens=arguments.max_new_tokens, **options
        )
    except ValueError as error:
        raise UsageError(f"cannot generate with {arguments.model}: {error}") from error
    energy = "not measured" if cost.joules is None else f"{cost.joules / cost.tokens:.3g}"
    print(f"\n{cost.tokens} tokens; tokens a second: {cost.tokens / cost.seconds:.1f}; joules a token: {energy}")
    if not writer.on_gpu:
        print(_NO_GPU)
    return 0


def sample(arguments: argparse.Namespace) -> int:
    """Write one picture from a diffusion pipeline, as a PNG."""
    from megawatt.harness.sample import sample_image

    output = arguments.output or unused("sample-{}.png")
    if not can_write(output):
        raise UsageError(f"--output needs a file that can be written, and got {str(output)!r}")
    if arguments.steps is not None and arguments.steps < 1:
        raise UsageError(f"--steps must be at least 1, and got {arguments.steps}")
    options = {"num_inference_steps": arguments.steps, "guidance_scale": arguments.guidance_scale}
    try:
        picture = sample_image(arguments.model, arguments.prompt, arguments.seed, **options)
    except ValueError as error:
        raise UsageError(f"cannot sample from {arguments.model}: {error}") from error
    picture.save(png := io.BytesIO(), format="PNG")
    save_file(output, png.getvalue())
    print(f"Wrote {output}, {picture.width} x {picture.height}")
    if not torch.cuda.is_available():
        print(_NO_GPU)
    return 0
