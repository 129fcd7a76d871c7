"""The checker's rules for a count that only goes up by one: the run's counter, and its count in `Store`."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, chain
from operator import attrgetter

from .findings import Finding, Words, find, value
from .history import READ, Call


class CounterRules:
    """The counter starts at 0, and nobody outside the run touches it.

    `calls` are those that read it or add to it. `final` is its value after them, if that is known.
    """

    def __init__(self, calls: Sequence[Call], final: int | None, words: Words) -> None:
        ok = [call for call in calls if call.outcome == "ok"]
        self.final = final
        self.words = words
        self.adds = [call for call in ok if call.tool != READ]
        self.reads = [call for call in ok if call.tool == READ]
        # An unknown call may take effect at any time after its start, even after its caller gave up.
        self.unknown_starts = sorted(call.start for call in calls if call.outcome == "unknown" and call.tool != READ)
        self.by_value = sorted(self.adds, key=attrgetter("value"))
        self.values = [given for given in dict.fromkeys(map(value, self.by_value)) if given > 0]
        self.by_end = sorted(chain(self.adds, self.reads), key=attrgetter("end"))
        self.ends = [call.end for call in self.by_end]
        self.highest = list(accumulate(map(value, self.by_end), max, initial=0))
        self.lost = len(self.adds) - (len(self.values) if final is None else bisect_right(self.values, final))
        self.extra = self._count_extra()

    def findings(self) -> list[Finding]:
        return [self._repeated(), self._lost(), self._extra(), self._order(), self._reads()]

    def _repeated(self) -> Finding:
        pairs = [(a, b) for a, b in zip(self.by_value, self.by_value[1:], strict=False) if a.value == b.value]
        return find("repeated", pairs, lambda pair: f"{self.words.answer(pair[0])}, as did {self.words.call(pair[1])}")

    def _lost(self) -> Finding:
        if not self.lost:
            return find("lost", [], str)
        examples = [f"{len(self.adds):,} increments were acknowledged, with {len(self.values):,} distinct values"]
        if self.final is not None:
            examples[0] += f", and the final count is {self.final:,}"
            if value(self.by_value[-1]) > self.final:
                examples.append(f"{self.words.answer(self.by_value[-1])}, which is above the final count")
        return find("lost", examples, str, self.lost)

    def _count_extra(self) -> int:
        """A value that nobody was given needs an unknown call, begun before any higher value was given."""
        extra = 0
        if self.final is not None:
            extra = self.final - bisect_right(self.values, self.final) - len(self.unknown_starts)
        if self.values and self.values[-1] > len(self.values):
            for call in self.by_value:
                skipped = value(call) - bisect_right(self.values, value(call))
                extra = max(extra, skipped - bisect_right(self.unknown_starts, call.end))
        return max(extra, 0)

    def _extra(self) -> Finding:
        if not self.extra:
            return find("extra", [], str)
        final = "" if self.final is None else f"the final count is {self.final:,}, "
        examples = [f"{final}after {len(self.adds):,} acknowledged and {len(self.unknown_starts):,} unknown increments"]
        bounds = zip([0, *self.values], [*self.values, (self.final or 0) + 1], strict=True)
        skipped = [str(below + 1) for below, above in bounds if above - below > 1]
        examples.append(f"no call was given {', '.join(skipped[:10])}{', ...' if len(skipped) > 10 else ''}")
        return find("extra", examples, str, self.extra)

    def _floor(self, call: Call) -> int:
        """The highest value that anyone had seen before this call began."""
        return self.highest[bisect_left(self.ends, call.start)]

    def _too_low(self, call: Call) -> str:
        floor = self._floor(call)
        if not floor:
            return f"{self.words.answer(call)}, though the counter starts at 0"
        witness = self.by_end[bisect_left(self.highest, floor) - 1]
        return f"{self.words.answer(call)}, though {self.words.call(witness)} had already got {floor}"

    def _order(self) -> Finding:
        return find("order", [call for call in self.adds if value(call) <= self._floor(call)], self._too_low)

    def _reads(self) -> Finding:
        starts = sorted(chain((call.start for call in self.adds), self.unknown_starts))

        def ceiling(read: Call) -> int:
            begun = bisect_right(starts, read.end)
            return begun if self.final is None else min(begun, self.final)

        def describe(read: Call) -> str:
            if value(read) < self._floor(read):
                return self._too_low(read)
            return f"{self.words.answer(read)}, though the increments begun and the final count allow {ceiling(read)}"

        wrong = [read for read in self.reads if not self._floor(read) <= value(read) <= ceiling(read)]
        return find("read", wrong, describe)
