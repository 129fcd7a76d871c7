"""Look-ups in one file of Python code: what is around a node, and where a variable is mentioned."""

import ast
from collections.abc import Iterator
from pathlib import Path

Function = ast.FunctionDef | ast.AsyncFunctionDef


class Module:
    """This is one parsed file of the user's code, which is never run. A file with a syntax error counts as empty.

    `nodes` are all the nodes of its tree, and `parent` gives the node around each. Scopes are functions and the module.
    """

    def __init__(self, file: Path, text: bytes) -> None:
        self.file = file
        self.name = file.parent.name if file.stem == "__init__" else file.stem
        try:
            self.tree = ast.parse(text)
        except SyntaxError:  # a `__main__.py` that cannot run serves nothing
            self.tree = ast.parse("")
        self.nodes = list(ast.walk(self.tree))
        self.parent = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}
        imports = [node for node in self.nodes if isinstance(node, ast.alias)]
        self._imported_as = {alias.asname: alias.name for alias in imports if alias.asname}
        self._locals = {(self.function_of(node), name) for node in self.nodes if (name := _bound_name(node))}
        for node in self.nodes:
            if isinstance(node, ast.Global | ast.Nonlocal):
                self._locals -= {(self.function_of(node), name) for name in node.names}

    def name_of(self, node: ast.AST) -> str:
        """The last part of a dotted name, as it was before any `import ... as`."""
        if isinstance(node, ast.Name):
            return self._imported_as.get(node.id, node.id)
        return node.attr if isinstance(node, ast.Attribute) else ""

    def imported_names(self) -> set[str]:
        """The dotted names of what may be modules. Relative ones have no leading dots."""
        names = set()
        for node in self.nodes:
            if isinstance(node, ast.ImportFrom) and node.module:
                names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
            elif isinstance(node, ast.Import | ast.ImportFrom):
                names |= {alias.name for alias in node.names}
        return names

    def function_of(self, node: ast.AST) -> Function | None:
        outer = self.parent.get(node)
        return outer if outer is None or isinstance(outer, Function) else self.function_of(outer)

    def functions_named(self, name: str) -> list[Function]:
        """Methods are left out."""
        named = [node for node in self.nodes if isinstance(node, Function) and node.name == name]
        return [function for function in named if not isinstance(self.parent[function], ast.ClassDef)]

    def results_of(self, function: Function) -> list[ast.expr]:
        returns = [node for node in ast.walk(function) if isinstance(node, ast.Return)]
        return [node.value for node in returns if node.value and self.function_of(node) is function]

    def is_parameter(self, variable: ast.Name) -> bool:
        function = self.scope_of(variable.id, variable)
        return function is not None and any(_bound_name(node) == variable.id for node in ast.walk(function.args))

    def scope_of(self, name: str, node: ast.AST) -> Function | None:
        """The function whose variable `name` is at `node`. None is the module."""
        function = self.function_of(node)
        return function if function is None or (function, name) in self._locals else self.scope_of(name, function)

    def mentions(self, name: str, scope: Function | None) -> Iterator[ast.expr]:
        for node in self.nodes:
            if isinstance(node, ast.Name) and node.id == name and self.scope_of(name, node) is scope:
                yield node

    def aliases_of(self, variable: ast.expr) -> list[ast.expr]:
        """Every mention of the same variable, or of the same attribute such as `self.app`."""
        if isinstance(variable, ast.Name):
            return list(self.mentions(variable.id, self.scope_of(variable.id, variable)))
        text = ast.unparse(variable)
        return [node for node in self.nodes if isinstance(node, ast.Attribute) and ast.unparse(node) == text]

    def value_given_to(self, mention: ast.AST) -> ast.expr | None:
        statement = self.parent[mention]
        is_assigned = isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value is not mention
        return getattr(statement, "value", None) if is_assigned else None

    def statement_of(self, node: ast.AST) -> ast.stmt:
        return node if isinstance(node, ast.stmt) else self.statement_of(self.parent[node])


def parameter_for(argument: ast.expr, call: ast.Call, function: Function) -> str:
    """The name under which `function` gets this argument of `call`. Empty if that is not certain."""
    if function.decorator_list or any(isinstance(other, ast.Starred) for other in call.args):
        return ""
    names = [parameter.arg for parameter in (*function.args.posonlyargs, *function.args.args)]
    given = dict(zip(call.args, names, strict=False))
    names += [parameter.arg for parameter in function.args.kwonlyargs]
    given |= {keyword.value: keyword.arg for keyword in call.keywords if keyword.arg and keyword.arg in names}
    return given.get(argument, "")


def _bound_name(node: ast.AST) -> str | None:
    match node:
        case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
            return name
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
            return name
    return None
