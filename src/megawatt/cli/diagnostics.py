"""The `profile`, `doctor` and `lab` commands. They import late, since Triton reads its settings at import."""

import argparse
import os
import runpy
import sys
import traceback
from pathlib import Path
from unittest import mock

import torch

from megawatt.cli.terminal import UsageError, can_write, grid, new_console, select_names, unused_path
from megawatt.measure.charts import printable
from megawatt.measure.roofline import published
from megawatt.profiler.profile import profile_once
from megawatt.profiler.report import Profile, check_suffix


def profile(arguments: argparse.Namespace) -> int:
    """Run a script once, and report where its time goes and which changes would save the most."""
    path, outputs = arguments.script, [output.absolute() for output in arguments.output]  # the script may change folder
    try:
        roofline, before = published(arguments.card), arguments.before and Profile.load(arguments.before)
        for output in outputs:
            check_suffix(output)
            if not can_write(output):
                raise UsageError(f"--output needs a file that can be written, and got {str(output)!r}")
        if not path.is_file():
            raise UsageError(f"there is no file {str(path)!r}")
        saved = Profile.load(path) if path.suffix.lower() == ".json" else None
    except ValueError as error:
        raise UsageError(str(error)) from error
    script = _Script(path, arguments.rest)
    report = saved or profile_once(path.name, script.run, roofline)
    if script.status:
        report.notes.append(f"The script ended early, with status {script.status}.")
    report = before.compare(report) if before else report
    for output in outputs:
        report.save(output)
    new_console().print(str(report), soft_wrap=True)
    return script.status


class _Script:
    """Runs a script as `python` would. What ran before an error or an interrupt is still reported."""

    def __init__(self, path: Path, arguments: list[str]) -> None:
        self.path, self.arguments, self.status = path, arguments, 0

    def run(self) -> None:
        folder = str(self.path.resolve().parent)
        with mock.patch.multiple(sys, argv=[str(self.path), *self.arguments], path=[folder, *sys.path]):
            try:
                runpy.run_path(str(self.path), run_name="__main__")
            except SystemExit as exit_request:
                if not isinstance(exit_request.code, int | None):
                    print(exit_request.code, file=sys.stderr)
                self.status = int(exit_request.code or 0) if isinstance(exit_request.code, int | None) else 1
            except KeyboardInterrupt:
                self.status = 130
            except Exception:
                traceback.print_exc()
                self.status = 1


def doctor(_: argparse.Namespace) -> int:
    """Print versions, GPUs and the backends in use, for a bug report."""
    from megawatt.harness.doctor import backends, facts

    console = new_console()
    for name, value in facts():
        console.print(f"{name:<16} {printable(value)}", soft_wrap=True)
    console.print("", grid(("op", "default", "supported backends"), backends()), sep="\n")
    return 0


def lab(arguments: argparse.Namespace) -> int:
    """Run experiments that predict, check, measure and plot each principle of GPU performance."""
    from megawatt.lab import EXPERIMENTS
    from megawatt.lab.context import Lab
    from megawatt.lab.figures import LabResults

    names, folder = select_names(arguments.names, EXPERIMENTS), arguments.output or unused_path("lab-{}")
    try:
        context = Lab()
    except ValueError as error:
        raise UsageError(str(error)) from error
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise UsageError(f"--output needs a folder that can be written, and got {str(folder)!r}")
    console, results = new_console(), LabResults(context.gpu_name, context.roofline.card)
    console.print(f"Predictions are from the peak rates of the {context.roofline.card}.", soft_wrap=True)
    if not torch.cuda.is_available():
        console.print("No GPU: nothing is measured. Results are checked at small sizes, where they can be.")
    for name in names:
        for figure in EXPERIMENTS[name](context):
            results.figures.append(figure)
            results.save(folder)  # after each, so that an interrupted run keeps what it measured
            console.print(f"\n{name}: {figure.title}", style="bold", soft_wrap=True)
            console.print(*filter(None, (figure.remark, grid(*figure.table()))), sep="\n")
    console.print(f"\nThe plots and lab.json are in {folder}", soft_wrap=True)
    return 1 if any(point.is_wrong for figure in results.figures for point in figure.points) else 0
