"""MCP's Streamable HTTP transport, for a server that has many replicas.

`Endpoint` sorts what arrives at /mcp. Each JSON-RPC request becomes an `Exchange`, which hands it to the execution
package and writes the response. streams/ has the responses that stay open.

MCP has two *eras*. A *modern* client (2026-07-28) says who it is in each request. A *legacy* client (2025-11-25 and
older) says so once, in a handshake, and may then have a session.
"""
