"""Chart geometry. The report's template turns it into SVG."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from math import ceil, floor, log10

from .result import Mark, Result

WIDTH, HEIGHT = 960, 230
LEFT, RIGHT, TOP, BOTTOM = 56, 944, 12, 204
MARK_ROWS = 4

Values = Sequence[float | None]
Tick = tuple[float, str]


@dataclass(frozen=True)
class Axis:
    ticks: Sequence[float]
    fraction: Callable[[float], float]


@dataclass(frozen=True)
class Chart:
    title: str
    lines: dict[str, str]
    """An SVG path for each series."""
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    marks: list[tuple[float, float, str]]


def latency_chart(result: Result) -> Chart:
    timeline = result.figures.timeline
    series = {
        "slowest": [interval.slowest_ms for interval in timeline],
        "p99": [interval.p99_ms for interval in timeline],
        "p50": [interval.p50_ms for interval in timeline],
    }
    # A fault's stall is a thousand times a usual call, so only a log scale shows both.
    axis = log_axis([value for values in series.values() for value in values if value] or [1])
    return draw("Latency in ms, by when calls began", result, series, axis, result.marks)


def throughput_chart(result: Result) -> Chart:
    timeline = result.figures.timeline
    series = {"ok": [interval.ok_rate for interval in timeline]}
    if result.figures.ok < result.figures.calls:
        series["errors"] = [interval.error_rate for interval in timeline]
    axis = linear_axis(max(max(values) for values in series.values()), rounded_up=True)
    return draw("Calls a second", result, series, axis, [(second, "") for second, _ in result.marks])


def linear_axis(highest: float, *, rounded_up: bool) -> Axis:
    power = 10.0 ** floor(log10(highest / 6))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if highest / (power * factor) <= 6)
    steps = ceil(highest / step) if rounded_up else floor(highest / step)
    top = max(highest, steps * step)
    return Axis([index * step for index in range(steps + 1)], lambda value: value / top)


def log_axis(values: Sequence[float]) -> Axis:
    low, high = floor(log10(min(values))), floor(log10(max(values))) + 1
    return Axis([10.0**power for power in range(low, high + 1)], lambda value: (log10(value) - low) / (high - low))


def draw(title: str, result: Result, series: Mapping[str, Values], y_axis: Axis, marks: Sequence[Mark]) -> Chart:
    x_axis = linear_axis(result.figures.seconds, rounded_up=False)
    seconds = [interval.second for interval in result.figures.timeline]

    def x(second: float) -> float:
        return round(LEFT + min(1, max(0, x_axis.fraction(second))) * (RIGHT - LEFT), 1)

    def y(value: float) -> float:
        return round(BOTTOM - y_axis.fraction(value) * (BOTTOM - TOP), 1)

    def path(values: Values) -> str:
        points = ["" if v is None else f"{x(second)},{y(v)}" for second, v in zip(seconds, values, strict=True)]
        # The line breaks where no call began. "h0" makes a lone point show as a dot.
        return " ".join(f"M{' L'.join(run)} h0" for present, run in groupby(points, bool) if present)

    return Chart(
        title=title,
        lines={name: path(values) for name, values in series.items()},
        x_ticks=[(x(tick), f"{tick:g} s") for tick in x_axis.ticks],
        y_ticks=[(y(tick), f"{tick:,g}") for tick in y_axis.ticks],
        marks=[(x(at), TOP + 12 + index % MARK_ROWS * 15, label) for index, (at, label) in enumerate(marks)],
    )
