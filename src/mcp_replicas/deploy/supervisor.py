"""A private supervisord, whose programs come and go while it runs."""

import contextlib
import hashlib
import shlex
import sys
import time
import xmlrpc.client
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
from supervisor.xmlrpc import SupervisorTransport

from . import orphans
from .deployment import without_settings, write_private
from .ports import private_folder
from .runtime import run

_POLL = 0.02
_ORPHAN_SECONDS = 40  # a replica's, with the default grace

# Users' text goes into the shell scripts, quoted, and never into these files.
_CONFIG = """\
[supervisord]
directory=%(here)s
logfile=%(here)s/supervisord.log
pidfile=%(here)s/supervisord.pid
[unix_http_server]
file={socket}
[rpcinterface:supervisor]
supervisor.rpcinterface_factory=supervisor.rpcinterface:make_main_rpcinterface
[include]
files=programs/*.conf
"""
_PROGRAM = """\
[program:{name}]
command=sh programs/{name}.sh
autorestart=true
startsecs=0
stopwaitsecs={stop_seconds}
killasgroup=true
redirect_stderr=true
stdout_logfile=logs/{name}.log
stdout_logfile_maxbytes=20MB
stdout_logfile_backups=2
"""


class Supervisor:
    def __init__(self, state: Path) -> None:
        self._state = state
        # A socket's path is limited to about 100 bytes, which a project's folder may exceed.
        self._socket = private_folder() / f"{hashlib.sha256(bytes(state)).hexdigest()[:16]}.sock"

    @property
    def _rpc(self) -> Any:
        transport = SupervisorTransport(None, None, f"unix://{self._socket}")
        return xmlrpc.client.ServerProxy("http://supervisor", transport=transport).supervisor

    def programs(self) -> dict[str, dict[str, Any]]:
        try:
            return {info["name"]: info for info in self._rpc.getAllProcessInfo()}
        except (OSError, xmlrpc.client.Fault):
            return {}

    def write(self, name: str, command: Sequence[str | Path], env: Mapping[str, str], cwd: Path) -> Path:
        """Secrets stay in this private script, out of the process list."""
        exports = [f"export {key}={shlex.quote(value)}" for key, value in env.items() if key.isidentifier()]
        lines = ["set -e", orphans.marking_line(self._state, name), *exports, f"cd {shlex.quote(str(cwd))}"]
        lines.append(f'exec {shlex.join(map(str, command))} "$@"\n')
        write_private(script := self._state / "programs" / f"{name}.sh", "\n".join(lines))
        return script

    def start(self, name: str, stop_seconds: int = 10, revision: str = "") -> None:
        """Runs what `write` wrote, and restarts it whenever it dies."""
        self._ensure_daemon()
        self.log(name).write_text("")
        write_private(self._state / "programs" / f"{name}.revision", revision)
        write_private(self._state / "programs" / f"{name}.conf", _PROGRAM.format(name=name, stop_seconds=stop_seconds))
        self._rpc.reloadConfig()
        self._rpc.addProcessGroup(name)
        while not self.programs()[name]["start"]:
            time.sleep(_POLL)

    def revision_of(self, name: str) -> str:
        try:
            return (self._state / "programs" / f"{name}.revision").read_text()
        except FileNotFoundError:
            return ""

    def remove(self, names: Sequence[str]) -> None:
        while running := [info for name, info in self.programs().items() if name in names]:
            for info in running:
                try:
                    if info["statename"] in ("STOPPED", "FATAL", "EXITED"):
                        self._rpc.removeProcessGroup(info["name"])
                    elif info["statename"] != "STOPPING":
                        self._rpc.stopProcess(info["name"], False)
                except xmlrpc.client.Fault:  # its state changed meanwhile
                    continue
            time.sleep(_POLL)
        for name in names:
            for suffix in ("conf", "sh", "revision"):
                (self._state / "programs" / f"{name}.{suffix}").unlink(missing_ok=True)

    def shut_down(self, stop_seconds: int = _ORPHAN_SECONDS) -> None:
        """Stops supervisord with its programs, and those that outlived an earlier one."""
        if daemon := self._daemon():
            daemon.terminate()
            while self._daemon():
                time.sleep(_POLL)
        orphans.stop(self._state, stop_seconds)

    def has_orphans(self) -> bool:
        return not self.programs() and orphans.exist(self._state)

    def _daemon(self) -> psutil.Process | None:
        """By its pid file, which still holds when the folder was renamed or the socket is gone."""
        with contextlib.suppress(OSError, ValueError, psutil.Error):
            daemon = psutil.Process(int((self._state / "supervisord.pid").read_text()))
            if "supervisor.supervisord" in daemon.cmdline() and self._state.samefile(daemon.cwd()):
                return daemon
        return None

    def log(self, name: str) -> Path:
        return self._state / "logs" / f"{name}.log"

    def _ensure_daemon(self) -> None:
        try:
            self._rpc.getPID()
        except OSError:
            self._start_daemon()

    def _start_daemon(self) -> None:
        self.shut_down()  # one that cannot be reached would run a second Redis on the same data
        (self._state / "logs").mkdir(exist_ok=True)
        for stale in (self._state / "programs").glob("*.conf"):
            stale.unlink()
        self._socket.unlink(missing_ok=True)
        write_private(self._state / "supervisord.conf", _CONFIG.format(socket=self._socket))
        command = [sys.executable, "-m", "supervisor.supervisord", "--configuration", "supervisord.conf"]
        run(command, "supervisord did not start", env=without_settings(), cwd=self._state, is_daemon=True)
