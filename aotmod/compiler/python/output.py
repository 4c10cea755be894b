"""Formatting, printing, logging and warnings. What the code says is replayed, in order, once the kernels have run."""

from __future__ import annotations

import builtins
import logging
import re
import sys
import warnings
from typing import Any

from ...plan.constants import MISSING
from . import protocols, pure, texts
from .machine import Machine
from .models import Models

models = Models()

_warned: dict[Any, Any] = {}


@models.of(str.__mod__)
def _interpolate(m: Machine, template: Any, values: Any, /) -> Any:
    text = texts.lazily(m.overlay, "mod", template, values)
    return pure.call(str.__mod__, m, template, values) if text is MISSING else text


@models.of(str.format)
def _fill(m: Machine, template: Any, /, *args: Any, **kwargs: Any) -> Any:
    text = texts.lazily(m.overlay, "template", template, args, kwargs)
    return pure.call(str.format, m, template, *args, **kwargs) if text is MISSING else text


@models.of(str.join)
def join(m: Machine, separator: Any, parts: Any, /) -> Any:
    parts = tuple(protocols.iterate(m, parts))
    text = texts.lazily(m.overlay, "join", separator, parts)
    return pure.call(str.join, m, separator, parts) if text is MISSING else text


def say(m: Machine, where: Any, owner: Any, name: str, args: Any, kwargs: Any) -> None:
    m.overlay.writes += 1
    m.overlay.said.append((where, owner, name, args, kwargs))


def _shown(m: Machine, value: Any) -> Any:
    return texts.snapshot(m.overlay, value) if texts.is_plain(m.overlay, value, []) else m.call(str, value)


def _check_unchanged(m: Machine, obj: Any, callee: Any) -> None:
    """A replay would find it as it was before the call."""
    if (shadow := m.overlay.shadow(vars(obj))) and shadow.written:
        m.refuse_call(callee)


@models.of(print)
def _print(m: Machine, /, *args: Any, **options: Any) -> None:
    _check_unchanged(m, sys, print)
    file = options.pop("file", None)
    if file is not None and m.outside.read_of(file) is None:
        m.refuse_call(print)
    named = (("file", file), *((name, m.host.fix(value)) for name, value in options.items()))
    say(m, m.course.caller(), builtins, "print", tuple(_shown(m, arg) for arg in args), named)


@models.of(logging.getLogger)
def _logger(m: Machine, name: Any = None) -> Any:
    """Like an import, it happens once in a process, whoever asks first."""
    return m.ask_again(m.reads.by_name(logging.getLogger), [name], {})  # type: ignore[arg-type]


@models.of(logging.Logger.isEnabledFor)
def _is_enabled(m: Machine, logger: Any, level: Any) -> Any:
    if (read := m.outside.read_of(logger)) is None:
        m.refuse_call(logging.Logger)
    _check_unchanged(m, logger, logging.Logger.isEnabledFor)
    return m.ask_again(m.reads.by_name(logging.Logger.isEnabledFor), [m.reads.values[read], level], {})  # type: ignore[arg-type]


@models.of(logging.Logger._log)
def _log(m: Machine, logger: Any, level: Any, msg: Any, args: Any, stacklevel: Any = 1, **options: Any) -> None:
    if options.keys() - {"extra"} or not texts.is_plain(m.overlay, options, []) or m.outside.read_of(logger) is None:
        m.refuse_call(logging.Logger.log)
    message, is_plain = _shown(m, msg), texts.is_plain(m.overlay, args, [])
    if not is_plain and re.search("%[ra(]", str(message)):
        m.refuse("logs an object by its repr", "Format it first.")
    given = logger, level, message, *(_shown(m, arg) for arg in args)
    named = tuple(texts.snapshot(m.overlay, options).items())
    say(m, m.course.caller(m.host.fix(stacklevel)), logging.Logger, "log", given, named)


@models.of(warnings.warn)
def _warn(m: Machine, message: Any, category: Any = None, stacklevel: Any = 1, *_: Any, **__: Any) -> None:
    """One of a library's own is given while tracing, as those inside its operators are."""
    category = m.class_of(message) if issubclass(m.class_of(message), Warning) else category or UserWarning
    text = m.call(str, message)
    if m.course.is_users(m.course.frame()):
        return say(m, m.course.caller(m.host.fix(stacklevel)), warnings, "warn", (text, category), ())
    try:
        warnings.warn_explicit(m.host.fix(text), category, *m.course.place(), registry=_warned)
    except Warning as error:
        m.course.end(error)
