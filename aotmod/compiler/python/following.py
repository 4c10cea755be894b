"""Takes the reads of a plan for an inner call within a run, as if the run had made them itself.

So the run gets their guards, and a plan fits only if it holds after what the run has written so far.
"""

from __future__ import annotations

import operator
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...plan import paths
from ...plan.constants import MISSING, decode, is_constant
from ...plan.paths import Call, Read
from ...runtime.call.gather import passes
from ...runtime.call.guard_source import KINDS, stepper
from . import protocols
from .course import Stop
from .machine import Machine, Native
from .reads import Reads
from .rewrite import HOOK


class Unfit(Stop):
    """The inner call must be run in place."""


@dataclass
class _Unseen:
    """A read of the run's that has no guard yet, and may need none."""

    read: int


def _length(m: Machine, container: Any, _: Any) -> Any:
    shadow = m.overlay.shadow(container)
    return shadow.length() if shadow else len(container)


def _item(m: Machine, mapping: Any, key: Any) -> Any:
    return m.overlay.find(mapping, key) if type(key) is str else m.call(dict.get, mapping, key, MISSING)


def _element(m: Machine, sequence: Any, index: Any) -> Any:
    if issubclass(type(sequence), tuple):
        return tuple.__getitem__(sequence, m.host.fix(index))
    return m.call(operator.getitem, sequence, index)


# The steps into a container, whose entries the overlay may have changed.
_LOOKS: dict[str, Callable[[Machine, Any, Any], Any]] = {
    "item": _item,
    "index": _element,
    "len": _length,
    "member": lambda m, container, key: m.call(operator.contains, container, key),
    "bool": lambda m, container, _: protocols.truth(m, container),
    "keys": lambda m, container, _: tuple(protocols.iterate(m, container)),
    "contents": lambda m, container, _: paths.contents(m.overlay.current(container)),
}


class Follower:
    """``call`` holds what the run's code has in hand, stand-ins included."""

    def __init__(self, m: Machine, call: Call, reads: list[Read], objects: list[Any]) -> None:
        self._m, self._reads, self._objects = m, reads, objects
        self._found: dict[int, Any] = dict(enumerate(call))

    def value(self, index: int) -> Any:
        """What the run's code would get for a read."""
        return self.seen(self._find(index))

    def seen(self, found: Any) -> Any:
        return self._m.outside.see(found.read) if type(found) is _Unseen else found

    def holds(self, index: int) -> bool:
        """Whether a read meets its guard. Of a proxy it asks only that it is one."""
        m, read = self._m, self._reads[index]
        if read.guard == "present":
            return m.call(dict.__contains__, self.value(read.parent), self._key(read))
        if not read.guard and not read.step.startswith("index"):  # an element that is only replaced must be there
            return True
        value = self.value(index)
        if read.guard == "same":
            return value is self.value(read.expect)
        if read.guard == "kind":
            return m.class_of(value) is KINDS[read.expect]
        if read.guard == "tensor":
            return m.host.is_proxy(value)
        if read.guard == "pin" and (own := m.outside.read_of(value)) is not None and m.reads.list[own].guard == "pin":
            return m.reads.list[own].expect == read.expect
        return passes(read, m.host.fix(value) if read.guard == "const" else value)

    def _find(self, index: int) -> Any:
        if index not in self._found:
            self._found[index] = self.step(self._reads[index])
        return self._found[index]

    def _key(self, read: Read) -> Any:
        return self.value(read.arg) if paths.keyed_by_read(read.step) else decode(read.arg)

    def step(self, read: Read) -> Any:
        m, step, key = self._m, read.step, self._key(read)
        if step == "object":
            return self._objects[key]
        if step in ("module", "import", "source"):
            return _Unseen(m.reads.take(0, step, key))
        parent = self._find(read.parent)
        if step == "itself":
            return parent
        # No code has had the parent in hand, so none can have written to it.
        on_the_way = type(parent) is _Unseen and not self._reads[read.parent].guard and step != "cell"
        if on_the_way and not step.startswith("call"):
            return self._take(parent.read, step, key)
        if look := _LOOKS.get(step.removesuffix("_at")):
            return look(m, self.seen(parent), key)
        if step.startswith("call"):
            return self._call(parent, step, key)
        if step == "is_at":
            return m.outside.are_same(self.seen(parent), key)
        return self._into_object(self.seen(parent), step, key)

    def _take(self, source: int | None, step: str, key: Any) -> _Unseen:
        if paths.keyed_by_read(step) and (key := self._m.outside.origin(key)) is None or source is None or step == "id":
            raise Unfit
        return _Unseen(self._m.reads.take(source, step, key))

    def _call(self, function: Any, step: str, key: Any) -> Any:
        m, is_unseen = self._m, type(function) is _Unseen
        if m.host.model(m.reads.values[function.read] if is_unseen else function):  # a setting that the run may change
            return m.call(self.seen(function), *[key] * (step == "call_with"))
        return self._take(function.read if is_unseen else m.outside.origin(function), step, key)

    def _into_object(self, obj: Any, step: str, key: Any) -> Any:
        m = self._m
        source = None if is_constant(obj) else m.outside.origin(obj)
        if source is None and m.host.is_proxy(obj) and step in ("type", "vars"):
            return m.class_of(obj) if step == "type" else m.host.attributes(obj)
        if source is None and step in ("type", "vars", "state", "field", "slot", "declared"):
            return stepper(step)(obj, key, None)
        if source is not None and step in ("slot", "declared", "cell"):
            return m.overlay.slot(source, key or "cell_contents")
        if step.startswith("context") and (value := m.overlay.variables.get(source or 0, MISSING)) is not MISSING:
            return value
        return self._take(source, step, key)


class InnerReads(Reads):
    """For the trace of an inner call. It finds what the outer run has written, and no stand-ins.

    ``example`` gives a real object for a proxy that the outer run has made.
    """

    def __init__(self, outer: Machine, call: Call, example: Callable[[Any], Any]) -> None:
        super().__init__(call)
        self._outer, self._example = outer, example
        self._follower = Follower(outer, call, self.list, self.objects)
        self.failed = False

    def outer_value(self, read: int | Read) -> Any:
        """What the outer run has for a read."""
        try:
            follower = self._follower
            return follower.value(read) if isinstance(read, int) else follower.seen(follower.step(read))
        except Stop:
            self.failed = True  # the traced code may catch it
            raise Unfit from None

    def _find(self, read: Read, key: Any) -> Any:
        m = self._outer
        source = m.outside.read_of(self.values[read.parent])
        shadow, slot = m.overlay.shadows.get(source or 0), "cell_contents" if read.step == "cell" else str(read.arg)
        is_written = shadow and shadow.written or (source, slot) in m.overlay.slots or source in m.overlay.variables
        value = self.outer_value(read) if is_written else super()._find(read, key)
        if type(value) is Native or (type(value) is types.FunctionType and HOOK in value.__globals__):
            self.failed = True
            raise Unfit
        if m.host.is_proxy(value):
            return self._example(value) if (own := m.outside.read_of(value)) is None else m.reads.values[own]
        return m.host.hint(value)
