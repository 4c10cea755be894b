"""Runs ``forward`` so that every read is recorded with its guard, and no write reaches the user's objects."""

from __future__ import annotations

import contextlib
import contextvars
import enum
import functools
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from ..plan import paths
from ..plan.constants import encode, is_constant
from ..plan.errors import Fallback
from ..runtime import torch_api as runtime_api
from ..runtime.describe import describe, is_value_like, qualified_name
from ..runtime.guard_source import KINDS
from . import torch_api, trust
from .attributes import Attributes, Namespace, Record
from .builtin_overrides import Builtins
from .containers import STAND_INS
from .failure import MOVE_OUT, PASS_TENSORS, Choices, Restart, Unsupported
from .frames import Frames
from .functions import LRU_CACHE
from .namespaces import Namespaces, is_namespace
from .raw import CONTAINERS, Raw, random_state_methods
from .reads import Reads
from .regions import Regions
from .shapes import History, Shapes
from .tensors import Tensors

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


class Observer:
    """One attempt at a trace. ``forward`` runs in several passes, which share their reads but not their writes."""

    def __init__(self, call: tuple[Any, ...], history: History, choices: Choices) -> None:
        self.choices, self.reads = choices, Reads(*call)
        self.shapes = Shapes(self.reads, history, choices)
        self.attributes, self.frames, self.raw = Attributes(self), Frames(self), Raw(self)
        self.tensors, self.builtins, self.namespaces = Tensors(self), Builtins(self), Namespaces(self)
        self.regions = Regions(self)
        self.muted = 1  # how many reasons there are not to watch just now
        self.in_backward = self.was_inference = False
        self.failure: BaseException | None = None  # kept here too, since a bare `except` could swallow it
        self.error: Exception | None = None
        self.effects: list[list[Any]] = []
        self.write_count = 0
        self.scans: list[Any] = []
        self.scan_count = 0
        self._thread = threading.get_ident()
        self._stand_ins: dict[int, Any] = {}  # by the real object's id
        self._origins: dict[int, tuple[int, Any]] = {}  # by the stand-in's id: its read, and itself
        self._seen_raw: set[int] = set()

    def __enter__(self) -> Observer:
        self.builtins.patch_types()
        return self

    def __exit__(self, *_: Any) -> None:
        self.builtins.remove()
        self.attributes.unhook()

    def release(self) -> None:
        """Let go of the user's tensors now. The observer itself is in cycles, and in torch's caches."""
        for table in (self.reads.values, self.tensors.inputs, self._stand_ins, self._origins, self.effects):
            table.clear()

    def watching(self) -> bool:
        return not self.muted and threading.get_ident() == self._thread

    @contextlib.contextmanager
    def quiet(self, fully: bool = False, unless: bool = False) -> Iterator[None]:
        """Leave aotmod's and torch's own work unwatched. Before Python 3.12, lifting the tracer is also faster."""
        tracer = sys.gettrace() if fully and sys.version_info < (3, 12) else None
        self.muted += not unless
        if tracer:
            sys.settrace(None)
        try:
            yield
        except Restart as restart:
            self.failure = self.failure or restart
            raise
        finally:
            if tracer:
                sys.settrace(tracer)
            self.muted -= not unless

    def watch(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call the user's code."""
        muted, tracer = self.muted, sys.gettrace()
        try:
            with self.tensors:
                sys.settrace(self.frames.on_call)
                self.muted = 0
                try:
                    return function(*args)
                finally:
                    self.muted = muted
                    sys.settrace(tracer)
        finally:
            if self.failure:
                raise self.failure

    def run_pass(self, fakes: dict[int, torch.Tensor] | None, finish: Callable[[Any], Any]) -> Any:
        """Run ``forward`` once, and give its result to ``finish``."""
        self._stand_ins, self._origins, self._seen_raw, self.effects, self.scan_count = {}, {}, set(), [], 0
        self.attributes.begin_pass()
        self.namespaces.begin_pass()
        self.tensors.begin_pass(fakes)

        def run() -> Any:
            try:
                fn, owner = self.see(paths.FN, raw=True), self.see(paths.SELF)
                args = [self.see_step(paths.ARGS, "index", i) for i in range(self.reads.constant(paths.ARGS, "len"))]
                kwargs = {
                    key: self.see_step(paths.KWARGS, "item", key) for key in self.reads.constant(paths.KWARGS, "keys")
                }
                result = self.watch(functools.partial(fn, *([] if owner is None else [owner]), *args, **kwargs))
            finally:
                problem = self.raw.finish()
            if problem:
                raise Unsupported(problem)
            if self.error:
                raise self.error
            return finish(result)

        return contextvars.copy_context().run(run)

    def refuse(self, cause: str, repair: str, place: tuple[str, int] | None = None) -> NoReturn:
        self.failure = self.failure or Unsupported(Fallback(cause, repair, *(place or self.frames.place)))
        raise self.failure

    def write(self, action: str, read: int, *values: Any) -> list[Any]:
        if self.in_backward:
            self.refuse("has a side effect in a custom backward", MOVE_OUT)
        self.write_count += 1
        self.effects.append([action, read, *values])
        return self.effects[-1]

    def stand_for(self, stand_in: Any, read: int) -> None:
        self._origins[id(stand_in)] = read, stand_in

    def has_stand_in(self, real: Any) -> bool:
        return id(real) in self._stand_ins

    def forbid_stand_in(self, real: Any) -> None:
        """``forward`` holds the real object, and must not meet it in a second guise."""
        self.choices.raw.add(id(real))
        if self.has_stand_in(real):
            raise Restart

    def read_of(self, value: Any) -> int | None:
        return self._origins[id(value)][0] if id(value) in self._origins else self.reads.first.get(id(value))

    def real_type(self, value: Any) -> type:
        if id(value) in self._origins:
            value = self.reads.values[self._origins[id(value)][0]]
        cls = torch.Tensor if isinstance(value, torch_api.TRACED_TENSORS) else type(value)
        return vars(cls).get("__aotmod_base__") or torch_api.SYMBOLIC.get(cls, cls)

    def locate(self, value: Any, or_fail: bool = True) -> Any:
        """The read of a class, module or function that ``forward`` came by in some unwatched way."""
        with self.quiet():
            read = self.reads.first.get(id(value))
            read = self.reads.by_name(value) if read is None else read
            if read is None and or_fail:
                read = self.reads.by_reference(value)
            if read is not None:
                self.see_exactly(read)
            return read

    def see_class_attribute(self, cls: type, name: str) -> None:
        if (read := self.locate(cls, or_fail=False)) is not None:
            self.see_step(read, "lookup", name, raw=True)

    def see_step(self, parent: int, step: str, arg: Any = None, raw: bool = False) -> Any:
        with self.quiet():
            return self.see(self.reads.take(parent, step, arg), raw)

    def see(self, read: int, raw: bool = False) -> Any:
        """Guard a read, and return what ``forward`` should get for it. A raw read is one that it gets as it is."""
        with self.quiet():
            return self._see(read, raw)

    def _see(self, read: int, raw: bool) -> Any:
        value = self.see_exactly(read, raw)
        if is_namespace(value) and value is self.reads.values[read]:
            self.namespaces.escape(self.reads.first.get(id(value), read))
        return value

    def see_exactly(self, read: int, raw: bool = True) -> Any:
        """Like ``see``, for a value that goes nowhere else: a namespace does not escape."""
        reads, value = self.reads, self.reads.values[read]
        kind = type(value)
        if self.in_backward and reads.list[read].guard == "":
            self._check_backward_read(read)
        if kind is int and not raw:
            return self.shapes.integer(read)
        holds_sizes = kind in (tuple, torch.Size) and not raw and any(type(item) is int for item in value)
        if is_constant(value) and not holds_sizes:
            if reads.list[read].guard != "kind":
                reads.guard(read, "const", encode(value))
            elif kind is int:
                int(self.shapes.integer(read))
            return value
        if issubclass(kind, tuple) and not is_value_like(kind):
            return self._see_tuple(read, raw)
        if kind in _WRAPPERS:
            reads.guard(read, "kind", _KIND_NAMES[kind])
            for name in _WRAPPERS[kind]:
                self._see(reads.take(read, "field", name), raw=True)
            return value
        if self._is_code_like(value):
            return self._see_code(read)
        read = reads.identify(read)
        raw = raw or id(value) in self.choices.raw
        if not raw and id(value) in self._stand_ins:
            return self._stand_ins[id(value)]
        if raw and (issubclass(kind, torch.Tensor) or kind in STAND_INS or kind is types.SimpleNamespace):
            self.forbid_stand_in(value)
        if id(value) in self._seen_raw:
            return value
        stand_in = self._see_mutable(read, raw)
        if stand_in is not value:
            self._stand_ins[id(value)] = stand_in
            self.stand_for(stand_in, read)
        return stand_in

    def _check_backward_read(self, read: int) -> None:
        """A guard is checked when forward runs, which is too early for state that may change before backward."""
        value, entry = self.reads.values[read], self.reads.list[read]
        is_global = self.reads.label(read).startswith("global ") and self.reads.list[entry.parent].arg == "__globals__"
        if type(value) in (bool, int, float) and not is_global and entry.step != "index" or type(value) in CONTAINERS:
            self.refuse(
                f"reads {self.reads.label(read)} in a custom backward", "Pass it to forward and keep it on ctx."
            )

    def _see_tuple(self, read: int, raw: bool) -> Any:
        value = self.reads.values[read]
        if type(value) is tuple:
            self.reads.guard(read, "kind", "tuple")
        else:
            self._class_read(read)
        count = self.reads.constant(read, "len")
        items = [self._see(self.reads.take(read, "index", index), raw) for index in range(count)]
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
                    self._see(reads.take(reads.take(read, "rules"), "index", index), raw=True)
            return value
        name = qualified_name(value)
        in_torch = name == "_warnings.warn" and not self.frames.in_user_code
        if trust.is_impure(value, name) and not in_torch:
            self.refuse(f"calls {name}", MOVE_OUT)
        if name == "torch.is_inference_mode_enabled" and self.was_inference:
            self.refuse("asks whether inference mode is on", "Use torch.no_grad().")
        if trust.is_setting(value):
            with contextlib.suppress(Exception):
                reads.constant(read, "call")
        elif trust.is_users(name):
            self.frames.native = name
        owner = getattr(value, "__self__", None)
        if not isinstance(owner, (types.NoneType, types.ModuleType)) and not any(
            mark in repr(type(owner)) for mark in ("Capsule", "pybind11")
        ):
            self._see(reads.take(read, "field", "__self__"), raw=True)
        return value

    def _class_read(self, read: int) -> int:
        """The read of an object's class, or for a twin, of its original's."""
        if self.reads.root(read) != "self":  # found by name, its methods' guards can be held like the module's own
            self.locate(type(self.reads.values[read]), or_fail=False)
        class_read = self.reads.take(read, "type")
        self.see_exactly(class_read)
        class_read = self.reads.identify(class_read)
        if "__aotmod_base__" in vars(self.reads.values[class_read]):
            class_read = self.reads.take(class_read, "lookup", "__aotmod_base__")
            self.see_exactly(class_read)
        return self.reads.identify(class_read)

    def _see_mutable(self, read: int, raw: bool) -> Any:
        reads, value = self.reads, self.reads.values[read]
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            fake = self.tensors.fake_for(read)
            return value if raw else fake
        if kind in _KIND_NAMES:
            reads.guard(read, "kind", _KIND_NAMES[kind])
        if not raw and kind in STAND_INS:
            return STAND_INS[kind](self, read)
        if not raw and kind is weakref.ref:
            return lambda: self.see_step(read, "call")
        if not raw and kind is types.SimpleNamespace:
            return self._track(Namespace(), read)
        self._seen_raw.add(id(value))
        if issubclass(kind, (type, types.ModuleType)):
            if reads.list[read].guard != "pin":
                reads.guard(read, "pin", describe(value))
            if isinstance(value, type) and paths.is_python_class(value) and trust.is_users(value.__module__):
                if not issubclass(value, (type, enum.Enum, BaseException, torch.Tensor, torch.autograd.Function)):
                    self.attributes.hook(value)
        elif kind is types.FunctionType:
            self._see_function(read)
        elif kind in CONTAINERS or kind in (frozenset, types.MappingProxyType):
            self.raw.expose(read)
        elif kind in (weakref.ref, types.SimpleNamespace):
            self._see(reads.take(read, "call" if kind is weakref.ref else "vars"), raw=True)
        elif kind is not object:
            self._see_object(read)
        return value

    def _see_function(self, read: int) -> None:
        reads, function = self.reads, self.reads.values[read]
        self._see(reads.take(read, "field", "__code__"), raw=True)
        if not trust.is_trusted(function.__globals__.get("__name__")):
            return self.frames.functions.add(read)
        for index, cell in enumerate(function.__closure__):  # a decorator of torch's around the user's function
            if type(paths.cell(cell)) in (types.FunctionType, types.MethodType, bool, int, float, str, torch.dtype):
                self._see(
                    reads.take(reads.take(reads.take(read, "field", "__closure__"), "index", index), "cell"), True
                )

    def _see_object(self, read: int) -> None:
        reads, value = self.reads, self.reads.values[read]
        kind, base = type(value), paths.builtin_base(type(value))
        self._class_read(read)
        if kind is LRU_CACHE:
            self.frames.memoised.add(getattr(value.__wrapped__, "__code__", None))
            self._see(reads.take(reads.take(read, "vars"), "item", "__wrapped__"), raw=True)
        elif kind is contextvars.ContextVar:
            self.raw.watch_variable(value)
            self._see(reads.take(read, "context"), raw=True)
        elif random_state_methods(value):
            self.raw.watch_random(value)
        elif kind is not base and base in (object, types.SimpleNamespace, *CONTAINERS):
            self._track(value, read)
            self.raw.watch_attributes(value)
            if base in CONTAINERS:
                self.raw.expose(read)
        elif base not in (*_LOCKS, threading.local):
            self.refuse(
                f"uses {reads.label(read)}, a {qualified_name(kind)} whose state cannot be checked", PASS_TENSORS
            )

    def _track(self, obj: Any, read: int) -> Any:
        self.attributes.track(obj, Record(read, self._class_read(read)))
        return obj
