"""Paths: how a value that ``forward`` read is found again, starting from the call."""

from __future__ import annotations

import importlib
import sys
import types
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .constants import MISSING, decode

FN, SELF, ARGS, KWARGS = range(4)
ROOTS = ("fn", "self", "args", "kwargs")


@dataclass
class Read:
    """One step from an earlier read, and the guard on the value found there.

    Guards: ``const`` (equals ``expect``), ``pin`` (a class, code or operator that ``expect`` describes), ``same``
    (is read number ``expect``), ``kind`` (has the built-in type ``expect``), ``tensor``, or none.
    """

    parent: int
    step: str
    arg: Any = None
    guard: str = ""
    expect: Any = None


# Each step as the Python that takes it: {0} is the parent's value and {1} the argument.
STEPS = {
    "module": "modules.get({1}, MISSING)",
    "import": "modules.get({1}) or import_module({1})",  # one that forward itself makes
    "object": "objects[{1}]",  # nothing leads to it, so its plan cannot leave this process
    "type": "type({0})",
    "vars": "{0}.__dict__",
    "field": "getattr({0}, {1})",  # of a built-in type: runs no Python
    "getattr": "getattr({0}, {1}, MISSING)",
    "slot": "slot({0}, {1})",
    "lookup": "lookup({0}, {1})",
    "item": "get({0}, {1}, MISSING)",
    "item_at": "get({0}, {1}, MISSING)",
    "has": "contains({0}, {1})",
    "has_at": "contains({0}, {1})",
    "member": "{1} in {0}",
    "index": "{0}[{1}]",
    "index_at": "{0}[{1}]",
    "len": "len({0})",
    "bool": "bool({0})",
    "keys": "tuple({0})",
    "contents": "contents({0})",
    "cell": "cell({0})",
    "call": "{0}()",
    "context": "context({0})",
    "call_with": "{0}({1})",
    "id": "id({0})",
    "plain": "is_plain_tensor({0})",
    "rules": "operator_rules({0})[1]",
    "itself": "{0}",
    "nothing": "None",
}


def keyed_by_read(step: str) -> bool:
    """Whether the step's argument is the number of another read, as in ``cache[self.layer_idx]``."""
    return step.endswith("_at")


def lookup(cls: type, name: str) -> Any:
    """A class attribute as it is stored, with no descriptor run."""
    for base in cls.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return MISSING


def slot(obj: Any, name: str) -> Any:
    try:
        return object.__getattribute__(obj, name)
    except AttributeError:
        return MISSING


def slot_names(cls: type) -> list[str]:
    members = (item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return [name for name, member in members if type(member) is types.MemberDescriptorType]


def raw_state(obj: Any) -> dict[str, Any]:
    """An object's slots and its ``__dict__``, read with none of its code."""
    state = {name: slot(obj, name) for name in slot_names(type(obj))}
    entries = slot(obj, "__dict__")
    return {name: value for name, value in state.items() if value is not MISSING} | (
        {} if entries is MISSING else dict.copy(entries)
    )


def cell(closure_cell: Any) -> Any:
    try:
        return closure_cell.cell_contents
    except ValueError:
        return MISSING


def context(variable: Any) -> Any:
    try:
        return variable.get()
    except LookupError:
        return MISSING


def builtin_base(cls: type) -> Any:
    """The nearest base class that is written in C: it says how instances store their contents."""
    return next(base for base in cls.__mro__ if not is_python_class(base))


def is_python_class(cls: type) -> bool:
    heap, immutable = 1 << 9, 1 << 8
    native = type(cls.__dict__.get("__new__")) is type(len)
    return bool(cls.__flags__ & heap) and not cls.__flags__ & immutable and not native


def contents(container: Any) -> tuple[Any, ...]:
    """The elements of a container, or a mapping's keys and values in turn, with no override run."""
    base = builtin_base(type(container))
    if hasattr(base, "items"):
        return tuple(part for pair in base.items(container) for part in pair)
    items = tuple(base.__iter__(container))
    # The order of a set of strings differs from one process to the next.
    return tuple(sorted(items)) if base is set and all(type(item) is str for item in items) else items


HELPERS = {
    "MISSING": MISSING,
    "modules": sys.modules,
    "import_module": importlib.import_module,
    "get": dict.get,
    "contains": dict.__contains__,
    **{helper.__name__: helper for helper in (lookup, slot, cell, context, contents)},
}

_NAMED = ("module", "import", "object")
_MODULE_STORES = ("_parameters", "_buffers", "_modules")


def label(reads: Sequence[Read], index: int) -> str:
    """The path as a user would write it: ``self.q.weight``, ``args[0]``."""
    read = reads[index]
    if read.step in ROOTS:
        return read.step
    if read.step in _NAMED:
        return str(read.arg)
    parent = reads[read.parent]
    key = label(reads, read.arg) if keyed_by_read(read.step) else repr(decode(read.arg))
    if read.step == "item" and isinstance(read.arg, str):
        if parent.step == "vars":
            return f"{label(reads, parent.parent)}.{read.arg}"
        if parent.step == "field" and parent.arg == "__globals__":
            return f"global {read.arg}"
        if parent.step == "item" and parent.arg in _MODULE_STORES and reads[parent.parent].step == "vars":
            return f"{label(reads, reads[parent.parent].parent)}.{read.arg}"
    base = label(reads, read.parent)
    if read.step in ("field", "getattr", "slot", "lookup"):
        return f"{base}.{read.arg}"
    if read.step.startswith(("item", "index")):
        return f"{base}[{key}]"
    return f"({key} in {base})" if read.step in ("has", "has_at", "member") else f"{read.step}({base})"


def root(reads: Sequence[Read], index: int) -> str:
    """Where a path starts: at one of ``ROOTS``, or ``outside`` if it passes through a class or a function."""
    read = reads[index]
    while read.step not in ROOTS:
        if read.step in (*_NAMED, "type", "cell") or read.arg == "__globals__":
            return "outside"
        read = reads[read.parent]
    return read.step
