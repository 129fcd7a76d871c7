"""Drive the Python client 2.x, in either mode: `python -m tests.transport.clients.python_2 URL TASK auto|legacy`."""

import sys
from functools import partial

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from tests.transport.clients.conversation import READ_SECONDS
from tests.transport.clients.drive import drive


async def session(url, mode, talk):
    async with (
        httpx2.AsyncClient(timeout=READ_SECONDS, event_hooks={"response": [talk.on_response]}) as http,
        Client(
            streamable_http_client(url, http_client=http),
            mode=mode,
            elicitation_callback=talk.on_question,
            message_handler=talk.on_message,
        ) as client,
    ):
        talk.transcript["protocol"] = client.protocol_version
        if mode == "legacy":
            await client.subscribe_resource(talk.uri)
            await talk.stream_open.wait()
            await talk.hold(client)
        else:
            async with client.listen(
                tools_list_changed=True,
                prompts_list_changed=True,
                resources_list_changed=True,
                resource_subscriptions=[talk.uri],
            ):
                await talk.hold(client)


if __name__ == "__main__":
    drive(partial(session, sys.argv[1], sys.argv[3]))
