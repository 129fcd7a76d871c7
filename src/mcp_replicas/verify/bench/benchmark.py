"""Runs the suites and writes the reports."""

import os
import platform
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from ...deploy.launcher import treat_sigterm_as_ctrl_c
from ...errors import SetupError
from ...server.serve import raise_open_file_limit
from .comparison import Bench
from .generators import CONNECTIONS, find_wrk
from .output import write_reports
from .results import CaseResult
from .suites import SUITES


def main(suites: Sequence[str], runs: int, seconds: float, out: Path, only: str | None = None) -> int:
    """No suites means all. Returns 1 if an answer or a count was wrong; a missed target is only reported."""
    unknown = set(suites) - set(SUITES)
    if unknown:
        raise SetupError(f"No such suite: {', '.join(sorted(unknown))}. There are {', '.join(SUITES)}.")
    find_wrk()
    out.mkdir(parents=True, exist_ok=True)
    raise_open_file_limit()  # the peers inherit it
    treat_sigterm_as_ctrl_c()  # or the stacks would outlive this command
    heading = conditions(runs, seconds)
    print(heading, end="\n\n", flush=True)
    results: list[CaseResult] = []
    for suite in dict.fromkeys(suites or SUITES):
        SUITES[suite](Bench(suite, runs, seconds, only or "", results=results))
    if not results:
        raise SetupError(f"No case of these suites has {only!r} in its name")
    print(*write_reports(heading, results, out), f"Reports are in {out}", sep="\n\n")
    return 1 if any(result.failure for result in results) else 0


def conditions(runs: int, seconds: float) -> str:
    return (
        f"{os.cpu_count()} cores ({platform.machine()}), shared with the load generator. "
        f"Python {platform.python_version()}, MCP SDK {version('mcp')}.\n"
        f"Median (lowest-highest) of {runs} runs of {seconds:g} s (wide: half). CPU and memory are per operation.\n"
        f"Unless a case says otherwise: one replica with one worker behind nginx, wrk with {CONNECTIONS} connections."
    )
