"""Guards each value that reaches the code from outside the run.

Every existing object is reached by a read, so one with no read was made in the run. The exceptions are classes,
functions and modules, which are always from outside unless a rewritten frame has defined them.
"""

import collections
import enum
import re
import types
from collections.abc import Callable
from typing import Any

from ...plan import paths
from ...plan.constants import encode, is_constant
from ...runtime.call.describe import describe, is_value_like
from ...runtime.call.read_walker import KINDS
from .frames import PASS_TENSORS, Frames
from .host import Host
from .reads import Reads
from .rewrite import HOOK

MAX_ENTRIES = 4096

INSTANCE_METHOD = next(cls for cls in object.__subclasses__() if cls.__name__ == "instancemethod")  # pybind11's
_BUILTIN = types.BuiltinFunctionType
BOUND_NATIVES: tuple[Any, ...] = (_BUILTIN, types.MethodWrapperType, *_BUILTIN.__subclasses__())
NATIVE_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
_DESCRIBED = (*NATIVE_METHODS, INSTANCE_METHOD, types.GetSetDescriptorType, types.MemberDescriptorType)
_PINNED = (type, types.ModuleType, types.FunctionType, *BOUND_NATIVES, enum.Enum, str, int, float)
_KIND_NAMES = {id(kind): name for name, kind in KINDS.items()}


def is_value(value: object) -> bool:
    """Tell whether the value is immutable, and its class has no code of the user's."""
    kind = type(value)
    if kind in (types.CodeType, re.Pattern) or issubclass(kind, type):
        return not issubclass(kind, type)
    return is_value_like(kind) and not (issubclass(kind, (str, int, float)) and paths.is_python_class(kind))


def owner_of(native: Any) -> Any:
    """Return the object that a native method is bound to, or None for a plain function."""
    owner = native.__self__
    is_plain = issubclass(type(owner), types.ModuleType) or type(owner).__name__.startswith(("PyCapsule", "pybind11"))
    return None if is_plain else owner


class Outside:
    def __init__(self, reads: Reads, frames: Frames, host: Host, has_handler: Callable[[Any], Any]) -> None:
        self.reads, self.frames, self.host = reads, frames, host
        self._has_handler = has_handler
        self._seen: dict[int, Any] = {}  # by read: what the code got for it
        self._origins: dict[int, int] = {}  # by the id of a proxy or a rebuilt tuple: its read
        self._tuples: dict[int, list[int]] = {}  # by the id of a plain tuple that the code got: the reads that gave it
        self.class_writes: dict[str, dict[type, Any]] = {}  # what the code has set on classes, by name and class
        self.opened: set[type] = set()  # the classes whose `__dict__` the code has taken

    def release(self) -> None:
        self._seen.clear()
        self.class_writes.clear()

    def read_of(self, value: object) -> int | None:
        key = id(value)
        return self._origins[key] if key in self._origins else self.reads.first.get(key)

    def origin(self, value: Any) -> int | None:
        """Return the value's read like ``read_of``, but make one for a class, function or module that has none yet."""
        read, kind = self.read_of(value), type(value)
        if read is None and issubclass(kind, (type, types.ModuleType, types.FunctionType)):
            if kind is not types.FunctionType or HOOK not in value.__globals__:
                read = self.reads.by_name(value)
                self.see(read := self.reads.by_reference(value) if read is None else read)
        return read

    def access(self, parent: int, accessor: str, arg: Any = None) -> Any:
        return self.see(self.reads.take(parent, accessor, arg))

    def class_of(self, value: Any) -> type:
        """Return what ``type`` would in eager. For a twin, that is its original's class."""
        read = self._origins.get(id(value))
        if issubclass(type(value), type) and paths.is_python_class(type(value)):
            self.guard_class(self.origin(value))  # type: ignore[arg-type]
        cls = self.host.class_of(value) if read is None else type(self.reads.values[read])
        return cls.__dict__.get("__aotmod_base__", cls)

    def lookup(self, cls: type, name: str) -> Any:
        """Return a class attribute as it is stored, with no descriptor run, or MISSING."""
        if not paths.is_python_class(cls) or cls.__module__.startswith(__package__):  # a warm start never imports ours
            return paths.lookup(cls, name)
        written = self.class_writes.get(name)
        for base in cls.__mro__ if written and not written.keys().isdisjoint(cls.__mro__) else ():
            if written and base in written:
                return written[base]
            if self.reads.constant(self.reads.take(self.origin(base), "getattr", "__dict__"), "member", name):  # type: ignore[arg-type]
                break
        return self.access(self.origin(cls), "lookup", name)  # type: ignore[arg-type]

    def field(self, wrapper: Any, name: str) -> Any:
        """Return an attribute that a built-in type keeps in its instance, such as a method's ``__self__``."""
        read = self.origin(wrapper)
        return getattr(wrapper, name) if read is None else self.access(read, "field", name)

    def limit(self, read: int, entries: int) -> None:
        if entries > MAX_ENTRIES:
            cause = f"uses over {MAX_ENTRIES} entries of {self.reads.label(read)}, too many to check on every call"
            self.frames.refuse(cause, PASS_TENSORS)

    def see(self, read: int) -> Any:
        """Guard a read, and return what the code gets for it."""
        self.host.before_read(read)
        if read not in self._seen:
            self._seen[read] = value = self._guard(read)
            if type(value) is tuple:
                self._tuples.setdefault(id(value), []).append(read)
        return self._seen[read]

    def are_same(self, left: Any, right: Any) -> bool:
        """Evaluate ``is``. A tuple or a symbol may be a copy, so its identity is guarded only when the code asks."""
        if left is not right:
            self.host.before_telling_apart(left, right)
        if left is not right and any(map(self.host.is_symbol, (left, right))):
            return self.class_of(left) is self.class_of(right) and bool(left == right)  # as for small ints
        pairs = [(a, b) for a in self._tuples.get(id(left), ()) for b in self._tuples.get(id(right), ()) if a != b]
        return all([self.reads.constant(a, "is_at", b) for a, b in pairs]) if pairs else left is right

    def _guard(self, read: int) -> Any:
        reads, value = self.reads, self.reads.values[read]
        kind = type(value)
        if kind is dict or kind is collections.OrderedDict:  # a module is mostly these, and none of the below applies
            return self._identified(read)
        may_be_symbol = (
            kind is int or kind is float or kind is str or (kind.__module__ == "numpy" and is_constant(value))
        )
        if may_be_symbol and (symbol := self.host.wrap(read)) is not NotImplemented:
            return symbol
        if kind in (tuple, frozenset):
            self.limit(read, len(value))
        if is_constant(value) and not self._may_hold_symbols(read):
            reads.guard(read, "const", encode(value))
            return value
        if kind is slice:
            reads.guard(read, "kind", "slice")
            return slice(*(self.access(read, "field", name) for name in ("start", "stop", "step")))
        if kind in _DESCRIBED or is_value(value) or (kind in BOUND_NATIVES and owner_of(value) is None):
            reads.guard(read, "pin", describe(value))
            reads.first.setdefault(id(value), read)
            return value
        if issubclass(kind, tuple) and not paths.is_python_class(kind):
            return self._elements(read)
        if issubclass(kind, (type, types.ModuleType)) and read not in reads.stable:
            self._name(value)
        return self._identified(read)

    def _identified(self, read: int) -> Any:
        first = self.reads.identify(read)
        return self._object(read) if first == read else self.see(first)

    def _name(self, value: Any) -> None:
        """Reach a class or module by name first, so that the guard cache serves it even if an argument leads to it."""
        if id(value) not in self.reads.first and (read := self.reads.by_name(value)) is not None:
            self.see(read)

    def _may_hold_symbols(self, read: int) -> bool:
        value = self.reads.values[read]
        is_state = self.reads.list[read].accessor not in ("field", "call", "call_with")
        may_vary = is_state and isinstance(value, tuple) and len(value) <= 16
        if may_vary and any(type(item) in (int, float) for item in value):
            return True
        return type(value) is tuple and self.reads.is_given(read) and str in map(type, value)

    def _object(self, read: int) -> Any:
        reads, value = self.reads, self.reads.values[read]
        kind = type(value)
        self._seen[read] = value
        if (wrapped := self.host.wrap(read)) is not NotImplemented:
            self._origins[id(wrapped)] = read
            return wrapped
        if kind is types.FunctionType and not self._has_handler(value):
            reads.guard(read, "kind", "function")
            self.access(read, "field", "__code__")
        elif issubclass(kind, _PINNED) or (callable(value) and self._has_handler(value)):
            reads.guard(read, "pin", describe(value))
            if paths.is_python_class(kind) and not issubclass(kind, type):
                self.guard_class(read)
        elif issubclass(kind, tuple):
            self._origins[id(wrapped := self._elements(read))] = read
            return wrapped
        elif kind is not types.CellType:
            self.guard_class(read)
        return value

    def guard_class(self, read: int) -> None:
        kind = type(self.reads.values[read])
        if id(kind) in _KIND_NAMES:
            self.reads.guard(read, "kind", _KIND_NAMES[id(kind)])
            return
        if read not in self.reads.stable:
            self._name(kind)
        self.access(read, "type")
        if "__aotmod_base__" in vars(kind):
            self.access(self.reads.first[id(kind)], "lookup", "__aotmod_base__")

    def _elements(self, read: int) -> Any:
        """Read a tuple whole, and rebuild it if any of its elements is replaced by a symbol or a proxy."""
        value = self.reads.values[read]
        kind, base = type(value), paths.builtin_base(type(value))
        self.guard_class(read)
        is_plain = all(paths.lookup(kind, name) is paths.lookup(base, name) for name in ("__len__", "__getitem__"))
        source = read if is_plain else self.reads.take(read, "contents")
        self.limit(read, count := self.reads.constant(source, "len"))
        items = [self.access(source, "index", index) for index in range(count)]
        if all(item is original for item, original in zip(items, tuple.__iter__(value))):
            return value
        return base.__new__(kind, items)
