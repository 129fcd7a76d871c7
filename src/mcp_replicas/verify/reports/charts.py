"""Draws charts as SVG text. It knows nothing of what the numbers mean, and escapes every label."""

from collections.abc import Callable, Mapping, Sequence
from html import escape
from itertools import groupby
from math import ceil, floor, log10
from statistics import median
from typing import NamedTuple

MARK_ROWS = 4  # the labels of marks take turns on this many lines, so that close ones do not overlap


class Axis(NamedTuple):
    """The values that get a tick, and how far along the axis any value lies, from 0 to 1."""

    ticks: Sequence[float]
    fraction: Callable[[float], float]


class Bar(NamedTuple):
    """A bar as long as the median of its samples, with a whisker over their range."""

    name: str
    samples: Sequence[float]
    label: str
    colour: str
    is_emphasised: bool


def linear_axis(highest: float, *, rounded_up: bool) -> Axis:
    power = 10.0 ** floor(log10(highest / 6))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if highest / (power * factor) <= 6)
    steps = ceil(highest / step) if rounded_up else floor(highest / step)
    top = max(highest, steps * step)
    return Axis([index * step for index in range(steps + 1)], lambda value: value / top)


def log_axis(values: Sequence[float]) -> Axis:
    low, high = floor(log10(min(values))), floor(log10(max(values))) + 1
    return Axis([10.0**power for power in range(low, high + 1)], lambda value: (log10(value) - low) / (high - low))


def line_chart(
    title: str,
    seconds: Sequence[float],
    series: Mapping[str, Sequence[float | None]],
    axes: tuple[Axis, Axis],
    marks: Sequence[tuple[float, str]],
) -> str:
    """A line for each series, broken where a value is None, and an upright line for each (second, label) mark.

    It is meant for an HTML page, whose CSS styles the classes `grid`, `line`, `mark`, `label` and each series' name.
    """
    width, height, left, right, top, bottom = 960, 230, 56, 944, 12, 204
    x_axis, y_axis = axes

    def x(second: float) -> float:
        return round(left + min(1, max(0, x_axis.fraction(second))) * (right - left), 1)

    def y(value: float) -> float:
        return round(bottom - y_axis.fraction(value) * (bottom - top), 1)

    parts = []
    for tick in y_axis.ticks:
        parts.append(f'<path class="grid" d="M{left},{y(tick)} H{right}"/>')
        parts.append(_text(left - 8, y(tick) + 4, f"{tick:,g}", 'text-anchor="end"'))
    parts += [_text(x(tick), bottom + 20, f"{tick:g} s", 'text-anchor="middle"') for tick in x_axis.ticks]
    for name, values in series.items():
        points = ["" if value is None else f"{x(at)},{y(value)}" for at, value in zip(seconds, values, strict=True)]
        # "h0" makes a lone point show as a dot.
        path = " ".join(f"M{' L'.join(run)} h0" for is_present, run in groupby(points, bool) if is_present)
        parts.append(f'<path class="line {escape(name)}" d="{path}"/>')
    parts += [f'<path class="mark" d="M{x(at)},{top} V{bottom}"/>' for at, _ in marks]
    for index, (at, label) in enumerate(marks):
        if label:
            offset, anchor = (-6, "end") if x(at) > width * 0.8 else (6, "start")
            row = top + 12 + index % MARK_ROWS * 15
            parts.append(_text(x(at) + offset, row, label, f'class="label" text-anchor="{anchor}"'))
    return _svg(width, height, f'aria-label="{escape(title)}"', parts)


def bar_chart(title: str, subtitle: str, groups: Mapping[str, Sequence[Bar]]) -> str:
    """Bars under headings, all on one scale. It is a whole SVG file, on a white card that suits dark pages too."""
    width, margin, left, longest, row = 760, 24, 160, 490, 24
    scale = longest / max(1, *(max(bar.samples) for bars in groups.values() for bar in bars))
    parts = [
        _text(margin, 36, title, 'font-size="18" font-weight="600"'),
        _text(margin, 57, subtitle, 'fill="#57606a"'),
    ]
    y = 70
    for heading, bars in groups.items():
        parts.append(_text(margin, y + row, heading, 'font-weight="600"'))
        y += row + 10
        for name, samples, label, colour, is_emphasised in bars:
            low, high = left + min(samples) * scale, left + max(samples) * scale
            style = f'fill="{colour}" font-weight="600"' if is_emphasised else ""
            parts += [
                _text(left - 10, y + 13, name, f'text-anchor="end" {style}'),
                f'<rect x="{left}" y="{y}" width="{median(samples) * scale:.1f}" height="17" rx="2" fill="{colour}"/>',
                f'<path d="M{low:.1f} {y + 5}v7m0-3.5H{high:.1f}m0-3.5v7" stroke="#1f2328" fill="none"/>',
                _text(high + 8, y + 13, label, style),
            ]
            y += row
    size = f'width="{width}" height="{y + margin}"'
    font = 'font-family="system-ui, sans-serif" font-size="13" fill="#1f2328"'
    card = [f"<title>{escape(title)}</title>", f'<rect {size} rx="8" fill="#fff"/>']
    return _svg(width, y + margin, f'xmlns="http://www.w3.org/2000/svg" {size} {font}', card + parts)


def _svg(width: int, height: int, attributes: str, parts: Sequence[str]) -> str:
    return "\n".join([f'<svg viewBox="0 0 {width} {height}" role="img" {attributes}>', *parts, "</svg>\n"])


def _text(x: float, y: float, words: str, attributes: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(words)}</text>'
