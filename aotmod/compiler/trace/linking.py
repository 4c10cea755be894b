"""Turns the pieces of a call into links. Equal stretches are captured once.

Each storage has one tensor that owns it, and any other that passes between two pieces is a real view of that one. So
an update in place by any piece is seen where eager would see it.
"""

from __future__ import annotations

import collections
import functools
from typing import Any

import torch

from ...plan.constants import is_constant
from ...plan.model import Link
from ...runtime.torch_api import storage_id, version
from ..graph.capture import Captured
from ..torch_api import symbolic
from . import capturing, functions
from .aliases import Aliases
from .inputs import Input
from .pieces import Linked, Stretch
from .recording import Recording
from .tape import Setter, Tape, Tensors

_Slot = tuple[int, Any]  # a number by its expression, an input by its source, or a result by its position
_NUMBER, _INPUT, _RESULT = range(3)


class Linker:
    """``results`` are the tensors that the whole call returns or stores."""

    def __init__(self, r: Recording, results: Tensors) -> None:
        self.r, self._results = r, results
        self._slots: dict[int, _Slot] = {id(entry.fake): (_INPUT, source) for source, entry in r.inputs.items()}
        self._owners = {storage_id(e.fake): (["slot", (_INPUT, source)], e.fake) for source, e in r.inputs.items()}
        self._links: list[tuple[str, list[_Slot]]] = []
        self._count = self._nodes = 0
        self._tracked: set[int] = set()  # the storages that autograd has seen updated
        self._captured: dict[Any, tuple[Captured, str]] = {}

    def link(self) -> tuple[list[Any], list[Any], list[Link]]:
        """The expressions of the build symbols, the sources of the inputs, and the links."""
        wanted = {id(tensor) for tensor in (*self.r.pieces.used(), *self._results)}
        for piece in self.r.pieces.list:
            if isinstance(piece, Linked):
                slots = self._add(piece.operation, list(map(self._slot, piece.operands)), len(piece.results))
                self._define(piece.results, slots)
            else:
                made = {id(t): t for entry in piece.entries for t in entry.results if id(t) in wanted}
                self._stretch(piece, [tensor for key, tensor in made.items() if key not in self._slots])
        self._add("return", list(map(self._slot, self._results)), 0)
        used = dict.fromkeys(slot for _, slots in self._links for slot in slots)
        numbers, inputs = ([slot for slot in used if slot[0] == kind] for kind in (_NUMBER, _INPUT))
        order = [*numbers, *inputs, *((_RESULT, index) for index in range(self._count))]
        places = {slot: place for place, slot in enumerate(order)}
        links = [Link(operation, [places[slot] for slot in slots]) for operation, slots in self._links]
        return [slot[1] for slot in numbers], [slot[1] for slot in inputs], links

    def _add(self, operation: str, slots: list[_Slot], count: int) -> list[_Slot]:
        self._links.append((operation, slots))
        self._count += count
        return [(_RESULT, index) for index in range(self._count - count, self._count)]

    def _define(self, tensors: Tensors, slots: list[_Slot]) -> None:
        for tensor, slot in zip(tensors, slots):
            self._slots[id(tensor)] = slot
            self._owners.setdefault(storage_id(tensor), (["slot", slot], tensor))

    def _slot(self, value: Any) -> _Slot:
        if not isinstance(value, torch.Tensor):
            return _NUMBER, symbolic.expression(value)
        if (birth := self.r.pieces.births.get(id(value))) and (
            _expressions(*birth.size, *birth.stride) != _expressions(*value.shape, *value.stride())
            or birth.requires_grad > value.requires_grad
        ):
            self.r.refuse("changes the shape of a tensor in place, between two layers")
        return self._slots[id(value)]

    def _input(self, fake: torch.Tensor) -> Input:
        """As the stretch that is being linked found it."""
        kind, source = self._slot(fake)
        at_first = self.r.inputs[source] if kind == _INPUT else self.r.pieces.births[id(fake)]
        requires_grad = at_first.requires_grad or (storage_id(fake) in self._tracked and fake.requires_grad)
        return Input(fake, list(fake.shape), list(fake.stride()), requires_grad, False, fake)

    def _stretch(self, stretch: Stretch, exported: Tensors) -> None:
        r, flow = self.r, stretch.flow()
        inputs = list(map(self._input, flow.free.values()))
        storages = [storage_id(entry.fake) for entry in inputs]
        if any(count > 1 and storage in stretch.updated for storage, count in collections.Counter(storages).items()):
            r.refuse("updates in place a tensor that it also has a view of, between two layers")
        copied = [index for index, storage in enumerate(storages) if stretch.updated.get(storage)]
        self._tracked.update(storages[index] for index in copied)
        with r.symbols.faking():
            aliases = Aliases(r, exported, self._owners, exact=True)
            taken = aliases.take(exported)
        captured, key = self._capture(stretch, flow, inputs, copied, exported, aliases, taken)
        slots = [self._slots[id(entry.fake)] for entry in inputs]
        outputs: list[_Slot] = []
        if captured.computation.graph.nodes:
            r.pieces.computations.setdefault(key, captured.computation)
            r.pieces.layers.setdefault(key, [])
            given = [self._add("clone", [slots[i]], 1)[0] if i in copied else slots[i] for i in captured.inputs]
            outputs = self._add(key, [*map(self._slot, captured.symbols), *given], len(taken) + len(copied))
        for index, output in zip(copied, outputs[len(taken) :]):
            self._add("copy", [slots[index], output], 1)
        for (_, how), tensor, output in zip(aliases.outputs, taken, outputs):
            if how != "copy":
                self._owners[storage_id(tensor)] = ["slot", output], tensor
        for index, tensor in enumerate(exported):
            self._slots[id(tensor)] = self._make(aliases.recipes[index], outputs)

    def _capture(
        self,
        stretch: Stretch,
        flow: Tape,
        inputs: list[Input],
        copied: list[int],
        exported: Tensors,
        aliases: Aliases,
        taken: Tensors,
    ) -> tuple[Captured, str]:
        r = self.r
        may_change = [index for index, entry in enumerate(inputs) if self._may_change(entry.fake)]
        describe = functools.partial(_describe, {key: number for number, key in enumerate(flow.free)})
        signature = describe(
            [
                [(e.size, e.stride, e.fake.dtype, e.fake.device, e.requires_grad) for e in inputs],
                [(e.function, e.args, e.kwargs, e.results, e.tags) for e in (*stretch.settings, *stretch.entries)],
                [[(exported[index], how) for index, how in aliases.outputs], copied, may_change],
            ]
        )
        if signature not in self._captured:
            captured = capturing.capture_stretch(r, stretch, inputs, copied, exported, aliases)
            ends = [*taken, *(inputs[index].fake for index in copied)]
            starts = (entry.fake.grad_fn for index, entry in enumerate(inputs) if index not in copied)
            user_backwards = functions.count_user_backwards(functions.autograd_nodes(ends, *starts))
            capturing.complete_backward(r, captured, inputs, user_backwards, may_change)
            self._nodes += capturing.forward_size(captured)
            r.limit(self._nodes)
            self._captured[signature] = captured, captured.computation.key()
        return self._captured[signature]

    def _may_change(self, fake: torch.Tensor) -> bool:
        kind, source = self._slots[id(fake)]
        return bool(version(fake)) or (kind == _INPUT and self.r.is_argument(source))

    def _make(self, recipe: list[Any], outputs: list[_Slot]) -> _Slot:
        tag, *parts = recipe
        if tag in ("slot", "out"):
            return parts[0] if tag == "slot" else outputs[parts[0]]
        base = self._make(parts[0], outputs)
        numbers = [parts[3], *parts[1][1:], *parts[2][1:]] if tag == "view" else []
        return self._add(tag, [base, *((_NUMBER, number) for _, number in numbers)], 1)[0]


def _expressions(*numbers: Any) -> list[Any]:
    return list(map(symbolic.expression, numbers))


def _describe(numbers: dict[int, int], value: Any) -> Any:
    """Equal only for values that are replayed alike. Tensors are numbered in the order of their first use."""
    kind, describe = type(value), functools.partial(_describe, numbers)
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
