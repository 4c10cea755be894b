"""The list of what ``forward`` read, each entry with its path, its value and its guard."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from ...plan import paths
from ...plan.constants import encode
from ...plan.paths import Read
from ...runtime.call.guard_source import STEP_HELPERS


@functools.cache
def _stepper(step: str) -> Callable[..., Any]:
    return eval(f"lambda parent, arg, objects: {paths.STEPS[step].format('parent', 'arg')}", dict(STEP_HELPERS))


class Reads:
    def __init__(self, *roots: Any) -> None:
        self.list = [Read(0, name) for name in paths.ROOTS]
        self.values = list(roots)
        self.first: dict[int, int] = {}  # by id: the read that first found an object
        self.objects: list[Any] = []
        self.hidden: dict[int, Any] = {}  # by the id of something that the trace installed: what is usually there
        self._taken: dict[tuple[int, str, str], int] = {}

    def take(self, parent: int, step: str, arg: Any = None) -> int:
        """Take one step on the real objects, once."""
        encoded = encode(arg)
        key = parent, step, repr(encoded)
        if key not in self._taken:
            given = self.values[arg] if paths.keyed_by_read(step) else arg
            value = _stepper(step)(self.values[parent], given, self.objects)
            self.values.append(self.hidden.get(id(value), value))
            self.list.append(Read(parent, step, encoded))
            self._taken[key] = len(self.list) - 1
        return self._taken[key]

    def guard(self, index: int, guard: str, expect: Any = None) -> None:
        self.list[index].guard, self.list[index].expect = guard, expect

    def constant(self, parent: int, step: str, arg: Any = None) -> Any:
        index = self.take(parent, step, arg)
        self.guard(index, "const", encode(self.values[index]))
        return self.values[index]

    def identify(self, index: int) -> int:
        """The first read of this read's object. A later read only has to find the same object again."""
        first = self.first.setdefault(id(self.values[index]), index)
        if first < index:
            self.guard(index, "same", first)
        elif first > index:  # taken earlier, but not looked at until now
            self.guard(self.take(index, "itself"), "same", first)
        return first

    def by_name(self, value: Any) -> int | None:
        """A path to a class or a module through ``sys.modules``."""
        is_module = isinstance(value, type(sys))
        name = value.__name__ if is_module else getattr(value, "__module__", None)
        names = [] if is_module else getattr(value, "__qualname__", "<locals>").split(".")
        found = sys.modules.get(name) if isinstance(name, str) else None
        for part in names:
            found = getattr(found, "__dict__", {}).get(part)
        if found is not value:
            return None
        index = self.take(0, "module", name)
        for depth, part in enumerate(names):
            index = self.take(index, "lookup", part) if depth else self.take(self.take(index, "vars"), "item", part)
        return index

    def by_reference(self, value: Any) -> int:
        self.objects.append(value)
        return self.take(0, "object", len(self.objects) - 1)

    def label(self, index: int) -> str:
        return paths.label(self.list, index)

    def root(self, index: int) -> str:
        return paths.root(self.list, index)
