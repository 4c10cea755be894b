"""Numbers the slots of a chain, and adds the links for what Python computes from the values that it reads.

Each guard comes as soon as its numbers are known, so that nothing runs on a branch that the call does not take.
"""

import functools
import itertools
from collections.abc import Callable, Container, Set
from typing import Any, NamedTuple

import sympy

from ....plan.errors import Place
from ....plan.ir import Computation
from ....plan.plans import GUARDING, Link, Plan
from ....runtime.chain.links import AGAIN, FLAGS, LOOP
from ....runtime.run import raising
from ....runtime.source import names_in
from ..state.shapes import Shapes
from ..state.unbacked import Unbacked

NUMBER, INPUT, RESULT = range(3)


class Slot(NamedTuple):
    """Names a value in a chain, before the slots are numbered."""

    kind: int
    key: Any  # a NUMBER's expression or name, an INPUT's source, or a RESULT's position


class Update(NamedTuple):
    slot: Slot  # of the tensor that a link updates in place
    is_tracked: bool  # by autograd
    is_repeatable: bool = False  # no harm is done if an eager call makes it again


class Draft(NamedTuple):
    """Describes a link whose slots have no numbers yet."""

    operation: str
    operands: list[Slot]
    results: list[Slot]
    source: str = ""
    place: Place | None = None
    creates_graph: bool = False
    updates: tuple[Update, ...] = ()
    expired: Set[str] = frozenset()  # if it ends a loop: the numbers that a round must not use


class LinkOrder:
    def __init__(self, shapes: Shapes, drafts: list[Draft]) -> None:
        self._shapes, self._names, self._unbacked = shapes, shapes.names(), Unbacked(shapes)
        self._numbers = {*self._names.values(), *shapes.scalars.names()}
        self._drafts: list[Draft] = []
        self._known: set[str] = set()  # the unbacked names and expressions that have a slot
        for draft in drafts:
            results = [Slot(NUMBER, self._names.get(s.key, s.key)) if s.kind == NUMBER else s for s in draft.results]
            operands = [self._slot(slot, draft) for slot in draft.operands]
            self._drafts.append(draft._replace(operands=operands, results=results))
            if learned := {slot.key for slot in results if slot.kind == NUMBER}:
                self._known.update(map(str, learned))
                for name, text in self._unbacked.learn(map(str, learned)):
                    operation = "compute" if name and shapes.scalars.can_raise(name) else "call" if name else "expect"
                    self._add(operation, text, draft.place, name)

    def _slot(self, slot: Slot, draft: Draft) -> Slot:
        text = self._shapes.to_python(slot.key) if slot.kind == NUMBER else slot.key
        if slot.kind == RESULT or not self._unbacked.within(text):
            return slot
        if text not in self._known:
            self._add("call", str(text), draft.place, kind=slot.kind)
        return Slot(slot.kind, text)

    def _add(self, operation: str, text: str, place: Place | None, name: str = "", kind: int = NUMBER) -> None:
        names = [each for each in names_in(text) if each in self._numbers]
        results = [] if operation == "expect" else [Slot(kind, name or text)]
        source = f"{', '.join(names)}: {f'[{text}]' if results else text}"
        self._drafts.append(Draft(operation, [Slot(NUMBER, each) for each in names], results, source, place))
        self._known.add(name or text)

    def _close_loop(self, start: int, end: int, computations: dict[str, Computation]) -> None:
        """Check that a round keeps to itself, and have its "again" link name what an unfinished round must restore."""
        (first, *body), last = self._drafts[start:end], self._drafts[end]
        local = {slot for draft in body for slot in draft.results}
        later = (slot for draft in self._drafts[end + 1 :] for slot in draft.operands)
        used = (slot.key for draft in (*body, last) for slot in draft.operands if slot.kind != RESULT)
        if not local.union(first.results).isdisjoint(later) or any(
            last.expired & self._unbacked.within(key) for key in used
        ):
            raise NotImplementedError("it uses a value from another round of a loop")
        unsure = list(itertools.dropwhile(lambda draft: draft.operation not in GUARDING, reversed(body)))
        updates = [update for draft in unsure for update in draft.updates if update.slot not in local]
        draws = (computations[draft.operation].random for draft in unsure if draft.operation in computations)
        if any(update.is_tracked for update in updates) or any(draws):
            raise NotImplementedError("a loop may end after a step that cannot be undone")
        self._drafts[end] = last._replace(operands=[*last.operands, *dict.fromkeys(each.slot for each in updates)])

    def _updates_before(self, may_stop: Callable[[str], bool], skipped: Container[str] = ()) -> list[Update]:
        """Return the updates of inputs ahead of the last link whose operation may stop a call."""
        drafts = list(itertools.dropwhile(lambda draft: not draft.updates, self._drafts))
        last = next((index for index in reversed(range(len(drafts))) if may_stop(drafts[index].operation)), 0)
        updates = (update for draft in drafts[:last] if draft.operation not in skipped for update in draft.updates)
        return [update for update in updates if update.slot.kind == INPUT]

    def fill(self, plan: Plan, computations: dict[str, Computation]) -> list[sympy.Expr]:
        """Give a plan its links and its inputs, and return the expressions of its build symbols."""
        starts = []
        for index, draft in enumerate(self._drafts):
            if draft.operation == LOOP:
                starts.append(index)
            elif draft.operation == AGAIN:
                self._close_loop(starts.pop(), index, computations)
        made = [slot for draft in self._drafts for slot in draft.results]
        given = set(made)
        taken = dict.fromkeys(slot for draft in self._drafts for slot in draft.operands if slot not in given)
        numbers, inputs = ([slot for slot in taken if slot.kind == kind] for kind in (NUMBER, INPUT))
        places = {slot: place for place, slot in enumerate([*numbers, *inputs, *made])}
        for draft in self._drafts:
            takes_unbacked = any(slot.kind == NUMBER and slot in given for slot in draft.operands)
            is_unbacked = takes_unbacked and draft.operation in computations
            place = draft.place if draft.operation in GUARDING else None
            slots = [places[slot] for slot in draft.operands]
            plan.links.append(
                Link(draft.operation, slots, draft.source, place, is_unbacked, len(draft.results), draft.creates_graph)
            )

        @functools.cache
        def can_raise(operation: str) -> bool:
            if operation in computations:
                return raising.can_raise(computations[operation])
            return operation in ("operator", AGAIN)  # the next round may raise

        before_guard = self._updates_before(lambda operation: operation in GUARDING)
        before_error = self._updates_before(can_raise, skipped=FLAGS)
        if any(update.is_tracked for update in before_error):
            raise NotImplementedError("it updates an argument that requires grad, ahead of a part that can raise")
        plan.undone = sorted({places[update.slot] for update in before_guard})
        plan.irreversible = any(update.is_tracked for update in before_guard)
        plan.at_risk = sorted({places[update.slot] for update in before_error if not update.is_repeatable})
        plan.inputs = [slot.key for slot in inputs]
        return [slot.key for slot in numbers]
