"""Traces the numbers that each call computes in Python: floats that change or come from tensors, and per-layer numbers.

A scalar enters a graph only as an operand, in a 0-d tensor. Any other use specialises it, or leaves the graph.
"""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from ....plan.constants import encode
from ...python.reads import Reads
from ...torch_api import symbolic

Formula = tuple[str, Sequence[object]]  # a template, and its operands


class Scalar:
    """Stands for a number. ``name`` is what a plan calls it, and ``read`` is its origin, if it has come unchanged.

    An *unbacked* one is known only as the call runs, and a link gives it if it has no source. A *volatile* one has too
    many values for a variant each.
    """

    __lt__: Callable[..., bool]  # these and the other operators are added below
    __gt__: Callable[..., bool]

    induction: Any = None  # if it depends on a loop index, and so has no name: see loops/iterations.py

    def __init__(self, scalars: Scalars, value: Any, source: int | Formula | None, volatile: bool = False) -> None:
        self.scalars, self.value, self.is_specialised = scalars, value, False
        operands = source[1] if type(source) is tuple else ()
        self.read = source if isinstance(source, int) else None
        self.is_unbacked = source is None or any(map(scalars.is_unbacked, operands))
        self.is_volatile = volatile or self.is_unbacked or any(getattr(each, "is_volatile", False) for each in operands)
        if source is None or self.is_unbacked:
            self.name = f"m{len(scalars.unbacked)}"
            scalars.unbacked[self.name] = source
        else:
            self.name = f"n{len(scalars.sources)}"
            scalars.sources.append(source)
        scalars.values[self.name] = value

    @classmethod
    def of_loop(cls, scalars: Scalars, value: object, induction: object) -> Scalar:
        self = cls.__new__(cls)
        self.scalars, self.value, self.induction, self.read = scalars, value, induction, None
        self.is_specialised = self.is_unbacked = self.is_volatile = False
        return self

    def specialise(self) -> Any:
        if self.induction:
            self.induction.iteration.give_up()
        if self.read is not None:
            self.scalars.reads.guard(self.read, "const", encode(self.value))
        elif not self.is_specialised:
            self.scalars.assumed.append((f"repr({self.name}) == '{self.value!r}'", ()))
        self.is_specialised = True
        return self.value

    def __index__(self) -> int:
        return operator.index(self.specialise())

    def __bool__(self) -> bool:
        return self.scalars.compute(operator.ne, "{} != {}", self, 0)


def _add_method(name: str, function: Callable[..., object], template: str, reflected: bool = False) -> None:
    def method(self: Scalar, *others: object) -> object:
        if not all(type(other) in (int, float, Scalar, *symbolic.SYMBOLIC) for other in others):
            return NotImplemented
        return self.scalars.compute(function, template, *((*others, self) if reflected else (self, *others)))

    setattr(Scalar, f"__{name}__", method)


for _name, _sign in zip("add sub mul truediv floordiv mod pow".split(), "+ - * / // % **".split()):
    _add_method(_name, getattr(operator, _name), f"{{}} {_sign} {{}}")
    _add_method(f"r{_name}", getattr(operator, _name), f"{{}} {_sign} {{}}", reflected=True)
for _name, _sign in zip("lt le eq ne ge gt".split(), "< <= == != >= >".split()):
    _add_method(_name, getattr(operator, _name), f"{{}} {_sign} {{}}")
for _name in ("floor", "ceil", "trunc"):
    _add_method(_name, getattr(math, _name), f"math.{_name}({{}})")
_add_method("neg", operator.neg, "-{}")
_add_method("pos", operator.pos, "+{}")
_add_method("abs", abs, "abs({})")

# Each of these always returns the same type, unless it raises.
_FUNCTIONS = "sqrt exp log log2 log10 log1p expm1 sin cos tan tanh atan atan2 erf fabs pow isnan isinf isfinite"
FUNCTIONS = [getattr(math, name) for name in _FUNCTIONS.split()]


def literal(number: int | float) -> str:
    text = repr(number).replace("inf", "math.inf").replace("nan", "math.nan")
    return f"({text})" if text[0] == "-" else text


def value_of(number: object) -> Any:
    return number.value if type(number) is Scalar else symbolic.hint(number)


def _identity(number: object) -> object:
    return id(number) if type(number) is Scalar else (type(number), str(symbolic.expression(number)))


class Scalars:
    def __init__(self, reads: Reads, symbols: symbolic.Symbols, specialise: Callable[[object], object]) -> None:
        self.reads, self._symbols, self._specialise = reads, symbols, specialise
        self.unbacked: dict[str, Any] = {}  # the source of each, by its name
        self.sources: list[int | Formula] = []
        self.assumed: list[Formula] = []
        self.values: dict[str, Any] = {}  # in this call, by name
        self.computed: dict[object, Scalar] = {}

    def is_unbacked(self, number: object) -> bool:
        return number.is_unbacked if type(number) is Scalar else self._symbols.is_unbacked(number)

    def names(self) -> list[str]:
        return [*(f"n{index}" for index in range(len(self.sources))), *self.unbacked]

    def can_raise(self, name: str) -> bool:
        """Tell whether computing an unbacked scalar may raise. Only the simplest arithmetic is known not to."""
        template, operands = self.unbacked[name]
        if not all(type(each) not in symbolic.SYMBOLIC or symbolic.expression(each).is_Atom for each in operands):
            return True
        if template == "{} / {}":
            return type(operands[1]) not in (int, float) or not operands[1]
        return template not in ("{}", "-{}", "{} + {}", "{} - {}", "{} * {}")

    def rename(self, number: Scalar) -> Scalar:
        """Give an unbacked scalar a new name, for a link to define. Return the copy that earlier formulas keep."""
        old = copy.copy(number)
        aged = lambda formula: formula and (formula[0], [old if each is number else each for each in formula[1]])
        self.assumed[:] = map(aged, self.assumed)
        self.unbacked |= {name: aged(formula) for name, formula in self.unbacked.items()}
        Scalar.__init__(number, self, number.value, None)
        return old

    def of(self, number: object) -> Scalar:
        if type(number) is Scalar:
            return number
        if (key := _identity(number)) not in self.computed:
            self.computed[key] = Scalar(self, value_of(number), ("{}", [number]))
        return self.computed[key]

    def compute(self, function: Callable[..., object], template: str, *operands: object) -> Any:
        """Apply a function, and return a scalar. For a comparison, return its answer and guard it."""
        if induction := next((each.induction for each in operands if type(each) is Scalar and each.induction), None):
            return induction.iteration.compute(function, template, operands)
        try:
            value = function(*map(value_of, operands))
        except (ArithmeticError, ValueError, TypeError):
            value = None
        is_known = all(type(each) in (int, float) or getattr(each, "is_specialised", False) for each in operands)
        if is_known or type(value) not in (bool, int, float):
            return function(*map(self._specialise, operands))
        if type(value) is bool:
            self.assumed.append((template if value else f"not {template}", operands))
            return value
        key = template, *map(_identity, operands)
        if key in self.computed:  # an optimizer computes the same for each weight
            return self.computed[key]
        result = self.computed[key] = Scalar(self, value, (template, operands))
        if function is operator.pow:  # the only one whose type depends on its operands' values
            self.assumed.append((f"type({result.name}) is {type(value).__name__}", ()))
        return result
