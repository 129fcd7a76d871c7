"""Calls of the user's tool, carried through the rounds in which it asks questions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mcp.shared.inbound import find_invalid_x_mcp_header, mcp_param_headers, x_mcp_header_map

from .answers import answer_all
from .client import MODERN, Client
from .reply import Json, Reply

MOST_ROUNDS = 5
CALL_SECONDS = 30


@dataclass(frozen=True)
class Tool:
    name: str
    arguments: Mapping[str, Any]
    input_schema: object

    async def call(self, client: Client, continuation: Json) -> "Round":
        params = {"name": self.name, "arguments": dict(self.arguments), **continuation}
        request = client.request("tools/call", params, self._mirrored_arguments(client))
        return Round(client, continuation, await client.wire.send(request, CALL_SECONDS))

    def _mirrored_arguments(self, client: Client) -> dict[str, str]:
        """The arguments that the schema wants repeated as headers."""
        if client.version != MODERN or find_invalid_x_mcp_header(self.input_schema):
            return {}
        return mcp_param_headers(x_mcp_header_map(self.input_schema), self.arguments)


@dataclass(frozen=True)
class Round:
    client: Client
    continuation: Json  # the answers and the `requestState` that were sent back, after the first round
    reply: Reply

    @property
    def asks(self) -> bool:
        return self.reply.result.get("resultType") == "input_required"

    @property
    def failed(self) -> bool:
        return not self.reply.succeeded or self.reply.result.get("isError") is True

    def next_continuation(self) -> Json:
        result = self.reply.result
        sent_back = {
            "inputResponses": answer_all(result.get("inputRequests")),
            "requestState": result.get("requestState"),
        }
        return {key: value for key, value in sent_back.items() if value not in (None, {})}


@dataclass
class Batch:
    """One call by each client. No two requests overlap, so the results are in the order in which they were made."""

    rounds: list[Round] = field(default_factory=list)
    problem: str | None = None  # why not every call has a result

    @property
    def results(self) -> list[Json]:
        return [each.reply.result for each in self.rounds if not each.asks and not each.failed]


async def call_in_turn(tool: Tool, clients: list[Client]) -> Batch:
    batch = Batch()
    waiting: list[tuple[Client, Json]] = [(client, {}) for client in clients]
    for _ in range(MOST_ROUNDS):
        asked = []
        for client, continuation in waiting:
            batch.rounds.append(latest := await tool.call(client, continuation))
            if latest.asks:
                asked.append((client, latest.next_continuation()))
            elif latest.failed:
                batch.problem = f"A call of {tool.name} failed: {latest.reply}"
                # A later round may fail on some replicas only, which is worth seeing through.
                if not continuation or latest.reply.bars_more:
                    return batch
        waiting = asked
    if waiting:
        batch.problem = f"{tool.name} still asked for input after {MOST_ROUNDS} rounds"
    return batch
