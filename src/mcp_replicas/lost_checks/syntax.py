"""Questions about one file of Python code: what is around a node, and where a variable is mentioned."""

import ast
from collections.abc import Iterator
from pathlib import Path

_Function = ast.FunctionDef | ast.AsyncFunctionDef


class Module:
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

    def function_of(self, node: ast.AST) -> _Function | None:
        outer = self.parent.get(node)
        return outer if outer is None or isinstance(outer, _Function) else self.function_of(outer)

    def scope_of(self, name: str, node: ast.AST) -> _Function | None:
        """The function whose variable `name` is at `node`. None is the module."""
        function = self.function_of(node)
        return function if function is None or (function, name) in self._locals else self.scope_of(name, function)

    def mentions(self, name: str, scope: _Function | None) -> Iterator[ast.expr]:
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


def _bound_name(node: ast.AST) -> str | None:
    match node:
        case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
            return name
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
            return name
    return None
