"""The checker's rules for `Store` and for the tool that is not replayable."""

import random

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from mcp_replicas.verify.checker.checker import check
from mcp_replicas.verify.checker.history import (
    DELETE_ORDER,
    PLACE_ORDER,
    READ,
    READ_ORDER,
    SEND_ORDER,
    STORED_ADD,
    Call,
    History,
)
from mcp_replicas.verify.load.recorder import SLOW_SECONDS, FollowUps

TOOLS = {"place": PLACE_ORDER, "send": SEND_ORDER, "read": READ_ORDER, "delete": DELETE_ORDER, "update": STORED_ADD}


def calls_in(story):
    """From text such as "place 1, read failed": one call after another, each with its value or its outcome."""
    calls = []
    for start, step in enumerate(story.split(", ")):
        name, result = step.split()
        outcome, value = ("ok", int(result)) if result.isdigit() else (result, None)
        order = "" if name == "update" else "o"
        calls.append(Call(TOOLS[name], outcome, start, start + 0.5, value, order=order, error="" if value else "no"))
    return calls


def verdict_on(calls, final=None):
    if final is None:
        final = sum(call.tool == PLACE_ORDER and bool(call.value) for call in calls)
    return check(History([Call(READ, "ok", -2, -1, 0), *calls], final), faults=True)


def broken(calls, final=None):
    return {finding.kind for finding in verdict_on(calls, final).violations}


@pytest.mark.parametrize(
    "story",
    [
        "place 1, read 1, delete 1, read 0",
        "send 1, read failed, read unknown, read 1, delete 1, read 0",
        "place failed, read 0",
        "send unknown, read 0",
        "send unknown, read 0, read 1",
        "send unknown, delete 0, read 1",
        "place unknown, read 1, delete 1, read 0",
        "send 1, read 1, delete failed, read 1",
        "send 1, read 1, delete unknown, read 1, read 0",
        "update 1, update failed, update 2, update unknown, update 4",
    ],
)
def test_a_correct_store_passes(story):
    assert not broken(calls_in(story))


@pytest.mark.parametrize(
    ("story", "kinds"),
    [
        ("place 0, read 1", {"effect_missing", "lost", "order"}),  # a replay saw its own first write, and stopped
        ("place 1, read 0", {"effect_missing"}),
        ("send 1, read 0", {"effect_missing"}),
        ("send unknown, read 1, read 0", {"effect_missing"}),
        ("send 1, read 1, delete 0", {"effect_missing"}),  # a replay saw its own delete
        ("send 1, read 1, delete 1, read 1", {"effect_missing"}),
        ("send 1, delete unknown, read 0, read 1", {"effect_missing"}),
        ("place failed, read 1", {"applied"}),
        ("send failed, read 0, read 1", {"applied"}),
        ("send failed, delete 1", {"applied"}),
        ("place 1, read 1, delete failed, read 0", {"applied"}),
        ("send 2", {"ran_twice"}),
        ("send 1, read 2", {"ran_twice"}),
        ("send unknown, read 2", {"ran_twice"}),
        ("update 1, update 1", {"update"}),
        ("update 1, update 3", {"update"}),
        ("update 2, update 1", {"update"}),
        ("update 1, update failed, update 3", {"update"}),
    ],
)
def test_a_wrong_answer_breaks_the_rule_that_names_it(story, kinds):
    assert broken(calls_in(story)) == kinds


def test_an_order_that_succeeded_without_its_second_write_is_a_loss():
    assert broken(calls_in("place 1, read 1"), final=0) == {"lost"}


def test_an_order_that_failed_but_made_its_second_write_is_extra():
    assert broken(calls_in("place failed, read 0"), final=1) == {"extra"}


def test_other_unknown_calls_do_not_excuse_a_second_run():
    others = [Call(SEND_ORDER, "unknown", 0, 1, order=str(number)) for number in range(5)]
    (finding,) = verdict_on([*others, *calls_in("send unknown, read 2")]).violations
    assert finding.examples == (
        "modern send_order (2.0000 to 2.5000 s) is unknown: no; then read_order (3.0000 to 3.5000 s) got 2",
    )


def test_updates_count_in_the_totals():
    verdict = verdict_on(calls_in("update 1, update 1, update 4"))
    assert (verdict.lost, verdict.duplicated) == (1, 2)


def test_the_verdict_says_what_it_could_not_see():
    without_orders = verdict_on([])
    assert not {"update", "effect_missing", "applied", "ran_twice"} & {each.kind for each in without_orders.findings}
    assert {"Store", "tools that are not replayable"} <= {text.partition(":")[0] for text in without_orders.unverified}
    assert any("could not be read back" in text for text in verdict_on(calls_in("send 1, read failed")).unverified)


@st.composite
def correct_orders(draw):
    """A real store, used as the users use it. An unknown write or delete applies at any later moment, or never."""
    outcomes = st.sampled_from(["ok", "ok", "failed", "unknown"])
    orders, placed = [], 0
    for number in range(draw(st.integers(1, 6))):
        calls, count, pending = [], 0, None
        follow_ups = FollowUps()
        follow_ups.stop_waiting()
        due = draw(st.sampled_from([PLACE_ORDER, SEND_ORDER])), str(number)
        while due:
            if pending is not None and draw(st.booleans()):
                count, pending = pending, None
            tool, order = due
            outcome = "ok" if len(calls) > 8 else draw(outcomes)
            placed += (tool, outcome) == (PLACE_ORDER, "ok")
            value = {PLACE_ORDER: placed, SEND_ORDER: 1}.get(tool, count)
            if tool != READ_ORDER and outcome == "ok":
                count = int(tool != DELETE_ORDER)
            elif tool != READ_ORDER and outcome == "unknown":
                pending = int(tool != DELETE_ORDER)
            start = number + len(calls) * 100
            calls.append(Call(tool, outcome, start, start + 0.5, value if outcome == "ok" else None, order=order))
            follow_ups.add_after(calls[-1])
            due = follow_ups.take_due()
        orders.append(calls)
    return orders


def shuffled(orders):
    calls = [call for order in orders for call in order]
    random.Random(0).shuffle(calls)
    return calls


def spoil(data, orders, is_suitable, change):
    """The history with one suitable call changed, or None if it has none."""
    places = [(order, index) for order in orders for index in range(len(order)) if is_suitable(order, index)]
    if not places:
        return None
    order, index = data.draw(st.sampled_from(places))
    order[index] = change(order[index])
    return shuffled(orders)


def is_ok(call, *tools):
    return call.outcome == "ok" and call.tool in tools


repeatable = settings(database=None, deadline=None, max_examples=60)


@seed(5)
@repeatable
@given(correct_orders())
def test_a_correct_store_always_passes_and_every_order_is_read_back(orders):
    verdict = verdict_on(shuffled(orders))
    assert verdict.passed
    assert not any("read back" in text for text in verdict.unverified)


@pytest.mark.parametrize(
    ("kind", "is_suitable", "change"),
    [
        (
            "applied",
            lambda order, index: is_ok(order[index], PLACE_ORDER, SEND_ORDER, DELETE_ORDER),
            lambda call: call._replace(outcome="failed", value=None),
        ),
        (
            "effect_missing",
            lambda order, index: order[index].outcome == "failed" and order[index].tool != READ_ORDER,
            lambda call: call._replace(outcome="ok", value=1),
        ),
        (
            "ran_twice",
            lambda order, index: (
                order[0].tool == SEND_ORDER and is_ok(order[index], SEND_ORDER, READ_ORDER) and order[index].value == 1
            ),
            lambda call: call._replace(value=2),
        ),
    ],
    ids=["said not to be applied", "said to have succeeded", "ran twice"],
)
@seed(6)
@repeatable
@given(orders=correct_orders(), data=st.data())
def test_any_one_false_answer_is_caught_however_many_calls_are_unknown(kind, is_suitable, change, orders, data):
    if calls := spoil(data, orders, is_suitable, change):
        assert kind in broken(calls)


@seed(7)
@repeatable
@given(st.integers(2, 30), st.data())
def test_any_one_update_that_is_lost_or_applied_twice_is_caught(total, data):
    victim, shift = data.draw(st.integers(2, total)), data.draw(st.sampled_from([-1, 1]))
    values = [number + shift * (number >= victim) for number in range(1, total + 1)]
    assert broken(calls_in(", ".join(f"update {value}" for value in values))) == {"update"}


@pytest.mark.parametrize(("outcome", "seconds"), [("unknown", 0), ("failed", 0), ("ok", SLOW_SECONDS)])
def test_an_order_that_a_late_attempt_may_still_write_is_read_later(monkeypatch, outcome, seconds):
    monkeypatch.setattr("time.monotonic", lambda: 10)
    follow_ups = FollowUps()
    follow_ups.add_after(Call(SEND_ORDER, outcome, 0, seconds, order="doubtful"))
    follow_ups.add_after(Call(SEND_ORDER, "ok", 5, 5, 1, order="plain"))
    assert [follow_ups.take_due(), follow_ups.take_due()] == [(READ_ORDER, "plain"), None]
    follow_ups.stop_waiting()
    assert follow_ups.take_due() == (READ_ORDER, "doubtful")
