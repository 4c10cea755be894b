"""Mutable things that ``forward`` gets with no stand-in, such as a global list.

All that they hold counts as read. What ``forward`` does to them is found by comparison afterwards, and undone.
"""

from __future__ import annotations

import collections
import contextvars
import operator
import random
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..plan.constants import MISSING, is_constant
from ..plan.errors import Fallback
from ..plan.paths import contents, raw_state
from ..runtime.effect_source import fill
from .failure import MOVE_OUT, PASS_TENSORS

if TYPE_CHECKING:
    from .observer import Observer

CONTAINERS = (list, dict, set, collections.OrderedDict, collections.defaultdict, collections.deque)
MAX_ENTRIES = 4096

KEEP_ON_MODULE = "Only writes to the module and its arguments are replayed. Keep it there, or return it."


def _same(a: Any, b: Any) -> bool:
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
            self.observer.refuse(f"uses {self.reads.label(read)}, which is too large to check on every call", PASS_TENSORS)
        if type(container) is dict and is_constant(tuple(container)):
            steps = [(read, "item", key) for key in self.reads.constant(read, "keys")]
        else:
            source = read if type(container) is list else self.reads.take(read, "contents")
            steps = [(source, "index", index) for index in range(self.reads.constant(source, "len"))]
        for step in steps:
            self.observer.see_step(*step, raw=True)

    def item(self, read: int, key: Any) -> int | None:
        """The read of one entry of a dict, if a path can name its key."""
        mapping = self.reads.values[read]
        if id(mapping) in self.exposed or self.observer.has_stand_in(mapping):
            return None
        key_read = self.observer.locate(key, or_fail=False) if isinstance(key, type) else None
        if key_read is None and not is_constant(key):
            return None
        self.reads.guard(read, "kind", "dict")
        self.observer.forbid_stand_in(mapping)
        return self.reads.take(read, "item", key) if key_read is None else self.reads.take(read, "item_at", key_read)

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
        self.watch(variable, lambda: id(variable.get(MISSING)), id, f"sets the context variable {variable.name}", MOVE_OUT)

    def watch_attributes(self, owner: Any) -> None:
        """For a class, and for an object written to past its hooks, as by ``object.__setattr__``."""
        is_class = isinstance(owner, type)
        base: Any = type if is_class else object
        state = (lambda: dict(vars(owner))) if is_class else (lambda: raw_state(owner))
        saved = state()

        def get() -> Any:
            trusted = not is_class and not self.observer.frames.bypasses_hooks  # a change is another thread's
            return {name: id(value) for name, value in (saved if trusted else state()).items() if name[:2] != "__"}

        def restore(_: Any) -> None:
            for name, value in state().items():
                if name not in saved:
                    base.__delattr__(owner, name)
                elif value is not saved[name] and name[:2] != "__":
                    base.__setattr__(owner, name, saved[name])

        name = owner.__name__ if is_class else type(owner).__name__
        self.watch(owner, get, restore, f"changes an attribute of {name} in a way that is not replayed", KEEP_ON_MODULE)

    def finish(self) -> Fallback | None:
        """Undo every change. Log those that can be replayed, and describe the first that cannot."""
        problems = [undo() for undo in self._undo.values()]
        for read, before, place in self.exposed.values():
            container = self.reads.values[read]
            after = contents(container)
            if _same(before, after):
                continue
            fill(container, before)
            added = after[len(before) :]
            memo = isinstance(container, dict) and _same(before, after[: len(before)])
            if self.reads.root(read) != "outside" or (memo and not self.observer.tensors.holds_traced(added)):
                self.observer.write("fill", read, after)
            else:
                self.unguarded.add(read)
                problems.append(Fallback(f"changes {self.reads.label(read)}, outside the module", KEEP_ON_MODULE, *place))
        self.exposed, self._undo = {}, {}
        return next(filter(None, problems), None)


def _fingerprint(state: Any) -> Any:
    if isinstance(state, (dict, tuple)):
        return [_fingerprint(part) for part in (state.values() if isinstance(state, dict) else state)]
    return state.tobytes() if hasattr(state, "tobytes") else state
