"""Real clients get the result of a streaming call whose replica is killed twice, once in the middle of an event."""

import contextlib
import json
import random
import zlib

import pytest
import trustme

from mcp_replicas.verify.client.protocol import POST_HEADERS, Conversation
from tests.support.caller import LEGACY, MODERN, Caller
from tests.support.field_helpers import Client, crash, wait_for_successors
from tests.support.lasting import text_of
from tests.support.processes import eventually
from tests.support.stack import running_stack
from tests.transport.clients.drivers import HERE, printed, start

APP = f"{HERE / 'long_call_server.py'}:mcp"
# A driver, its mode, and the protocol that it must come to speak.
CLIENTS = [
    ("python_2", "auto", MODERN),
    ("python_2", "legacy", LEGACY),
    ("python_1", "", LEGACY),
    ("typescript_2", "auto", MODERN),
    ("typescript_2", "legacy", LEGACY),
    ("typescript_1", "", LEGACY),
]
OVER_HTTP_2 = ("http2", "", "h2")
BALLAST = random.Random(0).randbytes(1_500_000).hex()  # 3 MB, which nginx keeps in a file and not in memory


def certify(folder):
    """Returns the stack's settings, and the variables that make the clients trust it."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(folder / "tls.crt")
    certificate.private_key_pem.write_to_path(folder / "tls.key")
    trust = dict.fromkeys(("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"), str(folder / "ca.pem"))
    return {"tls_cert": folder / "tls.crt", "tls_key": folder / "tls.key"}, trust


def write_large_request(gate, file):
    conversation = Conversation()
    params = {"name": "flood", "arguments": gate.arguments | {"ballast": BALLAST}, "_meta": {"progressToken": "p"}}
    body = conversation.message("tools/call", params)
    file.write_text(json.dumps({"headers": POST_HEADERS | conversation.headers(body), "body": body}))


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_every_client_gets_its_result_through_two_kills(scheme, tmp_path, new_gate):
    """The clients run side by side. Each kill takes every replica, so each call loses both its owner and its leg."""
    tls, trust = certify(tmp_path) if scheme == "https" else ({}, {})
    gates = {client: new_gate() for client in ([*CLIENTS, OVER_HTTP_2] if tls else CLIENTS)}
    folders = {client: tmp_path / gate.arguments["gate"] for client, gate in gates.items()}
    if tls:
        write_large_request(gates[OVER_HTTP_2], folders[OVER_HTTP_2] / "request")
    processes = {}

    def have_all_noted(event):
        for client, process in processes.items():
            assert process.poll() is None, (client, process.communicate())
        return all(gate.count(event) for gate in gates.values())

    def kill_replicas_and_open(step):
        crash(stack, replicas := stack.inner.of("replica"))
        for gate in gates.values():
            gate.open(step)
        wait_for_successors(stack, replicas)

    with (
        running_stack(tmp_path, APP, "shared", replicas=2, workers=1, replica_timeout=4, **tls) as stack,
        contextlib.ExitStack() as running,
    ):
        url = stack.url.replace("http", scheme)
        for client, folder in folders.items():
            driver, mode, _ = client
            processes[client] = running.enter_context(start(driver, url, folder, mode, **trust))
            running.callback(processes[client].kill)
        eventually(lambda: have_all_noted("stuck"), seconds=60)
        kill_replicas_and_open(1)
        eventually(lambda: have_all_noted("progress:1001"), seconds=60)
        kill_replicas_and_open(2)
        results = {client: printed(process) for client, process in processes.items()}
        with Caller(url) as caller:
            counts = {client: text_of(caller.call("count_of", gate.arguments)) for client, gate in gates.items()}

    for client, gate in gates.items():
        checksum = zlib.crc32(BALLAST.encode() if client == OVER_HTTP_2 else b"")
        assert results[client] == {"protocol": client[2], "text": f"1 {checksum}"}, client
        assert (counts[client], gate.count("started")) == ("1", 3), client
        progress = [int(event.removeprefix("progress:")) for event in gate.events() if event.startswith("progress:")]
        assert progress == [*range(1, len(progress) - 1), 1001, 1002], client
        before_cut, *after_cuts = (folders[client] / "response").read_bytes().split(b"\nevent: cut\n\n")
        assert (len(after_cuts), before_cut[-1:]) == (1, b"x"), f"{client} was not cut inside a large message"
        print(client, f"was cut after {len(before_cut)} bytes, and had {len(progress)} progress events")


@pytest.mark.slow
def test_a_client_that_has_fallen_behind_loses_no_event_in_a_kill(tmp_path, new_gate):
    """The log must still have whatever the dead worker had not sent. How much that is varies, hence the many calls."""
    gates = [new_gate() for _ in range(10)]
    with (
        running_stack(tmp_path, APP, replicas=1, workers=1, replica_timeout=4) as stack,
        Client(stack.url, MODERN) as client,
    ):
        calls = [client.start("flood", gate.arguments) for gate in gates]
        for gate in gates:
            gate.wait_for("stuck")
        # This lets each leg go on, and now it takes as much at once as a log can hold.
        beginnings = [call.take(6) for call in calls]
        for gate in gates:
            gate.wait_for("stuck", 2)
        crash(stack, stack.inner.of("replica"))
        for gate in gates:
            gate.open()
        for beginning, call in zip(beginnings, calls, strict=True):
            *progress, _ = beginning + call.rest()
            assert progress == [*range(1, len(progress) - 1), 1001, 1002]
