"""Drive the Python client 2.x, in either mode."""

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client


async def session(url, mode, talk):
    async with (
        httpx2.AsyncClient(event_hooks={"response": [talk.on_response]}) as http,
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
