"""Bearer auth from settings, through the SDK's own verifier interface and middleware."""

import hashlib
import logging
from time import time
from typing import Any

import anyio.to_thread
import jwt
from mcp.server.auth.middleware.auth_context import AuthContextMiddleware
from mcp.server.auth.middleware.bearer_auth import BearerAuthBackend, RequireAuthMiddleware
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.routes import build_resource_metadata_url
from starlette.middleware.authentication import AuthenticationMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.types import ASGIApp

from ..settings import Settings
from ..transport.jsonrpc import Refusal

logger = logging.getLogger(__name__)

METADATA_PATH = "/.well-known/oauth-protected-resource"
REMEMBER_SECONDS = 60
MAX_REMEMBERED = 10_000
# Never a shared-secret algorithm, with which anyone who can read the JWKS could sign.
_ALGORITHMS = ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"]


class Verifier:
    """This accepts JWTs, and static tokens, each of them a principal. It looks them up by digest, against timing."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._jwks = jwt.PyJWKClient(str(settings.jwks_url), timeout=5) if settings.jwks_url else None
        self._threads = anyio.CapacityLimiter(4)  # apart from those of sync tools
        self._remembered: dict[str, tuple[AccessToken, float]] = {}
        self._static: dict[str, AccessToken] = {}
        for secret in settings.tokens or ():
            token = secret.get_secret_value()
            digest = _digest(token)
            name = f"token-{digest[:16]}"
            self._static[digest] = AccessToken(token=token, client_id=name, subject=name, scopes=[*settings.jwt_scopes])

    async def verify_token(self, token: str) -> AccessToken | None:
        digest = _digest(token)
        if digest in self._static or self._jwks is None:
            return self._static.get(digest)
        access, until = self._remembered.get(digest, (None, 0))
        if time() < until:
            return access
        try:
            access = await anyio.to_thread.run_sync(self._verify_jwt, self._jwks, token, limiter=self._threads)
        except jwt.PyJWKClientConnectionError as error:
            logger.error("MCP_REPLICAS_JWKS_URL: %s", error)
            # A 401 would send the client to log in again, which cannot help.
            raise Refusal(
                503, "The keys that verify tokens cannot be fetched", headers=[(b"retry-after", b"5")]
            ) from None
        except (jwt.PyJWTError, ValueError) as error:
            logger.info("Refused a JWT: %s", type(error).__name__)
            return None
        if len(self._remembered) >= MAX_REMEMBERED:
            self._remembered.clear()
        self._remembered[digest] = access, min(time() + REMEMBER_SECONDS, access.expires_at or 0)
        return access

    def _verify_jwt(self, jwks: jwt.PyJWKClient, token: str) -> AccessToken:
        claims: dict[str, Any] = jwt.decode(
            token,
            jwks.get_signing_key_from_jwt(token),
            _ALGORITHMS,
            options={"require": ["exp", "sub"], "verify_iat": False},
            audience=self._settings.jwt_audience,
            issuer=self._settings.jwt_issuer,
        )
        scopes = claims.get("scope") or claims.get("scp") or []
        return AccessToken(
            token=token,
            client_id=claims.get("client_id") or claims.get("azp") or claims["sub"],
            subject=claims["sub"],
            scopes=scopes.split() if isinstance(scopes, str) else scopes,
            expires_at=int(claims["exp"]),
            claims=claims,
        )


def protect(app: ASGIApp, settings: Settings) -> ASGIApp:
    metadata_url = build_resource_metadata_url(settings.public_url) if settings.public_url else None
    guarded = RequireAuthMiddleware(app, [*settings.jwt_scopes], metadata_url)
    return AuthenticationMiddleware(AuthContextMiddleware(guarded), BearerAuthBackend(Verifier(settings)))


def metadata_routes(settings: Settings, path: str) -> list[Route]:
    """RFC 9728. The SDK's own insists on an authorization server, which static tokens do not have."""

    async def metadata(request: Request) -> JSONResponse:
        resource = settings.public_url or request.url.replace(path=path, query="")
        document: dict[str, object] = {"resource": str(resource), "bearer_methods_supported": ["header"]}
        if settings.jwt_issuer:
            document["authorization_servers"] = [settings.jwt_issuer]
        if settings.jwt_scopes:
            document["scopes_supported"] = settings.jwt_scopes
        return JSONResponse(document, headers={"access-control-allow-origin": "*"})

    return [Route(METADATA_PATH, metadata), Route(METADATA_PATH + "/{resource:path}", metadata)]


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
