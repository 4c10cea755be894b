"""Walks all that a loop's body can change: its frame's variables, the objects made in the call, and the overlay."""

import operator
import types
from typing import Any

import torch

from ....plan import paths
from ....plan.constants import encode, is_constant
from ...python.protocols import is_native_iterator
from ...torch_api import symbolic
from ...torch_api.fakes import is_fake
from ..state.purity import held_by
from ..state.recording import Recording
from ..state.scalars import Scalar
from .iterations import is_loop_index
from .lazy_sequences import LazySequence
from .stacked_lists import Rows, StackedList


class Snapshot:
    """Lists each object in the order of the walk, with a summary of what must stay the same from step to step."""

    def __init__(self, r: Recording, variables: object) -> None:
        vm, overlay = r.vm, r.overlay
        cells = (vm.reads.values[function].__closure__[index] for function, index in vm.closures.values())
        self._r, self._outside = r, {id(paths.cell(cell)) for cell in cells}
        self.objects: list[Any] = []
        self.summaries: list[object] = []
        self.iterators: set[int] = set()  # those whose position cannot be seen, so that none may last from step to step
        self._numbers: dict[int, int] = {}
        settings = [getter(*key) for getter, *key in r.settings.changed]
        blocks = len(r.settings.devices), r.settings.inference_blocks, overlay.locks
        self.modes = repr((torch.is_grad_enabled(), blocks, len(overlay.said)))
        pending = [variables, list(overlay.effects()), list(overlay.variables.values()), settings]
        while pending:
            self.objects.append(obj := pending.pop())
            summary, held = self._look(obj)
            self.summaries.append(summary)
            pending += held

    def replaced(self, later: "Snapshot") -> list[tuple[Any, Any]] | None:
        """Return (old, new) for each tensor and scalar that a later snapshot with equal summaries has in its place.

        Return None unless each has one successor of its own, and all other objects are either the same or new.
        """
        pairs = list(zip(self.objects, later.objects))
        values = {(id(old), id(new)): (old, new) for old, new in pairs if is_fake(old) or type(old) is Scalar}
        mutable = {id(obj) for obj in self.objects if type(obj) in (list, dict, set) or hasattr(obj, "__dict__")}
        mutable -= {old for old, _ in values}
        if any(old is not new and id(new) in mutable for old, new in pairs):
            return None
        is_one_to_one = len(values) == len({old for old, _ in values}) == len({new for _, new in values})
        return [(old, new) for old, new in values.values() if old is not new] if is_one_to_one else None

    def _look(self, obj: Any) -> tuple[object, list[Any]]:
        r, kind = self._r, type(obj)
        if is_fake(obj):
            layout = obj.dtype, obj.device, obj.requires_grad, *map(symbolic.expression, obj.shape)
            held = held_by(r, obj)
            return (torch.Tensor, *layout, len(held)), held if self._is_first(obj) else []
        if is_constant(obj):
            return repr(encode(obj)), []
        if kind in symbolic.SYMBOLIC or is_loop_index(obj):
            return (kind, None if is_loop_index(obj) else symbolic.expression(obj)), []
        is_being_filled = getattr(r.loops.lists.get(id(obj)), "iteration", None)
        is_own = issubclass(kind, (LazySequence, Rows, StackedList)) or r.vm.host.is_symbol(obj) or is_being_filled
        is_old = id(obj) in self._outside or r.read_of(obj) is not None
        if is_own or is_old or issubclass(kind, (type, types.ModuleType, types.CodeType, torch.Tensor)):
            return id(obj), []
        if not (issubclass(kind, tuple) or self._is_first(obj)):
            return ("again", self._numbers[id(obj)]), []
        if is_native_iterator(kind):
            self.iterators.update([] if hasattr(kind, "__length_hint__") else [id(obj)])
            return (kind, operator.length_hint(obj)), []
        held = held_by(r, obj)
        return (kind, len(held)), held

    def _is_first(self, obj: object) -> bool:
        return self._numbers.setdefault(id(obj), len(self.objects)) == len(self.objects)
