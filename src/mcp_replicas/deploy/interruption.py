"""Keeps a command that is interrupted, or a second command, from leaving a stack half changed."""

import contextlib
import fcntl
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ..errors import SetupError
from .deployment import state_folder
from .launcher import treat_sigterm_as_ctrl_c

_INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def exclusively(folder: Path, while_waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    """One command at a time changes a folder's stack, and cleans up on SIGTERM as on Ctrl-C.

    `while_waiting` is called again and again for as long as another command is at work.
    """
    treat_sigterm_as_ctrl_c()
    with (state_folder(folder) / "lock").open("w") as lock:
        if not _try_to_lock(lock.fileno()):
            print("Waiting for another command in this folder to finish", file=sys.stderr)
            while not _try_to_lock(lock.fileno()):
                while_waiting()
                time.sleep(0.3)
        # If this command is killed, the next one must wait for a `docker` that it left running.
        os.set_inheritable(lock.fileno(), True)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)


def _try_to_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def run_uninterrupted(work: Callable[[], bool]) -> bool:
    """Does `work` in a process that finishes it even if this command is interrupted or killed.

    That process shares the folder's lock, so the next command waits for it. Its result is returned here, and its
    failure is raised here.
    """
    context = multiprocessing.get_context("fork")
    outcome = context.SimpleQueue()

    def detached() -> None:
        os.setsid()  # out of reach of the terminal's Ctrl-C
        for number in _INTERRUPTS:
            signal.signal(number, lambda *_: None)  # SIG_IGN would pass to the programs that it starts
        try:
            outcome.put(work())
        except SetupError as error:
            outcome.put(str(error))

    def decline(*_: object) -> None:
        with contextlib.suppress(OSError):  # the terminal may be gone
            print("The old replicas are already stopping, so the switch will be finished.", file=sys.stderr)

    handlers = {number: signal.signal(number, decline) for number in _INTERRUPTS}
    try:
        process = context.Process(target=detached)
        process.start()
        while process.is_alive() and outcome.empty():
            process.join(0.05)
        result: bool | str = "The switch was cut short. Run `up` again." if outcome.empty() else outcome.get()
        process.join()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if isinstance(result, str):
        raise SetupError(result)
    return result
