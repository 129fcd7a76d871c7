"""A GET stream that is cut or moved misses no change, and catching up takes little work."""

import pytest

from tests.support.field_helpers import LISTS_CHANGED, TOOLS_CHANGED, in_profiles
from tests.support.processes import eventually

SETTINGS = {}
OLDER = "2025-06-18"  # has no priming events
URIS = [f"notes://{number}" for number in range(5)]

pytestmark = pytest.mark.slow


def start_of_stream(client, *uris, **options):
    for uri in uris:
        client.subscribe(uri)
    stream = client.get(**options)
    stream.next_event()
    stream.cut()
    return stream.last_id


def take_with_ids(stream, count):
    return [(stream.take(1)[0], stream.last_id) for _ in range(count)]


def announce_unrelated(client, count):
    for start in range(0, count, 500):
        client.announce(*(f"notes://unrelated/{number}" for number in range(start, start + 500)))


@in_profiles("sticky", "shared")
def test_a_stream_cut_anywhere_in_a_burst_gets_the_rest(client, b):
    start = start_of_stream(client, *URIS)
    client.announce(*URIS, *URIS)
    heard = take_with_ids(client.get(start), 10)
    assert [uri for uri, _ in heard] == URIS * 2
    assert len({id for _, id in heard}) == 10
    for count, (_, id) in enumerate(heard[:-1], 1):
        assert take_with_ids(client.get(id, url=b), 10 - count) == heard[count:]


@in_profiles("sticky", "shared")
def test_a_stream_cut_anywhere_while_it_hears_that_everything_changed_misses_none_of_it(client, b):
    start_of_stream(client, *URIS)
    everything, stream = {*LISTS_CHANGED, *URIS}, client.get("g.0.1-1")
    ids = [stream.next_event().id, *(id for _, id in take_with_ids(stream, len(everything)))]
    assert len(set(ids)) == len(ids)
    for id in ids[:-1]:
        assert set(client.get(id, url=b).take(len(everything))) == everything
    resumed = client.get(ids[-1], url=b)
    client.announce(URIS[0])
    assert resumed.take(1) == [URIS[0]]


def test_a_resent_attach_still_finds_where_the_last_stream_ended(replicas, connect, b):
    client = connect(version=OLDER)
    client.subscribe(URIS[0])
    client.get().cut()
    (session,) = replicas.keys(f"session:{client.session}")
    newest = replicas.redis.xrevrange(replicas.keys("changes")[0], count=1)[0][0]
    replicas.redis.hset(session, "parked", newest)  # as a replica that shuts down does
    witness = connect().watch(URIS[0], url=b)
    client.announce(URIS[0])
    assert witness.take(1) == [URIS[0]]
    # The first command from B that names this session and a reader is the one that attaches the reader.
    replicas.proxy.lose(rf"{client.session}\r\n\$\d+\r\n[0-9a-f]{{16}}\.", [True])
    stream = client.get(url=b)
    client.value("announce_tools")
    assert stream.take(2) == [URIS[0], TOOLS_CHANGED]
    assert replicas.proxy.lost == 1


def test_an_older_client_whose_idle_stream_was_cut_misses_nothing(replicas, connect, b):
    client = connect(version=OLDER)
    client.watch(URIS[0]).cut()
    eventually(lambda: replicas.redis.hexists(replicas.keys(f"session:{client.session}")[0], "parked"))
    client.announce(URIS[0])
    assert client.get(url=b).take(1) == [URIS[0]]


def test_idle_streams_that_move_to_a_new_worker_have_it_read_the_changes_once(replicas, connect, b):
    clients = [connect() for _ in range(30)]
    starts = [start_of_stream(client, URIS[0]) for client in clients]
    announce_unrelated(clients[0], 1000)
    clients[0].announce(URIS[0])
    announce_unrelated(clients[0], 1000)
    replicas.shared[1].kill()
    replicas.shared[1].start()
    sent = replicas.redis.info("stats")["total_net_output_bytes"]
    streams = [client.get(start, url=b) for client, start in zip(clients, starts, strict=True)]
    clients[0].value("announce_tools")
    assert [stream.take(2) for stream in streams] == [[URIS[0], TOOLS_CHANGED]] * len(clients)
    entries = replicas.redis.xlen(replicas.keys("changes")[0])
    assert replicas.redis.info("stats")["total_net_output_bytes"] - sent < 2 * 200 * entries


def test_a_stream_that_was_idle_for_longer_than_the_log_is_handed_over_without_a_refetch(replicas, client, b):
    stream = client.watch(URIS[0], url=b)
    announce_unrelated(client, 11_500)
    replicas.shared[1].popen.terminate()
    assert stream.rest() == []
    resumed = client.get(stream.last_id)
    client.announce(URIS[0])
    assert resumed.take(1) == [URIS[0]]
    replicas.shared[1].popen.wait()
    replicas.shared[1].start()
