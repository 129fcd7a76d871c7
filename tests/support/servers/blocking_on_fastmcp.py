"""The tools of blocking.py, on FastMCP."""

from blocking import WITHOUT_CONTEXT
from fastmcp import FastMCP

mcp = FastMCP("blocking", tools=WITHOUT_CONTEXT)
