"""The header by which nginx tells every attempt at a request that they are the same request."""

import secrets
from hmac import compare_digest

from starlette.types import Scope

from .. import metrics
from ..errors import SetupError
from ..execution.attempt import Attempt
from ..settings import Settings
from .jsonrpc import Refusal

HEADER = b"x-replicas-stamp"
HAND_BACK_HEADER = b"x-replicas-hand-back"


class StampReader:
    """This turns a request's stamp into an attempt. A request without one is a call that nobody will retry.

    A stamp is `<secret> <request id> <seconds since the epoch> <first|again> <client address>`. nginx sends the same id
    and time with each retry, and "again" once an earlier attempt may have run.
    """

    def __init__(self, settings: Settings) -> None:
        self._record_seconds = settings.record_seconds
        self._secret = secrets.token_bytes(32)
        if settings.proxy_secret_file:
            try:
                self._secret = settings.proxy_secret_file.read_bytes().strip() or self._secret
            except OSError as error:
                raise SetupError(f"MCP_REPLICAS_PROXY_SECRET_FILE: {error}") from None

    def read(self, scope: Scope, headers: dict[bytes, bytes]) -> Attempt:
        stamp = headers.pop(HEADER, None)
        if stamp is None:
            return Attempt(secrets.token_hex(16), self._record_seconds)
        secret, _, fields = stamp.partition(b" ")
        # Ignoring a wrong stamp would turn a misconfigured nginx's retries into duplicates.
        if not compare_digest(secret, self._secret):
            raise Refusal(403, "X-Replicas-Stamp does not match MCP_REPLICAS_PROXY_SECRET_FILE")
        scope["headers"].remove((HEADER, stamp))  # tools can read the headers
        request_id, born_at, which, client = fields.decode().split(" ")
        scope["client"] = (client, 0)
        was_tried = which != "first"
        if was_tried:
            metrics.replays.labels("failover").inc()
        return Attempt(request_id, self._record_seconds, float(born_at), is_from_balancer=True, was_tried=was_tried)


def may_hand_back(attempt: Attempt, headers: dict[bytes, bytes]) -> bool:
    """Whether nginx would try another replica if this one declined the request."""
    return attempt.is_from_balancer and HAND_BACK_HEADER in headers
