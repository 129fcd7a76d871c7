"""Imports run one way."""

import ast
import subprocess
import sys

from tests.support.docs import ROOT

PACKAGE = ROOT / "src/mcp_replicas"
LOWEST_FIRST = ["link", "calls", "state", "sessions", "transport", "app", "serve", "cli"]


def imported_parts(file):
    depth = len(file.relative_to(PACKAGE).parts)
    for node in ast.parse(file.read_text()).body:
        if isinstance(node, ast.ImportFrom) and node.level == depth:
            yield from [node.module.partition(".")[0]] if node.module else (alias.name for alias in node.names)


def test_no_layer_imports_one_above_it():
    for rank, layer in enumerate(LOWEST_FIRST[:-1]):
        files = [*PACKAGE.glob(f"{layer}/*.py"), *PACKAGE.glob(f"{layer}.py")]
        assert files
        for file in files:
            assert not {*imported_parts(file)} & {*LOWEST_FIRST[rank + 1 :], "stack", "check"}, file


def modules_after(code):
    printed = subprocess.check_output([sys.executable, "-c", f"import sys; {code}; print(*sys.modules)"], text=True)
    return set(printed.split())


def test_a_replica_loads_no_stack_tool_and_the_command_does_not_load_the_sdk():
    assert not modules_after("import mcp_replicas.app") & {"mcp_replicas.cli", "mcp_replicas.stack", "locust"}
    assert not modules_after("import mcp_replicas.cli") & {"mcp", "pydantic"}
