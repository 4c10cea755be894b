"""``gather(fn, self)`` checks the guards that do not depend on the arguments, and gives the references, or None."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from ...plan.constants import MISSING, decode, differs
from ...plan.paths import ROOTS, Read
from ..source import as_tuple, attempt, function_source, run_source
from .describe import describe
from .guard_source import KINDS, GuardWriter, stepper

# Compiling the source costs as much as following the reads this often. For a whole model it would slow the start,
# and mostly for nothing, since the native `Held` takes over.
FOLLOWED_CALLS, FOLLOWED_READS = 64, 2048


def passes(read: Read, value: Any) -> bool:
    """Whether a value meets a guard that needs no other read, as the source that ``GuardWriter`` writes would find."""
    guard, expect = read.guard, read.expect
    if guard == "const" and type(expect) is list:
        return expect == ["missing"] if value is MISSING else not differs(value, expect)
    if guard == "const":
        return type(value) is type(expect) and value == expect
    if guard == "kind":
        return type(value) is KINDS[expect]
    if guard == "pin":
        return describe(value) == expect
    return not value.is_nested if guard == "tensor" else guard != "present" or value is not MISSING


class Gather:
    """``stable`` are the reads that it takes, ``groups`` must be distinct, and ``exported`` are the references."""

    def __init__(
        self, writer: GuardWriter, title: str, stable: list[int], groups: list[list[int]], exported: list[int]
    ) -> None:
        self._writer, self._title = writer, title
        self._stable, self._groups, self._exported = stable, groups, exported
        self._calls = itertools.count()
        self._pins: dict[int, Any] = {}
        self.function: Callable[[Any, Any], Any] = self._follow
        if len(stable) <= FOLLOWED_READS:
            self._compile()

    def source(self) -> str:
        writer = self._writer
        guards = [*writer.reads(self._stable, "return None"), *writer.distinct(self._groups, "return None")]
        references = as_tuple(writer.names[index] for index in self._exported)
        return function_source("gather(fn, self)", [*attempt(guards, "return None"), f"return {references}"])

    def _compile(self) -> None:
        namespace = self._writer.namespace
        slow, self.function = self.function, run_source(self.source(), self._title, namespace)["gather"]
        if namespace.get("held") == slow:
            namespace["held"] = self.function

    def _follow(self, fn: Any, owner: Any) -> Any:
        if (calls := next(self._calls)) >= FOLLOWED_CALLS:
            if calls == FOLLOWED_CALLS:
                self._compile()
            if self.function != self._follow:
                return self.function(fn, owner)
        reads, pins = self._writer.plan.reads, self._pins
        values = [fn, owner] + [None] * len(reads)
        try:
            for index in self._stable:
                read = reads[index]
                if index >= len(ROOTS):
                    values[index] = stepper(read.step)(values[read.parent], decode(read.arg), None)
                value = values[index]
                if read.guard == "same":
                    if value is not values[read.expect]:
                        return None
                elif pins.get(index, pins) is not value:
                    if not passes(read, value):
                        return None
                    if read.guard == "pin":
                        pins[index] = value
        except Exception:
            return None
        if any(len({id(values[index]) for index in group}) < len(group) for group in self._groups):
            return None
        return tuple(values[index] for index in self._exported)
