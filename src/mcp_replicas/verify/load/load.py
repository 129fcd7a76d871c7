"""Start Locust, let the caller act while load flows, then stop it and keep the history."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from ...deploy.ports import free_port
from ...errors import SetupError
from ..checker.history import Call, History, HistoryReader
from .instructions import STOP_SECONDS, Instructions
from .plan import Plan
from .survey import read_final_count, survey
from .workload import Workload

START_SECONDS = 90
# How long to keep asking for the final count. After a fault, the stack may still be recovering.
FINAL_READ_SECONDS = 1
FINAL_READ_SECONDS_AFTER_FAULTS = 30


class Load:
    """Load that is flowing. `history` is set once the `with` block has ended."""

    history: History

    def __init__(self, folder: Path) -> None:
        self.web_url: str | None = None
        self._folder = folder
        self._log = folder / "locust.log"
        self._processes: list[subprocess.Popen[bytes]] = []
        self._readers: list[HistoryReader] = []
        self._calls: list[Call] = []

    def calls_so_far(self) -> list[Call]:
        """The calls that have ended, up to about 0.1 s ago. Later calls are appended to the same list."""
        for reader in self._readers:
            self._calls += reader.new_calls()
        return self._calls

    def is_flowing(self) -> bool:
        """False once Locust has stopped by itself: someone pressed Stop in the web UI, or it crashed."""
        return all(process.poll() is None for process in self._processes)

    def _start(self, plan: Plan, workload: Workload) -> None:
        workers = min(plan.workers, plan.users)
        host, port = web_address() if plan.web else ("", None)
        self.web_url = f"http://{host}:{port}" if plan.web else None
        instructions = Instructions("local", workload, plan.users, workers, "", free_port(), host, port)
        if workers > 1:
            self._spawn(replace(instructions, role="master"))
            instructions = replace(instructions, role="worker")
        for number in range(workers):
            self._readers.append(HistoryReader(self._folder / f"history-{number}.jsonl"))
            self._spawn(replace(instructions, history_file=str(self._readers[-1].path)))
        deadline = time.monotonic() + START_SECONDS
        while not all(reader.path.exists() for reader in self._readers):
            if not self.is_flowing() or time.monotonic() > deadline:
                raise self._failure("Locust did not start")
            time.sleep(0.02)

    def _spawn(self, instructions: Instructions) -> None:
        with self._log.open("ab") as log:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.swarm"],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the caller, who then lets the calls in flight finish
            )
        self._processes.append(process)
        assert process.stdin
        with suppress(BrokenPipeError):  # `_start` notices that it has died
            process.stdin.write(instructions.encode())
            process.stdin.flush()

    def _stop(self) -> None:
        deadline = time.monotonic() + STOP_SECONDS + 5
        try:
            for process in self._processes:
                assert process.stdin
                with suppress(BrokenPipeError):
                    process.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                for process in self._processes:
                    process.wait(deadline - time.monotonic())
        finally:
            for process in self._processes:
                process.kill()
                process.wait()

    def _collect(self, plan: Plan, workload: Workload) -> None:
        if any(process.returncode for process in self._processes):
            raise self._failure("Locust crashed, so the history is incomplete")
        patience = FINAL_READ_SECONDS_AFTER_FAULTS if plan.faults else FINAL_READ_SECONDS
        final = None if workload.tool else read_final_count(workload, patience)
        self.history = History(self.calls_so_far(), final, counted=not workload.tool)

    def _failure(self, what: str) -> SetupError:
        last_lines = "\n".join(self._log.read_text(errors="replace").splitlines()[-20:])
        return SetupError(f"{what}.\n{last_lines}".strip())


@contextmanager
def generate_load(plan: Plan) -> Iterator[Load]:
    """Keep load flowing for as long as the block runs, whatever `plan.duration` says.

    The block starts once every worker has finished a call. When it ends, calls in flight finish,
    sessions are deleted, and the final count is read into `history`.
    """
    if plan.users < 1 or plan.workers < 1:
        raise SetupError("A load test needs at least one user and one worker.")
    workload = survey(plan)
    with tempfile.TemporaryDirectory(prefix="mcp-replicas-loadtest-") as folder:
        load = Load(Path(folder))
        try:
            load._start(plan, workload)
            yield load
        finally:
            load._stop()
        load._collect(plan, workload)


def web_address() -> tuple[str, int]:
    """Where the web UI listens, from Locust's own variables. A clash is found here, since Locust would only log it."""
    host, port = os.environ.get("LOCUST_WEB_HOST", "127.0.0.1"), os.environ.get("LOCUST_WEB_PORT", "8089")
    try:
        socket.create_server((host, int(port))).close()
    except (OSError, OverflowError, ValueError) as error:
        raise SetupError(f"Locust's web UI cannot listen on {host}:{port} ({error}). Set LOCUST_WEB_PORT.") from None
    return host, int(port)
