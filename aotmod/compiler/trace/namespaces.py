"""Classes, modules, functions, enum members and thread-locals: objects that take no hooks, so that reads of their
attributes can only be found in the code."""

from __future__ import annotations

import enum
import threading
import types
from typing import TYPE_CHECKING, Any

from ...plan.constants import MISSING
from ...plan.paths import lookup
from . import trust
from .bytecode import analyse

if TYPE_CHECKING:
    from .observer import Observer

ANY_NAME = "*"


def is_namespace(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, (type, types.ModuleType, threading.local, enum.Enum)) or kind in (
        types.SimpleNamespace,
        types.FunctionType,
    )


class Namespaces:
    """``Config.scale`` is followed exactly. Once a namespace is passed around as a value, it has *escaped*, and each of
    its attributes that any running code names is guarded."""

    def __init__(self, observer: Observer) -> None:
        self.observer, self.reads = observer, observer.reads
        self.assigned: set[str] = set()  # the attributes that the running code may set
        self._named: set[str] = set()
        self._escaped: set[int] = set()

    def begin_pass(self) -> None:
        self._named, self._escaped = set(), set()

    def attribute(self, read: int, name: str) -> int:
        """The read of one attribute."""
        value = self.reads.values[read]
        if type(value) is types.SimpleNamespace:
            self.reads.guard(read, "kind", "SimpleNamespace")
            self.observer.forbid_stand_in(value)
        else:
            self.observer.values.guard(read)
        if lookup(type(value), name) is MISSING and not isinstance(value, threading.local):
            if isinstance(value, type):
                return self.reads.take(read, "lookup", name)
            if name in vars(value):
                return self.reads.take(self.reads.take(read, "vars"), "item", name)
        return self.reads.take(read, "getattr", name)

    def enter(self, code: types.CodeType) -> None:
        analysis = analyse(code)
        self.assigned |= analysis.assigned | ({ANY_NAME} if {"setattr", "delattr"} & set(code.co_names) else set())
        if names := (analysis.attributes | {"vars"} & set(code.co_names)) - self._named:
            self._named |= names
            for read in sorted(self._escaped):
                self._see(read, names)

    def escape(self, read: int) -> None:
        value = self.reads.values[read]
        is_library = isinstance(value, (type, types.FunctionType)) and not trust.is_users(value.__module__)
        if read in self._escaped or is_library or type(value) is types.SimpleNamespace:
            return
        self._escaped.add(read)
        if isinstance(value, threading.local):
            self.observer.see_step(read, "getattr", "__dict__", raw=True)
        else:
            self.observer.raw.watch_attributes(value)
            self._see(read, self._named)

    def _see(self, read: int, names: set[str]) -> None:
        value = self.reads.values[read]
        if isinstance(value, threading.local):
            return
        if isinstance(value, type) and "vars" in names:
            names = names | {name for name in vars(value) if not name.startswith("_")}
        for name in sorted(names):
            stored = lookup(value, name) if isinstance(value, type) else vars(value).get(name, MISSING)
            # A method gets its guards if and when it runs.
            if (
                stored is not MISSING
                and name[:2] != "__"
                and not (isinstance(value, type) and hasattr(stored, "__get__"))
            ):
                self.observer.see(self.attribute(read, name), raw=True)
