"""Describes a class, a function's code or an operator, so that another process can recognise it."""

import enum
import functools
import inspect
import re
import types
from typing import Any

from ...plan.constants import digest, encode, is_constant
from ...plan.paths import label
from ...plan.plans import Plan
from .. import torch_api


@functools.lru_cache(maxsize=4096)
def code_digest(code: types.CodeType) -> str:
    """Hash what the code does, not where it lives: a moved file still matches, and any edit does not."""
    constants = list(map(_constant_to_json, code.co_consts))
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    return digest(code.co_code.hex(), getattr(code, "co_exceptiontable", b"").hex(), constants, names, counts)[:16]


def _constant_to_json(value: object) -> object:
    if isinstance(value, types.CodeType):
        return code_digest(value)
    return encode(value) if is_constant(value) else repr(value)


def qualified_name(value: object) -> str:
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None) or type(value).__qualname__
    return f"{getattr(value, '__module__', None) or type(value).__module__}.{name}"


def definition(function: Any) -> tuple[str, int]:
    """Return the file and line that define a function or a class."""
    if isinstance(function, type):
        methods = (value for value in vars(function).values() if type(value) is types.FunctionType)
        return min(map(definition, methods), default=(qualified_name(function), 1))
    function = inspect.unwrap(getattr(function, "func", function))
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else (qualified_name(function), 1)


def why_unsaveable(plan: Plan) -> str:
    """Say what ties a plan to this process and how to repair that, or return "" if nothing does."""
    for value in plan.objects:
        file, line = definition(value)
        return (
            f"it uses {qualified_name(value)} ({file}:{line}), which another process could not find. "
            "Define it at the top level of a module."
        )
    for read in plan.reads:
        if read.accessor == "id":
            return f"it depends on the id of {label(plan.reads, read.parent)}. Use a name or an index in its place."
    return ""


def describe(value: Any) -> str:
    kind = type(value)
    if issubclass(kind, type):
        return f"class {qualified_name(value)} {digest([qualified_name(base) for base in value.__mro__])[:8]}"
    if kind is types.CodeType:
        return f"code {value.co_name} {code_digest(value)}"
    if kind is types.FunctionType:
        value = torch_api.unpatched(value) or value
        return f"function {value.__globals__.get('__name__')}.{value.__qualname__} {code_digest(value.__code__)}"
    if issubclass(kind, types.ModuleType):
        return f"module {value.__name__}"
    if issubclass(kind, torch_api.OPERATOR_TYPES):
        return f"operator {torch_api.operator_rules(value)[0]}"
    if issubclass(kind, enum.Enum):
        return f"{qualified_name(kind)}.{value.name} {value.value if is_constant(value.value) else ''!r}"
    if kind is re.Pattern:
        return f"pattern {value.pattern!r} {value.flags}"
    if callable(value) and hasattr(value, "__name__") and kind.__module__ != "typing":
        return f"{kind.__name__} {qualified_name(value)}"
    return f"{qualified_name(kind)} {value!r}" if is_value_like(kind) else qualified_name(kind)


def is_value_like(kind: type) -> bool:
    """Tell whether instances are immutable and their repr tells them apart."""
    if kind.__module__ in ("typing", "typing_extensions", "numpy.dtypes", "decimal", "fractions"):
        return True
    if issubclass(kind, (str, int, float)) or hasattr(kind, "__members__") and kind.__module__.startswith("torch"):
        return True
    return kind in (types.GenericAlias, types.UnionType) or kind.__name__ in ("finfo", "iinfo", "version_info")
