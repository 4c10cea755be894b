"""Repeats the reads of an inner call's plan within a run, as if the run had made them itself.

The run thus gets their guards, and a plan fits only if it holds after what the run has written so far.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...plan import paths
from ...plan.constants import MISSING, decode, is_constant
from ...plan.paths import Call, Read
from ...runtime.call.read_walker import KINDS, accessor_function, passes
from . import closures, protocols
from .frames import Stop
from .handlers import attributes
from .interpreter import Interpreter, Native
from .overlay import DictShadow
from .reads import Reads


class CannotFollow(Stop):
    """The inner call must be inlined."""


@dataclass
class _Unseen:
    """Marks a read of the run's that has no guard yet, and may need none."""

    read: int


def _length(vm: Interpreter, container: Any, _: Any) -> Any:
    shadow = vm.overlay.shadow(container)
    return shadow.length() if shadow else len(container)


def _item(vm: Interpreter, mapping: Any, key: Any) -> Any:
    return vm.overlay.find(mapping, key) if type(key) is str else vm.call(dict.get, mapping, key, MISSING)


def _element(vm: Interpreter, sequence: Any, index: Any) -> Any:
    if issubclass(type(sequence), tuple):
        return tuple.__getitem__(sequence, vm.host.specialise(index))
    return vm.call(operator.getitem, sequence, index)


def _contents(vm: Interpreter, container: Any, _: Any) -> tuple[Any, ...]:
    if type(shadow := vm.overlay.shadow(container)) is DictShadow and shadow.holds_hooks():
        return tuple(part for pair in shadow.pairs() for part in pair)
    return paths.contents(vm.overlay.current(container))


# The accessors that look into a container, whose entries the overlay may have changed.
_LOOKS: dict[str, Callable[[Interpreter, Any, Any], Any]] = {
    "item": _item,
    "index": _element,
    "len": _length,
    "plus": lambda vm, number, offset: vm.call(operator.add, number, offset),
    "member": lambda vm, container, key: vm.call(operator.contains, container, key),
    "bool": lambda vm, container, _: protocols.truth(vm, container),
    "keys": lambda vm, container, _: tuple(protocols.iterate(vm, container)),
    "contents": _contents,
}


class Follower:
    """Follows a plan's reads from ``call``, which holds the run's own values, symbols and proxies included."""

    def __init__(self, vm: Interpreter, call: Call, reads: list[Read], objects: list[Any]) -> None:
        self._vm, self._reads, self._objects = vm, reads, objects
        self._found: dict[int, Any] = dict(enumerate(call))

    def value(self, index: int) -> Any:
        """Return what the run's code would get for one of the plan's reads."""
        return self.seen(self._find(index))

    def seen(self, found: Any) -> Any:
        return self._vm.outside.see(found.read) if type(found) is _Unseen else found

    def holds(self, index: int) -> bool:
        """Tell whether a read passes its guard. Any proxy passes a tensor's guard."""
        vm, read = self._vm, self._reads[index]
        if read.guard == "present":
            return vm.call(dict.__contains__, self.value(read.parent), self._key(read))
        if not read.guard and not read.accessor.startswith("index"):  # an element that is only replaced must be there
            return True
        value = self.value(index)
        if read.guard == "same":
            return value is self.value(read.expect)
        if read.guard == "kind":
            return vm.class_of(value) is KINDS[read.expect]
        if read.guard == "tensor":
            return vm.host.is_proxy(value)
        if read.guard == "pin" and (own := vm.outside.read_of(value)) is not None and vm.reads.list[own].guard == "pin":
            return vm.reads.list[own].expect == read.expect
        return passes(read, vm.host.specialise(value) if read.guard == "const" else value)

    def _find(self, index: int) -> Any:
        if index not in self._found:
            self._found[index] = self.access(self._reads[index])
        return self._found[index]

    def _key(self, read: Read) -> Any:
        return self.value(read.arg) if read.accessor in paths.KEYED_BY_READ else decode(read.arg)

    def access(self, read: Read) -> Any:
        vm, accessor, key = self._vm, read.accessor, self._key(read)
        if accessor == "object":
            return self._objects[key]
        if accessor in ("module", "import", "source"):
            return _Unseen(vm.reads.take(0, accessor, key))
        parent = self._find(read.parent)
        if accessor == "lookup" and key in vm.outside.class_writes:
            return vm.lookup(self.seen(parent), key)
        if accessor == "itself":
            return parent
        # The code has never seen the parent, so it cannot have written to it.
        on_the_way = type(parent) is _Unseen and not self._reads[read.parent].guard and accessor != "cell"
        if on_the_way and not accessor.startswith("call"):
            return self._take(parent.read, accessor, key)
        if look := _LOOKS.get(accessor.removesuffix("_at")):
            return look(vm, self.seen(parent), key)
        if accessor.startswith("call"):
            return self._call(parent, accessor, key)
        if accessor == "is_at":
            return vm.outside.are_same(self.seen(parent), key)
        return self._into_object(self.seen(parent), accessor, key)

    def _take(self, source: int | None, accessor: str, key: Any) -> _Unseen:
        lacks_key = accessor in paths.KEYED_BY_READ and (key := self._vm.outside.origin(key)) is None
        if lacks_key or source is None or accessor == "id":
            raise CannotFollow
        return _Unseen(self._vm.reads.take(source, accessor, key))

    def _call(self, function: Any, accessor: str, key: Any) -> Any:
        vm, is_unseen = self._vm, type(function) is _Unseen
        real = vm.reads.values[function.read] if is_unseen else function
        if vm.host.handler(real):  # it reports a setting that the run may change
            return vm.call(self.seen(function), key) if accessor == "call_with" else vm.call(self.seen(function))
        return self._take(function.read if is_unseen else vm.outside.origin(function), accessor, key)

    def _into_object(self, obj: Any, accessor: str, key: Any) -> Any:
        vm = self._vm
        source = None if is_constant(obj) else vm.cell_read(obj) if accessor == "cell" else vm.outside.origin(obj)
        if (closures.is_new(obj) and accessor == "field") or (key == "__dict__" and issubclass(type(obj), type)):
            return attributes.get(vm, obj, key)
        if source is None and vm.host.is_proxy(obj) and accessor in ("type", "vars"):
            return vm.class_of(obj) if accessor == "type" else vm.host.attributes(obj)
        if source is None and accessor in ("type", "vars", "state", "field", "slot", "declared", "cell"):
            return accessor_function(accessor)(obj, key, None)
        if source is not None and accessor in ("slot", "declared", "cell"):
            return vm.overlay.slot(source, key or "cell_contents")
        if accessor.startswith("context") and (value := vm.overlay.variables.get(source or 0, MISSING)) is not MISSING:
            return value
        return self._take(source, accessor, key)


class InnerReads(Reads):
    """Serves the trace of an inner call. It finds what the outer run has written, as real values.

    ``example`` returns a real object for a proxy that the outer run has made.
    """

    def __init__(self, outer: Interpreter, call: Call, example: Callable[[Any], Any]) -> None:
        super().__init__(call)
        self._outer, self._example = outer, example
        self._follower = Follower(outer, call, self.list, self.objects)
        self._as_in_eager = functools.cache(closures.as_in_eager)
        self.failed = False

    def outer_value(self, read: int | Read) -> Any:
        """Return the outer run's value for a read."""
        try:
            follower = self._follower
            return follower.value(read) if isinstance(read, int) else follower.seen(follower.access(read))
        except Stop:
            self.failed = True  # the traced code may catch it
            raise CannotFollow from None

    def _find(self, read: Read, key: Any) -> Any:
        vm = self._outer
        source = vm.outside.read_of(self.values[read.parent])
        shadow = vm.overlay.shadows.get(source or 0)
        slot = "cell_contents" if read.accessor == "cell" else str(read.arg)
        is_written = shadow and shadow.written or (source, slot) in vm.overlay.slots or source in vm.overlay.variables
        is_written = is_written or (read.accessor == "lookup" and read.arg in vm.outside.class_writes)
        value = self.outer_value(read) if is_written else super()._find(read, key)
        if type(value) is Native or (closures.is_new(value) and not (value := self._as_in_eager(value))):
            self.failed = True
            raise CannotFollow
        if vm.host.is_proxy(value):
            return self._example(value) if (own := vm.outside.read_of(value)) is None else vm.reads.values[own]
        return vm.host.hint(value)
