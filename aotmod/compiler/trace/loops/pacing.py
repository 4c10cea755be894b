"""Refuses a loop that is being unrolled as soon as it is clear that it will pass a limit.

A trace's *effort* is counted in operators. A segment or a link costs as much as one, and so do ``INSTRUCTIONS`` of
Python. Unlike a clock, that gives the same answer on every machine.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ....plan.errors import SCAN_REPAIR
from ..data_dependent.value_reads import MAX_READS
from ..state.recording import Recording

INSTRUCTIONS = 100
MAX_EFFORT = 25_000  # for the long loops of all the attempts at one trace
MAX_OPEN_EFFORT = 3000  # for one loop whose end is not known, once it has made `LONG` rounds
PATIENCE = 1000  # the effort that a loop gets before its pace is taken to last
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
    """Follows one run of a loop. ``length`` is its number of rounds, if that is known."""

    def __init__(self, r: Recording, length: int | None = None) -> None:
        self.r, self._length, self._rounds, self._earlier = r, length, 0, r.choices.effort
        self._start = self._half = _Usage.of(r)

    def begin_round(self) -> None:
        r, done, self._rounds = self.r, self._rounds, self._rounds + 1
        if done & (done - 1) and done % LONG:  # it looks after each power of 2, and each multiple
            return
        now = _Usage.of(r)
        effort = now.effort - self._start.effort
        if self._length is None and done >= LONG and effort > MAX_OPEN_EFFORT:
            self._refuse()
        if self._length is not None:
            r.choices.effort = self._earlier + effort
            if not done & (done - 1):
                if done >= 4 and effort > PATIENCE:
                    self._foresee(now, (self._length - done) / (done // 2))
                self._half = now

    def _foresee(self, now: _Usage, times: float) -> None:
        """Refuse the loop if the later half of its rounds so far, so many times over, would pass a limit."""
        r, end = self.r, _Usage(*(int(new + (new - old) * times) for old, new in zip(self._half, now)))
        r.limit(end.nodes if end.links == now.links else 0, end.links)
        if end.reads > MAX_READS or self._earlier + end.effort - self._start.effort > MAX_EFFORT:
            self._refuse()

    def _refuse(self) -> None:
        repair = f"Compile the body of the loop. {SCAN_REPAIR}"
        self.r.refuse("has a loop that cannot be rolled, and is too long to unroll", repair, self.r.frames.last_loop)


def paced(r: Recording, items: Iterator[object], length: int | None) -> Iterator[object]:
    pace = Pace(r, length)
    for item in items:
        pace.begin_round()
        yield item
