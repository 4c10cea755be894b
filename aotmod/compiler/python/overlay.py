"""Holds each write to an object from outside the run, and answers later reads from it. The object never changes."""

import collections
import types
from collections.abc import Iterator
from typing import Any

from ...plan import paths
from ...plan.constants import MISSING, is_constant
from ...plan.paths import slot_names
from .frames import PASS_TENSORS
from .outside import Outside

MUTABLE = (list, dict, set, collections.OrderedDict, collections.defaultdict, collections.deque)
CONTAINERS = (*MUTABLE, frozenset, types.MappingProxyType)

Effect = tuple[Any, ...]  # an action of runtime/call/effect_source.py, the read of its target, and its values


class Shadow:
    """Tracks what the code has read from one container, and written to it."""

    def __init__(self, outside: Outside, read: int) -> None:
        self.outside, self.reads, self.host = outside, outside.reads, outside.host
        self.read, self.real = read, outside.reads.values[read]
        self.base = paths.builtin_base(type(self.real))
        self.copy: Any = None  # a native container with the present entries, once all have been read
        self.refilled = False  # whether it has changed in a way that only the copy records
        self.keys: dict[Any, Any] = {}  # the keys that single entries were reached by, by accessor
        self.written = False

    def whole(self) -> Any:
        if self.copy is None:
            for key in self.keys.values():
                self.host.specialise(key)
            self.outside.limit(self.read, self.base.__len__(self.real))
            self.copy = self._read_all()
        return self.copy

    def change(self) -> Any:
        self.refilled = self.written = True
        return self.whole()

    def clear(self) -> None:
        if self.copy is None and self.base is not collections.deque:
            self.copy = self.base()
        self.change().clear()

    def length(self) -> Any:
        return len(self.whole())

    def in_order(self) -> list[Any]:
        """Return a set's members in the order of the real set, which its copy may not share."""
        order, members = self.reads.take(self.read, "keys"), self.whole()
        if self.refilled or type(self.real) is not self.base:
            return list(members)
        return [self.host.specialise(self.outside.access(order, "index", index)) for index in range(len(members))]

    def effects(self) -> Iterator[Effect]:
        if self.refilled:
            yield "fill", self.read, paths.contents(self.copy)

    def _read_all(self) -> Any:
        if self.base is collections.deque:
            return self.base(self._contents(), self.reads.constant(self.read, "slot", "maxlen"))
        if is_constant(tuple(self.base.__iter__(self.real))):
            return self.base(self.reads.constant(self.read, "contents"))
        return self.base(map(self.host.specialise, self._contents()))

    def _contents(self) -> list[Any]:
        source = self.read if type(self.real) is list else self.reads.take(self.read, "contents")
        return [self.outside.access(source, "index", index) for index in range(self.reads.constant(source, "len"))]

    def _accessor(self, accessor: str, key: Any) -> tuple[str, Any]:
        """Return the accessor for an entry. If the key was itself read, it follows that read, whatever its value."""
        if type(key) is int:
            self.host.note_key(key)
        found = accessor, key
        if type(key) is not str:
            source = None if is_constant(key) else self.host.source(key) or self.outside.read_of(key)
            found = (accessor, self.host.specialise(key)) if source is None else (f"{accessor}_at", source)
        if found not in self.keys:
            self.keys[found] = key
            self.outside.limit(self.read, len(self.keys))
            if self.written:
                self._relate([key])
        return found

    def _note_write(self) -> None:
        if not self.written:
            self.written = True
            self._relate(list(self.keys.values()))

    def _relate(self, keys: list[Any]) -> None:
        """Guard whether these keys equal the others: in a later call, two could name one entry that is written."""
        for key in filter(self._is_number, keys):
            for other in filter(self._is_number, list(self.keys.values()) if self._may_meet() else ()):
                if other is not key:
                    bool(self._position(key) == self._position(other))  # adds a guard if either is a symbol

    def _is_number(self, key: Any) -> bool:
        return type(key) is int or self.host.is_symbol(key)

    def _may_meet(self) -> bool:
        return any(accessor.endswith("_at") or (type(key) is int and key < 0) for accessor, key in self.keys)

    def _position(self, key: Any) -> Any:
        return key


class DictShadow(Shadow):
    def __init__(self, outside: Outside, read: int) -> None:
        super().__init__(outside, read)
        self._stored: dict[Any, tuple[Any, Any]] = {}  # by the key's present value: the key, and the entry
        self._removed: dict[Any, Any] = {}

    def find(self, key: Any) -> Any:
        if self.copy is not None:
            return self.copy.get(self.host.specialise(key), MISSING)
        accessor = self._accessor("item", key)
        if not self.written:
            return self.outside.access(self.read, *accessor)
        if (plain := self.host.hint(key)) in self._stored:
            return self._stored[plain][1]
        return MISSING if plain in self._removed else self.outside.access(self.read, *accessor)

    def has(self, key: Any) -> bool:
        if self.copy is not None or self.host.hint(key) in self._stored or self.host.hint(key) in self._removed:
            return self.find(key) is not MISSING
        return self._really_has(key)

    def _really_has(self, key: Any) -> bool:
        entry = self.reads.take(self.read, *self._accessor("item", key))
        if self.reads.values[entry] is MISSING:
            return self.outside.see(entry) is not MISSING
        if not self.reads.list[entry].guard:
            self.reads.guard(entry, "present")
        return True

    def store(self, key: Any, value: Any) -> None:
        """Set an entry, or delete an existing one if the value is MISSING."""
        if type(self.real) is not self.base or not self._has_path(key):
            self.change()  # a replayed `d[k] = v` would run the subclass's own method
        if self.copy is not None:
            key = self.host.specialise(key)
            self.copy.__delitem__(key) if value is MISSING else self.copy.__setitem__(key, value)
        if not self.refilled:
            self._accessor("item", key)
            self._note_write()
            plain = self.host.hint(key)
            if value is not MISSING:
                self._stored[plain] = self._stored.get(plain, (key,))[0], value
                return
            self._stored.pop(plain, None)
            if self._really_has(key):
                self._removed[plain] = key

    def _has_path(self, key: Any) -> bool:
        return is_constant(key) or self.host.is_symbol(key) or self.outside.read_of(key) is not None

    def length(self) -> Any:
        if self.copy is not None or self.written or type(self.real) is not self.base:
            return len(self.whole())
        return self.outside.access(self.read, "len")

    def holds_hooks(self) -> bool:
        """Tell whether this is one of ``Host.hooks``, keyed by serial number, and is neither empty nor changed."""
        read = self.reads.list[self.read]
        is_hooks = read.accessor == "item" and str(read.arg) in self.host.hooks and not self.written
        # The length is read, since an outer run may have added a hook.
        return is_hooks and bool(self.reads.values[self.reads.take(self.read, "len")])

    def pairs(self) -> list[tuple[Any, Any]]:
        """Return the items, with no guard on their keys."""
        contents = self._contents()
        return list(zip(contents[::2], contents[1::2]))

    def changes(self, accessor: tuple[str, Any]) -> bool:
        plain = self.host.hint(self.keys[accessor])
        return plain in self._stored or plain in self._removed

    def truth(self) -> bool:
        return (bool(self._stored) and not self.refilled) or bool(self.length() != 0)

    def effects(self) -> Iterator[Effect]:
        yield from super().effects()
        if not self.refilled:
            yield from (("delitem", self.read, key) for key in self._removed.values())
            yield from (("setitem", self.read, *entry) for entry in self._stored.values() if not self._is_back(*entry))

    def _is_back(self, key: Any, value: Any) -> bool:
        """Tell whether an entry has been given the very proxy that was read from it."""
        if type(key) is not str or key in self._removed or not self.host.is_proxy(value):
            return False
        return self.outside.read_of(value) == self.reads.take(self.read, "item", key)

    def _read_all(self) -> Any:
        if type(self.real) is self.base and is_constant(tuple(self.real)):
            keys = [key for key in self.reads.constant(self.read, "keys") if key not in self._removed]
            pairs = [(key, key in self._stored or self.outside.access(self.read, "item", key)) for key in keys]
        else:
            pairs = [pair for pair in self._specialised_pairs() if pair[0] not in self._removed]
        copy = collections.OrderedDict(pairs) if self.base is collections.OrderedDict else dict(pairs)
        copy.update((key, entry[1]) for key, entry in self._stored.items())
        return copy

    def _specialised_pairs(self) -> list[tuple[Any, Any]]:
        return [(self.host.specialise(key), value) for key, value in self.pairs()]


class ProxyShadow(DictShadow):
    """Shadows a ``MappingProxyType``, such as a class's ``__dict__``."""

    def find(self, key: Any) -> Any:
        if self.copy is not None or not is_constant(key):
            return self.whole().get(self.host.specialise(key), MISSING)
        return self.outside.access(self.read, "index", key) if self.has(key) else MISSING

    def has(self, key: Any) -> bool:
        return self.reads.constant(self.read, "member", key) if is_constant(key) else self.find(key) is not MISSING

    def _read_all(self) -> Any:
        return dict(self._specialised_pairs())


class ListShadow(Shadow):
    def __init__(self, outside: Outside, read: int) -> None:
        super().__init__(outside, read)
        self._stored: dict[int, tuple[Any, Any]] = {}  # by position in the real list: the index, and the entry
        self._appended: list[Any] = []

    def _place(self, index: Any) -> tuple[Any, int] | None:
        """Return the index into the real list and its present position, or None if the entry is not there."""
        if self.copy is not None:
            return None
        if self._appended and index < 0:
            index = index + len(self._appended) if -index > len(self._appended) else None
        if index is None or not -len(self.real) <= self.host.hint(index) < len(self.real):
            return None
        self.reads.take(self.read, *self._accessor("index", index))  # the entry must exist
        return index, self.host.hint(index) % len(self.real)

    def item(self, index: Any) -> Any:
        if place := self._place(index):
            if place[1] in self._stored:
                return self._stored[place[1]][1]
            return self.outside.access(self.read, *self._accessor("index", place[0]))
        if self.copy is None:
            if self._appended and -len(self._appended) <= index < 0:
                return self._appended[self.host.specialise(index)]
            if 0 <= (offset := self.host.specialise(index - self._real_length())) < len(self._appended):
                return self._appended[offset]
        return self.whole()[self.host.specialise(index)]

    def store(self, index: Any, value: Any) -> None:
        if place := self._place(index):
            self._note_write()
            self._stored[place[1]] = place[0], value
        else:
            self.change()[self.host.specialise(index)] = value

    def append(self, value: Any) -> None:
        self._note_write()
        self._appended.append(value)
        if self.copy is not None:
            self.copy.append(value)

    def _real_length(self) -> Any:
        return self.outside.access(self.read, "len")

    def _position(self, key: Any) -> Any:
        return key + self._real_length() if key < 0 else key

    def length(self) -> Any:
        return self._real_length() + len(self._appended) if self.copy is None else len(self.copy)

    def truth(self) -> bool:
        if self.copy is not None:
            return bool(self.copy)
        return bool(self._appended) or self.reads.constant(self.read, "bool")

    def effects(self) -> Iterator[Effect]:
        yield from super().effects()
        if not self.refilled:
            yield from (("setitem", self.read, *entry) for entry in self._stored.values())
            yield from (("append", self.read, value) for value in self._appended)

    def _read_all(self) -> Any:
        count = self.host.specialise(self._real_length())
        stored, access = self._stored, self.outside.access
        return [stored[i][1] if i in stored else access(self.read, "index", i) for i in range(count)] + self._appended


class Overlay:
    """Reads and writes any container or object. One that was made in the run has no shadow, and is used directly."""

    def __init__(self, outside: Outside) -> None:
        self.outside = outside
        self.shadows: dict[int, Shadow] = {}  # by read
        self.slots: dict[tuple[int, str], Any] = {}  # by read and name; a cell's one slot is `cell_contents`
        self.variables: dict[int, Any] = {}  # the values of context variables, by read
        self.said: list[tuple[Any, ...]] = []  # the arguments for each call of `say` in runtime/call/output.py
        self.has_texts = False
        self.writes = 0
        self.locks = 0  # how many locks from outside the code holds

    def shadow(self, container: Any) -> Any:
        self.outside.host.before_use(container)
        read = None if issubclass(type(container), tuple) else self.outside.read_of(container)  # a tuple is read whole
        if read is not None and read not in self.shadows:
            kind = type(container)
            if not issubclass(kind, CONTAINERS):
                self.outside.frames.refuse(f"uses {self.outside.reads.label(read)}, a view of a dict", PASS_TENSORS)
            special = ListShadow if kind is list else ProxyShadow if kind is types.MappingProxyType else Shadow
            self.shadows[read] = (DictShadow if issubclass(kind, dict) else special)(self.outside, read)
        return None if read is None else self.shadows[read]

    def to_write(self, container: Any, replaces: bool = True) -> Any:
        """Return the shadow of a container that is about to change, if it has one."""
        if shadow := self.shadow(container):
            self._count_write(replaces)
        return shadow

    def _count_write(self, replaces: bool) -> None:
        self.writes += 1
        if self.locks and replaces:
            self.outside.frames.refuse("changes a value under a lock, which a replay would not hold")

    def current(self, container: Any) -> Any:
        """Return a container with the present entries, for native code to read."""
        shadow = self.shadow(container)
        return shadow.whole() if shadow else container

    def changing(self, container: Any) -> Any:
        """Return a container with the present entries, for native code to change."""
        shadow = self.to_write(container)
        return shadow.change() if shadow else container

    def find(self, mapping: Any, key: Any) -> Any:
        shadow = self.shadow(mapping)
        return shadow.find(key) if shadow else dict.get(mapping, key, MISSING)

    def has(self, mapping: Any, key: Any) -> bool:
        shadow = self.shadow(mapping)
        return shadow.has(key) if shadow else dict.__contains__(mapping, key)

    def store(self, mapping: Any, key: Any, value: Any) -> None:
        base = paths.builtin_base(type(mapping))
        if shadow := self.to_write(mapping, replaces=bool(self.locks) and self.has(mapping, key)):
            shadow.store(key, value)
        else:
            base.__delitem__(mapping, key) if value is MISSING else base.__setitem__(mapping, key, value)

    def slot(self, read: int, name: str) -> Any:
        if (read, name) in self.slots:
            return self.slots[read, name]
        if (kind := type(self.outside.reads.values[read])) is types.CellType:
            return self.outside.access(read, "cell")
        return self.outside.access(read, "declared" if name in slot_names(kind) else "slot", name)

    def store_slot(self, read: int, name: str, value: Any) -> None:
        self._count_write(replaces=True)
        self.slots[read, name] = value

    def store_on_class(self, cls: type, name: str, value: Any) -> None:
        self._count_write(replaces=True)
        self.outside.class_writes.setdefault(name, {})[cls] = value

    def effects(self) -> Iterator[Effect]:
        """Yield the net change of each object. No code runs between the effects, so their order does not matter."""
        for shadow in list(self.shadows.values()):
            yield from shadow.effects()
        for name, written in self.outside.class_writes.items():
            yield from (("setclass", self.outside.origin(cls), name, value) for cls, value in written.items())
        for (read, name), value in self.slots.items():
            yield "setslot", read, name, None if value is MISSING else value
            if value is MISSING:  # set first, since it may have been empty to begin with
                yield "delslot", read, name
