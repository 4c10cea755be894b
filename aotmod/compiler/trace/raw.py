"""Mutable things that ``forward`` gets with no stand-in, such as a global list.

All that they hold counts as read. What ``forward`` does to them is found by comparison afterwards, and undone.
"""

from __future__ import annotations

import collections
import contextvars
import operator
import random
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ...plan.constants import MISSING, is_constant
from ...plan.errors import Fallback
from ...plan.paths import contents, raw_state
from ...runtime.call.effect_source import fill
from .failure import MOVE_OUT, PASS_TENSORS
from .namespaces import ANY_NAME, is_namespace

if TYPE_CHECKING:
    from .observer import Observer

CONTAINERS = (list, dict, set, collections.OrderedDict, collections.defaultdict, collections.deque)
MAX_ENTRIES = 4096

KEEP_ON_MODULE = "Only writes to the module and its arguments are replayed. Keep it there, or return it."


def same_objects(a: Any, b: Any) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))


def random_state_methods(value: Any) -> tuple[Callable[[], Any], Callable[[Any], None]] | None:
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate, value.setstate
    if type(value).__module__.startswith("numpy.random"):
        source = getattr(value, "bit_generator", None)
        if source is not None:
            return lambda: source.state, lambda state: setattr(source, "state", state)
        if hasattr(value, "get_state"):
            return value.get_state, value.set_state
    return None


class Raw:
    def __init__(self, observer: Observer) -> None:
        self.observer, self.reads = observer, observer.reads
        self.exposed: dict[int, tuple[int, tuple[Any, ...], tuple[str, int]]] = {}  # by id; for one pass
        self.unguarded: set[int] = set()  # reads of outside containers that forward writes to
        self._undo: dict[int, Callable[[], Fallback | None]] = {}

    def expose(self, read: int) -> None:
        container = self.reads.values[read]
        if id(container) in self.exposed:
            return
        before = contents(container)
        self.exposed[id(container)] = read, before, self.observer.frames.place
        if len(before) > MAX_ENTRIES:
            self.observer.refuse(
                f"uses {self.reads.label(read)}, which is too large to check on every call", PASS_TENSORS
            )
        if isinstance(container, collections.deque):
            self.reads.constant(read, "getattr", "maxlen")
        if type(container) is dict and is_constant(tuple(container)):
            steps = [(read, "item", key) for key in self.reads.constant(read, "keys")]
        else:
            source = read if type(container) is list else self.reads.take(read, "contents")
            steps = [(source, "index", index) for index in range(self.reads.constant(source, "len"))]
        for step in steps:
            self.observer.see_step(*step, raw=True)

    def entry(self, read: int, key: Any, subscript: bool) -> int | None:
        """The read of one entry of a dict, list or set, if a path can name its key."""
        container, take = self.reads.values[read], self.reads.take
        if id(container) in self.exposed or self.observer.has_stand_in(container):
            return None
        kind = type(container)
        if kind is dict and isinstance(key, type) and (key_read := self.observer.locate(key, or_fail=False)):
            found = take(read, "item_at", key_read)
        elif kind in (dict, set) and is_constant(key):
            found = take(read, "item" if kind is dict else "member", key)
        elif kind is list and subscript and type(key) is int and -len(container) <= key < len(container):
            found = take(read, "index", key)
        else:
            return None
        self.reads.guard(read, "kind", kind.__name__)
        self.observer.forbid_stand_in(container)
        return found

    def watch(self, value: Any, get: Callable[[], Any], restore: Callable[[Any], Any], cause: str, repair: str) -> None:
        """``get`` must give equal results before and after the pass."""
        if id(value) not in self._undo:
            before, place = get(), self.observer.frames.place

            def undo() -> Fallback | None:
                if get() == before:
                    return None
                restore(before)
                return Fallback(cause, repair, *place)

            self._undo[id(value)] = undo

    def watch_random(self, generator: Any) -> None:
        get, restore = random_state_methods(generator)  # type: ignore[misc]
        saved = get()
        cause, repair = "draws a Python or NumPy random number", "Draw it with torch, or pass it in as a tensor."
        self.watch(generator, lambda: _fingerprint(get()), lambda _: restore(saved), cause, repair)

    def watch_variable(self, variable: contextvars.ContextVar[Any]) -> None:
        """Each pass runs in a copy of the context, so there is nothing to restore."""
        self.watch(
            variable, lambda: id(variable.get(MISSING)), id, f"sets the context variable {variable.name}", MOVE_OUT
        )

    def watch_attributes(self, owner: Any) -> None:
        """For a namespace, and for an object written to past its hooks, as by ``object.__setattr__``."""
        if id(owner) in self._undo:
            return
        observer, base = self.observer, type if isinstance(owner, type) else object
        state = (lambda: dict(vars(owner))) if base is type else (lambda: raw_state(owner))
        saved, place = state(), observer.frames.place

        def undo() -> Fallback | None:
            now, assigned = state(), observer.namespaces.assigned
            changed = {name for name in now | saved if now.get(name, MISSING) is not saved.get(name, MISSING)}
            changed = {
                name for name in changed if name[:2] != "__" and not observer.builtins.is_replacement(now.get(name))
            }
            if not (observer.frames.bypasses_hooks or (is_namespace(owner) and ANY_NAME in assigned)):
                changed &= assigned if is_namespace(owner) else set()  # any other change is another thread's
            for name in changed:
                base.__setattr__(owner, name, saved[name]) if name in saved else base.__delattr__(owner, name)
            title = getattr(owner, "__name__", None) if is_namespace(owner) else type(owner).__name__
            return (
                Fallback(f"changes {title}.{min(changed)}, which is not replayed", KEEP_ON_MODULE, *place)
                if changed
                else None
            )

        self._undo[id(owner)] = undo

    def finish(self) -> Fallback | None:
        """Undo every change. Log those that can be replayed, and describe the first that cannot."""
        problems = [undo() for undo in self._undo.values()]
        for read, before, place in self.exposed.values():
            container = self.reads.values[read]
            after = contents(container)
            if same_objects(before, after):
                continue
            if not self.observer.frames.may_mutate and threading.active_count() > 1:
                continue  # another thread's change, which the guards will notice
            fill(container, before)
            added = after if isinstance(container, set) else after[len(before) :]
            grew = (
                set(before) < set(after) if isinstance(container, set) else same_objects(before, after[: len(before)])
            )
            memo = grew and isinstance(container, (dict, set))
            if self.reads.root(read) != "outside" or (memo and not self.observer.tensors.holds_traced(added)):
                self.observer.write("fill", read, after)
            else:
                self.unguarded.add(read)
                problems.append(
                    Fallback(f"changes {self.reads.label(read)}, outside the module", KEEP_ON_MODULE, *place)
                )
        self.exposed, self._undo = {}, {}
        return next(filter(None, problems), None)


def _fingerprint(state: Any) -> Any:
    if isinstance(state, (dict, tuple)):
        return [_fingerprint(part) for part in (state.values() if isinstance(state, dict) else state)]
    return state.tobytes() if hasattr(state, "tobytes") else state
