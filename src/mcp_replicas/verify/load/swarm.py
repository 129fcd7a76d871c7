"""One Locust process. It runs until its standard input closes, so load never outlives the caller."""

import locust  # isort: skip  (first, so that gevent patches `socket` and `ssl` before anything uses them)

import sys
import time
from collections.abc import Callable
from pathlib import Path

import gevent
import gevent.event
import gevent.socket
from locust.env import Environment
from locust.event import EventHook
from locust.runners import MasterRunner, Runner
from locust.stats import stats_history

from ..checker.history import HistoryWriter
from ..client.target import public_url
from .instructions import STOP_SECONDS, Instructions
from .users import users_for

FLUSH_SECONDS = 0.1


def main() -> int:
    instructions = Instructions.decode(sys.stdin.buffer.readline())
    history = HistoryWriter(Path(instructions.history_file))
    environment = Environment(
        user_classes=users_for(instructions.workload, history),
        events=locust.events,
        host=public_url(instructions.workload.url),
        stop_timeout=STOP_SECONDS,
    )
    done = gevent.event.Event()
    crashes: list[object] = []

    def crash(exception: object, **_: object) -> None:
        crashes.append(exception)
        done.set()

    listen(environment.events.user_error, crash)
    listen(environment.events.test_stop, lambda **_: done.set())  # the web UI's Stop button
    gevent.spawn(gevent.socket.wait_read, sys.stdin.fileno()).link(lambda _: done.set())

    runner = create_runner(environment, instructions)
    if instructions.role != "worker":
        gevent.spawn(lead, environment, runner, instructions).link_exception(crash)
    while not done.wait(FLUSH_SECONDS):
        history.flush()
    if instructions.role != "master":
        runner.stop()
    history.flush()
    return 1 if crashes else 0


def listen(hook: EventHook, listener: Callable[..., None]) -> None:
    hook.add_listener(listener)  # type: ignore[no-untyped-call]


def create_runner(environment: Environment, instructions: Instructions) -> Runner:
    if instructions.role == "master":
        return environment.create_master_runner("127.0.0.1", instructions.master_port)
    if instructions.role == "worker":
        return environment.create_worker_runner("127.0.0.1", instructions.master_port)
    return environment.create_local_runner()


def lead(environment: Environment, runner: Runner, instructions: Instructions) -> None:
    if instructions.web_port is not None:
        environment.create_web_ui(instructions.web_host, instructions.web_port)
        gevent.spawn(stats_history, runner)
    while isinstance(runner, MasterRunner) and len(runner.clients.ready) < instructions.workers:
        time.sleep(0.02)
    runner.start(instructions.users, spawn_rate=instructions.users)


if __name__ == "__main__":
    sys.exit(main())
