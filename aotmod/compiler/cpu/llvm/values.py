"""Writes LLVM instructions as text into the function that is being built.

No optimiser runs, to keep builds fast. Instead a pure instruction is written once, and outside every loop that it does
not depend on. Arithmetic on Python's own ints is left to Python.
"""

from __future__ import annotations

import contextvars
import struct
from collections.abc import Sequence
from typing import Any

FLOAT_KINDS = {"half": "f16", "float": "f32", "double": "f64"}  # with the suffix of their intrinsics


class Value:
    """Names an LLVM value. ``kind`` is its element type. A scalar has no ``lanes``, and a constant no ``owner``."""

    __slots__ = ("name", "kind", "lanes", "owner", "depth")

    def __init__(self, name: str, kind: str, lanes: int = 0, owner: Body | None = None, depth: int = 0) -> None:
        self.name, self.kind, self.lanes, self.owner, self.depth = name, kind, lanes, owner, depth

    @property
    def type(self) -> str:
        return type_of(self.kind, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a value is not known until the code runs")

    def __add__(self, other: Operand) -> Value:
        if _is(other, 0):
            return self
        if self.kind == "ptr":
            offset = as_value(other)
            return instruction("getelementptr i8, {0}, {1}", "ptr", offset.lanes, self, offset)
        return binary("fadd" if self.kind in FLOAT_KINDS else "add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return self if _is(other, 0) else binary("fsub" if self.kind in FLOAT_KINDS else "sub", self, other)

    def __rsub__(self, other: float) -> Value:
        return constant(other, self.kind) - self

    def __mul__(self, other: Operand) -> Any:
        if self.kind in FLOAT_KINDS:
            return binary("fmul", self, other)
        return 0 if _is(other, 0) else self if _is(other, 1) else binary("mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return binary("fdiv", self, other)

    def __rtruediv__(self, other: float) -> Value:
        return binary("fdiv", other, self)

    def __floordiv__(self, other: Operand) -> Value:
        """Divide numbers that are not negative. ``%`` has the same limit."""
        return self if _is(other, 1) else binary("udiv", self, other)

    def __rfloordiv__(self, other: Operand) -> Value:
        return binary("udiv", other, self)

    def __mod__(self, other: Operand) -> Any:
        return 0 if _is(other, 1) else binary("urem", self, other)

    def __rmod__(self, other: Operand) -> Value:
        return binary("urem", other, self)

    def __neg__(self) -> Value:
        return instruction("fneg {0}", self.kind, self.lanes, self) if self.kind in FLOAT_KINDS else 0 - self

    def __and__(self, other: Operand) -> Any:
        return (self if other else False) if type(other) is bool else binary("and", self, other)

    def __or__(self, other: Operand) -> Any:
        return (True if other else self) if type(other) is bool else binary("or", self, other)

    def __lshift__(self, other: Operand) -> Value:
        return binary("shl", self, other)

    def __rshift__(self, other: Operand) -> Value:
        return binary("lshr", self, other)

    def __lt__(self, other: Operand) -> Value:
        return compare("olt" if self.kind in FLOAT_KINDS else "slt", self, other)

    def __le__(self, other: Operand) -> Value:
        return compare("ole" if self.kind in FLOAT_KINDS else "sle", self, other)

    def __gt__(self, other: Operand) -> Value:
        return compare("ogt" if self.kind in FLOAT_KINDS else "sgt", self, other)

    def __ge__(self, other: Operand) -> Value:
        return compare("oge" if self.kind in FLOAT_KINDS else "sge", self, other)

    __radd__, __rmul__, __rand__, __ror__ = __add__, __mul__, __and__, __or__


Operand = Value | int | float
Int = Any  # an int where it is known as the code is written, and otherwise a Value, which is never `==` to an int
Bool = Any  # likewise


class Scope:
    """Holds the lines of a function, a loop's body or a branch. Nothing is hoisted out of a branch."""

    def __init__(self, floor: int) -> None:
        self.lines: list[str] = []
        self.known: dict[str, Value] = {}
        self.floor = floor  # the depth of the innermost branch


class Body:
    """Holds a function that is being built. Another function's values are ``captured`` through its context."""

    def __init__(self) -> None:
        self.scopes, self.count = [Scope(0)], 0
        self.allocas: list[str] = []
        self.declarations: set[str] = set()
        self.externals: set[str] = set()
        self.callees: dict[str, Any] = {}
        self.captured: dict[Value, Value] = {}
        self.context_size = 0  # words that it needs to pass captured values to its callees

    def fresh(self) -> str:
        self.count += 1
        return f"v{self.count}"

    def own(self, value: Value) -> Value:
        if value.owner is None or value.owner is self:
            return value
        if value not in self.captured:
            place, name = self.fresh(), self.fresh()
            self.scopes[0].lines.append(f"%{place} = getelementptr i64, ptr %context, i64 {len(self.captured)}")
            self.scopes[0].lines.append(f"%{name} = load {value.type}, ptr %{place}")
            self.captured[value] = Value(f"%{name}", value.kind, value.lanes, self)
        return self.captured[value]


building: contextvars.ContextVar[Body] = contextvars.ContextVar("the function being built")


def _is(operand: Operand, number: int) -> bool:
    return type(operand) is int and operand == number


def type_of(kind: str, lanes: int) -> str:
    return f"<{lanes} x {kind}>" if lanes else kind


def suffix(kind: str, lanes: int) -> str:
    """Spell a type as the name of an LLVM intrinsic does."""
    return (f"v{lanes}" if lanes else "") + {**FLOAT_KINDS, "ptr": "p0"}.get(kind, kind)


def instruction(template: str, kind: str, lanes: int, *operands: Value, is_pure: bool = True) -> Value:
    body = building.get()
    operands = tuple(map(body.own, operands))
    text, depth = template.format(*operands), len(body.scopes) - 1
    if is_pure:
        depth = max([body.scopes[-1].floor, *(each.depth for each in operands)])
        for scope in body.scopes[: depth + 1]:
            if text in scope.known:
                return scope.known[text]
    value = Value(f"%{body.fresh()}", kind, lanes, body, depth)
    body.scopes[depth].lines.append(text if kind == "void" else f"{value.name} = {text}")
    if is_pure:
        body.scopes[depth].known[text] = value
    return value


def statement(template: str, *operands: Value) -> None:
    instruction(template, "void", 0, *operands, is_pure=False)


def constant(number: float, kind: str, lanes: int = 0) -> Value:
    if kind in FLOAT_KINDS:
        exact = struct.unpack("f", struct.pack("f", number))[0] if kind == "float" else float(number)
        name = f"0x{struct.pack('>d', exact).hex()}"
    else:
        bits = int(kind[1:])
        name = str((int(number) + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1))
    return Value(f"splat ({kind} {name})" if lanes else name, kind, lanes)


def vector(numbers: Sequence[int], kind: str = "i32") -> Value:
    return Value(f"<{', '.join(f'{kind} {int(n)}' for n in numbers)}>", kind, len(numbers))


def as_value(operand: Operand, kind: str = "i64") -> Value:
    return operand if isinstance(operand, Value) else constant(operand, "i1" if type(operand) is bool else kind)


def splat(value: Value, lanes: int) -> Value:
    if value.lanes == lanes:
        return value
    if value.owner is None:
        return Value(f"splat ({value})", value.kind, lanes)
    one = instruction(f"insertelement {type_of(value.kind, lanes)} poison, {{0}}, i32 0", value.kind, lanes, value)
    return shuffle(one, one, [0] * lanes)


def alike(*operands: Operand) -> list[Value]:
    """Give numbers and scalars the type of the vectors among the operands."""
    values = [each for each in operands if isinstance(each, Value)]
    kind, lanes = values[0].kind if values else "i64", max((each.lanes for each in values), default=0)
    return [splat(each, lanes) if isinstance(each, Value) else constant(each, kind, lanes) for each in operands]


def binary(op: str, *operands: Operand) -> Value:
    a, b = alike(*operands)
    return instruction(f"{op} {{0}}, {{1.name}}", a.kind, a.lanes, a, b)


def compare(relation: str, *operands: Operand) -> Value:
    a, b = alike(*operands)
    return instruction(f"{'f' if a.kind in FLOAT_KINDS else 'i'}cmp {relation} {{0}}, {{1.name}}", "i1", a.lanes, a, b)


def equal(a: Int, b: Int) -> Bool:
    return compare("eq", a, b) if isinstance(a, Value) or isinstance(b, Value) else a == b


def negated(condition: Bool) -> Bool:
    return binary("xor", condition, 1) if isinstance(condition, Value) else not condition


def select(condition: Bool, a: Any, b: Any) -> Any:
    if not isinstance(condition, Value):
        return a if condition else b
    x, y = (splat(each, condition.lanes or each.lanes) for each in alike(a, b))
    return instruction("select {0}, {1}, {2}", x.kind, x.lanes, condition, x, y)


def smaller(a: Int, b: Int) -> Int:
    """Return the smaller, or ``b`` if either is NaN. ``larger`` treats NaN the same way."""
    return select(a < b, a, b)


def larger(a: Int, b: Int) -> Int:
    return select(a > b, a, b)


def ceil_div(a: Int, b: Int) -> Int:
    return (a + (b - 1)) // b


def convert(op: str, value: Value, kind: str, lanes: int | None = None) -> Value:
    lanes = value.lanes if lanes is None else lanes
    return instruction(f"{op} {{0}} to {type_of(kind, lanes)}", kind, lanes, value)


def shuffle(a: Value, b: Value, places: Sequence[int]) -> Value:
    return instruction("shufflevector {0}, {1}, {2}", a.kind, len(places), a, b, vector(places))


def lane(value: Value, index: int) -> Value:
    return instruction(f"extractelement {{0}}, i32 {index}", value.kind, 0, value) if value.lanes else value


def call(name: str, kind: str, lanes: int, *args: Value, is_pure: bool = True) -> Value:
    """Call an intrinsic, or a function that is defined elsewhere."""
    result = type_of(kind, lanes)
    building.get().declarations.add(f"declare {result} @{name}({', '.join(arg.type for arg in args)})")
    operands = ", ".join(f"{{{index}}}" for index in range(len(args)))
    return instruction(f"call {result} @{name}({operands})", kind, lanes, *args, is_pure=is_pure and kind != "void")


def external(name: str, kind: str, lanes: int, *args: Value, is_pure: bool = False) -> Value:
    """Call a function of libtorch or of the C library."""
    building.get().externals.add(name)
    return call(name, kind, lanes, *args, is_pure=is_pure)


def intrinsic(name: str, *operands: Operand) -> Value:
    """Call an intrinsic whose operands and result all have one type."""
    args = alike(*operands)
    return call(f"llvm.{name}.{suffix(args[0].kind, args[0].lanes)}", args[0].kind, args[0].lanes, *args)


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """Return ``a * b + c``, with one rounding where the CPU can."""
    return intrinsic("fmuladd", a, b, c)
