"""Handles the methods of dicts, lists, tuples, deques and sets. One from outside is used through its shadow."""

import functools
import operator
import types
from collections import OrderedDict, defaultdict, deque
from typing import Any

from ....plan import paths
from ....plan.constants import MISSING, is_constant
from .. import handlers, polyfills, protocols
from ..interpreter import Interpreter
from ..overlay import ListShadow
from ..protocols import iterate, key, specialised_index, truth
from . import pure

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


def _receiver(vm: Interpreter, method: Any, container: Any, changing: bool = False) -> Any:
    """Return the container to pass to a native method. A defaultdict's or a mapping proxy's copy is a plain dict."""
    if not issubclass(type(container), method.__objclass__):
        name = vm.class_of(container).__name__
        raise TypeError(f"descriptor {method.__name__!r} does not apply to a {name!r} object")
    found = vm.overlay.changing(container) if changing else vm.overlay.current(container)
    return _PROXY(found) if method.__objclass__ is _PROXY and found is not container else found


@handlers.each(*_methods((*_DICTS, *_SEQUENCES, *_SETS, *_KEYS, *_VALUES, *_ITEMS, _PROXY), "__iter__ __reversed__"))
@handlers.each(*_methods((*_DICTS, _PROXY), "keys values items"), *_methods((list, *_SETS, _PROXY), "copy"))
@handlers.each(*_methods((tuple, deque, *_SETS, *_KEYS, *_VALUES, *_ITEMS, _PROXY), "__len__ __bool__ __getnewargs__"))
def _look(method: Any, vm: Interpreter, container: Any) -> Any:
    if method in (set.__iter__, frozenset.__iter__) and (shadow := vm.overlay.shadow(container)):
        return iter(shadow.in_order())
    if method is OrderedDict.items and (shadow := vm.overlay.shadow(container)) and shadow.holds_hooks():
        return shadow.pairs()
    return method(_receiver(vm, method, container))


def _in_any_order(vm: Interpreter, items: Any) -> list[Any]:
    """List the items, with no guard on a set's order, which for strings differs from one process to the next."""
    return list(vm.overlay.current(items) if type(items) in _SETS else iterate(vm, items))


@handlers.each(dict.__len__, list.__len__)
def _length(method: Any, vm: Interpreter, container: Any) -> Any:
    shadow = vm.overlay.shadow(container)
    return shadow.length() if shadow else method(container)


@handlers.each(*_methods((*_DICTS, list, deque, set), "clear"))
def _clear(method: Any, vm: Interpreter, container: Any) -> None:
    shadow = vm.overlay.to_write(container)
    shadow.clear() if shadow else method(container)


@handlers.each(*_methods((*_DICTS, set), "popitem"), set.pop, *_methods((list, deque), "reverse popleft appendleft"))
def _change(method: Any, vm: Interpreter, container: Any, /, *args: Any, **kwargs: Any) -> Any:
    return method(_receiver(vm, method, container, changing=True), *args, **kwargs)


@handlers.each(*_methods((list, deque), "pop insert rotate __delitem__ __imul__"), deque.__setitem__)
def _change_at(method: Any, vm: Interpreter, sequence: Any, /, *args: Any) -> Any:
    result = _change(method, vm, sequence, *(specialised_index(vm, place) for place in args[:1]), *args[1:])
    return sequence if method.__name__ == "__imul__" else result


@handlers.each(*_methods((list, tuple, dict), "__repr__"))
def _show(method: Any, vm: Interpreter, container: Any) -> str:
    return pure.call(method, vm, container)


# Dicts


def _entry_key(vm: Interpreter, mapping: Any, value: Any) -> Any:
    """Prepare a dict key. A symbol stays one for a dict from outside, where the entry's path can follow it."""
    if type(value) is str or (vm.host.is_symbol(value) and vm.outside.read_of(mapping) is not None):
        return value
    value = key(vm, value, mapping)
    if not is_constant(value) and vm.outside.read_of(mapping) is not None and vm.outside.origin(value) is None:
        vm.overlay.current(mapping)  # no path leads to the key, so read the whole dict
    return value


@handlers.of(dict.get)
def _get(vm: Interpreter, mapping: Any, name: Any, default: Any = None, /) -> Any:
    value = vm.overlay.find(mapping, _entry_key(vm, mapping, name))
    return default if value is MISSING else value


@handlers.of(dict.__getitem__)
def _entry(vm: Interpreter, mapping: Any, name: Any, /) -> Any:
    value = _get(vm, mapping, name, MISSING)
    if value is MISSING and (value := vm.special(mapping, "__missing__", name)) is MISSING:
        raise KeyError(vm.host.specialise(name))
    return value


@handlers.of(dict.__contains__)
def _has(vm: Interpreter, mapping: Any, name: Any, /) -> bool:
    return vm.overlay.has(mapping, _entry_key(vm, mapping, name))


@handlers.each(*_methods((_PROXY,), "__getitem__ get __contains__"))
def _through_proxy(method: Any, vm: Interpreter, proxy: Any, name: Any, /, *default: Any) -> Any:
    if not (shadow := vm.overlay.shadow(proxy)):
        return method(proxy, key(vm, name, proxy), *default)
    if method.__name__ == "__contains__":
        return shadow.has(key(vm, name, proxy))
    value = shadow.find(name := key(vm, name, proxy))
    return method(_PROXY({} if value is MISSING else {name: value}), name, *default)


@handlers.of(_PROXY)
def _make_proxy(vm: Interpreter, mapping: Any) -> Any:
    if type(mapping) not in (dict, OrderedDict):
        vm.refuse_call(_PROXY)
    return _PROXY(vm.overlay.current(mapping))


@handlers.of(*_methods(_DICTS, "__setitem__"))
def store(vm: Interpreter, mapping: Any, name: Any, value: Any, /) -> None:
    vm.overlay.store(mapping, _entry_key(vm, mapping, name), value)


@handlers.of(*_methods(_DICTS, "pop"))
def _pop(vm: Interpreter, mapping: Any, key: Any, default: Any = MISSING) -> Any:
    if (value := _get(vm, mapping, key, MISSING)) is not MISSING:
        store(vm, mapping, key, MISSING)
    elif (value := default) is MISSING:
        raise KeyError(vm.host.specialise(key))
    return value


@handlers.of(*_methods(_DICTS, "__delitem__"))
def _remove_entry(vm: Interpreter, mapping: Any, name: Any, /) -> None:
    if not _has(vm, mapping, name):
        raise KeyError(vm.host.specialise(name))
    store(vm, mapping, name, MISSING)


def _setter(method: Any) -> Any:
    """Return how a method sets entries: an OrderedDict's go through a subclass's ``__setitem__``, a dict's do not."""
    return operator.setitem if method.__objclass__ is OrderedDict else dict.__setitem__


@handlers.each(*_methods(_DICTS, "setdefault"))
def _set_default(method: Any, vm: Interpreter, mapping: Any, key: Any, default: Any = None) -> Any:
    if (value := _get(vm, mapping, key, MISSING)) is MISSING:
        vm.call(_setter(method), mapping, key, value := default)
    return value


@handlers.each(*_methods((dict, OrderedDict), "__init__ update __ior__"))
def update(method: Any, vm: Interpreter, mapping: Any, source: Any = MISSING, /, **named: Any) -> Any:
    for name, value in (*([] if source is MISSING else protocols.pairs(vm, source)), *named.items()):
        vm.call(_setter(method), mapping, name, value)
    return mapping if method.__name__ == "__ior__" else None


@handlers.of(defaultdict.__init__)
def _start_default(vm: Interpreter, mapping: Any, factory: Any = None, /, *args: Any, **named: Any) -> None:
    vm.call(vars(defaultdict)["default_factory"].__set__, mapping, factory)
    update(dict.update, vm, mapping, *args, **named)


def _like(method: Any, vm: Interpreter, mapping: Any, source: Any) -> Any:
    owner = method.__objclass__
    factory = [vm.call(getattr, mapping, "default_factory")] if owner is defaultdict else []
    return vm.call(dict if owner is dict else vm.class_of(mapping), *factory, source)


@handlers.each(*_methods(_DICTS, "copy __copy__"))
def _copy(method: Any, vm: Interpreter, mapping: Any) -> Any:
    return _like(method, vm, mapping, mapping)


@handlers.each(*_methods(_DICTS, "__or__ __ror__"))
def _merge(method: Any, vm: Interpreter, mapping: Any, other: Any) -> Any:
    if not issubclass(type(other), dict):
        return NotImplemented
    first, second = (mapping, other) if method.__name__ == "__or__" else (other, mapping)
    update(dict.update, vm, merged := _like(method, vm, mapping, first), second)
    return merged


@handlers.of(OrderedDict.move_to_end)
def _move(vm: Interpreter, mapping: Any, key: Any, last: Any = True) -> None:
    _change(OrderedDict.move_to_end, vm, mapping, protocols.key(vm, key, mapping), truth(vm, last))


@handlers.each(*_methods(_DICTS, "__eq__ __ne__"))
def _compare_dicts(method: Any, vm: Interpreter, ours: Any, theirs: Any) -> Any:
    if not issubclass(type(theirs), dict):
        return NotImplemented
    equal = vm.call(polyfills.equal_dicts, ours, theirs)
    if equal and method.__objclass__ is OrderedDict and isinstance(theirs, OrderedDict):
        equal = vm.call(polyfills.first_difference, ours, theirs) is None
    return equal is (method.__name__ == "__eq__")


handlers.define(polyfills.from_keys, *_methods(_DICTS, "fromkeys"))
handlers.define(polyfills.default_entry, defaultdict.__missing__)


# Sequences


@handlers.each(*_methods(_SEQUENCES, "__getitem__ __mul__ __rmul__"))
def _item(method: Any, vm: Interpreter, sequence: Any, place: Any, /) -> Any:
    if method is list.__getitem__ and type(place) is not slice:
        if type(shadow := vm.overlay.shadow(sequence)) is ListShadow:
            return shadow.item(protocols.index(vm, place))
    return method(_receiver(vm, method, sequence), specialised_index(vm, place))


@handlers.of(list.__setitem__)
def _store_item(vm: Interpreter, sequence: Any, place: Any, value: Any, /) -> None:
    if type(place) is not slice and type(vm.overlay.shadow(sequence)) is ListShadow:
        vm.overlay.to_write(sequence).store(protocols.index(vm, place), value)
    else:
        _change_at(list.__setitem__, vm, sequence, place, list(iterate(vm, value)) if type(place) is slice else value)


@handlers.each(list.append, deque.append)
def _append(method: Any, vm: Interpreter, sequence: Any, value: Any, /) -> None:
    if type(vm.overlay.shadow(sequence)) is ListShadow:
        vm.overlay.to_write(sequence, replaces=False).append(value)
    else:
        _change(method, vm, sequence, value)


@handlers.each(*_methods((list, deque), "extend extendleft __iadd__"))
def _extend(method: Any, vm: Interpreter, sequence: Any, values: Any, /) -> Any:
    add = getattr(method.__objclass__, "appendleft" if method.__name__ == "extendleft" else "append")
    items = iterate(vm, values)
    for value in list(items) if values is sequence else items:
        vm.call(add, sequence, value)
    return sequence if method.__name__ == "__iadd__" else None


@handlers.each(list.__init__, deque.__init__)
def _start(method: Any, vm: Interpreter, sequence: Any, /, iterable: Any = (), *args: Any, **kwargs: Any) -> None:
    items = list(iterate(vm, iterable))
    if method is deque.__init__ and vm.outside.read_of(sequence) is not None:
        vm.refuse_call(method)
    _change(method, vm, sequence, items, *args, **kwargs)


@handlers.each(*_methods(_SEQUENCES, "__add__"))
def _join(method: Any, vm: Interpreter, sequence: Any, other: Any, /) -> Any:
    ours = _receiver(vm, method, sequence)
    return method(ours, vm.overlay.current(other) if isinstance(other, _SEQUENCES) else other)


@handlers.of(deque.copy, deque.__copy__)
def _copy_deque(vm: Interpreter, sequence: Any) -> Any:
    return vm.call(vm.class_of(sequence), sequence, vm.overlay.current(sequence).maxlen)


def _elements(vm: Interpreter, container: Any) -> tuple[Any, ...]:
    is_view = type(container) in (*_VALUES, *_ITEMS)
    return tuple(iterate(vm, container)) if is_view else paths.contents(vm.overlay.current(container))


@handlers.each(*_methods((*_SEQUENCES, *_ITEMS), "__contains__ index count remove"))
def _search(method: Any, vm: Interpreter, sequence: Any, wanted: Any, /, *bounds: Any) -> Any:
    items, name = _elements(vm, sequence), method.__name__
    places = range(len(items))[slice(*(specialised_index(vm, bound) for bound in bounds), *[None] * (2 - len(bounds)))]
    if is_constant(wanted) and is_constant(items):
        found = (place for place in places if items[place] is wanted or items[place] == wanted)
    else:
        found = map(places.__getitem__, vm.call(polyfills.matches, items[places.start : places.stop], wanted))  # type: ignore[assignment]
    if name == "count":
        return len(list(found))
    if (place := next(found, None)) is None and name != "__contains__":
        raise ValueError(f"{method.__objclass__.__name__}.{name}(x): x not in {method.__objclass__.__name__}")
    if name == "remove":
        return _change(method.__objclass__.__delitem__, vm, sequence, place)
    return place if name == "index" else place is not None


@handlers.each(*_methods(_SEQUENCES, _ORDER))
def _compare(method: Any, vm: Interpreter, ours: Any, theirs: Any, /) -> Any:
    if not issubclass(type(theirs), method.__objclass__):
        return NotImplemented
    relation, mine, other = getattr(operator, method.__name__), _elements(vm, ours), _elements(vm, theirs)
    is_equality = relation in (operator.eq, operator.ne)
    skips = is_equality and len(mine) != len(other) and method.__objclass__ is not tuple
    if skips or (difference := vm.call(polyfills.first_difference, mine, other)) is None:
        return relation(len(mine), len(other))
    return relation is operator.ne if is_equality else vm.call(relation, *difference)


@handlers.of(sorted)
def _sorted(vm: Interpreter, items: Any, /, *, key: Any = None, reverse: Any = False) -> list[Any]:
    ranked = [(item if key is None else vm.call(key, item), item) for item in _in_any_order(vm, items)]
    order = functools.cmp_to_key(lambda a, b: -truth(vm, vm.call(operator.lt, a[0], b[0])))  # type: ignore[index]
    return [item for _, item in sorted(ranked, key=order, reverse=truth(vm, reverse))]


@handlers.of(list.sort)
def _sort(vm: Interpreter, sequence: Any, /, **options: Any) -> None:
    _change(list.__setitem__, vm, sequence, slice(None), _sorted(vm, _elements(vm, sequence), **options))


# Sets, and the keys of a dict

_FEW = 32  # members, with each of which a symbol is compared so that it need not be specialised
_SET_CHANGES = "__init__ update intersection_update difference_update symmetric_difference_update"
_SET_QUESTIONS = "union intersection difference symmetric_difference issubset issuperset isdisjoint"
_SET_OPERATORS = "__or__ __and__ __sub__ __xor__ __ror__ __rand__ __rsub__ __rxor__"
_SET_ASSIGNMENTS = "__ior__ __iand__ __isub__ __ixor__"


@handlers.each(*_methods((*_SETS, *_KEYS), "__contains__ add discard remove"))
def _member(method: Any, vm: Interpreter, members: Any, item: Any, /) -> Any:
    is_asked = method.__name__ == "__contains__" and vm.host.is_symbol(item) and vm.class_of(item) is int
    if is_asked and method.__objclass__.__len__(members) <= _FEW:  # as for `step in {100, 200}`
        if is_constant(known := tuple(_receiver(vm, method, members))):
            return _search(tuple.__contains__, vm, known, item)
    item, shadow = key(vm, item, members), vm.overlay.shadow(members)
    if type(members) is set and shadow and shadow.copy is None:
        source = None if is_constant(item) else vm.outside.origin(item)
        if source is not None or is_constant(item):
            there = vm.reads.constant(shadow.read, *(("member", item) if source is None else ("member_at", source)))
            if method.__name__ == "__contains__" or (method, there) in ((set.add, True), (set.discard, False)):
                return there if method.__name__ == "__contains__" else None
    return method(_receiver(vm, method, members, changing=method.__name__ != "__contains__"), item)


@handlers.each(*_methods((*_SETS, *_KEYS), f"{_SET_CHANGES} {_SET_ASSIGNMENTS}"))
@handlers.each(*_methods((*_SETS, *_KEYS), f"{_SET_QUESTIONS} {_SET_OPERATORS} {_ORDER}"))
def _combine(method: Any, vm: Interpreter, members: Any, /, *others: Any) -> Any:
    name = method.__name__
    takes_any = name[:2] != "__" or name == "__init__" or (type(members) in _KEYS and name not in _ORDER)
    if not takes_any and not issubclass(type(others[0]), (*_SETS, *_KEYS)):
        return NotImplemented
    known, operands = _in_any_order(vm, members), []
    for other in others:
        items = [key(vm, item, known) for item in _in_any_order(vm, other)]
        operands.append(items if takes_any else vm.overlay.current(other))
        known += items
    changes = name in f"{_SET_CHANGES} {_SET_ASSIGNMENTS}".split()
    result = method(_receiver(vm, method, members, changes), *operands)
    return members if changes and result is not None and result is not NotImplemented else result


# Copying


@handlers.each(*_methods((OrderedDict, types.SimpleNamespace, defaultdict, deque, *_SETS), "__reduce__"))
def _reduce(method: Any, vm: Interpreter, obj: Any) -> Any:
    owner = method.__objclass__
    arguments: tuple[Any, ...] = (list(iterate(vm, obj)),) if owner in (deque, *_SETS) else ()
    if owner is deque:
        arguments += (vm.overlay.current(obj).maxlen,)
    elif owner is defaultdict:
        arguments = (vm.call(getattr, obj, "default_factory"),)
    return vm.call(polyfills.taken_apart, obj, arguments)
