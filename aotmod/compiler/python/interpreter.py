"""Makes each call for the rewritten code: it rewrites the callee too, runs a handler for it, or refuses."""

import functools
import logging
import operator
import re
import sys
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from ...plan.constants import MISSING, is_constant
from ...plan.paths import FN
from ...runtime.call.describe import definition, qualified_name
from .frames import MOVE_OUT, Frames
from .host import Host
from .outside import BOUND_NATIVES, INSTANCE_METHOD, NATIVE_METHODS, Outside, owner_of
from .overlay import Overlay
from .reads import Reads
from .rewrite import HOOK, UnknownCode, rewrite
from .texts import resolved

Handler = Callable[..., Any]  # takes the interpreter, and then the callee's own arguments

_METHODS = (types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType, INSTANCE_METHOD)
_OPAQUE = (*BOUND_NATIVES, *NATIVE_METHODS, INSTANCE_METHOD)
# These callees only pass a `Text` on. The handler of any other gets it as a real `str`.
_TAKE_TEXTS = (
    *(print, logging.Logger._log, warnings.warn, str, repr, format, str.format, str.join, str.__mod__, isinstance),
    *(operator.add, operator.iadd, operator.mod, operator.setitem, list.append, object.__setattr__),
    *(dict.__setitem__, list.__setitem__),
)
POLYFILLS = f"{__package__}.polyfills"  # the `__name__` of code that needs no guards

RANDOM = "draws a random number that aotmod cannot draw again", "Use a method that returns numbers, or pass them in."


class Native:
    """Wraps a function of the tracer's own, so that rewritten code can hold it and call it without rewriting it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class Interpreter:
    """Holds one run. Each of ``finders`` returns a callee's handler or None, and ``hook`` makes a function's hook."""

    def __init__(
        self, reads: Reads, host: Host, finders: Sequence[Callable[[Any], Handler | None]], hook: Callable[..., Any]
    ) -> None:
        self.host, self.reads = host, reads
        self.frames = Frames(definition(reads.values[FN]), host.libraries)
        self.outside = Outside(reads, self.frames, host, self.handler)
        self.overlay = Overlay(self.outside)
        self.refuse, self.class_of, self.lookup = self.frames.refuse, self.outside.class_of, self.outside.lookup
        self.closures: dict[int, tuple[int, int]] = {}  # by the id of a cell: the read of its function, and its index
        self.addresses: dict[int, Any] = {}  # the objects that the code has called `id` on, by that id
        self.hashing = 0  # how many calls of a `__hash__` are under way
        self.outer_error = sys.exc_info()[1]
        self._finders, self._hook = finders, hook
        self._handlers: dict[int, tuple[Any, Handler | None]] = {}
        self._scopes: dict[int, dict[str, Any]] = {}

    def release(self) -> None:
        """End the run and drop what it holds. A generator that is still open then closes silently."""
        self.frames.close()
        overlay = self.overlay
        for table in (self.reads.values, overlay.shadows, overlay.slots, self.addresses, self._handlers, self._scopes):
            table.clear()
        self.outside.release()

    def handler(self, callee: object) -> Handler | None:
        if id(callee) not in self._handlers:
            self._handlers[id(callee)] = callee, self.host.handler(callee) or self.own_handler(callee)
        return self._handlers[id(callee)][1]

    def own_handler(self, callee: object) -> Handler | None:
        """Return the callee's handler from ``handlers/``, which applies where the host has none."""
        return next(filter(None, (find(callee) for find in self._finders)), None)

    def call(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        field = self.outside.field
        while (kind := type(callee)) is types.MethodType and not self.host.claims(callee):
            callee, args = field(callee, "__func__"), (field(callee, "__self__"), *args)
        if kind is Native:
            return callee.function(*args, **kwargs)
        if handler := self.handler(callee):
            if self.overlay.has_texts and not _takes_texts(callee, args):
                args, kwargs = tuple(map(resolved, args)), {name: resolved(value) for name, value in kwargs.items()}
            return self._call_substitute(handler, (self, *args), kwargs)
        if kind is types.FunctionType and callee.__globals__.get("__name__") == POLYFILLS:
            return self._call_substitute(self.rewritten(callee), args, kwargs)
        if kind is types.FunctionType:
            result = self.host.take_over(callee, args, kwargs)
            return self.rewritten(callee)(*args, **kwargs) if result is MISSING else result
        if kind in BOUND_NATIVES and owner_of(callee) is not None and (method := _unbound(callee)):
            return self.call(method, field(callee, "__self__"), *args, **kwargs)
        if kind in _OPAQUE:
            self.refuse_call(callee, args)
        method = self.lookup(self.class_of(callee), "__call__")
        if method is MISSING:
            raise TypeError(f"{self.class_of(callee).__name__!r} object is not callable")
        if type(method) is types.WrapperDescriptorType and not self.handler(method):
            self.refuse_call(callee, args)
        return self.call_method(method, callee, *args, **kwargs)

    def _call_substitute(self, ours: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call a handler or polyfill. Abort if it rejects the arguments, since the real callee might accept them."""
        try:
            return ours(*args, **kwargs)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next is None:
                self.frames.abort(error)
            raise

    def refuse_call(self, callee: Any, args: Sequence[Any] = ()) -> NoReturn:
        owner = getattr(callee, "__objclass__", None)
        name = f"{qualified_name(owner)}.{callee.__name__}" if owner else qualified_name(callee)
        name = re.sub(r"(builtins|pybind11\w*|PyCapsule)\.", "", name)
        if name.startswith(("_random.", "numpy.random.")):
            self.refuse(*RANDOM)
        if outer := self.frames.library_call():
            name = f"{outer}, and through it {name}"
        self.refuse(f"calls {name}, which aotmod cannot account for", self.host.repair(args) or MOVE_OUT)

    def call_method(self, method: Any, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call an attribute that was found on the object's class, bound to the object."""
        if type(method) in _METHODS:
            return self.call(method, obj, *args, **kwargs)
        return self.call(self.bind(method, obj, self.class_of(obj)), *args, **kwargs)

    def special(self, obj: Any, name: str, /, *args: Any) -> Any:
        """Call a special method, or return MISSING if there is none."""
        method = self.lookup(self.class_of(obj), name)
        return MISSING if method is MISSING or method is None else self.call_method(method, obj, *args)

    def bind(self, found: Any, obj: Any, cls: type) -> Any:
        """Apply the descriptor protocol (``__get__``). ``obj`` is MISSING for an attribute of the class itself."""
        if type(found) in _METHODS:
            return found if obj is MISSING else types.MethodType(found, obj)
        bound = self.special(found, "__get__", None if obj is MISSING else obj, cls)
        return found if bound is MISSING else bound

    def ask_again(self, read: int, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call the function at a read for real, and guard its result by repeating that call on every compiled call."""
        args, take = list(map(self.host.specialise, args)), self.reads.take
        if kwargs and is_constant(named := tuple((name, self.host.specialise(arg)) for name, arg in kwargs.items())):
            read = take(read, "bind_named", named)
        elif kwargs:
            self.refuse(f"passes an object by keyword to {self.reads.label(read)}", "Pass it by position.")
        last = args.pop() if args and is_constant(args[-1]) else MISSING
        for arg in args:
            source = None if is_constant(arg) else self.outside.origin(arg)
            if source is None and not is_constant(arg) or self.host.is_proxy(arg):
                self.refuse(f"passes a {self.class_of(arg).__name__} to {self.reads.label(read)}, which may keep it")
            read = take(read, "bind", arg) if source is None else take(read, "bind_at", source)
        try:
            answer = take(read, "call") if last is MISSING else take(read, "call_with", last)
        except Exception as error:  # no guard can expect an error
            self.frames.abort(error)
        return self.outside.see(answer)

    def rewritten(self, function: Any, module: Any = None) -> Any:
        """Return a copy of the function with rewritten code, and the same closure and defaults.

        For a function that no path leads to, pass the ``module`` whose globals it uses.
        """
        defaults, keywords, scope = function.__defaults__, function.__kwdefaults__, function.__globals__
        access = self.outside.access
        if module is not None:
            scope = self._scope(function, functools.partial(access, self.outside.origin(module), "vars"))  # type: ignore[arg-type]
        elif scope.get("__name__") == POLYFILLS and HOOK not in scope:
            scope = self._scope(function, None)
        elif (read := self.outside.origin(function)) is not None:
            access(read, "field", "__code__")
            defaults = defaults and access(read, "field", "__defaults__")
            keywords = keywords and access(read, "field", "__kwdefaults__")
            scope = self._scope(function, functools.partial(access, read, "field", "__globals__"))
            for index, cell in enumerate(function.__closure__ or ()):
                self.closures.setdefault(id(cell), (read, index))
        try:
            code = rewrite(function.__code__)
        except UnknownCode as unknown:
            self.refuse(f"runs {function.__qualname__}, which uses something that aotmod cannot follow ({unknown})")
        copy = types.FunctionType(code, scope, function.__name__, defaults, function.__closure__)
        copy.__kwdefaults__, copy.__qualname__ = keywords and self.overlay.current(keywords), function.__qualname__
        return copy

    def cell_read(self, cell: Any) -> int | None:
        """Return the read of a closure's cell, or None if the run has made it."""
        if id(cell) in self.closures:
            function, position = self.closures[id(cell)]
            self.outside.access(self.reads.take(function, "field", "__closure__"), "index", position)
        return self.outside.read_of(cell)

    def _scope(self, function: Any, read_globals: Callable[[], Any] | None) -> dict[str, Any]:
        """Return a rewritten function's globals. The functions that it defines inherit them, and so count as new."""
        if id(function) not in self._scopes:
            names = {name: function.__globals__.get(name) for name in ("__name__", "__package__", "__file__")}
            self._scopes[id(function)] = {**names, HOOK: self._hook(self, function, read_globals)}
        return self._scopes[id(function)]


def _takes_texts(callee: object, args: Sequence[Any]) -> bool:
    """Tell whether the callee only passes a ``Text`` on, as an exception does with its message."""
    if any(callee is known for known in _TAKE_TEXTS):
        return True
    return bool(args) and issubclass(args[0] if issubclass(type(args[0]), type) else type(args[0]), BaseException)


def _unbound(native: Any) -> Any:
    """Return the descriptor that a bound native method came from, or None."""
    owner, name = native.__self__, native.__name__
    classes = (*owner.__mro__, *type(owner).__mro__) if issubclass(type(owner), type) else type(owner).__mro__
    for method in (vars(cls).get(name) for cls in classes):
        if type(method) is types.ClassMethodDescriptorType and issubclass(type(owner), type):
            return method
        if type(method) in NATIVE_METHODS and issubclass(type(owner), method.__objclass__):  # type: ignore[union-attr]
            if method.__get__(owner, type(owner)) == native:  # type: ignore[union-attr]
                return method
    return None
