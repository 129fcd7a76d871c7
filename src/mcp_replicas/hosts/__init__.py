"""Runs a server that was written for the SDK or FastMCP."""
