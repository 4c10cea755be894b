"""Traces ``item``, ``tolist`` and other reads of a tensor's values. Each is a link, which every call runs again."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ....plan.constants import encode
from ....runtime.chain.links import NAMES
from ...torch_api import symbolic
from ..state.recording import Recording
from ..state.scalars import Scalar, literal
from ..state.segments import PendingLink
from ..state.tape import tensors_in
from . import real_tensors

MAX_READS = 1024  # of tensors in one call, and of the elements of one tensor

CONVERSIONS = ("__bool__", "is_nonzero", "item", "tolist", "__int__", "__index__", "__float__")


class Source:
    """Writes values as Python source. Tensors and symbols become the link's operands."""

    def __init__(self) -> None:
        self.operands: list[Any] = []

    def of(self, value: Any) -> str:
        kind = type(value)
        if isinstance(value, torch.Tensor) or kind in (Scalar, torch.ScriptObject) or kind in symbolic.SYMBOLIC:
            self.operands.append(value)
            return f"v{len(self.operands) - 1}"
        if kind is slice:
            return f"slice{self.of((value.start, value.stop, value.step))}"
        if kind in (tuple, list, torch.Size):
            items = "".join(f"{self.of(item)}, " for item in value)
            return f"[{items}]" if kind is list else f"({items})"
        if kind in (int, float):
            return literal(value)
        return repr(value) if value is None or kind in (bool, str) else f"decode({encode(value)!r})"

    def call(self, function: str, args: Sequence[object], kwargs: Mapping[str, object]) -> str:
        return f"{function}({', '.join([*map(self.of, args), *(f'{k}={self.of(v)}' for k, v in kwargs.items())])})"

    def pending(self, r: Recording, operation: str, expression: str, results: Sequence[object] = ()) -> PendingLink:
        names = ", ".join(f"v{index}" for index in range(len(self.operands)))
        return PendingLink(operation, self.operands, list(results), f"{names}: {expression}", r.frames.place())

    def link(self, r: Recording, operation: str, expression: str, results: Sequence[object] = ()) -> None:
        r.segments.add(self.pending(r, operation, expression, results))


def prepare(r: Recording, tensors: object, cut: bool = False) -> None:
    """Get ready for a link that takes these tensors. It goes before the open segment, unless it needs that to end."""
    if not r.can_link():
        where = "a custom Function, a transform, the step of a scan or a device block"
        r.refuse(f"reads a tensor's value inside {where}", "Read it outside, and pass it in.")
    r.demote()
    r.values.reads += 1
    if r.values.reads > MAX_READS:
        r.refuse(f"reads values over {MAX_READS} times", "Compile the body of the loop.", r.frames.last_loop)
    for watch in list(r.loops.watches) if list(tensors_in(tensors)) else ():
        watch.before_read(tensors)
    made = {id(tensor) for entry in r.tapes[0].entries for tensor in entry.results}
    if cut or any(id(tensor) in made or not r.segments.is_current(tensor) for tensor in tensors_in(tensors)):
        r.cut()


def answer(r: Recording, function: str, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """Return the real answer to a question such as ``torch.equal``, and add a link that checks it in each call."""
    prepare(r, (args, kwargs))
    source = Source()
    expression = source.call(function, args, kwargs)
    operands = real_tensors.real(r, source.operands)
    with real_tensors.running(r):
        found = bool(eval(expression, NAMES | {f"v{index}": value for index, value in enumerate(operands)}))
    source.link(r, "expect", expression if found else f"not {expression}")
    return found


def convert(r: Recording, name: str, tensor: torch.Tensor) -> Any:
    """Trace the tensor's method of that name, which is one of the ``CONVERSIONS``."""
    if name == "tolist":
        shape = r.vm.host.specialise(tuple(tensor.shape))
        return _nested(_elements(r, tensor, "{}.flatten().tolist()"), shape)
    if name in ("__bool__", "is_nonzero") or (tensor.dtype is torch.bool and name == "item"):
        return answer(r, "bool", [tensor], {})
    cast = "float" if name == "__float__" else "" if name == "item" else "int"
    if name == "__int__" and tensor.is_floating_point():
        return math.trunc(convert(r, "item", tensor))
    return _elements(r, tensor, f"[{cast}({{}}.item())]")[0]


def _nested(items: Sequence[object], shape: Sequence[int]) -> object:
    if not shape:
        return items[0]
    width = math.prod(shape[1:])
    return [_nested(items[index * width : (index + 1) * width], shape[1:]) for index in range(shape[0])]


def _elements(r: Recording, tensor: torch.Tensor, template: str) -> Sequence[object]:
    if tensor.is_complex() or tensor.numel() > MAX_READS:
        r.refuse(f"reads complex values, or over {MAX_READS} at once", "Keep them in the tensor.")
    prepare(r, tensor)
    source, found = Source(), eval(template.format("tensor"), {"tensor": real_tensors.real(r, tensor)})
    expression = template.format(source.of(tensor))
    if found and type(found[0]) is bool:
        source.link(r, "expect", f"{expression} == {found}")
        return found
    numbers = [_symbol_for(r, value) for value in found]
    source.link(r, "call", expression, numbers)
    for watch in r.loops.watches:
        numbers = list(map(watch.counted, numbers))
    return numbers


def _symbol_for(r: Recording, value: int | float) -> torch.SymInt | Scalar:
    if type(value) is int and abs(value) < 2**62:
        return r.symbols.add_unbacked(value, is_size=False)
    return Scalar(r.shapes.scalars, value, None)


def unbacked_int(r: Recording, number: Scalar) -> torch.SymInt:
    """Turn an int that Python has computed into an unbacked symbol, which may be a size."""
    prepare(r, ())
    source, symbol = Source(), r.symbols.add_unbacked(number.value, is_size=False)
    source.link(r, "call", f"[{source.of(number)}]", [symbol])
    return symbol
