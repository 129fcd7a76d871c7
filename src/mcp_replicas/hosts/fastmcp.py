"""A user's FastMCP server. This is the only module that imports FastMCP."""

from typing import Any

from fastmcp.server.dependencies import get_access_token, get_context
from fastmcp.server.sessions import current_principal
from key_value.aio.stores.base import BaseStore, ManagedEntry
from mcp.server.auth.provider import AccessToken, principal_components

from ..execution.attempt import current_attempt
from ..state.handles import Store
from . import uncaught_outcomes
from .server import PATH, HostedServer, is_safe_to_rerun

# Without a session, `ctx.set_state` can be read only by the same request, yet FastMCP asks to keep it a day.
REQUEST_STATE_SECONDS = 900


class HostedFastMCP(HostedServer):
    """This wraps a FastMCP server. Unless the user chose a state store, it gives the server a shared one."""

    has_default_listen_handler = True

    def __init__(self, server: Any) -> None:
        if server._state_storage is None:
            server._state_storage = SharedKeyValue()
        # Host and Origin are checked once, by our own HostPolicy.
        app = server.http_app(path=PATH, stateless_http=False, host_origin_protection=False)
        super().__init__(server._mcp_server, app)
        self._server = server
        uncaught_outcomes.unwrap_from_tool_calls(server)

    def may_rerun(self, tool: str) -> bool:
        # Only the server's own, unversioned tools: any other is found through providers that may do I/O.
        return is_safe_to_rerun(self._server._local_provider._components.get(f"tool:{tool}@"))

    def principal(self) -> str | None:
        return current_principal()

    def key_scope(self) -> str | None:
        # Without a subject, FastMCP's principal is the token itself. That keeps users' sessions and state
        # apart, but a retry after a refresh would run again. So their keys are the OAuth client's, as on the SDK.
        token = self._access_token()
        if token is None or self.principal_is_one_user():
            return None
        return repr(principal_components(token))

    def _access_token(self) -> AccessToken | None:
        return get_access_token()


class SharedKeyValue(BaseStore):
    """This stands in for FastMCP's default state store, which is each process's memory. It keeps values in `Store`."""

    def __init__(self) -> None:
        super().__init__(stable_api=True)

    async def _get_managed_entry(self, *, collection: str, key: str) -> ManagedEntry | None:
        value = await _store(collection, key).get(key)
        return None if value is None else ManagedEntry(value=value)

    async def _put_managed_entry(self, *, collection: str, key: str, managed_entry: ManagedEntry) -> None:
        ttl = REQUEST_STATE_SECONDS if _is_connection_state(key) and not _has_session() else managed_entry.ttl
        await _store(collection, key).set(key, managed_entry.value_as_dict, ttl=ttl)

    async def _delete_managed_entry(self, *, key: str, collection: str) -> bool:
        return await _store(collection, key).delete(key)


def _store(collection: str, key: str) -> Store:
    return Store(f"fastmcp:{collection}", scope="session" if _has_session() and _is_connection_state(key) else "global")


def _has_session() -> bool:
    attempt = current_attempt.get()
    return attempt is not None and attempt.session_state is not None


def _is_connection_state(key: str) -> bool:
    """Whether `ctx.set_state` made this key: FastMCP starts those with the session's id."""
    try:
        return key.startswith(get_context().session_id + ":")
    except RuntimeError:  # outside a request
        return False
