"""Turns the segments and pending links of a call into a chain. Equal segments are captured once.

Each storage has one tensor that owns it, and any other tensor that passes between two links is a real view of that
one. So an in-place update by any link is seen where eager would see it.
"""

import collections
from collections.abc import Container
from typing import Any

import sympy
import torch

from ....plan.ir import Computation
from ....plan.plans import Plan
from ....plan.recipes import Leaf, Recipe
from ....runtime.chain.links import FLAGS, LOOP
from ....runtime.run import raising
from ....runtime.torch_api import storage_id, version
from ...graph.capture import Captured
from ...torch_api import symbolic
from ..state.autograd_graph import autograd_nodes, count_user_backwards
from ..state.inputs import Input, has_layout
from ..state.recording import Recording
from ..state.scalars import Scalar
from ..state.segments import LoopEdge, PendingLink, Segment
from ..state.tape import Tensors, UnknownTensor, signature, tensors_in
from . import capturing
from .aliases import Aliases, overlaps_itself
from .link_order import INPUT, NUMBER, RESULT, Draft, LinkOrder, Slot, Update


class Linker:
    """Makes the links. ``results`` are the tensors and unbacked numbers that the whole call returns or stores."""

    def __init__(self, r: Recording, results: list[object]) -> None:
        self.r, self._results = r, results
        self._slots = {id(entry.fake): Slot(INPUT, source) for source, entry in r.inputs.items()}
        self._owners = {storage_id(e.fake): (Leaf("slot", self._slots[id(e.fake)]), e.fake) for e in r.inputs.values()}
        self._drafts: list[Draft] = []
        self._count = self._nodes = 0
        self._tracked: set[int] = set()  # the storages that autograd has seen updated
        self._taken: set[int] = set()  # the storages that a link has read
        self._flags: dict[int, bool] = {}  # by id: the `requires_grad` that a link has last set
        self._frozen = {id(link.operands[0]) for link in r.segments.links() if link.operation == "freeze"}
        self._deferred: list[tuple[torch.Tensor, list[Slot]]] = []  # a loop's updates that autograd follows
        self._depth = 0  # of loops
        self._captured: dict[object, tuple[Captured, str]] = {}

    def link(self, plan: Plan) -> list[sympy.Expr]:
        """Give a plan its links and its inputs, and return the expressions of its build symbols."""
        wanted = {id(tensor) for tensor in (*self.r.segments.used(), *self._results)}
        for item in self.r.segments.list:
            if isinstance(item, PendingLink) and item.edge:
                self._loop_edge(item, item.edge)
            elif isinstance(item, PendingLink):
                self._pending(item)
            else:
                made = {id(t): t for entry in item.entries for t in entry.results if id(t) in wanted}
                self._segment(item, [tensor for key, tensor in made.items() if key not in self._slots])
        freed = self.r.saves.freed_among(list(tensors_in(self._results)))  # their history need not outlast the links
        slots = [self._add("detach", [self._slot(x)], 1)[0] if id(x) in freed else self._slot(x) for x in self._results]
        self._add("return", slots, 0)
        return LinkOrder(self.r.shapes, self._drafts).fill(plan, self.r.segments.computations)

    def _loop_edge(self, link: PendingLink, edge: LoopEdge) -> None:
        """Add the link that begins or ends a loop. From then on its tensors name the carry."""
        self._copy_back()
        self._depth += 1 if link.operation == LOOP else -1
        count = len(tensors := list(tensors_in(link.results)))
        results = self._add(link.operation, list(map(self._slot, link.operands)), count, "", link.place)
        self._drafts[-1] = self._drafts[-1]._replace(
            results=[*results, *map(self._slot, link.results[count:])], expired=edge.expired
        )
        self._slots.update(zip(map(id, tensors), results))
        self._owners.update(
            (storage_id(tensor), (Leaf("slot", self._slots[id(tensor)]), tensor)) for tensor in edge.owners
        )

    def _copy_back(self) -> None:
        for tensor, slots in self._deferred:
            self._add("copy", slots, 1)
            self._note_updates([tensor], tracked=True)
        self._deferred.clear()

    def _pending(self, link: PendingLink) -> None:
        if link.operation == "return" and not link.operands:
            return
        slots = list(map(self._slot, link.operands))
        if link.source:
            self._taken.update(map(storage_id, tensors_in(link.operands)))
        if link.results and not torch.is_tensor(link.results[0]):
            numbers = [Slot(NUMBER, getattr(n, "name", None) or symbolic.symbol_of(n)) for n in link.results]
            self._drafts.append(Draft(link.operation, slots, numbers, link.source, link.place))
            return
        results = self._add(link.operation, slots, len(link.results), link.source, link.place, link.creates_graph)
        for tensor, slot in zip(link.results, results):
            self._slots[id(tensor)] = slot
            self._owners.setdefault(storage_id(tensor), (Leaf("slot", slot), tensor))
        if link.operation in FLAGS:
            self._flags[id(link.operands[0])] = FLAGS[link.operation]
            self._note_updates(link.operands, tracked=True)
        if computation := self.r.segments.computations.get(link.operation):
            self._note_computation(computation, link.operands[len(computation.graph.hints) :])

    def _add(self, operation: str, slots: list[Slot], count: int, *draft_fields: Any) -> list[Slot]:
        self._count += count
        results = [Slot(RESULT, index) for index in range(self._count - count, self._count)]
        self._drafts.append(Draft(operation, slots, results, *draft_fields))
        return results

    def _note_updates(self, tensors: Tensors, tracked: bool, repeatable: Container[int] = ()) -> None:
        """Note that the latest link updates these tensors. ``repeatable`` holds the ids of some of them."""
        owners: list[Slot] = [self._owners[storage_id(tensor)][0].value for tensor in tensors]
        updates = (Update(slot, tracked, id(tensor) in repeatable) for slot, tensor in zip(owners, tensors))
        self._drafts[-1] = self._drafts[-1]._replace(updates=tuple(updates))

    def _note_computation(self, computation: Computation, given: Tensors) -> None:
        fresh = (index for index in computation.mutated if storage_id(given[index]) not in self._taken)
        repeatable = {id(given[index]) for index in fresh if raising.only_overwrites(computation, index)}
        self._note_updates([given[index] for index in computation.mutated], False, repeatable)
        self._taken.update(map(storage_id, given))

    def _slot(self, value: object) -> Slot:
        if type(value) is torch.ScriptObject:
            return Slot(INPUT, self.r.read_of(value))
        if not isinstance(value, torch.Tensor):
            return Slot(NUMBER, value.name if type(value) is Scalar else symbolic.expression(value))
        if any(storage_id(value) == storage_id(tensor) for tensor, _ in self._deferred):
            self._copy_back()
        if birth := self.r.segments.births.get(id(value)):
            is_detached = birth.requires_grad > value.requires_grad and id(value) not in self._frozen
            if is_detached or not has_layout(value, birth.size, birth.stride):
                self.r.refuse("changes the shape of a tensor in place, across a repeated layer or a read of a value")
        if id(value) not in self._slots:
            raise UnknownTensor(id(value))
        return self._slots[id(value)]

    def _input(self, fake: torch.Tensor) -> Input:
        """Describe a tensor as the segment that is being linked found it."""
        kind, source = self._slot(fake)
        at_first = self.r.inputs[source] if kind == INPUT else self.r.segments.births[id(fake)]
        is_tracked = storage_id(fake) in self._tracked and fake.requires_grad
        requires_grad = self._flags.get(id(fake), at_first.requires_grad) or is_tracked
        return Input(fake, list(fake.shape), list(fake.stride()), requires_grad, False, fake)

    def _segment(self, segment: Segment, exported: Tensors) -> None:
        r = self.r
        inputs = list(map(self._input, segment.flow().free.values()))
        storages = [storage_id(entry.fake) for entry in inputs]
        if any(count > 1 and storage in segment.updated for storage, count in collections.Counter(storages).items()):
            cause = "updates in place a tensor that it also has a view of"
            r.refuse(f"{cause}, across a repeated layer or a read of a value")
        if not r.aliases.hidden_views.isdisjoint(storages):
            r.refuse("updates a part from unsafe_chunk, across a read of a value", "Clone the part first.")
        copied = [index for index, storage in enumerate(storages) if segment.updated.get(storage)]
        self._tracked.update(storages[index] for index in copied)
        with r.symbols.faking():
            parents = (entry.fake for entry in inputs if self._is_parent(entry.fake))
            others = [(Leaf("slot", self._slots[id(fake)]), fake) for fake in parents]
            aliases = Aliases(r, exported, self._owners, True, others)
            taken = aliases.take(exported)
        captured, key = self._capture(segment, inputs, copied, exported, aliases, taken)
        slots = [self._slots[id(entry.fake)] for entry in inputs]
        outputs: list[Slot] = []
        if captured.computation.graph.nodes:
            r.segments.computations.setdefault(key, captured.computation)
            r.segments.layers.setdefault(key, [])
            given = [self._add("clone", [slots[i]], 1)[0] if i in copied else slots[i] for i in captured.inputs]
            outputs = self._add(key, [*map(self._slot, captured.symbols), *given], len(taken) + len(copied))
            self._note_computation(captured.computation, [inputs[index].fake for index in captured.inputs])
        self._deferred += ((inputs[i].fake, [slots[i], output]) for i, output in zip(copied, outputs[len(taken) :]))
        if not self._depth:  # a loop's come as late as they can, since a guard may yet end the round
            self._copy_back()
        for (_, how), tensor, output in zip(aliases.outputs, taken, outputs):
            if how != "copy":
                self._owners[storage_id(tensor)] = Leaf("slot", output), tensor
        for index, tensor in enumerate(exported):
            self._slots[id(tensor)] = self._make(aliases.recipes[index], outputs)

    def _is_parent(self, fake: torch.Tensor) -> bool:
        """Tell whether to make views from it. If it overlaps itself they cost a copy, so it must be a result."""
        return not overlaps_itself(fake) or any(fake is result for result in self._results)

    def _capture(
        self, segment: Segment, inputs: list[Input], copied: list[int], made: Tensors, aliases: Aliases, taken: Tensors
    ) -> tuple[Captured, str]:
        r = self.r
        may_change = [index for index, entry in enumerate(inputs) if self._may_change(entry.fake)]
        work = [
            [(e.size, e.stride, e.fake.dtype, e.fake.device, e.requires_grad) for e in inputs],
            [e.work for e in (*segment.settings, *segment.entries)],
            [[(made[index], how) for index, how in aliases.outputs], copied, may_change],
            [id(tensor) in segment.freed for tensor in made],
        ]
        alike = signature({id(entry.fake): number for number, entry in enumerate(inputs)}, work)
        if alike not in self._captured:
            captured = capturing.capture_segment(r, segment, inputs, copied, made, aliases)
            ends = [*taken, *(inputs[index].fake for index in copied)]
            starts = (entry.fake.grad_fn for index, entry in enumerate(inputs) if index not in copied)
            user_backwards = count_user_backwards(autograd_nodes(ends, *starts))
            capturing.complete_backward(r, captured, inputs, user_backwards, may_change)
            self._captured[alike] = captured, (key := captured.computation.key())
            self._nodes += 0 if key in r.segments.computations else capturing.forward_size(captured)
            r.limit(self._nodes)
        return self._captured[alike]

    def _may_change(self, fake: torch.Tensor) -> bool:
        kind, source = self._slots[id(fake)]
        return bool(version(fake)) or (kind == INPUT and self.r.is_argument(source))

    def _make(self, recipe: Recipe, outputs: list[Slot]) -> Slot:
        """Add the links that make an alias, and return its slot."""
        if isinstance(recipe, Leaf) and recipe.kind in ("const", "expr"):
            return Slot(NUMBER, recipe.value)
        if isinstance(recipe, Leaf):
            return recipe.value if recipe.kind == "slot" else outputs[recipe.value]
        parts: list[Any] = recipe.parts
        if recipe.kind == "view":
            base, size, stride, offset = parts
            parts = [base, offset, *size.parts, *stride.parts]
        return self._add(recipe.kind, [self._make(part, outputs) for part in parts], 1)[0]
