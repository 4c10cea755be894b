"""Finds the updates that mean something else in a graph, where each becomes a new tensor that is scattered back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ...runtime import torch_api as runtime_api
from ..python.course import Course
from ..torch_api import fx, symbolic
from .tape import tensors_in

aten = torch.ops.aten
# torch scatters through the first by summing differences, and through the second with zeros between the windows.
_LOSSY = (aten.expand.default, aten.unfold.default)


class Overlaps:
    """Is told of each of ATen's operators that has run on fakes."""

    def __init__(self, course: Course) -> None:
        self._refuse = course.refuse
        self._views: dict[int, tuple[torch.Tensor, list[tuple[Any, torch.Tensor]]]] = {}  # by id, with its risky steps

    def note(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        if fx.is_view(op):
            is_risky = op in (*_LOSSY, aten.as_strided.default)
            if steps := self._steps(args[0]) + [(op, result)] * is_risky:
                self._views.update({id(view): (view, steps) for view in tensors_in(result)})
        for written in tensors_in(fx.updated_values(op, args, kwargs)):
            if _is_expanded(written) or any(how in _LOSSY or _may_repeat(view) for how, view in self._steps(written)):
                self._refuse("updates an expanded, unfolded or self-overlapping view", "Clone the view first.")
            if any(_overlap_in_part(written, other) for other in tensors_in((args, kwargs)) if other is not written):
                self._refuse("updates a tensor from one that overlaps it", "Clone the operand first.")

    def _steps(self, tensor: Any) -> list[tuple[Any, torch.Tensor]]:
        return self._views[id(tensor)][1] if id(tensor) in self._views else []


def _layout(tensor: torch.Tensor) -> list[tuple[int, int]]:
    """The strides and sizes in this call, which takes no guard."""
    pairs = zip(symbolic.hints(tensor.stride()), symbolic.hints(tuple(tensor.shape)))
    return [(stride, size) for stride, size in pairs if size != 1]


def _is_expanded(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and any(size and stride == 0 for stride, size in _layout(tensor))


def _may_repeat(view: torch.Tensor) -> bool:
    """Whether two of its elements may be one. The comparisons leave guards."""
    reach = 0
    for stride, size in sorted(zip(view.stride(), view.shape), key=symbolic.hints):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def _overlap_in_part(first: torch.Tensor, second: torch.Tensor) -> bool:
    """As eager tells it, in order to raise: only of two tensors with no gaps."""
    if {first.layout, second.layout} != {torch.strided} or len(set(map(runtime_api.storage_id, (first, second)))) > 1:
        return False
    ours, theirs = _bytes(first), _bytes(second)
    is_same = ours == theirs and _layout(first) == _layout(second)
    return max(ours.start, theirs.start) < min(ours.stop, theirs.stop) and not is_same


def _bytes(tensor: torch.Tensor) -> range:
    """Where it lies in its storage. One with gaps lies nowhere."""
    count = 1
    for stride, size in sorted(_layout(tensor)):
        count *= size if stride == count else 0
    start = symbolic.hint(tensor.storage_offset())
    return range(start * tensor.element_size(), (start + count) * tensor.element_size())
