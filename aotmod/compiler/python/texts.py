"""Defers strings that hold symbols or tensors. Each call formats them again, unless the code looks into them."""

from typing import Any

from ...plan.constants import MISSING, is_constant
from ...runtime.call import output
from .host import Host
from .overlay import Overlay

GIVEN = "given"


class Text:
    """Represents a string as a key of ``output.MAKERS`` and its ``args``, as they were when the code formatted them.

    A string among the call's arguments is a ``Text`` too, so that it needs no guard if it is only passed on. Its maker
    is ``GIVEN``, and its only argument is its read.
    """

    def __init__(self, host: Host, maker: str, *args: Any) -> None:
        self.host, self.maker, self.args = host, maker, args

    def made(self, leaf: Any) -> Any:
        """Format the string, with ``leaf`` applied to each symbol and each proxy."""
        if self.maker == GIVEN:
            return leaf(self)
        return output.text(self.maker, *_mapped(self.args, self.host, leaf))

    def __str__(self) -> str:
        return self.host.specialise(self)

    def __repr__(self) -> str:
        return repr(str(self))

    def __bool__(self) -> bool:
        return bool(str(self))

    def __eq__(self, other: object) -> bool:
        return str(self) == other

    def __hash__(self) -> int:
        return hash(str(self))


def resolved(value: Any) -> Any:
    """Return a ``Text`` as a real ``str``, which specialises it, and any other value as it is."""
    return str(value) if type(value) is Text else value


def _mapped(value: Any, host: Host, leaf: Any) -> Any:
    if type(value) is Text:
        return value.made(leaf)
    if type(value) is dict:
        return {key: _mapped(item, host, leaf) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        return type(value)([_mapped(item, host, leaf) for item in value])
    return leaf(value) if host.is_symbol(value) or host.is_proxy(value) else value


def is_plain(overlay: Overlay, value: Any, found: list[Any], depth: int = 8) -> bool:
    """Tell whether the value holds only constants, symbols and proxies. Append the last two to ``found``."""
    host, kind = overlay.outside.host, type(value)
    if host.is_symbol(host.printable(value)) or host.is_proxy(value):
        found.append(value)
        return True
    if is_constant(value) or not depth or not (kind in (tuple, list, dict) or kind in host.tuples):
        return is_constant(value)
    items = overlay.current(value)
    if kind is dict and not is_constant(tuple(items)):
        return False
    return all(is_plain(overlay, item, found, depth - 1) for item in (items.values() if kind is dict else items))


def snapshot(overlay: Overlay, value: Any) -> Any:
    """Return a copy of a plain value, which nothing that the code does later can change."""
    host, kind = overlay.outside.host, type(value)
    if host.is_proxy(value):
        return Text(host, "shown", *host.snapshot(value))
    if kind is dict:
        return {key: snapshot(overlay, item) for key, item in overlay.current(value).items()}
    return (
        kind(snapshot(overlay, item) for item in overlay.current(value))
        if kind in (tuple, list)
        else host.printable(value)
    )


def lazily(overlay: Overlay, maker: str, *args: Any) -> Any:
    """Return a ``Text``, or MISSING if the arguments are all constant or one has formatting code of its own."""
    found: list[Any] = []
    if not is_plain(overlay, args, found) or not found:
        return MISSING
    host = overlay.outside.host
    text = Text(host, maker, *snapshot(overlay, args))
    text.made(host.example)  # raises the error that eager would
    overlay.has_texts = True
    return text
