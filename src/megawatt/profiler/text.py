"""A profile for the terminal."""

from megawatt.measure.charts import as_text, short
from megawatt.profiler.report import Profile
from megawatt.profiler.tables import ReportTable, changes, entry_tables, figures_of, source_of

_MOST_ROWS, _MOST_FINDINGS, _WIDEST = 12, 8, 52


def text_of(profile: Profile) -> str:
    figures = ", ".join(f"{short(value)} {name}" for name, value in figures_of(profile).items() if value is not None)
    lines = [f"{profile.subject}: {profile.total.bound or 'not counted'}", figures, source_of(profile), *profile.notes]
    if profile.before is not None:
        lines += "", *_aligned(changes(profile.before, profile)), f"Before: {source_of(profile.before)}"
    for table in entry_tables(profile, _MOST_ROWS):
        lines += "", *_aligned(table)
    lines += "", "Findings, by the milliseconds at stake" if profile.findings else "No findings."
    for finding in profile.findings[:_MOST_FINDINGS]:
        lines.append(f"{short(finding.ms):>8}  {finding.kind}: {finding.text}.")
        lines += (f"{'':10}{line}" for line in (finding.where and f"In {finding.where}.", finding.remedy) if line)
    if (more := len(profile.findings) - _MOST_FINDINGS) > 0:
        lines.append(f"{'':10}And {more} smaller.")
    return "\n".join(map(as_text, lines))


def _aligned(table: ReportTable) -> list[str]:
    rows = [[_clipped(as_text(cell)) for cell in row] for row in (table.columns, *table.rows)]
    rows[0][0] = table.title
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    padded = ([f"{cell:{'>' if at in table.numbers else '<'}{widths[at]}}" for at, cell in enumerate(r)] for r in rows)
    return ["  ".join(row).rstrip() for row in padded]


def _clipped(cell: str) -> str:
    return cell if len(cell) <= _WIDEST else f"{cell[:16]}…{cell[17 - _WIDEST :]}"
