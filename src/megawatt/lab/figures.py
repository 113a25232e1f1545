"""What an experiment found, as a table, a plot and JSON."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megawatt.measure.charts import Axis, Bar, Dot, Piece, Series, bars, plot, short
from megawatt.runtime.cache import save_file

FORMAT_VERSION = 1


@dataclass
class Point:
    series: str
    x: float | None  # None in a figure of bars
    predicted: float
    measured: float | None = None
    verdict: str = ""  # of its result

    @property
    def is_wrong(self) -> bool:
        return self.verdict == "WRONG"


@dataclass
class Figure:
    name: str  # of its file
    title: str
    unit: str
    points: list[Point]
    across: str = ""  # what x is
    is_log: bool = False
    remark: str = ""

    def table(self) -> tuple[list[str], list[list[str]]]:
        rows = [
            [p.series, *[f"{p.x:,.10g}" for _ in self.across[:1]], short(p.predicted), _cell(p.measured), p.verdict]
            for p in self.points
        ]
        return ["", *filter(None, [self.across]), f"predicted {self.unit}", "measured", ""], rows

    def svg(self, caption: str) -> str:
        names = list(dict.fromkeys(point.series for point in self.points))
        if not self.across:
            rows = [bar for at, point in enumerate(self.points) for bar in _bars_of(point, at % 7, self.unit)]
            return bars(self.title, rows, caption=caption)
        series = []
        for colour, name in enumerate(names):
            own: list[Any] = [point for point in self.points if point.series == name]
            series.append(Series("", colour, [Dot(p.x, p.predicted) for p in own], "dashed", has_dots=False))
            series.append(Series(name, colour, [Dot(p.x, y, f"{p.x:g}: {short(y)}") for p in own if (y := p.measured)]))
        places: list[Any] = sorted({point.x for point in self.points})
        across = Axis(self.across, self.is_log, places if len(places) <= 12 else ())
        lacking = ", ".join(f"{p.series} at {short(p.x or 0)}" for p in self.points if p.verdict == "out of memory")
        caption += f" Out of memory: {lacking}." * bool(lacking)
        return plot(self.title, across, Axis(self.unit, self.is_log), series, caption)


@dataclass
class Notebook:
    card: str | None  # None without a GPU
    predicted_for: str
    figures: list[Figure] = field(default_factory=list)

    def plots(self) -> dict[str, str]:
        """By the name of the file."""
        solid = f"Solid: measured on the {self.card}." if self.card else "Nothing was measured."
        return {f"{each.name}.svg": each.svg(f"Dashed: predicted. {solid}") + "\n" for each in self.figures}

    def save(self, folder: Path) -> None:
        stored = json.dumps({"version": FORMAT_VERSION} | dataclasses.asdict(self), indent=1, ensure_ascii=False)
        for name, text in (self.plots() | {"lab.json": stored + "\n"}).items():
            save_file(folder / name, text.encode())

    @classmethod
    def load(cls, path: Path) -> "Notebook":
        stored = json.loads(path.read_bytes())
        if (version := stored.pop("version", None)) != FORMAT_VERSION:
            raise ValueError(f"{path} has format version {version}, and this release reads {FORMAT_VERSION}")
        figures = [Figure(**each | {"points": [Point(**p) for p in each["points"]]}) for each in stored["figures"]]
        return cls(**stored | {"figures": figures})


def _cell(value: float | None) -> str:
    return "" if value is None else short(value)


def _bars_of(point: Point, colour: int, unit: str) -> list[Bar]:
    predicted = Bar(point.series, [Piece(point.predicted, colour, hollow=True)], f"{short(point.predicted)} {unit}")
    if point.measured is None:
        return [predicted]
    return [predicted, Bar("", [Piece(point.measured, colour)], f"{short(point.measured)} {unit}")]
