"""Adds the link for a foreign call, and stands in for what only that link can tell."""

import copy
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ....plan.constants import NotConstant
from ....plan.plans import CLOCK
from ....runtime.chain.links import NAMES
from ....runtime.chain.outlines import outline, parts
from ....runtime.run import randomness
from ...python.frames import PASS_TENSORS
from ...python.texts import resolved
from ..data_dependent import value_reads
from ..state.recording import Recording
from ..state.scalars import Scalar, value_of
from ..state.segments import PendingLink

MAX_BYTES = 1 << 16  # of an array that is written into a link's source

_CLOCKS = [
    f"{name}{unit}" for name in "time perf_counter monotonic process_time thread_time".split() for unit in ("", "_ns")
]
_NEW_RESULT = "Use a form that returns its result, such as permutation for shuffle."


@dataclass(slots=True)
class Foreign:
    """Replaces an array, a NumPy number or a generator that a link makes. It has no hash, so it cannot be a key."""

    slot: Scalar  # has its name among the links' operands, and an example


def numpy() -> Any:
    """Return NumPy, or None if the program has not imported it."""
    return sys.modules.get("numpy")


def is_array(value: object) -> bool:
    return type(value) is getattr(numpy(), "ndarray", None)


def slot_of(r: Recording, value: Any) -> Scalar:
    """Return the operand for a ``Foreign``, or for an array or a generator from outside."""
    if type(value) is Foreign:
        return value.slot
    if (read := r.read_of(value)) not in r.values.foreign:
        assert read is not None
        if is_array(value) and r.vm.outside.access(read, "slot", "dtype").hasobject:
            r.refuse(f"uses {r.vm.reads.label(read)}, an array of objects", PASS_TENSORS)
        r.values.foreign[read] = Scalar(r.shapes.scalars, value if is_array(value) else copy.deepcopy(value), read)
    return r.values.foreign[read]


class Source(value_reads.Source):
    """Also writes arrays and dtypes, and takes containers as the code sees them."""

    def __init__(self, r: Recording) -> None:
        super().__init__()
        self.r = r

    def of(self, value: Any) -> str:
        r, kind = self.r, self.r.vm.class_of(value := resolved(value))
        if type(value) is Foreign or (is_array(value) and r.read_of(value) is not None):
            return super().of(slot_of(r, value))
        if type(value) is Scalar and randomness.is_generator(value.value):
            return f"own({super().of(value)})"
        if is_array(value) and value.nbytes <= MAX_BYTES and not value.dtype.hasobject:
            return (
                f"module('numpy').frombuffer({self.of(value.tobytes())}, {self.of(value.dtype)}).reshape({value.shape})"
            )
        if kind is type and (value in (bool, int, float) or getattr(numpy(), value.__name__, None) is value):
            return value.__name__ if value.__module__ == "builtins" else f"module('numpy').{value.__name__}"
        if kind.__module__ == "numpy.dtypes" and value.fields is None:
            return f"module('numpy').dtype({value.str!r})"
        return super().of(r.overlay.current(value) if kind is list else value)

    def pending(self, r: Recording, operation: str, expression: str, results: Sequence[object] = ()) -> PendingLink:
        return super().pending(r, operation, expression, results)._replace(is_foreign=True)

    def call(self, function: str, args: Sequence[object], kwargs: Mapping[str, object]) -> str:
        try:
            if not all(name.isidentifier() for name in kwargs):
                raise NotConstant(str)
            return super().call(function, args, kwargs)
        except NotConstant as error:
            name = function.rpartition(".")[2]
            self.r.refuse(f"passes a {error.args[0].__name__} to {name}, outside the graph", "Pass numbers or arrays.")


def can_call(r: Recording) -> bool:
    """Tell whether a foreign call may come next. A checkpoint would have to make it again."""
    return r.can_link() and not r.autograd.checkpoints


def prepare(r: Recording, what: str, cut: bool = False, tensors: object = ()) -> None:
    if not can_call(r):
        where = "a checkpoint, a custom Function, a transform, the step of a scan or a device block"
        r.refuse(f"{what} inside {where}", "Do that outside, and pass the result in.")
    value_reads.prepare(r, tensors, cut)


def link(r: Recording, source: Source, expression: str, reals: Sequence[object] = (), is_sure: bool = False) -> Any:
    """Evaluate an expression on examples, add its link and return its result as symbols.

    ``reals`` are the operands' values, if they are tensors. Each call checks the result's outline,
    unless the expression ``is_sure`` to give the same type of number.
    """
    if not reals and any(isinstance(operand, torch.Tensor) for operand in source.operands):
        r.refuse("passes a tensor to NumPy or to a generator's method", "Pass its numpy(), or draw indices into it.")
    examples = {f"v{index}": _read_only(value_of(operand)) for index, operand in enumerate(reals or source.operands)}
    try:
        with warnings.catch_warnings(record=True):  # the link gives them
            result = eval(expression, NAMES | examples)
    except Exception as error:
        if "read-only" in str(error) or "writ" in str(error):
            r.refuse("changes a NumPy array in place", _NEW_RESULT)
        r.frames.abort(error)
    slots = [Scalar(r.shapes.scalars, _checked(r, part), None) for part in parts(result)]
    if len(slots) > value_reads.MAX_READS:
        r.refuse(f"takes over {value_reads.MAX_READS} numbers from one call", "Keep them in an array.")
    if is_sure and type(result) in (int, float):
        source.link(r, "call", f"[{expression}]", slots)
    else:
        source.link(r, "compute", f"outlined({expression}, {outline(result)!r})", slots)
    return _symbols(result, iter(slots))


def _read_only(value: Any) -> Any:
    if is_array(value):
        value = value.view()
        value.flags.writeable = False
    return value


def _checked(r: Recording, part: Any) -> Any:
    base = part
    while is_array(base):
        base = base.base
    is_numpy = numpy() and (is_array(part) or isinstance(part, numpy().generic)) and part.dtype.kind in "biufc"
    is_plain = type(part) in (bool, int, float, str, type(None)) or randomness.is_generator(part)
    if type(base) is bytes and base is not part or not (is_numpy or is_plain):  # the first is a view of a constant
        r.refuse(f"gets a {type(part).__name__} that aotmod cannot follow from a foreign call", PASS_TENSORS)
    return part


def _symbols(result: Any, slots: Iterator[Scalar]) -> Any:
    if type(result) in (tuple, list):
        return type(result)([_symbols(item, slots) for item in result])
    slot = next(slots)
    if type(result) in (bool, str, type(None)):  # the outline has it
        return result
    return slot if type(result) in (int, float) else Foreign(slot)


def _clock(name: str, r: Recording) -> object:
    """Read a clock between two segments, so that a difference of two readings times the work between them."""
    prepare(r, "reads a clock", cut=True)
    r.values.generators[CLOCK] = None
    return link(r, Source(r), f"module('time').{name}()", is_sure=True)


HANDLERS: dict[int, Callable[..., object]] = {
    id(getattr(time, name)): lambda r, name=name: _clock(name, r) for name in _CLOCKS if hasattr(time, name)
}
