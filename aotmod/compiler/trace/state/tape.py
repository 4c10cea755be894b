"""Holds the torch calls that one run of ``forward`` made. A capture replays them, and never sees the user's code."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import Node

from ....plan.constants import is_constant
from ....plan.errors import Place
from ....runtime import interrupts
from ...torch_api import fx, symbolic
from .scalars import Scalar

Tensors = list[torch.Tensor]


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif type(value) is slice:
        yield from tensors_in((value.start, value.stop, value.step))
    elif isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def map_leaves(function: Callable[[Any], object], value: Any) -> Any:
    """Copy nested operands, with the function applied to each that is no container."""
    kind = type(value)
    if kind in (tuple, list, torch.Size):
        return kind([map_leaves(function, item) for item in value])
    if kind is dict:
        return {name: map_leaves(function, item) for name, item in value.items()}
    if kind is slice:
        return slice(*map_leaves(function, (value.start, value.stop, value.step)))
    return function(value)


class Birth(NamedTuple):
    """Describes a tensor as it was just after the entry, segment or link that made it."""

    size: tuple[int | torch.SymInt, ...]
    stride: tuple[int | torch.SymInt, ...]
    requires_grad: bool


class Marks(NamedTuple):
    """Says what an entry did to autograd's graph and to memory, for emit/colouring.py."""

    nodes: Sequence[Node] = ()  # those of its results, and of the tensors that it updates
    births: Sequence[Birth] = ()
    updates: Mapping[int, bool] = {}  # storages, and whether autograd follows the update
    is_barrier: bool = True  # no other entry may move across it
    is_backward: bool = False


class Entry(NamedTuple):
    """Records one call. The fake tensors in ``args``, ``kwargs`` and ``results`` name the tensors of a replay."""

    function: Callable[..., object]
    args: tuple[object, ...]
    kwargs: dict[str, object]
    results: Tensors
    tags: frozenset[str]  # for the nodes that it records
    place: Place
    inner: "Sequence[Tape]" = ()  # the tapes that its function replays
    marks: Marks = Marks()
    opens: object = None  # the user's callee, if a trace could follow it operator by operator

    @property
    def work(self) -> tuple[object, ...]:
        """Return what must be alike in two entries that do the same."""
        function = getattr(self.function, "work", self.function) if self.inner else self.function
        return function, self.args, self.kwargs, self.results, self.tags

    @property
    def is_setting(self) -> bool:
        return type(self.function) is Setter

    @property
    def setting(self) -> tuple[object, ...]:
        """Return a key for the setting that the entry changes."""
        return self.function, *self.args[:-1]


@dataclass(frozen=True)
class Setter:
    """Changes one of torch's settings. ``before`` is told first, so that it can note the old value."""

    getter: Callable[..., object]
    setter: Callable[..., object]
    before: Callable[..., None]

    def __call__(self, *args: object) -> None:
        self.before(self, args[:-1])
        self.setter(*args)


@dataclass
class Tape:
    entries: list[Entry] = field(default_factory=list)
    defined: set[int] = field(default_factory=set)  # the ids of its inputs and of the tensors that it makes
    free: dict[int, torch.Tensor] = field(default_factory=dict)  # the other tensors that it uses
    repeated: int = 0  # how many of its entries have been recorded again, for reads of values

    def note(self, used: Sequence[torch.Tensor], made: Sequence[torch.Tensor] = ()) -> None:
        self.free.update((id(tensor), tensor) for tensor in used if id(tensor) not in self.defined)
        self.defined.update(id(tensor) for tensor in made if id(tensor) not in self.free)


class UnknownTensor(LookupError):
    """A replay needs a tensor that is neither its input nor made by its tape. The argument is the fake tensor's id."""


class Replay:
    """Holds the tensors of one replay. As an entry's argument, the class itself stands for the running replay."""

    def __init__(self, places: list[Place], number: Callable[[object], object] = lambda symbol: symbol) -> None:
        self._number = number  # gives what to use for a symbol
        self._places = places
        self._tensors: dict[int, torch.Tensor] = {}

    def branch(self, fakes: Sequence[object], tensors: Sequence[Any], number: Any = None) -> "Replay":
        """Return a copy that also has these tensors."""
        branch = Replay(self._places, number or self._number)
        branch._tensors.update(self._tensors)
        branch.bind(fakes, tensors)
        return branch

    def bind(self, fakes: Sequence[object], tensors: Sequence[Any]) -> None:
        for fake, tensor in zip(fakes, tensors, strict=True):
            if fake is not None:
                self._tensors[id(fake)] = tensor

    def value(self, recorded: object) -> Any:
        return map_leaves(self._leaf, recorded)

    def _leaf(self, recorded: object) -> object:
        kind = type(recorded)
        if issubclass(kind, torch.Tensor):
            if id(recorded) not in self._tensors:
                raise UnknownTensor(id(recorded))
            return self._tensors[id(recorded)]
        if kind in symbolic.SYMBOLIC or kind is Scalar:
            return self._number(recorded)
        return self if recorded is Replay else recorded

    def run(self, tape: Tape, wanted: object = None) -> Any:
        """Replay a tape, and return the value of ``wanted``. A failing entry leaves its place last in ``places``."""
        for entry in tape.entries:
            interrupts.deliver()
            self._places.append(entry.place)
            args, kwargs = self.value(entry.args), self.value(entry.kwargs)
            with fx.tagging(entry.tags) if entry.tags else contextlib.nullcontext():
                result = entry.function(*args, **kwargs)
            self.bind(entry.results, list(tensors_in(result)))
            self._places.pop()
        return self.value(wanted)


def signature(numbers: dict[int, int], value: Any) -> object:
    """Return a key that is equal only for values that are replayed alike. Tensors are numbered by first use."""
    kind, describe = type(value), functools.partial(signature, numbers)
    if issubclass(kind, torch.Tensor):
        return torch.Tensor, numbers.setdefault(id(value), len(numbers))
    if kind in symbolic.SYMBOLIC:
        return kind, symbolic.expression(value)
    if is_constant(value):
        return kind, repr(value)
    if issubclass(kind, (tuple, list)):
        return kind, *map(describe, value)
    if kind is Setter:
        return value
    if kind in (dict, slice):
        return kind, describe([*value.items()] if kind is dict else [value.start, value.stop, value.step])
    return (kind, describe([value.func, value.args, value.keywords])) if kind is functools.partial else id(value)
