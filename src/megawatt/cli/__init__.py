"""The `megawatt` command."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from megawatt import __version__
from megawatt.cli import diagnostics, kernels, models, serving
from megawatt.cli.terminal import UsageError
from megawatt.runtime.device import HAS_TRITON


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    split = words.index("--") if words[:1] == ["profile"] and "--" in words else len(words)
    arguments = _parser().parse_args(words[:split])
    if split < len(words):  # argparse takes no second run of positional arguments
        arguments.rest += words[split + 1 :]
    # Real weights would take the interpreter hours.
    without_interpreter = models.generate, serving.serve, models.sample, diagnostics.profile, diagnostics.doctor
    if not torch.cuda.is_available() and arguments.run not in without_interpreter:
        os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported, which is why commands import late
    try:
        if not HAS_TRITON and arguments.run not in (diagnostics.profile, diagnostics.doctor):
            raise UsageError("this needs Triton, which comes with PyTorch on Linux: pip install triton")
        return int(arguments.run(arguments))
    except (UsageError, ModuleNotFoundError, OSError, MemoryError) as error:
        print(f"megawatt: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="megawatt", description="Fused GPU kernels for the model you already have.")
    parser.add_argument("--version", action="version", version=f"megawatt {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[[argparse.Namespace], int], **options: Any) -> argparse.ArgumentParser:
        sub = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__, **options)
        sub.set_defaults(run=run)
        return sub

    command(models.demo).add_argument("--model", metavar="NAME_OR_PATH", help="a causal language model of transformers")
    command(kernels.check).add_argument(
        "names", nargs="*", metavar="OP", help="or a .py file of custom ops; default: all"
    )
    bench = command(kernels.bench)
    bench.add_argument("names", nargs="*", metavar="NAME", help="ops, workloads and .py files of ops; default: all")
    bench.add_argument(
        "--contenders", nargs="+", default=[], metavar="NAME", help="such as stock and megawatt; default: all"
    )
    bench.add_argument("--json", nargs="?", const="-", metavar="FILE", help="write JSON to FILE, or print it")
    command(kernels.tune).add_argument(
        "names", nargs="*", metavar="OP", help="or a .py file of ops; default: all that are tunable"
    )
    generate = command(models.generate)
    generate.add_argument("model", metavar="MODEL", help="the name or path of a causal language model of transformers")
    # With nargs="?", argparse would reject a prompt that follows an option.
    generate.add_argument(
        "prompt", metavar="[PROMPT]", help="without one, --chat holds a conversation"
    ).required = False
    generate.add_argument("--chat", action="store_true", help="use the model's chat template")
    generate.add_argument("--max-new-tokens", type=int, default=256, metavar="N", help="default: 256")
    generate.add_argument("--temperature", type=float, metavar="T", help="0 for greedy; default: the model's")
    generate.add_argument("--top-p", type=float, metavar="P")
    generate.add_argument("--seed", type=int)
    generate.add_argument("--precision", choices=["int8"])
    # With another prefix, the options that are meant for transformers, --help among them, are plain words here.
    command(serving.serve, prefix_chars="+", add_help=False).add_argument("rest", nargs="*", metavar="OPTION")
    sample = command(models.sample)
    sample.add_argument("model", metavar="MODEL", help="the name or path of a pipeline of diffusers")
    sample.add_argument("prompt", metavar="PROMPT", nargs="?", help="text or a class, if the pipeline takes one")
    sample.add_argument("--output", type=Path, metavar="FILE", help="default: a new sample-N.png in this folder")
    sample.add_argument("--steps", type=int, metavar="N", help="default: the pipeline's")
    sample.add_argument("--guidance-scale", type=float, metavar="G")
    sample.add_argument("--seed", type=int)
    profile = command(diagnostics.profile)
    profile.add_argument("script", type=Path, metavar="SCRIPT", help="a Python script, or a profile saved as .json")
    profile.add_argument("rest", nargs="*", metavar="-- ARGUMENT", help="for the script")
    profile.add_argument("--output", type=Path, action="append", default=[], metavar="FILE", help=".html or .json")
    profile.add_argument("--before", type=Path, metavar="FILE", help="a saved profile to compare with")
    profile.add_argument(
        "--card", metavar="NAME", help="the GPU to estimate for, if nothing runs on one; default: H100"
    )
    lab = command(diagnostics.lab)
    lab.add_argument("names", nargs="*", metavar="NAME", help="default: all")
    lab.add_argument("--output", type=Path, metavar="FOLDER", help="for the plots; default: a new lab-N here")
    command(diagnostics.doctor)
    return parser
