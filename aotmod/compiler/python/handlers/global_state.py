"""Handles the state of the process or the thread: imports, memoised functions, context variables and locks."""

import contextvars
import functools
import importlib
import importlib.util
import os
import sys
import threading
import types
from typing import Any

from ....plan.constants import MISSING
from .. import handlers
from ..interpreter import Handler, Interpreter
from . import attributes

_MEMOISED: Any = type(functools.lru_cache(id))
_DISPATCH = functools.singledispatch(id).dispatch.__code__
_LOCKS = (type(threading.Lock()), type(threading.RLock()))

handlers.of(_MEMOISED.__get__)(attributes.bind_function)


@handlers.of(importlib.import_module)
def import_module(vm: Interpreter, name: str, package: str | None = None) -> Any:
    """Import for real, since an import happens once in a process, whoever asks first."""
    name = importlib.util.resolve_name(name, package)
    try:
        return vm.outside.access(0, "import", name)
    except ImportError:
        vm.reads.constant(0, "module", name)
        raise


@handlers.of(_MEMOISED.__call__)
def _remembered(vm: Interpreter, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    read = vm.outside.read_of(function)
    if read is None or function.cache_parameters()["maxsize"] == 0:
        vm.refuse_call(function)
    has_symbols = _holds_symbols(vm, (*args, *kwargs.values()))
    result = vm.host.recompute(read, args, kwargs) if has_symbols else MISSING
    return vm.ask_again(read, args, kwargs) if result is MISSING else result


def _holds_symbols(vm: Interpreter, value: Any) -> bool:
    if type(value) in (tuple, *vm.host.tuples):
        return any(_holds_symbols(vm, item) for item in value)
    return vm.host.is_symbol(value)


@handlers.each(sys.exc_info, getattr(sys, "exception", sys.exc_info))
def _handled(function: Any, vm: Interpreter) -> Any:
    if vm.outer_error is not None and sys.exc_info()[1] is vm.outer_error:
        vm.refuse_call(function)
    return function()


def find(callee: object) -> Handler | None:
    """Handle the question for a package's version, and the memoised ``dispatch`` of ``functools.singledispatch``."""
    is_version = callee is getattr(sys.modules.get("importlib.metadata"), "version", MISSING)
    if is_version or (type(callee) is types.FunctionType and callee.__code__ is _DISPATCH):
        return lambda vm, key: vm.ask_again(vm.outside.origin(callee), (key,), {})
    return None


@handlers.each(sys.getrecursionlimit, sys.getdefaultencoding, sys.getfilesystemencoding)
@handlers.each(os.getpid, os.cpu_count, threading.get_ident)
def _setting(getter: Any, vm: Interpreter) -> Any:
    return vm.ask_again(vm.outside.read_of(getter), (), {})  # type: ignore[arg-type]


class Token:
    """Replaces the ``contextvars.Token`` that ``ContextVar.set`` returns."""

    def __init__(self, old: Any) -> None:
        self.old = old


def _variable(vm: Interpreter, variable: Any) -> int:
    if (read := vm.outside.read_of(variable)) is None:
        vm.refuse_call(contextvars.ContextVar)
    return read


@handlers.of(contextvars.ContextVar.get)
def get_variable(vm: Interpreter, variable: Any, /, *default: Any) -> Any:
    read = _variable(vm, variable)
    if (value := vm.overlay.variables.get(read, MISSING)) is MISSING:
        # Given a default, `get` ignores the variable's own default.
        value = vm.outside.access(read, "context_if_set" if default else "context")
    if value is MISSING and not default:
        raise LookupError(variable)
    return default[0] if value is MISSING else value


@handlers.of(contextvars.ContextVar.set)
def _set(vm: Interpreter, variable: Any, value: Any, /) -> Token:
    token = Token(vm.overlay.variables.get(read := _variable(vm, variable), MISSING))
    vm.overlay.variables[read] = value
    return token


@handlers.of(contextvars.ContextVar.reset)
def _reset(vm: Interpreter, variable: Any, token: Any, /) -> None:
    if type(token) is not Token:
        vm.refuse_call(contextvars.ContextVar.reset)
    vm.overlay.variables[_variable(vm, variable)] = token.old


def check_variables(vm: Interpreter) -> None:
    for read, value in vm.overlay.variables.items():
        if value is not MISSING:
            vm.refuse(f"leaves the context variable {vm.reads.values[read].name} set")


@handlers.each(*(vars(cls)[name] for cls in _LOCKS for name in ("acquire", "__enter__", "release", "__exit__")))
def _lock(method: Any, vm: Interpreter, lock: Any, /, *args: Any, **kwargs: Any) -> Any:
    taking = method.__name__ in ("acquire", "__enter__")
    if taking and (args or kwargs):  # then it matters whether another thread holds it
        vm.refuse_call(method)
    vm.overlay.locks += 1 if taking else -1
    return taking or None
