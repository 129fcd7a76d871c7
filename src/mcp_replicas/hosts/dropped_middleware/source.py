"""Finds checks around an MCP app by reading the user's code, since an import runs no factory and no `main()`.

It starts at each call that builds an app, and follows the app through variables, lists, returns and parent apps.
A use that is not known to be plain is a finding. Things are known by their names, and branches are not evaluated.
"""

import ast
from pathlib import Path

from .syntax import Function, Module, parameter_for

BUILDERS = frozenset(
    {
        *("http_app", "streamable_http_app", "sse_app", "create_streamable_http_app", "create_sse_app"),
        *("StreamableHTTPSessionManager", "StreamableHTTPASGIApp"),
    }
)
# None of these asks who is calling. The replica checks Host and Origin, and answers for CORS, itself.
NOT_CHECKS = frozenset(
    {"CORSMiddleware", "GZipMiddleware", "ProxyHeadersMiddleware", "TrustedHostMiddleware", "HostOriginGuardMiddleware"}
)

# Calls whose result contains the app that they are given, and methods that put it into their own object.
_PARENTS = {"Starlette", "FastAPI", "Router", "APIRouter", "Mount", "Host", "Route", "StreamableHTTPASGIApp"}
_COPIES = {"list", "tuple"}
_ADDS_TO_LIST = {"append", "extend", "insert"}
_MOUNTS = {"mount", "host", "add_route", "include_router", *_ADDS_TO_LIST}
_LOGS = {"print", "debug", "info", "warning", "error"}
# Calls that leave an app as it is, such as those of uvicorn, hypercorn and the test clients.
_PLAIN_USES = {
    *("run", "serve", "Config", "TestClient", "ASGITransport", "lifespan", "lifespan_context"),
    *("from_fastapi", "len", "isinstance", *_LOGS),
}
_POSITION_OF_MIDDLEWARE = {"http_app": 1, "Starlette": 2}
_RUNS = {"run", "run_async", "run_http_async"}
_MANAGERS_APP = ("session_manager", "handle_request")
_CHECK_OPTIONS = {"middleware", "dependencies", "auth", "token_verifier", "auth_server_provider"}
_ADDS_MIDDLEWARE = {"add_middleware", "middleware", "user_middleware"}
_PARTS_OF_AN_APP = {"router", "routes", "handle_request"}
_CONTAINERS = (ast.List, ast.Tuple, ast.Dict, ast.Starred, ast.Await, ast.IfExp, ast.BoolOp, ast.BinOp)


def find(files: list[Path], builders: frozenset[str]) -> list[str]:
    """Describes each place in `files` that puts something around an app that one of `builders` made."""
    texts = {file: file.read_bytes() for file in files}
    words = [word.encode() for word in (*builders, "handle_request", "middleware")]
    if not any(word in text for word in words for text in texts.values()):
        return []
    return _Search([Module(file, text) for file, text in texts.items()], builders).run()


class _Search:
    """A search follows every app that a builder makes through the given modules, and collects the findings.

    It visits each expression once, so it ends even where the code is recursive. `run` returns the findings in order
    of file and line.
    """

    def __init__(self, modules: list[Module], builders: frozenset[str]) -> None:
        self._modules = modules
        self._builders = builders
        self._followed: set[ast.AST] = set()
        self._findings: set[tuple[Path, int, str]] = set()

    def run(self) -> list[str]:
        for module in self._modules:
            for node in module.nodes:
                if isinstance(node, ast.Attribute) and (module.name_of(node.value), node.attr) == _MANAGERS_APP:
                    self._follow(module, node)
                elif isinstance(node, ast.Call) and not _is_in_override(module, node):
                    if module.name_of(node.func) in self._builders and not _is_users_own(module, node.func):
                        self._follow(module, node)
                    elif module.name_of(node.func) in _RUNS and not _is_in_handler(module, node):
                        self._judge_options(module, node, {"middleware"})
        return [f"{what} at {file}:{line}" for file, line, what in sorted(self._findings)]

    def _report(self, module: Module, node: ast.expr, what: str) -> None:
        self._findings.add((module.file, node.lineno, what))

    def _follow(self, module: Module, app: ast.expr) -> None:
        """`app` is an expression whose value is an MCP app, or has one inside. Judges how it is made and used."""
        if app in self._followed:
            return
        self._followed.add(app)
        if isinstance(app, ast.Call) and module.name_of(app.func) in self._builders | _PARENTS:
            self._judge_options(module, app, _CHECK_OPTIONS)
        if isinstance(app, ast.Call):
            self._follow_into_factory(module, app)
        use = module.parent[app]
        if isinstance(use, ast.keyword):
            use = module.parent[use]
        match use:
            case ast.Assign(targets=[*targets], value=value) if value is app:
                for target in targets:
                    self._follow_variable(module, target)
            case ast.AnnAssign() | ast.NamedExpr() | ast.AugAssign() if use.value is app:
                self._follow_variable(module, use.target)
            case ast.Return() if function := module.function_of(use):
                self._follow_out_of_factory(function.name)
            case ast.Attribute(attr=name) if name in _ADDS_MIDDLEWARE:
                call = module.parent[use]
                added = call.args[0] if isinstance(call, ast.Call) and call.args else None
                if added is None or not _is_no_check(module, added):
                    self._report(module, use, f"`{name}({module.name_of(added) if added else ''})`")
            case ast.Attribute(attr=name) if name in _PARTS_OF_AN_APP:
                self._follow(module, use)
            case ast.Call() if use.func is app:
                self._follow_caller(module, use)
            case ast.Call():
                self._follow_argument(module, use, app)
            case ast.expr() if isinstance(use, _CONTAINERS):
                self._follow(module, use)

    def _follow_variable(self, module: Module, variable: ast.expr) -> None:
        for mention in module.aliases_of(variable):
            # What else it is given matters too: `parent = FastAPI(...)`, before `parent.mount(...)`.
            self._follow(module, module.value_given_to(mention) or mention)
        if isinstance(variable, ast.Name) and module.scope_of(variable.id, variable) is None:
            self._follow_imports(module, variable.id)
            self._follow_back_to_definition(module, variable)

    def _follow_imports(self, home: Module, name: str) -> None:
        for module in self._modules:
            for node in module.nodes:
                if isinstance(node, ast.Attribute) and (module.name_of(node.value), node.attr) == (home.name, name):
                    self._follow(module, node)
                elif isinstance(node, ast.ImportFrom) and (node.module or home.name).split(".")[-1] == home.name:
                    for local in (alias.asname or name for alias in node.names if alias.name == name):
                        for mention in module.mentions(local, module.scope_of(local, node)):
                            self._follow(module, mention)

    def _follow_back_to_definition(self, importer: Module, variable: ast.Name) -> None:
        name = importer.name_of(variable)
        for node in importer.nodes:
            if isinstance(node, ast.ImportFrom) and any(alias.name == name for alias in node.names):
                for home in self._modules:
                    if home.name == (node.module or home.name).split(".")[-1]:
                        for mention in home.mentions(name, None):
                            self._follow(home, home.value_given_to(mention) or mention)

    def _definitions_of(self, caller: Module, call: ast.Call) -> list[tuple[Module, Function]]:
        """The user's functions that have the name of the one called."""
        name = caller.name_of(call.func) if isinstance(call.func, ast.Name) else ""
        return [(module, function) for module in self._modules for function in module.functions_named(name)]

    def _follow_into_factory(self, caller: Module, call: ast.Call) -> None:
        for module, function in self._definitions_of(caller, call):
            for result in module.results_of(function):
                self._follow(module, result)

    def _follow_out_of_factory(self, name: str) -> None:
        for module in self._modules:
            for node in module.nodes:
                if (
                    isinstance(node, ast.Call)
                    and module.name_of(node.func) == name
                    and not _is_in_override(module, node)
                ):
                    self._follow(module, node)

    def _follow_argument(self, module: Module, call: ast.Call, app: ast.expr) -> None:
        name = module.name_of(call.func)
        helpers = [
            (home, helper, parameter_for(app, call, helper)) for home, helper in self._definitions_of(module, call)
        ]
        if name in _PARENTS | _COPIES | NOT_CHECKS:
            self._follow(module, call)
        elif name in _MOUNTS and isinstance(call.func, ast.Attribute):
            self._judge_options(module, call, _CHECK_OPTIONS)
            parent = call.func.value
            while isinstance(parent, ast.Attribute) and parent.attr in _PARTS_OF_AN_APP:
                parent = parent.value
            self._follow_variable(module, parent)
        elif helpers and all(parameter for _, _, parameter in helpers):
            for home, helper, parameter in helpers:
                for mention in home.mentions(parameter, helper):
                    self._follow(home, mention)
        elif helpers or name not in _PLAIN_USES:
            self._report(module, call, f"`{name or ast.unparse(call.func)}(...)` around the app")

    def _follow_caller(self, module: Module, call: ast.Call) -> None:
        """A function that only hands its request on is the same app. One that does more is middleware."""
        function = module.function_of(call)
        if function is None:
            return
        body = function.body[1:] if ast.get_docstring(function) else function.body
        body = [statement for statement in body if not _only_logs(module, statement)]
        code = "\n".join(map(ast.unparse, body)).removeprefix("return ").removeprefix("await ")
        only_hands_on = code == ast.unparse(call) and isinstance(call.func, ast.Name | ast.Attribute)
        if not only_hands_on or function.decorator_list or function.name == "__call__":
            self._report(module, call, f"the code of `{function.name}` around the app")
            return
        for mention in module.mentions(function.name, module.function_of(function)):
            self._follow(module, mention)

    def _judge_options(self, module: Module, call: ast.Call, checks: set[str]) -> None:
        name = module.name_of(call.func)
        options = {keyword.arg: keyword.value for keyword in call.keywords}
        if name in _POSITION_OF_MIDDLEWARE and len(call.args) > _POSITION_OF_MIDDLEWARE[name]:
            options["middleware"] = call.args[_POSITION_OF_MIDDLEWARE[name]]
        found = {option for option in checks if option in options and not _is_no_check(module, options[option])}
        if None in options:
            found |= checks & _keys_of(module, options[None])
        for option in found:
            self._report(module, call, f"`{name}({option}=...)`")


def _keys_of(module: Module, options: ast.expr) -> set[str | None]:
    """The keys that `**options` may have: the strings and keywords in it, and in other statements that mention it."""
    places = [module.statement_of(mention) for mention in module.aliases_of(options) if mention is not options]
    keys: set[str | None] = set()
    for node in (node for place in (options, *places) for node in ast.walk(place)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            keys.add(node.value)
        elif isinstance(node, ast.keyword):
            keys.add(node.arg)
    return keys


def _is_no_check(module: Module, value: ast.expr, seen: frozenset[ast.expr] = frozenset()) -> bool:
    """Whether this middleware, or list of it, is nothing or only what is known to refuse nobody."""
    if value in seen or module.name_of(value) in NOT_CHECKS:
        return True
    parts = _parts_of(module, value)
    return parts is not None and all(_is_no_check(module, part, seen | {value}) for part in parts)


def _parts_of(module: Module, value: ast.expr) -> list[ast.expr] | None:
    """All that this middleware, or list of it, may be made of. None if the code does not show that."""
    match value:
        case ast.Constant(value=None):
            return []
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return items
        case ast.IfExp(body=one, orelse=other) | ast.BinOp(left=one, right=other):
            return [one, other]
        case ast.Call(func=function, args=[first, *_]) if module.name_of(function) == "Middleware":
            return [first]
        case ast.Call(func=ast.Name(id=name)) if functions := module.functions_named(name):
            return [result for function in functions for result in module.results_of(function)]
        case ast.Name() if not module.is_parameter(value):
            return _values_put_into(module, value)
    return None


def _values_put_into(module: Module, variable: ast.Name) -> list[ast.expr] | None:
    """None if the variable gets its value elsewhere, or is used in a way that could add more."""
    assigned: list[ast.expr] = []
    added: list[ast.expr] = []
    for mention in module.aliases_of(variable):
        use = module.parent[mention]
        if value := module.value_given_to(mention):
            assigned.append(value)
        elif module.name_of(use) in _ADDS_TO_LIST and isinstance(call := module.parent[use], ast.Call):
            added += call.args[-1:]
        elif mention is not variable and not (isinstance(use, ast.keyword) and use.arg == "middleware"):
            return None
    return assigned + added if assigned else None


def _only_logs(module: Module, statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(value=ast.Call(func=function)):
            return module.name_of(function) in _LOGS
    return False


def _is_in_handler(module: Module, node: ast.AST) -> bool:
    """A tool does not start the server, but it may call an agent's `run(middleware=...)`."""
    function = module.function_of(node)
    decorators = function.decorator_list if function else []
    names = {module.name_of(one.func if isinstance(one, ast.Call) else one) for one in decorators}
    return not names.isdisjoint({"tool", "resource", "prompt"})


def _is_in_override(module: Module, node: ast.AST) -> bool:
    """The replica calls the server's own method to build the app, so all that an override adds is in force."""
    function = module.function_of(node)
    return (
        function is not None
        and function.name in ("http_app", "streamable_http_app")
        and isinstance(module.parent[function], ast.ClassDef)
    )


def _is_users_own(module: Module, function: ast.expr) -> bool:
    """`create_app` is also the usual name of a factory."""
    if module.name_of(function) != "create_app":
        return False
    if isinstance(function, ast.Attribute):
        return module.name_of(function.value) != "mcp_replicas"
    ours = [node for node in module.nodes if isinstance(node, ast.ImportFrom) and node.module == "mcp_replicas"]
    return not any(alias.name == "create_app" for node in ours for alias in node.names)
