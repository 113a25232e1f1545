"""The commands that explain. They import late, since Triton reads its settings when it is imported."""

import argparse
import os
import runpy
import sys
import traceback
from pathlib import Path
from unittest import mock

import torch

from megawatt.cli.terminal import UsageError, can_write, chosen, grid, new_console, unused
from megawatt.measure.charts import as_text
from megawatt.measure.roofline import published
from megawatt.profiler.profile import profile_once
from megawatt.profiler.report import Profile, check_ending


def profile(arguments: argparse.Namespace) -> int:
    """Run a script once, and say where its time goes and what would save the most."""
    path, outputs = arguments.script, [output.absolute() for output in arguments.output]  # the script may change folder
    try:
        sheet, before = published(arguments.card), arguments.before and Profile.load(arguments.before)
        for output in outputs:
            check_ending(output)
            if not can_write(output):
                raise UsageError(f"--output needs a file that can be written, and got {str(output)!r}")
        if not path.is_file():
            raise UsageError(f"there is no file {str(path)!r}")
        saved = Profile.load(path) if path.suffix.lower() == ".json" else None
    except ValueError as error:
        raise UsageError(str(error)) from error
    script = _Script(path, arguments.rest)
    report = saved or profile_once(path.name, script.run, sheet)
    if script.status:
        report.notes.append(f"The script ended early, with status {script.status}.")
    report = before.compare(report) if before else report
    for output in outputs:
        report.save(output)
    new_console().print(str(report), soft_wrap=True)
    return script.status


class _Script:
    """Runs as under `python`. What ran before an error or an interrupt is still reported."""

    def __init__(self, path: Path, arguments: list[str]) -> None:
        self.path, self.arguments, self.status = path, arguments, 0

    def run(self) -> None:
        folder = str(self.path.resolve().parent)
        with mock.patch.multiple(sys, argv=[str(self.path), *self.arguments], path=[folder, *sys.path]):
            try:
                runpy.run_path(str(self.path), run_name="__main__")
            except SystemExit as ending:
                if not isinstance(ending.code, int | None):
                    print(ending.code, file=sys.stderr)
                self.status = int(ending.code or 0) if isinstance(ending.code, int | None) else 1
            except KeyboardInterrupt:
                self.status = 130
            except Exception:
                traceback.print_exc()
                self.status = 1


def doctor(_: argparse.Namespace) -> int:
    """Print versions, the card and the backends in use, for a bug report."""
    from megawatt.harness.doctor import backends, facts

    console = new_console()
    for name, value in facts():
        console.print(f"{name:<16} {as_text(value)}", soft_wrap=True)
    console.print("", grid(("op", "default", "backends that take it"), backends()), sep="\n")
    return 0


def lab(arguments: argparse.Namespace) -> int:
    """Predict, check, measure and plot each principle of GPU speed."""
    from megawatt.lab import EXPERIMENTS
    from megawatt.lab.bench import Lab
    from megawatt.lab.figures import Notebook

    names, folder = chosen(arguments.names, EXPERIMENTS), arguments.output or unused("lab-{}")
    try:
        bench = Lab()
    except ValueError as error:
        raise UsageError(str(error)) from error
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise UsageError(f"--output needs a folder that can be written, and got {str(folder)!r}")
    console, notebook = new_console(), Notebook(bench.card, bench.sheet.card)
    console.print(f"Predictions are from the limits of the {bench.sheet.card}.", soft_wrap=True)
    if not torch.cuda.is_available():
        console.print("No GPU: nothing is measured. Results are checked at small sizes, where they can be.")
    for name in names:
        for figure in EXPERIMENTS[name](bench):
            notebook.figures.append(figure)
            notebook.save(folder)  # after each, so that an interrupted run keeps what it measured
            console.print(f"\n{name}: {figure.title}", style="bold", soft_wrap=True)
            console.print(*filter(None, (figure.remark, grid(*figure.table()))), sep="\n")
    console.print(f"\nThe plots and lab.json are in {folder}", soft_wrap=True)
    return 1 if any(point.is_wrong for figure in notebook.figures for point in figure.points) else 0
