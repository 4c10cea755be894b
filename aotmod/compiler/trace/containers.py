"""Stand-ins for dicts and lists: each entry is read only when asked for, and each write is kept and logged."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator, KeysView, MutableMapping
from typing import TYPE_CHECKING, Any

import torch

from ...plan.constants import MISSING, is_constant
from ..torch_api import symbolic as symbolic_api
from .failure import MOVE_OUT

if TYPE_CHECKING:
    from .observer import Observer


class StandIn:
    """The built-in storage starts as a copy of the real one, so that code written in C finds it filled."""

    def __init__(self, observer: Observer, read: int) -> None:
        self.observer, self.read, self.real = observer, read, observer.reads.values[read]
        super().__init__(self.real)  # type: ignore[call-arg]
        self._known: set[Any] = set()  # entries that have been read or overwritten
        self._whole = self._changed = False
        self._keys: dict[Any, Any] = {}  # by form: a key of each form that has been used
        self._sets: dict[Any, list[Any]] = {}

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.real)

    def plain(self) -> Any:
        """An ordinary container with the same entries."""
        raise NotImplementedError

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().__reduce_ex__(protocol)

    def _step(self, step: str, key: Any) -> tuple[str, Any]:
        """The step to an entry. If the key is an int that was read, the step follows that read, whatever it finds."""
        source = self.observer.shapes.read_of(key) if type(key) is torch.SymInt else None
        if type(key) is int:
            self.observer.shapes.note_slot(key)
        if type(key) in (int, torch.SymInt):
            self._keys[source if source is not None else "from the end" if key < 0 else "fixed"] = key
            if len(self._keys) > 1:  # keys of two forms could name one entry in a later call
                self._fix_keys()
        return (step, int(key) if type(key) is torch.SymInt else key) if source is None else (f"{step}_at", source)

    def _fix_keys(self) -> None:
        for key in self._keys.values():
            int(key)

    def _see(self, *step: Any) -> Any:
        return self.observer.see_step(self.read, *step)

    def _log(self, action: str, *values: Any) -> None:
        self._sets.clear()
        self._changed = True
        self.observer.write(action, self.read, *values)

    def _log_set(self, key: Any, plain_key: Any, value: Any) -> None:
        self._changed = True
        if plain_key in self._sets:  # only the last value needs to be computed
            self._sets[plain_key][-1] = value
            self.observer.write_count += 1
        else:
            self._sets[plain_key] = self.observer.write("setitem", self.read, key, value)

    def __len__(self) -> int:
        return int(self.length())

    def length(self) -> Any:
        raise NotImplementedError


def _reading_all(name: str) -> Callable[..., Any]:
    def method(self: StandIn, *args: Any) -> Any:
        others = (arg.plain() if isinstance(arg, StandIn) else arg for arg in args)
        return getattr(self.plain(), name)(*others)

    return method


class _Keys(KeysView[Any]):
    def __reversed__(self) -> Iterator[Any]:
        return reversed(list(self))


class DictStandIn(StandIn, dict):
    def find(self, key: Any) -> Any:
        plain_key = self._prepare(key)
        if not self._whole and plain_key not in self._known:
            value = self._see(*self._step("item", key))
            self._known.add(plain_key)
            if value is not MISSING:
                dict.__setitem__(self, plain_key, value)
        return dict.get(self, plain_key, MISSING)

    def _prepare(self, key: Any) -> Any:
        if type(key) is torch.SymInt and not self._whole:
            self._step("item", key)
            return symbolic_api.hint(key)
        if not is_constant(key):
            self._read_all()
        elif type(key) is int:
            self._step("item", key)
        return key

    def _read_all(self) -> None:
        if self._whole:
            return
        self._fix_keys()
        if is_constant(tuple(self.real)):
            for key in self.observer.reads.constant(self.read, "keys"):
                if key not in self._known:
                    dict.__setitem__(self, key, self._see("item", key))
        else:
            pairs = self.observer.reads.take(self.read, "contents")
            for index in range(0, self.observer.reads.constant(pairs, "len"), 2):
                key = self.observer.see_step(pairs, "index", index, raw=True)
                if key not in self._known:
                    dict.__setitem__(self, key, self.observer.see_step(pairs, "index", index + 1))
        self._whole = True

    def plain(self) -> Any:
        self._read_all()
        copy = type(self.real)(self.default_factory) if hasattr(self.real, "default_factory") else type(self.real)()
        copy.update(dict.items(self))
        return copy

    @property
    def default_factory(self) -> Any:
        return self._see("field", "default_factory")

    def length(self) -> Any:
        if self._changed or self._whole:
            self._read_all()
            return dict.__len__(self)
        return self._see("len")

    def __bool__(self) -> bool:
        return bool(self._sets) or bool(self.length() != 0)  # what has just been set is there

    def __getitem__(self, key: Any) -> Any:
        value = self.find(key)
        if value is MISSING:
            if type(self.real) is not collections.defaultdict or self.default_factory is None:
                raise KeyError(key)
            value = self[key] = self.default_factory()
        return value

    def get(self, key: Any, default: Any = None) -> Any:
        value = self.find(key)
        return default if value is MISSING else value

    def __contains__(self, key: Any) -> bool:
        plain_key = self._prepare(key)
        if not self._whole and plain_key not in self._known:
            self._see(*self._step("has", key))
        return dict.__contains__(self, plain_key)

    def __setitem__(self, key: Any, value: Any) -> None:
        plain_key = self._prepare(key)
        self._known.add(plain_key)
        dict.__setitem__(self, plain_key, value)
        self._log_set(key, plain_key, value)

    def __delitem__(self, key: Any) -> None:
        if key not in self:
            raise KeyError(key)
        plain_key = self._prepare(key)
        self._known.add(plain_key)
        dict.__delitem__(self, plain_key)
        self._log("delitem", key)

    def __iter__(self) -> Iterator[Any]:
        self._read_all()
        return dict.__iter__(self)

    def keys(self) -> Any:
        return _Keys(self)

    def values(self) -> Any:
        self._read_all()
        return dict.values(self)

    def items(self) -> Any:
        self._read_all()
        return dict.items(self)

    def clear(self) -> None:
        self._whole = True
        dict.clear(self)
        self._log("clear")

    def pop(self, key: Any, *default: Any) -> Any:
        if default and key not in self:
            return default[0]
        value = self.find(key)
        del self[key]
        return value

    def popitem(self, last: bool = True) -> Any:
        key = list(self)[-1 if last else 0]
        return key, self.pop(key)

    def move_to_end(self, key: Any, last: bool = True) -> None:
        entries = self.plain()
        entries.move_to_end(key, last)
        self.clear()
        self.update(entries)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def update(self, *args: Any, **kwargs: Any) -> None:
        MutableMapping.update(self, *args, **kwargs)

    def __ior__(self, other: Any) -> Any:  # type: ignore[misc]
        self.update(other)
        return self


class ListStandIn(StandIn, list):
    def _appended(self) -> int:
        return list.__len__(self) - len(self.real)

    def _fix_keys(self) -> None:
        super()._fix_keys()
        int(self._see("len"))

    def _place(self, index: Any) -> tuple[int, tuple[str, Any] | None]:
        """Where an entry is stored, and the step to it if it is one of the real list's."""
        if type(index) is not torch.SymInt:
            index = index.__index__()
        appended, wanted = self._appended(), symbolic_api.hint(index)
        if appended and index < 0:
            if -index <= appended:
                return int(index), None
            index, wanted = int(index) + appended, wanted + appended
        if not -len(self.real) <= wanted < len(self.real):
            self._fix_keys()
            return int(index) - (appended if wanted < 0 else 0), None
        return wanted % len(self.real), self._step("index", index)

    def __getitem__(self, index: Any) -> Any:
        if self._whole or isinstance(index, slice):
            return self.plain()[index]
        place, step = self._place(index)
        if step and place not in self._known:
            self._known.add(place)
            list.__setitem__(self, place, self._see(*step))
        return list.__getitem__(self, place)

    def __setitem__(self, index: Any, value: Any) -> None:
        if self._whole or isinstance(index, slice):
            return self._change("__setitem__", index, value if not isinstance(index, slice) else list(value))
        place, step = self._place(index)
        if step:
            self.observer.reads.take(self.read, *step)  # the entry must exist
            self._known.add(place)
        list.__setitem__(self, place, value)
        self._log_set(index, place, value)

    def plain(self) -> Any:
        if not self._whole:
            self._fix_keys()
            for index in set(range(len(self.real))) - self._known:
                list.__setitem__(self, index, self._see("index", index))
            self._whole = True
        return list.copy(self)

    def length(self) -> Any:
        return list.__len__(self) if self._whole else self._see("len") + self._appended()

    def __bool__(self) -> bool:
        return list.__len__(self) > 0 if self._whole or self._appended() else self._see("bool")

    def __iter__(self) -> Iterator[Any]:
        self.plain()
        return list.__iter__(self)

    def __radd__(self, other: Any) -> Any:
        return other + self.plain()

    def append(self, value: Any) -> None:
        list.append(self, value)
        self._log("append", value)

    def extend(self, values: Any) -> None:
        for value in list(values):
            self.append(value)

    def __iadd__(self, values: Any) -> Any:  # type: ignore[misc]
        self.extend(values)
        return self

    def clear(self) -> None:
        self._whole = True
        self._change("clear")

    def _change(self, name: str, *args: Any) -> Any:
        self.plain()
        result = getattr(list, name)(self, *args)
        self._log({"__setitem__": "setitem", "__delitem__": "delitem"}.get(name, name), *args)
        return result

    def sort(self, *_: Any, **__: Any) -> None:
        self.observer.refuse("reorders a list in place", MOVE_OUT)

    __imul__ = remove = sort  # type: ignore[assignment]


class SetStandIn:
    """Answers ``in`` only. Any other use starts the trace again, with the real set."""

    def __init__(self, observer: Observer, read: int) -> None:
        self._observer, self._read = observer, read

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return set

    def __contains__(self, item: Any) -> bool:
        return self._observer.see_step(self._read, "member", item) if is_constant(item) else self._give_up()

    def _give_up(self, *_: Any) -> Any:
        with self._observer.quiet():
            self._observer.forbid_stand_in(self._observer.reads.values[self._read])

    __getattr__ = _give_up


for _name in vars(set).keys() - {
    "__new__",
    "__init__",
    "__doc__",
    "__getattribute__",
    "__contains__",
    "__class_getitem__",
}:
    setattr(SetStandIn, _name, SetStandIn._give_up)
_COMPARE = "__eq__ __ne__ __repr__ __reversed__ copy"
for _name in f"{_COMPARE} __or__ __ror__".split():
    setattr(DictStandIn, _name, _reading_all(_name))
for _name in f"{_COMPARE} __lt__ __le__ __gt__ __ge__ __add__ __mul__ __rmul__ __contains__ count index".split():
    setattr(ListStandIn, _name, _reading_all(_name))
for _name in ("__delitem__", "insert", "pop", "reverse"):
    setattr(ListStandIn, _name, functools.partialmethod(ListStandIn._change, _name))

STAND_INS: dict[type, type] = {
    list: ListStandIn,
    set: SetStandIn,
    **dict.fromkeys((dict, collections.OrderedDict, collections.defaultdict), DictStandIn),
}
