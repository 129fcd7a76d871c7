"""The benchmark: mcp-replicas and its peers in turn, each behind the same nginx and Redis."""

from .run import main

__all__ = ["main"]
