"""Rolls a loop that reads the values of tensors, such as a ``while`` or a ``for`` with a ``break``.

The loop runs as usual, with a guard for each test, and is *cut* at the first read of each round. If the state at two
cuts differs only in some tensors and numbers, then any later round whose guards hold does what the one between them
did. So that round is repeated: see runtime/chain/while_loop.py. The trace goes on from the real last carry, and
follows the loop's way out as it would any branch.

A number that the loop computes in Python must be unbacked to be carried, so the trace restarts to make it so.
"""

import functools
import itertools
import operator
import re
import types
from collections.abc import Iterator
from typing import Any

import torch

from ....runtime.chain.links import AGAIN, LOOP
from ....runtime.torch_api import storage_id
from ...python import protocols
from ...python.interpreter import Handler, Interpreter
from ...torch_api import fakes
from ...torch_api.fakes import is_fake
from ..data_dependent import real_tensors
from ..data_dependent.value_reads import Source
from ..state.features import Line
from ..state.recording import Recording
from ..state.scalars import Scalar, value_of
from ..state.segments import LoopEdge, PendingLink
from . import for_loops, lazy_sequences
from .cuts import Cut, Progress
from .histories import History, is_history
from .pacing import Pace

MAX_CUTS = 8  # a loop that is still being traced after so many is unrolled

_ARITHMETIC = {
    id(getattr(operator, way + name)) for name in "add sub mul truediv floordiv".split() for way in ("", "i")
}


class Watch:
    """Follows one run of a loop. ``head`` is the offset of a ``while`` in its code, and None for a ``for``."""

    def __init__(self, r: Recording, frame: types.FrameType, loop: Line, head: int | None) -> None:
        self.r, self.frame, self.loop, self.head = r, frame, loop, head
        self.start, self.counters, self.pace = Progress.of(r), r.choices.counters.get(loop) or set(), Pace(r)
        self.index: object = None  # of a `for`, once that is a counter
        self.needed: set[str] = set()  # dead variables whose values were on the interpreter's stack
        self.results: list[tuple[object, object]] = []  # each instruction that has computed a number, and the number
        self.last: Cut | None = None
        self.is_due, self.answered, self._cuts = False, 0, 0
        r.loops.watches.append(self)
        r.loops.repeated += [loop] * bool(self.counters)

    def begin_round(self) -> None:
        self.is_due, self.answered = True, len(self.r.frames.answers)

    def counted(self, number: Any) -> Any:
        """Note that the running instruction gives a number. If that has proved to be a counter, make it a scalar."""
        site = (frame := self.r.frames.stack()[0]).f_code, frame.f_lasti
        if site in self.counters and not getattr(number, "is_unbacked", False):
            return _unbacked(self.r, number)
        self.results += [(site, number)] * bool(self.last)
        return number

    def before_read(self, operands: object) -> None:
        r, frames = self.r, self.r.frames.stack()
        is_unrolled = r.choices.counters.get(self.loop, ()) is None
        if is_unrolled or not self.is_due or self.frame not in frames or r.autograd.forwards:
            return
        self.is_due, self._cuts = False, self._cuts + 1
        if self._cuts > MAX_CUTS:
            return self._give_up()
        r.cut()
        last = self.last
        for items, before in last.lists if last else ():
            if id(items) not in r.loops.lists and is_history(items, before):
                History(r, items, self.loop)
        for history in (each for each in r.loops.lists.values() if type(each) is History):
            history.gather()
        own, answers = frames[: frames.index(self.frame) + 1], r.frames.answers[self.answered :]
        cut = Cut(r, self.start, own, [self.index, operands], self.needed, answers)
        for tensor in cut.tensors:
            fakes.forget_values(tensor)
        index = value_of(self.index)
        if last and last.place == cut.place and self._is_alike(last, cut) and self._close(last, cut):
            self.last = None
            if index is not None and value_of(self.index) > index + MAX_CUTS:  # an odd round may come between long runs
                self._cuts = 0
        else:  # the link that renames its numbers will begin the loop, if the next round can be repeated
            r.segments.add(PendingLink("return", self._renamed(cut.numbers), list(cut.numbers)))
            self.last = cut
        self.results.clear()

    def _give_up(self) -> None:
        self.r.choices.counters[self.loop] = None
        if self.loop in self.r.loops.repeated:
            self.r.restart()

    def _renamed(self, numbers: list[Scalar]) -> list[Scalar]:
        """Rename the numbers, and return them as they were. The links so far keep the old names."""
        self.r.shapes.scalars.computed.clear()
        olds = {id(number): self.r.shapes.scalars.rename(number) for number in numbers}
        for link in self.r.segments.links() if numbers else ():
            for values in (link.operands, link.results):
                values[:] = [olds.get(id(value), value) for value in values]
        return list(olds.values())

    def _is_alike(self, last: Cut, cut: Cut) -> bool:
        """Tell whether two cuts have the same summaries. Restart if more counters would make them so."""
        if len(last.objects) != len(cut.objects) or last.iterators & cut.iterators:
            return False
        unlike = [obj for obj, old, new in zip(cut.objects, last.summaries, cut.summaries) if old != new]
        if any(self.r.vm.class_of(obj) not in (int, float) for obj in unlike if not is_fake(obj)):
            return False
        counters = {site for site, result in self.results if any(result is obj for obj in unlike)}
        counters |= {self.loop} if self.head is None else set()
        if not counters <= self.counters and not any(map(is_fake, unlike)):
            self.r.choices.counters[self.loop] = self.counters | counters
            self.r.restart()
        return not unlike and (self.head is not None or self.index is not None)

    def _close(self, last: Cut, cut: Cut) -> bool:
        """Have the round between two cuts repeated, if it can be, and tell whether it is."""
        r, start = self.r, last.progress.items
        if any(number.is_specialised for number in last.numbers):
            self._give_up()
        changed = last.replaced(cut)
        tensors = [(old, new) for old, new in changed or () if is_fake(old)]
        self.needed |= (missed := last.missed())
        if changed is None or missed or not last.is_repeatable(cut, tensors):
            return False
        successors = {id(old): new for old, new in changed}
        numbers = [successors.get(id(number), number) for number in last.numbers]
        following, renaming = self._renamed(numbers), r.segments.list[start]
        olds, news = [old for old, _ in tensors], [new for _, new in tensors]
        own = [(old, new) for old, new in tensors if storage_id(old) != storage_id(new)]
        assert isinstance(renaming, PendingLink)
        operands, results = [*olds, *renaming.operands], [*olds, *renaming.results]
        edge, place = LoopEdge([old for old, _ in own]), r.frames.place()
        r.segments.list[start] = PendingLink(LOOP, operands, results, "", place, edge=edge)
        edge = LoopEdge([new for _, new in own], last.expired)
        r.segments.add(PendingLink(AGAIN, [*news, *following], [*news, *numbers], "", place, edge=edge))
        r.segments.carries += tensors
        if r.autograd.retaining and r.autograd.retaining[0] > start:  # the next round's backward follows it
            r.segments.list[r.autograd.retaining[0]] = r.autograd.retaining[1]
        for other in r.loops.watches:
            other.last = other.last if other.last and other.last.progress.items < start else None
        r.loops.repeated.append(self.loop)
        r.values.real = None
        real_tensors.real(r, ())
        return True


def begin_round(r: Recording, is_while: bool) -> None:
    """Note that the innermost frame is at the head of a loop, which ends any ``while`` that lies inside that loop."""
    if not (r.loops.watches or is_while):
        return
    frames = r.frames.stack()
    frame, head = frames[0], frames[0].f_lasti
    is_over = lambda watch: watch.frame not in frames or (watch.frame is frame and (watch.head or 0) > head)
    r.loops.watches[:] = [watch for watch in r.loops.watches if not is_over(watch)]
    if is_while and r.can_link():
        running = (watch for watch in r.loops.watches if watch.frame is frame and watch.head == head)
        watch = next(running, None) or Watch(r, frame, (frame.f_code, -head), head)
        watch.begin_round()
        watch.pace.begin_round()


def iterations(r: Recording, iterable: Any, can_break: bool) -> Iterator[object] | None:
    """Return the items that a ``for`` statement gets, or None if it should iterate as usual."""
    loop = r.line()
    counters = r.choices.counters.get(loop, set()) if r.can_link() else None
    is_range = type(iterable) is range and r.read_of(iterable) is None
    if type(iterable) is itertools.count and r.read_of(iterable) is None and counters is not None:
        if counters and (start := re.fullmatch(r"count\((-?\d+)\)", repr(iterable))):
            at = lambda index: (next(iterable), index + int(start[1]))[1]  # other code may hold the iterator too
            return _watched(r, loop, lazy_sequences.LazySequence(r, 2**62, at))
        return _watched(r, loop, Pace(r).over(iterable))
    if counters and loop in counters:
        items = lazy_sequences.numbers(r, len(iterable), iterable.start, iterable.step) if is_range else None
        if items := items or lazy_sequences.of(r, iterable):
            return _watched(r, loop, items)
    usual = for_loops.roll(r, iterable, can_break=can_break)
    is_long = r.choices.peels.get(loop, ()) is None  # but it could not be rolled as a loop of known length
    if counters is not None and (is_long or (is_range and can_break)):
        return _watched(r, loop, usual or protocols.iterate(r.vm, iterable))
    return usual


def _watched(r: Recording, loop: Line, items: lazy_sequences.LazySequence | Iterator[object]) -> Iterator[object]:
    watch = Watch(r, r.frames.stack()[0], loop, None)
    try:
        for item in _counted(watch, items) if isinstance(items, lazy_sequences.LazySequence) else items:
            watch.begin_round()
            yield item
    finally:
        r.loops.watches[:] = [other for other in r.loops.watches if other is not watch]


def _counted(watch: Watch, items: lazy_sequences.LazySequence) -> Iterator[object]:
    index: Any = _unbacked(watch.r, 0)
    while index < items.length:
        watch.index = index
        watch.pace.begin_round()
        yield items.at(index)
        index += 1


def _unbacked(r: Recording, number: object) -> Scalar:
    source, result = Source(), Scalar(r.shapes.scalars, value_of(number), None)
    source.link(r, "call", f"[{source.of(number)}]", [result])
    return result


def handler(r: Recording, callee: object) -> Handler | None:
    return functools.partial(_arithmetic, r, r.vm.own_handler(callee)) if id(callee) in _ARITHMETIC else None


def _arithmetic(r: Recording, usual: Any, vm: Interpreter, left: object, right: object, /) -> object:
    result = usual(vm, left, right)
    if r.loops.watches and type(result) in (int, float, torch.SymInt, Scalar) and r.can_link():
        for watch in r.loops.watches:
            result = watch.counted(result)
    return result
