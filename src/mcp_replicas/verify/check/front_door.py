"""Faults that stop a request before MCP sees it: 421, 406 and slash redirects."""

from .reply import Reply
from .survey import Survey, destination, other_spelling
from .verdict import Verdict, finding, note, passed, skipped
from .wire import ACCEPT_BOTH

ACCEPT_REVERSED = "text/event-stream, application/json"
ACCEPT_CARELESS = ("application/json", "text/event-stream", "*/*")
SLASH_FIX = (
    "Serve the path with and without its trailing slash, or have the proxy rewrite one to the other. "
    "Pass Host and X-Forwarded-Proto to the replicas, so that a redirect keeps the public address."
)


def check_host(survey: Survey) -> Verdict:
    host = survey.wire.target.host
    if refused := [reply for reply in survey.refusals if reply.status == 421]:
        return finding(
            "The server refuses its own host name with 421",
            f"{len(refused)} of {survey.attempts} requests for Host {host} got {refused[0]}",
            fix="Have the proxy pass the client's Host on (nginx: proxy_set_header Host $http_host), and allow that "
            "name on every replica (Python SDK: TransportSecuritySettings(allowed_hosts=[...])).",
        )
    return passed(f"Host {host} is accepted") if survey.served else nobody_let_in(survey)


async def check_accept(survey: Survey) -> Verdict:
    if refused := [reply for reply in survey.refusals if reply.status == 406]:
        return _proper_accept_refused(
            f"{len(refused)} of {survey.attempts} requests with Accept: {ACCEPT_BOTH} got {refused[0]}"
        )
    if not survey.served:
        return nobody_let_in(survey)
    replies = {accept: await _open_with(survey, accept) for accept in (ACCEPT_REVERSED, *ACCEPT_CARELESS)}
    evidence = {accept: f"Accept: {accept} got {reply}" for accept, reply in replies.items() if reply.status == 406}
    if ACCEPT_REVERSED in evidence:
        return _proper_accept_refused(evidence[ACCEPT_REVERSED])
    if evidence:
        return note(
            "A client that does not list both JSON and event streams in Accept gets 406, as the protocol allows",
            *evidence.values(),
            fix=f"Have such clients send Accept: {ACCEPT_BOTH}, or answer in whichever type they accept.",
        )
    if unclear := [reply for reply in replies.values() if reply.inconclusive]:
        return skipped(f"A request failed: {unclear[0]}")
    return passed("No 406 for JSON, event streams, both or */*")


async def check_redirects(survey: Survey) -> Verdict:
    wire = survey.wire
    if survey.slash_redirect:
        return finding(
            "The URL redirects, and many clients do not follow a redirected POST",
            f"POST {wire.target.url.path} got {survey.slash_redirect}",
            *[f"POST {wire.url.path} got {reply}" for reply in survey.refusals if reply.redirected][:1],
            fix=f"Give clients the spelling that answers. {SLASH_FIX}",
        )
    if not survey.served:
        return nobody_let_in(survey)
    url = other_spelling(wire.url)
    reply = await wire.send(survey.served[0].newcomer.opening(url))
    if not reply.redirected:
        return (
            skipped(f"A request failed: {reply}")
            if reply.inconclusive
            else passed("A trailing slash is not redirected")
        )
    evidence = f"POST {url.path} got {reply}"
    goal = destination(url, reply)
    at_home = goal.scheme == url.scheme and goal.netloc.decode() in (url.netloc.decode(), wire.target.host)
    if not at_home or reply.status not in (307, 308):
        harm = "turns the POST into a GET" if at_home else "leaves the public address"
        return finding(f"The redirect from {url.path} {harm}", evidence, fix=SLASH_FIX)
    return note(f"{url.path} redirects, so clients must spell the URL exactly", evidence, fix=SLASH_FIX)


def nobody_let_in(survey: Survey) -> Verdict:
    return skipped(f"No request got through: {survey.refusals[0]}")


async def _open_with(survey: Survey, accept: str) -> Reply:
    # The older era is the one that clients with a careless Accept speak.
    request = survey.served[-1].newcomer.opening()
    request.headers["accept"] = accept
    return await survey.wire.send(request)


def _proper_accept_refused(evidence: str) -> Verdict:
    return finding(
        "The Accept header that the protocol prescribes gets 406",
        evidence,
        fix="Have every proxy pass Accept on unchanged, and have the server read it as a list in any order.",
    )
