"""The checker's rules for legacy sessions."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from .findings import Finding, Words, find, value
from .history import SESSION_ADD, Call

# Under round-robin, this many calls in a row do not land on one replica by chance.
CALLS_TO_SPREAD = 50


class WrongCount(NamedTuple):
    """A call that should have got a count from `least` to `most`, and did not."""

    call: Call
    least: int
    most: int

    def describe(self, words: Words) -> str:
        expected = f"{self.least}" if self.least == self.most else f"{self.least} to {self.most}"
        return f"in session {self.call.session}, {words.answer(self.call)}, not {expected}"


def wrong_session_counts(calls: Sequence[Call]) -> Iterator[WrongCount]:
    """A session makes one call at a time, so each value is the last plus one, plus unknown calls not yet seen."""
    last: Counter[str] = Counter()
    unseen: Counter[str] = Counter()
    for call in sorted((call for call in calls if call.tool == SESSION_ADD), key=attrgetter("start")):
        if call.outcome == "unknown":
            unseen[call.session] += 1
        elif call.outcome == "ok":
            least = last[call.session] + 1
            most = least + unseen[call.session]
            if not least <= value(call) <= most:
                yield WrongCount(call, least, most)
            unseen[call.session] = max(0, most - max(value(call), least))
            last[call.session] = value(call)


def shared_sessions(ok: Sequence[Call], errors: Sequence[Call], replicas: Sequence[str], words: Words) -> list[Finding]:
    findings = [find("lost_session", [call for call in errors if call.lost_session], words.error)]
    served_by: defaultdict[str, list[str]] = defaultdict(list)
    for call in ok:
        if call.session:
            served_by[call.session].append(call.replica)
    long = {session: names for session, names in served_by.items() if len(names) >= CALLS_TO_SPREAD}
    if long and len(replicas or {call.replica for call in ok}) > 1:
        pinned = [session for session, names in long.items() if len(set(names)) == 1]
        findings.append(
            find("spread", pinned, lambda s: f"all {len(long[s]):,} calls of session {s} went to {long[s][0]}")
        )
    return findings
