"""The second argument of a Python driver is a number of sessions to hold, or the gate of one long call."""

import asyncio
import json
import sys

from tests.transport.clients.conversation import transcripts
from tests.transport.clients.long_call import result_of_long_call


def drive(session):
    task = sys.argv[2]
    work = transcripts(session, int(task)) if task.isdigit() else result_of_long_call(session, task)
    print(json.dumps(asyncio.run(work)))
