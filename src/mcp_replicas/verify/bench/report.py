"""Writes bench.txt, bench.json and bench.svg."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from .chart import chart
from .results import Result
from .suites.sizing import derive, derived_table
from .tables import case_table, number, table
from .targets import Verdict, judge


def write_reports(conditions: str, results: Sequence[Result], out: Path) -> list[str]:
    """Returns the tables that sum the cases up."""
    verdicts = list(judge(results))
    sizing = [row for result in results if result.suite == "sizing" and result.runs for row in derive(result)]
    summaries = ([derived_table(sizing)] if sizing else []) + ([target_table(verdicts)] if verdicts else [])
    (out / "bench.txt").write_text("\n\n".join([conditions, *map(case_table, results), *summaries]) + "\n", "utf-8")
    document = {
        "conditions": conditions,
        "results": [asdict(result) for result in results],
        "derived_sizing": sizing,
        "targets": [verdict._asdict() for verdict in verdicts],
    }
    (out / "bench.json").write_text(json.dumps(document, indent=2) + "\n")
    if svg := chart(results):
        (out / "bench.svg").write_text(svg, "utf-8")
    else:
        (out / "bench.svg").unlink(missing_ok=True)  # an earlier run's would pass for this one's
    return summaries


def target_table(verdicts: Sequence[Verdict]) -> str:
    rows = [["case", "figure", "measured", "reach", ""]]
    for case, figure, measured, reach, is_ratio, is_met in verdicts:
        values = (f"{measured:.2f}x", f"{reach:g}x") if is_ratio else (number(measured), f"at most {reach:g}")
        rows.append([case, figure, *values, "met" if is_met else "NOT MET"])
    return table("Targets. A ratio says how many times better than the tuned SDK.", rows)
