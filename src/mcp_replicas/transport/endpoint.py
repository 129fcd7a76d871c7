"""The MCP endpoint: sorts a request by its HTTP method and the kind of its message."""

from mcp.server.runner import ServerRunner, modern_on_notify
from mcp.shared.inbound import unsupported_protocol_version_rejection
from mcp.shared.jsonrpc_dispatcher import cancelled_request_id_from_params
from mcp_types import JSONRPCError, JSONRPCNotification, JSONRPCRequest, JSONRPCResponse
from starlette.types import Receive, Scope, Send

from ..execution.attempt import current_call
from ..outcomes import OutcomeUnknown, Unavailable
from ..server.worker import Worker
from ..sessions.session import STANDALONE
from . import call_stream, standalone_stream, wire
from .channel import Channel
from .exchange import Exchange
from .inbound import Inbound
from .listen import Listen
from .resumed_stream import ResumedStream
from .traffic import try_later
from .wire import Refusal

MAX_CANCELLED_ID_LENGTH = 1024


class Endpoint:
    worker: Worker | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.worker is None:
            raise RuntimeError("The app's lifespan is not running: a parent app must enter `app.lifespan()`")
        inbound = Inbound(self.worker, scope, receive, send)
        if inbound.should_be_handed_back:
            raise try_later(inbound.call, 503, "this replica has lost Redis")
        try:
            if scope["method"] == "POST":
                await _post(inbound)
            elif scope["method"] == "GET" and inbound.has_sessions:
                await _get(inbound)
            elif scope["method"] == "DELETE" and inbound.has_sessions:
                await _delete(inbound)
            else:
                allowed = b"GET, POST, DELETE" if inbound.has_sessions else b"POST"
                raise Refusal(405, "Method Not Allowed", headers=[(b"allow", allowed)])
        except Unavailable as cause:
            # Redis may have acted on a message all the same, so not 503, which tells nginx that nothing ran.
            # On 502 nginx tries another replica, and on 500 it does not.
            status = 502 if inbound.should_be_handed_back else 500
            error = OutcomeUnknown(cause.cause)
            raise Refusal(status, error.message, code=error.code, data=error.data) from None


async def _post(inbound: Inbound) -> None:
    if inbound.headers.get(b"content-type", b"").partition(b";")[0].strip().lower() != b"application/json":
        raise Refusal(400, "Content-Type must be application/json")
    if not (inbound.accepts.json or inbound.accepts.sse):
        raise Refusal(406, "Not Acceptable: Accept must allow application/json or text/event-stream")
    inbound.body = await wire.read_body(inbound.receive)
    message = wire.parse(inbound.body, inbound.modern)
    if isinstance(message, JSONRPCRequest):
        is_listen = inbound.modern and message.method == "subscriptions/listen"
        try:
            await (Listen if is_listen else Exchange)(inbound, message).serve()
        except Refusal as refusal:
            refusal.request_id = message.id
            raise
    elif isinstance(message, JSONRPCNotification):
        await inbound.take_from_rate_limit("others")
        inbound.call.may_outlive_record = True
        token = current_call.set(inbound.call)
        try:
            await (_modern_notification if inbound.modern else _legacy_notification)(inbound, message)
        finally:
            current_call.reset(token)
    else:
        await _answer(inbound, message)


async def _modern_notification(inbound: Inbound, message: JSONRPCNotification) -> None:
    version = inbound.header(b"mcp-protocol-version") or ""
    if rejection := unsupported_protocol_version_rejection(version):
        raise Refusal.of(rejection)
    await wire.respond(inbound.send, 202)
    # A gateway may have let this in because of the method in the header.
    if all(method == message.method for method in inbound.as_request().headers.getlist("mcp-method")):
        on_notify = modern_on_notify(inbound.worker.hosted.kernel, inbound.worker.lifespan_state, version)
        await on_notify(Channel(inbound, None, None, None), message.method, message.params)


async def _legacy_notification(inbound: Inbound, message: JSONRPCNotification) -> None:
    worker, channel = inbound.worker, Channel(inbound, None, None, None)
    if inbound.has_sessions:
        session = await inbound.find_session()
        connection = channel.join(session)
        if message.method == "notifications/progress":
            await worker.questions.route_progress(session.id, message.params or {})
        elif message.method == "notifications/cancelled":
            request_id = cancelled_request_id_from_params(message.params)
            if request_id is not None and len(str(request_id)) <= MAX_CANCELLED_ID_LENGTH:
                await worker.signals.broadcast("cancel", session.id, request_id)
    else:
        connection = channel.alone(inbound.sessionless_facts)
    await wire.respond(inbound.send, 202)
    try:
        runner = ServerRunner(worker.hosted.kernel, connection, worker.lifespan_state)
        await runner.on_notify(channel, message.method, message.params)
    finally:
        await channel.release(connection)


async def _answer(inbound: Inbound, message: JSONRPCResponse | JSONRPCError) -> None:
    """The one answer that a question waits for is never over the rate limit. Any other counts, even if refused."""
    was_awaited = False
    try:
        if inbound.has_sessions:
            session = await inbound.find_session()
            was_awaited = await inbound.worker.questions.route_answer(session.id, message)
    except Refusal:
        await inbound.take_from_rate_limit("others")
        raise
    if not was_awaited:
        await inbound.take_from_rate_limit("others")
    await wire.respond(inbound.send, 202)


async def _get(inbound: Inbound) -> None:
    if not inbound.accepts.sse:
        raise Refusal(406, "Not Acceptable: a GET stream needs Accept: text/event-stream")
    inbound.worker.traffic.admit_stream(inbound.call)
    await inbound.take_from_rate_limit("others")
    session = await inbound.find_session()
    last_event_id = inbound.header(b"last-event-id") or ""
    if match := call_stream.EVENT_ID.fullmatch(last_event_id):
        await ResumedStream(inbound, session, match[1]).serve(match)
    elif (match := standalone_stream.EVENT_ID.fullmatch(last_event_id)) or not last_event_id:
        await standalone_stream.StandaloneStream(inbound, session, STANDALONE).serve(match)
    else:
        raise Refusal(400, "Last-Event-ID is not the id of an event from this server")


async def _delete(inbound: Inbound) -> None:
    assert inbound.worker.sessions is not None
    await inbound.take_from_rate_limit("others")
    session = await inbound.find_session()
    await inbound.worker.sessions.delete(session.id)
    await wire.respond(inbound.send, 200)
