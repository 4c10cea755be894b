"""Handles getting, setting and deleting attributes, by the descriptor protocol."""

import collections
import functools
import threading
import types
import weakref
from typing import Any

from ....plan import paths
from ....plan.constants import MISSING
from .. import handlers
from ..frames import PASS_TENSORS
from ..interpreter import Handler, Interpreter
from ..outside import is_value
from ..protocols import SCALARS
from ..rewrite import HOOK

# The fields of these types hold existing objects, so getting one makes nothing new.
_HOLDERS = (types.FunctionType, types.MethodType, functools.partial, property, staticmethod, classmethod)
_TUPLE_FIELD = type(collections.namedtuple("Pair", "first").first)  # type: ignore[attr-defined]


def _missing(vm: Interpreter, obj: Any, name: str) -> AttributeError:
    if issubclass(type(obj), (type, types.ModuleType)):
        kind = "type object" if isinstance(obj, type) else "module"
        return AttributeError(f"{kind} {obj.__name__!r} has no attribute {name!r}")
    return AttributeError(f"{vm.class_of(obj).__name__!r} object has no attribute {name!r}")


def _checked(name: Any) -> str:
    if not issubclass(type(name), str):
        raise TypeError(f"attribute name must be string, not {type(name).__name__!r}")
    return str.__str__(name)


@handlers.of(getattr)
def get(vm: Interpreter, obj: Any, name: str, /, *default: Any) -> Any:
    name, cls = _checked(name), vm.class_of(obj)
    if type(obj) in SCALARS or is_value(obj):
        return getattr(obj, name, *default)
    if vm.host.makes_attributes(obj) and hasattr(obj, name):
        return vm.outside.field(obj, name)
    if cls is types.GetSetDescriptorType and name == "__get__" and (read := vm.outside.read_of(obj)) is not None:
        return vm.outside.access(read, "getattr", name)  # the very method that a `__torch_function__` compares with
    try:
        try:
            return vm.call_method(vm.lookup(cls, "__getattribute__"), obj, name)
        except AttributeError:
            if (fallback := vm.lookup(cls, "__getattr__")) is MISSING:
                raise
        return vm.call_method(fallback, obj, name)
    except AttributeError:
        if not default:
            raise
        return default[0]


@handlers.of(hasattr)
def has(vm: Interpreter, obj: Any, name: str, /) -> bool:
    return get(vm, obj, name, MISSING) is not MISSING


@handlers.of(setattr)
def assign(vm: Interpreter, obj: Any, name: str, value: Any, /) -> None:
    vm.special(obj, "__setattr__", _checked(name), value)


@handlers.of(delattr)
def delete(vm: Interpreter, obj: Any, name: str, /) -> None:
    vm.special(obj, "__delattr__", _checked(name))


def entries(vm: Interpreter, obj: Any) -> Any:
    """Return an object's ``__dict__``, or MISSING."""
    cls, read = vm.class_of(obj), vm.outside.origin(obj)
    if not cls.__dictoffset__ and not issubclass(cls, threading.local):
        return MISSING
    if read is None:
        return vm.host.attributes(obj) if vm.host.is_proxy(obj) else paths.slot(obj, "__dict__")
    if issubclass(cls, threading.local):
        return vm.outside.access(read, "getattr", "__dict__")
    is_custom = type(paths.lookup(cls, "__dict__")) is property or _is_python(paths.lookup(cls, "__getattribute__"))
    return vm.outside.access(read, "state" if is_custom else "vars")


def _is_python(method: Any) -> bool:
    return type(method) is types.FunctionType


def _is_data_descriptor(vm: Interpreter, found: Any) -> bool:
    if found is MISSING or _is_python(found):
        return False
    return any(vm.lookup(vm.class_of(found), name) is not MISSING for name in ("__set__", "__delete__"))


def _stored(vm: Interpreter, obj: Any, name: str) -> Any:
    """Return what the object's class holds under a name, or MISSING."""
    cls = vm.class_of(obj)
    return MISSING if name in vm.host.own_fields and paths.lookup(cls, name) is MISSING else vm.lookup(cls, name)


def _of_object(vm: Interpreter, obj: Any, name: str) -> Any:
    cls = vm.class_of(obj)
    if name == "__dict__" and not hasattr(paths.lookup(cls, name), "fget"):
        if (own := entries(vm, obj)) is not MISSING:
            return own
    found = _stored(vm, obj, name)
    if not _is_data_descriptor(vm, found) and not _is_unshadowed(vm, obj, name, found):
        if (own := entries(vm, obj)) is not MISSING and (value := vm.overlay.find(own, name)) is not MISSING:
            return value
    if found is MISSING:
        raise _missing(vm, obj, name)
    return vm.bind(found, obj, cls)


def _is_unshadowed(vm: Interpreter, obj: Any, name: str, found: Any) -> bool:
    """Tell whether a proxy's ``__dict__`` lacks a method's name. A guard for each would cost more than all others."""
    if not callable(found) or not vm.host.is_proxy(obj) or (read := vm.outside.read_of(obj)) is None:
        return False
    return name not in vars(vm.reads.values[read])


@handlers.of(type.__getattribute__)
def _of_class(vm: Interpreter, cls: type, name: str) -> Any:
    meta = vm.class_of(cls)
    if _is_data_descriptor(vm, above := vm.lookup(meta, name)):
        return vm.bind(above, cls, meta)
    if (found := vm.lookup(cls, name)) is not MISSING:
        return vm.bind(found, MISSING, cls)
    if above is MISSING:
        raise _missing(vm, cls, name)
    return vm.bind(above, cls, meta)


@handlers.of(types.ModuleType.__getattribute__)
def _of_module(vm: Interpreter, module: Any, name: str) -> Any:
    try:
        return _of_object(vm, module, name)
    except AttributeError:
        if (fallback := vm.overlay.find(entries(vm, module), "__getattr__")) is MISSING:
            raise
    return vm.call(fallback, name)


@handlers.of(types.MethodType.__getattribute__)
def _of_method(vm: Interpreter, method: Any, name: str) -> Any:
    if name != "__doc__" and paths.lookup(types.MethodType, name) is not MISSING:
        return _of_object(vm, method, name)
    return get(vm, vm.outside.field(method, "__func__"), name)


class Disguised:
    """Passes a proxy off as an instance of the class that it stands for, which ``super`` insists on."""

    def __init__(self, proxy: object, cls: type) -> None:
        self.proxy, self._cls = proxy, cls

    __class__ = property(lambda self: self._cls)


@handlers.of(super.__getattribute__)
def _of_super(vm: Interpreter, proxy: Any, name: str) -> Any:
    after, obj, cls = (vars(super)[field].__get__(proxy) for field in ("__thisclass__", "__self__", "__self_class__"))
    if vm.outside.read_of(proxy) is not None or obj is None:
        vm.refuse("uses a stored super object")
    obj = obj.proxy if type(obj) is Disguised else obj
    if obj is not cls:
        cls = vm.class_of(obj)
    for base in _bases_after(vm, cls, after) if name != "__class__" else ():
        found = vm.lookup(base, name)  # on each class, since an override could appear on any
        if name in vars(base) or base in vm.outside.class_writes.get(name, ()):
            return vm.bind(found, MISSING if obj is cls else obj, cls)
    return _of_object(vm, proxy, name)


def _bases_after(vm: Interpreter, cls: type, after: type) -> Any:
    order = vm.reads.take(vm.outside.origin(cls), "field", "__mro__")  # type: ignore[arg-type]
    vm.outside.access(order, "index", start := cls.__mro__.index(after))
    return (vm.outside.access(order, "index", position) for position in range(start + 1, len(cls.__mro__)))


def _of_native(owner: type, vm: Interpreter, obj: Any, name: str) -> Any:
    """Get an attribute as ``object`` does, like most native classes. Refuse one that only native code can find."""
    try:
        return _of_object(vm, obj, name)
    except AttributeError:
        if owner.__module__ not in ("builtins", "collections", "functools", "types", "_thread"):
            if paths.lookup(type(obj), "__getattr__") is MISSING and hasattr(obj, name):
                vm.refuse(f"reads {name} of a {owner.__name__}, which native code computes", PASS_TENSORS)
        raise


def _store(vm: Interpreter, obj: Any, name: str, *value: Any) -> None:
    """Set an attribute as ``object.__setattr__`` does, or delete it if no value is given."""
    if _is_data_descriptor(vm, found := _stored(vm, obj, name)):
        if vm.special(found, "__set__" if value else "__delete__", obj, *value) is MISSING:
            raise AttributeError(name)
    elif (own := entries(vm, obj)) is MISSING or not (value or vm.overlay.has(own, name)):
        raise _missing(vm, obj, name)
    else:
        vm.overlay.store(own, name, value[0] if value else MISSING)


@handlers.of(type.__setattr__, type.__delattr__)
def _store_on_class(vm: Interpreter, cls: type, name: str, *value: Any) -> None:
    """Set a class's plain attribute. Native code may look up a special name or a module's own field at any time."""
    is_plain = paths.is_python_class(cls) and not name.startswith("__") and name not in vm.host.own_fields
    if not (value and is_plain) or cls in vm.outside.opened or _is_data_descriptor(vm, vm.lookup(type(cls), name)):
        vm.refuse(f"changes {cls.__name__}.{name} in a way that cannot be replayed", "Keep it on an instance.")
    vm.overlay.store_on_class(cls, name, *value)


@handlers.of(types.FunctionType.__get__, types.MethodDescriptorType.__get__, types.WrapperDescriptorType.__get__)
def bind_function(vm: Interpreter, function: Any, obj: Any, cls: Any = None) -> Any:
    return function if obj is None else types.MethodType(function, obj)


@handlers.of(staticmethod.__get__)
def _bind_static(vm: Interpreter, wrapper: Any, obj: Any, cls: Any = None) -> Any:
    return vm.outside.field(wrapper, "__func__")


@handlers.of(classmethod.__get__, types.ClassMethodDescriptorType.__get__)
def _bind_to_class(vm: Interpreter, wrapper: Any, obj: Any, cls: Any = None) -> Any:
    if not isinstance(wrapper, classmethod):
        return wrapper.__get__(None, cls or vm.class_of(obj))
    if isinstance(function := vm.outside.field(wrapper, "__func__"), property):
        vm.refuse("reads a property that is a class method")
    return types.MethodType(function, cls or vm.class_of(obj))


if "__get__" in vars(types.MethodType):
    handlers.of(vars(types.MethodType)["__get__"])(lambda vm, method, *_: method)


@handlers.each(property.__get__, property.__set__, property.__delete__)
def _use_property(use: Any, vm: Interpreter, wrapper: Any, obj: Any, *args: Any) -> Any:
    name = {"__get__": "fget", "__set__": "fset", "__delete__": "fdel"}[use.__name__]
    if name == "fget" and obj is None:
        return wrapper
    if (function := vm.outside.field(wrapper, name)) is None:
        raise AttributeError(f"property of {vm.class_of(obj).__name__!r} object has no {name}")
    return vm.call(function, obj, *args[:1]) if name == "fset" else vm.call(function, obj)


@handlers.of(_TUPLE_FIELD.__get__)
def _tuple_field(vm: Interpreter, field: Any, obj: Any, cls: Any = None) -> Any:
    vm.lookup(cls or vm.class_of(obj), "_fields")
    return field.__get__(obj, cls)


@handlers.of(types.MemberDescriptorType.__get__, types.GetSetDescriptorType.__get__)
def _get_field(vm: Interpreter, field: Any, obj: Any, cls: Any = None) -> Any:
    name, owner = field.__name__, field.__objclass__
    if obj is None:
        return field
    if name == "__class__":
        return vm.class_of(obj)
    if name == "__dict__" and owner is not type:
        return entries(vm, obj)
    if vm.host.is_proxy(obj):
        return vm.host.field(obj, name)
    read = None if owner is type and not paths.is_python_class(obj) else vm.outside.origin(obj)
    if read is None or (issubclass(type(obj), tuple) and not paths.is_python_class(owner)):
        return _field_of_new(vm, field, vm.host.specialise(obj) if vm.host.is_symbol(obj) else obj)
    if owner in _HOLDERS or (owner is type and name in ("__mro__", "__name__", "__qualname__", "__module__")):
        return vm.outside.access(read, "field", name)
    if owner is type and name == "__dict__":
        if any(obj in written for written in vm.outside.class_writes.values()):
            vm.refuse(f"reads the __dict__ of {obj.__name__}, which it has changed", "Use getattr.")
        vm.outside.opened.add(obj)
    if owner is type:
        value = vm.outside.access(read, "getattr", name)
    else:
        value = vm.overlay.slot(_slot_owner(vm, field, obj), name)
    if value is MISSING:
        raise ValueError("Cell is empty") if owner is types.CellType else _missing(vm, obj, name)
    return value


def _field_of_new(vm: Interpreter, field: Any, obj: Any) -> Any:
    value = field.__get__(obj)
    if type(value) is types.FrameType:
        vm.refuse("looks into a frame")
    if field.__name__ == "__globals__" and HOOK in value:
        return value[HOOK].__self__.scope()
    return value


def _slot_owner(vm: Interpreter, field: Any, obj: Any) -> int:
    if paths.lookup(type(obj), field.__name__) is not field:
        vm.refuse(f"uses the slot {field.__name__}, which {vm.class_of(obj).__name__} hides")
    return vm.outside.read_of(obj)  # type: ignore[return-value]


@handlers.of(types.MemberDescriptorType.__set__, types.GetSetDescriptorType.__set__)
@handlers.of(types.MemberDescriptorType.__delete__, types.GetSetDescriptorType.__delete__)
def _set_field(vm: Interpreter, field: Any, obj: Any, *value: Any) -> None:
    name = field.__name__
    if vm.host.is_proxy(obj) and value:
        vm.host.field(obj, name, *value)
    elif vm.outside.origin(obj) is None and not vm.host.is_proxy(obj):
        field.__set__(obj, *value) if value else field.__delete__(obj)
    elif name in paths.slot_names(type(obj)) or type(obj) is types.CellType:
        if not value:
            _get_field(vm, field, obj)
        vm.overlay.store_slot(_slot_owner(vm, field, obj), name, value[0] if value else MISSING)
    else:
        vm.refuse(f"sets {name} on a {vm.class_of(obj).__name__}, which cannot be replayed")


def find(callee: Any) -> Handler | None:
    if type(callee) is not types.WrapperDescriptorType or callee.__objclass__ in weakref.ProxyTypes:
        return None
    owner = callee.__objclass__
    if callee.__name__ == "__getattribute__":
        return _of_object if owner is object else functools.partial(_of_native, owner)
    is_generic = owner.__module__ in ("builtins", "types", "functools", "_thread")
    return _store if callee.__name__ in ("__setattr__", "__delattr__") and is_generic else None
