import random

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from mcp_replicas.verify.checker.checker import check
from mcp_replicas.verify.checker.history import (
    ADD,
    CONFIRMED_ADD,
    READ,
    SESSION_ADD,
    SLOW_ADD,
    STREAMING_ADD,
    Call,
    History,
)
from mcp_replicas.verify.checker.rules import CALLS_TO_SPREAD
from mcp_replicas.verify.load.history_file import HistoryReader, HistoryWriter


def ok(value, start, end=None, tool=ADD, **fields):
    return Call(tool, "ok", start, start + 0.5 if end is None else end, value, **{"replica": "a", **fields})


def read(value, start, end=None):
    return ok(value, start, end, READ)


def step(value, start, session="s"):
    return ok(value, start, tool=SESSION_ADD, session=session)


def unknown(start, tool=ADD, **fields):
    return Call(tool, "unknown", start, start + 0.5, error="cut off", **fields)


def failed(start, **fields):
    return Call(ADD, "failed", start, start + 0.5, error="refused", **fields)


def broken(calls, final, **expectations):
    return {finding.kind: finding for finding in check(History(calls, final), **expectations).violations}


def totals(calls, final):
    verdict = check(History(calls, final), faults=True)
    return {"lost": verdict.lost, "duplicated": verdict.duplicated}


def test_a_correct_history_passes():
    calls = [read(0, 0), ok(1, 1), ok(2, 2, tool=CONFIRMED_ADD), read(2, 3), step(1, 4), step(2, 5), step(1, 5, "t")]
    assert not broken(calls, 2, replicas=["a"])
    assert totals(calls, 2) == {"lost": 0, "duplicated": 0}


@pytest.mark.parametrize("calls", [[], [failed(0), unknown(1)]])
def test_a_history_in_which_nothing_succeeded_fails_even_under_faults(calls):
    assert set(broken(calls, 0, faults=True)) == {"empty"}


def test_a_value_given_twice_is_caught_with_both_calls():
    found = broken([ok(1, 0, 2), ok(1, 1, 3, replica="b")], 1)
    assert set(found) == {"repeated", "lost"}
    assert found["repeated"].examples == (
        "counter on a (0.0000 to 2.0000 s) got 1, as did counter on b (1.0000 to 3.0000 s)",
    )


def test_a_final_count_below_the_acknowledged_calls_is_a_loss():
    calls = [ok(1, 0), ok(2, 1), ok(3, 2)]
    assert set(broken(calls, 1)) == {"lost"}
    assert totals(calls, 1) == {"lost": 2, "duplicated": 0}


def test_a_final_count_above_the_calls_is_a_duplicate():
    calls = [ok(1, 0), ok(3, 1)]
    assert broken(calls, 4)["extra"].examples[1] == "no call was given 2, 4"
    assert totals(calls, 4) == {"lost": 0, "duplicated": 2}


def test_a_loss_and_a_duplicate_do_not_cancel_out():
    assert totals([ok(1, 0), ok(1, 1), ok(3, 2)], 3) == {"lost": 1, "duplicated": 1}


@pytest.mark.parametrize(("final", "kinds"), [(0, {"lost"}), (1, set()), (2, set()), (3, {"extra"})])
def test_an_unknown_call_may_count_once_or_not_at_all(final, kinds):
    assert set(broken([ok(1, 0), unknown(1)], final, faults=True)) == kinds


def test_an_unknown_call_may_take_effect_long_after_its_caller_gave_up():
    assert not broken([unknown(0), ok(1, 5), read(1, 6), ok(3, 9)], 3, faults=True)


def test_a_later_unknown_call_does_not_excuse_an_earlier_duplicate():
    assert totals([ok(2, 0), unknown(5)], 2) == {"lost": 0, "duplicated": 1}


@pytest.mark.parametrize("excuse", [failed(1), unknown(1, READ), unknown(1, "initialize")])
def test_a_call_that_cannot_have_added_does_not_excuse_a_duplicate(excuse):
    assert set(broken([ok(1, 0), excuse], 2, faults=True)) == {"extra"}


def test_a_later_call_must_get_a_higher_value():
    assert broken([ok(2, 0), ok(1, 1)], 2)["order"].examples == (
        "counter on a (1.0000 to 1.5000 s) got 1, though counter on a (0.0000 to 0.5000 s) had already got 2",
    )


def test_overlapping_calls_may_be_answered_in_any_order():
    assert not broken([ok(2, 0, 2), ok(1, 1, 3), read(0, 0.5, 4), read(2, 0, 1.5)], 2)


def test_values_start_at_one():
    assert "order" in broken([ok(0, 0)], 0)


@pytest.mark.parametrize(
    "calls",
    [
        pytest.param([ok(1, 0), read(0, 1)], id="stale"),
        pytest.param([ok(1, 0, 9), read(1, 1), read(0, 2)], id="below an earlier read"),
        pytest.param([ok(1, 0), read(2, 1), unknown(2)], id="from the future"),
        pytest.param([ok(1, 0), unknown(1), read(2, 2)], id="above the final count"),
    ],
)
def test_a_read_out_of_bounds_is_caught(calls):
    assert set(broken(calls, 1, faults=True)) == {"read"}


@pytest.mark.parametrize("error", [failed(1), unknown(1)])
def test_a_failed_or_unknown_call_is_allowed_only_under_faults(error):
    assert error.error in broken([ok(1, 0), error], 1)["errors"].examples[0]
    assert not broken([ok(1, 0), error], 1, faults=True)


def test_a_hang_is_never_allowed():
    assert set(broken([ok(1, 0), unknown(1, hung=True)], 1, faults=True)) == {"hang"}


def test_a_final_count_that_could_not_be_read_fails():
    assert set(broken([ok(1, 0)], None, faults=True)) == {"final"}


def test_a_session_that_starts_again_has_lost_counts():
    calls = [step(1, 0), step(2, 1), step(1, 2), step(2, 3)]
    (example,) = broken(calls, 0)["session"].examples
    assert example.endswith("got 1, not 3")
    assert totals(calls, 0) == {"lost": 2, "duplicated": 0}


def test_sessions_that_share_a_count_are_caught():
    assert set(broken([step(1, 0), step(2, 1, "t")], 0)) == {"session"}


def test_a_session_may_skip_one_value_for_each_of_its_unknown_calls():
    calls = [unknown(0, SESSION_ADD, session="s"), step(1, 1), step(3, 2)]
    assert not broken(calls, 0, faults=True)
    assert totals([*calls, step(5, 3)], 0) == {"lost": 0, "duplicated": 1}


def test_a_replica_without_traffic_is_named():
    found = broken([ok(1, 0), failed(1, replica="b")], 1, replicas=["a", "b"], faults=True)
    assert found["idle_replica"].examples == ("b answered no call",)


def test_only_in_shared_must_a_long_session_reach_several_replicas():
    pinned = [ok(n, n, session="s") for n in range(1, CALLS_TO_SPREAD + 1)]
    other = read(0, 0)._replace(replica="b")
    assert set(broken([other, *pinned], len(pinned), profile="shared")) == {"spread"}
    assert not broken([other, *pinned], len(pinned), profile="sticky")
    assert not broken([other, *pinned[:-1]], len(pinned) - 1, profile="shared")
    assert not broken([other._replace(session="s"), *pinned], len(pinned), profile="shared")
    assert not broken(pinned, len(pinned), profile="shared", replicas=["a"])


def test_only_in_shared_must_sessions_survive_faults():
    calls = [ok(1, 0), failed(1, session="s", lost_session=True)]
    assert set(broken(calls, 1, profile="shared", faults=True)) == {"lost_session"}
    assert not broken(calls, 1, profile="sticky", faults=True)


def twice(first, second, tool=SLOW_ADD, **fields):
    return ok(second, 0, 9, tool, first_value=first, **fields)


def test_a_slow_call_counts_as_two_increments():
    assert not broken([twice(1, 3), ok(2, 4)], 3)
    assert totals([twice(2, 3)], 3) == {"lost": 0, "duplicated": 1}  # a second run made the first write again
    assert totals([twice(1, 1)], 1) == {"lost": 1, "duplicated": 0}  # it took the last write for the first
    assert set(broken([twice(2, 1)], 2)) == {"order"}


@pytest.mark.parametrize(("final", "kinds"), [(1, set()), (3, set()), (4, {"extra"})])
def test_an_unknown_slow_call_may_count_up_to_twice(final, kinds):
    assert set(broken([ok(1, 0), unknown(1, SLOW_ADD)], final, faults=True)) == kinds


@pytest.mark.parametrize(("progress", "said"), [((1, 2, 1, 2, 3), "1 after 2"), ((1, 2, 2, 3), "2 after 2")])
def test_progress_that_does_not_rise_strictly_is_caught(progress, said):
    found = broken([twice(1, 2, STREAMING_ADD, progress=progress)], 2, faults=True)
    assert set(found) == {"progress"}
    assert found["progress"].examples[0].endswith(said)


def test_progress_may_skip_steps_but_a_stream_must_show_some():
    assert not broken([twice(1, 2, STREAMING_ADD, progress=(1, 4))], 2)
    assert not broken([twice(1, 2, STREAMING_ADD, json_only=True)], 2)
    assert set(broken([twice(1, 2, STREAMING_ADD)], 2)) == {"no_progress"}
    assert set(broken([twice(1, 2, STREAMING_ADD, progress=(1, 3))._replace(seconds=2)], 2)) == {"no_progress"}


@pytest.mark.parametrize("wrong", [ok(2, 1, responses=2), unknown(1, responses=0)])
@pytest.mark.parametrize("faults", [False, True])
def test_a_body_with_no_response_or_several_is_caught(wrong, faults):
    assert set(broken([ok(1, 0), wrong], 2, faults=faults, cuts=faults)) - {"errors"} == {"responses"}


@pytest.mark.parametrize("cut", [ok(2, 1, was_cut=True), unknown(1, was_cut=True)])
def test_a_cut_body_is_caught_even_if_the_result_came(cut):
    assert set(broken([ok(1, 0), cut], 2, faults=True)) == {"cut"}
    assert not broken([ok(1, 0), cut], 2, faults=True, cuts=True)


def test_in_sticky_only_a_legacy_body_may_be_cut():
    assert not broken([ok(1, 0, was_cut=True, era="legacy")], 1, faults=True, profile="sticky")
    assert set(broken([ok(1, 0, was_cut=True)], 1, faults=True, profile="sticky")) == {"cut"}


def test_for_another_tool_the_verdict_claims_nothing_about_counts():
    verdict = check(History([ok(None, 0, tool="search")], counted=False))
    assert verdict.passed
    assert {finding.kind for finding in verdict.findings} == {"empty", "hang", "errors"}
    assert "lost, repeated or reordered" in verdict.unverified[0]


def test_a_history_is_read_back_exactly_and_a_half_written_batch_waits(tmp_path):
    path = tmp_path / "history"
    writer, reader = HistoryWriter(path), HistoryReader(path)
    calls = [ok(1, 0.1 + 0.2), unknown(1, hung=True, progress=(1, 2.5))]
    for call in calls:
        writer.add(call)
        writer.flush()
    whole = path.read_bytes()
    path.write_bytes(whole[:-5])
    assert reader.new_calls() == calls[:1]
    path.write_bytes(whole)
    assert reader.new_calls() == calls[1:]


@st.composite
def correct_histories(draw, outcomes=("ok", "ok", "ok", "failed", "unknown")):
    """A real counter: each call takes effect at one instant, which for an unknown call is any time later, or never."""
    ticks = st.integers(0, 10)
    shapes = st.tuples(st.sampled_from([ADD, ADD, READ]), st.sampled_from(outcomes), ticks, ticks, ticks, st.booleans())
    count, calls = 0, []
    for instant, shape in enumerate([(ADD, "ok", 0, 0, 0, True), *draw(st.lists(shapes, min_size=1, max_size=30))]):
        tool, outcome, before, after, late, applied = shape
        count += tool == ADD and (outcome == "ok" or (outcome == "unknown" and applied))
        shift = late if outcome == "unknown" else 0
        value = count if outcome == "ok" else None
        calls.append(Call(tool, outcome, instant - before - shift, instant + after - shift, value))
    random.Random(draw(st.integers())).shuffle(calls)
    return calls, count


def pick_add(data, calls):
    return data.draw(st.sampled_from([call for call in calls if (call.tool, call.outcome) == (ADD, "ok")]))


repeatable = settings(database=None, deadline=None, max_examples=60)


@seed(1)
@repeatable
@given(correct_histories())
def test_a_correct_counter_always_passes(history):
    assert not broken(*history, faults=True)
    assert totals(*history) == {"lost": 0, "duplicated": 0}


@seed(2)
@repeatable
@given(correct_histories(outcomes=("ok", "ok", "failed")), st.data())
def test_any_one_wrong_value_is_caught(history, data):
    calls, final = history
    victim = pick_add(data, calls)
    calls.remove(victim)
    wrong = victim._replace(value=victim.value + data.draw(st.integers(-5, 5).filter(bool)))
    assert broken([*calls, wrong], final, faults=True)


@seed(3)
@repeatable
@given(correct_histories(outcomes=("ok", "ok", "failed")), st.data())
def test_any_one_increment_applied_twice_is_counted(history, data):
    calls, final = history
    doubled = pick_add(data, calls).value
    calls = [call._replace(value=call.value + 1) if (call.value or 0) >= doubled else call for call in calls]
    assert totals(calls, final + 1) == {"lost": 0, "duplicated": 1}


@seed(4)
@repeatable
@given(correct_histories(), st.data())
def test_any_one_lost_increment_is_counted_however_many_calls_are_unknown(history, data):
    calls, final = history
    assert totals([*calls, pick_add(data, calls)], final) == {"lost": 1, "duplicated": 0}
