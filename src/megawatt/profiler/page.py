"""Renders a profile as one self-contained HTML page, with no script."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from megawatt.measure.charts import GREY, Axis, Bar, BarSegment, Dot, Series, bars, escaped, format_number, plot
from megawatt.profiler.entries import Finding, kind_label
from megawatt.profiler.tables import ReportTable, comparison_table, describe_source, entry_tables, headline_figures

if TYPE_CHECKING:
    from megawatt.profiler.report import Profile

_MAX_ROWS = 40
_MIN_DOT_FRACTION = 0.001  # the fraction of the time that an op needs to get a dot
_BOUND_COLOURS = {"compute-bound": 0, "memory-bound": 1, "launch-bound": 3}
_KIND_COLOURS = {"GEMM": 0, "pointwise": 1, "attention": 2, "convolution": 3, "copy": 4, "reduction": 5}
_OTHERS = "other"


def render_html(profile: "Profile") -> str:
    style = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>Profile of {escaped(profile.subject)}</title><style>\n{style}</style>"
    )
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n{chr(10).join(_body(profile))}\n</body></html>'


def _body(profile: "Profile") -> Iterator[str]:
    yield f"<h1>{escaped(profile.subject)}: {escaped(profile.total.bound or 'not counted')}</h1>"
    yield f'<p class="{"mark" if profile.is_estimate else "faint"}">{escaped(describe_source(profile))}</p>'
    yield from (f'<p class="faint">{escaped(note)}</p>' for note in profile.notes)
    figures = {name: value for name, value in headline_figures(profile).items() if value is not None}
    tiles = (f"<div><dt>{name}</dt><dd>{format_number(value)}</dd></div>" for name, value in figures.items())
    yield f"<dl>{''.join(tiles)}</dl>"
    yield "<h2>Findings</h2>"
    yield f"<ol>{''.join(map(_finding, profile.findings))}</ol>" if profile.findings else "<p>None.</p>"
    yield "<h2>Time and the roofline</h2>"
    yield from (f'<div class="panel">{chart}</div>' for chart in (_breakdown(profile), _roofline(profile)))
    if profile.before is not None:
        yield _table(comparison_table(profile.before, profile))
        source = describe_source(profile.before)
        yield f'<p class="faint">Before: {escaped(profile.before.subject)}. {escaped(source)}</p>'
    yield from map(_table, entry_tables(profile, _MAX_ROWS))


def _finding(finding: Finding) -> str:
    where = f'<p class="faint">In {escaped(finding.where)}</p>' * bool(finding.where)
    text = f"<p><b>{escaped(finding.kind.capitalize())}.</b> {escaped(finding.text)}.</p>"
    saving = format_number(finding.ms)
    return f'<li><p class="mark">{saving} ms</p><div>{text}{where}<p>{escaped(finding.remedy)}</p></div></li>'


def _table(table: ReportTable) -> str:
    def row(tag: str, cells: list[str]) -> str:
        numbers = (' class="number"' * (index in table.numeric_columns) for index in range(len(cells)))
        return (
            f"<tr>{''.join(f'<{tag}{n}>{escaped(cell)}</{tag}>' for n, cell in zip(numbers, cells, strict=True))}</tr>"
        )

    rows = "\n".join((row("th", list(table.columns)), *(row("td", list(cells)) for cells in table.rows)))
    return f'<h2>{escaped(table.title)}</h2><div class="panel"><table>\n{rows}\n</table></div>'


def _breakdown(profile: "Profile") -> str:
    colours, rows, seen = _KIND_COLOURS | {_OTHERS: 6, "idle": GREY}, [], set()
    for label, each in (("before", profile.before), ("after" if profile.before else "ms", profile)):
        if each is not None:
            times = dict.fromkeys(colours, 0.0) | {"idle": each.idle_ms or 0.0}
            for kind in each.kinds:
                times[name if (name := kind_label(kind.name)) in _KIND_COLOURS else _OTHERS] += kind.ms
            pieces = [
                BarSegment(ms, colours[name], f"{name}: {format_number(ms)} ms") for name, ms in times.items() if ms
            ]
            rows.append(Bar(label, pieces, format_number(sum(times.values()))))
            seen |= {name for name, ms in times.items() if ms}
    return bars("Where the time goes", rows, [item for item in colours.items() if item[0] in seen])


def _roofline(profile: "Profile") -> str:
    roofline, series = profile.roofline, []
    for name, colour, each in (
        ("before", GREY, profile.before),
        *((*bound, profile) for bound in _BOUND_COLOURS.items()),
    ):
        large = [op for op in each.ops if op.ms >= _MIN_DOT_FRACTION * each.total.ms] if each else []
        ops = [op for op in large if name in ("before", op.bound)]
        longest = max(op.ms for one in (profile, profile.before or profile) for op in one.ops) if ops else 0
        dots = [
            Dot(op.flops / op.bytes, op.flops / op.ms / 1e9, tip, 2.5 + 9 * math.sqrt(op.ms / longest))
            for op in ops
            if op.flops and op.bytes and op.ms and (tip := f"{op.name} {op.detail}: {format_number(op.ms)} ms")
        ]
        series += [Series(name, colour, dots, None)] * bool(dots)
    intensities = [0.1, 1000, *(dot.x for each in series for dot in each.dots)]
    low, high = 10 ** math.floor(math.log10(min(intensities))), 10 ** math.ceil(math.log10(max(intensities)))
    roofs = []
    for unit, line in (("bf16", "solid"), ("fp32", "dashed")):
        corners = low, roofline.rate(unit) / roofline.bytes_per_second, high
        dots = [Dot(x, min(x * roofline.bytes_per_second, roofline.rate(unit)) / 1e12) for x in corners]
        roofs.append(Series("", GREY, dots, line, has_dots=False))
    caption = (
        "A dot's area is its time. The solid roof is bf16, and the dashed one fp32. Copies have no FLOPs, and no dot."
    )
    return plot("Ops on the roofline", Axis("FLOPs per byte", True), Axis("TFLOP/s", True), [*roofs, *series], caption)
