"""A whole MCP client for either era, which blocks, or cooperates with gevent inside Locust."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

from pydantic_core import to_json

from .answers import CallError, error_in, parse_object, require_success
from .blocking_http import HttpConnection, HttpResponse, seconds_until
from .protocol import CONFIRMATION, ELICITATION, LEGACY, MODERN, POST_HEADERS, Conversation, Era, Json
from .sse import SseParser, is_event_stream
from .target import Redactor, Target

TIMEOUT_SECONDS = 25.0
MOST_ROUNDS = 10
RESUME_ATTEMPTS = 2
UNANSWERED = "the stream ended without an answer"


@dataclass
class CallTrace:
    """What was seen of one call, whether or not it succeeded."""

    start: float = field(default_factory=time.monotonic)
    replica: str = ""
    under_way: bool = False
    """A stream, a heartbeat or an elicitation began before the final answer."""
    lost_session: bool = False


class McpClient:
    """Makes one call at a time, and never sends a request twice.

    Each of `open`, `request`, `call` and `close` has `timeout` seconds for all its HTTP requests, and leaves what it
    saw in `trace`. Whatever goes wrong is raised as a `CallError` that is safe to print. A legacy client must `open`
    before its first call, and again once it has lost its session. A client that `confirms` accepts every elicitation.
    """

    def __init__(self, target: Target, era: Era = "modern", *, confirms: bool = False) -> None:
        self.era = era
        self.confirms = confirms
        self.timeout = TIMEOUT_SECONDS
        self.is_open = False
        self.trace = CallTrace()
        # These errors end up in report files, which hold no header's value, not even that of Host.
        words = [word for value in target.headers.values() for word in (value, *value.split()[1:])]
        self._redactor = Redactor([*target.secrets, *(word for word in words if len(word) > 3)])
        self._conversation = Conversation(MODERN if era == "modern" else LEGACY, ELICITATION if confirms else {})
        self._connection = HttpConnection(target)
        # A reply to the server cannot use the connection on which the server's request is still streaming.
        self._reply_connection = HttpConnection(target)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(CallError):
            self.close()

    @property
    def session_id(self) -> str:
        return self._conversation.session_id

    def open(self) -> None:
        """Do the legacy handshake. The modern era has none."""
        with self._traced():
            if self.era == "legacy":
                self._forget_session()
                opening = self._conversation.opening()
                response = self._post(self._connection, opening)
                result = self._result(response, opening)
                self._conversation = self._conversation.after_handshake(result, response.headers)
                initialized = self._conversation.message("notifications/initialized")
                self._require_accepted(self._post(self._connection, initialized))
        self.is_open = True

    def request(self, method: str, params: Json | None = None) -> Json:
        with self._traced():
            return self._request(method, params or {}, {})

    def call(self, tool: str, arguments: Mapping[str, Any], headers: Mapping[str, str] | None = None) -> Json:
        """The tool's result. `headers` are those from `tool_headers`, which only the modern era sends."""
        headers = headers if headers and self.era == "modern" else {}
        with self._traced():
            return require_success(self._request("tools/call", {"name": tool, "arguments": arguments}, headers))

    def close(self) -> None:
        """End the session, if there is one."""
        try:
            with self._traced():
                if self.session_id:
                    response = self._connection.send("DELETE", self._conversation.headers(), b"", self._deadline)
                    if response.status != 405:  # a server may keep the right to end sessions to itself
                        self._require_accepted(response)
        finally:
            self._forget_session()
            self._reply_connection.close()
            self._connection.close()

    @contextmanager
    def _traced(self) -> Iterator[None]:
        self.trace = CallTrace()
        self._deadline = self.trace.start + self.timeout
        clean = self._redactor.clean
        try:
            yield
        except CallError as error:
            raise CallError(error.outcome, clean(str(error)), error.status, hung=error.hung) from None
        except OSError as error:
            self._connection.close()
            hung = isinstance(error, TimeoutError)
            raise CallError("unknown", "no answer in time" if hung else clean(f"cut off: {error}"), hung=hung) from None

    def _request(self, method: str, params: Json, headers: Mapping[str, str]) -> Json:
        """A modern server asks for input by ending the request, and the client sends its answers in a new round."""
        inputs: Json = {}
        for _ in range(MOST_ROUNDS):
            request = self._conversation.message(method, params | inputs)
            result = self._result(self._post(self._connection, request, headers), request)
            if self.era == "legacy" or result.get("resultType") != "input_required":
                return result
            self.trace.under_way = True
            inputs = {"requestState": result["requestState"]} if result.get("requestState") is not None else {}
            if result.get("inputRequests"):
                if not self.confirms:
                    raise CallError("unknown", "the tool asked for input, which this client does not give")
                inputs["inputResponses"] = dict.fromkeys(result["inputRequests"], CONFIRMATION)
        raise CallError("unknown", f"the server still wanted input after {MOST_ROUNDS} rounds")

    def _post(self, connection: HttpConnection, message: Json, extra: Mapping[str, str] | None = None) -> HttpResponse:
        headers = {**POST_HEADERS, **self._conversation.headers(message), **(extra or {})}
        return connection.send("POST", headers, to_json(message), self._deadline)

    def _result(self, response: HttpResponse, request: Json) -> Json:
        self.trace.replica = response.headers.get("x-replica", "")
        if response.status != 200:
            raise self._refusal(response)
        was_under_way, self.trace.under_way = self.trace.under_way, True
        if is_event_stream(response.headers):
            message, body = self._await_response(response)
        else:
            body = response.read()
            message = parse_object(body)
            # Leading whitespace is the heartbeat of a JSON answer that began before it was ready.
            self.trace.under_way = was_under_way or body[:1].isspace()
        result = message.get("result")
        if message.get("id") != request["id"] or not isinstance(result, dict):
            raise error_in(200, body)
        return result

    def _await_response(self, response: HttpResponse) -> tuple[Json, bytes]:
        """Read a stream up to its JSON-RPC response, and reply to the requests that come before it."""
        events = self._resuming(response) if self.era == "legacy" else SseParser().read(response.chunks())
        for data in events:
            message = parse_object(data)
            if "method" not in message:
                return message, data
            if "id" in message:
                self._reply(message)
        raise ConnectionError(UNANSWERED)

    def _resuming(self, response: HttpResponse | None) -> Iterator[bytes]:
        """A legacy stream's events, across cuts. Resuming is no retry: it asks only for the rest of the answer."""
        stream = SseParser()
        fruitless = 0
        while True:
            resumed_from = stream.last_id
            try:
                yield from stream.read((response or self._resume(stream)).chunks())
                problem = UNANSWERED
            except TimeoutError:
                raise
            except (OSError, CallError) as error:
                seconds_until(self._deadline)  # past the deadline it is a hang, whatever else went wrong
                problem = str(error)
            response = None
            fruitless = 0 if stream.last_id != resumed_from else fruitless + 1
            if not stream.last_id or fruitless == RESUME_ATTEMPTS or self.trace.lost_session:
                raise ConnectionError(problem)

    def _resume(self, stream: SseParser) -> HttpResponse:
        self._connection.close()
        time.sleep(min(stream.retry_seconds, seconds_until(self._deadline)))
        headers = {**self._conversation.headers(), "accept": "text/event-stream", "last-event-id": stream.last_id}
        return self._require_accepted(self._connection.send("GET", headers, b"", self._deadline))

    def _reply(self, request: Json) -> None:
        if self.era == "modern":
            raise ConnectionError(f"the server sent {request['method']} down a stream, which this era forbids")
        reply: Json = {"error": {"code": -32601, "message": "Method not found"}}
        if request["method"] == "ping":
            reply = {"result": {}}
        elif request["method"] == "elicitation/create" and self.confirms:
            reply = {"result": CONFIRMATION}
        try:
            self._require_accepted(self._post(self._reply_connection, {"jsonrpc": "2.0", "id": request["id"], **reply}))
        except CallError as error:
            # The call itself was accepted, so a refusal of the reply does not prove that it had no effect.
            raise ConnectionError(f"the reply to {request['method']} went wrong: {error}") from error

    def _require_accepted(self, response: HttpResponse) -> HttpResponse:
        if response.status >= 300:
            raise self._refusal(response)
        return response

    def _refusal(self, response: HttpResponse) -> CallError:
        if response.status == 404 and self.session_id:
            self.trace.lost_session = True
            self._forget_session()
        return error_in(response.status, response.read())

    def _forget_session(self) -> None:
        self._conversation = replace(self._conversation, session_id="")
        self.is_open = False
