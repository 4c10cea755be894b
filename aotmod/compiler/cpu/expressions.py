"""What a fused loop computes for each element. llvm/elements.py says what each operation means."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from .algebra import Polynomial

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (torch.float32, torch.float64, *HALVES)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
DTYPES = (*FLOATS, *INTEGERS, torch.bool)

_COMPARISONS = ("lt", "le", "eq", "ne")


class Real(NamedTuple):
    """A float that Python computes from the symbols on each call."""

    text: str
    hint: float


class Expr:
    """A leaf has ``data``: an ``Access`` for a load or an index, a number for a constant, or how to compute one."""

    __slots__ = ("op", "dtype", "args", "data")

    def __init__(self, op: str, dtype: torch.dtype, args: tuple[Expr, ...] = (), data: Any = None) -> None:
        self.op, self.dtype, self.args, self.data = op, dtype, args, data

    def to(self, dtype: torch.dtype) -> Expr:
        if dtype is self.dtype:
            return self
        if self.op == "constant":
            return Expr("constant", dtype, data=_converted(self.data, repr(self.data), self.dtype, dtype))
        return Expr("cast", dtype, (self,))

    def rounded(self, dtype: torch.dtype) -> Expr:
        """Its value as ``dtype`` would hold it, ready for more arithmetic."""
        return self.to(dtype).to(opmath(dtype))

    def __add__(self, other: Operand) -> Expr:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return apply("mul", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Operand) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return apply("div", other, self)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __lt__(self, other: Operand) -> Expr:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return apply("le", other, self)

    def __and__(self, other: Operand) -> Expr:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return apply("or", self, other)

    def __invert__(self) -> Expr:
        return apply("xor", self, True if self.dtype is torch.bool else -1)

    def eq(self, other: Operand) -> Expr:
        return apply("eq", self, other)

    def ne(self, other: Operand) -> Expr:
        return apply("ne", self, other)


Number = bool | int | float | Polynomial | Real
Operand = Expr | Number


def opmath(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which ATen computes for tensors of this one."""
    return torch.float32 if dtype in HALVES else dtype


@functools.lru_cache(maxsize=4096)
def _converted(value: Any, _: str, source: torch.dtype, dtype: torch.dtype) -> Any:
    """The text tells 0.0 from -0.0."""
    return torch.tensor(value, dtype=source, device="cpu").to(dtype).item()


def as_expr(value: Operand) -> Expr:
    """A number has the widest dtype of its kind."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, (Polynomial, Real)):
        return Expr("number", torch.float64 if isinstance(value, Real) else torch.int64, data=value)
    return Expr("constant", {bool: torch.bool, int: torch.int64, float: torch.float64}[type(value)], data=value)


def _unified(operands: Iterable[Operand]) -> tuple[Expr, ...]:
    (dtype,) = {each.dtype for each in operands if isinstance(each, Expr)}
    return tuple(as_expr(each).to(dtype) for each in operands)


def apply(op: str, *operands: Operand) -> Expr:
    """The expressions among the operands have one dtype, which the numbers take too."""
    args = _unified(operands)
    return Expr(op, torch.bool if op in _COMPARISONS else args[0].dtype, args)


def where(condition: Expr, a: Operand, b: Operand) -> Expr:
    args = _unified((a, b))
    return Expr("where", args[0].dtype, (condition, *args))


def nodes(roots: Iterable[Expr]) -> list[Expr]:
    """Each distinct node of some expressions."""
    found = dict.fromkeys(roots)
    pending = list(found)
    while pending:
        for arg in pending.pop().args:
            if arg not in found:
                found[arg] = None
                pending.append(arg)
    return list(found)


def rewriter(leaf: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """A function that copies expressions, with each load and index replaced. What they share stays shared."""

    @functools.cache
    def rewrite(node: Expr) -> Expr:
        args = tuple(map(rewrite, node.args))
        node = node if args == node.args else Expr(node.op, node.dtype, args, node.data)
        return leaf(node) if node.op in ("load", "index") else node

    return rewrite
