"""Wraps ``ShapeEnv``: symbolic sizes, their guards, and the ``FakeTensorMode`` that they belong to."""

import contextlib
import functools
import math
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._guards import TracingContext, tracing
from torch._subclasses import fake_tensor
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.interp import _run_sympy_handler
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import bound_sympy

from . import fake_kernels  # noqa: F401
from .fake_mode import fake_mode
from .isolation import isolated, keep_forks_usable

_Sizes = Sequence[torch.SymInt | int]

SYMBOLIC: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}

_OPERATORS = "add mul floordiv mod truediv pow abs eq ne lt le gt ge and_ or_".split()
# The function on numbers for each of sympy's, by its name in `torch.utils._sympy.interp`.
_ARITHMETIC = {
    **{name: getattr(operator, name) for name in _OPERATORS},
    **{name: getattr(torch, f"_sym_{name}") for name in "sqrt log2 cos sin tan cosh sinh tanh acos asin atan".split()},
    **{"python_mod": operator.mod, "int_truediv": operator.truediv, "pow_by_natural": operator.pow},
    **{"bitwise_and": operator.and_, "bitwise_or": operator.or_, "bitwise_xor": operator.xor},
    **{"minimum": torch.sym_min, "maximum": torch.sym_max, "not_": torch.sym_not, "to_dtype": torch.sym_float},
    **{"floor_to_int": math.floor, "ceil_to_int": math.ceil, "trunc_to_int": math.trunc},
}


class _Env(ShapeEnv):
    """An *unbacked* int is known only from tensor values as the call runs. Here it has a hint all the same."""

    hints: dict[sympy.Symbol, int]
    unbacked: dict[sympy.Symbol, int]  # their hints, in the order in which they are learned
    is_oblivious = True
    allow_scalar_outputs = allow_dynamic_output_shape_ops = False

    def evaluate_sym_node(self, sym_node: SymNode, *args: Any, fallback_value: Any = None, **kwargs: Any) -> Any:
        """Where torch has a branch that is right for any size, take it for an unbacked 0 or 1 too, with no guard."""
        may_skip_guard = self.unbacked and self.is_oblivious and fallback_value is not None
        if may_skip_guard and not self.unbacked.keys().isdisjoint(sym_node.expr.free_symbols):
            usual = {symbol: hint + 2 * (hint in (0, 1)) for symbol, hint in self.unbacked.items()}
            answer = sym_node.expr.xreplace(self.hints | usual)
            if not getattr(answer, "free_symbols", ()) and bool(answer) is fallback_value:
                return fallback_value
        return super().evaluate_sym_node(sym_node, *args, **kwargs | {"fallback_value": fallback_value})

    def _get_user_frame(self) -> None:
        """Do nothing. torch's version imports Inductor to find the user's frame, for messages that nobody sees."""

    def _set_replacement(self, a: sympy.Symbol, tgt: sympy.Expr, msg: str) -> None:
        """Never write a symbol in terms of an unbacked one that is learned later. The guard stands either way."""
        order = list(self.unbacked)
        later = order[order.index(a) :] if a in order else order
        if tgt.free_symbols.isdisjoint(later) and (a not in self.hints or tgt.free_symbols <= self.hints.keys()):
            super()._set_replacement(a, tgt, msg)
        elif tgt in later and a in self.hints:
            super()._set_replacement(tgt, a, msg)


class Symbols:
    """Holds a ``FakeTensorMode``, and the symbols that its tensors' sizes are made of."""

    def __init__(self) -> None:
        keep_forks_usable()
        self._env = _Env(duck_shape=False)
        self.mode = fake_mode(self._env)
        self.values: list[Any] = []
        self.hints: dict[sympy.Symbol, int] = {}  # by sympy symbol, in the order of `values`
        self.unbacked: dict[sympy.Symbol, int] = {}
        self.sizes: set[sympy.Symbol] = set()  # the unbacked symbols that are never negative
        self._env.hints, self._env.unbacked = self.hints, self.unbacked

    def add(self, hint: int, is_size: bool) -> torch.SymInt:
        """Add a symbol. A size is at least 2, and any other int has no bounds."""
        source = ConstantSource(f"s{len(self.values)}")
        create = self._env.create_symbol if is_size else self._env.create_unspecified_symbol
        symbol = create(hint, source, DimDynamic.DYNAMIC)
        self.hints[symbol] = hint
        self.values.append(self._env.create_symintnode(symbol, hint=hint, source=source))
        return self.values[-1]

    def add_unbacked(self, hint: int, is_size: bool) -> torch.SymInt:
        number = self.add(hint, is_size=False)
        self.unbacked[expression(number)] = hint
        if is_size:
            self.sizes.add(expression(number))
            self._env.constrain_symbol_range(expression(number), 0, int_oo)
        return number

    def is_unbacked(self, number: object) -> bool:
        return not self.unbacked.keys().isdisjoint(getattr(expression(number), "free_symbols", ()))

    def guard_unbacked_exactly(self) -> None:
        self._env.is_oblivious = False

    @contextlib.contextmanager
    def unknown_sizes(self) -> Iterator[None]:
        """Let fake kernels return sizes that depend on values. Those have no hint, and must not be kept."""
        with mock.patch.multiple(self._env, allow_scalar_outputs=True, allow_dynamic_output_shape_ops=True):
            with self._env.ignore_fresh_unbacked_symbols():
                yield

    def tensor(self, size: _Sizes, stride: _Sizes, dtype: torch.dtype, device: torch.device | str) -> torch.Tensor:
        size, stride = (
            [int(n) if getattr(expression(n), "is_Integer", False) else n for n in ns] for ns in (size, stride)
        )
        with torch._C._DisableTorchDispatch():  # through the modes, it would take several times as long
            empty = torch.empty_strided(size, stride, dtype=dtype, device="meta")
            return fake_tensor.FakeTensor(self.mode, empty, torch.device(device))

    def dense(self, size: _Sizes, order: list[int] | None, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Return a dense fake tensor whose dimensions lie in memory in this order, outermost first."""
        stride: list[torch.SymInt | int] = [0] * len(size)
        span: torch.SymInt | int = 1
        for dim in reversed(order or range(len(size))):
            stride[dim], span = span, span * size[dim]
        return self.tensor(size, stride, dtype, device)

    def guard_count(self) -> int:
        return len(self._env.guards)

    def symbols_in_guard(self, index: int) -> set[sympy.Symbol]:
        return self._env.guards[index].expr.free_symbols

    def simplest(self, expr: sympy.Expr) -> sympy.Expr:
        return self._env.replace(expr)

    def conditions(self, names: dict[sympy.Symbol, str]) -> list[str]:
        """Return, as Python source, every assumption that involves only the named symbols."""
        found, ranges = [], self._env.var_to_range
        for symbol, name in names.items():
            if self.simplest(symbol) != symbol:
                if self.simplest(symbol).free_symbols <= names.keys():
                    found.append(f"{name} == {to_python(self.simplest(symbol), names)}")
                continue
            bounds = [(">=", ranges[symbol].lower), ("<=", ranges[symbol].upper)]
            if symbol in self.sizes and ranges[symbol].lower == 0:
                del bounds[0]  # a size is never negative
            found += [f"{name} {relation} {bound}" for relation, bound in bounds if bound.is_Integer]
        for guard in self._env.guards:
            expr = self.simplest(guard.expr)
            if expr.free_symbols <= names.keys() and not self.follows_from_bounds(expr):
                found.append(str(to_python(expr, names)))
        return list(dict.fromkeys(found))

    def follows_from_bounds(self, expr: sympy.Basic) -> bool:
        try:
            return bool(bound_sympy(expr, self._env.var_to_range).lower)
        except Exception:  # no rule for this function
            return False

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        with isolated(), tracing(TracingContext(self.mode)):
            yield

    @contextlib.contextmanager
    def faking(self) -> Iterator[None]:
        with isolated(), self.mode, enable_python_dispatcher():
            yield


def expression(value: Any) -> sympy.Expr:
    """Return the sympy expression of a SymInt, SymFloat or SymBool, and any other value as it is."""
    return value.node.expr if type(value) in SYMBOLIC else value


def unfold(expr: sympy.Basic, operand: Callable[[sympy.Basic], object], apply: Callable[..., object]) -> Any:
    """Compute the outermost operation as ``apply(function, *operands)``, or return a constant as a Python number."""
    if not expr.args and not expr.is_Symbol:
        return int(expr) if expr.is_Integer else float(expr) if expr.is_Number else bool(expr)

    def run(function: Callable[..., object], *operands: object) -> object:
        return apply(function, *(each for each in operands if not isinstance(each, torch.dtype)))

    analysis = types.SimpleNamespace(**{name: functools.partial(run, each) for name, each in _ARITHMETIC.items()})
    return _run_sympy_handler(analysis, list(map(operand, expr.args)), expr)


def symbol_of(number: torch.SymInt) -> sympy.Symbol:
    """Return the symbol that a SymInt was made with, whatever it has since been found equal to."""
    return number.node._expr


def hint(value: Any) -> Any:
    return value.node.hint if type(value) in SYMBOLIC else value


def hints(value: Any) -> Any:
    """Return the hint of a number, or the hints of a tuple of numbers."""
    return tuple(map(hint, value)) if isinstance(value, tuple) else hint(value)


def to_python(expr: sympy.Basic | int, names: dict[sympy.Symbol, str]) -> int | str:
    if isinstance(expr, int) or expr.is_Integer:
        return int(expr)

    class Printer(PythonPrinter):
        def _print_Symbol(self, symbol: sympy.Symbol) -> str:
            return names[symbol]

    return Printer().doprint(expr)
