"""Watches the attributes of the user's own objects, which keep their identity and their class.

For the length of a trace their classes get attribute hooks. In any other thread the hooks only pass through. In the
tracing thread they record each read, and keep each write away from the object.
"""

from __future__ import annotations

import types
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from ..plan.constants import MISSING
from ..plan.paths import lookup, raw_state, slot, slot_names
from ..runtime.effect_source import make
from .failure import MOVE_OUT

if TYPE_CHECKING:
    from .observer import Observer

_HOOKS = ("__getattribute__", "__setattr__", "__delattr__")
_MODULE_FIELDS = frozenset(vars(torch.nn.Module())) - {"training"}


class Namespace(types.SimpleNamespace):
    """Stands in for a SimpleNamespace, whose class takes no hooks."""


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
        self._own: dict[type, dict[str, Any]] = {}  # what the hooks replaced

    def begin_pass(self) -> None:
        self.records, self._scratch = {}, {}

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
        if type(stored) is property and type(getattr(stored.fget, "__self__", None)) is types.MemberDescriptorType:
            stored, name = stored.fget.__self__, stored.fget.__self__.__name__  # type: ignore[union-attr]
        is_slot = type(stored) is types.MemberDescriptorType
        if isinstance(self._original(cls, obj, "__getattribute__"), types.FunctionType) and name not in record.written:
            if is_slot or not binds:  # the class's own code picks the value, so each call runs that code
                if record.written:
                    observer.refuse(f"reads a changed {cls.__name__} through its own __getattribute__", MOVE_OUT)
                return self._present(observer.see_step(record.read, "getattr", name), obj, name)
        if is_slot:
            value = record.slots[name] if name in record.slots else observer.see_step(record.read, "slot", name)
            return self._present(value, obj, name)
        if not hasattr(type(stored), "__set__") and slot(real, "__dict__") is not MISSING:
            if (value := self._entries(record).find(name)) is not MISSING:
                if stored is MISSING and name not in _MODULE_FIELDS:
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
        return self.observer.see_step(record.read, "vars")

    def _set(self, cls: type, obj: Any, name: str, *value: Any) -> Any:
        """Let the class's own code write to an empty scratch object, and collect what arrives there."""
        record = self.records.get(id(obj))
        if record is None:
            return NotImplemented
        if name in ("__class__", "__dict__") or hasattr(type(obj), "__del__"):
            self.observer.refuse(f"sets {name} on a {type(obj).__name__}, which cannot be replayed", MOVE_OUT)
        self._collect(obj)
        scratch = make(type(obj))
        self._scratch[id(scratch)], self.records[id(scratch)] = scratch, record
        self.observer.stand_for(scratch, record.read)
        stored = lookup(type(obj), name)
        if stored is not MISSING and type(stored) is property:
            self.observer.see_step(record.class_read, "lookup", name, raw=True)
        deletes = not value and type(stored) is not property
        if deletes and (name in self._entries(record) if stored is MISSING else hasattr(obj, name)):
            object.__setattr__(scratch, name, _DOOMED)
        else:
            deletes = False
        self._original(cls, obj, "__setattr__" if value else "__delattr__")(scratch, name, *value)
        if deletes and name not in raw_state(scratch):
            self._write(record, type(obj), name, MISSING)
        self._collect(scratch)
        return None

    def _collect(self, scratch: Any) -> None:
        if id(scratch) in self._scratch:
            for name, value in raw_state(scratch).items():
                if value is not _DOOMED:
                    object.__delattr__(scratch, name) if name in slot_names(type(scratch)) else slot(
                        scratch, "__dict__"
                    ).pop(name)
                    self._write(self.records[id(scratch)], type(scratch), name, value)

    def _write(self, record: Record, cls: type, name: str, value: Any) -> None:
        record.written.add(name)
        if name in slot_names(cls):
            record.slots[name] = value
            self.observer.write(*(("delslot", record.read, name) if value is MISSING else ("setslot", record.read, name, value)))
        elif value is MISSING:
            del self._entries(record)[name]
        else:
            self._entries(record)[name] = value


_DOOMED = object()
