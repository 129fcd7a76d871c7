"""The checker's rules for orders, which show what each single call did to `Store`.

An order is a key that one user has to itself. That user writes it once, with `place_order` or `send_order`, and then
reads it and deletes it at most once, one call after another. So its count is 0, then 1, then 0 again.
"""

from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import Literal, NamedTuple, get_args

from .findings import Finding, Words, find, value
from .history import DELETE_ORDER, PLACE_ORDER, READ_ORDER, Call

Kind = Literal["effect_missing", "applied", "ran_twice"]


class Contradiction(NamedTuple):
    """What was said of `call` cannot be true, given the answer that `witness` got."""

    kind: Kind
    call: Call
    witness: Call

    def describe(self, words: Words) -> str:
        if self.witness is self.call:
            return f"{words.answer(self.call)} for a new order"
        said = f"{words.call(self.call)} succeeded" if self.call.outcome == "ok" else words.error(self.call)
        return f"{said}; then {words.answer(self.witness)}"


def order_findings(calls: Sequence[Call], words: Words) -> list[Finding]:
    orders = by_order(calls)
    if not orders:
        return []
    found = list(filter(None, map(first_contradiction, orders)))
    return [
        find(kind, [each for each in found if each.kind == kind], lambda each: each.describe(words))
        for kind in get_args(Kind)
    ]


def unread_orders(calls: Sequence[Call]) -> int:
    """How many orders have a write or a delete that no successful read followed."""
    return sum((order[-1].tool, order[-1].outcome) != (READ_ORDER, "ok") for order in by_order(calls))


def by_order(calls: Sequence[Call]) -> list[list[Call]]:
    orders: defaultdict[str, list[Call]] = defaultdict(list)
    for call in sorted((call for call in calls if call.order), key=attrgetter("start")):
        orders[call.order].append(call)
    return list(orders.values())


def first_contradiction(order: Sequence[Call]) -> Contradiction | None:
    write, *later = order
    if write.outcome == "ok" and value(write) == 0:
        return Contradiction("effect_missing", write, write)
    # `place_order` answers with the run's counter, and `send_order` with the number of its own runs.
    if write.outcome == "ok" and write.tool != PLACE_ORDER and value(write) > 1:
        return Contradiction("ran_twice", write, write)

    # An unknown write or delete may take effect at any later time, or never.
    was_written = write.outcome == "ok"
    delete: Call | None = None
    must_be_gone = False
    for call in later:
        if call.outcome == "ok" and value(call) > 0:
            if write.outcome == "failed":
                return Contradiction("applied", write, call)
            if value(call) > 1:
                return Contradiction("ran_twice", write, call)
            if must_be_gone:
                return Contradiction("effect_missing", delete or write, call)
            was_written = True
        elif call.outcome == "ok" and was_written:
            if delete is None:
                return Contradiction("effect_missing", write, call)
            if delete.outcome == "failed":
                return Contradiction("applied", delete, call)
            must_be_gone = True
        if call.tool == DELETE_ORDER:
            delete = call
            must_be_gone = was_written and call.outcome == "ok"
    return None
