"""Renders a profile as text for the terminal."""

from typing import TYPE_CHECKING

from megawatt.measure.charts import format_number, printable
from megawatt.profiler.tables import ReportTable, comparison_table, describe_source, entry_tables, headline_figures

if TYPE_CHECKING:
    from megawatt.profiler.report import Profile

_MAX_ROWS, _MAX_FINDINGS, _MAX_CELL_WIDTH = 12, 8, 52


def render_text(profile: "Profile") -> str:
    figures = ", ".join(
        f"{format_number(value)} {name}" for name, value in headline_figures(profile).items() if value is not None
    )
    lines = [
        f"{profile.subject}: {profile.total.bound or 'not counted'}",
        figures,
        describe_source(profile),
        *profile.notes,
    ]
    if profile.before is not None:
        lines += "", *_aligned(comparison_table(profile.before, profile)), f"Before: {describe_source(profile.before)}"
    for table in entry_tables(profile, _MAX_ROWS):
        lines += "", *_aligned(table)
    lines += "", "Findings, by estimated saving in ms" if profile.findings else "No findings."
    shown = [each for at, each in enumerate(profile.findings) if at < _MAX_FINDINGS or each.kind == "obstacle"]
    for finding in shown:
        lines.append(f"{format_number(finding.ms):>8}  {finding.kind}: {finding.text}.")
        lines += (f"{'':10}{line}" for line in (finding.where and f"In {finding.where}.", finding.remedy) if line)
    if (more := len(profile.findings) - len(shown)) > 0:
        lines.append(f"{'':10}And {more} smaller.")
    return "\n".join(map(printable, lines))


def _aligned(table: ReportTable) -> list[str]:
    rows = [[_clipped(printable(cell)) for cell in row] for row in (table.columns, *table.rows)]
    rows[0][0] = table.title
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    padded = (
        [f"{cell:{'>' if at in table.numeric_columns else '<'}{widths[at]}}" for at, cell in enumerate(r)] for r in rows
    )
    return ["  ".join(row).rstrip() for row in padded]


def _clipped(cell: str) -> str:
    return cell if len(cell) <= _MAX_CELL_WIDTH else f"{cell[:16]}…{cell[17 - _MAX_CELL_WIDTH :]}"
