"""The built-in functions that convert, identify and iterate."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import types
from typing import Any

from ...plan.constants import MISSING, is_constant
from . import attributes, definitions, protocols, pure, texts
from .machine import Machine, Model
from .models import Models
from .outside import is_value
from .protocols import iterate

models = Models()

models.of(len)(protocols.length)
models.define(definitions.any_of, any)
models.define(definitions.all_of, all)
models.define(definitions.reduce, functools.reduce)
models.define(definitions.ranking, functools.cmp_to_key)
models.define(definitions.product, math.prod)
models.define(definitions.accumulate, itertools.accumulate)


@models.each(min, max)
def _extreme(function: Any, m: Machine, /, *args: Any, **options: Any) -> Any:
    return m.call(definitions.extreme, operator.lt if function is min else operator.gt, *args, **options)


@models.of(sum)
def _sum(m: Machine, iterable: Any, /, start: Any = 0) -> Any:
    items = tuple(iterate(m, iterable))
    if is_constant((items, start)):  # from Python 3.12 it adds floats more exactly than a loop does
        return sum(items, start)
    return m.call(definitions.reduce, operator.add, items, start)


@models.each(int, float)
def _number(cls: Any, m: Machine, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or kwargs or is_constant(args) or is_value(args[0]) or issubclass(type(args[0]), str):
        return pure.call(cls, m, *args, **kwargs)
    if m.host.is_symbol(args[0]):
        if cls is int and m.class_of(args[0]) is float:
            return math.trunc(args[0])
        if cls is float and m.class_of(args[0]) is int:
            return args[0] * 1.0
        return args[0] if m.class_of(args[0]) is cls else cls(m.host.fix(args[0]))
    result = pure.number(m, args[0], f"__{cls.__name__}__", "__index__")
    return _number(cls, m, result) if m.class_of(result) is not cls else result


@models.each(str, repr, format)
def _text(function: Any, m: Machine, /, *args: Any, **kwargs: Any) -> Any:
    if not args or kwargs or (function is str and args[1:]) or is_constant(args) or is_value(args[0]):
        return pure.call(function, m, *args, **kwargs)
    if (text := texts.lazily(m.overlay, function.__name__, *args)) is not MISSING:
        return text
    rest = args[1:] or [""] * (function is format)
    return m.special(m.host.fix(args[0]), f"__{function.__name__}__", *rest)


models.of(object.__str__)(lambda m, obj: m.call(repr, obj))
models.of(type.__repr__)(lambda m, cls: type.__repr__(cls))


@models.of(object.__format__)
def _format_object(m: Machine, obj: Any, spec: str) -> str:
    if spec:
        raise TypeError(f"unsupported format string passed to {m.class_of(obj).__name__}.__format__")
    return m.call(str, obj)


@models.each(object.__repr__, types.FunctionType.__repr__)
def _show_address(method: Any, m: Machine, obj: Any) -> str:
    if (read := m.outside.origin(obj)) is None:
        m.refuse(f"uses the address of a new {m.class_of(obj).__name__}")
    m.reads.constant(read, "id")
    return method(obj)


@models.of(id)
def _address(m: Machine, value: Any, /) -> int:
    read = m.outside.read_of(value)
    address = id(value if read is None else m.reads.values[read])
    m.addresses[address] = value
    return address


@models.of(hash)
def _hash(m: Machine, value: Any, /) -> int:
    """Outside a ``__hash__``, the number itself may be used, and it differs from one process to the next."""
    if m.hashing or m.class_of(value) in (int, float, bool):
        return protocols.hash_of(m, value)
    if m.outside.origin(value) is None and not is_constant(m.host.fix(value)):
        m.refuse(f"uses the hash of a new {m.class_of(value).__name__}")
    return m.ask_again(m.reads.by_name(hash), [value], {})  # type: ignore[arg-type]


@models.of(object.__hash__, tuple.__hash__)
def _plain_hash(m: Machine, value: Any) -> int:
    if not m.hashing:
        m.refuse_call(object.__hash__)
    return protocols.hash_of(m, tuple(tuple.__iter__(value))) if isinstance(value, tuple) else object.__hash__(value)


@models.of(vars)
def _vars(m: Machine, *obj: Any) -> Any:
    if not obj:
        return _locals(m)
    if (found := attributes.get(m, *obj, "__dict__", MISSING)) is MISSING:
        raise TypeError("vars() argument must have __dict__ attribute")
    return found


@models.of(locals)
def _locals(m: Machine) -> Any:
    frame = m.course.frame()
    if frame is None or set(frame.f_code.co_freevars) - {"__class__"}:
        m.refuse_call(locals)
    return dict(frame.f_locals)


@models.of(dir)
def _names(m: Machine, obj: Any, /) -> Any:
    return m.call(sorted, m.special(obj, "__dir__"))


# Iteration


@models.of(iter)
def _iter(m: Machine, value: Any, /, *sentinel: Any) -> Any:
    return m.refuse_call(iter) if sentinel else protocols.iterator(m, value)


@models.of(next)
def _next(m: Machine, iterator: Any, /, *default: Any) -> Any:
    try:
        return protocols.advance(m, iterator)
    except StopIteration:
        if not default:
            raise
        return default[0]


@models.of(reversed)
def _reversed(m: Machine, sequence: Any, /) -> Any:
    found = m.special(sequence, "__reversed__")
    return m.call(definitions.backwards, sequence) if found is MISSING else found


# How many of the first arguments are iterables. The rest are numbers, or only handed on.
_ITERABLES: dict[Any, Any] = {
    **dict.fromkeys((zip, itertools.chain, itertools.product, itertools.zip_longest), None),
    **dict.fromkeys((enumerate, itertools.islice, itertools.cycle, itertools.tee, itertools.pairwise), 1),
    **dict.fromkeys((itertools.combinations, itertools.permutations, itertools.combinations_with_replacement), 1),
    **{itertools.count: 0, itertools.repeat: 1},
}


@models.each(*_ITERABLES)
def _lazily(function: Any, m: Machine, /, *args: Any, **kwargs: Any) -> Any:
    def prepared(value: Any, is_first: bool) -> Any:
        if is_first:
            return value if function is itertools.repeat else iterate(m, value)
        return value if is_constant(value) else protocols.fixed_index(m, value)

    count = len(args) if _ITERABLES[function] is None else _ITERABLES[function]
    named = {name: arg if name == "fillvalue" else prepared(arg, name == "iterable") for name, arg in kwargs.items()}
    return function(*(prepared(arg, position < count) for position, arg in enumerate(args)), **named)


@models.of(vars(itertools.chain)["from_iterable"])
def _chain(m: Machine, cls: Any, iterables: Any, /) -> Any:
    return itertools.chain.from_iterable(map(functools.partial(iterate, m), iterate(m, iterables)))


@models.of(map)
def _map(m: Machine, function: Any, /, *iterables: Any) -> Any:
    return map(functools.partial(m.call, function), *(iterate(m, iterable) for iterable in iterables))


@models.of(itertools.starmap)
def _map_unpacking(m: Machine, function: Any, iterable: Any, /) -> Any:
    return map(lambda args: m.call(function, *iterate(m, args)), iterate(m, iterable))


@models.each(filter, itertools.filterfalse, itertools.takewhile, itertools.dropwhile)
def _select(function: Any, m: Machine, test: Any, iterable: Any, /) -> Any:
    return function(lambda item: protocols.truth(m, item if test is None else m.call(test, item)), iterate(m, iterable))


@models.of(itertools.groupby)
def _group(m: Machine, iterable: Any, key: Any = None) -> Any:
    def plain_key(item: Any) -> Any:
        found = m.host.fix(item if key is None else m.call(key, item))
        return found if is_constant(found) or type(found) is type else m.refuse_call(itertools.groupby)

    return itertools.groupby(iterate(m, iterable), plain_key)


@models.of(itertools.compress)
def _compress(m: Machine, data: Any, selectors: Any) -> Any:
    return itertools.compress(iterate(m, data), _map(m, bool, selectors))


def _step(method: Any, m: Machine, iterator: Any, /, *args: Any) -> Any:
    if (read := m.outside.read_of(iterator)) is not None:
        m.refuse(f"advances {m.reads.label(read)}, an iterator from outside", "Pass its items in a list.")
    return method(iterator, *args)


def find(callee: Any) -> Model | None:
    is_method = type(callee) in (types.WrapperDescriptorType, types.MethodDescriptorType)
    if is_method and protocols.is_native_iterator(callee.__objclass__):
        if callee.__name__ in ("__iter__", "__next__", "send", "throw", "close"):
            return functools.partial(_step, callee)
    return models.find(callee)
