"""Runs one replica under gunicorn, or the server over stdio."""

import asyncio
import atexit
import contextlib
import gc
import logging
import math
import os
import resource
import shutil
import sys
import tempfile
from typing import TYPE_CHECKING, Any

from gunicorn.app.base import BaseApplication
from gunicorn.arbiter import Arbiter

from ..errors import SetupError
from ..settings import Settings, bracketed
from .app_spec import AppSpec

if TYPE_CHECKING:
    from .app import App

KEEP_ALIVE = 75  # longer than nginx's 60 s, so that nginx never reuses a connection that is being closed
EXIT_SECONDS = 5  # after the grace, for the server's own lifespan to end


def serve_http(spec: AppSpec, settings: Settings, host: str, port: int) -> None:
    _share_metrics_between_workers()
    # Looking up a stopped container's name can hang for 10 s. With libuv's four threads, a few such
    # lookups of the old primary would keep a worker from finding the new one.
    os.environ.setdefault("UV_THREADPOOL_SIZE", "64")
    raise_open_file_limit()
    # Imported before the fork, which saves each worker the time and the memory. The user's server is
    # imported after it, so that connections that it opens are not shared.
    from prometheus_client.multiprocess import mark_process_dead

    from . import logs
    from .app import App
    from .uvicorn_worker import Worker

    mark_process_dead(os.getpid())  # type: ignore[no-untyped-call]
    options = {
        "bind": [f"{bracketed(host)}:{number}" for number in (port, settings.metrics_port) if number],
        "workers": settings.workers,
        "worker_class": Worker,
        "keepalive": KEEP_ALIVE,
        "graceful_timeout": math.ceil(settings.grace) + EXIT_SECONDS,
        "control_socket_disable": True,
        "loglevel": "warning",  # until our own logging takes over
        "on_starting": lambda _: logs.configure(settings),
        "post_worker_init": lambda worker: _let_custom_routes_finish(worker, settings),
        "child_exit": lambda _, worker: mark_process_dead(worker.pid),  # type: ignore[no-untyped-call]
    }

    class Replica(BaseApplication):  # type: ignore[misc]
        def load_config(self) -> None:
            for name, value in options.items():
                self.cfg.set(name, value)

        def load(self) -> App:
            try:
                app = _load(spec, settings)
            except SetupError as error:
                logging.getLogger(__name__).error("%s", error)
                sys.exit(Arbiter.WORKER_BOOT_ERROR)
            logs.configure(settings)  # importing the server may have added handlers
            calm_garbage_collector()
            return app

    Replica().run()


def _load(spec: AppSpec, settings: Settings) -> "App":
    from ..hosts import dropped_middleware, sdk
    from .app import App

    server = spec.load()
    hosted = sdk.host(server)
    dropped_middleware.refuse(server, hosted.app, is_under_create_app=False)
    return App(hosted, settings)


def _let_custom_routes_finish(worker: Any, settings: Settings) -> None:
    """After the app has drained its calls, uvicorn stops listening and waits this long for other requests."""
    from .shutdown import announcing_close

    if settings.proxy_secret_file:
        worker.config.http = announcing_close(worker.config.http)
    least = worker.config.timeout_graceful_shutdown

    def on_drained(seconds_left: float) -> None:
        worker.config.timeout_graceful_shutdown = max(least, seconds_left)

    worker.wsgi.on_drained = on_drained


def raise_open_file_limit() -> None:
    """Each stream is an open file, and the usual limit is 1,024."""
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def calm_garbage_collector() -> None:
    """It would walk the SDK's types, and every call in flight, many times a second."""
    gc.freeze()
    gc.set_threshold(10_000)


def check(spec: AppSpec, settings: Settings, *, ping_redis: bool) -> None:
    """Raises what would keep a replica from starting."""
    _load(spec, settings)
    if ping_redis and settings.uses_redis:
        asyncio.run(_ping_redis(settings))


async def _ping_redis(settings: Settings) -> None:
    from ..redis.client import Link

    link = Link(settings)
    pump = asyncio.create_task(link.run())
    if not (await link.ping() or await link.ping()):  # the first may be spent on connecting
        raise SetupError(f"MCP_REPLICAS_REDIS_URL: {link.fault}")
    pump.cancel()


def serve_stdio(spec: AppSpec) -> None:
    import anyio
    from mcp.server.stdio import stdio_server

    from ..hosts import sdk
    from ..outcomes import OutcomeUnknown, Unavailable
    from ..state import current
    from ..state.memory import MemoryBackend

    with contextlib.redirect_stdout(sys.stderr):  # stdout is the wire
        hosted = sdk.host(spec.load())
    current.find().session = MemoryBackend()

    async def doubt_earlier_writes(ctx: Any, call_next: Any) -> Any:
        """Over stdio nothing counts a call's writes, so one that failed says nothing of the others."""
        try:
            return await call_next(ctx)
        except Unavailable as failure:
            raise OutcomeUnknown(f"{failure.cause}, and part of the call may have taken effect") from None

    hosted.kernel.middleware.insert(0, doubt_earlier_writes)

    async def run(kernel: Any) -> None:
        async with stdio_server() as (read, write):
            await kernel.run(read, write, kernel.create_initialization_options())

    anyio.run(run, hosted.kernel)


def _share_metrics_between_workers() -> None:
    """Must come before prometheus_client is imported."""
    folder = os.environ["PROMETHEUS_MULTIPROC_DIR"] = tempfile.mkdtemp(prefix="mcp-replicas-metrics-")
    master = os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == master:
            shutil.rmtree(folder, ignore_errors=True)
