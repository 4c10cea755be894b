"""Floats that change or come from tensors, and numbers that differ by layer. Each call computes them again, in Python.

A scalar enters a graph only as an operand, in a 0-d tensor. Any other use fixes its value, or leaves the graph.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from ...plan.constants import encode
from ..python.reads import Reads
from ..torch_api import symbolic

_Text = tuple[str, Sequence[Any]]  # a template, and its operands


class Scalar:
    """``name`` is what a plan calls it, and ``read`` is where it came from, if it has come unchanged.

    A *late* one is learned as the call runs, and a link gives it if it has no source. One that is *restless* has too
    many values for a variant each.
    """

    __lt__: Callable[..., bool]  # these and the other operators are added below
    __gt__: Callable[..., bool]

    step: Any = None  # for one that depends on the index of a rolled loop, and has no name: see turns.py

    def __init__(self, scalars: Scalars, value: Any, source: int | _Text | None, restless: bool = False) -> None:
        self.scalars, self.value, self.is_fixed = scalars, value, False
        operands = source[1] if type(source) is tuple else ()
        self.read = source if isinstance(source, int) else None
        self.is_late = source is None or any(map(scalars.is_late, operands))
        self.is_restless = restless or self.is_late or any(getattr(each, "is_restless", False) for each in operands)
        if source is None or self.is_late:
            self.name = f"m{len(scalars.late)}"
            scalars.late[self.name] = source
        else:
            self.name = f"n{len(scalars.sources)}"
            scalars.sources.append(source)

    @classmethod
    def stepping(cls, scalars: Scalars, value: Any, step: Any) -> Scalar:
        self = cls.__new__(cls)
        self.scalars, self.value, self.step, self.read = scalars, value, step, None
        self.is_fixed = self.is_late = self.is_restless = False
        return self

    def fix(self) -> Any:
        if self.step:
            self.step.turn.give_up()
        if self.read is not None:
            self.scalars.reads.guard(self.read, "const", encode(self.value))
        elif not self.is_fixed:
            self.scalars.assumed.append((f"repr({self.name}) == '{self.value!r}'", ()))
        self.is_fixed = True
        return self.value

    def __index__(self) -> int:
        return operator.index(self.fix())

    def __bool__(self) -> bool:
        return self.scalars.compute(operator.ne, "{} != {}", self, 0)


def _add_method(name: str, function: Callable[..., Any], template: str, reflected: bool = False) -> None:
    def method(self: Scalar, *others: Any) -> Any:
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

# What each gives is of one type, unless it raises.
_FUNCTIONS = "sqrt exp log log2 log10 log1p expm1 sin cos tan tanh atan atan2 erf fabs pow isnan isinf isfinite"
FUNCTIONS = [getattr(math, name) for name in _FUNCTIONS.split()]


def literal(number: int | float) -> str:
    text = repr(number).replace("inf", "math.inf").replace("nan", "math.nan")
    return f"({text})" if text[0] == "-" else text


def value_of(number: Any) -> Any:
    return number.value if type(number) is Scalar else symbolic.hint(number)


def _identity(number: Any) -> Any:
    return id(number) if type(number) is Scalar else (type(number), str(symbolic.expression(number)))


class Scalars:
    """``fix`` fixes any kind of number."""

    def __init__(self, reads: Reads, symbols: symbolic.Symbols, fix: Callable[[Any], Any]) -> None:
        self.reads, self._symbols, self._fix = reads, symbols, fix
        self.late: dict[str, Any] = {}  # the source of each, by its name
        self.sources: list[int | _Text] = []
        self.assumed: list[_Text] = []
        self._computed: dict[tuple[Any, ...], Scalar] = {}

    def is_late(self, number: Any) -> bool:
        return number.is_late if type(number) is Scalar else self._symbols.is_late(number)

    def of(self, number: Any) -> Scalar:
        if type(number) is not Scalar and (key := _identity(number)) not in self._computed:
            self._computed[key] = Scalar(self, value_of(number), ("{}", [number]))
        return number if type(number) is Scalar else self._computed[key]

    def compute(self, function: Callable[..., Any], template: str, *operands: Any) -> Any:
        """A scalar, or for a comparison, its answer with a guard."""
        if step := next((each.step for each in operands if type(each) is Scalar and each.step), None):
            return step.turn.compute(function, template, operands)
        try:
            value = function(*map(value_of, operands))
        except (ArithmeticError, ValueError, TypeError):
            value = None
        is_known = all(type(each) in (int, float) or getattr(each, "is_fixed", False) for each in operands)
        if is_known or type(value) not in (bool, int, float):
            return function(*map(self._fix, operands))
        if type(value) is bool:
            self.assumed.append((template if value else f"not {template}", operands))
            return value
        key = template, *map(_identity, operands)
        if key in self._computed:  # an optimizer computes the same for each weight
            return self._computed[key]
        result = self._computed[key] = Scalar(self, value, (template, operands))
        if function is operator.pow:  # the only one whose type depends on its operands' values
            self.assumed.append((f"type({result.name}) is {type(value).__name__}", ()))
        return result

    def to_python(self, size_text: Callable[[Any], Any]) -> tuple[list[int | str], dict[str, str], list[str]]:
        """A read or an expression for each early scalar, an expression for the late ones, and the conditions on all."""

        def operand(number: Any) -> str:
            if type(number) is Scalar:
                return number.name
            if type(number) in symbolic.SYMBOLIC:
                return f"({size_text(symbolic.expression(number))})"
            return literal(number)

        def write(text: _Text) -> str:
            return text[0].format(*map(operand, text[1]))

        sources = [source if isinstance(source, int) else write(source) for source in self.sources]
        late = {name: write(source) for name, source in self.late.items() if source}
        return sources, late, list(dict.fromkeys(map(write, self.assumed)))
