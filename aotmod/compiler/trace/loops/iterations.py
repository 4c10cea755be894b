"""An iteration is one run of a loop's body that stands for many steps. Its loop index has a value for each of them."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeGuard

import torch

from ....plan.constants import MISSING
from ...torch_api import symbolic
from ..ops import operators, rewrites
from ..state.choices import Peel
from ..state.features import Line
from ..state.recording import Recording
from ..state.scalars import Scalar, literal, value_of
from ..state.tape import Tape

MAX_HEAD = 3  # steps that may be peeled off the start of a loop


class Affine(NamedTuple):
    offset: int | torch.SymInt
    stride: int


class Induction(NamedTuple):
    """Says how a scalar depends on the step's number ``i``. If it is ``affine``, it equals ``offset + stride * i``."""

    iteration: "Iteration"
    values: Sequence[float]  # in this call
    template: str
    operands: Sequence[object]
    affine: Affine | None


class Row(NamedTuple):
    """Each step reads or writes ``tensor.select(dim, at)``, which is traced as ``fake``."""

    tensor: torch.Tensor
    dim: int
    at: Scalar
    fake: torch.Tensor


def is_loop_index(value: object) -> TypeGuard[Scalar]:
    return type(value) is Scalar and value.induction is not None


def peel_more(r: Recording, loop: Line, head: int = 0, tail: int = 0) -> None:
    """Have the next attempt peel more steps off a loop, or unroll it if none are given or no more may be peeled."""
    if loop in r.loops.repeated:  # it ends by a value, so it has no steps to peel
        r.choices.counters[loop] = None
    old = r.choices.peels.get(loop) or Peel()
    new = Peel(old.head + head, old.tail + tail)
    r.choices.peels[loop] = new if new != old and new.head <= MAX_HEAD and new.tail <= 1 else None


def restart_peeled(r: Recording, loop: Line, head: int = 0, tail: int = 0) -> NoReturn:
    peel_more(r, loop, head, tail)
    r.restart()


class Iteration:
    def __init__(self, r: Recording, loop: Line, count: int | torch.SymInt) -> None:
        self.r, self.loop, self.count = r, loop, count
        self.tape, self.is_over, self.grad_enabled = Tape(), False, torch.is_grad_enabled()
        self.reads: list[Row] = []
        self.writes: list[Row] = []
        self.position: Any = self._scalar(Induction(self, range(symbolic.hint(count)), "i", (), Affine(0, 1)))

    def _scalar(self, induction: Induction) -> Scalar:
        return Scalar.of_loop(self.r.shapes.scalars, induction.values[0], induction)

    def give_up(self, head: int = 0, tail: int = 0) -> NoReturn:
        """Restart with the loop peeled or unrolled. A use after the loop is served by peeling off its last step."""
        is_later = self.is_over and not (self.r.loops.iteration and self.r.loops.iteration.loop == self.loop)
        restart_peeled(self.r, self.loop, head, tail + is_later)

    def check_live(self, *numbers: object) -> None:
        """Give up if one of the numbers depends on the loop index of an iteration that is over."""
        for number in filter(is_loop_index, numbers):
            if number.induction.iteration.is_over:
                number.induction.iteration.give_up()

    def compute(self, function: Callable[..., float], template: str, operands: Sequence[object]) -> Scalar | float:
        """Compute with the loop index. A comparison must have one answer for all steps, which gets a guard."""
        self.check_live(*operands)
        count = len(self.position.induction.values)
        try:
            columns = [n.induction.values if is_loop_index(n) else [value_of(n)] * count for n in operands]
            values = list(map(function, *columns))
        except (ArithmeticError, ValueError, TypeError):
            self.give_up()
        kind, *others = set(map(type, values))
        if others or kind not in (bool, int, float) or (kind is int and function is operator.pow):
            self.give_up()
        result = self._scalar(Induction(self, values, template, operands, _affine(function, operands)))
        if kind is not bool:
            return result
        if len(set(values)) > 1:
            ends = ((head, tail) for tail in (0, 1) for head in range(min(MAX_HEAD + 1, count - tail)))
            steady = (end for end in ends if len(set(middle := values[end[0] : count - end[1]])) == 1 < len(middle))
            self.give_up(*next(steady, (1, 0) if count < 4 else (0, 0)))
        self.r.shapes.scalars.assumed.append((f"{'all' if values[0] else 'not any'}({self._each(result)})", ()))
        return values[0]

    def _each(self, number: Scalar) -> str:
        """Return Python source that gives its value for each step, which each call evaluates again."""
        if self.r.is_regional:
            self.r.refuse("computes with the index of a loop")  # so that the child is inlined
        names: dict[str, None] = {}

        def text(number: Any) -> str:
            if is_loop_index(number):
                return f"({number.induction.template.format(*map(text, number.induction.operands))})"
            if type(number) in (int, float):
                return literal(number)
            names[name := self.r.shapes.scalars.of(number).name] = None
            return name

        body, count = text(number), self.count if type(self.count) is int else self.r.shapes.scalars.of(self.count).name
        return f"map(lambda {', '.join(['i', *(f'{name}={name}' for name in names)])}: {body}, range({count}))"

    def column(self, number: Scalar, dtype: torch.dtype) -> torch.Tensor:
        """Return the graph input that holds its value for each step."""
        source = f"torch.tensor([*{self._each(number)}], dtype={dtype}, device='cpu')"
        real = torch.tensor(list(number.induction.values), dtype=dtype, device="cpu")
        return self.r.computed(source, real, self.count)

    def tensor_for(self, number: Scalar, dtype: torch.dtype) -> torch.Tensor:
        self.check_live(number)
        return self.read(self.column(number, dtype), 0, self.position)

    def _check(self, tensor: torch.Tensor, at: Scalar) -> None:
        """Give up unless the rows can be read before the loop, or written after it."""
        self.check_live(at)
        is_own = id(tensor) in self.tape.defined or self.r.tapes[-1] is not self.tape
        if is_own or type(at.value) is not int or torch.is_grad_enabled() > self.grad_enabled:
            self.give_up()

    def read(self, tensor: torch.Tensor, dim: int, at: Scalar) -> torch.Tensor:
        self._check(tensor, at)
        with torch.set_grad_enabled(self.grad_enabled):
            self.reads.append(Row(tensor, dim, at, fake := operators.run(self.r, torch.select, (tensor, dim, 0), {})))
        self.tape.note((), [fake])
        return fake if torch.is_grad_enabled() == self.grad_enabled else self.r.operate(torch.detach, fake)

    def write(self, tensor: torch.Tensor, dim: int, at: Scalar, value: object) -> None:
        self._check(tensor, at)
        if torch.is_grad_enabled() != self.grad_enabled:
            self.give_up()
        shape = [size for index, size in enumerate(tensor.shape) if index != dim]
        fake = self.r.operate(_filled, shape, tensor.dtype, tensor.device, value)
        self.writes.append(Row(tensor, dim, at, fake))

    def window(self, row: Row) -> tuple[object, ...] | None:
        """Return the index that selects the slices of all steps, lowest first, if they are adjacent."""
        offset, stride = row.at.induction.affine or (0, 0)
        start = offset if stride == 1 else offset - (self.count - 1)
        if abs(stride) != 1 or not (start >= 0 and start + self.count <= row.tensor.shape[row.dim]):
            return None
        return *[slice(None)] * row.dim, slice(start, start + self.count)


def _filled(shape: list[int], dtype: torch.dtype, device: torch.device, value: torch.Tensor | float) -> torch.Tensor:
    row = torch.empty(shape, dtype=dtype, device=device)
    row[...] = value
    return row


def _affine(function: Callable[..., Any], operands: Sequence[object]) -> Affine | None:
    if not all(n.induction.affine if is_loop_index(n) else type(n) in (int, torch.SymInt) for n in operands):
        return None
    offsets, strides = zip(*(n.induction.affine if is_loop_index(n) else (n, 0) for n in operands))
    if function in (operator.add, operator.sub, operator.neg):
        return Affine(function(*offsets), function(*strides))
    factor = next((n for n in operands if type(n) is int), None)
    if function is not operator.mul or factor is None:
        return None
    return Affine(function(*offsets), factor * sum(strides))


def index(r: Recording, tensor: torch.Tensor, key: Any, *value: object) -> Any:
    """Read or write ``x[..., t, ...]`` or ``x[..., t : t + 1, ...]``. Return MISSING for any other index."""
    parts = list(key) if type(key) is tuple else [key]
    place = next((i for i, part in enumerate(parts) if is_loop_index(getattr(part, "start", part))), None)
    others = (part for i, part in enumerate(parts) if i != place)
    if place is None or not all(part is None or part is ... or type(part) in (int, slice) for part in others):
        return MISSING
    at, dim = getattr(part := parts[place], "start", part), rewrites.dim_of(tensor, parts, place)
    iteration: Iteration = at.induction.iteration
    iteration.check_live(at)
    if type(part) is slice:
        width = _affine(operator.sub, (part.stop, at))
        is_inside = width and width.stride == 0 and width.offset == 1 and iteration.window(Row(tensor, dim, at, tensor))
        if part.step is not None or not is_inside:
            return MISSING
        iteration.check_live(part.stop)
    before, after = parts[:place], parts[place + 1 :]
    is_whole_row = all(each is ... or each == slice(None) for each in (*before, *after)) and type(part) is not slice
    if value:
        return iteration.write(tensor, dim, at, *value) if is_whole_row else MISSING
    row = iteration.read(tensor, dim, at)
    rest = (*before, None, *after) if type(part) is slice else (*before, *after)
    return row if is_whole_row else r.operate(torch.Tensor.__getitem__, row, rest)
