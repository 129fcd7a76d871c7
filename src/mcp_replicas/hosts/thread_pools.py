"""Ties a tool's threads to its call: their writes, and the blame if one holds the GIL."""

import functools
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from time import monotonic
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import anyio
from anyio.abc import AsyncBackend

from ..execution.attempt import Attempt, current_attempt

_T = TypeVar("_T")


class Job(NamedTuple):
    """This is a function that a pool's thread runs for a call."""

    call_id: str
    ended_at: float = math.inf


# A job stays here after its end, since no other thread could look while it held the GIL.
latest_jobs: WeakKeyDictionary[threading.Thread, Job] = WeakKeyDictionary()


@functools.cache
def carry_attempts_into_pools() -> None:
    """Unlike tasks, `ThreadPoolExecutor` and so `run_in_executor` do not pass context variables on. Pass ours."""
    plain_submit = ThreadPoolExecutor.submit

    def submit(pool: ThreadPoolExecutor, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        attempt = current_attempt.get()
        # A subclass may pickle what it is given, as InterpreterPoolExecutor does.
        if attempt is not None and type(pool) is ThreadPoolExecutor:
            function = functools.partial(_run_in, attempt, function)
        return plain_submit(pool, function, *args, **kwargs)

    ThreadPoolExecutor.submit = submit  # type: ignore[method-assign,assignment]
    anyio.current_time()  # anyio loads its backend for asyncio on first use
    for backend in AsyncBackend.__subclasses__():
        _note_jobs_of(backend)


def _note_jobs_of(backend: type[AsyncBackend]) -> None:
    """anyio's threads, which run sync tools, have their call's context already."""
    plain_run = backend.run_sync_in_worker_thread

    def run_sync(function: Callable[..., Any], args: tuple[Any, ...], *more: Any, **options: Any) -> Any:
        attempt = current_attempt.get()
        if attempt is not None:
            function, args = _run_in, (attempt, function, *args)
        return plain_run(function, args, *more, **options)

    backend.run_sync_in_worker_thread = staticmethod(run_sync)  # type: ignore[method-assign,assignment]


def _run_in(attempt: Attempt, function: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
    token, thread = current_attempt.set(attempt), threading.current_thread()
    latest_jobs[thread] = Job(attempt.call_id)
    try:
        return function(*args, **kwargs)
    finally:
        latest_jobs[thread] = Job(attempt.call_id, monotonic())
        current_attempt.reset(token)
