"""A history is a list that a loop adds to until a value ends it. Any use that is not handled here unrolls the loop.

As the call runs, links gather its items in an ``Appended``. That and its length are scalars, which the loop carries.
"""

import gc
import operator
from typing import Any

import torch

from ....runtime.chain.links import Appended
from ....runtime.torch_api import version
from ...python.protocols import is_native_iterator
from ...torch_api.fakes import is_fake
from ..data_dependent import real_tensors, value_reads
from ..data_dependent.value_reads import Source
from ..state.features import Line
from ..state.recording import Recording
from ..state.scalars import Scalar
from ..state.segments import EVERYTHING, Called
from ..state.tape import tensors_in
from .stacked_lists import Rows, StackedList, kind_of

LOOKS_BACK = "looks back"  # among a loop's counters, if it must also carry the last item of each history


def is_history(items: list[object], before: list[object]) -> bool:
    """Tell whether a list has only grown, by what a link can hold, and nothing is iterating over it."""
    has_grown = len(items) > len(before) and all(map(operator.is_, items, before)) and all(map(_can_hold, items))
    return has_grown and not any(is_native_iterator(type(holder)) for holder in gc.get_referrers(items))


def _can_hold(item: Any) -> bool:
    if type(item) is tuple:
        return all(map(_can_hold, item))
    return is_fake(item) or type(item) in (bool, int, float, Scalar, torch.SymInt)


class History(StackedList):
    """The list holds this object in place of the gathered items, and then the latest ones."""

    def __init__(self, r: Recording, items: list[Any], loop: Line) -> None:
        super().__init__(r, items, loop)
        self.gathered: Any = None
        self.length: Any = 0
        self.last: list[object] = []
        self._traced: list[Any] = []  # the items that stand for all that are gathered
        self._result: Scalar | None = None
        self._looks_back = LOOKS_BACK in (r.choices.counters.get(loop) or ())
        r.loops.lists[id(items)] = self
        r.loops.repeated.append(loop)
        items.insert(0, self)
        self.gather()

    @property
    def is_gathering(self) -> bool:
        return self.items[0] is self

    def gather(self) -> None:
        """Add the link that gathers the latest items."""
        if not (self.is_gathering and (new := self.items[1:])):
            return
        r, source = self.r, Source()
        r.cut()
        earlier, items, length = real_tensors.real(r, (self.gathered, new, self.length))
        expression = f"[{source.call('Appended', [self.gathered, new], {})}, {source.of(self.length)} + {len(new)}]"
        values = Appended(earlier, items), length + len(new)
        self.gathered, self.length = results = [Scalar(r.shapes.scalars, value, None) for value in values]
        source.link(r, "call", expression, results)
        r.segments.kept += tensors_in(new)
        self._traced += new
        self.items[1:], self.last = [], new[-1:] * self._looks_back

    def append(self, value: object) -> None:
        if not (_can_hold(value) and self.r.can_link()):
            self.give_up()
        self.items.append(value)

    def insert(self, place: object, value: object) -> None:
        self.give_up()

    def __len__(self) -> int:
        return self.length + (len(self.items) - 1) if self.is_gathering else super().__len__()

    def __getitem__(self, key: Any) -> Any:
        known = [*self.last, *self.items[1:]]
        if self.is_gathering and type(key) is int and -len(known) <= key < 0:
            return known[key]
        if self.is_gathering and type(key) is int and key == -len(known) - 1 and not self._looks_back:
            self.r.choices.counters[self.loop] = {LOOKS_BACK, *(self.r.choices.counters.get(self.loop) or ())}
            self.r.restart()
        self._stack()
        return super().__getitem__(key)

    def rows(self) -> torch.Tensor:
        self._stack()
        return super().rows()

    def join(self, *args: Any) -> torch.Tensor:
        self._stack()
        return super().join(*args)

    def total(self, start: object = 0) -> object:
        self._stack()
        return super().total(start)

    def _stack(self) -> None:
        """Replace the gathered tensors by their stack."""
        if not self.is_gathering:
            return
        r, source, traced = self.r, Source(), self._traced
        are_alike = all(map(is_fake, traced)) and len(set(map(kind_of, traced))) == 1
        if not (are_alike and r.can_link() and torch.is_grad_enabled() == r.grad_mode):
            self.give_up()
        r.cut()
        length = value_reads.unbacked_int(r, self.length)
        outputs = [r.symbols.dense([length, *traced[0].shape], None, traced[0].dtype, traced[0].device)]
        with r.symbols.faking():
            outputs = list(Called.apply(outputs, [0], EVERYTHING, *traced))
        source.link(r, "operator", f"[torch.stack({source.of(self.gathered)}.items()).contiguous()]", outputs)
        r.loops.copies += [(tensor, version(tensor), self.loop) for tensor in (*traced, *outputs)]
        self.items[0] = Rows(*outputs)

    def as_result(self) -> Scalar:
        if not self.is_gathering:
            self.give_up()
        if self._result is None:
            self.gather()
            source, self._result = Source(), Scalar(self.r.shapes.scalars, None, None)
            source.link(self.r, "call", f"[{source.of(self.gathered)}.items()]", [self._result])
        return self._result
