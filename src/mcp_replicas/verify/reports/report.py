"""Write runs as JSON and as one HTML page that needs no other file."""

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import datetime
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from . import charts
from .result import Result, conclusion


def write_report(
    results: Sequence[Result],
    folder: Path,
    *,
    name: str = "loadtest",
    title: str = "Load test",
    summary: Sequence[Mapping[str, object]] = (),
    passed: bool | None = None,
) -> tuple[Path, Path]:
    """Return the paths of the HTML and the JSON, which are new each time so that runs can overlap.

    `summary` is a table for the top of the page, a mapping from column to cell for each row.
    `passed` overrides the overall verdict, for a caller with rules of its own.
    """
    now = datetime.now().astimezone()
    if passed is None:
        passed = all(result.verdict.passed for result in results)
    folder.mkdir(parents=True, exist_ok=True)
    stem = f"{name}-{now:%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
    page, data = folder / f"{stem}.html", folder / f"{stem}.json"

    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    templates.filters["number"] = lambda number, digits=0: f"{number:,.{digits}f}"
    html = templates.get_template("report.html.jinja").render(
        title=title, passed=passed, now=now, summary=summary, results=results, charts=charts, conclusion=conclusion
    )
    page.write_text(html, encoding="utf-8")

    runs = [{"passed": result.verdict.passed, **asdict(result)} for result in results]
    document = {"passed": passed, "time": now.isoformat(), "summary": [dict(row) for row in summary], "runs": runs}
    data.write_text(json.dumps(document, indent=2, default=str) + "\n", encoding="utf-8")
    return page, data
