"""Lets one attempt run a call, and answers the others."""

import asyncio
from pathlib import Path
from time import monotonic
from typing import Any

from mcp.shared.exceptions import MCPError
from mcp_types import INVALID_PARAMS

from ..link.link import Link, unawaited
from ..outcomes import OutcomeUnknown, Unavailable
from ..settings import Settings
from .call import Call

TOO_LATE = "this attempt is older than the records of repeats (a frozen replica, or clocks that disagree)"
# After Redis comes back, live workers need a moment to show themselves again.
ORPHAN_GRACE = 1.5
_POLL = 0.05

_IF_MINE = """
local record, me = KEYS[1], ARGV[1]
local owner, finished = unpack(redis.call('HMGET', record, 'owner', 'result'))
if owner ~= me or finished then return end
"""
_RELEASE = "redis.call('HDEL', record, 'owner', 'args')"
_ABANDON = "redis.call('HSET', record, 'lease', 0)"
# A small result is always kept, so that others' large ones cannot crowd it out.
_FINISH = """
local result, budget, lifetime = unpack(ARGV, 2)
local is_kept = #result <= 512 or afford(budget, #result, RECORD_BYTES, lifetime)
redis.call('HSET', record, 'result', is_kept and result or '')
keep(record, now + lifetime)
"""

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
        self._records = link.records
        self._claim = link.script(Path(__file__).with_name("claim.lua").read_text(), keys=1)
        self._finish, self._abandon, self._release = (
            link.script(_IF_MINE + end, keys=1) for end in (_FINISH, _ABANDON, _RELEASE)
        )
        self._renew = link.script(_RENEW, keys=1)
        self._lease_ms = settings.replica_timeout * 1000
        self._result_bytes = settings.result_bytes
        self._key_limits = (settings.idempotency_seconds * 1000, settings.max_idempotency_keys)
        self._budgets = {
            False: ("results", settings.record_seconds * 1000),
            True: ("keyed-results", settings.idempotency_seconds * 1000),
        }

    async def claim(self, call: Call, fingerprint: str) -> bytes | None:
        """None if this attempt is to run the call, or else the first attempt's result.

        `fingerprint` is that of the arguments where the caller gave a key, and otherwise empty.
        """
        limits = self._key_limits if fingerprint else ()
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
            if reply == 1:
                return None
            call.was_tried = call.was_tried or reply[0] in (b"running", b"orphaned")
            match reply:
                case [b"running", _]:
                    last_alive = monotonic()
                case [b"orphaned", _] if not call.may_rerun and monotonic() < last_alive + ORPHAN_GRACE:
                    pass
                case [b"orphaned", dead_owner] if call.may_rerun:
                    continue
                case _:
                    return _result_of(reply)
            await asyncio.sleep(_POLL)

    def finish(self, call: Call, result: bytes, *, keyed: bool) -> "asyncio.Future[Any]":
        kept = result if len(result) <= self._result_bytes else b""
        unawaited(answer := self._finish(self._records + call.record, call.claimant, kept, *self._budgets[keyed]))
        return answer

    def give_up(self, call: Call, *, has_started: bool) -> None:
        """A claim that was made but never heard of is released, so that a retry can run."""
        unawaited((self._abandon if has_started else self._release)(self._records + call.record, call.claimant))

    async def renew(self, call: Call) -> None:
        """Keeps a long call's record, and with it the call's right to write."""
        deadline = await self._renew(self._records + call.record, call.claimant, call.deadline, self._lease_ms)
        call.deadline = deadline or call.deadline


def _result_of(reply: list[bytes]) -> bytes:
    match reply:
        case [b"done", result] if result:
            return result
        case [b"done", _]:
            raise OutcomeUnknown(
                "the call ran, but its result was not kept (MCP_REPLICAS_RESULT_BYTES, MCP_REPLICAS_RECORD_BYTES)"
            )
        case [b"conflict"]:
            raise MCPError(INVALID_PARAMS, "This Idempotency-Key was first used with other arguments")
        case [b"full"]:
            raise Unavailable("too many Idempotency-Keys are remembered (MCP_REPLICAS_MAX_IDEMPOTENCY_KEYS)")
        case [b"late"]:
            raise OutcomeUnknown(TOO_LATE)
    raise OutcomeUnknown("an earlier attempt at this call died or was cancelled, and the call is not run twice")
