"""How long a person waits."""

import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from ....deploy.launcher import run as run_program
from ....deploy.launcher import without_settings
from ....deploy.ports import free_port
from ...checker.checker import check
from ...checker.history import ADD, Call, History
from ..bench import Bench
from ..measures import Measure
from ..requests import CheckFailed
from ..results import TIME, Sample
from ..setups import OURS

CALLS = 1_000_000
OVERLAP = 50


def run(bench: Bench) -> None:
    bench.take_turns("warm-start", "mcp-replicas up, native with 3 replicas, in a folder where it has run", warm_start)
    bench.take_turns("help", "mcp-replicas --help", lambda _: {OURS.name: lambda _: timed(partial(command, "--help"))})
    bench.take_turns("checker", f"the checker on {CALLS:,} calls, {OVERLAP} at a time and out of order", checker)


def timed(work: Callable[[], object]) -> Sample:
    started = time.perf_counter()
    work()
    return {TIME: time.perf_counter() - started}


def command(*arguments: str, folder: Path | None = None) -> None:
    program = [sys.executable, "-m", "mcp_replicas", *arguments]
    env = without_settings() | {"PYTHONDONTWRITEBYTECODE": ""}  # warm means compiled, too
    run_program(program, f"mcp-replicas {arguments[0]} failed", env=env, cwd=folder)


def warm_start(stack: ExitStack) -> dict[str, Measure]:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))

    def measure(_: float) -> Sample:
        try:
            return timed(partial(command, "up", "--runtime=native", f"--port={free_port()}", folder=folder))
        finally:
            command("down", folder=folder)

    return {OURS.name: measure}


def checker(_: ExitStack) -> dict[str, Measure]:
    # Each group of overlapping calls gets its values in reverse.
    values = (number - 2 * (number % OVERLAP) + OVERLAP for number in range(CALLS))
    history = History([Call(ADD, "ok", start, start + OVERLAP, value) for start, value in enumerate(values)], CALLS)

    def judge() -> None:
        if not check(history).passed:
            raise CheckFailed("the checker refused a consistent history")

    return {OURS.name: lambda _: timed(judge)}
