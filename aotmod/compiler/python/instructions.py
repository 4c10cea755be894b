"""Implements the hook of each rewritten instruction. Most call a builtin, which has a handler."""

import builtins
import contextlib
import importlib
import operator
import sys
from typing import Any

from ...plan import paths
from ...plan.constants import MISSING
from . import polyfills, protocols
from .handlers import attributes, containers, global_state
from .interpreter import Interpreter, Native
from .rewrite import NULL


class _Manager:
    """Replaces a context manager in a ``with`` statement, so that the interpreter calls its two methods."""

    def __init__(self, enter: Native, leave: Native) -> None:
        self._enter, self._leave = enter, leave

    __enter__ = property(lambda self: self._enter)
    __exit__ = property(lambda self: self._leave)


class Instructions:
    """Serves one function and those that it defines. ``scope`` reads its globals, and is None for a polyfill."""

    def __init__(self, vm: Interpreter, function: Any, scope: Any) -> None:
        self.vm, self.function, self.scope = vm, function, scope

    def hook(self, operands: tuple[Any, ...]) -> Any:
        frames = self.vm.frames
        frames.instructions += 1
        frames.check()
        try:
            result = getattr(self, operands[-1])(*operands[:-1])
        except (RecursionError, MemoryError) as error:  # eager would not have met it here
            frames.abort(error)
        if type(result) in (bool, int, float, str):
            frames.answers.append(result)
        return result

    def carry_on(self) -> None:
        """Do nothing: after an ``except``, ``hook`` alone raises again any abort that was caught."""

    def call(self, *operands: Any) -> Any:
        callee, *args, names = [operand for operand in operands if operand is not NULL]
        first_named = len(args) - len(names)
        return self.vm.call(callee, *args[:first_named], **dict(zip(names, args[first_named:])))

    def call_unpacking(self, *operands: Any) -> Any:
        callee, args, *named = (operand for operand in operands if operand is not NULL)
        return self.vm.call(callee, *self.iterate(args), **(self.mapping(*named) if named else {}))

    def operate(self, *operands: Any) -> Any:
        """Call the function of ``operator`` that the last operand names."""
        return self.vm.call(getattr(operator, f"__{operands[-1]}__"), *operands[:-1])

    def truth(self, value: Any) -> bool:
        return protocols.truth(self.vm, value)

    def length(self, value: Any) -> Any:
        return protocols.length(self.vm, value)

    def iterate(self, value: Any) -> Any:
        return protocols.iterate(self.vm, value)

    def loop(self, value: Any) -> Any:
        """Start a comprehension, or a ``for`` statement in a generator."""
        self.vm.frames.note_loop()
        return self.vm.host.comprehension(value) or self.iterate(value)

    def repeat(self, value: Any, can_break: bool) -> Any:
        """Start a ``for`` statement, whose iterations the host may take over."""
        self.vm.frames.note_loop()
        return self.vm.host.iterations(value, can_break) or self.iterate(value)

    def begin_round(self, is_while: bool) -> None:
        if is_while:
            self.vm.frames.note_while()
        self.vm.host.begin_round(is_while)

    def list_append(self, item: Any, made: list[Any]) -> None:
        self.vm.host.collect(made, item)

    def identical(self, left: Any, right: Any, negated: int) -> bool:
        return self.vm.outside.are_same(left, right) is not bool(negated)

    def contains(self, item: Any, container: Any, negated: int) -> bool:
        return self.vm.call(operator.contains, container, item) is not bool(negated)

    def setitem(self, value: Any, container: Any, key: Any) -> None:
        self.vm.call(operator.setitem, container, key, value)

    def delitem(self, container: Any, key: Any) -> None:
        self.vm.call(operator.delitem, container, key)

    def getattr(self, obj: Any, name: str) -> Any:
        return attributes.get(self.vm, obj, name)

    def setattr(self, value: Any, obj: Any, name: str) -> None:
        attributes.assign(self.vm, obj, name, value)

    def delattr(self, obj: Any, name: str) -> None:
        attributes.delete(self.vm, obj, name)

    def load_global(self, name: str) -> Any:
        vm, function = self.vm, self.function
        if self.scope is None:
            return function.__globals__[name] if name in function.__globals__ else vars(builtins)[name]
        if (value := vm.overlay.find(self.scope(), name)) is MISSING:
            usual = function.__builtins__ is vars(builtins)
            scope = attributes.entries(vm, builtins) if usual else vm.outside.field(function, "__builtins__")
            if (value := vm.overlay.find(scope, name)) is MISSING:
                raise NameError(f"name {name!r} is not defined")
        return Native(self.scope) if value is globals else value

    def store_global(self, value: Any, name: str) -> None:
        self.vm.overlay.store(self.scope(), name, value)

    def delete_global(self, name: str) -> None:
        if not self.vm.overlay.has(self.scope(), name):
            raise NameError(f"name {name!r} is not defined")
        self.store_global(MISSING, name)

    def load_cell(self, cell: Any, name: str) -> Any:
        read = self.vm.cell_read(cell)
        if (value := paths.cell(cell) if read is None else self.vm.overlay.slot(read, "cell_contents")) is MISSING:
            raise NameError(f"cannot access free variable {name!r} where it is not associated with a value")
        return value

    def store_cell(self, value: Any, cell: Any, name: str) -> None:
        self.vm.cell_read(cell)
        attributes.assign(self.vm, cell, "cell_contents", value)

    def delete_cell(self, cell: Any, name: str) -> None:
        self.load_cell(cell, name)
        attributes.delete(self.vm, cell, "cell_contents")

    def import_name(self, level: int, names: Any, name: str) -> Any:
        module = global_state.import_module(self.vm, "." * level + name, self.function.__globals__.get("__package__"))
        return module if names else global_state.import_module(self.vm, name.partition(".")[0])

    def import_from(self, module: Any, name: str) -> Any:
        if name not in vars(module) and hasattr(module, "__path__"):
            with contextlib.suppress(ImportError):  # it may be a submodule or a lazy name that is not loaded yet
                importlib.__import__(module.__name__, fromlist=[name])
        inner = f"{module.__name__}.{name}"
        submodule = global_state.import_module(self.vm, inner) if sys.modules.get(inner) else MISSING
        if (value := attributes.get(self.vm, module, name, submodule)) is MISSING:
            raise ImportError(f"cannot import name {name!r} from {module.__name__!r}")
        return value

    def mapping(self, source: Any) -> dict[Any, Any]:
        if not issubclass(type(source), dict) and not attributes.has(self.vm, source, "keys"):
            raise TypeError(f"{self.vm.class_of(source).__name__!r} object is not a mapping")
        return self.vm.call(dict, source) if type(source) is not dict else self.vm.overlay.current(source)

    def build_map(self, *operands: Any) -> dict[Any, Any]:
        made: dict[Any, Any] = {}
        for key, value in zip(operands[::2], operands[1::2]):
            self.map_add(key, value, made)
        return made

    def map_add(self, key: Any, value: Any, made: dict[Any, Any]) -> None:
        containers.store(self.vm, made, key, value)

    def dict_update(self, source: Any, made: dict[Any, Any]) -> None:
        self.vm.call(dict.update, made, self.mapping(source))

    def build_set(self, *items: Any) -> set[Any]:
        return self.vm.call(set, items)

    def set_add(self, item: Any, made: set[Any]) -> None:
        self.vm.call(set.add, made, item)

    def set_update(self, items: Any, made: set[Any]) -> None:
        self.vm.call(set.update, made, items)

    def convert(self, value: Any, conversion: int) -> Any:
        return self.vm.call((str, repr, ascii)[conversion - 1], value) if conversion else value

    def format(self, value: Any, spec: str = "") -> Any:
        return self.vm.call(format, value, spec)

    def build_string(self, *operands: Any) -> Any:
        return self.vm.call(str.join, "", operands)

    def manager(self, obj: Any) -> _Manager:
        vm, cls = self.vm, self.vm.class_of(obj)
        enter, leave = (vm.lookup(cls, name) for name in ("__enter__", "__exit__"))
        if enter is MISSING or leave is MISSING:
            raise TypeError(f"{cls.__name__!r} object does not support the context manager protocol")
        on_exit = Native(lambda *error: self._leave(leave, obj, error))
        return _Manager(Native(lambda: vm.call_method(enter, obj)), on_exit)

    def manager_method(self, obj: Any, name: str) -> Native:
        """Serve ``LOAD_SPECIAL`` (from Python 3.14), which looks up each method by itself and passes it a ``self``."""
        method = getattr(self.manager(obj), name)
        return Native(lambda _, *args: method(*args))

    def _leave(self, method: Any, obj: Any, error: tuple[Any, ...]) -> bool:
        self.vm.frames.check()
        result = self.vm.call_method(method, obj, *error)
        return error[0] is not None and self.truth(result)

    def exception(self, value: Any) -> Any:
        is_class = issubclass(type(value), type) and issubclass(value, BaseException)
        return self.vm.call(value) if is_class else value

    def match_class(self, subject: Any, cls: Any, names: tuple[str, ...], count: int) -> Any:
        return self.vm.call(polyfills.match_class, subject, cls, names, count)

    def match_keys(self, subject: Any, keys: tuple[Any, ...]) -> Any:
        return self.vm.call(polyfills.match_keys, subject, keys)
