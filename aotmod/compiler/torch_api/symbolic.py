"""Symbolic sizes, and the fake mode that they belong to."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch._functorch.config
import torch._inductor.config
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._guards import TracingContext, tracing
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.reference import PythonReferenceAnalysis
from torch.utils._sympy.value_ranges import bound_sympy

from .isolation import isolated

SYMBOLIC: dict[Any, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


class _PythonArithmetic(PythonReferenceAnalysis):
    """torch's own leaves these two to sympy."""

    int_truediv = staticmethod(operator.truediv)
    trunc_to_int = staticmethod(lambda x, dtype: math.trunc(x))


class Symbols:
    """A fake mode, and the symbols that its tensors' sizes are made of."""

    def __init__(self) -> None:
        self._env = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False)
        with torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
            self.mode = fake_tensor.FakeTensorMode(shape_env=self._env, allow_fallback_kernels=False)
        self.values: list[Any] = []
        self.hints: dict[Any, int] = {}  # by sympy symbol, in the order of `values`

    def add(self, hint: int, is_size: bool) -> Any:
        """A size is at least 2. Any other int has no bounds."""
        source = ConstantSource(f"s{len(self.values)}")
        create = self._env.create_symbol if is_size else self._env.create_unspecified_symbol
        symbol = create(hint, source, DimDynamic.DYNAMIC)
        self.hints[symbol] = hint
        self.values.append(self._env.create_symintnode(symbol, hint=hint, source=source))
        return self.values[-1]

    def tensor(self, size: Sequence[Any], stride: Sequence[Any], dtype: torch.dtype, device: Any) -> torch.Tensor:
        size, stride = (
            [int(n) if getattr(expression(n), "is_Integer", False) else n for n in ns] for ns in (size, stride)
        )
        with self.mode:
            return torch.empty_strided(size, stride, dtype=dtype, device=device)

    def recompute(self, number: Any) -> Any:
        """The same number, computed from the symbols, so that a graph which is being recorded learns how."""
        return sympy_interp(_PythonArithmetic, dict(zip(self.hints, self.values)), expression(number))

    def guard_count(self) -> int:
        return len(self._env.guards)

    def symbols_in_guard(self, index: int) -> set[Any]:
        return self._env.guards[index].expr.free_symbols

    def simplest(self, expr: Any) -> Any:
        return self._env.replace(expr)

    def conditions(self, names: dict[Any, str]) -> list[str]:
        """All that was assumed of the named symbols alone."""
        found, ranges = [], self._env.var_to_range
        for symbol, name in names.items():
            if self.simplest(symbol) != symbol:
                if self.simplest(symbol).free_symbols <= names.keys():
                    found.append(f"{name} == {to_python(self.simplest(symbol), names)}")
                continue
            bounds = (">=", ranges[symbol].lower), ("<=", ranges[symbol].upper)
            found += [f"{name} {relation} {bound}" for relation, bound in bounds if bound.is_Integer]
        for guard in self._env.guards:
            expr = self.simplest(guard.expr)
            if expr.free_symbols <= names.keys() and not self.follows_from_bounds(expr):
                found.append(str(to_python(expr, names)))
        return list(dict.fromkeys(found))

    def follows_from_bounds(self, expr: Any) -> bool:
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


def expression(value: Any) -> Any:
    """The sympy form of a SymInt, SymFloat or SymBool. Any other value is left as it is."""
    return value.node.expr if type(value) in SYMBOLIC else value


def hint(value: Any) -> Any:
    return value.node.hint if type(value) in SYMBOLIC else value


def hints(value: Any) -> Any:
    """The same, for a number or a tuple of them."""
    return tuple(map(hint, value)) if isinstance(value, tuple) else hint(value)


def to_python(expr: Any, names: dict[Any, str]) -> int | str:
    class Printer(PythonPrinter):
        def _print_Symbol(self, symbol: Any) -> str:
            return names[symbol]

    return int(expr) if isinstance(expr, int) or expr.is_Integer else Printer().doprint(expr)
