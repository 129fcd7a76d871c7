"""Replica CPU per call as one self-contained SVG, on a white card that suits light and dark pages."""

from collections.abc import Sequence
from html import escape

from .results import REPLICA_CPU, Result
from .setups import OURS, TUNED
from .targets import advantage

HEADINGS = {
    "modern": "Protocol 2026-07-28",
    "legacy-stateless": "Protocol 2025-11-25, stateless",
    "legacy-session": "Protocol 2025-11-25, in a session (mcp-replicas: in Redis; the others: in memory)",
    "claimed": "A tool that is not replayable",
}
COLOURS = {OURS.name: "#0969da", TUNED.name: "#57606a"}
WIDTH, MARGIN, LEFT, LONGEST, ROW = 760, 24, 160, 490, 24


def chart(results: Sequence[Result]) -> str | None:
    shown = [result for result in results if result.case in HEADINGS and result.runs]
    if not shown:
        return None
    scale = LONGEST / max(1, *(max(runs[REPLICA_CPU]) for result in shown for runs in result.runs.values()))
    title = "Replica CPU per counter call"
    parts = [
        text(MARGIN, 36, title, 'font-size="18" font-weight="600"'),
        text(MARGIN, 57, "One worker behind nginx. Median and range of the runs. Shorter is better.", 'fill="#57606a"'),
    ]
    y = 70
    for result in shown:
        parts.append(text(MARGIN, y + ROW, HEADINGS[result.case], 'font-weight="600"'))
        y += ROW + 10
        for contender in result.runs:
            parts.append(bar(result, contender, y, scale))
            y += ROW
    height = y + MARGIN
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" height="{height}" '
        f'role="img" font-family="system-ui, sans-serif" font-size="13" fill="#1f2328">\n<title>{title}</title>\n'
        f'<rect width="{WIDTH}" height="{height}" rx="8" fill="#fff"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


def bar(result: Result, contender: str, y: int, scale: float) -> str:
    runs, middle = result.runs[contender][REPLICA_CPU], result.median(contender, REPLICA_CPU)
    low, high = LEFT + min(runs) * scale, LEFT + max(runs) * scale
    colour, label, style = COLOURS.get(contender, "#afb8c1"), f"{middle:,.0f} µs", ""
    if contender == OURS.name:
        label += f" (the tuned SDK takes {advantage(result, REPLICA_CPU):.1f} times that)"
        style = f'fill="{colour}" font-weight="600"'
    return (
        text(LEFT - 10, y + 13, contender, f'text-anchor="end" {style}')
        + f'<rect x="{LEFT}" y="{y}" width="{middle * scale:.1f}" height="17" rx="2" fill="{colour}"/>'
        + f'<path d="M{low:.1f} {y + 5}v7m0-3.5H{high:.1f}m0-3.5v7" stroke="#1f2328" fill="none"/>'
        + text(high + 8, y + 13, label, style)
    )


def text(x: float, y: float, words: str, attributes: str) -> str:
    return f'<text x="{x:.1f}" y="{y}" {attributes}>{escape(words)}</text>'
