"""The deployment to examine, as the user described it."""

import re
import ssl
from base64 import b64encode
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import httpx2

from .verdict import CannotExamine

HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
SHORTEST_SECRET = 6  # hiding the value of `X-Debug: 1` would garble every number in the report


@dataclass(frozen=True)
class Target:
    url: httpx2.URL
    headers: httpx2.Headers
    tls: ssl.SSLContext

    @classmethod
    def parse(cls, url: str, headers: Mapping[str, str], ca_file: Path | None) -> Self:
        """The errors repeat neither the URL nor a header, since either may hold a token."""
        return cls(_parse_url(url), _parse_headers(headers), _trust(ca_file))

    @property
    def host(self) -> str:
        return self.headers.get("host") or self.url.netloc.decode()

    @property
    def public_url(self) -> str:
        return without_credentials(self.url)

    @property
    def secrets(self) -> set[str]:
        """Everything the user gave that may be a credential, and that a server might echo."""
        values = [value for name, value in self.headers.items() if name != "host"]
        values += [word for value in values for word in re.split(r"[\s;=]+", value)[1:]]
        values += [value for _, value in self.url.params.multi_items()]
        certain = [self.url.password, *self.headers.get("authorization", "").split()[-1:]]
        if self.url.userinfo:
            certain.append(b64encode(f"{self.url.username}:{self.url.password}".encode()).decode())
        return {value for value in values if len(value) >= SHORTEST_SECRET} | set(filter(None, certain))


def without_credentials(url: httpx2.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}{url.path}"


def _parse_url(text: str) -> httpx2.URL:
    problem = CannotExamine("the URL must look like http://host:port/mcp or https://host/mcp")
    try:
        url = httpx2.URL(text)
        if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) <= 65535:
            raise problem
    except (httpx2.InvalidURL, UnicodeError):
        raise problem from None
    return url


def _parse_headers(headers: Mapping[str, str]) -> httpx2.Headers:
    trimmed = {name.strip(): value.strip() for name, value in headers.items()}
    if not all(HEADER_NAME.fullmatch(name) and value.isprintable() for name, value in trimmed.items()):
        raise CannotExamine("a header or the token holds characters that HTTP does not allow")
    return httpx2.Headers(trimmed, encoding="utf-8")


def _trust(ca_file: Path | None) -> ssl.SSLContext:
    if ca_file is None:
        return httpx2.create_ssl_context()
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise CannotExamine(f"cannot load the CA file {ca_file}: {error}") from None
