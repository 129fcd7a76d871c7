"""`tool-lists`: does every client get the same tools?"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field

from mcp.types import METHOD_NOT_FOUND

from ..client.answers import Answer, as_list, as_object
from ..client.asynchronous import AsyncMcpClient
from ..client.protocol import Conversation, Json
from .conclusions import Conclusion, finding, passed, skipped

MOST_PAGES = 30
MOST_EXAMPLES = 5


@dataclass
class Listing:
    """One client's walk through the pages of `tools/list`."""

    conversation: Conversation
    tools: dict[str, Json] = field(default_factory=dict)
    cursor: object = None
    refusal: Answer | None = None
    ended: bool = False

    async def read_page(self, client: AsyncMcpClient) -> None:
        answer = await client.ask(self.conversation, "tools/list", {"cursor": self.cursor} if self.cursor else {})
        if not answer.succeeded:
            self.refusal, self.ended = answer, True
            return
        self.tools |= {str(tool.get("name")): tool for tool in map(as_object, as_list(answer.result.get("tools")))}
        self.cursor = answer.result.get("nextCursor")
        self.ended = not self.cursor


async def list_tools(client: AsyncMcpClient, conversations: list[Conversation]) -> list[Listing]:
    listings = [Listing(conversation) for conversation in conversations]
    for _ in range(MOST_PAGES):
        for listing in listings:
            if not listing.ended:
                await listing.read_page(client)
    return listings


def check_tool_lists(listings: list[Listing]) -> Conclusion:
    if refused := [each.refusal for each in listings if each.cursor and each.refusal and not each.refusal.inconclusive]:
        return finding(
            "A cursor of the tool list is refused on the next request",
            f"{len(refused)} of {len(listings)} clients asked for the next page and got {refused[0]}",
            fix="Put the position in the cursor itself, so that any replica can go on from it.",
        )
    whole = [listing.tools for listing in listings if _is_whole(listing)]
    if differences := list(_differences(whole)):
        return finding(
            f"Clients get different tool lists ({len(differences)} differing)",
            *differences[:MOST_EXAMPLES],
            fix="Run the same release and settings on every replica, and register no tool at run time in one process "
            "only. A list that has pages must be in the same order everywhere, or pages overlap and tools go missing.",
        )
    if unfinished := [listing for listing in listings if not _is_whole(listing)]:
        return skipped(f"The list could not be read: {unfinished[0].refusal or f'it runs past {MOST_PAGES} pages'}")
    return passed(f"{len(whole)} clients got the same tools ({len(whole[0])})")


def _is_whole(listing: Listing) -> bool:
    # A replica that does not know the method has, in effect, no tools.
    return listing.ended and (listing.refusal is None or listing.refusal.error.get("code") == METHOD_NOT_FOUND)


def _differences(lists: list[dict[str, Json]]) -> Iterator[str]:
    for name in sorted({name for tools in lists for name in tools}):
        definitions = [tools[name] for tools in lists if name in tools]
        if len(definitions) < len(lists):
            yield f"Only {len(definitions)} of {len(lists)} clients got the tool {name}"
        elif keys := _differing_keys(definitions):
            yield f"The tool {name} differs in its {', '.join(keys)}"


def _differing_keys(definitions: list[Json]) -> list[str]:
    keys = {key for definition in definitions for key in definition} - {"_meta"}  # `_meta` may name the replica
    return sorted(key for key in keys if len({_canonical(definition.get(key)) for definition in definitions}) > 1)


def _canonical(value: object) -> str:
    """Blind to order, also in lists: an `enum` or `required` made from a set is ordered anew by each process."""
    if not isinstance(value, dict | list):
        return json.dumps(value)
    if isinstance(value, list):
        return f"[{','.join(sorted(_canonical(item) for item in value))}]"
    return f"{{{','.join(sorted(f'{key!r}:{_canonical(item)}' for key, item in value.items()))}}}"
