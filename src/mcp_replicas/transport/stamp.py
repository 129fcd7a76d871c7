"""The header by which nginx tells every attempt at a request that they are the same request."""

import secrets
from hmac import compare_digest

from starlette.types import Scope

from .. import metrics
from ..errors import SetupError
from ..execution.attempt import Call
from ..settings import Settings
from .wire import Refusal

HEADER = b"x-replicas-stamp"
HAND_BACK_HEADER = b"x-replicas-hand-back"  # present while nginx has another replica left to try


class Stamps:
    """A stamp is `<secret> <request id> <seconds since the epoch> <first|again> <client address>`."""

    def __init__(self, settings: Settings) -> None:
        self._record_seconds = settings.record_seconds
        self._secret = secrets.token_bytes(32)
        if settings.proxy_secret_file:
            try:
                self._secret = settings.proxy_secret_file.read_bytes().strip() or self._secret
            except OSError as error:
                raise SetupError(f"MCP_REPLICAS_PROXY_SECRET_FILE: {error}") from None

    def read(self, scope: Scope, headers: dict[bytes, bytes]) -> Call:
        stamp = headers.pop(HEADER, None)
        if stamp is None:
            return Call(secrets.token_hex(16), self._record_seconds)
        secret, _, facts = stamp.partition(b" ")
        # Ignoring a wrong stamp would turn a misconfigured nginx's retries into duplicates.
        if not compare_digest(secret, self._secret):
            raise Refusal(403, "X-Replicas-Stamp does not match MCP_REPLICAS_PROXY_SECRET_FILE")
        scope["headers"].remove((HEADER, stamp))  # tools can read the headers
        request_id, born, attempt, client = facts.decode().split(" ")
        scope["client"] = (client, 0)
        call = Call(request_id, self._record_seconds, float(born))
        call.may_be_retried = True
        call.may_be_handed_back = HAND_BACK_HEADER in headers
        if attempt != "first":
            call.was_tried = True
            metrics.replays.labels("failover").inc()
        return call
