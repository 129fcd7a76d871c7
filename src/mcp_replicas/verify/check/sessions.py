"""Does a session still exist when the client's next request arrives?"""

from mcp.types import METHOD_NOT_FOUND

from .reply import Reply
from .survey import Era
from .verdict import Verdict, finding, passed, skipped

FOLLOW_UPS = ("notifications/initialized", "ping", "ping")


async def check_sessions(legacy: Era) -> Verdict:
    """This also completes the clients' handshakes, so it comes before any other use of them."""
    if not legacy.clients:
        return skipped(f"No `initialize` succeeded: {legacy.refusals[0]}")
    replies = [await client.ask(method) for method in FOLLOW_UPS for client in legacy.clients]
    if lost := [reply for reply in replies if _is_lost(reply)]:
        return finding(
            "Sessions are lost between requests",
            f"{len(lost)} of {len(replies)} requests after a successful `initialize` got {lost[0]}",
            fix="Keep sessions in a store that all replicas share, issue none (stateless mode), or route by the "
            "Mcp-Session-Id that a replica issued (nginx: sticky learn, with one worker a replica). "
            "Hashing that header does not work: `initialize` has none.",
        )
    if unclear := [reply for reply in legacy.refusals + replies if reply.inconclusive]:
        return skipped(f"Not every request got through: {unclear[0]}")
    if not any(client.session_id for client in legacy.clients):
        return passed(f"None are issued, and {len(replies)} requests were served without one")
    return passed(f"{len(legacy.clients)} sessions held over {len(replies)} requests")


def _is_lost(reply: Reply) -> bool:
    # The protocol says 404, but servers also answer an unknown session with 400 or with a JSON-RPC error.
    if reply.inconclusive or reply.error.get("code") == METHOD_NOT_FOUND:
        return False
    return reply.status >= 400 or bool(reply.error)
