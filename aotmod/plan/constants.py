"""Encodes immutable values as JSON. Two values share an encoding only if they have the same type and bits."""

import hashlib
import importlib
import json
import struct
from typing import Any


class _Marker:
    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


MISSING: Any = _Marker("MISSING")  # what a read finds where there is nothing
CONCEALED = "concealed"  # the tag that replaces a user's string in a stored plan; see store/concealing.py

_SINGLETONS = {"missing": MISSING, "ellipsis": ..., "not_implemented": NotImplemented}


class NotConstant(Exception):
    """The value is mutable, or of a type that has no encoding."""


def encode(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if value is MISSING:
        return ["missing"]
    if kind is float:
        return ["float", struct.pack(">d", value).hex()]
    if kind is tuple:
        return ["tuple", *map(encode, value)]
    if kind is bytes:
        return ["bytes", value.hex()]
    if kind is complex:
        return ["complex", encode(value.real), encode(value.imag)]
    if kind is frozenset:
        return ["frozenset", *sorted(map(encode, value), key=repr)]
    if kind in (slice, range):
        return [kind.__name__, encode(value.start), encode(value.stop), encode(value.step)]
    if kind.__module__ == "torch":
        if kind.__name__ in ("dtype", "layout", "memory_format"):
            return ["torch", str(value).removeprefix("torch.")]
        if kind.__name__ == "device":
            return ["device", str(value)]
        if kind.__name__ == "Size":
            return ["size", *map(encode, value)]
    if kind.__module__ == "numpy" and any(base.__name__ == "generic" for base in kind.__mro__):
        return ["numpy", value.dtype.str, encode(value.tobytes())]
    for name, singleton in _SINGLETONS.items():
        if value is singleton:
            return [name]
    raise NotConstant(kind)


def decode(data: Any) -> Any:
    if not isinstance(data, list):
        return data
    tag, *parts = data[0], *map(decode, data[1:])
    if tag in _SINGLETONS:
        return _SINGLETONS[tag]
    return {
        "float": lambda bits: struct.unpack(">d", bytes.fromhex(bits))[0],
        "tuple": lambda *items: items,
        "bytes": bytes.fromhex,
        CONCEALED: lambda *_: _Marker("<a text>"),
        "complex": complex,
        "frozenset": lambda *items: frozenset(items),
        "slice": slice,
        "range": range,
        "torch": lambda name: getattr(importlib.import_module("torch"), name),
        "device": lambda name: importlib.import_module("torch").device(name),
        "size": lambda *sizes: importlib.import_module("torch").Size(sizes),
        "numpy": lambda dtype, raw: importlib.import_module("numpy").frombuffer(raw, dtype)[0],
    }[tag](*parts)  # type: ignore[operator]


def is_constant(value: object) -> bool:
    try:
        encode(value)
    except NotConstant:
        return False
    return True


def differs(value: object, encoded: object) -> bool:
    """Compare by type and bits: 1, 1.0 and True differ, and so do 0.0 and -0.0."""
    try:
        return repr(encode(value)) != repr(encoded)
    except NotConstant:
        return True


def digest(*data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:32]
