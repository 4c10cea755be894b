"""Translates elementwise operators. Each follows ATen's CPU kernel, and rounds 16-bit floats where that does."""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import torch

from ..algebra import Polynomial, Size
from ..expressions import DTYPES, FLOATS, HALVES, INTEGERS, Expr, Number, Operand, Real, apply, as_expr, opmath, where
from ..primitives import View
from .translator import Translator, require, rule

NUMBERS, WIDE_FLOATS = (*FLOATS, *INTEGERS), (torch.float32, torch.float64)
LIBRARY = "log log2 log10 log1p expm1 sin cos tan asin acos atan".split()  # functions that Sleef computes

Input = View | Number
Formula = Callable[..., Operand]


def elementwise(names: str, count: int, dtypes: Collection[torch.dtype] = FLOATS) -> Callable[[Formula], None]:
    """Register ``formula(*operands, *other arguments)``, for a result of one of the ``dtypes``.

    The first ``count`` arguments, whether tensors or numbers, are broadcast and converted to the result's dtype.
    """

    def register(formula: Formula) -> None:
        @rule(names, probed=True)
        def write(t: Translator, out: View, *args: Any) -> None:
            require(out.dtype in dtypes and all(type(arg) not in (View, Polynomial, Real) for arg in args[count:]))
            operands = [None if arg is None else _operand(t, arg, out, out.dtype) for arg in args[:count]]
            t.write(out, formula(*operands, *args[count:]))

    return register


def _given(t: Translator, value: Input, out: View) -> Expr:
    return t.read(value, out.size) if isinstance(value, View) else as_expr(value)


def _operand(t: Translator, value: Input, out: View, dtype: torch.dtype) -> Expr:
    # ATen refuses some numbers that a narrow dtype cannot hold, and a probe sees only this call's.
    require(not isinstance(value, (Polynomial, Real)) or dtype in (*WIDE_FLOATS, torch.bfloat16, torch.int64))
    is_converted = isinstance(value, View) and value.dtype is dtype
    return _given(t, value, out) if is_converted else _given(t, value, out).rounded(dtype)


def _factor(t: Translator, value: Input, out: View) -> Expr:
    """Read the second operand of a product or quotient. ATen does not round it to 16 bits if it is one number."""
    is_one_number = not isinstance(value, View) or all(n == 1 or s == 0 for n, s in zip(value.size, value.stride))
    if is_one_number and out.dtype in HALVES:
        return _given(t, value, out).to(torch.float32)
    return _operand(t, value, out, out.dtype)


def _sum(t: Translator, out: View, a: Input, b: Input, alpha: float, sign: int) -> None:
    require(type(alpha) in (int, float, bool) and (out.dtype is not torch.bool or alpha == 1))
    x, y = (_operand(t, each, out, out.dtype) for each in (a, b))
    if alpha == 1:
        t.write(out, x + y if sign > 0 else x - y)
    else:
        t.write(out, apply("fma", y, as_expr(sign * alpha).rounded(out.dtype), x))


rule("add.Tensor add.Scalar", probed=True)(functools.partial(_sum, sign=1))
rule("sub.Tensor sub.Scalar", probed=True)(functools.partial(_sum, sign=-1))
rule("rsub.Tensor rsub.Scalar", probed=True)(lambda t, out, a, b, alpha: _sum(t, out, b, a, alpha, -1))


@rule("mul.Tensor mul.Scalar", probed=True)
def _multiply(t: Translator, out: View, a: Input, b: Input) -> None:
    t.write(out, _operand(t, a, out, out.dtype) * _factor(t, b, out))


@rule("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode", probed=True)
def _divide(t: Translator, out: View, a: Input, b: Input, rounding: str | None = None) -> None:
    if rounding:
        return _divide_integers(t, out, a, b, "quotient", floors=rounding == "floor")
    t.write(out, _operand(t, a, out, out.dtype) / _factor(t, b, out))


def _divide_integers(t: Translator, out: View, a: Input, b: Input, op: str, floors: bool) -> None:
    require(out.dtype in INTEGERS)
    x, y = (_operand(t, each, out, out.dtype) for each in (a, b))
    if y.op != "constant" or y.data == 0:
        t.check(out.size, y.ne(0))
    result, rest = apply(op, x, y), apply("remainder", x, y)
    if floors:
        result = where(rest.ne(0) & (rest < 0).ne(y < 0), result - 1 if op == "quotient" else result + y, result)
    t.write(out, result)


rule("floor_divide", probed=True)(functools.partial(_divide_integers, op="quotient", floors=True))
rule("remainder.Tensor remainder.Scalar", probed=True)(functools.partial(_divide_integers, op="remainder", floors=True))
rule("fmod.Tensor fmod.Scalar", probed=True)(functools.partial(_divide_integers, op="remainder", floors=False))


def _compare(relation: Callable[[Expr, Expr], Expr], t: Translator, out: View, a: View, b: Input) -> None:
    examples: list[Any] = [
        torch.empty([1] * each.rank, dtype=each.dtype, device="cpu") if isinstance(each, View) else each
        for each in (a, 1 if isinstance(b, Polynomial) else 1.0 if isinstance(b, Real) else b)
    ]
    dtype = torch.result_type(*examples)
    t.write(out, relation(_operand(t, a, out, dtype), _operand(t, b, out, dtype)))


for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    _relation = vars(Expr).get(_name) or vars(Expr)[f"__{_name}__"]
    rule(f"{_name}.Tensor {_name}.Scalar", probed=True)(functools.partial(_compare, _relation))

for _name in ("and", "or", "xor"):
    elementwise(f"logical_{_name}", 2, [torch.bool])(functools.partial(apply, _name))
    elementwise(f"bitwise_{_name}.Tensor bitwise_{_name}.Scalar", 2, DTYPES)(functools.partial(apply, _name))
for _name in ("sqrt", "exp", "tanh", "floor", "ceil", "trunc", "round", *LIBRARY):
    elementwise(_name, 1)(functools.partial(apply, _name))
elementwise("logical_not bitwise_not", 1, DTYPES)(Expr.__invert__)
elementwise("erf", 1, WIDE_FLOATS)(functools.partial(apply, "erf"))  # in 16 bits, ATen's own is 0 near zero
elementwise("neg", 1, NUMBERS)(Expr.__neg__)
elementwise("abs", 1, NUMBERS)(abs)
elementwise("maximum clamp_min.Tensor", 2, DTYPES)(functools.partial(apply, "max"))
elementwise("minimum clamp_max.Tensor", 2, DTYPES)(functools.partial(apply, "min"))
elementwise("reciprocal", 1)(lambda x: 1 / x)
elementwise("rsqrt", 1)(lambda x: 1 / apply("sqrt", x))
elementwise("sign sgn", 1, NUMBERS)(lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype))
elementwise("pow.Tensor_Tensor pow.Scalar", 2, WIDE_FLOATS)(functools.partial(apply, "pow"))
rule("isnan", FLOATS)(lambda t, out, x: t.write(out, (value := t.read(x, out.size)).ne(value)))
rule("isinf", FLOATS)(lambda t, out, x: t.write(out, abs(t.read(x, out.size)).eq(math.inf)))


@rule("clamp clamp.Tensor clamp_min", probed=True)
def _clamp(t: Translator, out: View, x: View, low: Input | None, high: Input | None = None) -> None:
    result = _operand(t, x, out, out.dtype)
    for op, bound in (("max", low), ("min", high)):
        if type(bound) is int and out.dtype in INTEGERS:
            # Some versions of torch wrap a bound that the dtype cannot hold, and others ignore it.
            require(torch.iinfo(out.dtype).min <= bound <= torch.iinfo(out.dtype).max)
        if bound is not None:
            result = apply(op, result, _operand(t, bound, out, out.dtype))
    t.write(out, result)


rule("clamp_max", probed=True)(lambda t, out, x, high: _clamp(t, out, x, None, high))


_POWERS: dict[float, Callable[[Expr], Operand]] = {
    0: lambda x: 1,
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: apply("sqrt", x),
    -0.5: lambda x: 1 / apply("sqrt", x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@rule("pow.Tensor_Scalar", probed=True)
def _power(t: Translator, out: View, x: View, exponent: float) -> None:
    require(type(exponent) in (int, float) and (out.dtype in WIDE_FLOATS or exponent in (1, 2)))
    base = _operand(t, x, out, out.dtype)
    t.write(out, _POWERS[exponent](base) if exponent in _POWERS else apply("pow", base, exponent))


@rule("where.self", [torch.bool], probed=True)
def _where(t: Translator, out: View, condition: View, a: Input, b: Input) -> None:
    t.write(out, where(t.read(condition, out.size), *(_operand(t, each, out, out.dtype) for each in (a, b))))


@rule("masked_fill.Scalar", probed=True)
def _masked_fill(t: Translator, out: View, x: View, mask: View, value: Input) -> None:
    require(mask.dtype is torch.bool)
    _where(t, out, mask, value, x)


def _triangle(keeps: Callable[[Expr, Size], Expr], t: Translator, out: View, x: View, diagonal: Size) -> None:
    t.write(out, where(keeps(t.position(out.size, {-1: 1, -2: -1}), diagonal), t.read(x, out.size), 0))


rule("tril")(functools.partial(_triangle, Expr.__le__))
rule("triu")(functools.partial(_triangle, Expr.__ge__))


def _add_scaled(combine: Callable[[Expr, Expr], Expr], t: Translator, out: View, *args: Input) -> None:
    require(out.dtype in FLOATS)
    x, a, b = (_operand(t, each, out, out.dtype) for each in args[:3])
    t.write(out, x + combine(_given(t, args[3], out).to(x.dtype) * a, b))


rule("addcmul", probed=True)(functools.partial(_add_scaled, Expr.__mul__))
rule("addcdiv", probed=True)(functools.partial(_add_scaled, Expr.__truediv__))


@rule("lerp.Scalar lerp.Tensor", FLOATS, probed=True)
def _lerp(t: Translator, out: View, start: View, end: View, weight: Input) -> None:
    a, b = (_operand(t, each, out, out.dtype) for each in (start, end))
    w = _operand(t, weight, out, out.dtype if isinstance(weight, View) else opmath(out.dtype))
    is_small = abs(w) < 0.5
    t.write(out, apply("fma", where(is_small, w, w - 1), b - a, where(is_small, a, b)))
