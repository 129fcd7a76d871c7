"""Finds and stops what outlived a stack's supervisord.

Each program is started with a file of the stack's open, and its children inherit that. This proves whose a process
is, where a saved pid may since have been reused, or copied with the folder.
"""

import contextlib
import shlex
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from .runtime import STOP_ORDER

_DESCRIPTOR = 7  # a plain sh has only 0 to 9, and services/redis.sh uses 9 for its lock


def marking_line(state: Path, program: str) -> str:
    """For the shell script that starts `program`."""
    (state / "marks").mkdir(exist_ok=True)
    return f"exec {_DESCRIPTOR}>>{shlex.quote(str(state / 'marks' / program.partition('-')[0]))}"


def exist(state: Path) -> bool:
    return any(_marked(state))


def stop(state: Path, stop_seconds: float) -> None:
    """Replicas go first, so that their last calls still have nginx and Redis."""
    if not exist(state):
        return
    for role in STOP_ORDER:
        deadline, asked = time.monotonic() + stop_seconds, set[psutil.Process]()
        while family := [process for its_role, process in _marked(state) if its_role == role]:
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    if time.monotonic() > deadline:
                        process.kill()
                    elif process not in asked and process.parent() not in family:  # a master stops its workers
                        process.terminate()
                        asked.add(process)
            time.sleep(0.05)


def _marked(state: Path) -> Iterator[tuple[str, psutil.Process]]:
    marks = (state / "marks").resolve()
    if not marks.exists():
        return
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            for file in process.open_files():
                if file.fd == _DESCRIPTOR and Path(file.path).parent == marks:
                    yield Path(file.path).name, process
