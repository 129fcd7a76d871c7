"""A client of the protocols up to 2025-11-25: a handshake, perhaps a session, and streams that can be resumed."""

import time
from collections.abc import Iterator, Mapping

from .answers import Attempt, CallError, Json, error_in
from .client import CLIENT_INFO, CONFIRMATION, UNANSWERED, Client
from .sse import EventStream
from .wire import Connection, Endpoint, NotSent, Response, seconds_until

LEGACY_VERSION = "2025-11-25"
HANDSHAKE: Json = {"protocolVersion": LEGACY_VERSION, "capabilities": {}, "clientInfo": CLIENT_INFO}
RESUME_ATTEMPTS = 2


class LegacyClient(Client):
    era = "legacy"

    def __init__(self, endpoint: Endpoint, *, confirms: bool = False) -> None:
        super().__init__(endpoint, confirms=confirms)
        self._version = ""
        # A reply to the server cannot use the connection on which the server's question is still streaming.
        self._replies = Connection(endpoint)

    def close(self, attempt: Attempt) -> None:
        try:
            if self.session_id:
                with self._failures():
                    response = self._connection.send("DELETE", self._headers(), b"", attempt.deadline)
                    if response.status != 405:  # a server may keep the right to end sessions to itself
                        self._require_accepted(attempt, response)
        finally:
            self._forget_session()
            self._replies.close()
            super().close(attempt)

    def _handshake(self, attempt: Attempt) -> None:
        self._forget_session()
        request_id = next(self._ids)
        params = HANDSHAKE | {"capabilities": self._capabilities}
        message = {"id": request_id, "method": "initialize", "params": params}
        response = self._post(self._connection, attempt, {}, message)
        self._version = str(self._result(attempt, response, request_id).get("protocolVersion", LEGACY_VERSION))
        self.session_id = response.headers.get("mcp-session-id", "")
        self._tell(self._connection, attempt, {"method": "notifications/initialized"})

    def _request(self, attempt: Attempt, method: str, params: Json, routing: Mapping[str, str]) -> Json:
        request_id = next(self._ids)
        message = {"id": request_id, "method": method, "params": params}
        response = self._post(self._connection, attempt, self._headers(), message)
        self._notice_lost_session(attempt, response)
        return self._result(attempt, response, request_id)

    def _events(self, attempt: Attempt, response: Response) -> Iterator[bytes]:
        """The stream's events, across cuts. Resuming is no retry: it asks only for the rest of the answer."""
        stream = EventStream()
        current: Response | None = response
        attempts = 0
        while True:
            resumed_from = stream.last_id
            try:
                yield from stream.read((current or self._resume(attempt, stream)).chunks())
                problem = UNANSWERED
            except TimeoutError:
                raise
            except (OSError, NotSent, CallError) as error:
                seconds_until(attempt.deadline)  # past the deadline it is a hang, whatever else went wrong
                problem = str(error)
            current = None
            attempts = 0 if stream.last_id != resumed_from else attempts + 1
            if not stream.last_id or attempts == RESUME_ATTEMPTS or attempt.lost_session:
                raise ConnectionError(problem)

    def _resume(self, attempt: Attempt, stream: EventStream) -> Response:
        self._connection.close()
        time.sleep(min(stream.retry_seconds, seconds_until(attempt.deadline)))
        headers = {**self._headers(), "accept": "text/event-stream", "last-event-id": stream.last_id}
        response = self._connection.send("GET", headers, b"", attempt.deadline)
        self._require_accepted(attempt, response)
        return response

    def _reply(self, attempt: Attempt, request: Json) -> None:
        reply: Json = {"error": {"code": -32601, "message": "Method not found"}}
        if request["method"] == "ping":
            reply = {"result": {}}
        elif request["method"] == "elicitation/create" and self.confirms:
            reply = {"result": CONFIRMATION}
        try:
            self._tell(self._replies, attempt, {"id": request["id"], **reply})
        except (NotSent, CallError) as error:
            # The call itself was accepted, so a refusal of the reply does not prove that it had no effect.
            raise ConnectionError(f"the reply to {request['method']} went wrong: {error}") from error

    def _tell(self, connection: Connection, attempt: Attempt, message: Json) -> None:
        self._require_accepted(attempt, self._post(connection, attempt, self._headers(), message))

    def _require_accepted(self, attempt: Attempt, response: Response) -> None:
        self._notice_lost_session(attempt, response)
        if response.status >= 300:
            raise error_in(response.status, response.read())

    def _notice_lost_session(self, attempt: Attempt, response: Response) -> None:
        if response.status == 404 and self.session_id:
            attempt.lost_session = True
            self._forget_session()

    def _forget_session(self) -> None:
        self.session_id = ""
        self.is_open = False

    def _headers(self) -> dict[str, str]:
        headers = {"mcp-protocol-version": self._version}
        return {**headers, "mcp-session-id": self.session_id} if self.session_id else headers
