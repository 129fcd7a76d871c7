"""Messages about a session, to the worker concerned or to all."""

from collections.abc import Callable
from typing import Any, Literal

from pydantic_core import from_json, to_json

from ..link.link import Link
from ..link.mailbox import Mailbox

Kind = Literal["answer", "progress", "wake", "cancel", "end"]


def worker_of(name: str) -> str:
    """Attempts, readers, questions and call streams are all named `<worker>.<more>`."""
    return name.partition(".")[0]


class Signals:
    """Within this process, for sessions that live in it."""

    def __init__(self, worker: str) -> None:
        self.handlers: dict[Kind, Callable[[str, Any], None]] = {}
        self._worker = worker

    async def tell(self, worker: str, kind: Kind, session_id: str, detail: Any) -> None:
        self.handlers[kind](session_id, detail)

    async def broadcast(self, kind: Kind, session_id: str, detail: Any = None) -> None:
        self.handlers[kind](session_id, detail)


class RedisSignals(Signals):
    def __init__(self, worker: str, link: Link, mailbox: Mailbox) -> None:
        super().__init__(worker)
        self._tell = link.script("if first_time(ARGV[1]) then tell(ARGV[2], ARGV[3]) end")
        self._broadcast = link.script("if first_time(ARGV[1]) then broadcast('signals', ARGV[2]) end")
        self._token = link.token
        mailbox.inbox.hear = mailbox.signals.hear = self._hear

    async def tell(self, worker: str, kind: Kind, session_id: str, detail: Any) -> None:
        if worker == self._worker:
            await super().tell(worker, kind, session_id, detail)
        else:
            await self._tell(self._token(), worker, to_json((kind, session_id, detail)))

    async def broadcast(self, kind: Kind, session_id: str, detail: Any = None) -> None:
        await self._broadcast(self._token(), to_json((kind, session_id, detail)))

    def _hear(self, message: bytes) -> None:
        kind, session_id, detail = from_json(message)
        self.handlers[kind](session_id, detail)
