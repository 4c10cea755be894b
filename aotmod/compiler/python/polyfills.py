"""Python versions of the builtins and methods that call back into their arguments.

The interpreter rewrites and runs them like the user's own code. They need no guards: their globals never change.
"""

from __future__ import annotations

import copyreg
import operator
from collections.abc import Callable, Iterator
from typing import Any

from ...plan.constants import MISSING


def any_of(items: Any, /) -> bool:
    for item in items:
        if item:
            return True
    return False


def all_of(items: Any, /) -> bool:
    return not any_of(not item for item in items)


def reduce(function: Any, items: Any, total: Any = MISSING, /) -> Any:
    for item in items:
        total = item if total is MISSING else function(total, item)
    if total is MISSING:
        raise TypeError("reduce() of empty iterable with no initial value")
    return total


def product(items: Any, /, *, start: Any = 1) -> Any:
    return reduce(operator.mul, items, start)


def extreme(beats: Any, /, *args: Any, key: Any = None, default: Any = MISSING) -> Any:
    best = best_rank = MISSING
    for item in args[0] if len(args) == 1 else args:
        rank = item if key is None else key(item)
        if best is MISSING or beats(rank, best_rank):
            best, best_rank = item, rank
    if best is MISSING and default is MISSING:
        raise ValueError("the sequence is empty")
    return default if best is MISSING else best


class _Ranked:
    def __init__(self, compare: Any, obj: Any) -> None:
        self.compare, self.obj = compare, obj

    def __lt__(self, other: _Ranked) -> Any:
        return self.compare(self.obj, other.obj) < 0


def ranking(mycmp: Any) -> Any:
    return lambda obj: _Ranked(mycmp, obj)


def accumulate(iterable: Any, func: Any = None, *, initial: Any = None) -> Iterator[Any]:
    total = MISSING if initial is None else initial
    if initial is not None:
        yield total
    for item in iterable:
        total = item if total is MISSING else (operator.add if func is None else func)(total, item)
        yield total


def by_position(sequence: Any) -> Iterator[Any]:
    position = 0
    while True:
        try:
            item = sequence[position]
        except IndexError:
            return
        yield item
        position += 1


def backwards(sequence: Any) -> Iterator[Any]:
    return (sequence[position] for position in range(len(sequence) - 1, -1, -1))


def matches(items: Any, wanted: Any) -> Iterator[int]:
    return (position for position, item in enumerate(items) if item is wanted or item == wanted)


def first_difference(ours: Any, theirs: Any) -> Any:
    for mine, other in zip(ours, theirs):
        if mine is not other and not mine == other:
            return mine, other
    return None


def pairs(source: Any) -> list[tuple[Any, Any]]:
    if hasattr(source, "keys"):
        return [(key, source[key]) for key in source.keys()]
    return [(key, value) for key, value in source]


def equal_dicts(ours: Any, theirs: Any) -> bool:
    if dict.__len__(ours) != dict.__len__(theirs):
        return False
    found = [dict.get(theirs, key, MISSING) for key in dict.keys(ours)]
    return not any_of(value is MISSING for value in found) and first_difference(dict.values(ours), found) is None


def from_keys(cls: Any, keys: Any, value: Any = None, /) -> Any:
    mapping = cls()
    for key in keys:
        mapping[key] = value
    return mapping


def default_entry(mapping: Any, key: Any) -> Any:
    if mapping.default_factory is None:
        raise KeyError(key)
    value = mapping[key] = mapping.default_factory()
    return value


def own_state(obj: Any) -> Any:
    """Return what ``object.__getstate__`` would."""
    entries = dict(obj.__dict__) if hasattr(obj, "__dict__") else {}
    names = [name for cls in type(obj).__mro__[:-1] for name in _slots(cls) if name not in ("__dict__", "__weakref__")]
    slots = {name: getattr(obj, name) for name in names if hasattr(obj, name)}
    return (entries or None, slots) if slots else entries or None


def _slots(cls: Any) -> list[str]:
    names = getattr(cls, "__slots__", ())
    names = [names] if isinstance(names, str) else names
    private = lambda name: name.startswith("__") and not name.endswith("__")
    return [f"_{cls.__name__.lstrip('_')}{name}" if private(name) else name for name in names]


def taken_apart(obj: Any, arguments: tuple[Any, ...], make: Callable[..., Any] | None = None) -> tuple[Any, ...]:
    """Return the tuple that ``copy`` expects of ``__reduce__``."""
    state = obj.__getstate__() if hasattr(obj, "__getstate__") else own_state(obj)
    items = iter(obj) if isinstance(obj, list) else None
    return make or type(obj), arguments, state, items, iter(obj.items()) if isinstance(obj, dict) else None


def reduce_object(obj: Any) -> tuple[Any, ...]:
    arguments = obj.__getnewargs__() if hasattr(type(obj), "__getnewargs__") else ()
    return taken_apart(obj, (type(obj), *arguments), copyreg.__newobj__)  # type: ignore[attr-defined]


def reduce_partial(partial: Any) -> tuple[Any, ...]:
    return type(partial), (partial.func,), (partial.func, partial.args, partial.keywords, vars(partial) or None)


def match_class(subject: Any, cls: Any, names: tuple[str, ...], count: int) -> tuple[Any, ...] | None:
    if not isinstance(subject, cls):
        return None
    positional = getattr(cls, "__match_args__", None) if count else ()
    whole = bool, bytearray, bytes, dict, float, frozenset, int, list, set, str, tuple
    itself = [subject] if positional is None and issubclass(cls, whole) else []
    if count > len(positional or itself):
        raise TypeError(f"{cls.__name__}() accepts fewer than {count} positional sub-patterns")
    found = itself + [getattr(subject, name, MISSING) for name in (*(positional or ())[:count], *names)]
    return None if any_of(value is MISSING for value in found) else tuple(found)


def match_keys(subject: Any, keys: tuple[Any, ...]) -> tuple[Any, ...] | None:
    found = [subject.get(key, MISSING) for key in keys]
    return None if any_of(value is MISSING for value in found) else tuple(found)


def follow(obj: Any, path: str) -> Any:
    return reduce(getattr, path.split("."), obj)


def names_of(obj: Any) -> list[str]:
    """Return what ``object.__dir__`` or ``type.__dir__`` would."""
    owners = obj.__mro__ if isinstance(obj, type) else (obj, *type(obj).__mro__)
    return list({name for owner in owners for name in getattr(owner, "__dict__", ())})


def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
