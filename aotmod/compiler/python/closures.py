"""Takes apart a callable that the run has made, so that a call can make it again."""

import functools
import sys
import types
from typing import Any, NamedTuple

from ...plan import paths
from ...plan.constants import MISSING
from ...runtime.call.effect_source import make_function
from . import polyfills
from .interpreter import Interpreter
from .rewrite import HOOK

_ANNOTATIONS = "__annotate__" if sys.version_info >= (3, 14) else "__annotations__"
_FIELDS = ("__defaults__", "__kwdefaults__", "__name__", "__qualname__", "__module__", "__doc__", _ANNOTATIONS)


class Parts(NamedTuple):
    arguments: tuple[Any, ...]  # for its construct in runtime/call/effect_source.py, which is named after its type
    fields: dict[str, Any]  # the attributes to set afterwards


def is_new(value: object) -> bool:
    return type(value) is types.FunctionType and HOOK in value.__globals__


def taken_apart(value: Any) -> Parts | None:
    """Take apart a new function, cell, bound method or ``functools.partial``. Return None for anything else."""
    kind = type(value)
    if kind is types.MethodType:
        return Parts((value.__func__, value.__self__), {})
    if kind is types.CellType:
        return Parts((), {} if paths.cell(value) is MISSING else {"cell_contents": value.cell_contents})
    if kind is functools.partial:
        is_nested = type(value.func) is types.MethodType and value.func.__func__ is polyfills.apply
        function = value.func.__self__ if is_nested else value.func
        return Parts((function, value.args, tuple(value.keywords.items())), vars(value))
    if not is_new(value) or (instructions := value.__globals__[HOOK].__self__).scope is None:
        return None
    arguments = instructions.function, _places(instructions.function.__code__, value.__code__), value.__closure__ or ()
    if not arguments[1]:
        return None
    bare = make_function(*arguments)
    fields = {name: getattr(value, name) for name in _FIELDS if getattr(value, name) != getattr(bare, name)}
    return Parts(arguments, fields | vars(value))


def _places(outer: types.CodeType, code: types.CodeType) -> tuple[int, ...]:
    for place, constant in enumerate(outer.co_consts):
        inner: tuple[int, ...] = ()
        if type(constant) is types.CodeType and (constant == code or (inner := _places(constant, code))):
            return place, *inner
    return ()


def as_in_eager(function: Any) -> types.FunctionType | None:
    """Return a copy of a new function, with the same cells and its module's own globals."""
    if not (parts := taken_apart(function)):
        return None
    copy = make_function(*parts.arguments)
    for name, value in parts.fields.items():
        setattr(copy, name, value)
    return copy


def define(vm: Interpreter, outer: Any, places: tuple[int, ...], cells: tuple[types.CellType, ...]) -> Any:
    """Do the work of ``make_function`` in the run, where the function has a rewritten frame's globals."""
    code = make_function(outer, places, cells).__code__
    return types.FunctionType(code, vm.rewritten(outer).__globals__, closure=cells)
