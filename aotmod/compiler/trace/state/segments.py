"""Holds a call as a list of segments, and of the links between them: calls of children and reads of values."""

import sys
from collections.abc import Callable, Container, Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ....plan.errors import Place
from ....plan.ir import Computation
from ....runtime.torch_api import storage_id, version
from ...torch_api import fakes
from .tape import Birth, Entry, Marks, Tape, Tensors, tensors_in


class LoopEdge(NamedTuple):
    """Says more about the "loop" link that begins a repeated stretch of a call, or the "again" link that ends it."""

    owners: Tensors  # those of its results that share their memory with nothing else
    expired: Set[str] = frozenset()  # the names of the unbacked numbers that belong to an earlier round


class PendingLink(NamedTuple):
    """Describes a link whose ``operands`` and ``results`` are still fake tensors and numbers."""

    operation: str
    operands: list[Any]
    results: list[Any]
    source: str = ""
    place: Place | None = None
    creates_graph: bool = False
    edge: LoopEdge | None = None
    is_foreign: bool = False  # it may draw, read a clock or make an array


@dataclass
class Segment:
    entries: list[Entry]
    settings: list[Entry]  # the changes that are in force where it starts
    updated: dict[int, bool] = field(default_factory=dict)  # storages, and whether autograd follows the update
    freed: set[int] = field(default_factory=set)  # the ids of its tensors that no backward can pass any more

    def flow(self) -> Tape:
        """Return which tensors the segment makes, and which others it uses."""
        flow = Tape()
        for entry in self.entries:
            flow.note(list(tensors_in((entry.args, entry.kwargs))))
            for inner in entry.inner:
                flow.note(list(inner.free.values()))
                flow.defined |= inner.defined - flow.free.keys()
            flow.note((), entry.results)
        return flow


def flow_of(items: Sequence[PendingLink | Segment]) -> Tape:
    """Return which tensors some segments and links make, and which others they use."""
    flow = Tape()
    for item in items:
        if isinstance(item, PendingLink):
            flow.note(list(tensors_in(item.operands)), list(tensors_in(item.results)))
        else:
            flow.note(list((own := item.flow()).free.values()))
            flow.defined |= own.defined
    return flow


class Segments:
    def __init__(self) -> None:
        self.list: list[PendingLink | Segment] = []
        self.computations: dict[str, Computation] = {}
        self.layers: dict[str, list[str]] = {}  # by the key of a computation
        self.births: dict[int, Birth] = {}  # by id
        self.carries: list[tuple[torch.Tensor, torch.Tensor]] = []  # what a loop's round takes, and gives in its place
        self.kept: Tensors = []  # those that links gather in lists, where the caller may see them
        self._versions: dict[int, int] = {}  # by storage
        self._marked: dict[int, int] = {}  # the same, as of the last entry or link
        self._settings: dict[object, Entry] = {}

    def cut(self, tape: Tape, freed_among: Callable[[Tensors], set[int]]) -> None:
        """Make a segment of the tape's entries, and empty it."""
        segment, tape.entries = Segment(tape.entries, list(self._settings.values())), []
        self._settings |= {entry.setting: entry for entry in segment.entries if entry.is_setting}
        for tensor in (used := list(segment.flow().free.values())):
            if version(tensor) != self._versions.get(storage := storage_id(tensor), 0):
                segment.updated[storage] = segment.updated.get(storage, False) or tensor.grad_fn is not None
        made = [tensor for entry in segment.entries for tensor in entry.results]
        segment.freed = freed_among(made)
        self._note(used, made, segment.freed)
        if not all(entry.is_setting for entry in segment.entries):
            self.list.append(segment)

    def add(self, link: PendingLink) -> None:
        self._note(list(tensors_in(link.operands)), list(tensors_in(link.results)))
        self._marked.update((storage_id(tensor), version(tensor)) for tensor in tensors_in(link.operands))
        self.list.append(link)

    def marks(self, used: Tensors, made: Tensors, is_barrier: bool, is_backward: bool) -> Marks:
        """Return the marks of the entry that has just run."""
        updated = [tensor for tensor in used if version(tensor) != self._marked.get(storage_id(tensor), 0)]
        self._marked.update((storage_id(tensor), version(tensor)) for tensor in (*updated, *made))
        owners = [tensor if (base := fakes.base_of(tensor)) is None else base for tensor in updated]
        updates = {storage_id(owner): owner.grad_fn is not None for owner in owners}
        ends = [*owners, *(tensor for tensor in made if storage_id(tensor) not in updates)]
        nodes = [tensor.grad_fn for tensor in ends if torch.is_grad_enabled() and tensor.grad_fn is not None]
        births = [Birth(tuple(tensor.shape), tensor.stride(), tensor.requires_grad) for tensor in made]
        return Marks(nodes, births, updates, is_barrier or is_backward or bool(updated) or not made, is_backward)

    def is_current(self, tensor: torch.Tensor) -> bool:
        """Tell whether no entry since the last cut has updated a tensor."""
        return version(tensor) == self._versions.get(storage_id(tensor), 0)

    def _note(self, used: Sequence[torch.Tensor], made: Sequence[torch.Tensor], freed: Container[int] = ()) -> None:
        self._versions.update((storage_id(tensor), version(tensor)) for tensor in (*used, *made))
        for tensor in made:
            requires_grad = tensor.requires_grad and id(tensor) not in freed
            self.births.setdefault(id(tensor), Birth(tuple(tensor.shape), tensor.stride(), requires_grad))

    def links(self) -> Iterator[PendingLink]:
        return (item for item in self.list if isinstance(item, PendingLink))

    def used(self) -> Iterator[torch.Tensor]:
        """Yield the tensors that some segment or link takes from outside itself."""
        for item in self.list:
            yield from tensors_in(item.operands) if isinstance(item, PendingLink) else item.flow().free.values()


Reach = Callable[[list[int]], Container[int]]  # the inputs that get gradients, given the outputs that have them
EVERYTHING: Reach = lambda _: range(sys.maxsize)
VAGUE: Reach = lambda _: range(sys.maxsize)  # as EVERYTHING, but some inputs may in fact get none


class Called(torch.autograd.Function):
    """Joins the fake tensors that a link returns to those that it takes, in autograd's graph."""

    @staticmethod
    def forward(ctx: Any, outputs: Tensors, differentiable: list[int], reach: Reach, *inputs: torch.Tensor) -> Any:
        ctx.reach, ctx.layouts = reach, [(tensor.shape, tensor.dtype, tensor.device) for tensor in inputs]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(output for index, output in enumerate(outputs) if index not in differentiable))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        reached = ctx.reach([index for index, gradient in enumerate(gradients) if gradient is not None])
        results = [
            torch.empty(size, dtype=dtype, device=device) if index in reached else None
            for index, (size, dtype, device) in enumerate(ctx.layouts)
        ]
        return None, None, None, *results


def is_call_node(node: object) -> bool:
    return fakes.function_of(node) is Called
