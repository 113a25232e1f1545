"""Tuning tables of kernel configurations. The user's, which `megawatt tune` writes, overrides the shipped one."""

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

from megawatt.runtime.cache import cache_folder, locked, write_atomically
from megawatt.runtime.replay import cache as plans
from megawatt.runtime.targets import DeviceInfo

FORMAT_VERSION = 1
_SHIPPED = Path(__file__).with_name("tables")

Config = TypeVar("Config")  # a NamedTuple of integers
Entries = dict[str, dict[str, int]]

# Not thread-local, since a backward runs on an autograd thread.
_trial: "Trial | None" = None
_chosen: dict[tuple[DeviceInfo, str], Any] = {}


class Trial:
    """While entered, overrides some choices, and records each key that a launcher asks for, with its candidates."""

    def __init__(self, choices: Mapping[str, Any]) -> None:
        self.choices = choices
        self.asked: dict[str, Sequence[Any]] = {}
        self._pauses = contextlib.ExitStack()

    def __enter__(self) -> "Trial":
        global _trial
        _trial = self
        self._pauses.enter_context(plans.paused.set_to(True))
        return self

    def __exit__(self, *_: object) -> None:
        global _trial
        _trial = None
        self._pauses.close()


def tuned(device: DeviceInfo, key: str, candidates: Sequence[Config]) -> Config:
    """Returns the candidate that a table names for `key`, or else the first."""
    if _trial is not None:
        _trial.asked[key] = candidates
        return _trial.choices.get(key, candidates[0])  # type: ignore[no-any-return]
    if (device, key) not in _chosen:
        _chosen[device, key] = _look_up(device, key, candidates)
    return _chosen[device, key]  # type: ignore[no-any-return]


def table_path(device: DeviceInfo) -> Path:
    return cache_folder() / "tuning" / f"{re.sub('[^a-z0-9]+', '-', device.name.lower()).strip('-')}.json"


def store(device: DeviceInfo, choices: Mapping[str, Any]) -> Path:
    """Adds to the user's table. A file that cannot be read is set aside, since a later release may have written it."""
    path = table_path(device)
    with locked(path):  # or another process could write between this read and this write
        try:
            entries = _read(path, device.arch, device.name)
        except ValueError:
            entries = {}
            handle, backup = tempfile.mkstemp(".ignored", f"{path.name}.", path.parent)
            os.close(handle)
            path.replace(backup)
        entries |= {key: config._asdict() for key, config in choices.items()}
        lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(entry)}" for key, entry in sorted(entries.items()))
        header = json.dumps({"version": FORMAT_VERSION, "arch": device.arch, "card": device.name})[:-1]
        write_atomically(path, f'{header}, "entries": {{\n{lines}\n}}}}\n'.encode())
    forget()
    return path


def forget() -> None:
    """Makes the next choice read the tables again."""
    _chosen.clear()
    _tables.cache_clear()
    plans.forget()


def _look_up(device: DeviceInfo, key: str, candidates: Sequence[Any]) -> Any:
    for path, entries in _tables(device):
        if key in entries:
            # Only a candidate is known to build, and to be right.
            with contextlib.suppress(TypeError, ValueError):
                return candidates[candidates.index(type(candidates[0])(**entries[key]))]
            _warn(f"the entry {key!r} of {path}", "it is not a configuration of that kernel")
    return candidates[0]


@functools.cache
def _tables(device: DeviceInfo) -> list[tuple[Path, Entries]]:
    shipped = _SHIPPED / f"{device.arch}.json"
    tables = [(shipped, _read(shipped, device.arch))]
    if device.name:
        path = table_path(device)
        try:
            tables.insert(0, (path, _read(path, device.arch, device.name)))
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
        raise ValueError(f"it was made on another GPU, {table.get('card')!r}")
    entries = table.get("entries")
    if not isinstance(entries, dict) or not all(isinstance(entry, dict) for entry in entries.values()):
        raise ValueError("its entries are damaged")
    return entries


def _warn(what: str, why: str) -> None:
    warnings.warn(f"megawatt ignores {what}: {why}. `megawatt tune` writes a new one.", stacklevel=3)
