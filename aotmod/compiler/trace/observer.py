"""Runs ``forward`` so that every read is recorded with its guard, and no write reaches the user's objects."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from ...plan import paths
from ...plan.errors import Fallback
from ..torch_api import fakes as fakes_api
from ..torch_api import symbolic as symbolic_api
from .attributes import Attributes
from .builtin_overrides import Builtins
from .failure import MOVE_OUT, Choices, Restart, Unsupported
from .frames import Frames
from .namespaces import Namespaces, is_namespace
from .raw import Raw
from .reads import Reads
from .regions import Regions
from .shapes import History, Shapes
from .tensors import Tensors
from .values import Values


class Observer:
    """One attempt at a trace. ``forward`` runs in several passes, which share their reads but not their writes."""

    def __init__(self, call: tuple[Any, ...], history: History, choices: Choices) -> None:
        self.choices, self.reads = choices, Reads(*call)
        self.shapes = Shapes(self.reads, history, choices)
        self.attributes, self.frames, self.raw = Attributes(self), Frames(self), Raw(self)
        self.tensors, self.builtins, self.namespaces = Tensors(self), Builtins(self), Namespaces(self)
        self.regions, self.values = Regions(self), Values(self)
        self.muted = 1  # how many reasons there are not to watch just now
        self.in_backward = self.was_inference = False
        self.failure: BaseException | None = None  # kept here too, since a bare `except` could swallow it
        self.error: Exception | None = None
        self.effects: list[list[Any]] = []
        self.write_count = 0
        self.scans: list[Any] = []
        self.scan_count = 0
        self._thread = threading.get_ident()
        self._origins: dict[int, tuple[int, Any]] = {}  # by the stand-in's id: its read, and itself

    def __enter__(self) -> Observer:
        self.builtins.patch_types()
        return self

    def __exit__(self, *_: Any) -> None:
        self.builtins.remove()
        self.attributes.unhook()

    def release(self) -> None:
        """Let go of the user's tensors now. The observer itself is in cycles, and in torch's caches."""
        for table in (self.reads.values, self.tensors.inputs, self.values.stand_ins, self._origins, self.effects):
            table.clear()

    def watching(self) -> bool:
        return not self.muted and threading.get_ident() == self._thread

    @contextlib.contextmanager
    def quiet(self, fully: bool = False, unless: bool = False) -> Iterator[None]:
        """Leave aotmod's and torch's own work unwatched. Before Python 3.12, lifting the tracer is also faster."""
        tracer = sys.gettrace() if fully and sys.version_info < (3, 12) else None
        self.muted += not unless
        if tracer:
            sys.settrace(None)
        try:
            yield
        except Restart as restart:
            self.failure = self.failure or restart
            raise
        finally:
            if tracer:
                sys.settrace(tracer)
            self.muted -= not unless

    def watch(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call the user's code."""
        muted, tracer = self.muted, sys.gettrace()
        try:
            with self.tensors:
                sys.settrace(self.frames.on_call)
                self.muted = 0
                try:
                    return function(*args)
                finally:
                    self.muted = muted
                    sys.settrace(tracer)
        finally:
            if self.failure:
                raise self.failure

    def run_pass(self, fakes: dict[int, torch.Tensor] | None, finish: Callable[[Any], Any]) -> Any:
        """Run ``forward`` once, and give its result to ``finish``."""
        self.values, self._origins, self.effects, self.scan_count = Values(self), {}, [], 0
        self.attributes.begin_pass()
        self.namespaces.begin_pass()
        self.tensors.begin_pass(fakes)

        def run() -> Any:
            try:
                fn, owner = self.see(paths.FN, raw=True), self.see(paths.SELF)
                args = [self.see_step(paths.ARGS, "index", i) for i in range(self.reads.constant(paths.ARGS, "len"))]
                kwargs = {
                    key: self.see_step(paths.KWARGS, "item", key) for key in self.reads.constant(paths.KWARGS, "keys")
                }
                result = self.watch(functools.partial(fn, *([] if owner is None else [owner]), *args, **kwargs))
            finally:
                problem = self.raw.finish()
            if problem:
                raise Unsupported(problem)
            if self.error:
                raise self.error
            return finish(result)

        return contextvars.copy_context().run(run)

    def refuse(self, cause: str, repair: str, place: tuple[str, int] | None = None) -> NoReturn:
        self.failure = self.failure or Unsupported(Fallback(cause, repair, *(place or self.frames.place)))
        raise self.failure

    def write(self, action: str, read: int, *values: Any) -> list[Any]:
        if self.in_backward:
            self.refuse("has a side effect in a custom backward", MOVE_OUT)
        self.write_count += 1
        self.effects.append([action, read, *values])
        return self.effects[-1]

    def stand_for(self, stand_in: Any, read: int) -> None:
        self._origins[id(stand_in)] = read, stand_in

    def has_stand_in(self, real: Any) -> bool:
        return id(real) in self.values.stand_ins

    def forbid_stand_in(self, real: Any) -> None:
        """``forward`` holds the real object, and must not meet it in a second guise."""
        self.choices.raw.add(id(real))
        if self.has_stand_in(real):
            raise Restart

    def read_of(self, value: Any) -> int | None:
        return self._origins[id(value)][0] if id(value) in self._origins else self.reads.first.get(id(value))

    def real_type(self, value: Any) -> type:
        if id(value) in self._origins:
            value = self.reads.values[self._origins[id(value)][0]]
        cls = torch.Tensor if isinstance(value, fakes_api.TRACED_TENSORS) else type(value)
        return vars(cls).get("__aotmod_base__") or symbolic_api.SYMBOLIC.get(cls, cls)

    def locate(self, value: Any, or_fail: bool = True) -> Any:
        """The read of a class, module or function that ``forward`` came by in some unwatched way."""
        with self.quiet():
            read = self.reads.first.get(id(value))
            read = self.reads.by_name(value) if read is None else read
            if read is None and or_fail:
                read = self.reads.by_reference(value)
            if read is not None:
                self.values.guard(read)
            return read

    def see_class_attribute(self, cls: type, name: str) -> None:
        if (read := self.locate(cls, or_fail=False)) is not None:
            self.see_step(read, "lookup", name, raw=True)

    def see_step(self, parent: int, step: str, arg: Any = None, raw: bool = False) -> Any:
        with self.quiet():
            return self.see(self.reads.take(parent, step, arg), raw)

    def see(self, read: int, raw: bool = False) -> Any:
        """Guard a read, and return what ``forward`` should get for it. A raw read is one that it gets as it is."""
        with self.quiet():
            value = self.values.guard(read, raw)
            if is_namespace(value) and value is self.reads.values[read]:
                self.namespaces.escape(self.reads.first.get(id(value), read))
            return value
