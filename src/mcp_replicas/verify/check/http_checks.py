"""`host`, `accept` and `slash-redirect`: faults that stop a request before MCP sees it."""

from ..client.answers import Answer
from ..client.protocol import ACCEPT_BOTH
from .conclusions import Conclusion, finding, note, passed, skipped
from .discovery import Discovery, destination, other_spelling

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
