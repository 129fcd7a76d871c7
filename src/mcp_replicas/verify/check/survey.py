"""First contact: many new clients of each era knock, and what they are told feeds the checks."""

from dataclasses import dataclass, field

import httpx2

from .client import LEGACY, MODERN, Client
from .reply import Reply
from .verdict import CannotExamine
from .wire import CLIENTS, Wire


@dataclass
class Era:
    name: str
    newcomer: Client
    clients: list[Client] = field(default_factory=list)
    refusals: list[Reply] = field(default_factory=list)

    @property
    def attempts(self) -> int:
        return len(self.clients) + len(self.refusals)

    @property
    def served_everywhere(self) -> bool:
        return not self.refusals


@dataclass(frozen=True)
class Survey:
    wire: Wire
    modern: Era
    legacy: Era
    slash_redirect: Reply | None  # what the URL as given answered, if the survey had to move to its other spelling

    @property
    def eras(self) -> tuple[Era, Era]:
        return self.modern, self.legacy

    @property
    def served(self) -> list[Era]:
        return [era for era in self.eras if era.clients]

    @property
    def refusals(self) -> list[Reply]:
        return self.modern.refusals + self.legacy.refusals

    @property
    def attempts(self) -> int:
        return self.modern.attempts + self.legacy.attempts


async def take_survey(wire: Wire) -> Survey:
    """Raise CannotExamine if nobody is let in, unless the reason is itself a fault to report."""
    survey = await _knock(wire, None)
    if redirect := next((reply for reply in survey.refusals if _only_moves_the_slash(wire.url, reply)), None):
        # The Location itself is never followed: it may name another host, which must not get the token.
        wire.url = other_spelling(wire.url)
        survey = await _knock(wire, redirect)
    reportable = survey.slash_redirect or any(reply.status in (406, 421) for reply in survey.refusals)
    if not survey.served and not reportable:
        raise CannotExamine(_cause(survey.refusals))
    return survey


def other_spelling(url: httpx2.URL) -> httpx2.URL:
    """The URL with its trailing slash added or taken away."""
    path, mark, query = url.raw_path.partition(b"?")
    path = path[:-1] if path.endswith(b"/") else path + b"/"
    return url.copy_with(raw_path=(path or b"/") + mark + query)


def destination(url: httpx2.URL, redirect: Reply) -> httpx2.URL:
    try:
        return url.join(redirect.headers.get("location", ""))
    except (httpx2.InvalidURL, ValueError):
        return url


def _only_moves_the_slash(url: httpx2.URL, reply: Reply) -> bool:
    return reply.redirected and destination(url, reply).path == other_spelling(url).path != url.path


async def _knock(wire: Wire, slash_redirect: Reply | None) -> Survey:
    modern = await _knock_as(Era(f"protocol {MODERN}", Client(wire, MODERN)))
    legacy = await _knock_as(Era(f"protocol {LEGACY} and older", Client(wire, LEGACY)))
    return Survey(wire, modern, legacy, slash_redirect)


async def _knock_as(era: Era) -> Era:
    for _ in range(CLIENTS):
        reply = await era.newcomer.wire.send(era.newcomer.opening())
        if client := era.newcomer.admitted_by(reply):
            era.clients.append(client)
        else:
            era.refusals.append(reply)
        if reply.bars_more:
            break
    return era


def _cause(refusals: list[Reply]) -> str:
    reply = next((reply for reply in refusals if reply.inconclusive), refusals[-1])
    if reply.failure:
        return reply.failure
    if reply.status in (401, 403):
        return f"it wants credentials, or refused those given (set MCP_TOKEN or pass --header): {reply}"
    if reply.redirected:
        return f"it redirects elsewhere (check that URL if it is the server): {reply}"
    if reply.inconclusive:
        return f"it is not serving requests: {reply}"
    return f"it is not an MCP endpoint (Streamable HTTP): {reply}"
