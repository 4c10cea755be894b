"""Watches the attributes of the user's own objects, which keep their identity and their class.

For the length of a trace their classes get attribute hooks. In any other thread the hooks only pass through. In the
tracing thread they record each read, and keep each write away from the object.
"""

from __future__ import annotations

import types
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from ...plan.constants import MISSING
from ...plan.paths import builtin_base, contents, lookup, raw_state, slot, slot_names
from ...runtime.call.effect_source import fill, make
from .containers import DictStandIn
from .failure import MOVE_OUT
from .raw import CONTAINERS, same_objects

if TYPE_CHECKING:
    from .observer import Observer

_HOOKS = ("__getattribute__", "__setattr__", "__delattr__")
_COPYING = ("__reduce_ex__", "__reduce__", "__getstate__")  # in C, these read an object past its hooks
MODULE_FIELDS = frozenset(vars(torch.nn.Module())) - {"training"}
_DOOMED = object()  # on a scratch object, the attribute that is to be deleted


class Namespace(types.SimpleNamespace):
    """Stands in for a SimpleNamespace, whose class takes no hooks."""

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, types.SimpleNamespace) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return repr(types.SimpleNamespace(**vars(self)))


@dataclass
class Record:
    read: int
    class_read: int
    slots: dict[str, Any] = field(default_factory=dict)  # those that have been written
    written: set[str] = field(default_factory=set)


class Attributes:
    def __init__(self, observer: Observer) -> None:
        self.observer, self.reads = observer, observer.reads
        self.records: dict[int, Record] = {}  # by id; for one pass
        self._scratch: dict[int, Any] = {}
        self._peeked: set[str] = set()
        self._own: dict[type, dict[str, Any]] = {}  # what the hooks replaced

    def begin_pass(self) -> None:
        self.records, self._scratch, self._peeked = {}, {}, set()

    def hook(self, cls: type) -> None:
        if cls in self._own:
            return
        own = self._own[cls] = {name: vars(cls).get(name) for name in _HOOKS}

        def wrap(name: str, watch: Any) -> Any:
            def hook(obj: Any, *args: Any) -> Any:
                if self.observer.watching() and (result := watch(cls, obj, *args)) is not NotImplemented:
                    return result
                return own[name](obj, *args) if own[name] else getattr(super(cls, obj), name)(*args)

            return hook

        for name, watch in zip(_HOOKS, (self._get, self._set, self._set)):
            type.__setattr__(cls, name, wrap(name, watch))

    def unhook(self) -> None:
        for cls, own in self._own.items():
            for name, original in own.items():
                type.__setattr__(cls, name, original) if original else type.__delattr__(cls, name)

    def own_items(self, cls: type) -> dict[str, Any]:
        """A class's ``__dict__`` without the hooks."""
        items = {**vars(cls), **self._own.get(cls, {})}
        return {name: value for name, value in items.items() if value is not None or name not in _HOOKS}

    def _original(self, cls: type, obj: Any, name: str) -> Any:
        bases = type(obj).__mro__
        found = (self._own.get(base, vars(base)).get(name) for base in bases[bases.index(cls) :])
        return next(filter(None, found))

    def _get(self, cls: type, obj: Any, name: str) -> Any:
        observer, record = self.observer, self.records.get(id(obj))
        if record is None:  # an object that forward made: only its class was there before
            if not name.startswith("__") and lookup(type(obj), name) is not MISSING:
                observer.see_class_attribute(type(obj), name)
            return NotImplemented
        self._collect(obj)
        real = self.reads.values[record.read]
        if name == "__class__":
            return observer.see(record.class_read)
        if name in _HOOKS:
            return NotImplemented
        if name == "__dict__" and slot(real, name) is not MISSING:
            return self._entries(record)
        stored = lookup(self.reads.values[record.class_read], name)
        binds = hasattr(type(stored), "__get__")
        if name in _COPYING and type(stored) is types.MethodDescriptorType:
            return stored.__get__(self._replica(record))
        if type(stored) is property and type(getattr(stored.fget, "__self__", None)) is types.MemberDescriptorType:
            stored, name = stored.fget.__self__, stored.fget.__self__.__name__  # type: ignore[union-attr]
        is_slot = type(stored) is types.MemberDescriptorType
        if isinstance(self._original(cls, obj, "__getattribute__"), types.FunctionType) and name not in record.written:
            if is_slot or not binds:  # the class's own code picks the value, so each call runs that code
                if record.written:
                    observer.refuse(f"reads a changed {cls.__name__} through its own __getattribute__", MOVE_OUT)
                return self._present(observer.see_step(record.read, "getattr", name), obj, name)
        if is_slot:
            return self._present(self._slot(record, name), obj, name)
        if not hasattr(type(stored), "__set__") and slot(real, "__dict__") is not MISSING:
            if (value := self._find(record, name)) is not MISSING:
                if stored is MISSING and name not in MODULE_FIELDS:
                    observer.see_step(record.class_read, "lookup", name)  # a property, added later, would win
                return value
        value = self._present(observer.see_step(record.class_read, "lookup", name, raw=binds), obj, name)
        return type(value).__get__(value, obj, self.reads.values[record.class_read]) if binds else value

    @staticmethod
    def _present(value: Any, obj: Any, name: str) -> Any:
        if value is MISSING:
            raise AttributeError(f"{type(obj).__name__!r} object has no attribute {name!r}")
        return value

    def _entries(self, record: Record) -> Any:
        """The object's ``__dict__``: a stand-in, or the real one if ``forward`` holds that too."""
        return self.observer.see_step(record.read, "vars")

    def _find(self, record: Record, name: str) -> Any:
        entries = self._entries(record)
        return entries.find(name) if type(entries) is DictStandIn else dict.get(entries, name, MISSING)

    def _replica(self, record: Record) -> Any:
        """A new object with all that the real one holds as of now."""
        real = self.reads.values[record.read]
        replica = make(self.reads.values[record.class_read])
        if builtin_base(type(real)) in CONTAINERS:
            fill(replica, contents(real))
        for name in slot_names(type(real)):
            if (value := self._slot(record, name)) is not MISSING:
                object.__setattr__(replica, name, value)
        if slot(real, "__dict__") is not MISSING:
            slot(replica, "__dict__").update(self._entries(record))
        return replica

    def _slot(self, record: Record, name: str) -> Any:
        return record.slots[name] if name in record.slots else self.observer.see_step(record.read, "slot", name)

    def peek(self, names: set[str]) -> None:
        """Code that uses ``object.__getattribute__`` gets past the hooks. Guard these names on every object."""
        self._peeked |= names
        for record in list(self.records.values()):
            self._peek_into(record)

    def _peek_into(self, record: Record) -> None:
        real = self.reads.values[record.read]
        for name in sorted(self._peeked and self._peeked & raw_state(real).keys()):
            if name in record.written:
                self.observer.refuse(f"reads {name} through __getattribute__ after setting it", MOVE_OUT)
            self.observer.see_step(record.read, "slot", name, raw=True)

    def track(self, obj: Any, record: Record) -> None:
        self.hook(type(obj))
        self.records[id(obj)] = record
        self._peek_into(record)

    def _set(self, cls: type, obj: Any, name: str, *value: Any) -> Any:
        """Let the class's own code write to an empty scratch object, and collect what arrives there."""
        record = self.records.get(id(obj))
        if record is None:
            return NotImplemented
        if name in ("__class__", "__dict__") or hasattr(type(obj), "__del__"):
            self.observer.refuse(f"sets {name} on a {type(obj).__name__}, which cannot be replayed", MOVE_OUT)
        self._collect(obj)
        stored, setter = lookup(type(obj), name), self._original(cls, obj, "__setattr__" if value else "__delattr__")
        real = self.reads.values[record.read]
        if type(stored) is property:
            self.observer.see_step(record.class_read, "lookup", name, raw=True)
            if type(stored.fset) is types.FunctionType and type(setter) is not types.FunctionType:
                return NotImplemented  # the property's own writes come back here
        scratch, is_container = make(type(obj)), builtin_base(type(obj)) in CONTAINERS
        self._scratch[id(scratch)], self.records[id(scratch)] = scratch, record
        self.observer.stand_for(scratch, record.read)
        before = contents(real) if is_container else ()
        if is_container:
            fill(scratch, before)
        exists = self._slot(record, name) if name in slot_names(type(obj)) and not value else MISSING
        if not value and type(stored) is not property and slot(real, "__dict__") is not MISSING and exists is MISSING:
            exists = self._find(record, name)
        if exists is not MISSING:
            object.__setattr__(scratch, name, _DOOMED)
        setter(scratch, name, *value)
        if exists is not MISSING and name not in raw_state(scratch):
            self._write(record, type(obj), name, MISSING)
        self._collect(scratch)
        if is_container and not same_objects(before, contents(scratch)):
            fill(real, contents(scratch))  # its contents are raw, so this is found and undone later
        return None

    def _collect(self, scratch: Any) -> None:
        for name, value in raw_state(scratch).items() if id(scratch) in self._scratch else ():
            if value is not _DOOMED:
                if name in slot_names(type(scratch)):
                    lookup(type(scratch), name).__delete__(scratch)
                else:
                    del slot(scratch, "__dict__")[name]
                self._write(self.records[id(scratch)], type(scratch), name, value)

    def _write(self, record: Record, cls: type, name: str, value: Any) -> None:
        """A value of MISSING deletes the attribute."""
        record.written.add(name)
        arguments = [name] if value is MISSING else [name, value]
        if name in slot_names(cls):
            record.slots[name] = value
            self.observer.write("delslot" if value is MISSING else "setslot", record.read, *arguments)
        else:
            entries = self._entries(record)
            methods = DictStandIn if type(entries) is DictStandIn else dict
            getattr(methods, "__delitem__" if value is MISSING else "__setitem__")(entries, *arguments)
