"""The `Profile` that `megawatt.profile` returns, and its JSON format."""

import dataclasses
import json
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megawatt.measure.roofline import Roofline
from megawatt.profiler.entries import Entry, Finding
from megawatt.profiler.page import render_html
from megawatt.profiler.text import render_text
from megawatt.runtime.cache import save_file

FORMAT_VERSION = 1


@dataclass(repr=False)
class Profile:
    """The result of `profile`. Print it, `save` it, or `compare` it with a later one."""

    subject: str
    roofline: Roofline
    total: Entry  # its time is the GPU's busy time
    wall_ms: float | None = None
    idle_ms: float | None = None
    peak_gib: float | None = None
    joules: float | None = None
    ops: list[Entry] = field(default_factory=list)
    modules: list[Entry] = field(default_factory=list)
    kinds: list[Entry] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    before: "Profile | None" = None

    @property
    def is_estimate(self) -> bool:
        return not self.roofline.is_measured

    def compare(self, after: "Profile") -> "Profile":
        """Returns a copy of `after` that shows this profile beside it."""
        if not isinstance(after, Profile):
            raise TypeError(f"after must be a Profile, got {type(after).__name__}")
        return dataclasses.replace(after, before=dataclasses.replace(self, before=None))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML page or JSON, according to the path's suffix."""
        check_suffix(path := Path(path))
        stored = {"version": FORMAT_VERSION, "estimate": self.is_estimate} | dataclasses.asdict(self)
        text = json.dumps(stored, indent=1) if path.suffix.lower() == ".json" else render_html(self)
        save_file(path, f"{text}\n".encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Profile":
        """Reads the JSON that `save` wrote."""
        try:
            stored = json.loads(Path(path).read_bytes())
            if (version := stored.pop("version")) != FORMAT_VERSION:
                raise ValueError(f"it has format version {version!r}, and this release reads {FORMAT_VERSION}")
            profile = _from_json(stored)
            str(profile)  # rendering reads every field, so it validates them
        except KeyError as error:
            raise ValueError(f"{path} is not a saved profile: it has no {error}") from error
        except (ValueError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
            raise ValueError(f"{path} is not a saved profile: {error}") from error
        return profile

    def __repr__(self) -> str:
        return render_text(self)


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm", ".json"):
        raise ValueError(f"a profile is saved as .html or .json, and the name is {str(path)!r}")


def _from_json(stored: dict[str, Any]) -> Profile:
    stored.pop("estimate", None)
    fields: dict[str, Any] = {name: [Entry(**each) for each in stored[name]] for name in ("ops", "modules", "kinds")}
    fields |= {"roofline": Roofline(**stored["roofline"]), "total": Entry(**stored["total"])}
    fields |= {"findings": [Finding(**each) for each in stored["findings"]]}
    for entry in (*fields["ops"], *fields["modules"], *fields["kinds"]):
        if not all(0 <= number < math.inf for number in (entry.ms, entry.flops, entry.bytes or 0, entry.floor_ms)):
            raise ValueError(f"the figures of {entry.name!r} are damaged")
    fields["before"] = stored["before"] and _from_json(stored["before"])
    return Profile(**stored | fields)
