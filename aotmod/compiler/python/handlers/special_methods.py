"""Handles Python's operators, as the functions of ``operator``, by calling the operands' special methods."""

import collections
import math
import operator
import types
from typing import Any

from ....plan import paths
from ....plan.constants import MISSING, is_constant
from .. import handlers, polyfills, protocols
from ..interpreter import Interpreter
from ..outside import BOUND_NATIVES, NATIVE_METHODS, is_value
from ..protocols import SCALARS
from ..texts import Text, resolved
from . import attributes

_ARITHMETIC = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor".split()
_MIRRORED = {"lt": "gt", "le": "ge", "eq": "eq", "ne": "ne", "gt": "lt", "ge": "le"}
_BINARY = [*_ARITHMETIC, *(f"i{name}" for name in _ARITHMETIC), *_MIRRORED]
_NAMES = {getattr(operator, f"__{name}__"): name for name in _BINARY} | {divmod: "divmod"}
_SEQUENCES = (str, bytes, bytearray, list, tuple, collections.deque)


def _is_number(vm: Interpreter, value: Any) -> bool:
    return type(value) in (bool, int, float) or vm.host.is_symbol(value)


def _is_simple(vm: Interpreter, value: Any) -> bool:
    """Tell whether native operators can take the value as it is."""
    if type(value) in SCALARS or vm.host.is_symbol(value):
        return True
    if type(value) is tuple:
        return all(_is_simple(vm, item) for item in value)
    return is_constant(value) or is_value(value)


def _compute(vm: Interpreter, function: Any, name: str, *operands: Any) -> Any:
    """Apply an operator to symbols if they support it, and otherwise to their specialised values."""
    if any(map(vm.host.is_symbol, operands)):
        if name in ("eq", "ne") and any(type(operand) in (types.NoneType, str, tuple) for operand in operands):
            return name == "ne"
        divides = name.endswith(("div", "mod"))
        if all(_is_number(vm, operand) for operand in operands) and not (divides and operands[1] == 0):
            try:
                result = function(*(int(operand) if type(operand) is bool else operand for operand in operands))
                return bool(result) if vm.class_of(result) is bool else result
            except (TypeError, NotImplementedError, AssertionError):
                pass
        operands = tuple(map(vm.host.specialise, operands))
    return function(*operands)


@handlers.each(*_NAMES)
def _binary(function: Any, vm: Interpreter, left: Any, right: Any, /) -> Any:
    name = _NAMES[function]
    kinds = type(left), type(right)
    if name == "mod" and kinds[0] in (str, Text) and not issubclass(kinds[1], str):
        return vm.call(str.__mod__, left, right)
    if name in ("add", "iadd") and kinds in ((str, Text), (Text, str), (Text, Text)):
        return vm.call(str.join, "", (left, right))
    left, right = resolved(left), resolved(right)
    if _is_simple(vm, left) and _is_simple(vm, right):
        return _compute(vm, function, name, left, vm.host.specialise(right) if type(left) in (str, bytes) else right)
    ours, theirs = vm.class_of(left), vm.class_of(right)
    plain = name[1:] if name[0] == "i" else name
    attempts = [(left, f"__{plain}__", right)]
    if name in _MIRRORED or ours is not theirs:
        mirrored = f"__{_MIRRORED.get(name, 'r' + plain)}__"
        overrides = ours is not theirs and type.__subclasscheck__(ours, theirs)
        # Between two proxies either order gives the same result, so the lookups need no guards.
        lookup = paths.lookup if vm.host.is_proxy(left) and vm.host.is_proxy(right) else vm.lookup
        overrides = overrides and (name in _MIRRORED or lookup(theirs, mirrored) is not lookup(ours, mirrored))
        attempts.insert(0 if overrides else 1, (right, mirrored, left))
    if plain != name:
        attempts.insert(0, (left, f"__{name}__", right))
    found = [(obj, method, other) for obj, method, other in attempts if not _declines(vm, obj, method, other)]
    for joins in (False, True):  # a native sequence joins or repeats only once all number methods have declined
        for obj, method, other in found:
            if (stored := vm.lookup(vm.class_of(obj), method)) is not MISSING and _joins(stored, plain) is joins:
                if (result := vm.call_method(stored, obj, other)) is not NotImplemented:
                    return result
    if name in ("eq", "ne"):
        return (left is right) is (name == "eq")
    raise TypeError(f"unsupported operand type(s) for {name}: {ours.__name__!r} and {theirs.__name__!r}")


def _declines(vm: Interpreter, obj: Any, method: str, other: Any) -> bool:
    """Tell whether ``obj`` is a number or a string whose method would return NotImplemented for ``other``."""
    if type(obj) in (str, bytes) and method in ("__mod__", "__mul__", "__rmul__"):
        return False
    is_scalar = _is_simple(vm, obj) and not issubclass(type(obj), (tuple, frozenset)) and not is_value(obj)
    is_like = issubclass(type(other), (int, float, str, bytes, bytearray)) or type(other).__module__ == "numpy"
    return (is_scalar or type(obj) in SCALARS or type(obj).__module__ == "numpy" and is_constant(obj)) and not is_like


def _joins(method: Any, name: str) -> bool:
    return name in ("add", "mul") and type(method) in NATIVE_METHODS and method.__objclass__ in _SEQUENCES


@handlers.each(operator.neg, operator.pos, operator.invert, operator.abs, abs, round, math.floor, math.ceil, math.trunc)
def _unary(function: Any, vm: Interpreter, value: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args := (*args, *kwargs.values()):  # a symbol would ignore the digits of `round`
        value, args = vm.host.specialise((value, args))
    if all(_is_simple(vm, operand) for operand in (value, *args)):
        return _compute(vm, function, function.__name__, value, *args)
    if (result := vm.special(value, f"__{function.__name__}__", *args)) is not MISSING:
        return result
    if function in (math.floor, math.ceil):
        return function(vm.call(float, value))
    raise TypeError(f"bad operand type for {function.__name__}: {vm.class_of(value).__name__!r}")


@handlers.of(pow)
def _power(vm: Interpreter, base: Any, exp: Any, mod: Any = None) -> Any:
    if mod is None:
        return vm.call(operator.pow, base, exp)
    result = vm.special(vm.host.specialise(base), "__pow__", exp, mod)
    return vm.refuse_call(pow) if result is MISSING or result is NotImplemented else result


@handlers.of(operator.getitem)
def _get_item(vm: Interpreter, container: Any, key: Any, /) -> Any:
    if issubclass(type(container), type) and vm.lookup(vm.class_of(container), "__getitem__") is MISSING:
        is_standard = container is type or container.__module__ == "collections.abc"
        if is_standard or not hasattr(getattr(container, "__class_getitem__", None), "__func__"):
            return container[key]
        return vm.call(attributes.get(vm, container, "__class_getitem__"), key)
    return protocols.required(vm, container, "__getitem__", "{} object is not subscriptable", key)


@handlers.of(operator.setitem)
def _set_item(vm: Interpreter, container: Any, key: Any, value: Any, /) -> None:
    protocols.required(vm, container, "__setitem__", "{} object does not support item assignment", key, value)


@handlers.of(operator.delitem)
def _delete_item(vm: Interpreter, container: Any, key: Any, /) -> None:
    protocols.required(vm, container, "__delitem__", "{} object doesn't support item deletion", key)


@handlers.of(operator.contains)
def _contains(vm: Interpreter, container: Any, item: Any, /) -> bool:
    if (answer := vm.special(container, "__contains__", item)) is not MISSING:
        return protocols.truth(vm, answer)
    return next(vm.call(polyfills.matches, container, item), None) is not None


handlers.of(operator.truth, bool)(protocols.truth)
handlers.of(operator.not_)(lambda vm, value: not protocols.truth(vm, value))
handlers.of(operator.index)(protocols.index)
handlers.of(operator.is_)(lambda vm, left, right: vm.outside.are_same(left, right))
handlers.of(operator.is_not)(lambda vm, left, right: not vm.outside.are_same(left, right))


@handlers.of(object.__ne__)
def _differs(vm: Interpreter, left: Any, right: Any) -> Any:
    equal = vm.special(left, "__eq__", right)
    return equal if equal is NotImplemented else not protocols.truth(vm, equal)


@handlers.each(*(vars(object)[f"__{name}__"] for name in _MIRRORED if name != "ne"), type.__or__, type.__ror__)
@handlers.each(*(vars(cls)[name] for cls in (types.MethodType, *BOUND_NATIVES[:2]) for name in ("__eq__", "__ne__")))
def _by_identity(method: Any, vm: Interpreter, left: Any, right: Any) -> Any:
    for side in (left, right):
        if type(side) is types.MethodType:
            protocols.key(vm, side)
        elif type(side) in BOUND_NATIVES:
            vm.outside.field(side, "__self__")
    return method(left, right)


@handlers.each(operator.itemgetter, operator.attrgetter, operator.methodcaller)
def _make_getter(cls: Any, vm: Interpreter, /, *args: Any, **kwargs: Any) -> Any:
    return cls(*args, **kwargs)


@handlers.of(operator.itemgetter.__call__, operator.attrgetter.__call__, operator.methodcaller.__call__)
def _use_getter(vm: Interpreter, getter: Any, obj: Any, /) -> Any:
    if (read := vm.outside.read_of(getter)) is None:
        make, parts = getter.__reduce__()
    else:
        make, parts = vm.ask_again(vm.reads.take(read, "getattr", "__reduce__"), (), {})
    if type(getter) is operator.methodcaller:
        name, *args = list(getattr(make, "args", ())) + list(parts)
        named = {} if make is operator.methodcaller else vm.outside.field(make, "keywords")
        return vm.call(attributes.get(vm, obj, name), *args, **vm.overlay.current(named))
    get = operator.getitem if make is operator.itemgetter else polyfills.follow
    found = [vm.call(get, obj, part) for part in parts]
    return tuple(found) if found[1:] else found[0]
