"""What the tests of servers/lasting.py share."""

import os
import signal
from pathlib import Path

APP = f"{Path(__file__).with_name('servers') / 'lasting.py'}:mcp"


def pids(gate):
    """Of the worker of each run, in order."""
    return [int(event.removeprefix("pid:")) for event in gate.events() if event.startswith("pid:")]


def kill_owner(gate, run=1):
    """Waits for that run of the call, and kills its worker."""
    gate.wait_for("started", run)
    os.kill(pids(gate)[run - 1], signal.SIGKILL)


def begin(client, tool, arguments, id=None, **options):
    """A response whose head has come, to a call that asks for no progress."""
    message = client.message("tools/call", {"name": tool, "arguments": arguments}, id)
    return client.keep_open("POST", message, **options)


def text_of(message):
    assert "result" in message, message
    return message["result"]["content"][0]["text"]
