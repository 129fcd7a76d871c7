"""A FastMCP server, unchanged, on several replicas."""

import pytest

from tests.support.caller import LEGACY, MODERN, Caller, answer, messages
from tests.support.rig import SERVERS, bearer, behind_nginx, idempotency_key, session, stamp, together, unique

PROFILES = ["stateless", "sticky", "shared", "naive"]


@pytest.fixture(scope="module")
def urls(folder, redis):
    def replica(profile, attribute="mcp"):
        return behind_nginx(folder, redis.url, f"{SERVERS}/on_fastmcp.py:{attribute}", profile=profile, name="fastmcp")

    replicas = {profile: replica(profile) for profile in PROFILES}
    replicas |= {"also shared": replica("shared"), "guarded": replica("shared", "guarded")}
    with together(*replicas.values()):
        yield {name: replica.url for name, replica in replicas.items()}


@pytest.fixture
def client(urls):
    with session(urls["shared"]) as client:
        yield client


def swap(caller, value, **options):
    before, after = caller.value("swap", {"value": value}, **options)
    assert after == value
    return before


def test_a_sessions_state_follows_it_across_replicas_and_dies_with_it(urls, client, redis):
    assert swap(client, "first") is None
    assert swap(client, "second", url=urls["also shared"]) == "first"
    assert swap(client, "third") == "second"
    client.send("DELETE")
    assert not redis.client.keys(f"*{client.session}*")


def test_a_tool_has_its_lifespan_its_request_and_what_middleware_kept_at_the_handshake(urls, client):
    assert client.value("surroundings", url=urls["also shared"], headers={"x-note": "hi"}) == ["open", "hi", True]


@pytest.mark.parametrize("profile", PROFILES)
def test_two_callers_never_see_each_others_state(urls, profile):
    url, has_sessions = urls[profile], profile in ("sticky", "shared")
    with session(url) as ann, session(url) as bob, Caller(url) as modern:
        assert [swap(caller, unique()) for caller in (bob, modern, modern)] == [None] * 3
        # Where the server gives no session id, one that callers make up must not join them.
        same_id = {"mcp-session-id": ann.session or "made-up"}
        assert swap(ann, "ann's", headers=same_id) is None
        for stranger in (modern,) if has_sessions else (modern, bob):
            assert swap(stranger, "a stranger's", headers=same_id) is None
        assert swap(ann, "again", headers=same_id) == ("ann's" if has_sessions else None)


def test_state_without_a_session_does_not_stay_in_redis(urls, redis):
    with Caller(urls["stateless"]) as modern:
        swap(modern, "passing")
    lifetimes = [redis.client.ttl(key) for key in redis.client.keys("mcpr1:{fastmcp}:store:*:value")]
    assert lifetimes
    assert all(0 < seconds <= 900 for seconds in lifetimes)


@pytest.mark.parametrize(("tool", "runs"), [("ordinary", 1), ("replayable", 2), ("read_only", 2)])
def test_a_resent_call_counts_once(urls, name, trail, tool, runs):
    arguments = {"name": name, "marks": trail.path}
    with Caller(urls["shared"]) as caller:
        for headers, replica in zip(stamp(), ("shared", "also shared"), strict=True):
            assert caller.value(tool, arguments, headers=headers, url=urls[replica]) == 1
    assert trail.marks == runs


def test_the_answer_to_an_elicitation_may_land_on_another_replica(urls, client):
    with client.open("POST", client.message("tools/call", {"name": "ask"})) as stream:
        heard = messages(stream)
        reply = {"jsonrpc": "2.0", "id": next(heard)["id"], "result": {"action": "accept", "content": {"value": "Ann"}}}
        assert client.post(reply, url=urls["also shared"]).status_code == 202
        assert next(heard)["result"]["structuredContent"] == {"result": "Ann"}


def test_progress_and_logs_arrive_at_the_level_set_on_another_replica(urls, client):
    client.request("logging/setLevel", {"level": "warning"}, url=urls["also shared"])
    progress, log, result = messages(client.request("tools/call", {"name": "chatter", "_meta": {"progressToken": 1}}))
    assert (progress["params"]["progress"], log["params"]["data"]["msg"]) == (1, "loud")
    assert not result["result"]["isError"]


def test_a_tool_hidden_from_one_session_is_announced_and_hidden_on_every_replica(urls, client):
    def tools(caller):
        return {
            tool["name"] for tool in answer(caller.request("tools/list", url=urls["also shared"]))["result"]["tools"]
        }

    heard = list(messages(client.request("tools/call", {"name": "hide_chatter"})))
    assert heard[0]["method"] == "notifications/tools/list_changed"
    with session(urls["shared"]) as stranger:
        assert tools(stranger) - tools(client) == {"chatter"}


@pytest.mark.parametrize("version", [MODERN, LEGACY])
@pytest.mark.parametrize("headers", [{}, bearer("nobody")])
def test_its_own_auth_answers_401(urls, version, headers):
    with Caller(urls["guarded"], version, headers) as caller:
        assert caller.request("tools/list").status_code == 401
        assert caller.send("GET").status_code == 401


def test_sessions_keys_and_user_state_belong_to_its_own_principals(urls, redis):
    def swap_for_user(user, value, **headers):
        with Caller(urls["guarded"], headers=bearer(user) | headers) as caller:
            return caller.value("swap_for_user", {"value": value})[0]

    assert [swap_for_user(user, f"{user}'s", **idempotency_key("1")) for user in ("ann", "bob")] == [None, None]
    assert [swap_for_user(user, "next") for user in ("ann", "bob")] == ["ann's", "bob's"]
    assert sum(b'"next"' in redis.client.get(key) for key in redis.client.keys("mcpr1:{fastmcp}:store:*")) == 2
    with session(urls["guarded"], bearer("ann")) as ann:
        assert ann.request("ping", headers=bearer("bob")).status_code == 404
