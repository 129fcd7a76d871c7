"""One call of long_call_server.py, as both Python clients make it."""

import asyncio
from pathlib import Path

from tests.transport.clients.conversation import Conversation

PAUSE_AFTER_BYTES = 2**16


class LongCall(Conversation):
    """This stops reading inside the first large event, until the gate's step 1 opens.

    It copies the bytes of the call's response into the gate's folder, and notes there each progress that it is given.
    """

    def __init__(self, gate):
        super().__init__(seat=0)
        self.gate = Path(gate)

    async def on_response(self, response):
        await super().on_response(response)
        if b'"flood"' in response.request.content:
            read = response.aiter_bytes
            response.aiter_bytes = lambda *arguments, **options: self.record(read(*arguments, **options))

    async def record(self, chunks):
        with (self.gate / "response").open("ab", buffering=0) as copy:
            async for chunk in chunks:
                copy.write(chunk)
                while copy.tell() > PAUSE_AFTER_BYTES and not (self.gate / "1").exists():
                    await asyncio.sleep(0.02)
                yield chunk

    async def on_progress(self, progress, total, message):
        with (self.gate / "events").open("a") as events:
            print(f"progress:{progress:.0f}", file=events)

    async def hold(self, client):
        await self.call(client, "flood", {"gate": str(self.gate)}, progress_callback=self.on_progress)


async def result_of_long_call(session, gate):
    await session(call := LongCall(gate))
    return {"protocol": call.transcript["protocol"], "text": call.transcript["results"][0]["content"][0]["text"]}
