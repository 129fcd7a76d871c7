"""Runs a call under a claim, or answers it with what an earlier attempt got."""

import asyncio
from collections.abc import Awaitable, Callable

from mcp.shared.exceptions import MCPError
from mcp_types import INVALID_REQUEST, JSONRPCRequest

from .. import metrics
from ..calls import idempotency
from .answer import Answer
from .inbound import Inbound


async def run_once(inbound: Inbound, request: JSONRPCRequest, run: Callable[[], Awaitable[Answer]]) -> Answer:
    worker, call, key = inbound.worker, inbound.call, inbound.header(b"idempotency-key")
    if (claims := worker.claims) is None:
        raise MCPError(INVALID_REQUEST, "Idempotency-Key needs Redis (MCP_REPLICAS_REDIS_URL)")
    fingerprint = ""
    if key is not None:
        idempotency.check(key, is_own_scope=bool(inbound.principal) and worker.hosted.principal_is_one_user())
        call.record, fingerprint = idempotency.identify(
            key, worker.hosted.key_scope() or inbound.principal, request.method, request.params or {}, inbound.modern
        )
    call.claimant = next(worker.names)
    if stored := await claims.claim(call, fingerprint):
        return _replayed(stored)
    try:
        answer = await run()
    except BaseException:
        claims.abandon(call)
        raise
    if call.may_rerun and answer.outcome in ("unknown", "unavailable"):  # a repeat can do better
        claims.abandon(call)
        return answer
    storing = claims.finish(call, b"%d%b" % answer[:2])
    if key is not None:  # a caller who has seen the result must be able to get it again
        await asyncio.wait([storing], timeout=worker.settings.redis_timeout)
        if storing.done() and not storing.exception() and storing.result():
            return _replayed(await claims.result_of_successor(call, fingerprint))
    return answer


def _replayed(stored: bytes) -> Answer:
    metrics.replays.labels("result").inc()
    return Answer(int(stored[:3]), stored[3:], "replayed")
