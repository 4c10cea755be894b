"""Lists what the code has read: each read's path, value and guard."""

import functools
import sys
import types
from typing import Any

from ...plan import paths
from ...plan.constants import MISSING, decode, encode
from ...plan.paths import Call, Read
from ...runtime.call.read_walker import accessor_function

_LAZY_IMPORT: Any = getattr(types, "LazyImportType", None)  # from Python 3.15


class Reads:
    def __init__(self, call: Call) -> None:
        self.list = [Read(0, name) for name in paths.ROOTS]
        self.list[paths.FN].name = "self" if call.owner is None and paths.is_python_class(type(call.fn)) else ""
        self.values: list[Any] = [*call]
        self.first: dict[int, int] = {}  # by id: the read that first found an object
        self.objects: list[Any] = []
        self.stable = {paths.FN, paths.SELF}  # the reads that a layer's guard cache can check natively
        self._taken: dict[tuple[int, str, Any], int] = {}

    def take(self, parent: int, accessor: str, arg: Any = None) -> int:
        """Apply an accessor to the real value of a read, once, and return the index of the resulting read."""
        key = parent, accessor, arg if arg is None or type(arg) is str else (repr(encode(arg)),)
        if (index := self._taken.get(key)) is None:
            read = Read(parent, accessor, encode(arg))
            self.values.append(self._find(read, self.values[arg] if accessor in paths.KEYED_BY_READ else arg))
            read.name = self._name_of(read) if self.list[parent].accessor in ("field", "fn") else ""
            index = self._taken[key] = len(self.list)
            self.list.append(read)
            if parent in self.stable and paths.ACCESSORS[accessor].native:
                self.stable.add(index)
        return index

    def _name_of(self, read: Read) -> str:
        """Return the variable by which a function knows one of its cells or defaults, or a method its object."""
        field = self.list[read.parent]
        if type(function := self.values[field.parent]) is types.FunctionType and read.accessor in ("index", "item"):
            code = function.__code__
            if field.arg == "__closure__":
                return code.co_freevars[read.arg]
            if field.arg == "__defaults__":
                return code.co_varnames[code.co_argcount - len(function.__defaults__ or ()) + read.arg]
            return read.arg if field.arg == "__kwdefaults__" else ""
        return "self" if (read.parent, read.arg) == (paths.FN, "__self__") else ""

    def _find(self, read: Read, key: Any) -> Any:
        parent = self.values[read.parent]
        value = accessor_function(read.accessor)(parent, key, self.objects)
        if type(value) is _LAZY_IMPORT and read.accessor == "item":  # as its first use would in eager
            value = parent[key] = value.resolve()
        return value

    def of_other(self, index: int, owner: Any) -> Any:
        """Return what a read that starts at ``self`` would find in another module, or MISSING."""
        read = self.list[index]
        if index not in self.stable or read.accessor in paths.ROOTS:
            return owner if index == paths.SELF else MISSING
        try:
            return accessor_function(read.accessor)(self.of_other(read.parent, owner), decode(read.arg), None)
        except (AttributeError, LookupError, TypeError):
            return MISSING

    def guard(self, index: int, guard: str, expect: Any = None) -> None:
        self.list[index].guard, self.list[index].expect = guard, expect

    def constant(self, parent: int, accessor: str, arg: Any = None) -> Any:
        index = self.take(parent, accessor, arg)
        self.guard(index, "const", encode(self.values[index]))
        return self.values[index]

    def identify(self, index: int) -> int:
        """Return the first read of this read's object, and guard that any later one finds the same object."""
        first = self.first.setdefault(id(self.values[index]), index)
        if first < index:
            self.guard(index, "same", first)
        elif first > index:  # taken earlier, but not looked at until now
            self.guard(self.take(index, "itself"), "same", first)
        return first

    def by_name(self, value: Any) -> int | None:
        """Return a read that reaches a module, or a class or function in one, through ``sys.modules``."""
        if issubclass(type(value), types.ModuleType):
            name = vars(value).get("__name__")
            return self.take(0, "module", name) if sys.modules.get(name) is value else None
        for module, qualified in _names(value):
            found = sys.modules.get(module)
            for part in qualified.split("."):
                found = getattr(found, "__dict__", {}).get(part)
            if found is value:
                outermost, *inner = qualified.split(".")
                index = self.take(self.take(self.take(0, "module", module), "vars"), "item", outermost)
                return functools.reduce(lambda parent, part: self.take(parent, "lookup", part), inner, index)
        return None

    def by_reference(self, value: object) -> int:
        self.objects.append(value)
        return self.take(0, "object", len(self.objects) - 1)

    def label(self, index: int) -> str:
        return paths.label(self.list, index)

    def is_given(self, index: int) -> bool:
        """Tell whether the read is of an argument, or of an element or an attribute inside one."""
        return self.list[index].accessor in ("item", "index") and self.root(index) in ("args", "kwargs")

    def root(self, index: int) -> str:
        return paths.root(self.list, index)


def _names(value: object) -> list[tuple[str, str]]:
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if type(module) is not str or type(name) is not str:
        return []
    aliases = [("types", alias) for alias, cls in vars(types).items() if cls is value] if module == "builtins" else []
    return [(module, name), *aliases]
