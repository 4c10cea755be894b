"""The methods of dicts, lists, tuples, deques and sets. Those of one from outside work on its shadow."""

from __future__ import annotations

import functools
import operator
import types
from collections import OrderedDict, defaultdict, deque
from typing import Any

from ...plan import paths
from ...plan.constants import MISSING, is_constant
from . import definitions, protocols, pure
from .machine import Machine
from .models import Models
from .overlay import ListShadow
from .protocols import fixed_index, iterate, key, truth

models = Models()

_DICTS = (dict, OrderedDict, defaultdict)
_SEQUENCES = (list, tuple, deque)
_SETS = (set, frozenset)
_KEYS, _VALUES, _ITEMS = (
    tuple({type(view(cls())) for cls in _DICTS}) for view in map(operator.methodcaller, ("keys", "values", "items"))
)
_PROXY = types.MappingProxyType
_ORDER = "__eq__ __ne__ __lt__ __le__ __gt__ __ge__"


def _methods(classes: tuple[type, ...], names: str) -> list[Any]:
    return [vars(cls)[name] for cls in classes for name in names.split() if name in vars(cls)]


def _as(m: Machine, method: Any, container: Any, changing: bool = False) -> Any:
    """The container to hand to a native method. The copy of a defaultdict or of a read-only mapping is a dict."""
    if not issubclass(type(container), method.__objclass__):
        raise TypeError(f"descriptor {method.__name__!r} does not apply to a {m.class_of(container).__name__!r} object")
    found = m.overlay.changing(container) if changing else m.overlay.current(container)
    return _PROXY(found) if method.__objclass__ is _PROXY and found is not container else found


@models.each(*_methods((*_DICTS, *_SEQUENCES, *_SETS, *_KEYS, *_VALUES, *_ITEMS, _PROXY), "__iter__ __reversed__"))
@models.each(*_methods((*_DICTS, _PROXY), "keys values items"), *_methods((list, *_SETS, _PROXY), "copy"))
@models.each(*_methods((tuple, deque, *_SETS, *_KEYS, *_VALUES, *_ITEMS, _PROXY), "__len__ __bool__ __getnewargs__"))
def _look(method: Any, m: Machine, container: Any) -> Any:
    if method in (set.__iter__, frozenset.__iter__) and (shadow := m.overlay.shadow(container)):
        return iter(shadow.in_order())
    if method is OrderedDict.items and (shadow := m.overlay.shadow(container)) and shadow.holds_hooks():
        return shadow.pairs()
    return method(_as(m, method, container))


def _in_any_order(m: Machine, items: Any) -> list[Any]:
    """The order of a set of strings differs from one process to the next, so it is not guarded without need."""
    return list(m.overlay.current(items) if type(items) in _SETS else iterate(m, items))


@models.each(dict.__len__, list.__len__)
def _length(method: Any, m: Machine, container: Any) -> Any:
    shadow = m.overlay.shadow(container)
    return shadow.length() if shadow else method(container)


@models.each(*_methods((*_DICTS, list, deque, set), "clear"))
def _clear(method: Any, m: Machine, container: Any) -> None:
    shadow = m.overlay.to_write(container)
    shadow.clear() if shadow else method(container)


@models.each(*_methods((*_DICTS, set), "popitem"), set.pop, *_methods((list, deque), "reverse popleft appendleft"))
def _change(method: Any, m: Machine, container: Any, /, *args: Any, **kwargs: Any) -> Any:
    return method(_as(m, method, container, changing=True), *args, **kwargs)


@models.each(*_methods((list, deque), "pop insert rotate __delitem__ __imul__"), deque.__setitem__)
def _change_at(method: Any, m: Machine, sequence: Any, /, *args: Any) -> Any:
    result = _change(method, m, sequence, *(fixed_index(m, place) for place in args[:1]), *args[1:])
    return sequence if method.__name__ == "__imul__" else result


@models.each(*_methods((list, tuple, dict), "__repr__"))
def _show(method: Any, m: Machine, container: Any) -> str:
    return pure.call(method, m, container)


# Dicts


def _entry_key(m: Machine, mapping: Any, value: Any) -> Any:
    """A symbol may stay one where the entry has a path that follows it."""
    if type(value) is str or (m.host.is_symbol(value) and m.outside.read_of(mapping) is not None):
        return value
    value = key(m, value, mapping)
    if not is_constant(value) and m.outside.read_of(mapping) is not None:
        if m.outside.origin(value) is None:
            m.overlay.current(mapping)
    return value


@models.of(dict.get)
def _get(m: Machine, mapping: Any, name: Any, default: Any = None, /) -> Any:
    value = m.overlay.find(mapping, _entry_key(m, mapping, name))
    return default if value is MISSING else value


@models.of(dict.__getitem__)
def _entry(m: Machine, mapping: Any, name: Any, /) -> Any:
    value = _get(m, mapping, name, MISSING)
    if value is MISSING and (value := m.special(mapping, "__missing__", name)) is MISSING:
        raise KeyError(m.host.fix(name))
    return value


@models.of(dict.__contains__)
def _has(m: Machine, mapping: Any, name: Any, /) -> bool:
    return m.overlay.has(mapping, _entry_key(m, mapping, name))


@models.each(*_methods((_PROXY,), "__getitem__ get __contains__"))
def _through_proxy(method: Any, m: Machine, proxy: Any, name: Any, /, *default: Any) -> Any:
    if not (shadow := m.overlay.shadow(proxy)):
        return method(proxy, key(m, name, proxy), *default)
    if method.__name__ == "__contains__":
        return shadow.has(key(m, name, proxy))
    value = shadow.find(name := key(m, name, proxy))
    return method(_PROXY({} if value is MISSING else {name: value}), name, *default)


@models.of(_PROXY)
def _make_proxy(m: Machine, mapping: Any) -> Any:
    if type(mapping) not in (dict, OrderedDict):
        m.refuse_call(_PROXY)
    return _PROXY(m.overlay.current(mapping))


@models.of(*_methods(_DICTS, "__setitem__"))
def store(m: Machine, mapping: Any, name: Any, value: Any, /) -> None:
    m.overlay.store(mapping, _entry_key(m, mapping, name), value)


@models.of(*_methods(_DICTS, "pop"))
def _pop(m: Machine, mapping: Any, key: Any, default: Any = MISSING) -> Any:
    if (value := _get(m, mapping, key, MISSING)) is not MISSING:
        store(m, mapping, key, MISSING)
    elif (value := default) is MISSING:
        raise KeyError(m.host.fix(key))
    return value


@models.of(*_methods(_DICTS, "__delitem__"))
def _remove_entry(m: Machine, mapping: Any, name: Any, /) -> None:
    if not _has(m, mapping, name):
        raise KeyError(m.host.fix(name))
    store(m, mapping, name, MISSING)


def _setter(method: Any) -> Any:
    """An OrderedDict's methods go through a subclass's ``__setitem__``, and a dict's do not."""
    return operator.setitem if method.__objclass__ is OrderedDict else dict.__setitem__


@models.each(*_methods(_DICTS, "setdefault"))
def _set_default(method: Any, m: Machine, mapping: Any, key: Any, default: Any = None) -> Any:
    if (value := _get(m, mapping, key, MISSING)) is MISSING:
        m.call(_setter(method), mapping, key, value := default)
    return value


@models.each(*_methods((dict, OrderedDict), "__init__ update __ior__"))
def update(method: Any, m: Machine, mapping: Any, source: Any = MISSING, /, **named: Any) -> Any:
    for name, value in (*([] if source is MISSING else protocols.pairs(m, source)), *named.items()):
        m.call(_setter(method), mapping, name, value)
    return mapping if method.__name__ == "__ior__" else None


@models.of(defaultdict.__init__)
def _start_default(m: Machine, mapping: Any, factory: Any = None, /, *args: Any, **named: Any) -> None:
    m.call(vars(defaultdict)["default_factory"].__set__, mapping, factory)
    update(dict.update, m, mapping, *args, **named)


def _like(method: Any, m: Machine, mapping: Any, source: Any) -> Any:
    owner = method.__objclass__
    factory = [m.call(getattr, mapping, "default_factory")] if owner is defaultdict else []
    return m.call(dict if owner is dict else m.class_of(mapping), *factory, source)


@models.each(*_methods(_DICTS, "copy __copy__"))
def _copy(method: Any, m: Machine, mapping: Any) -> Any:
    return _like(method, m, mapping, mapping)


@models.each(*_methods(_DICTS, "__or__ __ror__"))
def _merge(method: Any, m: Machine, mapping: Any, other: Any) -> Any:
    if not issubclass(type(other), dict):
        return NotImplemented
    first, second = (mapping, other) if method.__name__ == "__or__" else (other, mapping)
    update(dict.update, m, merged := _like(method, m, mapping, first), second)
    return merged


@models.of(OrderedDict.move_to_end)
def _move(m: Machine, mapping: Any, key: Any, last: Any = True) -> None:
    _change(OrderedDict.move_to_end, m, mapping, protocols.key(m, key, mapping), truth(m, last))


@models.each(*_methods(_DICTS, "__eq__ __ne__"))
def _compare_dicts(method: Any, m: Machine, ours: Any, theirs: Any) -> Any:
    if not issubclass(type(theirs), dict):
        return NotImplemented
    equal = m.call(definitions.equal_dicts, ours, theirs)
    if equal and method.__objclass__ is OrderedDict and isinstance(theirs, OrderedDict):
        equal = m.call(definitions.first_difference, ours, theirs) is None
    return equal is (method.__name__ == "__eq__")


models.define(definitions.from_keys, *_methods(_DICTS, "fromkeys"))
models.define(definitions.default_entry, defaultdict.__missing__)


# Sequences


@models.each(*_methods(_SEQUENCES, "__getitem__ __mul__ __rmul__"))
def _item(method: Any, m: Machine, sequence: Any, place: Any, /) -> Any:
    if method is list.__getitem__ and type(place) is not slice:
        if type(shadow := m.overlay.shadow(sequence)) is ListShadow:
            return shadow.item(protocols.index(m, place))
    return method(_as(m, method, sequence), fixed_index(m, place))


@models.of(list.__setitem__)
def _store_item(m: Machine, sequence: Any, place: Any, value: Any, /) -> None:
    if type(place) is not slice and type(m.overlay.shadow(sequence)) is ListShadow:
        m.overlay.to_write(sequence).store(protocols.index(m, place), value)
    else:
        _change_at(list.__setitem__, m, sequence, place, list(iterate(m, value)) if type(place) is slice else value)


@models.each(list.append, deque.append)
def _append(method: Any, m: Machine, sequence: Any, value: Any, /) -> None:
    if type(m.overlay.shadow(sequence)) is ListShadow:
        m.overlay.to_write(sequence, replaces=False).append(value)
    else:
        _change(method, m, sequence, value)


@models.each(*_methods((list, deque), "extend extendleft __iadd__"))
def _extend(method: Any, m: Machine, sequence: Any, values: Any, /) -> Any:
    add = getattr(method.__objclass__, "appendleft" if method.__name__ == "extendleft" else "append")
    items = iterate(m, values)
    for value in list(items) if values is sequence else items:
        m.call(add, sequence, value)
    return sequence if method.__name__ == "__iadd__" else None


@models.each(list.__init__, deque.__init__)
def _start(method: Any, m: Machine, sequence: Any, /, iterable: Any = (), *args: Any, **kwargs: Any) -> None:
    items = list(iterate(m, iterable))
    if method is deque.__init__ and m.outside.read_of(sequence) is not None:
        m.refuse_call(method)
    _change(method, m, sequence, items, *args, **kwargs)


@models.each(*_methods(_SEQUENCES, "__add__"))
def _join(method: Any, m: Machine, sequence: Any, other: Any, /) -> Any:
    return method(_as(m, method, sequence), m.overlay.current(other) if isinstance(other, _SEQUENCES) else other)


@models.of(deque.copy, deque.__copy__)
def _copy_deque(m: Machine, sequence: Any) -> Any:
    return m.call(m.class_of(sequence), sequence, m.overlay.current(sequence).maxlen)


def _elements(m: Machine, container: Any) -> tuple[Any, ...]:
    is_view = type(container) in (*_VALUES, *_ITEMS)
    return tuple(iterate(m, container)) if is_view else paths.contents(m.overlay.current(container))


@models.each(*_methods((*_SEQUENCES, *_ITEMS), "__contains__ index count remove"))
def _search(method: Any, m: Machine, sequence: Any, wanted: Any, /, *bounds: Any) -> Any:
    items, name = _elements(m, sequence), method.__name__
    places = range(len(items))[slice(*(fixed_index(m, bound) for bound in bounds), *[None] * (2 - len(bounds)))]
    if is_constant(wanted) and is_constant(items):
        found = (place for place in places if items[place] is wanted or items[place] == wanted)
    else:
        found = map(places.__getitem__, m.call(definitions.matches, items[places.start : places.stop], wanted))  # type: ignore[assignment]
    if name == "count":
        return len(list(found))
    if (place := next(found, None)) is None and name != "__contains__":
        raise ValueError(f"{method.__objclass__.__name__}.{name}(x): x not in {method.__objclass__.__name__}")
    if name == "remove":
        return _change(method.__objclass__.__delitem__, m, sequence, place)
    return place if name == "index" else place is not None


@models.each(*_methods(_SEQUENCES, _ORDER))
def _compare(method: Any, m: Machine, ours: Any, theirs: Any, /) -> Any:
    if not issubclass(type(theirs), method.__objclass__):
        return NotImplemented
    relation, mine, other = getattr(operator, method.__name__), _elements(m, ours), _elements(m, theirs)
    is_equality = relation in (operator.eq, operator.ne)
    skips = is_equality and len(mine) != len(other) and method.__objclass__ is not tuple
    if skips or (difference := m.call(definitions.first_difference, mine, other)) is None:
        return relation(len(mine), len(other))
    return relation is operator.ne if is_equality else m.call(relation, *difference)


@models.of(sorted)
def _sorted(m: Machine, items: Any, /, *, key: Any = None, reverse: Any = False) -> list[Any]:
    ranked = [(item if key is None else m.call(key, item), item) for item in _in_any_order(m, items)]
    order = functools.cmp_to_key(lambda a, b: -truth(m, m.call(operator.lt, a[0], b[0])))  # type: ignore[index]
    return [item for _, item in sorted(ranked, key=order, reverse=truth(m, reverse))]


@models.of(list.sort)
def _sort(m: Machine, sequence: Any, /, **options: Any) -> None:
    _change(list.__setitem__, m, sequence, slice(None), _sorted(m, _elements(m, sequence), **options))


# Sets, and the keys of a dict

_SET_CHANGES = "__init__ update intersection_update difference_update symmetric_difference_update"
_SET_QUESTIONS = "union intersection difference symmetric_difference issubset issuperset isdisjoint"
_SET_OPERATORS = "__or__ __and__ __sub__ __xor__ __ror__ __rand__ __rsub__ __rxor__"
_SET_ASSIGNMENTS = "__ior__ __iand__ __isub__ __ixor__"


@models.each(*_methods((*_SETS, *_KEYS), "__contains__ add discard remove"))
def _member(method: Any, m: Machine, members: Any, item: Any, /) -> Any:
    item, shadow = key(m, item, members), m.overlay.shadow(members)
    if type(members) is set and shadow and shadow.copy is None:
        source = None if is_constant(item) else m.outside.origin(item)
        if source is not None or is_constant(item):
            there = m.reads.constant(shadow.read, *(("member", item) if source is None else ("member_at", source)))
            if method.__name__ == "__contains__" or (method, there) in ((set.add, True), (set.discard, False)):
                return there if method.__name__ == "__contains__" else None
    return method(_as(m, method, members, changing=method.__name__ != "__contains__"), item)


@models.each(
    *_methods((*_SETS, *_KEYS), f"{_SET_CHANGES} {_SET_QUESTIONS} {_SET_OPERATORS} {_SET_ASSIGNMENTS} {_ORDER}")
)
def _combine(method: Any, m: Machine, members: Any, /, *others: Any) -> Any:
    name = method.__name__
    takes_any = name[:2] != "__" or name == "__init__" or (type(members) in _KEYS and name not in _ORDER)
    if not takes_any and not issubclass(type(others[0]), (*_SETS, *_KEYS)):
        return NotImplemented
    known, operands = _in_any_order(m, members), []
    for other in others:
        items = [key(m, item, known) for item in _in_any_order(m, other)]
        operands.append(items if takes_any else m.overlay.current(other))
        known += items
    changes = name in f"{_SET_CHANGES} {_SET_ASSIGNMENTS}".split()
    result = method(_as(m, method, members, changes), *operands)
    return members if changes and result is not None and result is not NotImplemented else result


# Copying

for _cls, _arguments in {
    OrderedDict: lambda m, obj: (),
    types.SimpleNamespace: lambda m, obj: (),
    defaultdict: lambda m, obj: (m.call(getattr, obj, "default_factory"),),
    deque: lambda m, obj: (list(iterate(m, obj)), m.overlay.current(obj).maxlen),
    set: lambda m, obj: (list(iterate(m, obj)),),
    frozenset: lambda m, obj: (list(iterate(m, obj)),),
}.items():
    models.of(vars(_cls)["__reduce__"])(
        lambda m, obj, arguments=_arguments: m.call(definitions.taken_apart, obj, arguments(m, obj))
    )
