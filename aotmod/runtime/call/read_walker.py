"""Follows a plan's reads on real objects and checks their guards, without generating source."""

import collections
import functools
import importlib
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from ...plan import paths
from ...plan.constants import MISSING, decode, differs
from ...plan.paths import Read
from .. import torch_api
from .describe import describe

# The built-in types that a "kind" guard can name.
KINDS: dict[str, type] = {
    str(kind.__name__).replace("ReferenceType", "weakref"): kind
    for kind in (
        *(int, float, str, tuple, list, dict, set, frozenset, object, slice, property, staticmethod, classmethod),
        *(collections.OrderedDict, collections.defaultdict, collections.deque, functools.partial, weakref.ref),
        *(types.FunctionType, types.MethodType, types.SimpleNamespace, types.MappingProxyType),
    )
}
LASTING = ("const", "pin")  # an object that has passed one of these guards always will
ACCESSOR_HELPERS = {
    "MISSING": MISSING,
    "modules": sys.modules,
    "import_module": importlib.import_module,
    "partial": functools.partial,
    "own_attribute": object.__getattribute__,
    "get": dict.get,
    **{name: getattr(paths, name) for name in ("lookup", "slot", "cell", "context", "contents", "source_digest")},
    "is_plain_tensor": torch_api.is_plain_tensor,
    "autograd_role": torch_api.autograd_role,
    "operator_rules": torch_api.operator_rules,
}


@functools.cache
def accessor_function(accessor: str) -> Callable[..., Any]:
    """Compile an accessor to a function of the parent's value, the argument and the plan's objects."""
    source = paths.ACCESSORS[accessor].source.format("parent", "arg")
    return eval(f"lambda parent, arg, objects: {source}", dict(ACCESSOR_HELPERS))


def passes(read: Read, value: object) -> bool:
    """Check any guard but "same". ``GuardWriter`` in guard_source.py writes the same checks as source."""
    guard, expect = read.guard, read.expect
    if guard == "const" and type(expect) is list:
        return expect == ["missing"] if value is MISSING else not differs(value, expect)
    if guard == "const":
        return type(value) is type(expect) and value == expect
    if guard == "kind":
        return type(value) is KINDS[expect]
    if guard == "pin":
        return describe(value) == expect
    if guard == "tensor":
        return isinstance(value, torch.Tensor) and not value.is_nested
    if guard in ("present", ""):
        return not guard or value is not MISSING
    raise ValueError(f"unknown kind of guard {guard!r}")


class ReadWalker(dict[int, Any]):
    """Maps the number of each read to its value, which is found at its first use. A read that leads nowhere raises."""

    def __init__(self, reads: Sequence[Read], roots: Iterable[object], objects: Sequence[object] = ()) -> None:
        super().__init__(enumerate(roots))
        self._reads, self._objects = reads, objects

    def __missing__(self, index: int) -> object:
        read = self._reads[index]
        accessor, key = read.accessor, read.arg
        if key is not None and type(key) is not str:
            key = self[key] if accessor in paths.KEYED_BY_READ else decode(key)
        value = self[index] = accessor_function(accessor)(self[read.parent], key, self._objects)
        return value

    def first_failure(self, indices: Iterable[int], passed: dict[int, object]) -> int | None:
        """Return the first read whose guard fails. ``passed`` remembers the values that have passed a lasting guard."""
        reads, follow = self._reads, self.__missing__
        for index in indices:
            value = self[index] if index in self else follow(index)  # a direct call is quicker than one through dict
            if passed.get(index, passed) is value or not (read := reads[index]).guard:
                continue
            if not (value is self[read.expect] if read.guard == "same" else passes(read, value)):
                return index
            if read.guard in LASTING:
                passed[index] = value
        return None
