"""Tables of configurations: the user's own, which `megawatt tune` writes, before those that ship with megawatt."""

import contextlib
import functools
import json
import os
import re
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from megawatt.runtime.cache import cache_folder, locked, write_whole
from megawatt.runtime.device import DeviceInfo
from megawatt.runtime.replay import cache as plans

FORMAT_VERSION = 1
_SHIPPED = Path(__file__).with_name("tables")

Config = TypeVar("Config")  # a NamedTuple of integers
Entries = dict[str, dict[str, int]]

# Not per thread: a backward runs on autograd's own.
_trial: "Trial | None" = None
_chosen: dict[tuple[DeviceInfo, str], Any] = {}


class Trial:
    """While entered, sets some choices, and records each one that a launcher asks for, with its candidates."""

    def __init__(self, choices: Mapping[str, Any]) -> None:
        self.choices = choices
        self.asked: dict[str, Sequence[Any]] = {}
        self._pauses = contextlib.ExitStack()

    def __enter__(self) -> "Trial":
        global _trial
        _trial = self
        self._pauses.enter_context(plans.paused())
        return self

    def __exit__(self, *_: object) -> None:
        global _trial
        _trial = None
        self._pauses.close()


def tuned(card: DeviceInfo, key: str, candidates: Sequence[Config]) -> Config:
    """The candidate that a table names for `key`, or else the first."""
    if _trial is not None:
        _trial.asked[key] = candidates
        return _trial.choices.get(key, candidates[0])  # type: ignore[no-any-return]
    if (card, key) not in _chosen:
        _chosen[card, key] = _look_up(card, key, candidates)
    return _chosen[card, key]  # type: ignore[no-any-return]


def table_path(card: DeviceInfo) -> Path:
    return cache_folder() / "tuning" / f"{re.sub('[^a-z0-9]+', '-', card.name.lower()).strip('-')}.json"


def store(card: DeviceInfo, choices: Mapping[str, Any]) -> Path:
    """Adds to the user's table. A file that cannot be read is set aside, since a later release may have written it."""
    path = table_path(card)
    with locked(path):  # or another process could write between this read and this write
        try:
            entries = _read(path, card.arch, card.name)
        except ValueError:
            entries = {}
            handle, aside = tempfile.mkstemp(".ignored", f"{path.name}.", path.parent)
            os.close(handle)
            path.replace(aside)
        entries |= {key: config._asdict() for key, config in choices.items()}
        lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(entry)}" for key, entry in sorted(entries.items()))
        header = json.dumps({"version": FORMAT_VERSION, "arch": card.arch, "card": card.name})[:-1]
        write_whole(path, f'{header}, "entries": {{\n{lines}\n}}}}\n'.encode())
    forget()
    return path


def forget() -> None:
    """Makes the next choice read the tables again."""
    _chosen.clear()
    _tables.cache_clear()
    plans.forget()


def _look_up(card: DeviceInfo, key: str, candidates: Sequence[Any]) -> Any:
    for path, entries in _tables(card):
        if key in entries:
            # Only a candidate is known to build, and to be right.
            with contextlib.suppress(TypeError, ValueError):
                return candidates[candidates.index(type(candidates[0])(**entries[key]))]
            _warn(f"the entry {key!r} of {path}", "it is not a configuration of that kernel")
    return candidates[0]


@functools.cache
def _tables(card: DeviceInfo) -> list[tuple[Path, Entries]]:
    shipped = _SHIPPED / f"{card.arch}.json"
    tables = [(shipped, _read(shipped, card.arch))]
    if card.name:
        path = table_path(card)
        try:
            tables.insert(0, (path, _read(path, card.arch, card.name)))
        except ValueError as error:
            _warn(f"the tuning table {path}", str(error))
    return tables


def _read(path: Path, arch: str, name: str | None = None) -> Entries:
    try:
        table = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"it cannot be read ({error})") from error
    if not isinstance(table, dict) or "version" not in table:
        raise ValueError("it is not a tuning table")
    if table["version"] != FORMAT_VERSION:
        raise ValueError(f"it has format version {table['version']!r}, and this release reads {FORMAT_VERSION}")
    if table.get("arch") != arch or name not in (None, table.get("card")):
        raise ValueError(f"it was made on another card, {table.get('card')!r}")
    entries = table.get("entries")
    if not isinstance(entries, dict) or not all(isinstance(entry, dict) for entry in entries.values()):
        raise ValueError("its entries are damaged")
    return entries


def _warn(what: str, why: str) -> None:
    warnings.warn(f"megawatt ignores {what}: {why}. `megawatt tune` writes a new one.", stacklevel=3)
