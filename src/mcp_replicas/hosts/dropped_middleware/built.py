"""Finds checks around the HTTP apps that the user's modules have built, even those that a library added."""

import gc
from collections.abc import Iterator
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.applications import Starlette
from starlette.routing import BaseRoute, Router

from .source import NOT_CHECKS

# FastMCP has a class of the same name as the SDK's.
_ENDPOINT = "StreamableHTTPASGIApp"
# What the SDK and FastMCP put around their own endpoint. The auth middleware that goes with it is judged instead.
_PLAIN_LAYERS = {"RequireAuthMiddleware", *NOT_CHECKS}


def find(modules: list[ModuleType], served: Starlette) -> list[str]:
    """Describes each layer between a global of `modules` and a stock endpoint that `served` does not have."""
    kept = _PLAIN_LAYERS | {_name_of(middleware.cls) for middleware in served.user_middleware}
    findings = []
    for module in modules:
        for name, value in list(vars(module).items()):
            if _may_be_app(value):
                layers = {layer for path in _paths_to_endpoints(value, set()) for layer in path}
                findings += [f"`{name}` in {module.__file__} has {layer}" for layer in sorted(layers - kept)]
    return findings


def _paths_to_endpoints(app: object, seen: set[int]) -> Iterator[list[str]]:
    """For each stock endpoint inside `app`, the names of the layers on the way to it."""
    if _is_endpoint(app):
        yield []
    elif id(app) not in seen:
        seen.add(id(app))
        for inner in _apps_inside(app):
            for path in _paths_to_endpoints(inner, seen):
                yield [*_layers_of(app), *path]


def _is_endpoint(app: object) -> bool:
    if type(app) is MethodType:
        return isinstance(app.__self__, StreamableHTTPSessionManager) and app.__name__ == "handle_request"
    return type(app).__name__ == _ENDPOINT


def _apps_inside(app: Any) -> list[object]:
    if issubclass(type(app), Starlette):
        return [app.router]
    if issubclass(type(app), Router):
        return [*app.routes]
    if issubclass(type(app), BaseRoute):
        return [getattr(app, "app", None)]
    if type(app) is MethodType and app.__name__ != "__call__":
        return []  # such as `lifespan = app.lifespan`
    # A wrapper keeps its app in an attribute or a closure. Asking the collector runs none of the object's code.
    held = list(app.__closure__ or ()) if type(app) is FunctionType else gc.get_referents(app)
    held += gc.get_referents(*(value for value in held if type(value) in (dict, tuple, CellType)))
    return [value for value in held if _may_be_app(value)]


def _may_be_app(value: object) -> bool:
    return callable(value) and not issubclass(type(value), type | BuiltinFunctionType)


def _layers_of(app: Any) -> list[str]:
    if issubclass(type(app), Starlette):
        return [_name_of(middleware.cls) for middleware in app.user_middleware]
    if issubclass(type(app), Router | BaseRoute):
        return ["dependencies"] if getattr(app, "dependencies", None) else []  # FastAPI's
    return [_name_of(app if type(app) is FunctionType else type(app))]


def _name_of(layer: object) -> str:
    return getattr(layer, "__name__", type(layer).__name__)
