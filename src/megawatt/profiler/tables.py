"""The text and tables of a profile, shared by the terminal and HTML renderers."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from megawatt.measure.charts import format_cell, format_number
from megawatt.profiler.entries import Entry, fold_layer_indices, kind_label

if TYPE_CHECKING:
    from megawatt.profiler.report import Profile

_ROOFLINE_COLUMN = 7


class ReportTable(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric_columns: range  # which are right-aligned


def describe_source(profile: "Profile") -> str:
    roofline = profile.roofline
    rates = f"{roofline.bytes_per_second / 1e12:.2f} TB/s, and {roofline.rate('bf16') / 1e12:.0f} TFLOP/s in bf16"
    if profile.is_estimate:
        return f"An estimate: nothing was timed. It assumes the published peak rates of the {roofline.card}: {rates}."
    return f"Measured on the {roofline.card}, whose peak rates are {rates}."


def headline_figures(profile: "Profile") -> dict[str, float | None]:
    total = profile.total
    return {
        "ms wall time": profile.wall_ms,
        "ms busy": total.ms,
        "ms idle": profile.idle_ms,
        "FLOPs": total.flops,
        "bytes": total.bytes,
        "ops": total.calls,
        "peak GiB": profile.peak_gib,
        "joules": profile.joules,
    }


def comparison_table(before: "Profile", after: "Profile") -> ReportTable:
    old, new = (
        headline_figures(each) | {f"{kind_label(kind.name)}, ms": kind.ms for kind in each.kinds}
        for each in (before, after)
    )
    pairs = {name: (old.get(name, 0.0), new.get(name, 0.0)) for name in old | new}
    rows = [
        [name, format_cell(a), format_cell(b), f"{b / a:.0%}" if a and b is not None else ""]
        for name, (a, b) in pairs.items()
        if a is not None or b is not None
    ]
    return ReportTable("Before and after", ["", "before", "after", "of before"], rows, range(1, 4))


def entry_tables(profile: "Profile", max_rows: int) -> list[ReportTable]:
    total_ms, tables = sum(op.ms for op in profile.ops) or 1, []
    for title, detail, entries in (
        ("Ops", "shapes", profile.ops),
        ("Modules", "class", _merge_layers(profile.modules)),
    ):
        rows = [_row(entry, total_ms) for entry in entries[:max_rows]]
        columns = ["", detail, "ops", "ms", "of time", "FLOPs", "bytes", "of roofline", ""]
        for row in (columns, *rows) if profile.is_estimate else ():
            del row[_ROOFLINE_COLUMN]  # an estimate assumes the roofline
        if rows:
            more = f", the slowest {max_rows} of {len(entries)}" * (len(entries) > max_rows)
            tables.append(ReportTable(title + more, columns, rows, range(2, len(columns) - 1)))
    return tables


def _row(entry: Entry, total_ms: float) -> list[str]:
    of_time = f"{entry.ms / total_ms:.1%}"
    of_roofline = "" if entry.share is None else f"{entry.share:.0%}"
    counts = format_cell(entry.flops or None), format_cell(entry.bytes)
    return [
        entry.name,
        entry.detail,
        f"{entry.calls:,}",
        format_number(entry.ms),
        of_time,
        *counts,
        of_roofline,
        entry.bound,
    ]


def _merge_layers(modules: Iterable[Entry]) -> list[Entry]:
    """Sums the layers of a stack into one entry, and drops the ModuleList that holds them."""
    lines: dict[tuple[str, str], Entry] = {}
    for entry in (entry for entry in modules if entry.detail != "ModuleList"):
        if (line := lines.get(key := (fold_layer_indices(entry.name), entry.detail))) is None:
            lines[key] = dataclasses.replace(entry, name=key[0])
        else:
            for name in ("calls", "ms", "flops", "bytes", "floor_ms"):
                setattr(line, name, (getattr(line, name) or 0) + (getattr(entry, name) or 0))
    return sorted(lines.values(), key=lambda entry: -entry.ms)
