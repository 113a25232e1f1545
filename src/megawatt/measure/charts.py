"""Self-contained SVG charts that follow the reader's light or dark theme. All labels stay text."""

import html
import math
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

WIDTH = 760
_LEFT, _RIGHT, _CHAR_WIDTH = 64, 28, 6.8  # in pixels
_LIGHT = ("#2563c9", "#d9660d", "#16895c", "#9349c4", "#c9345a", "#0f8ba3", "#8a7310", "#7b8494")
_DARK = ("#6ea4ff", "#ffa14f", "#43c992", "#c592f0", "#ff7d9b", "#4cc9e0", "#d6bd4d", "#8e98a9")
GREY = len(_LIGHT) - 1


def _theme(background: str, foreground: str, gridline: str, colours: Sequence[str]) -> str:
    series = "".join(f".chart .c{index}{{color:{colour}}}" for index, colour in enumerate(colours))
    return f".chart{{color:{foreground};--paper:{background};--rule:{gridline}}}{series}"


_STYLE = (
    ".chart{font:12px system-ui,sans-serif}.chart text{fill:currentColor}"
    + _theme("#fff", "#1c2330", "#e1e5ec", _LIGHT)
    + f"@media(prefers-color-scheme:dark){{{_theme('#14181f', '#dde3ec', '#2d3441', _DARK)}}}"
)


class Dot(NamedTuple):
    x: float
    y: float
    tip: str = ""
    radius: float = 3.5


class Series(NamedTuple):
    name: str  # for the legend, unless it is empty
    colour: int
    dots: Sequence[Dot]
    line: str | None = "solid"  # or "dashed", or None for dots alone
    has_dots: bool = True


class Axis(NamedTuple):
    label: str
    log: bool = False
    ticks: Sequence[float] = ()


class BarSegment(NamedTuple):
    value: float
    colour: int
    tip: str = ""
    hollow: bool = False


class Bar(NamedTuple):
    label: str
    pieces: Sequence[BarSegment]  # stacked end to end
    text: str = ""


def printable(text: str) -> str:
    """Escapes control characters and whatever UTF-8 cannot encode, for HTML or a terminal."""
    return re.sub(
        r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\ufffe\uffff]", lambda found: ascii(found[0])[1:-1], text
    )


def escaped(text: str) -> str:
    return html.escape(printable(text))


def format_cell(value: float | None) -> str:
    return "" if value is None else format_number(value)


def format_number(value: float) -> str:
    """Formats a number to three significant digits, with an SI suffix from a million up."""
    for suffix, size in (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6)):
        if abs(value) >= size:
            return f"{value / size:.3g}{suffix}" if abs(value) < 999.5 * size else f"{value / size:.0f}{suffix}"
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.3g}"


def plot(title: str, x: Axis, y: Axis, series: Sequence[Series], caption: str = "") -> str:
    legend, top = _legend((each.name, each.colour) for each in series if each.name)
    visible_dots = [
        [dot for dot in each.dots if (dot.x > 0 or not x.log) and (dot.y > 0 or not y.log)] for each in series
    ]
    dots, bottom = [dot for each in visible_dots for dot in each], top + 280
    x_scale = _Scale(x, [dot.x for dot in dots], _LEFT, WIDTH - _RIGHT, from_zero=False)
    y_scale = _Scale(y, [dot.y for dot in dots], bottom, top, from_zero=True)
    parts = [legend]
    for tick in y_scale.ticks:
        parts += (
            _gridline(_LEFT, y_scale(tick), WIDTH - _RIGHT, y_scale(tick)),
            _text(_LEFT - 8, y_scale(tick) + 4, format_number(tick), "end"),
        )
    for tick in x_scale.ticks:
        parts += (
            _gridline(x_scale(tick), top, x_scale(tick), bottom),
            _text(x_scale(tick), bottom + 17, format_number(tick), "middle"),
        )
    parts.append(_text((_LEFT + WIDTH) / 2, bottom + 36, x.label, "middle"))
    parts.append(f'<g transform="translate(14 {(top + bottom) / 2}) rotate(-90)">{_text(0, 0, y.label, "middle")}</g>')
    for each, visible in zip(series, visible_dots, strict=True):
        parts.append(f'<g class="c{each.colour}" fill="currentColor">')
        if each.line is not None:
            points = " ".join(f"{x_scale(dot.x):.1f},{y_scale(dot.y):.1f}" for dot in visible)
            dashes = ' stroke-dasharray="5 4"' * (each.line == "dashed")
            parts.append(f'<polyline points="{points}" fill="none" stroke="currentColor" stroke-width="1.6"{dashes}/>')
        for dot in visible if each.has_dots else ():
            geometry = f'cx="{x_scale(dot.x):.1f}" cy="{y_scale(dot.y):.1f}" r="{dot.radius:.1f}"'
            parts.append(f'<circle {geometry} opacity=".8"><title>{escaped(dot.tip)}</title></circle>')
        parts.append("</g>")
    return _svg(title, parts, bottom + 46, caption)


def bars(title: str, rows: Sequence[Bar], legend_items: Iterable[tuple[str, int]] = (), caption: str = "") -> str:
    legend, top = _legend(legend_items)
    left = 32 + _CHAR_WIDTH * min(max((len(row.label) for row in rows), default=0), 44)
    bar_space = WIDTH - left - 20 - _CHAR_WIDTH * max((len(row.text) for row in rows), default=0)
    longest = max((sum(piece.value for piece in row.pieces) for row in rows), default=0) or 1
    parts, y = [legend], top - 8.0
    for row in rows:
        y += 8 * bool(row.label)
        label, x = row.label if len(row.label) <= 44 else f"{row.label[:43]}…", left
        parts.append(_text(left - 8, y + 12, label, "end"))
        for piece in row.pieces:
            width = bar_space * piece.value / longest
            fill = 'fill="none" stroke="currentColor" stroke-dasharray="4 3"' if piece.hollow else 'fill="currentColor"'
            box = f'class="c{piece.colour}" x="{x:.1f}" y="{y}" width="{width:.1f}" height="15" {fill}'
            parts.append(f"<rect {box}><title>{escaped(piece.tip)}</title></rect>")
            x += width
        parts.append(_text(x + 6, y + 12, row.text))
        y += 18
    return _svg(title, parts, y + 10, caption)


class _Scale:
    def __init__(self, axis: Axis, values: Sequence[float], start: float, end: float, from_zero: bool) -> None:
        self.log, self.start, self.end = axis.log, start, end
        low, high = min(values, default=1), max(values, default=1)
        if axis.ticks:
            self.ticks = list(axis.ticks)
        elif axis.log:
            first = math.floor(math.log10(low) + 1e-9)
            self.ticks = [10.0**index for index in range(first, max(math.ceil(math.log10(high) - 1e-9), first + 1) + 1)]
        else:
            low = 0 if from_zero else low
            min_step = (high - low or 1) / 6
            step = next(
                size for each in (1, 2, 5, 10) if (size := each * 10 ** math.floor(math.log10(min_step))) >= min_step
            )
            self.ticks = [index * step for index in range(math.floor(low / step), math.floor(high / step) + 2)]
        self.low, self.high = self._transform(min(low, self.ticks[0])), self._transform(max(high, self.ticks[-1]))

    def __call__(self, value: float) -> float:
        return self.start + (self.end - self.start) * (self._transform(value) - self.low) / (self.high - self.low or 1)

    def _transform(self, value: float) -> float:
        return math.log(value) if self.log else value


def _legend(legend_items: Iterable[tuple[str, int]]) -> tuple[str, float]:
    """Returns the legend's markup, and the y coordinate at which the chart may begin below it."""
    parts, x, y = [], 14.0, 44.0
    for name, colour in legend_items:
        if x + 16 + _CHAR_WIDTH * len(name) > WIDTH:
            x, y = 14, y + 18
        parts.append(f'<rect class="c{colour}" x="{x:.0f}" y="{y - 9}" width="10" height="10" fill="currentColor"/>')
        parts.append(_text(x + 15, y, name))
        x += 38 + _CHAR_WIDTH * len(name)
    return "".join(parts), y + 16 if parts else 38


def _text(x: float, y: float, text: str, anchor: str = "start", attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"{attributes}>{escaped(text)}</text>' if text else ""


def _gridline(x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" stroke="var(--rule)"/>'


def _svg(title: str, parts: Sequence[str], height: float, caption: str) -> str:
    notes = textwrap.wrap(caption, int(WIDTH / _CHAR_WIDTH))
    height += 16 * len(notes)
    lines = (
        f'<svg xmlns="http://www.w3.org/2000/svg" class="chart" viewBox="0 0 {WIDTH} {height:.0f}" width="{WIDTH}"'
        f' role="img" aria-label="{escaped(title)}"><style>{_STYLE}</style>',
        '<rect width="100%" height="100%" rx="6" fill="var(--paper)"/>',
        _text(14, 22, title, attributes=' font-size="14" font-weight="600"'),
        *parts,
        *(
            _text(14, height - 9 - 16 * index, note, attributes=' opacity=".7"')
            for index, note in enumerate(reversed(notes))
        ),
        "</svg>",
    )
    return "\n".join(filter(None, lines))
