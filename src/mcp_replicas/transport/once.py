"""Runs a call under a claim, or answers it with what an earlier attempt got."""

import asyncio
from collections.abc import Awaitable, Callable

from mcp.shared.exceptions import MCPError
from mcp_types import INVALID_REQUEST, JSONRPCRequest

from .. import metrics
from ..execution import idempotency
from ..execution.claims import Claims
from .answer import Answer
from .inbound import Inbound


async def run_once(inbound: Inbound, request: JSONRPCRequest, run: Callable[[], Awaitable[Answer]]) -> Answer:
    worker, call, key = inbound.worker, inbound.call, inbound.header(b"idempotency-key")
    if (claims := worker.claims) is None:
        raise MCPError(INVALID_REQUEST, "Idempotency-Key needs Redis (MCP_REPLICAS_REDIS_URL)")
    fingerprint = ""
    if key is not None:
        call.record, fingerprint = await _identify(key, inbound, request, claims)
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


async def _identify(key: str, inbound: Inbound, request: JSONRPCRequest, claims: Claims) -> tuple[str, str]:
    hosted, params = inbound.worker.hosted, request.params or {}
    record, fingerprint = idempotency.identify(key, inbound.principal, request.method, params, inbound.modern)
    scope = hosted.key_scope()
    if scope and await claims.has_record(record):  # 0.1 kept every key under the principal
        return record, fingerprint
    idempotency.check(key, is_own_scope=bool(inbound.principal) and hosted.principal_is_one_user())
    return idempotency.identify(key, scope, request.method, params, inbound.modern) if scope else (record, fingerprint)


def _replayed(stored: bytes) -> Answer:
    metrics.replays.labels("result").inc()
    return Answer(int(stored[:3]), stored[3:], "replayed")
