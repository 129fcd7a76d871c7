"""A client of protocol 2026-07-28: no handshake, and questions come back as further rounds."""

from collections.abc import Iterator, Mapping

from .answers import Attempt, CallError, Json
from .client import CLIENT_INFO, CONFIRMATION, Client
from .sse import EventStream
from .wire import Response

MODERN_VERSION = "2026-07-28"
MOST_ROUNDS = 10


class ModernClient(Client):
    era = "modern"

    def _handshake(self, attempt: Attempt) -> None:
        """This era has none."""

    def _request(self, attempt: Attempt, method: str, params: Json, routing: Mapping[str, str]) -> Json:
        headers = {"mcp-protocol-version": MODERN_VERSION, "mcp-method": method, **routing}
        envelope = {
            "io.modelcontextprotocol/protocolVersion": MODERN_VERSION,
            "io.modelcontextprotocol/clientInfo": CLIENT_INFO,
            "io.modelcontextprotocol/clientCapabilities": self._capabilities,
        }
        inputs: Json = {}
        for _ in range(MOST_ROUNDS):
            request_id = next(self._ids)
            message = {"id": request_id, "method": method, "params": {**params, **inputs, "_meta": envelope}}
            result = self._result(attempt, self._post(self._connection, attempt, headers, message), request_id)
            if result.get("resultType") != "input_required":
                return result
            attempt.under_way = True
            inputs = self._inputs_for(result)
        raise CallError("unknown", f"the server still wanted input after {MOST_ROUNDS} rounds")

    def _inputs_for(self, result: Json) -> Json:
        inputs = {"requestState": result["requestState"]} if result.get("requestState") is not None else {}
        if questions := result.get("inputRequests"):
            if not self.confirms:
                raise CallError("unknown", "the tool asked for input, which this client does not give")
            inputs["inputResponses"] = dict.fromkeys(questions, CONFIRMATION)
        return inputs

    def _events(self, attempt: Attempt, response: Response) -> Iterator[bytes]:
        return EventStream().read(response.chunks())

    def _reply(self, attempt: Attempt, request: Json) -> None:
        raise ConnectionError(f"the server sent {request['method']} down a stream, which this era forbids")
