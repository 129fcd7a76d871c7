"""The rest of a call's stream, from its log, for a client that lost the connection."""

import asyncio
import re
from time import monotonic

from ..execution.claims import ORPHAN_GRACE
from ..outcomes import OutcomeUnknown
from . import call_stream, wire
from .reply import frame, priming_frame
from .stream_reader import POLL_SECONDS, StreamReader


class ResumedStream(StreamReader):
    async def _follow(self, last_event: re.Match[str] | None) -> None:
        assert last_event is not None
        self._offset = int(last_event[3])
        await self._sessions.attach(self._session.id, self._stream, self._name)
        await self._reply.write(priming_frame(last_event[0], self._session.facts.version))
        if cause := await self._relay():
            error = wire.error_member(OutcomeUnknown(cause).error)
            await self._reply.write(frame(wire.response(call_stream.request_id_in(last_event[2]), error)))

    async def _relay(self) -> str | None:
        """Why the call's answer will never come, if it will not."""
        tended_at = monotonic()
        while page := await self._read():
            for self._offset, payload, is_last in page.events:
                if payload:
                    await self._reply.write(frame(payload, f"{self._stream}.{self._offset}"))
                elif is_last:  # written by release 0.1
                    return "the call ran, but the rest of its stream was not kept (MCP_REPLICAS_RECORD_BYTES)"
            if page.is_finished:
                return None
            if not page.is_abandoned:
                tended_at = monotonic()
            elif monotonic() > tended_at + ORPHAN_GRACE:
                return (
                    "the replica that ran this call died, or the call's stream is no longer kept "
                    "(MCP_REPLICAS_RECORD_SECONDS, MCP_REPLICAS_RECORD_BYTES)"
                )
            poll = asyncio.get_running_loop().call_later(POLL_SECONDS, self.wake)
            await self._wait()
            poll.cancel()
        return None
