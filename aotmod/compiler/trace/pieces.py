"""A call in pieces: the calls of children that were traced apart, the reads of values, and the stretches between."""

from __future__ import annotations

import sys
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ...plan.model import Computation
from ...runtime.torch_api import storage_id, version
from ..python.course import Place
from ..torch_api import fakes
from .tape import Entry, Tape, Tensors, tensors_in


class Linked(NamedTuple):
    """A link that is still in terms of fakes. ``operands`` and ``results`` are those and numbers."""

    operation: str
    operands: list[Any]
    results: list[Any]
    source: str = ""
    place: Place | None = None


@dataclass
class Stretch:
    entries: list[Entry]
    settings: list[Entry]  # the changes that are in force where it starts
    updated: dict[int, bool] = field(default_factory=dict)  # storages, and whether autograd follows the update
    spent: set[int] = field(default_factory=set)  # the ids of its tensors that no backward can pass any more

    def flow(self) -> Tape:
        """Which tensors it makes, and which others it uses."""
        flow = Tape()
        for entry in self.entries:
            flow.note(list(tensors_in((entry.args, entry.kwargs))))
            for inner in entry.inner:
                flow.note(list(inner.free.values()))
                flow.defined |= inner.defined - flow.free.keys()
            flow.note((), entry.results)
        return flow


class Birth(NamedTuple):
    """A tensor as the piece that made it left it."""

    size: tuple[Any, ...]
    stride: tuple[Any, ...]
    requires_grad: bool


class Pieces:
    def __init__(self) -> None:
        self.list: list[Linked | Stretch] = []
        self.computations: dict[str, Computation] = {}
        self.layers: dict[str, list[str]] = {}  # by the key of a computation
        self.births: dict[int, Birth] = {}  # by id
        self._versions: dict[int, int] = {}  # by storage
        self._settings: dict[Any, Entry] = {}

    def cut(self, tape: Tape, spent_among: Callable[[Tensors], set[int]]) -> None:
        """Make a stretch of the tape's entries, and empty it."""
        stretch, tape.entries = Stretch(tape.entries, list(self._settings.values())), []
        self._settings |= {(entry.function, *entry.args[:-1]): entry for entry in stretch.entries if entry.is_setting}
        for tensor in (used := list(stretch.flow().free.values())):
            if version(tensor) != self._versions.get(storage := storage_id(tensor), 0):
                stretch.updated[storage] = stretch.updated.get(storage, False) or tensor.grad_fn is not None
        made = [tensor for entry in stretch.entries for tensor in entry.results]
        stretch.spent = spent_among(made)
        self._note(used, made, stretch.spent)
        if not all(entry.is_setting for entry in stretch.entries):
            self.list.append(stretch)

    def add(self, link: Linked) -> None:
        self._note(list(tensors_in(link.operands)), list(tensors_in(link.results)))
        self.list.append(link)

    def is_current(self, tensor: torch.Tensor) -> bool:
        """Whether no entry since the last cut has updated it."""
        return version(tensor) == self._versions.get(storage_id(tensor), 0)

    def _note(self, used: Sequence[torch.Tensor], made: Sequence[torch.Tensor], spent: Container[int] = ()) -> None:
        self._versions.update((storage_id(tensor), version(tensor)) for tensor in (*used, *made))
        for tensor in made:
            requires_grad = tensor.requires_grad and id(tensor) not in spent
            self.births.setdefault(id(tensor), Birth(tuple(tensor.shape), tensor.stride(), requires_grad))

    def used(self) -> Iterator[torch.Tensor]:
        """The tensors that some piece takes from outside it."""
        for piece in self.list:
            yield from tensors_in(piece.operands) if isinstance(piece, Linked) else piece.flow().free.values()


Reach = Callable[[list[int]], Container[int]]  # the inputs that get gradients, given the outputs that have them
EVERYTHING: Reach = lambda _: range(sys.maxsize)
VAGUE: Reach = lambda _: range(sys.maxsize)  # some may not


class Called(torch.autograd.Function):
    """Joins the fakes that a link gives to those that it takes."""

    @staticmethod
    def forward(ctx: Any, outputs: Tensors, differentiable: list[int], reach: Reach, *inputs: torch.Tensor) -> Any:
        ctx.reach, ctx.layouts = reach, [(tensor.shape, tensor.dtype, tensor.device) for tensor in inputs]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(output for index, output in enumerate(outputs) if index not in differentiable))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        reached = ctx.reach([index for index, gradient in enumerate(gradients) if gradient is not None])
        return (
            None,
            None,
            None,
            *(
                torch.empty(size, dtype=dtype, device=device) if index in reached else None
                for index, (size, dtype, device) in enumerate(ctx.layouts)
            ),
        )


def is_call_node(node: Any) -> bool:
    return fakes.function_of(node) is Called
