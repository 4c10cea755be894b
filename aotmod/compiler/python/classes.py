"""Making objects, and asking about classes."""

from __future__ import annotations

import abc
import functools
import operator
import sys
import types
import typing
import weakref
from typing import Any

from ...plan import paths
from ...plan.constants import MISSING
from . import attributes, definitions, protocols, pure
from .machine import Machine, Model
from .models import Models
from .outside import is_value
from .overlay import MUTABLE

models = Models()

_EMPTY_AT_FIRST = (object, types.SimpleNamespace, *MUTABLE)
# Native classes whose instances only hold their arguments.
_HOLDING = (slice, types.MethodType, types.CellType, property, staticmethod, classmethod, functools.partial)


@models.of(type.__call__)
def construct(m: Machine, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    if cls is type and len(args) == 1:
        return m.class_of(args[0])
    if paths.is_python_class(cls) and m.lookup(cls, "__del__") is not MISSING:
        m.refuse(f"makes a {cls.__name__}, which has a __del__")
    new = m.bind(m.lookup(cls, "__new__"), MISSING, cls)
    if type(new) is types.BuiltinFunctionType and not m.model(new):
        m.refuse_call(cls, args)
    obj = m.call(new, cls, *args, **kwargs)
    if type.__subclasscheck__(cls, m.class_of(obj)):
        start = m.lookup(m.class_of(obj), "__init__")
        if start is not object.__init__:
            m.call_method(start, obj, *args, **kwargs)
        elif new is object.__new__ and (args or kwargs):
            raise TypeError(f"{cls.__name__}() takes no arguments")
    return obj


def _new(base: Any, m: Machine, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    if base in _EMPTY_AT_FIRST:
        return base.__new__(cls)
    if base in (tuple, frozenset):
        items: list[Any] = []
        for item in protocols.iterate(m, args[0]) if args else ():
            items.append(item if base is tuple else protocols.key(m, item, items))
        return args[0] if args and type(args[0]) is cls is tuple else base.__new__(cls, items)
    if base in (str, int, float):
        return base.__new__(cls, m.host.fix(m.call(base, *args, **kwargs)))
    if base is functools.partial and type(args[0]) is base:  # it would look inside, to join the two
        args = (types.MethodType(definitions.apply, args[0]), *args[1:])
    return base.__new__(cls, *args, **kwargs)


def _start(method: Any, m: Machine, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
    if m.outside.read_of(obj) is not None:
        m.refuse_call(method)
    return method(obj, *args, **kwargs)


models.of(object.__init__)(lambda m, obj: None)
models.of(types.SimpleNamespace.__init__)(
    lambda m, obj, /, *args, **named: m.call(dict.update, vars(obj), *args, **named)
)


@models.each(types.SimpleNamespace.__eq__, types.SimpleNamespace.__ne__)
def _compare_namespaces(method: Any, m: Machine, ours: Any, theirs: Any) -> Any:
    if not issubclass(type(theirs), types.SimpleNamespace):
        return NotImplemented
    return m.call(getattr(dict, method.__name__), attributes.entries(m, ours), attributes.entries(m, theirs))


@models.of(functools.partial.__call__)
def _call_partial(m: Machine, partial: Any, /, *args: Any, **kwargs: Any) -> Any:
    function, first, named = (m.outside.field(partial, name) for name in ("func", "args", "keywords"))
    return m.call(function, *first, *args, **{**m.overlay.current(named), **kwargs})


@models.of(staticmethod.__call__)
def _call_static(m: Machine, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    return m.call(m.outside.field(wrapper, "__func__"), *args, **kwargs)


@models.of(weakref.ref)
def _make_reference(m: Machine, obj: Any, callback: Any = None) -> Any:
    if callback is not None:
        m.refuse("makes a weak reference with a callback")
    return weakref.ref(m.host.fix(obj))


@models.of(weakref.ref.__call__)
def _follow_reference(m: Machine, reference: Any) -> Any:
    read = m.outside.read_of(reference)
    if read is not None and m.lookup(type(reference), "__call__") is not weakref.ref.__call__:
        m.refuse_call(weakref.ref.__call__)
    if read is not None:
        return m.outside.step(read, "call")
    return weakref.ref.__call__(reference)


@models.each(weakref.ref.__eq__, weakref.ref.__ne__)
def _compare_references(method: Any, m: Machine, ours: Any, theirs: Any) -> Any:
    if not issubclass(type(theirs), weakref.ref):
        return NotImplemented
    targets = m.call(ours), m.call(theirs)
    is_dead = any(target is None for target in targets)
    return method(ours, theirs) if is_dead else m.call(getattr(operator, method.__name__), *targets)


@models.of(super)
def _super(m: Machine, *args: Any) -> Any:
    if not args and (frame := m.course.frame()) and "__class__" in frame.f_code.co_freevars:
        variables = frame.f_locals
        args = variables["__class__"], variables[frame.f_code.co_varnames[0]]
    if len(args) != 2:
        m.refuse_call(super)
    return super(*args)


@models.of(isinstance)
def _is_instance(m: Machine, value: Any, classes: Any, /) -> bool:
    if (answer := m.host.is_instance(value, classes)) is not None:
        return answer
    return m.class_of(value) is classes or _ask_classes(m, "__instancecheck__", value, classes)


@models.of(issubclass)
def _is_subclass(m: Machine, cls: Any, classes: Any, /) -> bool:
    return _ask_classes(m, "__subclasscheck__", cls, classes)


def _ask_classes(m: Machine, question: str, value: Any, classes: Any) -> bool:
    function: Any = isinstance if question == "__instancecheck__" else issubclass
    if issubclass(type(classes), tuple) or typing.get_origin(is_value(classes) and classes) in (
        types.UnionType,
        typing.Union,
    ):
        return any(m.call(function, value, cls) for cls in (classes.__args__ if is_value(classes) else classes))
    if is_value(classes):
        return issubclass(m.class_of(value) if function is isinstance else value, classes)
    complaint = f"{function.__name__}() arg 2 must be a type, a tuple of types, or a union"
    return protocols.truth(m, protocols.required(m, classes, question, complaint, value))


@models.each(type.__subclasscheck__, abc.ABCMeta.__subclasscheck__)
def _derives(method: Any, m: Machine, cls: type, subclass: Any) -> bool:
    if method is type.__subclasscheck__ or not issubclass(type(subclass), type) or not paths.is_python_class(subclass):
        return method(cls, subclass)
    return cls in subclass.__mro__ or m.reads.constant(m.outside.origin(cls), "covers_at", m.outside.origin(subclass))  # type: ignore[arg-type]


@models.each(type.__instancecheck__, abc.ABCMeta.__instancecheck__)
def _belongs(method: Any, m: Machine, cls: type, value: Any) -> bool:
    check = type.__subclasscheck__ if method is type.__instancecheck__ else abc.ABCMeta.__subclasscheck__
    if m.call(check, cls, own := m.class_of(value)):
        return True
    # Only a class that says so itself passes for another.
    if type(paths.lookup(own, "__class__")) is types.GetSetDescriptorType and own not in weakref.ProxyTypes:
        return False
    claimed = attributes.get(m, value, "__class__", own)
    return issubclass(type(claimed), type) and m.call(check, cls, claimed)


@models.of(callable)
def _is_callable(m: Machine, value: Any, /) -> bool:
    return m.lookup(m.class_of(value), "__call__") is not MISSING


@models.of(object.__reduce_ex__)
def _reduce(m: Machine, obj: Any, protocol: Any) -> Any:
    cls = m.class_of(obj)
    if m.lookup(cls, "__reduce__") is not object.__reduce__:
        return m.special(obj, "__reduce__")
    if paths.builtin_base(cls) not in (object, list, dict, tuple) or hasattr(cls, "__getnewargs_ex__"):
        m.refuse(f"copies a {cls.__name__}")
    return m.call(definitions.reduce_object, obj)


if sys.version_info >= (3, 11):
    models.define(definitions.own_state, object.__getstate__)
models.define(definitions.names_of, object.__dir__, type.__dir__)
models.each(type.mro)(lambda method, m, cls: list(m.outside.field(cls, "__mro__")))


@models.each(BaseException.__str__, BaseException.__repr__, KeyError.__str__)
def _show_error(method: Any, m: Machine, error: Any) -> str:
    shown = [
        pure.call(str.format, m, "{!r}" if method is not BaseException.__str__ else "{}", arg) for arg in error.args
    ]
    if m.outside.read_of(error) is not None or len(shown) > 1:
        m.refuse_call(method)
    return f"{type(error).__name__}({''.join(shown)})" if method is BaseException.__repr__ else "".join(shown)


def find(callee: Any) -> Model | None:
    if model := models.find(callee):
        return model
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
