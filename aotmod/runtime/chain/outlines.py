"""Checks that a foreign call's result is of the form that it was traced with."""

import sys
from typing import Any


def outline(value: Any) -> object:
    """Return all that a trace may learn of a result without reading its numbers."""
    kind = type(value)
    if kind in (tuple, list):
        return kind.__name__, *map(outline, value)
    if kind is getattr(sys.modules.get("numpy"), "ndarray", None):
        return value.dtype.str, value.shape, value.strides
    return value if kind in (bool, str) else (kind.__name__,)


def parts(value: object) -> list[object]:
    """Flatten the tuples and lists of a result."""
    return [part for item in value for part in parts(item)] if type(value) in (tuple, list) else [value]  # type: ignore[attr-defined]


def outlined(value: object, expected: object) -> list[object]:
    if outline(value) != expected:
        raise ValueError("a result has another form than it was traced with")
    return parts(value)
