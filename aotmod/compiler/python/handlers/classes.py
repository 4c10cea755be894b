"""Handles making objects, and questions about classes such as ``isinstance``."""

import abc
import functools
import operator
import sys
import types
import typing
import weakref
from collections.abc import Callable
from typing import Any

from ....plan import paths
from ....plan.constants import MISSING
from .. import handlers, polyfills, protocols
from ..interpreter import Handler, Interpreter
from ..outside import is_value
from ..overlay import MUTABLE
from . import attributes, pure

_EMPTY_AT_FIRST = (object, types.SimpleNamespace, *MUTABLE)
# Native classes whose instances only hold their arguments.
_HOLDING = (slice, types.MethodType, types.CellType, property, staticmethod, classmethod, functools.partial)


@handlers.of(type.__call__)
def construct(vm: Interpreter, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    if cls is type and len(args) == 1:
        return vm.class_of(args[0])
    if paths.is_python_class(cls) and vm.lookup(cls, "__del__") is not MISSING:
        vm.refuse(f"makes a {cls.__name__}, which has a __del__")
    new = vm.bind(vm.lookup(cls, "__new__"), MISSING, cls)
    if type(new) is types.BuiltinFunctionType and not vm.handler(new):
        vm.refuse_call(cls, args)
    obj = vm.call(new, cls, *args, **kwargs)
    if type.__subclasscheck__(cls, vm.class_of(obj)):
        start = vm.lookup(vm.class_of(obj), "__init__")
        if start is not object.__init__:
            vm.call_method(start, obj, *args, **kwargs)
        elif new is object.__new__ and (args or kwargs):
            raise TypeError(f"{cls.__name__}() takes no arguments")
    return obj


def _new(base: Any, vm: Interpreter, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    if base in _EMPTY_AT_FIRST:
        return base.__new__(cls)
    if base in (tuple, frozenset):
        items: list[Any] = []
        for item in protocols.iterate(vm, args[0]) if args else ():
            items.append(item if base is tuple else protocols.key(vm, item, items))
        return args[0] if args and type(args[0]) is cls is tuple else base.__new__(cls, items)
    if base in (str, int, float):
        return base.__new__(cls, vm.host.specialise(vm.call(base, *args, **kwargs)))
    if base is functools.partial and type(args[0]) is base:  # `partial` would look inside, to merge the two
        args = (types.MethodType(polyfills.apply, args[0]), *args[1:])
    return base.__new__(cls, *args, **kwargs)


def _start(method: Any, vm: Interpreter, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
    if vm.outside.read_of(obj) is not None:
        vm.refuse_call(method)
    return method(obj, *args, **kwargs)


handlers.of(object.__init__)(lambda vm, obj: None)
handlers.of(types.SimpleNamespace.__init__)(
    lambda vm, obj, /, *args, **named: vm.call(dict.update, vars(obj), *args, **named)
)


@handlers.each(types.SimpleNamespace.__eq__, types.SimpleNamespace.__ne__)
def _compare_namespaces(method: Any, vm: Interpreter, ours: Any, theirs: Any) -> Any:
    if not issubclass(type(theirs), types.SimpleNamespace):
        return NotImplemented
    return vm.call(getattr(dict, method.__name__), attributes.entries(vm, ours), attributes.entries(vm, theirs))


@handlers.of(functools.partial.__call__)
def _call_partial(vm: Interpreter, partial: Any, /, *args: Any, **kwargs: Any) -> Any:
    function, first, named = (vm.outside.field(partial, name) for name in ("func", "args", "keywords"))
    return vm.call(function, *first, *args, **{**vm.overlay.current(named), **kwargs})


@handlers.of(vars(functools.partial)["__setstate__"])
def _restore_partial(vm: Interpreter, partial: Any, state: Any) -> None:
    if any(vm.outside.read_of(part) is not None for part in (partial, *state[2:])):
        vm.refuse_call(vars(functools.partial)["__setstate__"])
    vars(functools.partial)["__setstate__"](partial, state)


@handlers.of(staticmethod.__call__)
def _call_static(vm: Interpreter, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    return vm.call(vm.outside.field(wrapper, "__func__"), *args, **kwargs)


@handlers.of(weakref.ref)
def _make_reference(vm: Interpreter, obj: Any, callback: Any = None) -> Any:
    if callback is not None:
        vm.refuse("makes a weak reference with a callback")
    return weakref.ref(vm.host.specialise(obj))


@handlers.of(weakref.ref.__call__)
def _follow_reference(vm: Interpreter, reference: Any) -> Any:
    if (read := vm.outside.read_of(reference)) is None:
        return weakref.ref.__call__(reference)
    if vm.lookup(type(reference), "__call__") is not weakref.ref.__call__:
        vm.refuse_call(weakref.ref.__call__)
    return vm.outside.access(read, "call")


@handlers.each(weakref.ref.__eq__, weakref.ref.__ne__)
def _compare_references(method: Any, vm: Interpreter, ours: Any, theirs: Any) -> Any:
    if not issubclass(type(theirs), weakref.ref):
        return NotImplemented
    targets = vm.call(ours), vm.call(theirs)
    is_dead = any(target is None for target in targets)
    return method(ours, theirs) if is_dead else vm.call(getattr(operator, method.__name__), *targets)


@handlers.of(super)
def _super(vm: Interpreter, *args: Any) -> Any:
    if not args and (frame := vm.frames.frame()) and "__class__" in frame.f_code.co_freevars:
        variables = frame.f_locals
        args = variables["__class__"], variables[frame.f_code.co_varnames[0]]
    if len(args) != 2:
        vm.refuse_call(super)
    return super(args[0], attributes.Disguised(args[1], vm.class_of(args[1])) if vm.host.is_proxy(args[1]) else args[1])


@handlers.of(isinstance)
def _is_instance(vm: Interpreter, value: Any, classes: Any, /) -> bool:
    if (answer := vm.host.is_instance(value, classes)) is not None:
        return answer
    return vm.class_of(value) is classes or _ask_classes(vm, "__instancecheck__", value, classes)


@handlers.of(issubclass)
def _is_subclass(vm: Interpreter, cls: Any, classes: Any, /) -> bool:
    return _ask_classes(vm, "__subclasscheck__", cls, classes)


def _ask_classes(vm: Interpreter, question: str, value: Any, classes: Any) -> bool:
    function: Any = isinstance if question == "__instancecheck__" else issubclass
    is_union = is_value(classes) and typing.get_origin(classes) in (types.UnionType, typing.Union)
    if is_union or issubclass(type(classes), tuple):
        return any(vm.call(function, value, cls) for cls in (classes.__args__ if is_value(classes) else classes))
    if is_value(classes):
        return issubclass(vm.class_of(value) if function is isinstance else value, classes)
    complaint = f"{function.__name__}() arg 2 must be a type, a tuple of types, or a union"
    return protocols.truth(vm, protocols.required(vm, classes, question, complaint, value))


@handlers.each(type.__subclasscheck__, abc.ABCMeta.__subclasscheck__)
def _derives(method: Any, vm: Interpreter, cls: type, subclass: Any) -> bool:
    if method is type.__subclasscheck__ or not issubclass(type(subclass), type) or not paths.is_python_class(subclass):
        return method(cls, subclass)
    origin: Callable[[type], Any] = vm.outside.origin
    return cls in subclass.__mro__ or vm.reads.constant(origin(cls), "covers_at", origin(subclass))


@handlers.each(type.__instancecheck__, abc.ABCMeta.__instancecheck__)
def _belongs(method: Any, vm: Interpreter, cls: type, value: Any) -> bool:
    check = type.__subclasscheck__ if method is type.__instancecheck__ else abc.ABCMeta.__subclasscheck__
    if vm.call(check, cls, own := vm.class_of(value)):
        return True
    # An object can pass for another class only if it overrides `__class__`, or is a weak proxy.
    if type(paths.lookup(own, "__class__")) is types.GetSetDescriptorType and own not in weakref.ProxyTypes:
        return False
    claimed = attributes.get(vm, value, "__class__", own)
    return issubclass(type(claimed), type) and vm.call(check, cls, claimed)


@handlers.of(callable)
def _is_callable(vm: Interpreter, value: Any, /) -> bool:
    return vm.lookup(vm.class_of(value), "__call__") is not MISSING


@handlers.of(object.__reduce_ex__)
def _reduce(vm: Interpreter, obj: Any, protocol: Any) -> Any:
    cls = vm.class_of(obj)
    if vm.lookup(cls, "__reduce__") is not object.__reduce__:
        return vm.special(obj, "__reduce__")
    if paths.builtin_base(cls) not in (object, list, dict, tuple) or hasattr(cls, "__getnewargs_ex__"):
        vm.refuse(f"copies a {cls.__name__}")
    return vm.call(polyfills.reduce_object, obj)


if sys.version_info >= (3, 11):
    handlers.define(polyfills.own_state, object.__getstate__)
handlers.define(polyfills.reduce_partial, functools.partial.__reduce__)
handlers.define(polyfills.names_of, object.__dir__, type.__dir__)
handlers.of(type.mro)(lambda vm, cls: list(vm.outside.field(cls, "__mro__")))


@handlers.each(BaseException.__str__, BaseException.__repr__, KeyError.__str__)
def _show_error(method: Any, vm: Interpreter, error: Any) -> str:
    template = "{}" if method is BaseException.__str__ else "{!r}"
    shown = [pure.call(str.format, vm, template, arg) for arg in error.args]
    if vm.outside.read_of(error) is not None or len(shown) > 1:
        vm.refuse_call(method)
    return f"{type(error).__name__}({''.join(shown)})" if method is BaseException.__repr__ else "".join(shown)


def find(callee: Any) -> Handler | None:
    if type(callee) is types.BuiltinFunctionType and callee.__name__ == "__new__":
        base = callee.__self__
        if base in (*_EMPTY_AT_FIRST, *_HOLDING, tuple, frozenset, str, int, float) or _is_error(base):
            return functools.partial(_new, base)
    if type(callee) in (types.WrapperDescriptorType, types.MethodDescriptorType):
        owner = callee.__objclass__
        if callee.__name__ in ("__init__", "with_traceback") and (owner in _HOLDING or _is_error(owner)):
            return functools.partial(_start, callee)
    return None


def _is_error(cls: Any) -> bool:
    return issubclass(cls, BaseException) and cls.__module__ == "builtins"
