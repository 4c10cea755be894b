"""Truth, iteration, indexing and hashing as Python defines them, with each special method called by the machine.

Native code gets only their results, so that it never calls back into code that has not been rewritten.
"""

from __future__ import annotations

import enum
import functools
import itertools
import operator
import types
import weakref
from collections.abc import Iterator
from typing import Any

from ...plan import paths
from ...plan.constants import MISSING, is_constant
from . import definitions
from .machine import Machine
from .outside import is_value

SCALARS = frozenset((types.NoneType, bool, int, float, complex, str, bytes))


def is_native_iterator(cls: type) -> bool:
    """Such an iterator holds only what it was made from."""
    return cls.__module__ in ("builtins", "itertools", "collections", "_collections") and hasattr(cls, "__next__")


def required(m: Machine, value: Any, name: str, complaint: str, *args: Any) -> Any:
    result = m.special(value, name, *args)
    if result is MISSING:
        raise TypeError(complaint.format(repr(m.class_of(value).__name__)))
    return result


def truth(m: Machine, value: Any = False) -> bool:
    if type(value) in SCALARS or m.host.is_symbol(value):
        return bool(value)
    if (answer := m.special(value, "__bool__")) is not MISSING:
        if type(answer) is not bool:
            raise TypeError(f"__bool__ should return bool, returned {m.class_of(answer).__name__}")
        return answer
    method = m.lookup(m.class_of(value), "__len__")
    if (method is dict.__len__ or method is list.__len__) and m.outside.read_of(value) is not None:
        if hasattr(shadow := m.overlay.shadow(value), "truth"):  # a list that keeps growing stays true
            return shadow.truth()
    return method is MISSING or bool(m.call_method(method, value) != 0)


def length(m: Machine, value: Any) -> Any:
    return index(m, required(m, value, "__len__", "object of type {} has no len()"))


def index(m: Machine, value: Any) -> Any:
    """An int, or a symbol for one."""
    if type(value) is int or (m.host.is_symbol(value) and m.class_of(value) is int):
        return value
    return required(m, value, "__index__", "{} object cannot be interpreted as an integer")


def fixed_index(m: Machine, value: Any) -> Any:
    """An int, or a slice of ints."""
    if type(value) is slice:
        return slice(
            *(part if part is None else fixed_index(m, part) for part in (value.start, value.stop, value.step))
        )
    return m.host.fix(index(m, value))


def iterator(m: Machine, value: Any) -> Any:
    """What ``iter`` gives."""
    cls = m.class_of(value)
    if m.lookup(cls, "__iter__") is MISSING and m.lookup(cls, "__getitem__") is not MISSING:
        return m.call(definitions.by_position, value)
    return required(m, value, "__iter__", "{} object is not iterable")


def iterate(m: Machine, value: Any) -> Iterator[Any]:
    """An iterator that native code can run."""
    found = iter(value) if type(value) is tuple else iterator(m, value)
    if is_native_iterator(type(found)) and m.outside.read_of(found) is None:
        return found
    return map(functools.partial(advance, m), itertools.repeat(found))


def advance(m: Machine, value: Any) -> Any:
    return required(m, value, "__next__", "{} object is not an iterator")


def pairs(m: Machine, source: Any) -> list[tuple[Any, Any]]:
    """The entries that ``dict(source)`` would take."""
    if issubclass(type(source), dict) and m.lookup(m.class_of(source), "__iter__") is dict.__iter__:
        return list(dict.items(m.overlay.current(source)))
    return m.call(definitions.pairs, source)


def key(m: Machine, value: Any, container: Any = ()) -> Any:
    """Make it safe for a native dict or set to hash a value, and to compare it with the container's keys."""
    if type(value) is str:
        return value
    value = m.host.fix(value)
    if type(value) is weakref.ref or _has_own_hash(m, value):
        _rehearse(m, value, list(paths.builtin_base(type(container)).__iter__(m.overlay.current(container))))
    return value


def _has_own_hash(m: Machine, value: Any) -> bool:
    if is_constant(value) or is_value(value) or m.host.is_proxy(value):
        return False
    cls = m.class_of(value)
    methods = [m.lookup(cls, name) for name in ("__hash__", "__eq__")]
    if any(type(method) is types.FunctionType and method is not enum.Enum.__hash__ for method in methods):
        return True
    return any([_has_own_hash(m, part) for part in _hashed_parts(m, value)])


def _hashed_parts(m: Machine, value: Any) -> tuple[Any, ...]:
    if type(value) is types.MethodType:
        return m.outside.field(value, "__func__"), m.outside.field(value, "__self__")
    if type(value) is weakref.ref:
        if m.host.is_proxy(target := m.call(value)):
            m.refuse("uses a weak reference to a tensor as a key")
        return (target,)
    return paths.contents(m.overlay.current(value)) if issubclass(type(value), (tuple, frozenset)) else ()


def _rehearse(m: Machine, value: Any, keys: list[Any]) -> None:
    """Run ``__hash__`` and ``__eq__`` rewritten first, to guard what they read. The native run must agree."""
    writes = m.overlay.writes
    m.hashing += 1
    try:
        code = hash_of(m, value)
        alike = [other for other in keys if hash_of(m, other) == code and other is not value]
        answers = [truth(m, m.call(operator.eq, other, value)) for other in alike]
    finally:
        m.hashing -= 1
    if m.overlay.writes != writes or code != hash(value) or answers != [bool(other == value) for other in alike]:
        m.refuse(f"uses a {m.class_of(value).__name__} as a key, and its hash or equality changes in forward")


def hash_of(m: Machine, value: Any) -> int:
    value, method = m.host.fix(value), m.lookup(m.class_of(value), "__hash__")
    if type(method) is types.FunctionType and not m.host.is_proxy(value) and not is_value(value):
        code = m.host.fix(m.call(method, value))
        return code if abs(code) < 2**63 and code != -1 else hash(code)
    for part in _hashed_parts(m, value):
        key(m, part)
    return hash(value)
