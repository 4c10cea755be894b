"""Getting, setting and deleting attributes, by the descriptor protocol."""

from __future__ import annotations

import collections
import functools
import threading
import types
import weakref
from typing import Any

from ...plan import paths
from ...plan.constants import MISSING
from .course import PASS_TENSORS
from .machine import Machine, Model
from .models import Models
from .outside import is_value
from .protocols import SCALARS
from .rewrite import HOOK

models = Models()

# Their fields hold objects, and getting one makes nothing new.
_HOLDERS = (types.FunctionType, types.MethodType, functools.partial, property, staticmethod, classmethod)
_TUPLE_FIELD = type(collections.namedtuple("Pair", "first").first)  # type: ignore[attr-defined]


def _missing(m: Machine, obj: Any, name: str) -> AttributeError:
    if issubclass(type(obj), (type, types.ModuleType)):
        return AttributeError(
            f"{'type object' if isinstance(obj, type) else 'module'} {obj.__name__!r} has no attribute {name!r}"
        )
    return AttributeError(f"{m.class_of(obj).__name__!r} object has no attribute {name!r}")


def _checked(name: Any) -> str:
    if not issubclass(type(name), str):
        raise TypeError(f"attribute name must be string, not {type(name).__name__!r}")
    return str.__str__(name)


@models.of(getattr)
def get(m: Machine, obj: Any, name: str, /, *default: Any) -> Any:
    name, cls = _checked(name), m.class_of(obj)
    if type(obj) in SCALARS or is_value(obj):
        return getattr(obj, name, *default)
    if m.host.makes_attributes(obj) and hasattr(obj, name):
        return m.outside.field(obj, name)
    try:
        try:
            return m.call_method(m.lookup(cls, "__getattribute__"), obj, name)
        except AttributeError:
            if (fallback := m.lookup(cls, "__getattr__")) is MISSING:
                raise
        return m.call_method(fallback, obj, name)
    except AttributeError:
        if not default:
            raise
        return default[0]


@models.of(hasattr)
def has(m: Machine, obj: Any, name: str, /) -> bool:
    return get(m, obj, name, MISSING) is not MISSING


@models.of(setattr)
def assign(m: Machine, obj: Any, name: str, value: Any, /) -> None:
    m.special(obj, "__setattr__", _checked(name), value)


@models.of(delattr)
def delete(m: Machine, obj: Any, name: str, /) -> None:
    m.special(obj, "__delattr__", _checked(name))


def entries(m: Machine, obj: Any) -> Any:
    """An object's ``__dict__``, or MISSING."""
    cls, read = m.class_of(obj), m.outside.origin(obj)
    if not cls.__dictoffset__ and not issubclass(cls, threading.local):
        return MISSING
    if read is None:
        return m.host.attributes(obj) if m.host.is_proxy(obj) else paths.slot(obj, "__dict__")
    if issubclass(cls, threading.local):
        return m.outside.step(read, "getattr", "__dict__")
    plain = type(paths.lookup(cls, "__dict__")) is not property and not _is_python(
        paths.lookup(cls, "__getattribute__")
    )
    return m.outside.step(read, "vars" if plain else "state")


def _is_python(method: Any) -> bool:
    return type(method) is types.FunctionType


def _is_data_descriptor(m: Machine, found: Any) -> bool:
    if found is MISSING or _is_python(found):
        return False
    return any(m.lookup(m.class_of(found), name) is not MISSING for name in ("__set__", "__delete__"))


def _stored(m: Machine, obj: Any, name: str) -> Any:
    """What the object's class holds under a name."""
    cls = m.class_of(obj)
    return MISSING if name in m.host.own_fields and paths.lookup(cls, name) is MISSING else m.lookup(cls, name)


def _of_object(m: Machine, obj: Any, name: str) -> Any:
    cls = m.class_of(obj)
    if name == "__dict__" and not hasattr(paths.lookup(cls, name), "fget"):
        if (own := entries(m, obj)) is not MISSING:
            return own
    found = _stored(m, obj, name)
    if not _is_data_descriptor(m, found) and not _is_unshadowed(m, obj, name, found):
        if (own := entries(m, obj)) is not MISSING and (value := m.overlay.find(own, name)) is not MISSING:
            return value
    if found is MISSING:
        raise _missing(m, obj, name)
    return m.bind(found, obj, cls)


def _is_unshadowed(m: Machine, obj: Any, name: str, found: Any) -> bool:
    """A guard for each method of each proxy would cost more than all the others."""
    if not callable(found) or not m.host.is_proxy(obj) or (read := m.outside.read_of(obj)) is None:
        return False
    return name not in vars(m.reads.values[read])


@models.of(type.__getattribute__)
def _of_class(m: Machine, cls: type, name: str) -> Any:
    meta = m.class_of(cls)
    if _is_data_descriptor(m, above := m.lookup(meta, name)):
        return m.bind(above, cls, meta)
    if (found := m.lookup(cls, name)) is not MISSING:
        return m.bind(found, MISSING, cls)
    if above is MISSING:
        raise _missing(m, cls, name)
    return m.bind(above, cls, meta)


@models.of(types.ModuleType.__getattribute__)
def _of_module(m: Machine, module: Any, name: str) -> Any:
    try:
        return _of_object(m, module, name)
    except AttributeError:
        if (fallback := m.overlay.find(entries(m, module), "__getattr__")) is MISSING:
            raise
    return m.call(fallback, name)


@models.of(types.MethodType.__getattribute__)
def _of_method(m: Machine, method: Any, name: str) -> Any:
    if name != "__doc__" and paths.lookup(types.MethodType, name) is not MISSING:
        return _of_object(m, method, name)
    return get(m, m.outside.field(method, "__func__"), name)


@models.of(super.__getattribute__)
def _of_super(m: Machine, proxy: Any, name: str) -> Any:
    after, obj, cls = (vars(super)[field].__get__(proxy) for field in ("__thisclass__", "__self__", "__self_class__"))
    if m.outside.read_of(proxy) is not None or obj is None:
        m.refuse("uses a stored super object")
    if obj is not cls:
        cls = m.class_of(obj)
    for base in _bases_after(m, cls, after) if name != "__class__" else ():
        found = m.lookup(base, name)  # on each class, since an override could appear on any
        if name in vars(base):
            return m.bind(found, MISSING if obj is cls else obj, cls)
    return _of_object(m, proxy, name)


def _bases_after(m: Machine, cls: type, after: type) -> Any:
    order = m.reads.take(m.outside.origin(cls), "field", "__mro__")  # type: ignore[arg-type]
    m.outside.step(order, "index", start := cls.__mro__.index(after))
    return (m.outside.step(order, "index", position) for position in range(start + 1, len(cls.__mro__)))


def _of_native(owner: type, m: Machine, obj: Any, name: str) -> Any:
    """Most native classes get attributes as ``object`` does. Those that know of more must say so."""
    try:
        return _of_object(m, obj, name)
    except AttributeError:
        if owner.__module__ not in ("builtins", "collections", "functools", "types", "_thread"):
            if paths.lookup(type(obj), "__getattr__") is MISSING and hasattr(obj, name):
                m.refuse(f"reads {name} of a {owner.__name__}, which native code computes", PASS_TENSORS)
        raise


def _store(m: Machine, obj: Any, name: str, *value: Any) -> None:
    """Set an attribute as ``object`` does, or given no value, delete it."""
    if _is_data_descriptor(m, found := _stored(m, obj, name)):
        if m.special(found, "__set__" if value else "__delete__", obj, *value) is MISSING:
            raise AttributeError(name)
    elif (own := entries(m, obj)) is MISSING or not (value or m.overlay.has(own, name)):
        raise _missing(m, obj, name)
    else:
        m.overlay.store(own, name, value[0] if value else MISSING)


@models.of(type.__setattr__, type.__delattr__)
def _store_on_class(m: Machine, cls: type, name: str, *value: Any) -> None:
    m.refuse(f"changes {cls.__name__}.{name}, and writes to a class are not replayed", "Keep it on an instance.")


@models.of(types.FunctionType.__get__)
def _bind_function(m: Machine, function: Any, obj: Any, cls: Any = None) -> Any:
    return function if obj is None else types.MethodType(function, obj)


models.of(types.MethodDescriptorType.__get__, types.WrapperDescriptorType.__get__)(_bind_function)


@models.of(staticmethod.__get__)
def _bind_static(m: Machine, wrapper: Any, obj: Any, cls: Any = None) -> Any:
    return m.outside.field(wrapper, "__func__")


@models.of(classmethod.__get__, types.ClassMethodDescriptorType.__get__)
def _bind_to_class(m: Machine, wrapper: Any, obj: Any, cls: Any = None) -> Any:
    if not isinstance(wrapper, classmethod):
        return wrapper.__get__(None, cls or m.class_of(obj))
    if isinstance(function := m.outside.field(wrapper, "__func__"), property):
        m.refuse("reads a property that is a class method")
    return types.MethodType(function, cls or m.class_of(obj))


if "__get__" in vars(types.MethodType):
    models.of(vars(types.MethodType)["__get__"])(lambda m, method, *_: method)


@models.each(property.__get__, property.__set__, property.__delete__)
def _use_property(use: Any, m: Machine, wrapper: Any, obj: Any, *args: Any) -> Any:
    name = {"__get__": "fget", "__set__": "fset", "__delete__": "fdel"}[use.__name__]
    if name == "fget" and obj is None:
        return wrapper
    if (function := m.outside.field(wrapper, name)) is None:
        raise AttributeError(f"property of {m.class_of(obj).__name__!r} object has no {name}")
    return m.call(function, obj, *args[: name == "fset"])


@models.of(_TUPLE_FIELD.__get__)
def _tuple_field(m: Machine, field: Any, obj: Any, cls: Any = None) -> Any:
    m.lookup(cls or m.class_of(obj), "_fields")
    return field.__get__(obj, cls)


@models.of(types.MemberDescriptorType.__get__, types.GetSetDescriptorType.__get__)
def _get_field(m: Machine, field: Any, obj: Any, cls: Any = None) -> Any:
    name, owner = field.__name__, field.__objclass__
    if obj is None:
        return field
    if name == "__class__":
        return m.class_of(obj)
    if name == "__dict__" and owner is not type:
        return entries(m, obj)
    if m.host.is_proxy(obj):
        return m.host.field(obj, name)
    read = None if owner is type and not paths.is_python_class(obj) else m.outside.origin(obj)
    if read is None or (issubclass(type(obj), tuple) and not paths.is_python_class(owner)):
        return _field_of_new(m, field, m.host.fix(obj) if m.host.is_symbol(obj) else obj)
    if owner in _HOLDERS or (owner is type and name in ("__mro__", "__name__", "__qualname__", "__module__")):
        return m.outside.step(read, "field", name)
    value = m.outside.step(read, "getattr", name) if owner is type else m.overlay.slot(_slot_owner(m, field, obj), name)
    if value is MISSING:
        raise ValueError("Cell is empty") if owner is types.CellType else _missing(m, obj, name)
    return value


def _field_of_new(m: Machine, field: Any, obj: Any) -> Any:
    value = field.__get__(obj)
    if type(value) is types.FrameType:
        m.refuse("looks into a frame")
    if field.__name__ == "__globals__" and HOOK in value:
        return value[HOOK].__self__.scope()
    return value


def _slot_owner(m: Machine, field: Any, obj: Any) -> int:
    if paths.lookup(type(obj), field.__name__) is not field:
        m.refuse(f"uses the slot {field.__name__}, which {m.class_of(obj).__name__} hides")
    return m.outside.read_of(obj)  # type: ignore[return-value]


@models.of(types.MemberDescriptorType.__set__, types.GetSetDescriptorType.__set__)
@models.of(types.MemberDescriptorType.__delete__, types.GetSetDescriptorType.__delete__)
def _set_field(m: Machine, field: Any, obj: Any, *value: Any) -> None:
    name = field.__name__
    if m.host.is_proxy(obj) and value:
        m.host.field(obj, name, *value)
    elif m.outside.origin(obj) is None and not m.host.is_proxy(obj):
        field.__set__(obj, *value) if value else field.__delete__(obj)
    elif name in paths.slot_names(type(obj)) or type(obj) is types.CellType:
        if not value:
            _get_field(m, field, obj)
        m.overlay.store_slot(_slot_owner(m, field, obj), name, value[0] if value else MISSING)
    else:
        m.refuse(f"sets {name} on a {m.class_of(obj).__name__}, which cannot be replayed")


def find(callee: Any) -> Model | None:
    if (model := models.find(callee)) or type(callee) is not types.WrapperDescriptorType:
        return model
    owner = callee.__objclass__
    if owner in weakref.ProxyTypes:
        return None
    if callee.__name__ == "__getattribute__":
        return _of_object if owner is object else functools.partial(_of_native, owner)
    is_generic = owner.__module__ in ("builtins", "types", "functools", "_thread")
    return _store if callee.__name__ in ("__setattr__", "__delattr__") and is_generic else None
