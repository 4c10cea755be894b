"""What belongs to the process or the thread: imports, memoised functions, context variables and locks."""

from __future__ import annotations

import contextvars
import functools
import importlib
import importlib.util
import os
import sys
import threading
import types
from typing import Any

from ...plan.constants import MISSING
from .machine import Machine, Model
from .models import Models

models = Models()

_MEMOISED: Any = type(functools.lru_cache(id))
_LOCKS = (type(threading.Lock()), type(threading.RLock()))


@models.of(importlib.import_module)
def import_module(m: Machine, name: str, package: str | None = None) -> Any:
    """An import runs for real, since it happens once in a process whoever asks first."""
    name = importlib.util.resolve_name(name, package)
    try:
        return m.outside.step(0, "import", name)
    except ImportError:
        m.reads.constant(0, "module", name)
        raise


@models.of(_MEMOISED.__call__)
def _remembered(m: Machine, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    read = m.outside.read_of(function)
    if read is None or function.cache_parameters()["maxsize"] == 0:
        m.refuse_call(function)
    if _holds_symbols(m, (*args, *kwargs.values())) and (result := m.host.recompute(read, args, kwargs)) is not MISSING:
        return result
    return m.ask_again(read, args, kwargs)


def _holds_symbols(m: Machine, value: Any) -> bool:
    return (
        any(_holds_symbols(m, item) for item in value)
        if type(value) in (tuple, *m.host.tuples)
        else m.host.is_symbol(value)
    )


models.of(_MEMOISED.__get__)(
    lambda m, function, obj, cls=None: function if obj is None else types.MethodType(function, obj)
)


@models.each(sys.exc_info, getattr(sys, "exception", sys.exc_info))
def _handled(function: Any, m: Machine) -> Any:
    if m.outer_error is not None and sys.exc_info()[1] is m.outer_error:
        m.refuse_call(function)
    return function()


_DISPATCH = functools.singledispatch(id).dispatch.__code__


def find(callee: Any) -> Model | None:
    """The choice of a ``singledispatch`` function is memoised too."""
    if type(callee) is types.FunctionType and callee.__code__ is _DISPATCH:
        return lambda m, cls: m.ask_again(m.outside.origin(callee), (cls,), {})
    return models.find(callee)


@models.each(sys.getrecursionlimit, sys.getdefaultencoding, sys.getfilesystemencoding)
@models.each(os.getpid, os.cpu_count, threading.get_ident)
def _setting(getter: Any, m: Machine) -> Any:
    return m.ask_again(m.outside.read_of(getter), (), {})  # type: ignore[arg-type]


class Token:
    """What setting a context variable gives, to reset it with."""

    def __init__(self, old: Any) -> None:
        self.old = old


def _variable(m: Machine, variable: Any) -> int:
    if (read := m.outside.read_of(variable)) is None:
        m.refuse_call(contextvars.ContextVar)
    return read


@models.of(contextvars.ContextVar.get)
def get_variable(m: Machine, variable: Any, /, *default: Any) -> Any:
    read = _variable(m, variable)
    if (value := m.overlay.variables.get(read, MISSING)) is MISSING:
        # Given a default, `get` passes over the variable's own.
        value = m.outside.step(read, "context_if_set" if default else "context")
    if value is MISSING and not default:
        raise LookupError(variable)
    return default[0] if value is MISSING else value


@models.of(contextvars.ContextVar.set)
def _set(m: Machine, variable: Any, value: Any, /) -> Token:
    token = Token(m.overlay.variables.get(read := _variable(m, variable), MISSING))
    m.overlay.variables[read] = value
    return token


@models.of(contextvars.ContextVar.reset)
def _reset(m: Machine, variable: Any, token: Any, /) -> None:
    if type(token) is not Token:
        m.refuse_call(contextvars.ContextVar.reset)
    m.overlay.variables[_variable(m, variable)] = token.old


def check_variables(m: Machine) -> None:
    for read, value in m.overlay.variables.items():
        if value is not MISSING:
            m.refuse(f"leaves the context variable {m.reads.values[read].name} set")


@models.each(*(vars(cls)[name] for cls in _LOCKS for name in ("acquire", "__enter__", "release", "__exit__")))
def _lock(method: Any, m: Machine, lock: Any, /, *args: Any, **kwargs: Any) -> Any:
    taking = method.__name__ in ("acquire", "__enter__")
    if taking and (args or kwargs):  # then it matters whether another thread holds it
        m.refuse_call(method)
    m.overlay.locks += 1 if taking else -1
    return taking or None
