"""Lets one attempt run a call, and answers the others."""

import asyncio
import contextlib
from time import monotonic
from typing import Any

from mcp.shared.exceptions import MCPError
from mcp_types import INVALID_PARAMS

from ..outcomes import OutcomeUnknown, Unavailable
from ..redis.client import RedisClient
from ..redis.commands import unawaited
from ..settings import Settings
from .attempt import Attempt
from .idempotency import IdempotencyKey
from .replay import TOO_LATE

# After Redis comes back, live workers need a moment to show themselves again.
ORPHAN_GRACE = 1.5
_POLL_SECONDS = 0.05

TAKEN_OVER = b"taken over"


class Claims:
    """A claim makes one attempt the owner of a call. The owner ends it with `finish` or `abandon`.

    While the owner is alive, other attempts wait for its result. It is taken for dead once its lease has run out, or
    its worker has stopped announcing itself. Only an attempt whose policy allows a rerun may then take over the claim.
    """

    def __init__(self, redis: RedisClient, settings: Settings) -> None:
        self._redis = redis
        self._records = redis.records
        self._claim = redis.script("claim")
        # Outlasts any outage: an ending that never arrived would leave the call unknown for as long as its key lives.
        max_wait = max(settings.idempotency_seconds, settings.record_seconds, redis.timeout)
        self._end_claim = redis.script("end_claim", allow_oom=True, max_wait=max_wait)
        self._renew = redis.script("renew_lease", allow_oom=True)
        self._lease_ms = settings.replica_timeout * 1000
        self._result_bytes = settings.result_bytes
        self._max_keys = settings.max_idempotency_keys

    async def find_record(self, key: IdempotencyKey) -> tuple[str, str]:
        """The name of the key's record, and the fingerprint of the request."""
        record, fingerprint = key.identify_under(key.principal)
        if key.scope and await self._has_record(record):  # release 0.1 stored every key under its principal
            return record, fingerprint
        key.check()
        return key.identify_under(key.scope) if key.scope else (record, fingerprint)

    async def _has_record(self, record: str) -> bool:
        try:
            return bool(await self._redis.execute("EXISTS", self._records + record))
        except Unavailable as error:
            raise _key_not_checked(error) from None

    async def claim(self, attempt: Attempt) -> bytes | None:
        """Returns None if this attempt now owns the call, or else the result of the attempt that did."""
        try:
            reply = await self._try_until_settled(attempt, may_take_over=attempt.policy.may_rerun)
        except BaseException as error:
            # Redis may have made the claim without our hearing of it. Releasing it makes the call look new, which
            # is wrong if it was taken over from an attempt that had run.
            self._end(attempt, "abandon" if attempt.was_tried and attempt.policy.may_rerun else "release")
            if attempt.fingerprint and isinstance(error, Unavailable):
                raise _key_not_checked(error) from None
            raise
        return None if reply[0] == b"claimed" else _result_of(reply)

    async def result_of_successor(self, attempt: Attempt) -> bytes:
        """For an attempt that was taken for dead. Its own result may not account for what its successor did."""
        attempt.was_tried = True
        return _result_of(await self._try_until_settled(attempt, may_take_over=False))

    async def _try_until_settled(self, attempt: Attempt, *, may_take_over: bool) -> list[bytes]:
        """The claim script's reply, once no live attempt is running the call."""
        record = self._records + attempt.record
        quota = (attempt.caller, self._max_keys) if attempt.fingerprint else ()
        dead_owner, last_alive = b"", monotonic()
        while True:
            reply: list[bytes] = await self._claim(
                record, attempt.name, attempt.fingerprint, attempt.deadline, self._lease_ms, dead_owner, *quota
            )
            if reply[0] not in (b"running", b"orphaned"):
                return reply
            attempt.was_tried = True
            if reply[0] == b"running":
                last_alive = monotonic()
            elif may_take_over:
                dead_owner = reply[1]
                continue
            elif monotonic() > last_alive + ORPHAN_GRACE:
                return reply
            await asyncio.sleep(_POLL_SECONDS)

    def finish(self, attempt: Attempt, result: bytes) -> "asyncio.Future[Any]":
        """Stores the result, and need not be awaited. Gives `TAKEN_OVER` if another attempt owns the call now."""
        return self._end(attempt, "result", attempt.caller, result if len(result) <= self._result_bytes else b"")

    def abandon(self, attempt: Attempt) -> None:
        """The call has started, and this attempt will give no result."""
        self._end(attempt, "abandon")

    def _end(self, attempt: Attempt, ending: str, *details: str | bytes) -> "asyncio.Future[Any]":
        reply = self._end_claim(self._records + attempt.record, attempt.name, ending, attempt.deadline, *details)
        unawaited(reply)
        return reply

    async def renew(self, attempt: Attempt) -> None:
        """Moves the attempt's deadline on, and if it owns a claim, the claim's lease."""
        with contextlib.suppress(Unavailable):  # the next renewal may still be in time
            deadline = await self._renew(self._records + attempt.record, attempt.name, attempt.deadline, self._lease_ms)
            attempt.deadline = deadline or attempt.deadline


def _key_not_checked(failure: Unavailable) -> Unavailable:
    advice = "If you have sent this Idempotency-Key before, that request may have run: retry with the same key"
    return Unavailable(f"{failure.cause}. {advice}")


def _result_of(reply: list[bytes]) -> bytes:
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
