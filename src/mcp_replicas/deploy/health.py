"""Asks each process how it is, and waits for it."""

import json
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from ..errors import SetupError
from .deployment import Deployment
from .launcher import START_SECONDS, probe_http
from .runtime import Runtime, StackProcess

NO_ANSWER = "no answer"
REDIS_SECONDS = 15  # for a replica that runs but cannot reach Redis


class Health:
    """Asks a stack's processes whether they are ready: a replica by /readyz, nginx by /healthz, and Redis by PING."""

    def __init__(self, deployment: Deployment, runtime: Runtime) -> None:
        self._deployment = deployment
        self._runtime = runtime

    def unready_reasons(self, processes: Sequence[StackProcess]) -> list[str | None]:
        """For each process, why it is not ready, or None if it is."""
        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(self._unready_reason, processes))

    def wait(self, is_awaited: Callable[[StackProcess], bool], *, may_have_crashed: bool = False) -> list[StackProcess]:
        """Returns the awaited processes once each has been ready. If one fails, raises a `SetupError` with its log."""
        started, healthy = time.monotonic(), dict[str, StackProcess]()
        while waiting := [p for p in self._runtime.processes() if is_awaited(p) and p.handle not in healthy]:
            for process in waiting:
                if process.has_crashed and not may_have_crashed:
                    raise self._failure(process, "failed to start")
            for process, reason in zip(waiting, self.unready_reasons(waiting), strict=True):
                patience = REDIS_SECONDS if (reason or "").startswith("Redis") else START_SECONDS
                if reason is None:
                    healthy[process.handle] = process
                elif time.monotonic() > started + patience:
                    raise self._failure(process, f"is not healthy after {patience} s ({reason})")
            time.sleep(0.05)
        return list(healthy.values())

    def has_auth(self) -> bool | None:
        """Whether a caller without credentials is turned away, also by the server's own auth. None if none answers."""
        # With no JSON in it, this request is refused one way or the other, and runs nothing.
        status, _ = probe_http(self._deployment.url, b"", Host="localhost")
        return status in (401, 403) if 0 < status < 500 else None

    def _unready_reason(self, process: StackProcess) -> str | None:
        if process.pid is None:
            return "not running"
        if process.role in ("replica", "trial"):
            body = self._runtime.fetch(process, "/readyz")
            status = json.loads(body)["status"] if body else NO_ANSWER
            return None if status == "ok" else str(status)
        if process.role == "nginx":
            code, _ = probe_http(self._deployment.url.removesuffix("/mcp") + "/healthz")
            return {200: None, 0: NO_ANSWER}.get(code, f"HTTP {code}")
        answer = self._runtime.ask_redis(process, "ping")
        return None if answer == "PONG" else answer or NO_ANSWER

    def _failure(self, process: StackProcess, what: str) -> SetupError:
        lines = self._runtime.log_of(process).splitlines()
        plain = [line for line in lines if not line.startswith("{") and "[INFO]" not in line]
        # A replica's first error is the cause, and those after it are gunicorn giving up.
        plain = [line.removeprefix("Error: ") for line in plain]
        shown = next(filter(None, map(_error_in, lines)), plain)[-15:]
        name = "A trial replica" if process.role == "trial" else process.name
        return SetupError("\n".join([f"{name} {what}:", *shown]).removesuffix(":"))


def _error_in(line: str) -> list[str]:
    try:
        entry = json.loads(line)
        return str(entry.get("exc_info") or entry["message"]).splitlines() if entry["level"] == "ERROR" else []
    except (ValueError, KeyError, TypeError):
        return []
