"""A stacked list gains a tensor in each step of a rolled loop. Any use that is not handled here unrolls the loop."""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ....runtime.torch_api import version
from ...python import protocols
from ...torch_api import symbolic
from ...torch_api.fakes import is_fake
from ..state.features import Line
from ..state.recording import Recording
from ..state.tape import Tensors
from .iterations import Iteration, is_loop_index, restart_peeled


class Rows:
    """Stands in the list for all the tensors that one loop has added, which are the rows of ``stacked``."""

    def __init__(self, stacked: torch.Tensor) -> None:
        self.stacked = stacked


class StackedList:
    """While ``iteration`` is set, the second iteration is running, and ``items`` includes what the first one added."""

    def __init__(self, r: Recording, items: list[Any], loop: Line) -> None:
        self.r, self.items, self.loop = r, items, loop
        self.iteration: Iteration | None = None
        self.before: list[Any] = []  # its items when the loop began
        self.added: list[tuple[bool, Any]] = []  # (at the front, item) for what the second iteration has added
        self.looks_back: set[int] = set()  # the negative indices that it has read, as of its start

    def give_up(self) -> NoReturn:
        restart_peeled(self.r, self.loop)

    def as_result(self) -> object:
        """Return what stands for the whole list, in a call that returns or stores it."""
        self.give_up()

    def append(self, value: object) -> None:
        self.added.append((False, value))
        self.items.append(value)

    def insert(self, place: object, value: object) -> None:
        if type(place) is not int or place:
            self.give_up()
        self.added.append((True, value))
        self.items.insert(0, value)

    def reverse(self) -> None:
        self.items[:] = self.__getitem__(slice(None, None, -1))

    def __bool__(self) -> bool:
        return True  # without asking for its length, which may be a symbol

    def __len__(self) -> int:
        if self.iteration:
            return self.iteration.position + (_length(self.before) + len(self.added))
        return _length(self.items)

    def __getitem__(self, key: Any) -> Any:
        r = self.r
        if self.iteration:
            is_near_end = type(key) is int and -len(self.before) - len(self.added) <= key < 0
            if not is_near_end or any(at_front for at_front, _ in self.added):
                self.give_up()
            if -key > len(self.added):
                self.looks_back.add(key + len(self.added))
            return self.give_up() if type(self.items[key]) is Rows else self.items[key]
        if type(key) is not slice:
            key = protocols.index(r.vm, key)
            if type(key) is int and key in (0, -1) and type(end := self.items[key]) is not Rows:
                return end
            row = self.row(key)
            r.loops.picked += [(row, key, self.loop)] if type(key) is int and row.requires_grad else []
            return row
        if (key.start, key.stop) == (None, None) and key.step in (None, 1, -1):
            items = self.items if key.step != -1 else [self._flipped(item) for item in reversed(self.items)]
        elif key.step is None and all(type(end) in (int, type(None)) for end in (key.start, key.stop)):
            items = [Rows(r.operate(torch.Tensor.__getitem__, self.rows(), key))]
        else:
            self.give_up()
        copy = list(items)
        r.loops.lists[id(copy)] = StackedList(r, copy, self.loop)
        return copy

    def _flipped(self, item: object) -> object:
        return Rows(self._copy(self.r.operate(torch.flip, item.stacked, (0,)))) if type(item) is Rows else item

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        self.r.loops.copies.append((tensor, 0, self.loop))
        return tensor

    def rows(self) -> torch.Tensor:
        """Return all its items, stacked. Inside another loop, give up if that needs an operator."""
        if len(self.items) > 1:
            if self.r.loops.iteration or len({(t.dtype, t.device) for t in self._tensors()}) > 1:
                self.give_up()
            self.r.loops.copies += [(t, version(t), self.loop) for t in self._tensors()]
            self.items[:] = [Rows(self._copy(self.join(torch.stack)))]
        return self.items[0].stacked

    def row(self, at: object) -> torch.Tensor:
        if is_loop_index(at):
            row = at.induction.iteration.read(self.rows(), 0, at)
        else:
            row = self.r.operate(torch.select, self.rows(), 0, at)
        self.r.loops.rows[id(row)] = row, self.loop
        return row

    def _tensors(self) -> Tensors:
        tensors = [item.stacked if type(item) is Rows else item for item in self.items]
        return tensors if not self.iteration and all(map(is_fake, tensors)) else self.give_up()

    def join(self, function: Callable[..., torch.Tensor], dim: int = 0) -> torch.Tensor:
        """Trace ``torch.stack`` or ``torch.cat`` of the list."""
        parts = []
        for item, tensor in zip(self.items, self._tensors()):
            form = _rows_along if type(item) is Rows else _one_along
            parts.append(self.r.operate(form, tensor, dim, function is torch.stack))
        return self.r.operate(torch.Tensor.contiguous, self.r.operate(torch.cat, parts, dim))

    def total(self, start: object = 0) -> object:
        for item, tensor in zip(self.items, self._tensors()):
            if not tensor.is_floating_point():
                self.give_up()
            start = self.r.vm.call(operator.add, start, self.r.operate(_sum, tensor) if type(item) is Rows else item)
        return start


def kind_of(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.device, *map(symbolic.expression, tensor.shape)


def _length(items: list[object]) -> int:
    return sum(item.stacked.shape[0] if type(item) is Rows else 1 for item in items)


def _sum(rows: torch.Tensor) -> torch.Tensor:
    return rows.sum(0, dtype=rows.dtype)


def _one_along(tensor: torch.Tensor, dim: int, stacks: bool) -> torch.Tensor:
    return tensor.unsqueeze(dim) if stacks else tensor


def _rows_along(rows: torch.Tensor, dim: int, stacks: bool) -> torch.Tensor:
    dim = range(rows.dim() if stacks else rows.dim() - 1)[dim]
    return rows.movedim(0, dim) if stacks else rows.movedim(0, dim).flatten(dim, dim + 1)
