"""`Counter` and `Store` mean the same in memory and in Redis, in either scope, from any kind of tool."""

import asyncio

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mcp_replicas import Counter, Store
from tests.support.caller import Caller
from tests.support.processes import eventually
from tests.support.rig import NOT_APPLIED, at_once, count, failure, run, session, step, steps, unique

LARGEST = 2**63 - 1
SCOPES = ["global", "session"]
AWKWARD = ["", "a", "a:b", "b:c", "c", "1:a", "expiry:", "{x}", "*", "a b=\r\n\0", "é😀", "x" * 900]


@pytest.fixture(scope="module", params=["memory", "redis"])
def url(request):
    return (request.getfixturevalue("alone") if request.param == "memory" else request.getfixturevalue("pair")[0]).url


@pytest.fixture
def client(url):
    with session(url) as client:
        yield client


names = st.sampled_from(AWKWARD)
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=4)
operations = st.one_of(
    st.tuples(st.just("add"), names, st.integers(-(2**56), 2**56)),
    st.tuples(st.just("count"), names),
    st.tuples(st.sampled_from(["set", "append", "get"]), st.sampled_from(AWKWARD[:3]), names, values),
    st.tuples(st.just("delete"), st.sampled_from(AWKWARD[:3]), names),
)


def predict(model, verb, *arguments):
    match verb, *arguments:
        case "add", name, amount:
            model[name] = model.get(name, 0) + amount
            return model[name]
        case "count", name:
            return model.get(name, 0)
        case "get", name, key, default:
            return model.get((name, key), default)
        case "set", name, key, value:
            model[name, key] = value
            return None
        case "append", name, key, item:
            old = model.get((name, key))
            model[name, key] = [*old, item] if isinstance(old, list) else [item]
            return model[name, key]
        case "delete", name, key:
            return model.pop((name, key), model) is not model


@pytest.mark.parametrize("tool", ["replayable", "blocking"])
def test_state_behaves_like_a_dict(client, tool):
    @settings(max_examples=30, derandomize=True, deadline=None, database=None, suppress_health_check=["too_slow"])
    @given(st.lists(st.tuples(st.sampled_from(SCOPES), operations), min_size=10, max_size=40))
    @example([("global", ("set", "a:b", "c", 1)), ("global", ("get", "a", "b:c", None))])
    def check(history):
        prefix, models = unique(), {scope: {} for scope in SCOPES}
        # Every write is read back at the end, or few reads would meet one.
        reads = [(scope, ("get", *operation[1:3], "none")) for scope, operation in history if len(operation) == 4]
        sent = [step(verb, prefix + name, *rest, scope=scope) for scope, (verb, name, *rest) in history + reads]
        expected = [predict(models[scope], *operation) for scope, operation in history + reads]
        assert repr(run(client, *sent, tool=tool)) == repr(expected)  # to Python, True == 1 == 1.0

    check()


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("edge", [LARGEST, -LARGEST - 1])
def test_a_count_is_exact_to_64_bits_and_refuses_to_overflow(client, name, scope, edge):
    one = 1 if edge > 0 else -1
    up_to_the_edge = step("add", name, edge - one, scope=scope), step("add", name, one, scope=scope)
    assert run(client, *up_to_the_edge) == [edge - one, edge]
    assert failure(client.call("replayable", steps(step("add", name, one, scope=scope)))) == NOT_APPLIED
    assert failure(client.call("replayable", steps(step("add", name, 2**80, scope=scope)))) == NOT_APPLIED
    assert run(client, step("count", name, scope=scope)) == [edge]


@pytest.mark.parametrize("scope", SCOPES)
def test_update_keeps_an_expiry_and_set_drops_it(client, name, scope):
    def do(verb, key, *arguments, **options):
        return step(verb, name, key, *arguments, scope=scope, **options)

    run(
        client,
        *(do("set", "set again", 1, ttl=1), do("set", "set again", 2)),
        *(do("set", "prolonged", [], ttl=1), do("append", "prolonged", 1, ttl=3600)),
        *(do("set", "updated", [], ttl=1), do("append", "updated", 1)),
        do("append", "last", 1, ttl=1),
    )
    eventually(lambda: run(client, do("get", "last")) == [None])
    assert run(client, do("get", "set again"), do("delete", "prolonged")) == [2, True]
    assert run(client, do("delete", "updated"), do("append", "last", 2)) == [False, [2]]


def test_threads_and_loops_of_a_tools_own_can_count(client, name):
    assert sorted(client.value("in_threads", {"name": name, "times": 100})) == list(range(1, 101))
    assert client.value("in_own_loop", {"name": name}) == 101


def test_each_session_has_its_own_state(url, client, name):
    add = step("add", name, scope="session")
    with session(url) as stranger:
        assert [run(caller, add) for caller in (client, client, stranger)] == [[1], [2], [1]]
    assert count(client, name) == 0


def test_a_shared_sessions_state_is_on_every_replica_and_dies_with_it(pair, other, redis, name):
    with session(pair[0].url) as client:
        run(client, step("add", name, scope="session"), step("set", name, "k", "v", scope="session"))
        assert run(client, step("add", name, scope="session"), url=other) == [2]
        assert redis.client.keys(f"*{client.session}*")
        assert client.send("DELETE", url=other).status_code == 200
        assert not redis.client.keys(f"*{client.session}*")


def test_a_write_does_not_bring_an_ended_session_back(pair, other, redis, name, trail, background):
    with session(pair[0].url) as client:
        call = background(client.call, "replayable", steps(trail.mark, trail.wait, step("add", name, scope="session")))
        trail.until_marked()
        client.send("DELETE", url=other)
        trail.open()
        assert "error" in call.result()
        assert not redis.client.exists(f"mcpr1:{{default}}:session:{client.session}")


@pytest.mark.parametrize("tool", ["replayable", "blocking"])
def test_session_scope_without_a_session_names_what_is_needed(url, name, tool):
    with Caller(url) as modern:
        error = modern.call(tool, steps(step("add", name, scope="session")))["error"]
    assert error["code"] == -31003
    assert all(words in error["message"] for words in ("sticky", "shared", "2025-11-25"))


def test_contended_updates_over_two_replicas_all_apply_once(pair, name):
    def writer(number):
        with Caller(pair[number % 2].url) as caller:
            appends = [step("append", name, "list", [number, nth]) for nth in range(10)]
            return [len(items) for items in run(caller, step("together", *appends))[0]]

    lengths = at_once(*(lambda number=number: writer(number) for number in range(8)))
    assert sorted(length for some in lengths for length in some) == list(range(1, 81))
    with Caller(pair[0].url) as caller:
        (final,) = run(caller, step("get", name, "list"))
    assert sorted(final) == [[number, nth] for number in range(8) for nth in range(10)]


def test_a_large_value_is_stored_and_updated(client, name):
    large = "é" * 400_000  # beyond what a record keeps of an update's result
    stored = run(client, step("set", name, "k", [large]), step("append", name, "k", 1), step("get", name, "k"))
    assert stored == [None, [large, 1], [large, 1]]


def nested(depth):
    return [nested(depth - 1)] if depth else []


@pytest.mark.parametrize(
    ("misuse", "error"),
    [
        (lambda store: Counter(7), TypeError),
        (lambda store: Counter("x" * 1025), ValueError),
        (lambda store: Counter("x", scope="user"), ValueError),
        (lambda store: Counter("x").add_sync(1.0), TypeError),
        (lambda store: Counter("x").add_sync(True), TypeError),
        (lambda store: store.set_sync(7, 1), TypeError),
        (lambda store: store.set_sync("k" * 1025, 1), ValueError),
        (lambda store: store.set_sync("k", {1}), TypeError),
        (lambda store: store.set_sync("k", float("nan")), ValueError),
        (lambda store: store.set_sync("k", "\ud800"), ValueError),
        (lambda store: store.set_sync("k", nested(300)), ValueError),
        (lambda store: store.set_sync("k", "x" * 4 * 2**20), ValueError),
        (lambda store: store.set_sync("k", 1, ttl=0), ValueError),
        (lambda store: store.set_sync("k", 1, ttl=float("nan")), ValueError),
        (lambda store: store.set_sync("k", 1, ttl=float("inf")), ValueError),
        (lambda store: store.update_sync("k", lambda old: b"bytes"), TypeError),
        (lambda store: store.update_sync("k", lambda old: old.append(1) or 1 / 0), ZeroDivisionError),
    ],
)
def test_misuse_raises_and_writes_nothing(name, misuse, error):
    store = Store(name)
    store.set_sync("k", ["before"])
    with pytest.raises(error):
        misuse(store)
    assert store.get_sync("k") == ["before"]


def test_update_never_changes_the_default_that_it_was_given(name):
    default = []
    assert Store(name).update_sync("k", lambda old: old.append(1) or old, default=default) == [1]
    assert default == []


def test_a_blocking_method_refuses_to_block_an_event_loop(name):
    async def tool():
        Counter(name).add_sync()

    with pytest.raises(RuntimeError, match=r"await add\(\)"):
        asyncio.run(tool())
