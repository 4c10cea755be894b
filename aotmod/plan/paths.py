"""Defines access paths: how a value that ``forward`` read is found again, starting from the call."""

import functools
import inspect
import sys
import types
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from .constants import MISSING, decode, digest

FN, SELF, ARGS, KWARGS = range(4)
ROOTS = ("fn", "self", "args", "kwargs")


class Call(NamedTuple):
    """Holds one call of compiled code. Every path starts at a field of it. ``owner`` is the module, or None."""

    fn: Any
    owner: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def callee(self) -> Any:
        """Return the layer or function whose variants the call tries first."""
        return self.fn if self.owner is None else self.owner

    def run_eagerly(self) -> Any:
        if self.owner is None:
            return self.fn(*self.args, **self.kwargs)
        return self.fn(self.owner, *self.args, **self.kwargs)


@dataclass
class Read:
    """Applies one of ``ACCESSORS`` to the value of an earlier read, and guards the value that it finds.

    ``guard`` is "const" (equals the encoded ``expect``), "pin" (a class, code or operator that ``expect`` describes),
    "same" (is the value of read number ``expect``), "kind" (has the built-in type ``expect``), "tensor", "present" (is
    not MISSING), or "" for no guard. ``expect`` is stored as JSON.

    Try a new accessor under "const" first, or ``Plan.conditions`` for a range. A new kind, set with ``Reads.guard``,
    needs a new ``FORMAT_VERSION`` and all of the following. The first two raise for a kind that they do not know.

    - ``GuardWriter._failure`` in runtime/call/guard_source.py writes the check into the generated call.
    - ``passes`` in runtime/call/read_walker.py makes the same check with no generated source.
    - ``Follower.holds`` in compiler/python/following.py makes it on a parent's proxies, in regional tracing.
    - runtime/call/guard_cache.py skips the check while the value has the same address and type. ``stable_reads`` must
      leave the read out if its answer can change in place, and ``cache`` must keep the value alive if it is immutable.
    - ``_is_compared`` in runtime/call/inline_cache.py says whether the inline cache covers it on an argument.
    - ``distinct`` in compiler/trace/emit/guards.py groups the reads whose guards would admit one and the same object.
    - ``_guards`` in plan/wording.py and ``_of_read`` in dispatch/fallbacks.py put it into words for ``explain``.
    - store/concealing.py hides ``expect`` in stored plans, if it can hold a user's string.
    """

    parent: int
    accessor: str
    arg: Any = None
    guard: str = ""
    expect: Any = None
    name: str = ""  # what the user's code calls the value, if its path does not say: a captured variable, or a default


class Accessor(NamedTuple):
    """In ``source`` and ``label``, {0} is the parent, {1} the argument as Python, and {2} the argument as a name."""

    source: str  # it may name the ACCESSOR_HELPERS in runtime/call/read_walker.py
    label: str = ""  # as a user would write it, if that is not the source
    native: str = ""  # the `Kind` in runtime/native/guard_cache.h that applies it without running Python


# Stored plans name these. To change or remove one, convert it in store/migration.py.
ACCESSORS = {
    "module": Accessor("modules.get({1}, MISSING)", "{2}", "module"),
    "import": Accessor("modules.get({1}) or import_module({1})", "{2}", "module"),  # an import inside forward
    "object": Accessor("objects[{1}]", "object {1}"),  # no path leads to it, so its plan cannot be stored
    "type": Accessor("type({0})", native="type"),
    "vars": Accessor("{0}.__dict__", "vars({0})", "vars"),
    "state": Accessor("own_attribute({0}, '__dict__')", "vars({0})", "vars"),  # bypasses __getattribute__
    "field": Accessor("getattr({0}, {1})", "{0}.{2}", "field"),  # a stored attribute: runs no Python
    "getattr": Accessor("getattr({0}, {1}, MISSING)", "{0}.{2}"),
    "slot": Accessor("slot({0}, {1})", "{0}.{2}"),
    "declared": Accessor("slot({0}, {1})", "{0}.{2}", "declared"),  # named in __slots__, so it is stored
    "lookup": Accessor("lookup({0}, {1})", "{0}.{2}", "lookup"),
    "item": Accessor("get({0}, {1}, MISSING)", "{0}[{1}]", "item"),
    "item_at": Accessor("get({0}, {1}, MISSING)", "{0}[{1}]"),
    "member": Accessor("{1} in {0}", "({1} in {0})"),
    "member_at": Accessor("{1} in {0}", "({1} in {0})"),
    "index": Accessor("{0}[{1}]", native="index"),
    "index_at": Accessor("{0}[{1}]"),
    "len": Accessor("len({0})", native="len"),
    "bool": Accessor("bool({0})"),
    "keys": Accessor("tuple({0})", "keys({0})", "keys"),
    "contents": Accessor("contents({0})"),
    "cell": Accessor("cell({0})", native="cell"),
    "context": Accessor("context({0})", "{0}.get()"),
    "context_if_set": Accessor("{0}.get(MISSING)", "{0}.get()"),
    "call": Accessor("{0}()"),
    "call_with": Accessor("{0}({1})"),
    "bind": Accessor("partial({0}, {1})"),
    "bind_at": Accessor("partial({0}, {1})"),
    "bind_named": Accessor("partial({0}, **dict({1}))"),
    "is_at": Accessor("{0} is {1}", "({0} is {1})"),
    "covers_at": Accessor("issubclass({1}, {0})"),
    "source": Accessor("source_digest({1})", "source({2})"),
    "id": Accessor("id({0})"),
    "plain": Accessor("is_plain_tensor({0})"),
    "autograd": Accessor("autograd_role({0})", "autograd({0})"),
    "rules": Accessor("operator_rules({0})[1]", "rules({0})"),
    "plus": Accessor("{0} + {1}"),  # a key that the code computes from an int
    "itself": Accessor("{0}"),
}
# The argument of these is the number of another read, as in `cache[self.layer_idx]`.
KEYED_BY_READ = {name for name in ACCESSORS if name.endswith("_at")}


def lookup(cls: type, name: str) -> Any:
    """Return a class attribute as it is stored, without running a descriptor."""
    for base in cls.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return MISSING


def slot(obj: object, name: str) -> Any:
    try:
        return object.__getattribute__(obj, name)
    except AttributeError:
        return MISSING


def slot_names(cls: type) -> list[str]:
    members = (item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return [name for name, member in members if type(member) is types.MemberDescriptorType]


def raw_state(obj: object) -> dict[str, Any]:
    """Return an object's slots and ``__dict__`` entries, without running any of its code."""
    slots = {name: value for name in slot_names(type(obj)) if (value := slot(obj, name)) is not MISSING}
    entries = slot(obj, "__dict__")
    return slots if entries is MISSING else slots | dict.copy(entries)


def cell(closure_cell: types.CellType) -> Any:
    try:
        return closure_cell.cell_contents
    except ValueError:
        return MISSING


def context(variable: ContextVar[object]) -> object:
    try:
        return variable.get()
    except LookupError:
        return MISSING


def builtin_base(cls: type) -> Any:
    """Return the nearest base class that is written in C, which decides how instances store their contents."""
    for base in cls.__mro__:
        if not is_python_class(base):
            break
    return base


def is_python_class(cls: type) -> bool:
    heap, immutable = 1 << 9, 1 << 8  # Py_TPFLAGS_HEAPTYPE, Py_TPFLAGS_IMMUTABLETYPE
    return cls.__flags__ & (heap | immutable) == heap and type(cls.__dict__.get("__new__")) is not type(len)


def contents(container: object) -> tuple[Any, ...]:
    """Return a container's elements, or a mapping's keys and values alternately, without running an override."""
    base = builtin_base(type(container))
    if hasattr(base, "items"):
        return tuple(part for pair in base.items(container) for part in pair)
    items = tuple(base.__iter__(container))
    # The order of a set of strings differs from one process to the next.
    return tuple(sorted(items)) if base is set and all(type(item) is str for item in items) else items


@functools.cache
def source_digest(module: str) -> str:
    return digest(inspect.getsource(sys.modules[module]))


_NAMED = ("module", "import", "object", "source")  # the accessors that ignore their parent
MODULE_STORES = ("_parameters", "_buffers", "_modules")


def label(reads: Sequence[Read], index: int) -> str:
    """Return a read's path as a user would write it: ``self.q.weight``, ``args[0]``."""
    read = reads[index]
    if read.name or read.accessor in ROOTS:
        return read.name or read.accessor
    parent = reads[read.parent]
    if read.accessor == "cell" and parent.name:
        return parent.name
    if read.accessor == "item" and isinstance(read.arg, str):
        if is_attribute(reads, index):
            return f"{label(reads, parent.parent)}.{read.arg}"
        if parent.accessor == "field" and parent.arg == "__globals__":
            return f"global {read.arg}"
        if parent.arg in MODULE_STORES and is_attribute(reads, read.parent):
            return f"{label(reads, reads[parent.parent].parent)}.{read.arg}"
    key = label(reads, read.arg) if read.accessor in KEYED_BY_READ else repr(decode(read.arg))
    accessor = ACCESSORS[read.accessor]
    start = "" if read.accessor in _NAMED else label(reads, read.parent)
    return (accessor.label or accessor.source).format(start, key, read.arg)


def is_attribute(reads: Sequence[Read], index: int) -> bool:
    """Tell whether a read takes an entry of some object's ``__dict__``."""
    return reads[index].accessor == "item" and reads[reads[index].parent].accessor in ("vars", "state")


def root(reads: Sequence[Read], index: int) -> str:
    """Return where a path starts: one of ``ROOTS``, or "outside" if it goes through a class, a closure or a global."""
    read = reads[index]
    while read.accessor not in ROOTS:
        if read.accessor in (*_NAMED, "type", "cell") or read.arg == "__globals__":
            return "outside"
        read = reads[read.parent]
    return read.accessor
