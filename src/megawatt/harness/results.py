"""What a benchmark run found, as it is saved and as it is shown."""

import dataclasses
import importlib.metadata
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
_PACKAGES = ("torch", "triton", "transformers", "diffusers", "trl", "peft", "liger-kernel", "cut-cross-entropy")


@dataclass
class Row:
    contender: str
    role: str  # "ours", "vendor" (our op on a vendor's kernel), "peer" or "yardstick"
    ms: float | None = None
    host_ms: float | None = None
    gib: float | None = None
    joules: float | None = None
    share: float | None = None  # of the card's measured limit
    note: str = ""
    wrong: bool = False

    def add_note(self, text: str) -> None:
        self.note = "; ".join(filter(None, (self.note, text)))


@dataclass
class Table:
    name: str
    shape: str
    mode: str
    rows: list[Row] = field(default_factory=list)

    def ratio(self, row: Row) -> float | None:
        """The row's speed over the fastest peer's."""
        best = min((peer.ms for peer in self.rows if peer.role == "peer" and peer.ms), default=None)
        return best / row.ms if best and row.ms else None

    def cells(self, row: Row) -> list[str]:
        numbers = (
            _digits(row.ms),
            "" if (ratio := self.ratio(row)) is None or row.role == "yardstick" else f"{ratio:.2f}×",
            "" if row.share is None else f"{row.share:.0%}",
            _digits(row.host_ms, 2),
            "" if row.gib is None else f"{row.gib:.2f}",
            _digits(row.joules, 2),
        )
        return [row.contender, *numbers, row.note]


COLUMNS = ("", "ms", "to best peer", "of limit", "host ms", "GiB", "J", "")


@dataclass
class Results:
    card: str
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


def _digits(value: float | None, significant: int = 3) -> str:
    if value is None:
        return ""
    return f"{value:.0f}" if value >= 10 ** (significant - 1) else f"{value:#.{significant}g}"


def _rounded(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _rounded(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [_rounded(value) for value in tree]
    return float(f"{tree:.4g}") if isinstance(tree, float) else tree
