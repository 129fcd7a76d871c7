"""Lets one attempt run a call, and answers the others."""

import asyncio
from pathlib import Path
from time import monotonic
from typing import Any

from mcp.shared.exceptions import MCPError
from mcp_types import INVALID_PARAMS

from ..outcomes import OutcomeUnknown, Unavailable
from ..redis.client import Link
from ..redis.commands import unawaited
from ..settings import Settings
from .attempt import Call
from .replay import TOO_LATE

# After Redis comes back, live workers need a moment to show themselves again.
ORPHAN_GRACE = 1.5
_POLL = 0.05
_KEY_NOT_CHECKED = "If you have sent this Idempotency-Key before, that request may have run: retry with the same key"

KEEP_VALUE = Path(__file__).with_name("keep_value.lua").read_text()

_RENEW = """
local record, me, deadline, lease_ms = KEYS[1], unpack(ARGV)
if now >= tonumber(deadline) then return false end
if redis.call('HGET', record, 'owner') == me then
  redis.call('HSET', record, 'lease', now + lease_ms)
else
  redis.call('HSETNX', record, 'lease', 0)
end
keep(record, now + RECORD_MS)
return now + RECORD_MS
"""


class Claims:
    def __init__(self, link: Link, settings: Settings) -> None:
        self._link = link
        self._records = link.records
        self._claim = link.script(Path(__file__).with_name("claim.lua").read_text(), keys=1)
        # Outlasts any outage: an ending that never arrived would leave the call unknown for as long as its key lives.
        self._finish = link.script(
            KEEP_VALUE + Path(__file__).with_name("finish.lua").read_text(),
            keys=1,
            when_full=True,
            patience=max(settings.idempotency_seconds, settings.record_seconds, link.timeout),
        )
        self._renew = link.script(_RENEW, keys=1, when_full=True)
        self._lease_ms = settings.replica_timeout * 1000
        self._result_bytes = settings.result_bytes
        self._max_keys = settings.max_idempotency_keys

    async def claim(self, call: Call, fingerprint: str) -> bytes | None:
        """None if this attempt is to run the call, or else the first attempt's result.

        `fingerprint` is that of the arguments where the caller gave a key, and otherwise empty.
        """
        try:
            reply = await self._contend(call, fingerprint, may_take_over=call.may_rerun)
        except BaseException as error:
            # The claim may have been made, though never heard of. One taken from a dead owner must not look new.
            self._end(call, "abandon" if call.was_tried and call.may_rerun else "release")
            if fingerprint and isinstance(error, Unavailable):
                raise Unavailable(f"{error.cause}. {_KEY_NOT_CHECKED}") from None
            raise
        return None if reply == 1 else _result_of(reply)

    async def has_record(self, record: str) -> bool:
        try:
            return bool(await self._link.call("EXISTS", self._records + record))
        except Unavailable as error:
            raise Unavailable(f"{error.cause}. {_KEY_NOT_CHECKED}") from None

    async def result_of_successor(self, call: Call, fingerprint: str) -> bytes:
        """For an attempt that was taken for dead. Its own answer may not account for what its successor did."""
        call.was_tried = True
        return _result_of(await self._contend(call, fingerprint, may_take_over=False))

    async def _contend(self, call: Call, fingerprint: str, *, may_take_over: bool) -> Any:
        """The claim script's reply, once no live attempt is running the call."""
        limits = (call.caller, self._max_keys) if fingerprint else ()
        dead_owner, last_alive = b"", monotonic()
        while True:
            reply = await self._claim(
                self._records + call.record,
                call.claimant,
                fingerprint,
                call.deadline,
                self._lease_ms,
                dead_owner,
                *limits,
            )
            if reply == 1 or reply[0] not in (b"running", b"orphaned"):
                return reply
            call.was_tried = True
            if reply[0] == b"running":
                last_alive = monotonic()
            elif may_take_over:
                dead_owner = reply[1]
                continue
            elif monotonic() > last_alive + ORPHAN_GRACE:
                return reply
            await asyncio.sleep(_POLL)

    def finish(self, call: Call, result: bytes) -> "asyncio.Future[Any]":
        """Need not be awaited. Gives whether another attempt has taken the call over, so that its result stands."""
        return self._end(call, "result", call.caller, result if len(result) <= self._result_bytes else b"")

    def abandon(self, call: Call) -> None:
        """The call has started, and this attempt will give no result."""
        self._end(call, "abandon")

    def _end(self, call: Call, ending: str, *details: str | bytes) -> "asyncio.Future[Any]":
        unawaited(answer := self._finish(self._records + call.record, call.claimant, ending, call.deadline, *details))
        return answer

    async def renew(self, call: Call) -> None:
        """Keeps a long call's record, and with it the call's right to write."""
        deadline = await self._renew(self._records + call.record, call.claimant, call.deadline, self._lease_ms)
        call.deadline = deadline or call.deadline


def _result_of(reply: Any) -> bytes:
    match reply:
        case [b"done", bytes(result)] if result:
            return result
        case [b"done", _]:
            raise OutcomeUnknown(
                "the call ran, but its result was not kept (MCP_REPLICAS_RESULT_BYTES, MCP_REPLICAS_RECORD_BYTES)"
            )
        case [b"conflict"]:
            raise MCPError(INVALID_PARAMS, "This Idempotency-Key was first used with other arguments")
        case [b"full"]:
            raise Unavailable(
                "too many Idempotency-Keys are remembered for this caller (MCP_REPLICAS_MAX_IDEMPOTENCY_KEYS)"
            )
        case [b"late"]:
            raise OutcomeUnknown(TOO_LATE)
    raise OutcomeUnknown("an earlier attempt at this call died or was cancelled, and the call is not run twice")
