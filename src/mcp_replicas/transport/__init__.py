"""MCP's Streamable HTTP transport, for a server that has many replicas.

The path of a request
    stamp               reads nginx's header, which tells a retry or a leg from a new call
    endpoint            sorts what arrives at /mcp
    admission           quotas, the rate limit, and shutting down
    exchange            one JSON-RPC request, from its admission to its response
    channel             what its handler sends to the client meanwhile
    streams/            how that reaches the client, and the other responses that stay open
    modern              the checks of a modern request

Sessions
    session_manager     finds a request's session, and passes on what happens to it elsewhere
    lifecycle           the requests that begin or change one
    server_requests     requests from the server to the client, such as an elicitation
    cancellations       matches a cancellation to its call

Plumbing: request, response, jsonrpc and timers.

MCP has two *eras*. A *modern* client (2026-07-28) says who it is in each request. A *legacy* client (2025-11-25 and
older) says so once, in a handshake, and may then have a session.
"""
