"""Makes the items of a long or symbolic ``range``, and the rows of such a tensor, only as a loop asks for them.

Any use that is not handled here restarts the trace, and the line that made the lazy sequence then makes a real one.
"""

import collections.abc
import functools
import gc
import operator
import types
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ....plan.constants import MISSING
from ...torch_api import symbolic
from ...torch_api.fakes import is_fake
from ..autograd import leaves
from ..state.recording import Recording
from . import iterations
from .pacing import LONG


@collections.abc.Sequence.register  # or `match` would pass it over unseen
class LazySequence:
    """``at`` gives the item at an index. An iterator, such as a ``zip``, can be used only once and in order."""

    def __init__(self, r: Recording, length: Any, at: Callable[[Any], Any], is_iterator: bool = False) -> None:
        self.r, self.length, self.at, self.is_iterator = r, length, at, is_iterator
        self._line, self._is_used = r.line(), False

    def give_up(self) -> NoReturn:
        self.r.choices.materialised.add(self._line)
        self.r.restart()

    def use(self) -> "LazySequence":
        if self.is_iterator and self._is_used:
            self.give_up()
        self._is_used = True
        return self


def _is_worth(r: Recording, length: int | torch.SymInt) -> bool:
    is_short = not getattr(symbolic.expression(length), "free_symbols", None) and length < LONG
    return not (r.is_nested or r.settings.devices or r.line() in r.choices.materialised or is_short)


def _rows(r: Recording, tensor: torch.Tensor, dim: int) -> LazySequence | None:
    def at(index: object) -> torch.Tensor:
        if iterations.is_loop_index(index):
            return index.induction.iteration.read(tensor, dim, index)
        if torch.is_grad_enabled() != grad_enabled or tensor.shape != shape:
            sequence.give_up()
        return r.operate(torch.select, tensor, dim, index)

    grad_enabled, shape = torch.is_grad_enabled(), tensor.shape
    sequence = LazySequence(r, tensor.shape[dim], at)
    return sequence if _is_worth(r, sequence.length) else None


def _slices(r: Recording, tensor: torch.Tensor, dim: object) -> object:
    """Handle ``tensor.split(1, dim)``, whose rows keep their dimension."""
    if type(dim) is not int or not -tensor.dim() <= dim < tensor.dim():
        return MISSING
    if not (rows := _rows(r, tensor, dim % tensor.dim())):
        return MISSING
    return LazySequence(r, rows.length, lambda index: r.operate(torch.unsqueeze, rows.at(index), dim))


def of(r: Recording, iterable: Any) -> LazySequence | None:
    if type(iterable) is LazySequence:
        return iterable.use()
    if is_fake(iterable):
        return _rows(r, iterable, 0) if iterable.dim() else None
    if (stacked_list := r.loops.lists.get(id(iterable))) and not stacked_list.iteration:
        return _rows(r, stacked_list.rows(), 0)
    return None


def numbers(r: Recording, length: int | torch.SymInt, start: int | torch.SymInt, stride: int) -> LazySequence:
    is_plain = type(start) is int and (start, stride) == (0, 1)
    return LazySequence(r, length, lambda index: index if is_plain else index * stride + start)


def _range(r: Recording, *args: int) -> object:
    if not 0 < len(args) < 4 or not all(type(arg) in (int, torch.SymInt) for arg in args):
        return MISSING
    start, stop, stride = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
    if type(stride) is not int or not stride:
        return MISSING
    length = (stop - start) * stride if abs(stride) == 1 else -((start - stop) // stride)
    is_lazy = _is_worth(r, length) and length > 0
    return numbers(r, length, start, stride) if is_lazy else MISSING


def _enumerate(r: Recording, iterable: object, start: object = 0) -> object:
    if type(start) is not int or r.line() in r.choices.materialised or not (inner := of(r, iterable)):
        return MISSING
    return LazySequence(r, inner.length, lambda index: (index + start, inner.at(index)), is_iterator=True)


def _zip(r: Recording, *iterables: object, strict: object = False) -> object:
    are_lazy = all(type(i) is LazySequence or is_fake(i) or id(i) in r.loops.lists for i in iterables)
    if not iterables or r.line() in r.choices.materialised or not are_lazy:
        return MISSING
    inner: list[Any] = [of(r, iterable) for iterable in iterables]
    if not all(inner) or (strict is not False and not all(each.length == inner[0].length for each in inner)):
        return MISSING
    length = functools.reduce(lambda a, b: a if a == b or a < b else b, (each.length for each in inner))
    return LazySequence(r, length, lambda index: tuple(each.at(index) for each in inner), is_iterator=True)


def _reversed(r: Recording, sequence: object) -> object:
    """Handle ``reversed``, except of a tensor, for which it returns a flipped tensor."""
    if is_fake(sequence) or r.line() in r.choices.materialised or not (inner := of(r, sequence)) or inner.is_iterator:
        return MISSING
    return LazySequence(r, inner.length, lambda index: inner.at(-index + (inner.length - 1)), is_iterator=True)


def _length(r: Recording, value: object) -> object:
    return value.length if type(value) is LazySequence and not value.is_iterator else MISSING


def _item(r: Recording, sequence: object, index: Any) -> object:
    if type(sequence) is not LazySequence or sequence.is_iterator:
        return MISSING
    if iterations.is_loop_index(index):
        affine, count = index.induction.affine, index.induction.iteration.count
        ends = affine and (affine.offset, affine.offset + affine.stride * (count - 1))
    elif type(index) in (int, torch.SymInt):
        ends = (index := index + sequence.length if index < 0 else index,)
    else:
        return MISSING
    return sequence.at(index) if ends and all(0 <= end < sequence.length for end in ends) else MISSING


def collect(r: Recording, items: list[Any], item: object) -> None:
    r.loops.collected = items
    r.loops.lists.get(id(items), items).append(item)


def _drained(r: Recording, generator: Any) -> object:
    """Return the items of a generator expression in a list if it can be rolled, and otherwise the generator."""
    frame = generator.gi_frame
    held = gc.get_referents(generator, frame)  # the iterator is a local, or from Python 3.15 on the stack
    if not (r.loops.offered and any(each is r.loops.offered for each in held)):
        return generator
    r.loops.drained, items = frame, list[object]()
    for item in generator:
        collect(r, items, item)
    return items


def _total(r: Recording, items: object, /, start: object = 0) -> object:
    items = _drained(r, items) if type(items) is types.GeneratorType else items
    return r.loops.lists[id(items)].total(start) if id(items) in r.loops.lists else MISSING


def _of_list(name: str, r: Recording, items: object, /, *args: object) -> object:
    return getattr(r.loops.lists[id(items)], name)(*args) if id(items) in r.loops.lists else MISSING


_LIST_METHODS = "append", "insert", "reverse", "__len__", "__getitem__"
# Each returns MISSING to leave the call to the interpreter's own handler.
HANDLERS: dict[int, Callable[..., object]] = {
    id(range): _range,
    id(enumerate): _enumerate,
    id(zip): _zip,
    id(reversed): _reversed,
    id(len): _length,
    id(sum): _total,
    id(operator.getitem): _item,
    **{id(vars(list)[name]): functools.partial(_of_list, name) for name in _LIST_METHODS},
}


def operate(r: Recording, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Trace any operator. A few make a lazy sequence, or take a loop index or a stacked list."""
    name, result = getattr(function, "__name__", ""), MISSING
    dim = kwargs.get("dim", args[1] if args[1:] else 0)
    is_along = args and type(dim) is int and len(args) + len(kwargs.keys() - {"dim"}) * 2 <= 2
    if name in ("__getitem__", "__setitem__") and r.loops.rolled:
        result = iterations.index(r, *args)
    elif name == "select" and len(args) == 3 and iterations.is_loop_index(args[2]) and type(dim) is int:
        result = args[2].induction.iteration.read(args[0], range(args[0].dim())[dim], args[2])
    elif name == "unbind" and is_along and is_fake(args[0]) and -args[0].dim() <= dim < args[0].dim():
        result = _rows(r, args[0], dim % args[0].dim()) or MISSING
    elif name == "split" and args[1:] and type(args[1]) is int and args[1] == 1 and is_fake(args[0]):
        result = _slices(r, args[0], kwargs.get("dim", args[2] if args[2:] else 0))
    elif name in ("stack", "cat", "concat") and is_along and id(args[0]) in r.loops.lists:
        result = r.loops.lists[id(args[0])].join(function, dim)
    return leaves.operate(r, function, *args, **kwargs) if result is MISSING else result
