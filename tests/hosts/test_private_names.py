"""Each private thing that we touch in the SDK, FastMCP and OpenTelemetry. A failure here names what moved.

This file reads `sdk.py` without importing it, so that it still runs when that import fails.
"""

import ast
import inspect
from functools import cache
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import pytest

import mcp_replicas

PACKAGE = Path(mcp_replicas.__file__).parent

# For each function, the parameters that we pass by position.
IMPORTS = {
    "mcp.server._malformed.check_request_id": ["message", "raw"],
    "mcp.server._malformed.recover_request_id": ["raw"],
    "mcp.server._otel.OpenTelemetryMiddleware": [],
    "mcp.server._streamable_http_modern._is_handler_error": ["msg", "req", "route"],
    "mcp.server._streamable_http_modern._mcp_param_rejection": ["app", "request", "req", "verdict", "lifespan_state"],
    "mcp.server.subscriptions._honored_subset": ["requested"],
    "mcp.shared._otel.send_span": ["method", "params"],
}

ATTRIBUTES = {
    "MCPServer._lowlevel_server.middleware": lambda found: "OpenTelemetryMiddleware" in repr(found),
    "MCPServer._tool_manager.get_tool": lambda get: get("tool").fn is tool,
    "endpoint.session_manager._lifespan_state": lambda found: found is None,
    "ListenHandler._bus._listeners": lambda found: list(found.values()) == [print],
    "RequestStateBoundary._security.codec._ring": lambda found: len(found) == 1,
    "ServerRunner._on_request": lambda found: parameters_of(found) == ["self", "dctx", "method", "params"],
    "trace._TRACER_PROVIDER": lambda found: found is None,
    "FastMCP._state_storage": lambda found: found is None,
    "FastMCP._mcp_server.get_request_handler": lambda get: get("tools/call"),
    "FastMCP._local_provider._components": lambda found: found["tool:tool@"].fn is tool,
}


def tool() -> None:
    pass


def parameters_of(function):
    return list(inspect.signature(function).parameters)


@cache
def specimen(name):
    if name == "trace":
        return import_module("opentelemetry.trace")
    if name == "ServerRunner":
        return import_module("mcp.server.runner").ServerRunner
    if name == "FastMCP":
        server = import_module("fastmcp").FastMCP()
        server.tool(tool)
        return server
    server = import_module("mcp.server").MCPServer()
    server.add_tool(tool)
    if name == "endpoint":
        return server.streamable_http_app().routes[0].endpoint
    if name == "ListenHandler":
        subscriptions = import_module("mcp.server.subscriptions")
        (bus := subscriptions.InMemorySubscriptionBus()).subscribe(print)
        return subscriptions.ListenHandler(bus)
    if name == "RequestStateBoundary":
        return next(item for item in server.middleware if type(item).__name__ == name)
    return server


@pytest.mark.parametrize(("path", "parameters"), IMPORTS.items(), ids=list(IMPORTS))
def test_a_private_import_is_where_it_was(path, parameters):
    module, _, name = path.rpartition(".")
    try:
        found = getattr(import_module(module), name)
    except (ImportError, AttributeError):
        pytest.fail(f"{path} has moved")
    assert parameters_of(found)[: len(parameters)] == parameters, f"{path} has other parameters"


@pytest.mark.parametrize("path", ATTRIBUTES)
def test_a_private_attribute_is_what_it_was(path):
    owner, _, rest = path.partition(".")
    try:
        found = attrgetter(rest)(specimen(owner))
    except AttributeError as error:
        pytest.fail(f"{path} has moved: {error}")
    assert ATTRIBUTES[path](found), f"{path} has another meaning"


def test_light_connection_still_has_all_that_a_connection_has():
    """It skips `Connection.__init__`, so it would lack whatever an upgrade adds there."""
    facts = import_module("mcp_replicas.sessions.facts")
    stock = facts.Connection.from_envelope("2026-07-28", None, None)
    light = facts.LightConnection(facts.Facts("2026-07-28"), stock.outbound)
    assert [name for name in vars(stock) if name not in dir(light)] == []


@pytest.mark.parametrize(("name", "method"), [("MCPServer", "_handle_call_tool"), ("FastMCP", "_on_call_tool")])
def test_the_handler_of_tool_calls_looks_up_call_tool_on_the_server(name, method):
    """sdk_errors.py patches that attribute. test_uncaught_outcomes.py checks what comes out."""
    assert "await self.call_tool(" in inspect.getsource(getattr(specimen(name), method))


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def test_the_lists_above_are_complete():
    imported, attributes = set(), set()
    for file in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == 0:
                paths = (f"{node.module}.{alias.name}" for alias in node.names)
                imported.update(path for path in paths if any(map(is_private, path.split("."))))
            elif isinstance(node, ast.Attribute) and is_private(node.attr) and ast.unparse(node.value) != "self":
                attributes.update([node.attr] if file.name.startswith("sdk") else [])
    assert imported == set(IMPORTS)
    assert attributes == {name for path in ATTRIBUTES for name in path.split(".") if is_private(name)}
