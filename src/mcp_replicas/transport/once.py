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
    has_started, answer = False, None
    try:
        if stored := await claims.claim(call, fingerprint):
            metrics.replays.labels("result").inc()
            return Answer(int(stored[:3]), stored[3:], "replayed")
        has_started = True
        answer = await run()
    finally:
        if answer is None:
            claims.give_up(call, has_started=has_started or call.was_tried)
    if call.may_rerun and answer.outcome in ("unknown", "unavailable"):  # a repeat can do better
        claims.give_up(call, has_started=True)
        return answer
    storing = claims.finish(call, b"%d%b" % answer[:2], keyed=key is not None)
    if key is not None:  # a caller who has seen the result must be able to get it again
        await asyncio.wait([storing])
    return answer
