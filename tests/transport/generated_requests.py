"""Seeded HTTP requests: each starts out good, and most are then spoilt in one or two ways."""

import copy
import itertools
import json
import random
from dataclasses import dataclass

from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS

from tests.support.caller import CAPABILITIES, CLIENT_INFO, LEGACY, MODERN

SESSION = "<a live session>"
BOTH = "application/json, text/event-stream"
META = "io.modelcontextprotocol/"
HANDSHAKE = {"protocolVersion": LEGACY, "capabilities": CAPABILITIES, "clientInfo": CLIENT_INFO}

JUNK = [None, True, 0, -1, 1.5, 2.0, 2**70, "", "x", "7", "é☃😀", "a\nb\0", [], [1], {}, {"a": None}, float("nan")]
CALLS = [
    *(("echo", {"value": value}) for value in (None, "é\u2028", {"a": [1.0, None]}, 2**70, float("inf"))),
    *(("refuse", {"code": code}) for code in (-32700, -32600, -32601, -32602, -32603, -32020, -32021, 7)),
    *(("routed", arguments) for arguments in ({}, {"region": "eu"}, {"region": "eu", "shard": 3}, {"shard": 3})),
    ("add", {"a": 1, "b": 2}),
    ("add", {"a": "one"}),
    *((tool, {}) for tool in ("chatty", "chatty", "crash", "facts", "facts", "missing")),
]
REQUESTS = [
    *(("tools/call", {"name": tool, "arguments": arguments}) for tool, arguments in CALLS),
    *((method, {}) for method in ("ping", "server/discover", "tools/list", "prompts/list", "no/such", "")),
    *((method, {"uri": "notes://a"}) for method in ("resources/read", "resources/subscribe", "resources/unsubscribe")),
    *(("initialize", HANDSHAKE | {"protocolVersion": version}) for version in (LEGACY, "2025-03-26", MODERN, "1")),
    ("resources/read", {"uri": "nothing://a"}),
    ("resources/list", {"cursor": "x"}),
    ("resources/templates/list", {}),
    ("prompts/get", {"name": "greet", "arguments": {"who": "you"}}),
    ("prompts/get", {"name": "greet"}),
    ("completion/complete", {"ref": {"type": "ref/prompt", "name": "greet"}, "argument": {"name": "who", "value": ""}}),
    ("logging/setLevel", {"level": "error"}),
    ("subscriptions/listen", {"notifications": {"toolsListChanged": True}}),
]
OTHER_MESSAGES = [
    {"method": "notifications/initialized"},
    {"method": "notifications/cancelled", "params": {"requestId": "nobody"}},
    {"method": "notifications/progress", "params": {"progressToken": 1, "progress": 1}},
    {"method": "notifications/unheard_of", "params": {}},
    {"id": 1, "result": {}},
    {"id": 1, "error": {"code": 1, "message": "no"}},
]
# None leaves the header out.
HEADERS = {
    "accept": [None, "", "*/*", "application/json", "text/event-stream", "text/html", "application/*, text/*",
               "TEXT/EVENT-STREAM , Application/JSON", "application/json;q=0.5, text/event-stream;q=0.1",
               "application/json;q=0, text/event-stream;q=0"],
    "content-type": [None, "text/plain", "application/json; charset=utf-8", "Application/JSON", "application/jsonx"],
    "mcp-protocol-version": [None, "", "x", "2024-11-05", "2025-03-26", "2025-06-18", LEGACY, MODERN, "2099-01-01"],
    "mcp-method": [None, "", "ping", "tools/call", "TOOLS/CALL"],
    "mcp-name": [None, "", "echo", "=?base64?ZWNobw==?=", "=?base64?!?="],
    "mcp-param-region": [None, "", "eu", "us", "=?base64?ZXU=?=", "=?base64?!?="],
    "mcp-param-shard": [None, "3", "3.0", "4", "x"],
    "mcp-session-id": [None, "", "x", "0" * 32],
    "last-event-id": ["", "x"],
    "host": ["localhost:1", "localhost", "elsewhere.invalid"],
    "origin": ["http://localhost:1", "https://localhost", "http://elsewhere.invalid", "null"],
}  # fmt: skip


@dataclass
class Case:
    verb: str
    headers: list[tuple[str, str]]
    message: dict
    body: bytes | None = None

    @property
    def payload(self):
        return json.dumps(self.message).encode() if self.body is None else self.body

    @property
    def is_modern(self):
        return any(version not in HANDSHAKE_PROTOCOL_VERSIONS for version in self.values("mcp-protocol-version")[:1])

    def values(self, header):
        return [value for name, value in self.headers if name == header]

    def with_header(self, header, value):
        others = [pair for pair in self.headers if pair[0] != header]
        return Case(self.verb, others if value is None else [*others, (header, value)], self.message, self.body)


def generate(seed):
    """Without end. First comes each header value on a call that emits, which chance alone would seldom pair."""
    dice = random.Random(seed)
    for version, (header, values) in itertools.product([MODERN, LEGACY], HEADERS.items()):
        emitting = _good(dice, version, ("tools/call", {"name": "chatty", "_meta": {"progressToken": 1}}))
        yield from (emitting.with_header(header, value) for value in values)
    while True:
        case = _good(dice, dice.choice([MODERN, LEGACY]), dice.choice(REQUESTS) if dice.random() < 0.88 else None)
        for spoil in sorted(dice.choices(_SPOILERS, k=dice.choice([0, 1, 1, 1, 2])), key=_SPOILERS.index):
            case = spoil(dice, case) or case
        yield case


def _good(dice, version, request):
    headers = {"accept": BOTH, "content-type": "application/json", "mcp-protocol-version": version}
    if request is None:
        message = copy.deepcopy(dice.choice(OTHER_MESSAGES))
    else:
        method, params = copy.deepcopy(request)
        message = {"id": dice.choice([0, 1, -5, 2**53, "a", "", "7"]), "method": method, "params": params}
        meta = {"progressToken": dice.choice([1, "p"])} if dice.random() < 0.5 else params.get("_meta", {})
        if version == MODERN:
            meta |= copy.deepcopy({META + "clientCapabilities": CAPABILITIES, META + "clientInfo": CLIENT_INFO})
            meta[META + "protocolVersion"] = MODERN
            headers |= {"mcp-method": method, "mcp-name": params.get("name") or params.get("uri")}
            if params.get("name") == "routed":
                headers |= {f"mcp-param-{name}": str(value) for name, value in params["arguments"].items()}
        if meta:
            params["_meta"] = meta
    if version == LEGACY and message.get("method") != "initialize":
        headers["mcp-session-id"] = SESSION
    return Case("POST", [pair for pair in headers.items() if pair[1] is not None], {"jsonrpc": "2.0", **message})


def _places(value):
    for key, inner in value.items():
        yield value, key
        if isinstance(inner, dict):
            yield from _places(inner)


def _spoil_member(dice, case):
    parent, key = dice.choice(list(_places(case.message)))
    if dice.random() < 0.3:
        del parent[key]
    else:
        parent[key] = copy.deepcopy(dice.choice(JUNK))


def _spoil_id(dice, case):
    case.message["id"] = dice.choice(JUNK)


def _add_member(dice, case):
    parent, _ = dice.choice(list(_places(case.message)))
    extras = ["result", "error", "params", "_meta", "requestState", "inputResponses", "task", META + "logLevel", "x"]
    parent[dice.choice(extras)] = copy.deepcopy(dice.choice(JUNK))


def _spoil_header(dice, case):
    header = dice.choice(list(HEADERS))
    return case.with_header(header, dice.choice(HEADERS[header]))


def _spoil_routing(dice, case):
    header = dice.choice([name for name, _ in case.headers if name.startswith("mcp-")] or ["mcp-name"])
    return case.with_header(header, dice.choice(HEADERS[header]))


def _repeat_header(dice, case):
    header, value = dice.choice([pair for pair in case.headers if pair[0] != "host"])
    case.headers.insert(dice.choice([0, len(case.headers)]), (header, dice.choice(HEADERS[header]) or value))


def _spoil_verb(dice, case):
    case.verb = dice.choice(["GET", "GET", "DELETE", "DELETE", "PUT", "PATCH", "OPTIONS", "HEAD"])
    case.body = b""


def _spoil_body(dice, case):
    body = case.payload
    cut = dice.randrange(len(body) + 1)
    case.body = dice.choice(
        [
            b"",
            b"[]",
            b"null",
            b"[%b]" % body,
            body[:cut],
            body + body,
            b" \r\n%b\n" % body,
            b"\xef\xbb\xbf" + body,
            body[:cut] + b"\xff" + body[cut:],
            body[:-1] + b', "id": 99}',
            body[:-1] + b', "x": "\\ud800"}',
            body[:-1] + b', "x": %b}' % (b"9" * 5000),
            body[:-1] + b', "x": %b}' % (b"[" * 300 + b"]" * 300),
        ]
    )


# In the order in which they apply: the message is spoilt before it becomes bytes.
_SPOILERS = [
    *[_spoil_member] * 4,
    _spoil_id,
    _add_member,
    *[_spoil_header] * 2,
    _spoil_routing,
    _repeat_header,
    _spoil_verb,
    _spoil_body,
]
