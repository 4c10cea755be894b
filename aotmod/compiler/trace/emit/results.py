"""Turns what a run returned and wrote into recipes: data that says how to rebuild it from a graph's outputs."""

import collections
import gc
import types
import weakref
from typing import Any

import torch

from ....plan.constants import encode, is_constant
from ....plan.paths import builtin_base, contents, lookup, raw_state, slot, slot_names
from ....plan.recipes import Construct, Effect, Leaf, Recipe
from ....runtime.call.describe import qualified_name
from ...python import closures
from ...python.overlay import MUTABLE
from ...python.texts import GIVEN, Text
from ...torch_api import symbolic
from ..foreign.calls import Foreign
from ..loops.iterations import is_loop_index
from ..loops.lazy_sequences import LazySequence
from ..state.recording import Recording
from ..state.scalars import Scalar


class Results:
    """Makes the recipes. A "tensor" or "unbacked" leaf indexes the list of that name, until Attempt replaces it."""

    def __init__(self, r: Recording, result: object) -> None:
        self.r = r
        self.tensors: list[torch.Tensor] = []
        self.unbacked: list[object] = []
        self.made: list[Recipe] = []
        self.effects: list[Effect] = []
        self._recipes: dict[int, tuple[Leaf, object]] = {}
        writes = [self._effect(action, Leaf("read", read), *values) for action, read, *values in r.overlay.effects()]
        said = [self._effect("say", self._recipe(where), *values) for where, *values in r.overlay.said]
        self.result = self._recipe(result)
        self.effects += said + writes  # after the effects that fill the new objects
        self._mark_views()
        if updated := self._reachable(r.subclasses.updated):
            self.effects.append(self._effect("bump", self._recipe(updated)))
        tracked = tuple(tensor for tensor in self.tensors if tensor.requires_grad and r.read_of(tensor) is None)
        if tracked and (saved := self._reachable(r.subclasses.saved)):
            self.effects.append(self._effect("watch", self._recipe(tracked), saved))

    def _reachable(self, wrappers: dict[int, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        """Return those of the wrappers that the caller has, or gets."""
        return tuple(each for key, each in wrappers.items() if key in self._recipes or self.r.read_of(each) is not None)

    def _mark_views(self) -> None:
        """Join each view of a wrapper that the caller gets to its base or, if nobody gets that, to its first view."""
        state = self.r.subclasses
        shown = {id(base): base for base in self._reachable(state.bases_among(state.bases.values()))}
        for view in self._reachable({key: state.wrappers[key].fake for key in state.bases}):
            if (base := shown.setdefault(id(state.bases[id(view)]), view)) is not view:
                self.effects.append(self._effect("mark_as_view", self._recipe(view), base))

    def _effect(self, action: str, target: Recipe, *values: object) -> Effect:
        return Effect(action, target, list(map(self._recipe, values)))

    def _construct(self, kind: str, *values: object) -> Construct:
        return Construct(kind, list(map(self._recipe, values)))

    def _once(self, recipe: Recipe) -> Leaf:
        """Have each call make a value once, however often it is used."""
        self.made.append(recipe)
        return Leaf("made", len(self.made) - 1)

    def _recipe(self, value: Any) -> Recipe:
        kind = type(value)
        if is_constant(value):
            return Leaf("const", encode(value))
        if kind is Foreign:
            return self._recipe(value.slot)
        if is_loop_index(value):
            value.induction.iteration.give_up()
        if kind is LazySequence:
            value.give_up()
        if id(value) in self.r.loops.lists:
            return self._recipe(self.r.loops.lists[id(value)].as_result())
        if kind in symbolic.SYMBOLIC or kind is Scalar:
            if not self.r.shapes.scalars.is_unbacked(value):
                return Leaf("expr", symbolic.expression(value))
            self.unbacked.append(value)
            return Leaf("unbacked", len(self.unbacked) - 1)
        if kind is Text and value.maker == GIVEN:
            return Leaf("read", *value.args)
        if kind is Text:
            return self._construct("text", value.maker, *value.args)
        if id(value) in self._recipes:
            if (leaf := self._recipes[id(value)][0]).kind == "tensor":  # a view must be made once, to be one object
                leaf.kind, leaf.value = "made", self._once(Leaf("tensor", leaf.value)).value
            return leaf
        if issubclass(kind, torch.Tensor) and id(value) not in self.r.subclasses.wrappers:
            return self._tensor(value)
        if (read := (self.r.vm.cell_read if kind is types.CellType else self.r.vm.outside.origin)(value)) is not None:
            return Leaf("read", read)
        if issubclass(kind, torch.Tensor):
            return self._tensor(value)
        if id(value) in self.r.hook_ids:
            return self._keep(value, Construct("hook id", []))
        if found := closures.taken_apart(value):
            return self._new_callable(value, *found)
        if issubclass(kind, tuple) and not raw_state(value):
            items = self._construct("tuple", *tuple.__iter__(value))
            if kind is torch.Size:
                return Construct("size", [items])
            return items if kind is tuple else Construct("subtuple", [self._recipe(kind), items])
        if kind is slice:
            return self._construct("slice", value.start, value.stop, value.step)
        if kind is weakref.ref:
            return self._construct("weakref", value())
        if kind is types.MappingProxyType:
            [mapping] = gc.get_referents(value)
            if type(mapping) in MUTABLE and all(mapping is not each.copy for each in self.r.overlay.shadows.values()):
                return self._keep(value, self._construct("proxy", mapping))
        if builtin_base(kind) in (object, types.SimpleNamespace, *MUTABLE):
            return self._new_object(value)
        cause = f"returns or stores a {qualified_name(kind)}, which cannot be rebuilt"
        self.r.refuse(cause, "Return tensors and plain objects.")

    def _tensor(self, tensor: torch.Tensor) -> Recipe:
        if wrapper := self.r.subclasses.wrappers.get(id(tensor)):
            layout = tuple(tensor.shape), tensor.stride(), wrapper.offset, tensor.dtype, tensor.device
            leaf = self._once(self._construct("wrapper", wrapper.cls, *layout))
        else:
            leaf = Leaf("tensor", len(self.tensors))
            self.tensors.append(tensor)
        if self.r.saves.freed_among([tensor]):
            leaf = self._once(Construct("spent", [leaf]))
        self._recipes[id(tensor)] = leaf, tensor
        for name, value in self.r.attributes.get(id(tensor), (None, {}))[1].items():
            self.effects.append(self._effect("setitem", Construct("vars", [leaf]), name, value))
        for name, value in wrapper.slots.items() if wrapper else ():
            self.effects.append(self._effect("setslot", leaf, name, value))
        if (gradient := self.r.autograd.gradients.get(id(tensor), (None, None))[1]) is not None:
            self.effects.append(self._effect("setslot", leaf, "grad", gradient))
        return leaf

    def _keep(self, value: object, recipe: Recipe) -> Leaf:
        """Have each call make an object once. Making its parts may already have led back to it."""
        if id(value) not in self._recipes:
            self._recipes[id(value)] = self._once(recipe), value
        return self._recipes[id(value)][0]

    def _new_callable(self, value: object, parts: tuple[object, ...], fields: dict[str, object]) -> Recipe:
        self._recipe(parts)  # a tensor that is used twice is made first, and so ahead of this
        leaf = self._keep(value, self._construct(type(value).__name__, *parts))
        for name, item in fields.items():
            self.effects.append(self._effect("setslot", leaf, name, item))
        return leaf

    def _new_object(self, value: object) -> Recipe:
        """Make a new object empty, and fill it by effects, so that new objects can refer to each other."""
        kind, base = type(value), builtin_base(type(value))
        arguments = [(), slot(value, "maxlen")] if base is collections.deque else []
        if base is collections.defaultdict:
            arguments = [slot(value, "default_factory")]
        empty = Construct(kind.__name__, []) if kind in (list, dict) else self._construct("object", kind, *arguments)
        self._recipes[id(value)] = (leaf := self._once(empty)), value
        entries, slots, state = slot(value, "__dict__"), slot_names(kind), raw_state(value)
        if entries is value or id(entries) in self._recipes or self.r.read_of(entries) is not None:
            state = {name: item for name, item in state.items() if name in slots} | {"__dict__": entries}
        own = Construct("state" if type(lookup(kind, "__getattribute__")) is types.FunctionType else "vars", [leaf])
        for name, item in state.items():
            action, target = ("setslot", leaf) if name in (*slots, "__dict__") else ("setitem", own)
            self.effects.append(self._effect(action, target, name, item))
        if base in MUTABLE and (items := contents(value)):
            self.effects.append(Effect("extend" if kind is list else "fill", leaf, [self._construct("tuple", *items)]))
        return leaf
