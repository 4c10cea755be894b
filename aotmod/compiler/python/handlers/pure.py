"""Handles native functions whose result is new and depends on the arguments alone. They run for real, on copies."""

import collections
import functools
import operator
import os
import pickle
import re
import sys
import types
from typing import Any

from ....plan import paths
from ....plan.constants import is_constant
from .. import handlers, protocols
from ..frames import PASS_TENSORS
from ..interpreter import Handler, Interpreter
from ..outside import BOUND_NATIVES, NATIVE_METHODS, is_value, owner_of

_VALUE_TYPES = (*protocols.SCALARS, bytearray, range, re.Pattern, re.Match, types.GenericAlias, types.UnionType)
_CONVERSIONS = (ascii, bin, chr, hex, oct, ord, complex, bytes, bytearray)
_FUNCTIONS = (*_CONVERSIONS, range, sys.intern, os.fspath, types.GenericAlias)
_MODULES = ("math", "cmath", "unicodedata", "_struct", "binascii", "_string")
_PRINTING = ("__mod__", "__repr__", "__str__", "format", "format_map", "ascii")
# NumPy's pure functions that are neither ufuncs nor dispatched by `__array_function__`.
_NUMPY = "array asarray arange zeros ones full eye identity tri indices isscalar finfo iinfo dtype".split()
_NOT_PURE = re.compile(r"save\w*|tofile|dump|empty_like|__enter__|__exit__|scanner")  # such as those that touch files


def find(callee: Any) -> Handler | None:
    return functools.partial(call, callee) if is_pure(callee) else None


def is_pure(callee: Any) -> bool:
    kind = type(callee)
    if kind in NATIVE_METHODS:
        owner = callee.__objclass__
        known = owner in _VALUE_TYPES or owner.__module__ in ("numpy", "numpy.dtypes")
        return known and not _NOT_PURE.fullmatch(callee.__name__)
    if kind is types.FunctionType:
        module, name = str(callee.__globals__.get("__name__")), callee.__name__
        if module in ("typing", "typing_extensions"):
            return name in ("__getitem__", "__or__", "__ror__", "__eq__")
        is_listed = f"{module}.{name}" in ("json.dumps", "json.loads", "collections.namedtuple")
        return is_listed or (module == "re" and name[0] != "_") or (module.startswith("numpy.") and name in _NUMPY)
    if kind in BOUND_NATIVES and owner_of(callee) is None or issubclass(kind, type):
        module = callee.__module__
        is_numpy = module == "numpy" and (callee.__name__ in _NUMPY or hasattr(callee, "__array_priority__"))
        is_numpy = is_numpy and callee.__name__ not in ("ndarray", "memmap")
        return module in _MODULES or is_numpy or any(callee is function for function in _FUNCTIONS)
    is_numpy = kind.__module__ == "numpy" and kind.__name__ in ("ufunc", "_ArrayFunctionDispatcher")
    return is_numpy and not _NOT_PURE.fullmatch(callee.__name__)


def is_new_array(vm: Interpreter, value: Any) -> bool:
    kind = type(value)
    is_array = kind is bytearray or (kind.__module__, kind.__name__) == ("numpy", "ndarray")
    return is_array and vm.outside.read_of(value) is None


def call(function: Any, vm: Interpreter, /, *args: Any, **kwargs: Any) -> Any:
    name, owner = function.__name__, getattr(function, "__objclass__", None)
    forwarded: list[Any] = []
    plain = functools.partial(_plain, vm, name in _PRINTING, forwarded)
    if name == "__mod__" and owner is str and issubclass(type(args[1]), tuple):
        args = args[0], tuple(tuple.__iter__(args[1]))
    if owner and args and type(function) is not types.ClassMethodDescriptorType:
        arguments = [_receiver(vm, owner, args[0], plain), *map(plain, args[1:])]
    else:
        arguments = list(map(plain, args))
    named = {name: plain(value) for name, value in kwargs.items()}
    if forwarded and "numpy" in str((owner or type(function)).__module__) + str(getattr(function, "__module__", "")):
        vm.refuse(f"passes a {vm.class_of(forwarded[0]).__name__} that it did not make to NumPy", PASS_TENSORS)
    try:
        return function(*arguments, **named)
    except TypeError as error:
        if forwarded:  # it may have taken the real object
            vm.frames.abort(error)
        raise


@handlers.of(pickle.dumps)
def _pickled(vm: Interpreter, obj: Any, *args: Any, **kwargs: Any) -> bytes:
    """Pickle constants, or a dict or list of them, as a cache does to make a key."""
    copy = _plain(vm, False, [], obj)
    if not is_constant(paths.contents(copy) if type(copy) in (dict, list) else copy):
        vm.refuse_call(pickle.dumps)
    return call(pickle.dumps, vm, copy, *args, **kwargs)


def _receiver(vm: Interpreter, owner: type, value: Any, plain: Any) -> Any:
    if owner in (list, tuple, dict):
        current = vm.overlay.current(value)
        return plain(owner(dict.items(current) if owner is dict else paths.contents(current)))
    return value if issubclass(type(value), (str, int, float)) else plain(value)


def _plain(vm: Interpreter, printing: bool, forwarded: list[Any], value: Any) -> Any:
    """Return a copy that native code can look into as deeply as it likes."""
    kind, plain = type(value), functools.partial(_plain, vm, printing, forwarded)
    if vm.host.is_symbol(value):
        return vm.host.specialise(value)
    if is_constant(value) or is_value(value) or kind is re.Match or is_new_array(vm, value):
        return value
    if kind in (dict, collections.OrderedDict):
        return kind((plain(key), plain(item)) for key, item in vm.overlay.current(value).items())
    if kind in (list, set, frozenset) or (issubclass(kind, tuple) and not paths.is_python_class(kind)):
        return kind(list(map(plain, vm.overlay.current(value))))
    if kind is slice:
        return slice(plain(value.start), plain(value.stop), plain(value.step))
    is_class = issubclass(kind, type) and not hasattr(kind, "__iter__")
    if not printing and (is_class or issubclass(kind, (str, int, float))):
        return value
    forwarded.append(value)
    return _forwarder(vm, value, plain)


def _forwarder(vm: Interpreter, value: Any, plain: Any) -> Any:
    """Return an object whose special methods answer native code by calling ``value``'s through the interpreter."""

    def asking(function: Any) -> Any:
        return lambda _, *args, **kwargs: plain(vm.call(function, value, *args, **kwargs))

    functions = str, repr, format, len, int, float, operator.index, operator.getitem
    methods = {f"__{function.__name__}__": asking(function) for function in functions}
    methods["__getattribute__"] = asking(getattr)
    methods["__iter__"] = lambda _: map(plain, protocols.iterate(vm, value))
    methods["__bool__"] = lambda _: protocols.truth(vm, value)
    methods["__call__"] = lambda _, *args: plain(vm.call(value, *args))
    return type(vm.class_of(value).__name__, (), methods)()
