"""`protocol-eras` and `sessions`: does every replica serve both eras, and know the sessions that others issued?"""

from mcp.types import METHOD_NOT_FOUND

from ..client.answers import Answer
from ..client.asynchronous import AsyncMcpClient
from .conclusions import Conclusion, finding, passed, skipped
from .discovery import Discovery, EraSupport

FOLLOW_UPS = ("notifications/initialized", "ping", "ping")


def check_eras(discovery: Discovery) -> Conclusion:
    evidence = list(filter(None, map(_refusal, discovery.eras)))
    if evidence:
        return finding(
            "A protocol era is missing, on some replicas or on all",
            *evidence,
            fix="Run the same release on every replica, built on an SDK that serves both `initialize` and "
            "`server/discover`, and let the Mcp-* headers through the proxy.",
        )
    if discovery.refusals:
        return skipped(
            f"{len(discovery.refusals)} of {discovery.attempts} opening requests failed: {discovery.refusals[0]}"
        )
    return passed(f"Both are served: {discovery.modern.name}, and {discovery.legacy.name}")


def _refusal(era: EraSupport) -> str | None:
    refused = [answer for answer in era.refusals if not answer.inconclusive]
    return f"{len(refused)} of {era.attempts} clients of {era.name} were refused: {refused[0]}" if refused else None


async def check_sessions(client: AsyncMcpClient, legacy: EraSupport) -> Conclusion:
    """This also completes the clients' handshakes, so it comes before any other use of them."""
    if not legacy.conversations:
        return skipped(f"No `initialize` succeeded: {legacy.refusals[0]}")
    answers = [await client.ask(conversation, method) for method in FOLLOW_UPS for conversation in legacy.conversations]
    if lost := [answer for answer in answers if _is_lost(answer)]:
        return finding(
            "Sessions are lost between requests",
            f"{len(lost)} of {len(answers)} requests after a successful `initialize` got {lost[0]}",
            fix="Keep sessions in a store that all replicas share, issue none (stateless mode), or route by the "
            "Mcp-Session-Id that a replica issued (nginx: sticky learn, with one worker a replica). "
            "Hashing that header does not work: `initialize` has none.",
        )
    if unclear := [answer for answer in legacy.refusals + answers if answer.inconclusive]:
        return skipped(f"Not every request got through: {unclear[0]}")
    if not any(conversation.session_id for conversation in legacy.conversations):
        return passed(f"None are issued, and {len(answers)} requests were served without one")
    return passed(f"{len(legacy.conversations)} sessions held over {len(answers)} requests")


def _is_lost(answer: Answer) -> bool:
    # The protocol says 404, but servers also answer an unknown session with 400 or with a JSON-RPC error.
    if answer.inconclusive or answer.error.get("code") == METHOD_NOT_FOUND:
        return False
    return answer.status >= 400 or bool(answer.error)
