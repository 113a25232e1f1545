"""Argument checks, tables and progress bars that the commands share."""

import itertools
import os
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Table as Grid


class UsageError(Exception):
    pass


def can_write(path: Path) -> bool:
    return not path.is_dir() and path.parent.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)


def unused_path(pattern: str) -> Path:
    """Returns the path that `pattern` gives for the first number at which no file exists."""
    return next(path for count in itertools.count(1) if not os.path.lexists(path := Path(pattern.format(count))))


def select_names(names: Sequence[str], known: Collection[str]) -> list[str]:
    """Returns `names` without repeats, or all of `known` if there are none. An unknown name is a UsageError."""
    for name in names:
        if name not in known:
            raise UsageError(f"there is no {name!r}; choose from {', '.join(known)}")
    return list(dict.fromkeys(names or known))


def new_console(stderr: bool = False) -> Console:
    # No markup: a model's name or path is text.
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 160
    return console


def new_progress() -> Progress:
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), MofNCompleteColumn(), TimeElapsedColumn()
    console = new_console(stderr=True)
    return Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)


def announce(progress: Progress, task: TaskID, text: str) -> None:
    if progress.disable and progress.tasks[0].description != text:
        progress.console.print(text, soft_wrap=True)
    progress.update(task, description=text)


def grid(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> Grid:
    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, title in enumerate(columns):
        grid.add_column(title, justify="right" if index and title not in ("", "backend") else "left")
    for row in rows:
        grid.add_row(*row)
    return grid
