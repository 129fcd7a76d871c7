"""Every kind of message in a session counts against the rate limit, but the answer that a request waits for."""

import pytest

from tests.support.field_helpers import in_profiles

LIMIT = 6
SETTINGS = {"rate_limit": LIMIT}

pytestmark = [in_profiles("sticky", "shared"), pytest.mark.slow]


def statuses(send):
    return {send().status_code for _ in range(2 * LIMIT)}


def test_unasked_answers_are_limited_and_an_awaited_one_still_gets_through(replicas, profile, connect):
    client = connect("ada")
    call = client.start("ask", {"method": "roots/list"})
    question = next(call)
    assert statuses(client.ping) == {200, 429}
    assert statuses(lambda: client.reply(question | {"id": question["id"] + "0"})) == {202, 429}
    assert client.reply(question, url=replicas.urls(profile)[1]).status_code == 202
    assert call.rest() == [{"result": "Ada"}]


def test_answers_in_no_session_are_limited(connect):
    client, message = connect("bob", initialize=False), {"jsonrpc": "2.0", "id": 1, "result": {}}
    assert statuses(lambda: client.post(message, headers={"mcp-session-id": "0" * 32})) == {404, 429}


def test_deletes_are_limited(connect):
    client = connect("cy")
    assert statuses(lambda: client.send("DELETE")) == {200, 404, 429}
