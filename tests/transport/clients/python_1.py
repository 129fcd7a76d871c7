"""Drive the Python client 1.x, in a venv that has it: `python -m tests.transport.clients.python_1 URL TASK`."""

import sys

import httpx
from mcp import ClientSession
from mcp.client.streamable_http import streamable_http_client

from tests.transport.clients.conversation import READ_SECONDS
from tests.transport.clients.drive import drive


async def session(talk):
    async with (
        httpx.AsyncClient(timeout=READ_SECONDS, event_hooks={"response": [talk.on_response]}) as http,
        streamable_http_client(sys.argv[1], http_client=http) as (read, write, _),
        ClientSession(read, write, elicitation_callback=talk.on_question, message_handler=talk.on_message) as client,
    ):
        talk.transcript["protocol"] = (await client.initialize()).protocolVersion
        await client.subscribe_resource(talk.uri)
        await talk.stream_open.wait()
        await talk.hold(client)


drive(session)
