"""Results as text."""

from collections.abc import Sequence
from statistics import median

from .results import Result


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def table(title: str, rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows)
    return "\n".join([title, *(f"  {line}".rstrip() for line in lines)])


def with_spread(values: Sequence[float]) -> str:
    low, high = min(values), max(values)
    return number(median(values)) + (f" ({number(low)}-{number(high)})" if low < high else "")


def case_table(result: Result) -> str:
    title = f"{result.suite} / {result.case}: {result.method}"
    if result.failure:
        return f"{title}\n  FAILED: {result.failure}"
    figures = list(next(iter(result.runs.values())))
    rows = [[name, *(with_spread(runs[figure]) for figure in figures)] for name, runs in result.runs.items()]
    return table(title, [["", *figures], *rows])
