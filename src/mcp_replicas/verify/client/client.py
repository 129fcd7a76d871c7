"""What the MCP clients of both protocol eras share. They never repeat a call."""

import itertools
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, ClassVar, Self

from ..checker.history import Era
from .answers import LONGEST_ERROR, Attempt, CallError, Json, error_in, parse, require_success, result_in
from .wire import Connection, Endpoint, NotSent, Response

CLIENT_INFO = {"name": "mcp-replicas-loadtest", "version": "1"}
POST_HEADERS = {"content-type": "application/json", "accept": "application/json, text/event-stream"}
UNANSWERED = "the stream ended without an answer"
CONFIRMATION = {"action": "accept", "content": {"confirm": True}}


class Client(ABC):
    """One caller, with one call at a time. Whatever goes wrong is raised as a `CallError`."""

    era: ClassVar[Era]

    def __init__(self, endpoint: Endpoint, *, confirms: bool = False) -> None:
        self.session_id = ""
        self.is_open = False
        self._endpoint = endpoint
        self._connection = Connection(endpoint)
        self.confirms = confirms
        self._capabilities: Json = {"elicitation": {"form": {}}} if confirms else {}
        self._ids = itertools.count(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(CallError):
            self.close(Attempt())

    def open(self, attempt: Attempt) -> None:
        with self._failures():
            self._handshake(attempt)
        self.is_open = True

    def request(self, attempt: Attempt, method: str, params: Json, routing: Mapping[str, str] | None = None) -> Json:
        """`routing` holds the headers that mirror `params` in the modern era."""
        with self._failures():
            return self._request(attempt, method, params, routing or {})

    def call(
        self, attempt: Attempt, tool: str, arguments: Mapping[str, Any], routing: Mapping[str, str] | None = None
    ) -> Json:
        params = {"name": tool, "arguments": arguments}
        with self._failures():
            return require_success(self._request(attempt, "tools/call", params, routing or {"mcp-name": tool}))

    def close(self, attempt: Attempt) -> None:
        self._connection.close()

    @abstractmethod
    def _handshake(self, attempt: Attempt) -> None: ...

    @abstractmethod
    def _request(self, attempt: Attempt, method: str, params: Json, routing: Mapping[str, str]) -> Json: ...

    @abstractmethod
    def _events(self, attempt: Attempt, response: Response) -> Iterator[bytes]: ...

    @abstractmethod
    def _reply(self, attempt: Attempt, request: Json) -> None:
        """Answer a request that the server sent down a stream."""

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except CallError as error:
            raise self._tidy(error) from None
        except NotSent as error:
            hung = isinstance(error.__cause__, TimeoutError)
            raise self._tidy(CallError("failed", f"could not connect: {error}", hung=hung)) from None
        except OSError as error:
            self._connection.close()
            hung = isinstance(error, TimeoutError)
            reason = "no answer in time" if hung else f"cut off: {error}"
            raise self._tidy(CallError("unknown", reason, hung=hung)) from None

    def _tidy(self, error: CallError) -> CallError:
        """The server's words end up on a terminal and in reports."""
        text = "".join(c if c.isprintable() else " " for c in self._endpoint.redact(str(error))[:LONGEST_ERROR])
        return CallError(error.outcome, " ".join(text.split()), error.status, hung=error.hung)

    def _post(self, connection: Connection, attempt: Attempt, headers: Mapping[str, str], message: Json) -> Response:
        body = json.dumps({"jsonrpc": "2.0", **message}).encode()
        return connection.send("POST", {**POST_HEADERS, **headers}, body, attempt.deadline)

    def _result(self, attempt: Attempt, response: Response, request_id: int) -> Json:
        attempt.replica = response.headers.get("x-replica", "")
        if response.status != 200:
            raise error_in(response.status, response.read())
        was_under_way, attempt.under_way = attempt.under_way, True
        if response.headers.get("content-type", "").startswith("text/event-stream"):
            return self._stream_result(attempt, response, request_id)
        body = response.read()
        # Leading whitespace is the heartbeat of a JSON answer that began before it was ready.
        attempt.under_way = was_under_way or body[:1].isspace()
        return result_in(parse(body), request_id, body)

    def _stream_result(self, attempt: Attempt, response: Response, request_id: int) -> Json:
        for data in self._events(attempt, response):
            if "method" not in (message := parse(data)):
                return result_in(message, request_id, data)
            if "id" in message:
                self._reply(attempt, message)
        raise ConnectionError(UNANSWERED)
