"""The checks of a client's first requests.

`host`, `accept` and `slash-redirect` find faults that stop a request before MCP sees it. `protocol-eras` and `sessions`
ask whether every replica serves both eras, and knows the sessions that others issued.
"""

from mcp.types import METHOD_NOT_FOUND

from ..client.answers import Answer
from ..client.asynchronous import AsyncMcpClient
from ..client.protocol import ACCEPT_BOTH
from .conclusions import Conclusion, finding, note, passed, skipped
from .discovery import Discovery, EraSupport, destination, other_spelling

ACCEPT_REVERSED = "text/event-stream, application/json"
ACCEPT_CARELESS = ("application/json", "text/event-stream", "*/*")
SLASH_FIX = (
    "Serve the path with and without its trailing slash, or have the proxy rewrite one to the other. "
    "Pass Host and X-Forwarded-Proto to the replicas, so that a redirect keeps the public address."
)


def check_host(discovery: Discovery) -> Conclusion:
    host = discovery.client.target.host
    if refused := [answer for answer in discovery.refusals if answer.status == 421]:
        return finding(
            "The server refuses its own host name with 421",
            f"{len(refused)} of {discovery.attempts} requests for Host {host} got {refused[0]}",
            fix="Have the proxy pass the client's Host on (nginx: proxy_set_header Host $http_host), and allow that "
            "name on every replica (Python SDK: TransportSecuritySettings(allowed_hosts=[...])).",
        )
    return passed(f"Host {host} is accepted") if discovery.served else nothing_served(discovery)


async def check_accept(discovery: Discovery) -> Conclusion:
    if refused := [answer for answer in discovery.refusals if answer.status == 406]:
        return _proper_accept_refused(
            f"{len(refused)} of {discovery.attempts} requests with Accept: {ACCEPT_BOTH} got {refused[0]}"
        )
    if not discovery.served:
        return nothing_served(discovery)
    answers = {accept: await _open_with(discovery, accept) for accept in (ACCEPT_REVERSED, *ACCEPT_CARELESS)}
    evidence = {accept: f"Accept: {accept} got {answer}" for accept, answer in answers.items() if answer.status == 406}
    if ACCEPT_REVERSED in evidence:
        return _proper_accept_refused(evidence[ACCEPT_REVERSED])
    if evidence:
        return note(
            "A client that does not list both JSON and event streams in Accept gets 406, as the protocol allows",
            *evidence.values(),
            fix=f"Have such clients send Accept: {ACCEPT_BOTH}, or answer in whichever type they accept.",
        )
    if unclear := [answer for answer in answers.values() if answer.inconclusive]:
        return skipped(f"A request failed: {unclear[0]}")
    return passed("No 406 for JSON, event streams, both or */*")


async def check_redirects(discovery: Discovery) -> Conclusion:
    client = discovery.client
    if discovery.slash_redirect:
        return finding(
            "The URL redirects, and many clients do not follow a redirected POST",
            f"POST {client.target.url.path} got {discovery.slash_redirect}",
            *[f"POST {client.url.path} got {answer}" for answer in discovery.refusals if answer.redirected][:1],
            fix=f"Give clients the spelling that answers. {SLASH_FIX}",
        )
    if not discovery.served:
        return nothing_served(discovery)
    url = other_spelling(client.url)
    newcomer = discovery.served[0].newcomer
    answer = await client.send(client.build(newcomer, newcomer.opening(), url=url))
    if not answer.redirected:
        if answer.inconclusive:
            return skipped(f"A request failed: {answer}")
        return passed("A trailing slash is not redirected")
    evidence = f"POST {url.path} got {answer}"
    goal = destination(url, answer)
    at_home = goal.scheme == url.scheme and goal.netloc.decode() in (url.netloc.decode(), client.target.host)
    if not at_home or answer.status not in (307, 308):
        harm = "turns the POST into a GET" if at_home else "leaves the public address"
        return finding(f"The redirect from {url.path} {harm}", evidence, fix=SLASH_FIX)
    return note(f"{url.path} redirects, so clients must spell the URL exactly", evidence, fix=SLASH_FIX)


def nothing_served(discovery: Discovery) -> Conclusion:
    return skipped(f"No request got through: {discovery.refusals[0]}")


async def _open_with(discovery: Discovery, accept: str) -> Answer:
    # The older era is the one that clients with a careless Accept speak.
    client, newcomer = discovery.client, discovery.served[-1].newcomer
    return await client.send(client.build(newcomer, newcomer.opening(), {"accept": accept}))


def _proper_accept_refused(evidence: str) -> Conclusion:
    return finding(
        "The Accept header that the protocol prescribes gets 406",
        evidence,
        fix="Have every proxy pass Accept on unchanged, and have the server read it as a list in any order.",
    )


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
