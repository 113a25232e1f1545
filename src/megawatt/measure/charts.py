"""Charts as SVG that needs nothing else, and follows the reader's light or dark theme. All labels stay text."""

import html
import math
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

WIDTH = 760
_LEFT, _RIGHT, _LETTER = 64, 28, 6.8  # the last is a character's mean width
_LIGHT = ("#2563c9", "#d9660d", "#16895c", "#9349c4", "#c9345a", "#0f8ba3", "#8a7310", "#7b8494")
_DARK = ("#6ea4ff", "#ffa14f", "#43c992", "#c592f0", "#ff7d9b", "#4cc9e0", "#d6bd4d", "#8e98a9")
GREY = len(_LIGHT) - 1


def _theme(paper: str, ink: str, rule: str, colours: Sequence[str]) -> str:
    series = "".join(f".chart .c{at}{{color:{colour}}}" for at, colour in enumerate(colours))
    return f".chart{{color:{ink};--paper:{paper};--rule:{rule}}}{series}"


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


class Piece(NamedTuple):
    value: float
    colour: int
    tip: str = ""
    hollow: bool = False


class Bar(NamedTuple):
    label: str
    pieces: Sequence[Piece]  # end to end
    text: str = ""


def as_text(text: str) -> str:
    """For a page or a terminal: no control character, and nothing that UTF-8 cannot hold."""
    return re.sub(
        r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\ufffe\uffff]", lambda found: ascii(found[0])[1:-1], text
    )


def escaped(text: str) -> str:
    return html.escape(as_text(text))


def short(value: float) -> str:
    """Three digits, with a suffix for the large."""
    for suffix, size in (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6)):
        if abs(value) >= size:
            return f"{value / size:.3g}{suffix}" if abs(value) < 999.5 * size else f"{value / size:.0f}{suffix}"
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.3g}"


def plot(title: str, x: Axis, y: Axis, series: Sequence[Series], caption: str = "") -> str:
    legend, top = _legend((each.name, each.colour) for each in series if each.name)
    shown = [[dot for dot in each.dots if (dot.x > 0 or not x.log) and (dot.y > 0 or not y.log)] for each in series]
    dots, bottom = [dot for each in shown for dot in each], top + 280
    across = _Scale(x, [dot.x for dot in dots], _LEFT, WIDTH - _RIGHT, from_zero=False)
    up = _Scale(y, [dot.y for dot in dots], bottom, top, from_zero=True)
    parts = [legend]
    for tick in up.ticks:
        parts += _rule(_LEFT, up(tick), WIDTH - _RIGHT, up(tick)), _text(_LEFT - 8, up(tick) + 4, short(tick), "end")
    for tick in across.ticks:
        parts += _rule(across(tick), top, across(tick), bottom), _text(across(tick), bottom + 17, short(tick), "middle")
    parts.append(_text((_LEFT + WIDTH) / 2, bottom + 36, x.label, "middle"))
    parts.append(f'<g transform="translate(14 {(top + bottom) / 2}) rotate(-90)">{_text(0, 0, y.label, "middle")}</g>')
    for each, own in zip(series, shown, strict=True):
        parts.append(f'<g class="c{each.colour}" fill="currentColor">')
        if each.line is not None:
            points = " ".join(f"{across(dot.x):.1f},{up(dot.y):.1f}" for dot in own)
            dashes = ' stroke-dasharray="5 4"' * (each.line == "dashed")
            parts.append(f'<polyline points="{points}" fill="none" stroke="currentColor" stroke-width="1.6"{dashes}/>')
        for dot in own if each.has_dots else ():
            place = f'cx="{across(dot.x):.1f}" cy="{up(dot.y):.1f}" r="{dot.radius:.1f}"'
            parts.append(f'<circle {place} opacity=".8"><title>{escaped(dot.tip)}</title></circle>')
        parts.append("</g>")
    return _svg(title, parts, bottom + 46, caption)


def bars(title: str, rows: Sequence[Bar], keys: Iterable[tuple[str, int]] = (), caption: str = "") -> str:
    legend, top = _legend(keys)
    left = 32 + _LETTER * min(max((len(row.label) for row in rows), default=0), 44)
    room = WIDTH - left - 20 - _LETTER * max((len(row.text) for row in rows), default=0)
    longest = max((sum(piece.value for piece in row.pieces) for row in rows), default=0) or 1
    parts, y = [legend], top - 8.0
    for row in rows:
        y += 8 * bool(row.label)
        label, x = row.label if len(row.label) <= 44 else f"{row.label[:43]}…", left
        parts.append(_text(left - 8, y + 12, label, "end"))
        for piece in row.pieces:
            width = room * piece.value / longest
            paint = (
                'fill="none" stroke="currentColor" stroke-dasharray="4 3"' if piece.hollow else 'fill="currentColor"'
            )
            box = f'class="c{piece.colour}" x="{x:.1f}" y="{y}" width="{width:.1f}" height="15" {paint}'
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
            self.ticks = [10.0**at for at in range(first, max(math.ceil(math.log10(high) - 1e-9), first + 1) + 1)]
        else:
            low = 0 if from_zero else low
            rough = (high - low or 1) / 6
            step = next(size for each in (1, 2, 5, 10) if (size := each * 10 ** math.floor(math.log10(rough))) >= rough)
            self.ticks = [at * step for at in range(math.floor(low / step), math.floor(high / step) + 2)]
        self.low, self.high = self._spread(min(low, self.ticks[0])), self._spread(max(high, self.ticks[-1]))

    def __call__(self, value: float) -> float:
        return self.start + (self.end - self.start) * (self._spread(value) - self.low) / (self.high - self.low or 1)

    def _spread(self, value: float) -> float:
        return math.log(value) if self.log else value


def _legend(keys: Iterable[tuple[str, int]]) -> tuple[str, float]:
    """And where the chart may begin under it."""
    parts, x, y = [], 14.0, 44.0
    for name, colour in keys:
        if x + 16 + _LETTER * len(name) > WIDTH:
            x, y = 14, y + 18
        parts.append(f'<rect class="c{colour}" x="{x:.0f}" y="{y - 9}" width="10" height="10" fill="currentColor"/>')
        parts.append(_text(x + 15, y, name))
        x += 38 + _LETTER * len(name)
    return "".join(parts), y + 16 if parts else 38


def _text(x: float, y: float, text: str, anchor: str = "start", more: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"{more}>{escaped(text)}</text>' if text else ""


def _rule(x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" stroke="var(--rule)"/>'


def _svg(title: str, parts: Sequence[str], height: float, caption: str) -> str:
    notes = textwrap.wrap(caption, int(WIDTH / _LETTER))
    height += 16 * len(notes)
    lines = (
        f'<svg xmlns="http://www.w3.org/2000/svg" class="chart" viewBox="0 0 {WIDTH} {height:.0f}" width="{WIDTH}"'
        f' role="img" aria-label="{escaped(title)}"><style>{_STYLE}</style>',
        '<rect width="100%" height="100%" rx="6" fill="var(--paper)"/>',
        _text(14, 22, title, more=' font-size="14" font-weight="600"'),
        *parts,
        *(_text(14, height - 9 - 16 * at, note, more=' opacity=".7"') for at, note in enumerate(reversed(notes))),
        "</svg>",
    )
    return "\n".join(filter(None, lines))
