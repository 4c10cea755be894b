"""Defines the expressions that a fused loop computes for each element. llvm/elements.py implements their operations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from .algebra import Polynomial

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (torch.float32, torch.float64, *HALVES)
BYTES = (torch.int8, torch.uint8)
INTEGERS = (torch.int64, torch.int32, torch.int16, *BYTES)
DTYPES = (*FLOATS, *INTEGERS, torch.bool)

_COMPARISONS = ("lt", "le", "eq", "ne")


class Real(NamedTuple):
    """Stands for a float that Python computes from the symbols on each call."""

    text: str
    hint: float


def _operator(op: str, swaps: bool = False) -> Callable[[Expr, Operand], Expr]:
    def method(self: Expr, other: Operand) -> Expr:
        return apply(op, other, self) if swaps else apply(op, self, other)

    return method


class Expr:
    """Represents an operation. ``data`` is a load's or index's ``Access``, a constant, or a symbolic number."""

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
        """Round to ``dtype``, and widen again for more arithmetic."""
        return self.to(dtype).to(opmath(dtype))

    __add__ = __radd__ = _operator("add")
    __sub__ = _operator("sub")
    __rsub__ = _operator("sub", swaps=True)
    __mul__ = __rmul__ = _operator("mul")
    __truediv__ = _operator("div")
    __rtruediv__ = _operator("div", swaps=True)
    __lt__ = _operator("lt")
    __le__ = _operator("le")
    __gt__ = _operator("lt", swaps=True)
    __ge__ = _operator("le", swaps=True)
    __and__ = _operator("and")
    __or__ = _operator("or")
    eq = _operator("eq")
    ne = _operator("ne")

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __invert__(self) -> Expr:
        return apply("xor", self, True if self.dtype is torch.bool else -1)


Number = bool | int | float | Polynomial | Real
Operand = Expr | Number


def opmath(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which ATen computes for tensors of this one, as ``at::opmath_type`` does."""
    return torch.float32 if dtype in HALVES else dtype


@functools.lru_cache(maxsize=4096)
def _converted(value: float, _: str, source: torch.dtype, dtype: torch.dtype) -> float:
    """Convert a constant as ``Tensor.to`` does. Its ``repr`` is in the cache's key to tell 0.0 from -0.0."""
    return torch.tensor(value, dtype=source, device="cpu").to(dtype).item()


def as_expr(value: Operand) -> Expr:
    """Wrap a number as an expression of the widest dtype of its kind."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, (Polynomial, Real)):
        return Expr("number", torch.float64 if isinstance(value, Real) else torch.int64, data=value)
    return Expr("constant", {bool: torch.bool, int: torch.int64, float: torch.float64}[type(value)], data=value)


def _unified(operands: Iterable[Operand]) -> tuple[Expr, ...]:
    (dtype,) = {each.dtype for each in operands if isinstance(each, Expr)}
    return tuple(as_expr(each).to(dtype) for each in operands)


def apply(op: str, *operands: Operand) -> Expr:
    """Apply an operation. The expressions among the operands must have one dtype, which the numbers take too."""
    args = _unified(operands)
    return Expr(op, torch.bool if op in _COMPARISONS else args[0].dtype, args)


def where(condition: Expr, a: Operand, b: Operand) -> Expr:
    args = _unified((a, b))
    return Expr("where", args[0].dtype, (condition, *args))


def nodes(roots: Iterable[Expr]) -> list[Expr]:
    found = dict.fromkeys(roots)
    pending = list(found)
    while pending:
        for arg in pending.pop().args:
            if arg not in found:
                found[arg] = None
                pending.append(arg)
    return list(found)


def rewriter(leaf: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """Return a function that copies expressions with each load and index replaced. Shared nodes stay shared."""

    @functools.cache
    def rewrite(node: Expr) -> Expr:
        args = tuple(map(rewrite, node.args))
        node = node if args == node.args else Expr(node.op, node.dtype, args, node.data)
        return leaf(node) if node.op in ("load", "index") else node

    return rewrite
