"""Format 1, as literal bytes. Replicas of two releases share one Redis in a rollout, so a change needs a new number."""

import hashlib
import json
import time
import uuid

from tests.support.caller import LEGACY, Caller
from tests.support.rig import run, session, stamp, step, steps
from tests.transport.generated_requests import HANDSHAKE

PREFIX = "mcpr1:{default}:"


def test_values_are_read_and_written_as_format_1(redis, caller, name):
    counter, value = f"{PREFIX}counter:{name}", f"{PREFIX}store:36:{name}:a:b"
    redis.client.mset({counter: "41", value: '[{"é":null},1.5]'})
    assert run(caller, step("add", name), step("append", name, "a:b", True)) == [42, [{"é": None}, 1.5, True]]
    assert redis.client.mget(counter, value) == [b"42", '[{"é":null},1.5,true]'.encode()]


def test_a_format_1_session_is_read_back_whole(redis, pair):
    id = uuid.uuid4().hex
    record = {
        "owner": "",
        "handshake": json.dumps([LEGACY, HANDSHAKE]),
        "counter:steps": "6",
        "store:4:cart:kept": '"yes"',
        "expiry:store:4:cart:kept": int(time.time() + 3600) * 1000,
        "store:4:cart:expired": '"no"',
        "expiry:store:4:cart:expired": 1,
    }
    redis.client.hset(f"{PREFIX}session:{id}", mapping=record)
    with Caller(pair[0].url, LEGACY, {"mcp-session-id": id}) as client:
        reads = [step("get", "cart", key, scope="session") for key in ("kept", "expired")]
        assert run(client, step("add", "steps", scope="session"), *reads) == [7, "yes", None]


def test_format_1_records_of_writes_are_honoured(redis, caller, name):
    id = uuid.uuid4().hex

    def sha1(value):
        return hashlib.sha1(value).hexdigest()

    record = {
        f"1 counter:{name}": "add 5=12",
        f"1 store:36:{name}:k": f"set {sha1(b'1')}=",
        f"2 store:36:{name}:k": f"update={sha1(b'[2]')}[2]",
        f"3 store:36:{name}:k": "delete=1",
    }
    redis.client.hset(f"{PREFIX}call:{id}", mapping=record)
    writes = step("add", name, 5), step("set", name, "k", 1), step("append", name, "k", 2), step("delete", name, "k")
    assert run(caller, *writes, headers=stamp(request_id=id)[1]) == [12, None, [2], True]
    assert not redis.client.keys(f"*{name}*")


def test_a_format_1_record_of_a_result_is_honoured(redis, caller):
    id = uuid.uuid4().hex
    record = {"owner": "0123456789abcdef.0", "args": "", "lease": 0, "result": '200"result":{"content":[]}'}
    redis.client.hset(f"{PREFIX}call:{id}", mapping=record)
    assert caller.call("ordinary", steps(), headers=stamp(request_id=id)[1])["result"] == {"content": []}


def test_a_call_leaves_only_its_values_for_ever(redis, pair, name):
    before = set(redis.client.keys())
    with session(pair[0].url) as client:
        writes = step("add", name), step("append", name, "k", "x" * 100), step("add", name, scope="session")
        for tool in ("ordinary", "replayable"):
            run(client, *writes, tool=tool, headers=stamp()[0])
    new = set(redis.client.keys(PREFIX + "*")) - before
    lasting = {key.decode().removeprefix(PREFIX) for key in new if redis.client.ttl(key) == -1}
    assert lasting - {"sessions"} == {f"counter:{name}", f"store:36:{name}:k"}
