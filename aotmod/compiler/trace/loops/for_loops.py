"""Rolls a ``for`` statement or a list comprehension into one loop operator that serves every length.

Its body runs twice, each time onto a tape of its own, with a symbolic loop index. If both iterations make the same
calls, and the second changes nothing but some tensors, then so would all the rest. Those tensors are the loop's carry.
Otherwise the trace restarts, with a step peeled off or the loop unrolled.
"""

import inspect
import operator
import types
from collections.abc import Iterator
from typing import Any

import torch

from ....runtime.torch_api import storage_id, version
from ...python import protocols
from ...torch_api import fakes, symbolic
from ...torch_api.fakes import is_fake
from ..autograd import custom_functions
from ..state.autograd_graph import autograd_nodes
from ..state.choices import Peel, Restart
from ..state.features import Line
from ..state.recording import Recording
from ..state.scalars import Scalar
from ..state.tape import Tensors, UnknownTensor, signature, tensors_in
from . import lazy_sequences, scan_tracing
from .iterations import Iteration, Row, is_loop_index, peel_more, restart_peeled
from .lazy_sequences import LazySequence
from .loop_state import Snapshot
from .pacing import LONG, Pace
from .stacked_lists import Rows, StackedList, kind_of

HUGE = 200_000  # a longer loop must first be seen to use tensors, since its index is computed for every step


def roll(r: Recording, iterable: Any, collects: bool = False, can_break: bool = False) -> Iterator[object] | None:
    """Return the items that a loop gets, or None if it should iterate as usual. A comprehension ``collects``."""
    loop = r.line()
    peel = None if r.is_nested or r.settings.devices else r.choices.peels.get(loop, Peel())
    is_wanted = peel is not None or type(iterable) is LazySequence
    has_rows = is_fake(iterable) and not is_wanted and not r.is_nested
    is_long = type(iterable) in (list, tuple, str) and len(iterable) > 4 * LONG and id(iterable) not in r.loops.lists
    if has_rows or (is_long and r.frames.is_users(r.frames.frame())):  # an optimizer may have any number of weights
        usual = protocols.iterate(r.vm, iterable)
        return Pace(r, operator.length_hint(usual), can_break).over(usual)
    if not is_wanted or not (items := lazy_sequences.of(r, iterable)):
        return None
    if peel is not None and items.length - sum(peel) >= 2:
        steps = _rolled(r, loop, items, peel, collects)
        r.loops.offered = steps if peel == Peel() else None
        return steps
    # A loop that is merely short is not blamed for the guard on its length.
    length = r.shapes.specialise(items.length) if peel is None else int(items.length)
    return Pace(r, length, can_break).over(map(items.at, range(length)))


def _rolled(r: Recording, loop: Line, items: LazySequence, peel: Peel, collects: bool) -> Iterator[object]:
    frame = r.frames.stack()[0]
    if frame.f_code.co_flags & inspect.CO_GENERATOR and frame is not r.loops.drained:  # other code runs between steps
        restart_peeled(r, loop)
    operators, is_huge = r.operators, symbolic.hint(items.length) > HUGE
    peel = peel._replace(head=max(peel.head, int(is_huge)))
    yield from map(items.at, range(peel.head))
    if is_huge and r.operators == operators:
        restart_peeled(r, loop)
    r.loops.rolled.append(loop)
    roll = _Roll(r, loop, items.length - sum(peel), frame, collects)
    for iteration in roll.iterations:
        r.loops.iteration, r.loops.collected = iteration, None
        r.tapes.append(iteration.tape)
        try:
            yield items.at(iteration.position + peel.head)
        except GeneratorExit:  # by `break`, `return` or an error
            if r.frames.abort_soon(restart := Restart()) is restart:
                peel_more(r, loop)
            raise
        r.frames.check()
        for entry in (entry for entry in list(iteration.tape.entries) if entry.inner):
            roll.is_custom |= bool(custom_functions.record_backwards(r, entry.results, tensors_in(entry.args)))
        r.tapes.pop()
        roll.after(iteration)
        iteration.is_over = True
    roll.close()
    r.loops.iteration = None
    yield from map(items.at, [items.length - 1] * peel.tail)


class _Roll:
    def __init__(
        self, r: Recording, loop: Line, count: int | torch.SymInt, frame: types.FrameType, collects: bool
    ) -> None:
        self.r, self._loop, self._frame, self._collects = r, loop, frame, collects
        self.is_custom = False  # whether a step has a backward that the user wrote
        self.iterations = self._first, self._second = Iteration(r, loop, count), Iteration(r, loop, count)
        self._snapshots = [self._snapshot()]
        lists = {id(obj): obj for obj in self._snapshots[0].objects if type(obj) is list}
        self._lists = [(obj, list(obj)) for obj in lists.values() if r.read_of(obj) is None]
        self._stacked_lists: list[StackedList] = []
        self._versions: dict[int, int] = {}  # by id, of the tensors that the first iteration saw, as it left them

    def _snapshot(self) -> Snapshot:
        return Snapshot(self.r, {name: value for name, value in self._frame.f_locals.items() if name != ".0"})

    def _require(self, condition: object, or_peel: bool = False) -> None:
        """Restart with the loop unrolled unless the condition holds. With ``or_peel``, try peeling a step first."""
        if not condition:
            restart_peeled(self.r, self._loop, head=int(or_peel))

    def after(self, iteration: Iteration) -> None:
        r = self.r
        self._require(iteration.tape.entries, or_peel=bool(iteration.reads))
        self._require(all(hasattr(entry.function, "work") for entry in iteration.tape.entries if entry.inner))
        if self._collects:  # its list is in no variable, and is the last that each step appends to
            collected: Any = r.loops.collected
            if collected and iteration is self._first:
                self._lists.append((collected, collected[:-1]))
            self._require(collected and collected is self._lists[-1][0])
        if iteration is self._first:
            for tensor in _made(iteration):
                fakes.forget_value(tensor)
            for items, before in (pair for pair in self._lists if len(pair[0]) == len(pair[1]) + 1):
                stacked_list = r.loops.lists[id(items)] = StackedList(r, items, self._loop)
                stacked_list.iteration, stacked_list.before = self._second, before
                self._stacked_lists.append(stacked_list)
            self._after_first = [list(stacked_list.items) for stacked_list in self._stacked_lists]
        self._snapshots.append(self._snapshot())
        if iteration is self._first:
            seen = [*self._snapshots[1].objects, *iteration.tape.free.values(), *_sliced(iteration.reads)]
            self._versions = {id(tensor): version(tensor) for tensor in tensors_in(seen)}

    def _changes(self) -> tuple[dict[int, tuple[torch.Tensor, torch.Tensor]], set[int]]:
        """Return (old, new) by id for each tensor that the second iteration replaced, and the ids of what it kept."""
        start, before, after = self._snapshots
        self._require(start.modes == before.modes == after.modes and not before.iterators & after.iterators)
        unlike = (obj for obj, old, new in zip(before.objects, before.summaries, after.summaries) if old != new)
        self._require(before.summaries == after.summaries, or_peel=type(next(unlike, None)) not in (int, float))
        pairs = list(zip(before.objects, after.objects))
        for stacked_list, items in zip(self._stacked_lists, self._after_first):
            self._require(len(stacked_list.added) == 1, or_peel=True)
            self._require(not (stacked_list.looks_back and any(at_front for at_front, _ in stacked_list.added)))
            pairs += [(items[index], stacked_list.items[index]) for index in stacked_list.looks_back]
        old_objects = {id(obj) for obj in start.objects if type(obj) in (list, dict) or hasattr(obj, "__dict__")}
        made = set(map(id, (*_made(self._first), *_made(self._second))))
        changed: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        for old, new in (pair for pair in pairs if pair[0] is not pair[1]):
            if is_fake(old):
                self._require(id(new) in made and changed.setdefault(id(old), (old, new))[1] is new, or_peel=True)
            else:
                self._require(id(new) not in old_objects and not is_fake(new))
        kept = {id(old) for old, new in pairs if old is new}
        successors = {id(new) for _, new in changed.values()}
        self._require(len(successors) == len(changed) and kept.isdisjoint(successors), or_peel=True)
        return changed, kept

    def _added(self) -> tuple[Tensors, Tensors]:
        """Return the tensor that the first iteration added to each stacked list, and the same for the second."""
        first, second = [], []
        for stacked_list, items in zip(self._stacked_lists, self._after_first):
            [(at_front, item)] = stacked_list.added
            rest = items[1:] if at_front else items[:-1]
            self._require(all(a is b for a, b in zip(rest, stacked_list.before)), or_peel=True)
            first.append(items[0 if at_front else -1])
            second.append(item)
        self._require(all(map(is_fake, first + second)))
        return first, second

    def close(self) -> None:
        """Check that the two iterations do the same, and record the loop operator."""
        first, second = self.iterations
        (changed, kept), (first_ys, ys) = self._changes(), self._added()
        second.tape.note([*ys, *(row.fake for row in second.writes)])
        carried: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        while more := {key: changed[key] for key in second.tape.free if key in changed and key not in carried}:
            carried |= more
            second.tape.note([new for _, new in more.values()])
        sliced = _sliced([*second.reads, *second.writes])
        self._require(kept.isdisjoint(carried) and changed.keys().isdisjoint(map(id, sliced)), or_peel=True)

        olds, news = [old for old, _ in carried.values()], [new for _, new in carried.values()]
        (one, earlier), (other, later) = _described(first, [*olds, *first_ys]), _described(second, [*news, *ys])
        self._require(one == other, or_peel=True)
        at_first = dict(zip(map(id, later), earlier))
        others = [tensor for key, tensor in second.tape.free.items() if key not in carried]
        self._require(all(at_first[id(t)] is t for t in (*others, *sliced)), or_peel=True)
        starts = [at_first[id(old)] for old in olds]
        self._require(all(kind_of(a) == kind_of(b) == kind_of(c) for a, b, c in zip(starts, olds, news)), or_peel=True)
        self._require(set(map(id, _made(first))).isdisjoint(map(id, starts)), or_peel=True)

        updated = [t for t in others if self._is_updated(t)]
        shared = [t for t in others if not self._is_updated(t)]
        self._require(set(map(storage_id, ys)).isdisjoint(map(storage_id, shared)))  # or the list holds one tensor
        self._check_memory(updated, [*olds, *shared, *_sliced(second.reads)], [*news, *ys])
        self._record([*starts, *updated], [*olds, *updated], [*news, *updated], shared, ys)

    def _is_updated(self, tensor: torch.Tensor) -> bool:
        return version(tensor) != self._versions.get(id(tensor), version(tensor))

    def _check_memory(self, updated: Tensors, read: Tensors, results: Tensors) -> None:
        """Require that what a step writes to shares its memory with nothing else."""
        written = [storage_id(tensor) for tensor in (*updated, *_sliced(self._second.writes))]
        self._require(len(set(written)) == len(written) and set(written).isdisjoint(map(storage_id, (*read, *results))))
        self._require(not any(map(self._is_updated, read)))
        self._require(not any(map(fakes.is_constant, updated)))
        self._require(not any(t.requires_grad and (t.is_leaf or not self._second.grad_enabled) for t in updated))

    def _record(self, starts: Tensors, olds: Tensors, news: Tensors, shared: Tensors, ys: Tensors) -> None:
        r, iteration = self.r, self._second
        outputs = [*news, *ys, *(row.fake for row in iteration.writes)]
        in_place = [index for index, old in enumerate(olds) if old is news[index]]

        def body(*inputs: torch.Tensor) -> Tensors:
            given = [tensor.clone() if index in in_place else tensor for index, tensor in enumerate(inputs)]
            rows = given[len(olds) : len(olds) + len(iteration.reads)]
            recorded = [*olds, *(row.fake for row in iteration.reads), *shared]
            replay = r.replay(recorded, [*given[: len(olds)], *rows, *given[len(given) - len(shared) :]])
            return replay.run(iteration.tape, outputs)

        xs = [self._rows(row) for row in iteration.reads]
        xs = xs or [r.operate(torch.zeros, iteration.count, dtype=torch.bool, device="cpu")]  # only for its length
        feeding = scan_tracing.feeding(news, outputs)
        tracked = [start.requires_grad or old.requires_grad for start, old in zip(starts, olds)]
        results = iter(scan_tracing.loop(r, body, starts, xs, shared, tracked=tracked, is_custom=self.is_custom))

        sources = [*starts, *shared, *_sliced(iteration.reads)]
        storages = list(map(storage_id, (*sources, *outputs)))
        repeated = {storage for storage in storages[len(sources) :] if storages.count(storage) > 1}
        aliased = [t for t in (*sources, *news) if storage_id(t) in repeated]
        r.loops.stale.update((id(tensor), (tensor, self._loop)) for each in self.iterations for tensor in _made(each))
        for old, new in zip(olds, news):
            if old is new:
                r.operate(torch.Tensor.copy_, old, next(results))
            else:
                fakes.swap(new, final := next(results))  # the variables that hold it now hold the loop's result
                entry = next(e for e in reversed(r.tapes[-1].entries) if any(made is final for made in e.results))
                entry.results[[made is final for made in entry.results].index(True)] = new
                del r.loops.stale[id(new)]
                if id(new) in feeding:
                    r.loops.finals[id(new)] = new, self._loop
        for stacked_list in self._stacked_lists:
            [(at_front, _)], stacked = stacked_list.added, next(results)
            rows = Rows(r.operate(torch.flip, stacked, (0,)) if at_front else stacked)
            stacked_list.items[:] = [rows, *stacked_list.before] if at_front else [*stacked_list.before, rows]
            stacked_list.iteration = None
            aliased.append(rows.stacked)
        for row in iteration.writes:
            self._require(window := iteration.window(row))
            written = r.operate(_in_place_of, next(results), row.dim, row.at.induction.affine.stride)
            r.operate(torch.Tensor.__setitem__, row.tensor, window, written)
        r.loops.copies += [(t, version(t), self._loop) for t in aliased if not any(t is olds[i] for i in in_place)]

    def _rows(self, row: Row) -> torch.Tensor:
        """Return all the slices that the loop reads, stacked in the order of its steps."""
        r, iteration = self.r, self._second
        window = iteration.window(row)
        key = window or (*[slice(None)] * row.dim, iteration.column(row.at, torch.int64))
        taken = r.operate(torch.Tensor.__getitem__, row.tensor, key)
        return r.operate(_by_steps, taken, row.dim, row.at.induction.affine.stride if window else 1)


def _by_steps(tensor: torch.Tensor, dim: int, stride: int) -> torch.Tensor:
    return tensor.movedim(dim, 0) if stride > 0 else tensor.movedim(dim, 0).flip(0)


def _in_place_of(rows: torch.Tensor, dim: int, stride: int) -> torch.Tensor:
    return (rows if stride > 0 else rows.flip(0)).movedim(0, dim)


def _sliced(rows: list[Row]) -> Tensors:
    return [row.tensor for row in rows]


def _made(iteration: Iteration) -> Tensors:
    made = [row.fake for row in iteration.reads] + [t for entry in iteration.tape.entries for t in entry.results]
    return [tensor for tensor in made if id(tensor) in iteration.tape.defined]


def _described(iteration: Iteration, outputs: Tensors) -> tuple[object, Tensors]:
    """Return a signature that is equal for two iterations that do the same, and the tensors that it numbers."""

    def text(number: Scalar | int | float | torch.SymInt) -> object:
        return (number.induction.template, *map(text, number.induction.operands)) if is_loop_index(number) else number

    def describe(rows: list[Row]) -> object:
        return [(row.tensor, row.dim, text(row.at), row.fake) for row in rows]

    parts = [describe(iteration.reads), describe(iteration.writes), [e.work for e in iteration.tape.entries], outputs]
    return signature({}, parts), list({id(tensor): tensor for tensor in tensors_in(parts)}.values())


def check(r: Recording, results: Tensors) -> None:
    """Restart if an update or an output would reveal that a loop's results are copies, where eager has aliases."""
    for tensor, before, loop in r.loops.copies:
        if version(tensor) != before:
            restart_peeled(r, loop)
    for _, loop in filter(None, map(r.loops.stale.get, map(id, results))):
        restart_peeled(r, loop, tail=1)
    if finals := list(filter(None, map(r.loops.finals.get, map(id, results)))):
        edges = {edge for node in autograd_nodes(results) for edge in node.next_functions}
        edges |= {(tensor.grad_fn, tensor.output_nr) for tensor in results}
        for final, loop in finals:
            if sum(node is final.grad_fn for node, _ in edges) > 1:  # a hook on it would miss their gradient
                restart_peeled(r, loop, tail=1)
    has_others = sum(tensor.requires_grad for tensor in results) > 1
    for row, index, loop in r.loops.picked:  # no other tensor depends on a row, as it would on eager's item
        if id(row) in map(id, r.loops.targets) or (has_others and id(row) in map(id, results)):
            restart_peeled(r, loop, tail=int(index == -1))
    returned = set(map(storage_id, results))
    visible = returned | {storage_id(entry.fake) for entry in r.inputs.values()}
    copies = {
        loop: {storage_id(t) for t, _, origin in r.loops.copies if origin == loop} for _, _, loop in r.loops.copies
    }
    for loop, own in copies.items():
        apart = own & visible.union(*(others for other, others in copies.items() if other != loop))
        if len(apart) > 1 and apart & returned:
            restart_peeled(r, loop, tail=1)


def stale_loop(r: Recording, failure: BaseException) -> Line:
    """Return the loop to blame if a replay failed for want of a tensor that was made inside an iteration."""
    return r.loops.stale.get(failure.args[0], (None, None))[1] if isinstance(failure, UnknownTensor) else None


def blame(r: Recording, failure: BaseException) -> bool:
    """Peel or unroll the loops that may have caused a failure, and tell whether there were any."""
    if r.loops.iteration:
        peel_more(r, r.loops.iteration.loop)
    elif loop := stale_loop(r, failure):
        peel_more(r, loop, tail=1)
    elif counting := [watch.loop for watch in r.loops.watches if watch.counters]:
        r.choices.counters.update(dict.fromkeys(counting))
    elif isinstance(failure, Exception) and (r.loops.rolled or r.loops.repeated):
        r.choices.peels.update(dict.fromkeys(r.loops.rolled))
        r.choices.counters.update(dict.fromkeys(r.loops.repeated))
    else:
        return False
    return True
