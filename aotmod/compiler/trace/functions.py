"""Finds a path to each function that runs, since its code, defaults, globals and closure all need guards."""

from __future__ import annotations

import collections
import functools
import gc
import types
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ...plan.constants import MISSING
from ...plan.paths import cell
from .failure import MOVE_OUT

if TYPE_CHECKING:
    from .observer import Observer

LRU_CACHE = type(functools.lru_cache(id))


def _wrapped_functions(value: Any, depth: int = 3) -> Iterator[types.FunctionType]:
    """The functions inside a class attribute or a global: behind a property, a decorator or the like."""
    kind = type(value)
    if kind is types.FunctionType:
        yield value
    inner = [value.fget, value.fset, value.fdel] if kind is property else []
    inner += [value.__func__] if kind in (staticmethod, classmethod) else []
    inner += [value.__wrapped__] if kind is types.FunctionType and hasattr(value, "__wrapped__") else []
    for item in inner if depth else ():
        yield from _wrapped_functions(item, depth - 1)


def _holds(value: Any, code: types.CodeType) -> bool:
    return any(function.__code__ is code for function in _wrapped_functions(value))


class Functions:
    def __init__(self, observer: Observer) -> None:
        self.observer, self.reads = observer, observer.reads
        self._seen: dict[int, list[int]] = collections.defaultdict(list)  # reads, by the id of their code
        self._makers: dict[int, types.CodeType] = {}  # by id of code: the code, run in this trace, that defines it

    def add(self, read: int) -> None:
        known = self._seen[id(self.reads.values[read].__code__)]
        if read not in known:
            known.append(read)

    def enter(self, frame: types.FrameType) -> None:
        code = frame.f_code
        if id(code) not in self._makers and not self._explains(frame):
            self._search(frame)
        for read in self._seen[id(code)]:
            function = self.reads.values[read]
            for name in ("__defaults__", "__kwdefaults__"):
                if getattr(function, name):
                    self.observer.see_step(read, "field", name, raw=True)
        self._makers.update({id(inner): code for inner in code.co_consts if isinstance(inner, types.CodeType)})

    def global_reads(self, code: types.CodeType) -> list[int]:
        found = [self.reads.identify(self.reads.take(read, "field", "__globals__")) for read in self._seen[id(code)]]
        return list(
            dict.fromkeys(found + (self.global_reads(self._makers[id(code)]) if id(code) in self._makers else []))
        )

    def cell_reads(self, code: types.CodeType, name: str) -> list[int]:
        """The reads of a free variable. There are none if it belongs to a call inside the trace."""
        if name not in code.co_freevars:
            return []
        take, index = self.reads.take, code.co_freevars.index(name)
        found = [
            take(take(take(read, "field", "__closure__"), "index", index), "cell") for read in self._seen[id(code)]
        ]
        return found + (self.cell_reads(self._makers[id(code)], name) if id(code) in self._makers else [])

    def _explains(self, frame: types.FrameType) -> bool:
        return any(self._is_running(self.reads.values[read], frame) for read in self._seen[id(frame.f_code)])

    @staticmethod
    def _is_running(function: Any, frame: types.FrameType) -> bool:
        if function.__code__ is not frame.f_code or function.__globals__ is not frame.f_globals:
            return False
        values = frame.f_locals if function.__closure__ else {}
        cells = zip(frame.f_code.co_freevars, function.__closure__ or ())
        return all(cell(item) is values.get(name, MISSING) for name, item in cells)

    def _search(self, frame: types.FrameType) -> None:
        """For what Python calls by itself (``__call__``, ``super().forward``) or torch calls back (``backward``)."""
        code, observer = frame.f_code, self.observer
        first = frame.f_locals.get(code.co_varnames[0]) if code.co_varnames else None
        first = first[0] if type(first) is tuple and first else first
        owner = getattr(type(first), "_forward_cls", first if isinstance(first, type) else type(first))
        in_module = (value for value in list(frame.f_globals.values()) if issubclass(type(value), type))
        for cls in (owner, type(first), *in_module):
            for depth, base in enumerate(cls.__mro__):
                for name, value in observer.attributes.own_items(base).items():
                    if _holds(value, code):
                        self._see_method(cls, depth, name)
                        if self._explains(frame):
                            return
        for candidates in (lambda: list(frame.f_globals.values()), lambda: gc.get_referrers(code)):
            for function in candidates():
                if type(function) is types.FunctionType and self._is_running(function, frame):
                    observer.locate(function)
                    return
        observer.refuse(f"runs {code.co_name}, whose variables cannot be checked", MOVE_OUT)

    def _see_method(self, cls: type, depth: int, name: str) -> None:
        """Guard the name on each class down to the one that defines it, since an override could appear on any."""
        observer = self.observer
        read = observer.locate(cls)
        if name in ("__getattribute__", "__setattr__", "__delattr__"):  # hidden behind the hooks just now
            function = observer.attributes.own_items(cls.__mro__[depth])[name]
            base = self.reads.take(self.reads.take(read, "field", "__mro__"), "index", depth)
            hidden = self.reads.take(base, "lookup", name)
            self.reads.values[hidden] = function
            observer.see(hidden, raw=True)
            return
        for index in range(depth + 1):
            base = self.reads.take(self.reads.take(read, "field", "__mro__"), "index", index) if index else read
            if not hasattr(self.reads.values[base], "__aotmod_base__"):
                observer.see_step(base, "lookup", name, raw=True)
