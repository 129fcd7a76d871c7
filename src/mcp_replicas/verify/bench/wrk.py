"""Load at the top rate: wrk, driven by wrk.lua."""

import math
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ...errors import SetupError
from .requests import FAILURES, ID, INITIALIZE, INITIALIZED, CheckFailed, Request

CONNECTIONS = 64
LAST_ANSWER_SECONDS = 30
SCRIPT = Path(__file__).with_suffix(".lua")


def find_wrk() -> str:
    if path := shutil.which("wrk"):
        return path
    raise SetupError("The benchmark needs wrk on PATH. Debian and conda-forge have it, as the package wrk.")


def load(
    port: int, requests: Sequence[Request], seconds: float, connections: int = CONNECTIONS, most: int = ID - 1
) -> tuple[int, float]:
    """How many succeeded, and in how many seconds. `INITIALIZE` stands for the whole handshake."""
    plan: dict[str, object] = {
        "requests": [request.as_http(port).split(b"%d" % ID) for request in requests],
        "expected": requests[0].expected,
        "failures": FAILURES,
        "id": ID,
        "seconds": seconds,
        "most": most,
    }
    if requests[0] is INITIALIZE:
        plan["confirmation"] = INITIALIZED.legacy("SESSION").as_http(port).split(b"SESSION")
    limit = math.ceil(seconds) + LAST_ANSWER_SECONDS
    options = ["--threads=1", f"--connections={connections}", f"--duration={limit}", f"--script={SCRIPT}"]
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as file:
        print("return", as_lua(plan), file=file, flush=True)
        outcome = outcome_of([find_wrk(), *options, f"http://127.0.0.1:{port}", "--", file.name])
    if outcome.startswith("wrong"):
        raise CheckFailed(outcome)
    successes, elapsed = outcome.split()
    return int(successes), float(elapsed)


def outcome_of(command: list[str]) -> str:
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, errors="replace") as wrk:
        try:
            # The script's line is the only one, among wrk's own, that begins with a digit or with "wrong".
            lines = (line.strip() for line in wrk.stdout or () if line[0].isdigit() or line.startswith("wrong"))
            return next(lines, "wrong ending: some calls were never answered")
        finally:
            wrk.kill()


def as_lua(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}={as_lua(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "{" + ",".join(map(as_lua, value)) + "}"
    if isinstance(value, bytes):
        return as_lua(value.decode())
    return repr(value)  # for numbers and ASCII text, Python's notation is also Lua's
