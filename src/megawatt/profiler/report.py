"""A profile, as it is shown and stored."""

import dataclasses
import json
import math
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megawatt.measure.roofline import Roofline
from megawatt.runtime.cache import save_file

FORMAT_VERSION = 1


@dataclass
class Entry:
    """An op with its shapes, a module with all within it, a kind of work, or the whole."""

    name: str
    detail: str  # the shapes, or the class
    calls: int
    ms: float
    flops: float
    bytes: float | None  # None where they could not be counted
    floor_ms: float  # at the roofline
    bound: str  # "compute-bound", "memory-bound", "launch-bound", or empty without counts

    @property
    def share(self) -> float | None:
        """Of the roofline. What stays in L2 can pass it."""
        return self.floor_ms / self.ms if self.ms and self.bytes else None


@dataclass
class Finding:
    kind: str
    ms: float  # at stake
    text: str
    where: str
    remedy: str
    count: int


@dataclass(repr=False)
class Profile:
    """What `profile` found. Print it, `save` it, or `compare` it with a later one."""

    subject: str
    roofline: Roofline
    total: Entry  # whose time is the card's busy time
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
        """`after`, shown beside this one."""
        if not isinstance(after, Profile):
            raise TypeError(f"after must be a Profile, got {type(after).__name__}")
        return dataclasses.replace(after, before=dataclasses.replace(self, before=None))

    def save(self, path: str | os.PathLike[str]) -> None:
        """As one HTML page or as JSON, by the name's ending."""
        from megawatt.profiler.page import page_of

        check_ending(path := Path(path))
        stored = {"version": FORMAT_VERSION, "estimate": self.is_estimate} | dataclasses.asdict(self)
        text = json.dumps(stored, indent=1) if path.suffix.lower() == ".json" else page_of(self)
        save_file(path, f"{text}\n".encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Profile":
        """From the JSON that `save` wrote."""
        try:
            stored = json.loads(Path(path).read_bytes())
            if (version := stored.pop("version")) != FORMAT_VERSION:
                raise ValueError(f"it has format version {version!r}, and this release reads {FORMAT_VERSION}")
            profile = _restored(stored)
            str(profile)  # which meets every field
        except KeyError as error:
            raise ValueError(f"{path} is not a saved profile: it has no {error}") from error
        except (ValueError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
            raise ValueError(f"{path} is not a saved profile: {error}") from error
        return profile

    def __repr__(self) -> str:
        from megawatt.profiler.text import text_of

        return text_of(self)


def check_ending(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm", ".json"):
        raise ValueError(f"a profile is saved as .html or .json, and the name is {str(path)!r}")


def folded(path: str) -> str:
    """The same for each layer of a stack."""
    return re.sub(r"(?<=[s_h]\.)\d+(?=\.|$)", "*", path)


def _restored(stored: dict[str, Any]) -> Profile:
    stored.pop("estimate", None)
    parts: dict[str, Any] = {name: [Entry(**each) for each in stored[name]] for name in ("ops", "modules", "kinds")}
    parts |= {"roofline": Roofline(**stored["roofline"]), "total": Entry(**stored["total"])}
    parts |= {"findings": [Finding(**each) for each in stored["findings"]]}
    for entry in (*parts["ops"], *parts["modules"], *parts["kinds"]):
        if not all(0 <= number < math.inf for number in (entry.ms, entry.flops, entry.bytes or 0, entry.floor_ms)):
            raise ValueError(f"the figures of {entry.name!r} are damaged")
    parts["before"] = stored["before"] and _restored(stored["before"])
    return Profile(**stored | parts)
