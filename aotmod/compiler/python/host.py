"""The interface through which the interpreter's owner substitutes its own values and takes over calls."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...plan.constants import MISSING


class Host:
    """By default, a host changes nothing. ``trace/tensor_host.py`` has the one that knows tensors.

    Here a *symbol* replaces a number or a string. A *proxy* replaces an object whose native methods the host handles.
    """

    libraries: tuple[str, ...] = ()
    tuples: tuple[type, ...] = ()  # native subclasses of tuple that hold only numbers, such as `torch.Size`
    own_fields: frozenset[str] = frozenset()  # instance attributes that no class will ever shadow with a property
    hooks: tuple[str, ...] = ()  # those of `own_fields` that are dicts of functions, keyed by serial number

    def wrap(self, read: int) -> Any:
        """Guard a read's value and return what the code gets in its place, or return NotImplemented."""
        return NotImplemented

    def class_of(self, value: object) -> type:
        return type(value)

    def handler(self, callee: object) -> Callable[..., Any] | None:
        """Return the host's handler for a callee. It takes the interpreter, then the callee's arguments."""
        return None

    def claims(self, method: object) -> bool:
        """Tell whether the host has a handler for this bound method itself, not for its ``__func__``."""
        return False

    def take_over(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the result of a call of a Python function without running it, or MISSING to have it run."""
        return MISSING

    def iterations(self, iterable: object, can_break: bool) -> Iterator[Any] | None:
        """Return the iterator that a ``for`` statement gets instead, if its body need not run for every item."""
        return None

    def comprehension(self, iterable: object) -> Iterator[Any] | None:
        """Do the same for any other iteration, such as a comprehension's."""
        return None

    def collect(self, items: list[Any], item: object) -> None:
        """Append to the list that a comprehension or a display is making."""
        items.append(item)

    def begin_round(self, is_while: bool) -> None:
        """Note that the innermost frame, which is no generator, is at the head of a loop."""

    def before_use(self, container: object) -> None:
        """Note that native code is about to look into the container."""

    def recompute(self, read: int, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Return a memoised function's result without specialising the symbols that it is given, or MISSING."""
        return MISSING

    def repair(self, args: Sequence[Any]) -> str:
        """Return the advice for a user who has passed these arguments to an unknown native function."""
        return ""

    def is_instance(self, value: Any, cls: Any) -> bool | None:
        return None

    def before_read(self, read: int) -> None:
        """Refuse the read here, if the code must not make it."""

    def makes_attributes(self, obj: object) -> bool:
        """Tell whether the object makes and keeps each attribute on first use, as ``torch.ops`` does."""
        return False

    def is_symbol(self, value: object) -> bool:
        return False

    def hint(self, number: Any) -> Any:
        """Return a symbol's value in this call, with no guard."""
        return number

    def specialise(self, number: Any) -> Any:
        """Guard a symbol to its present value and return that. In a tuple, specialise each symbol."""
        return number

    def source(self, number: Any) -> int | None:
        """Return the read that a symbol came from, if it is unchanged since."""
        return None

    def note_key(self, key: int) -> None:
        """Note that a plain int has indexed a container from outside."""

    def is_proxy(self, value: object) -> bool:
        return False

    def before_telling_apart(self, left: object, right: object) -> None:
        """Hear that ``is`` is about to be false for two objects, either of which may only stand for eager's."""

    def printable(self, value: object) -> object:
        """Return a symbol that formats as the value would, if there is one, or else the value."""
        return value

    def example(self, wrapped: Any) -> Any:
        """Return a real object that resembles a symbol or a proxy, with no guard."""
        return wrapped

    def snapshot(self, proxy: Any) -> tuple[Any, Any]:
        """Return a copy of the proxy's present value, and the label that it prints with."""
        raise NotImplementedError

    def attributes(self, proxy: Any) -> dict[str, Any]:
        """Return the ``__dict__`` of a proxy that was made in the run."""
        raise NotImplementedError

    def field(self, proxy: Any, name: str, *value: Any) -> Any:
        """Get a proxy's native attribute, or set it if a value is given."""
        raise NotImplementedError
