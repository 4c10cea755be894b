"""Refuses a loop that is being unrolled as soon as it is clear that it will pass a limit.

A trace's *effort* is counted in operators. A segment or a link costs as much as one, and so do ``INSTRUCTIONS`` of
Python. Unlike a clock, that gives the same answer on every machine.
"""

import sys
from collections.abc import Iterator
from typing import NamedTuple

from ....plan.errors import SCAN_REPAIR
from ..data_dependent.value_reads import MAX_READS
from ..state.recording import Recording

INSTRUCTIONS = 100
MAX_EFFORT = 25_000  # for the long loops of all the attempts at one trace
PATIENCE = 1000  # the effort that a loop gets before its pace is taken to last
OPEN_PATIENCE = 3000  # the same for one that may end at any time, which also gets `LONG` rounds
LONG = 32  # a loop of a constant length is rolled if it has this many steps


class _Usage(NamedTuple):
    effort: int
    nodes: int
    reads: int
    links: int

    @classmethod
    def of(cls, r: Recording) -> "_Usage":
        links = len(r.segments.list)
        return cls(r.operators + links + r.frames.instructions // INSTRUCTIONS, r.nodes, r.values.reads, links)


class Pace:
    """Follows one run of a loop, which makes ``length`` rounds, or fewer if it ``can_break``."""

    def __init__(self, r: Recording, length: int = sys.maxsize, can_break: bool = True) -> None:
        self.r, self._length, self._can_break = r, length, can_break
        self._rounds, self._earlier, self._start = 0, r.choices.effort, _Usage.of(r)
        self._since = 0, self._start  # the last round whose number is a power of 2, and the usage then

    def begin_round(self) -> None:
        r, done, self._rounds = self.r, self._rounds, self._rounds + 1
        if done & (done - 1) and done % LONG:
            return
        now, (first, before) = _Usage.of(r), self._since
        effort = now.effort - self._start.effort
        r.choices.effort = self._earlier + effort * (not self._can_break)
        if (done >= LONG and effort > OPEN_PATIENCE) if self._can_break else (done >= 4 and effort > PATIENCE):
            times = (self._length - done) / (done - first)
            self._check(now, _Usage(*(int(new + (new - old) * times) for old, new in zip(before, now))))
        if not done & (done - 1):
            self._since = done, now

    def _check(self, now: _Usage, end: _Usage) -> None:
        r = self.r
        if not self._can_break:
            r.limit(end.nodes if end.links == now.links else 0, end.links)
        if end.reads > MAX_READS or self._earlier + end.effort - self._start.effort > MAX_EFFORT:
            repair = f"Compile the body of the loop. {SCAN_REPAIR}"
            r.refuse("has a loop that cannot be rolled, and is too long to unroll", repair, r.frames.last_loop)

    def over(self, items: Iterator[object]) -> Iterator[object]:
        for item in items:
            self.begin_round()
            yield item
