"""Rotating the key that seals `requestState`: from the generated one to one of the user's."""

import pytest

from tests.support.caller import answer
from tests.support.processes import Replica
from tests.support.rig import WORKSHOP, begin_confirmation, failure, results, together

NEW_KEY = "n" * 32


@pytest.fixture(scope="module")
def phases(folder, redis, pair):
    with together(
        Replica(folder, WORKSHOP, redis_url=redis.url, state_keys=f"{NEW_KEY}, generated"),
        Replica(folder, WORKSHOP, redis_url=redis.url, state_keys=NEW_KEY),
    ) as (during, after):
        yield {"before": pair[0].url, "also before": pair[1].url, "during": during.url, "after": after.url}


def confirm(caller, name, begin_url, end_url):
    return answer(caller.request("tools/call", begin_confirmation(caller, name, url=begin_url), url=end_url))


@pytest.mark.parametrize(
    ("begin", "end"), [("before", "also before"), ("before", "during"), ("during", "after"), ("after", "during")]
)
def test_a_call_ends_wherever_its_key_is_listed(phases, caller, name, begin, end):
    assert results(confirm(caller, name, phases[begin], phases[end])) == [1]


@pytest.mark.parametrize(("begin", "end"), [("before", "after"), ("during", "before")])
def test_a_call_is_refused_where_its_key_is_not_listed(phases, caller, name, begin, end):
    assert failure(confirm(caller, name, phases[begin], phases[end]))[0] == -32602
