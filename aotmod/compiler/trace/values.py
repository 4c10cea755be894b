"""For each kind of value that ``forward`` can read: its guards, and its stand-in if it needs one."""

from __future__ import annotations

import contextlib
import contextvars
import enum
import functools
import threading
import types
import weakref
from typing import TYPE_CHECKING, Any

import torch

from ...plan import paths
from ...plan.constants import encode, is_constant
from ...runtime import torch_api as runtime_api
from ...runtime.call.describe import describe, is_value_like, qualified_name
from ...runtime.call.guard_source import KINDS
from . import trust
from .attributes import Namespace, Record
from .containers import STAND_INS
from .failure import MOVE_OUT, PASS_TENSORS
from .functions import LRU_CACHE
from .raw import CONTAINERS, random_state_methods

if TYPE_CHECKING:
    from .observer import Observer

_KIND_NAMES = {kind: name for name, kind in KINDS.items()}
# Immutable wrappers, and the fields that say what they do.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}
_LOCKS = (type(threading.Lock()), type(threading.RLock()))


class Values:
    """For one pass."""

    def __init__(self, observer: Observer) -> None:
        self.observer, self.reads = observer, observer.reads
        self.stand_ins: dict[int, Any] = {}  # by the real object's id
        self._seen_raw: set[int] = set()

    def guard(self, read: int, raw: bool = True) -> Any:
        """Returns what ``forward`` should get. Unlike ``Observer.see``, it does not let a namespace escape."""
        reads, value = self.reads, self.reads.values[read]
        kind = type(value)
        if self.observer.in_backward and reads.list[read].guard == "":
            self._check_backward_read(read)
        if kind is int and not raw:
            return self.observer.shapes.integer(read)
        holds_sizes = kind in (tuple, torch.Size) and not raw and any(type(item) is int for item in value)
        if is_constant(value) and not holds_sizes:
            if reads.list[read].guard != "kind":
                reads.guard(read, "const", encode(value))
            elif kind is int:
                int(self.observer.shapes.integer(read))
            return value
        if issubclass(kind, tuple) and not is_value_like(kind):
            return self._see_tuple(read, raw)
        if kind in _WRAPPERS:
            reads.guard(read, "kind", _KIND_NAMES[kind])
            for name in _WRAPPERS[kind]:
                self.observer.see(reads.take(read, "field", name), raw=True)
            return value
        if self._is_code_like(value):
            return self._see_code(read)
        read = reads.identify(read)
        raw = raw or id(value) in self.observer.choices.raw
        if not raw and id(value) in self.stand_ins:
            return self.stand_ins[id(value)]
        if raw and (issubclass(kind, torch.Tensor) or kind in STAND_INS or kind is types.SimpleNamespace):
            self.observer.forbid_stand_in(value)
        if id(value) in self._seen_raw:
            return value
        stand_in = self._see_mutable(read, raw)
        if stand_in is not value:
            self.stand_ins[id(value)] = stand_in
            self.observer.stand_for(stand_in, read)
        return stand_in

    def _check_backward_read(self, read: int) -> None:
        """A guard is checked when forward runs, which is too early for state that may change before backward."""
        value, entry = self.reads.values[read], self.reads.list[read]
        is_global = self.reads.label(read).startswith("global ") and self.reads.list[entry.parent].arg == "__globals__"
        if type(value) in (bool, int, float) and not is_global and entry.step != "index" or type(value) in CONTAINERS:
            self.observer.refuse(
                f"reads {self.reads.label(read)} in a custom backward", "Pass it to forward and keep it on ctx."
            )

    def _see_tuple(self, read: int, raw: bool) -> Any:
        value = self.reads.values[read]
        if type(value) is tuple:
            self.reads.guard(read, "kind", "tuple")
        else:
            self._class_read(read)
        count = self.reads.constant(read, "len")
        items = [self.observer.see(self.reads.take(read, "index", index), raw) for index in range(count)]
        if all(item is original for item, original in zip(items, value)):
            return value
        return paths.builtin_base(type(value)).__new__(type(value), items)

    def _is_code_like(self, value: Any) -> bool:
        """Whether a description says all that there is to know of it."""
        kind = type(value)
        if kind is types.FunctionType:
            return trust.is_trusted(value.__globals__.get("__name__")) and not value.__closure__
        if issubclass(kind, (types.CodeType, enum.Enum, *runtime_api.OPERATOR_TYPES)) or is_value_like(kind):
            return True
        if kind is LRU_CACHE or issubclass(kind, (type, types.ModuleType)) or paths.is_python_class(kind):
            return False
        is_function = callable(value) and hasattr(value, "__name__") and "Script" not in kind.__name__
        return is_function or hasattr(kind, "__get__") or kind.__name__ in ("Pattern", "_VariableFunctionsClass")

    def _see_code(self, read: int) -> Any:
        reads, value = self.reads, self.reads.values[read]
        if reads.list[read].guard != "pin":
            reads.guard(read, "pin", describe(value))
        reads.first.setdefault(id(value), read)
        if type(value) is types.FunctionType or isinstance(value, enum.Enum) or not callable(value):
            return value
        if isinstance(value, runtime_api.OPERATOR_TYPES):
            for index, rule in enumerate(runtime_api.operator_rules(value)[1]):
                if rule is not None:
                    self.observer.see(reads.take(reads.take(read, "rules"), "index", index), raw=True)
            return value
        name = qualified_name(value)
        in_torch = name == "_warnings.warn" and not self.observer.frames.in_user_code
        if trust.is_impure(value, name) and not in_torch:
            self.observer.refuse(f"calls {name}", MOVE_OUT)
        if name == "torch.is_inference_mode_enabled" and self.observer.was_inference:
            self.observer.refuse("asks whether inference mode is on", "Use torch.no_grad().")
        if trust.is_setting(value):
            with contextlib.suppress(Exception):
                reads.constant(read, "call")
        elif trust.is_users(name):
            self.observer.frames.native = name
        owner = getattr(value, "__self__", None)
        if not isinstance(owner, (types.NoneType, types.ModuleType)) and not any(
            mark in repr(type(owner)) for mark in ("Capsule", "pybind11")
        ):
            self.observer.see(reads.take(read, "field", "__self__"), raw=True)
        return value

    def _class_read(self, read: int) -> int:
        """The read of an object's class, or for a twin, of its original's."""
        if self.reads.root(read) != "self":  # found by name, its methods' guards can be held like the module's own
            self.observer.locate(type(self.reads.values[read]), or_fail=False)
        class_read = self.reads.take(read, "type")
        self.guard(class_read)
        class_read = self.reads.identify(class_read)
        if "__aotmod_base__" in vars(self.reads.values[class_read]):
            class_read = self.reads.take(class_read, "lookup", "__aotmod_base__")
            self.guard(class_read)
        return self.reads.identify(class_read)

    def _see_mutable(self, read: int, raw: bool) -> Any:
        reads, value = self.reads, self.reads.values[read]
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            fake = self.observer.tensors.fake_for(read)
            return value if raw else fake
        if kind in _KIND_NAMES:
            reads.guard(read, "kind", _KIND_NAMES[kind])
        if not raw and kind in STAND_INS:
            return STAND_INS[kind](self.observer, read)
        if not raw and kind is weakref.ref:
            return lambda: self.observer.see_step(read, "call")
        if not raw and kind is types.SimpleNamespace:
            return self._track(Namespace(), read)
        self._seen_raw.add(id(value))
        if issubclass(kind, (type, types.ModuleType)):
            if reads.list[read].guard != "pin":
                reads.guard(read, "pin", describe(value))
            if isinstance(value, type) and paths.is_python_class(value) and trust.is_users(value.__module__):
                if not issubclass(value, (type, enum.Enum, BaseException, torch.Tensor, torch.autograd.Function)):
                    self.observer.attributes.hook(value)
        elif kind is types.FunctionType:
            self._see_function(read)
        elif kind in CONTAINERS or kind in (frozenset, types.MappingProxyType):
            self.observer.raw.expose(read)
        elif kind in (weakref.ref, types.SimpleNamespace):
            self.observer.see(reads.take(read, "call" if kind is weakref.ref else "vars"), raw=True)
        elif kind is not object:
            self._see_object(read)
        return value

    def _see_function(self, read: int) -> None:
        reads, function = self.reads, self.reads.values[read]
        self.observer.see(reads.take(read, "field", "__code__"), raw=True)
        if not trust.is_trusted(function.__globals__.get("__name__")):
            return self.observer.frames.functions.add(read)
        for index, cell in enumerate(function.__closure__):  # a decorator of torch's around the user's function
            if type(paths.cell(cell)) in (types.FunctionType, types.MethodType, bool, int, float, str, torch.dtype):
                self.observer.see(
                    reads.take(reads.take(reads.take(read, "field", "__closure__"), "index", index), "cell"), True
                )

    def _see_object(self, read: int) -> None:
        reads, value = self.reads, self.reads.values[read]
        kind, base = type(value), paths.builtin_base(type(value))
        self._class_read(read)
        if kind is LRU_CACHE:
            self.observer.frames.memoised.add(getattr(value.__wrapped__, "__code__", None))
            self.observer.see(reads.take(reads.take(read, "vars"), "item", "__wrapped__"), raw=True)
        elif kind is contextvars.ContextVar:
            self.observer.raw.watch_variable(value)
            self.observer.see(reads.take(read, "context"), raw=True)
        elif random_state_methods(value):
            self.observer.raw.watch_random(value)
        elif kind is not base and base in (object, types.SimpleNamespace, *CONTAINERS):
            self._track(value, read)
            self.observer.raw.watch_attributes(value)
            if base in CONTAINERS:
                self.observer.raw.expose(read)
        elif base not in (*_LOCKS, threading.local):
            self.observer.refuse(
                f"uses {reads.label(read)}, a {qualified_name(kind)} whose state cannot be checked", PASS_TENSORS
            )

    def _track(self, obj: Any, read: int) -> Any:
        self.observer.attributes.track(obj, Record(read, self._class_read(read)))
        return obj
