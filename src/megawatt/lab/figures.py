"""An experiment's results as a table, a plot and JSON. The dataclasses' field names are the keys of lab.json."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megawatt.measure.charts import Axis, Bar, BarSegment, Dot, Series, bars, format_cell, format_number, plot
from megawatt.runtime.cache import save_file

FORMAT_VERSION = 1


@dataclass
class Point:
    series: str
    x: float | None  # None in a bar chart
    predicted: float
    measured: float | None = None
    verdict: str = ""  # "right", "WRONG", or why it did not run

    @property
    def is_wrong(self) -> bool:
        return self.verdict == "WRONG"


@dataclass
class Figure:
    name: str  # the stem of its SVG file
    title: str
    unit: str
    points: list[Point]
    across: str = ""  # the label of the x axis, or empty for a bar chart
    is_log: bool = False
    remark: str = ""

    def table(self) -> tuple[list[str], list[list[str]]]:
        rows = [
            [
                p.series,
                *[f"{p.x:,.10g}" for _ in self.across[:1]],
                format_number(p.predicted),
                format_cell(p.measured),
                p.verdict,
            ]
            for p in self.points
        ]
        return ["", *filter(None, [self.across]), f"predicted {self.unit}", "measured", ""], rows

    def svg(self, caption: str) -> str:
        names = list(dict.fromkeys(point.series for point in self.points))
        if not self.across:
            rows = [bar for index, point in enumerate(self.points) for bar in _bars_of(point, index % 7, self.unit)]
            return bars(self.title, rows, caption=caption)
        series: list[Series] = []
        for colour, name in enumerate(names):
            points_in_series: list[Any] = [point for point in self.points if point.series == name]
            predicted = [Dot(p.x, p.predicted) for p in points_in_series]
            measured = [Dot(p.x, y, f"{p.x:g}: {format_number(y)}") for p in points_in_series if (y := p.measured)]
            series += Series("", colour, predicted, "dashed", has_dots=False), Series(name, colour, measured)
        x_values: list[Any] = sorted({point.x for point in self.points})
        x_axis = Axis(self.across, self.is_log, x_values if len(x_values) <= 12 else ())
        out_of_memory = ", ".join(
            f"{p.series} at {format_number(p.x or 0)}" for p in self.points if p.verdict == "out of memory"
        )
        caption += f" Out of memory: {out_of_memory}." * bool(out_of_memory)
        return plot(self.title, x_axis, Axis(self.unit, self.is_log), series, caption)


@dataclass
class LabResults:
    card: str | None  # the GPU's name, or None without one
    predicted_for: str
    figures: list[Figure] = field(default_factory=list)

    def plots(self) -> dict[str, str]:
        """Returns the SVG of each figure, by file name."""
        solid = f"Solid: measured on the {self.card}." if self.card else "Nothing was measured."
        return {f"{each.name}.svg": each.svg(f"Dashed: predicted. {solid}") + "\n" for each in self.figures}

    def save(self, folder: Path) -> None:
        stored = json.dumps({"version": FORMAT_VERSION} | dataclasses.asdict(self), indent=1, ensure_ascii=False)
        for name, text in (self.plots() | {"lab.json": stored + "\n"}).items():
            save_file(folder / name, text.encode())

    @classmethod
    def load(cls, path: Path) -> "LabResults":
        stored = json.loads(path.read_bytes())
        if (version := stored.pop("version", None)) != FORMAT_VERSION:
            raise ValueError(f"{path} has format version {version}, and this release reads {FORMAT_VERSION}")
        figures = [Figure(**each | {"points": [Point(**p) for p in each["points"]]}) for each in stored["figures"]]
        return cls(**stored | {"figures": figures})


def _bars_of(point: Point, colour: int, unit: str) -> list[Bar]:
    predicted = Bar(
        point.series, [BarSegment(point.predicted, colour, hollow=True)], f"{format_number(point.predicted)} {unit}"
    )
    if point.measured is None:
        return [predicted]
    return [predicted, Bar("", [BarSegment(point.measured, colour)], f"{format_number(point.measured)} {unit}")]
