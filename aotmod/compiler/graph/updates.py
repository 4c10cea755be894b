"""Makes the updates that torch would scatter back wrongly, when it turns each into a new tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...runtime.torch_api import pytree
from ..torch_api import fx, symbolic

aten = torch.ops.aten
# torch scatters through the first by summing differences, and through the second with zeros between the windows.
_LOSSY = aten.expand.default, aten.unfold.default
_STRIDED = aten.as_strided.default


class _Step(NamedTuple):
    op: Any
    args: Sequence[Any]  # after the first
    kwargs: dict[str, Any]
    part: int  # which of its results is taken
    result: torch.Tensor

    def take(self, tensor: torch.Tensor, op: Any = None) -> torch.Tensor:
        return pytree.tree_leaves((op or self.op)(tensor, *self.args, **self.kwargs))[self.part]


class _View(NamedTuple):
    base: torch.Tensor
    steps: list[_Step]  # the first is one that may repeat an element


class ExactUpdates(fx.DispatchMode):
    """Follows views from `expand`, `unfold` and `as_strided`, and writes to them by indexing their base.

    It works below autograd, so the gradients are eager's.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._views: dict[int, _View] = {}  # by id

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, fx.Operator):
            return func(*args, **kwargs)
        if fx.is_view(func) or torch.Tag.inplace_view in func.tags:
            return self._follow(func, args, kwargs)
        written = map(id, pytree.tree_leaves(fx.updated_values(func, args, kwargs)))
        views = {key: self._views[key] for key in written if key in self._views and _is_misplaced(self._views[key])}
        return _update(views, func, args, kwargs) if views else func(*args, **kwargs)

    def _follow(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if id(args[0]) in self._views or op in (*_LOSSY, _STRIDED):
            base, steps = self._views.get(id(args[0])) or (aten.alias(args[0]), [])  # it may yet be reshaped in place
            for part, view in enumerate(pytree.tree_leaves(result)):
                self._views[id(view)] = _View(base, [*steps, _Step(op, args[1:], kwargs, part, view)])
        return result


def _is_misplaced(view: _View) -> bool:
    return any(step.op in _LOSSY for step in view.steps) or _may_repeat(view.steps[0].result)


def _may_repeat(view: torch.Tensor) -> bool:
    """Whether two of its elements may be one. The comparisons leave guards."""
    reach = 0
    for stride, size in sorted(zip(view.stride(), view.shape), key=symbolic.hints):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def _update(views: dict[int, _View], op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The operator works on a copy of each view, taken before any step that reads the elements in another way."""
    targets, writes = {}, []
    for key, (base, steps) in views.items():
        count = next((i for i, step in enumerate(steps) if _reading(step.result) != _reading(base)), len(steps))
        copied = steps[count - 1].result
        is_fill = op in (aten.fill_.Scalar, aten.zero_.default) or (op is aten.fill_.Tensor and all(copied.stride()))
        if (steps[count:] or not is_fill) and _may_repeat(copied):
            raise NotImplementedError("it updates a view that overlaps itself")
        targets[key] = copied.clone()
        writes.append((base.unsqueeze(0), _index(base, steps[:count]), targets[key]))
        for step in steps[count:]:
            targets[key] = step.take(targets[key])
    args, kwargs = pytree.tree_map(lambda value: targets.get(id(value), value), (args, kwargs))
    result = op(*args, **kwargs)
    for base, index, values in writes:
        base.index_put_(index, values)
    originals = {id(target): views[key].steps[-1].result for key, target in targets.items()}
    return pytree.tree_map(lambda value: originals.get(id(value), value), result)


def _reading(tensor: torch.Tensor) -> Any:
    return tensor.dtype, tensor.is_conj(), tensor.is_neg()


def _index(base: torch.Tensor, steps: list[_Step]) -> tuple[torch.Tensor, ...]:
    """Where each element of the view is in the base, with a dimension added for a base that has none."""
    places, shape = torch.arange(base.numel(), device=base.device).view(base.shape), (1, *base.shape)
    for step in steps:
        if step.op is _STRIDED and (step is not steps[0] or not base.is_contiguous() or base.storage_offset()):
            raise NotImplementedError("it updates a view that as_strided has made of another view")
        places = step.take(places, aten.reshape if step.op is aten.view.default else None)
    return tuple(places // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape))
