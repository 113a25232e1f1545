"""The words and cells of a profile, for the terminal and the page alike."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from megawatt.measure.charts import short
from megawatt.profiler.report import Entry, Profile, folded


class ReportTable(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    numbers: range  # the columns that hold them


def source_of(profile: Profile) -> str:
    roofline = profile.roofline
    limits = f"{roofline.bytes_per_second / 1e12:.2f} TB/s, and {roofline.rate('bf16') / 1e12:.0f} TFLOP/s in bf16"
    if profile.is_estimate:
        return (
            f"An estimate: nothing was timed. Ops are placed at the published limits of the {roofline.card}: {limits}."
        )
    return f"Measured on the {roofline.card}, whose own limits are {limits}."


def figures_of(profile: Profile) -> dict[str, float | None]:
    total = profile.total
    return {
        "ms in all": profile.wall_ms,
        "ms busy": total.ms,
        "ms idle": profile.idle_ms,
        "FLOPs": total.flops,
        "bytes": total.bytes,
        "ops": total.calls,
        "peak GiB": profile.peak_gib,
        "joules": profile.joules,
    }


def changes(before: Profile, after: Profile) -> ReportTable:
    old, new = (figures_of(each) | {f"{kind.name}, ms": kind.ms for kind in each.kinds} for each in (before, after))
    pairs = {name: (old.get(name, 0.0), new.get(name, 0.0)) for name in old | new}
    rows = [
        [name, _cell(a), _cell(b), f"{b / a:.0%}" if a and b is not None else ""]
        for name, (a, b) in pairs.items()
        if a is not None or b is not None
    ]
    return ReportTable("Before and after", ["", "before", "after", "of before"], rows, range(1, 4))


def entry_tables(profile: Profile, most: int) -> list[ReportTable]:
    whole, tables = sum(op.ms for op in profile.ops) or 1, []
    for title, detail, entries in (("Ops", "shapes", profile.ops), ("Modules", "class", _stacked(profile.modules))):
        rows = [_row(entry, whole) for entry in entries[:most]]
        columns = ["", detail, "ops", "ms", "of time", "FLOPs", "bytes", "of roofline", ""]
        for row in (columns, *rows) if profile.is_estimate else ():
            del row[7]  # which an estimate assumes
        if rows:
            more = f", the slowest {most} of {len(entries)}" * (len(entries) > most)
            tables.append(ReportTable(title + more, columns, rows, range(2, len(columns) - 1)))
    return tables


def _row(entry: Entry, whole_ms: float) -> list[str]:
    shares = f"{entry.ms / whole_ms:.1%}", "" if entry.share is None else f"{entry.share:.0%}"
    counts = _cell(entry.flops or None), _cell(entry.bytes)
    return [entry.name, entry.detail, f"{entry.calls:,}", short(entry.ms), shares[0], *counts, shares[1], entry.bound]


def _stacked(modules: Iterable[Entry]) -> list[Entry]:
    """The layers of a stack as one line, without the list that only holds them."""
    lines: dict[tuple[str, str], Entry] = {}
    for entry in (entry for entry in modules if entry.detail != "ModuleList"):
        if (line := lines.get(key := (folded(entry.name), entry.detail))) is None:
            lines[key] = dataclasses.replace(entry, name=key[0])
        else:
            for name in ("calls", "ms", "flops", "bytes", "floor_ms"):
                setattr(line, name, (getattr(line, name) or 0) + (getattr(entry, name) or 0))
    return sorted(lines.values(), key=lambda entry: -entry.ms)


def _cell(value: float | None) -> str:
    return "" if value is None else short(value)
