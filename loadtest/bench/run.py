"""Runs the suites and writes the reports."""

import contextlib
import json
import os
import platform
import resource
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from mcp_replicas.errors import SetupError

from .bench import Bench
from .results import Result
from .suites import SUITES
from .tables import case_table, number, table
from .targets import Verdict, judge
from .wrk import CONNECTIONS, find_wrk


def main(suites: Sequence[str], runs: int, seconds: float, out: Path, only: str | None = None) -> int:
    """No suites means all. Returns 1 if an answer or a count was wrong; a missed target is only reported."""
    if unknown := set(suites) - set(SUITES):
        raise SetupError(f"No such suite: {', '.join(sorted(unknown))}. There are {', '.join(SUITES)}.")
    find_wrk()
    out.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(ValueError):  # each stream is an open file, here and in the peers
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print(heading := conditions(runs, seconds), end="\n\n", flush=True)
    results: list[Result] = []
    for suite in dict.fromkeys(suites or SUITES):
        SUITES[suite](Bench(suite, runs, seconds, only or "", results=results))
    if not results:
        raise SetupError(f"No case of these suites has {only!r} in its name")
    write_reports(heading, results, out)
    return int(any(result.failure for result in results))


def conditions(runs: int, seconds: float) -> str:
    return (
        f"{os.cpu_count()} cores ({platform.machine()}), shared with the load generator. "
        f"Python {platform.python_version()}, MCP SDK {version('mcp')}.\n"
        f"Median (lowest-highest) of {runs} runs of {seconds:g} s. CPU and memory are per operation.\n"
        f"Unless a case says otherwise: one replica with one worker behind nginx, wrk with {CONNECTIONS} connections."
    )


def write_reports(heading: str, results: Sequence[Result], out: Path) -> None:
    verdicts = list(judge(results))
    summaries = [target_table(verdicts)] if verdicts else []
    (out / "bench.txt").write_text("\n\n".join([heading, *map(case_table, results), *summaries]) + "\n", "utf-8")
    document = {
        "conditions": heading,
        "results": [asdict(result) for result in results],
        "targets": [verdict._asdict() for verdict in verdicts],
    }
    (out / "bench.json").write_text(json.dumps(document, indent=2) + "\n")
    print(*summaries, f"Reports are in {out}", sep="\n\n")


def target_table(verdicts: Sequence[Verdict]) -> str:
    rows = [["case", "figure", "measured", "reach", ""]]
    for case, figure, measured, reach, is_ratio, is_met in verdicts:
        values = (f"{measured:.2f}x", f"{reach:g}x") if is_ratio else (number(measured), f"at most {reach:g}")
        rows.append([case, figure, *values, "met" if is_met else "NOT MET"])
    return table("Targets. A ratio says how many times better than the tuned SDK.", rows)
