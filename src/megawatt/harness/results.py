"""The results of a benchmark run, with their JSON format and their table cells."""

import dataclasses
import importlib.metadata
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megawatt.runtime.private import pytree

FORMAT_VERSION = 1
_PACKAGES = (
    "torch",
    "triton",
    "transformers",
    "fla-core",
    "diffusers",
    "timm",
    "trl",
    "peft",
    "bitsandbytes",
    "liger-kernel",
    "cut-cross-entropy",
)


@dataclass
class Row:
    contender: str
    role: str  # "ours", "vendor" (our op on a vendor's kernel), "peer" or "yardstick"
    ms: float | None = None
    host_ms: float | None = None
    gib: float | None = None
    joules: float | None = None
    share: float | None = None  # the fraction of the GPU's measured roofline
    note: str = ""
    wrong: bool = False

    def add_note(self, text: str) -> None:
        self.note = "; ".join(filter(None, (self.note, text)))

    def prepend_note(self, text: str) -> None:
        self.note = "; ".join(filter(None, (text, self.note)))

    def mark_wrong(self, reason: str) -> None:
        self.wrong = self.role != "peer"  # it fails the run, which a peer's fault must not
        self.prepend_note(f"WRONG, so not timed: {reason}")


@dataclass
class Table:
    name: str
    shape: str
    mode: str
    rows: list[Row] = field(default_factory=list)

    def ratio(self, row: Row) -> float | None:
        """Returns the row's speedup over the fastest peer."""
        best = min((peer.ms for peer in self.rows if peer.role == "peer" and peer.ms), default=None)
        return best / row.ms if best and row.ms else None

    def cells(self, row: Row) -> list[str]:
        numbers = (
            _format_significant(row.ms),
            "" if (ratio := self.ratio(row)) is None or row.role == "yardstick" else f"{ratio:.2f}×",
            "" if row.share is None else f"{row.share:.0%}",
            _format_significant(row.host_ms, 2),
            "" if row.gib is None else f"{row.gib:.2f}",
            _format_significant(row.joules, 2),
        )
        return [row.contender, *numbers, row.note]


COLUMNS = ("", "ms", "to best peer", "of limit", "host ms", "GiB", "J", "")


@dataclass
class Results:
    card: str  # the GPU's name; the field names are keys of the saved JSON
    bytes_per_second: float
    flops_per_second: float
    versions: dict[str, str] = field(default_factory=dict)
    tables: list[Table] = field(default_factory=list)

    def to_json(self) -> str:
        return json.dumps(
            {"version": FORMAT_VERSION} | _rounded(dataclasses.asdict(self)), indent=1, ensure_ascii=False
        )

    @classmethod
    def load(cls, path: Path) -> "Results":
        stored = json.loads(path.read_text(encoding="utf-8"))
        if (version := stored.pop("version", None)) != FORMAT_VERSION:
            raise ValueError(f"{path} has format version {version}, and this release reads {FORMAT_VERSION}")
        tables = [Table(**table | {"rows": [Row(**row) for row in table["rows"]]}) for table in stored["tables"]]
        return cls(**stored | {"tables": tables})


def installed_versions(packages: Sequence[str] = _PACKAGES) -> dict[str, str]:
    versions = {}
    for package in packages:
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    return versions


def _format_significant(value: float | None, significant: int = 3) -> str:
    if value is None:
        return ""
    return f"{value:.0f}" if value >= 10 ** (significant - 1) else f"{value:#.{significant}g}"


def _rounded(tree: Any) -> Any:
    """Rounds every float of a JSON tree to four significant digits."""
    return pytree.tree_map_only(float, lambda value: float(f"{value:.4g}"), tree)
