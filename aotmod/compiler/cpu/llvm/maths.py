"""Writes transcendental functions: ``exp``, ``tanh`` and ``erf`` inline in float32, the rest as calls of Sleef.

Each polynomial is a minimax fit of the relative error. test_maths.py holds them to 4 units in the last place.
"""

import math
from collections.abc import Sequence

from ....runtime.native.target import address_of
from . import values
from .control import target
from .values import Value, convert, external, fma, larger, select, shuffle, smaller

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_LN2 = 0.693359375, -2.12194440e-4  # in two parts, the first of which any exponent multiplies exactly
_EXP = 1, 1, 0.499999934, 0.166665205, 0.0416683899, 0.00836873558, 0.00138145597  # within ln(2) / 2 of zero

_TANH = 1, -0.333332819, 0.13331442, -0.0537396962, 0.0206390223, -0.00570491085  # in x * x, below 0.625

# x * P(x * x) / Q(x * x), and the x from which the function is 1
_ERF = (
    (1.12837915, 0.190406996, 0.0527487992, 3.76564132e-3, 2.84883556e-4, 2.05008689e-6),
    (1, 0.502076548, 0.114109336, 0.0149692651, 1.16254195e-3, 3.80917545e-5),
    3.92,
)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = fma(result, x, coefficient)
    return result


def _reduced(x: Value) -> tuple[Value, Value]:
    """Split ``exp(x)`` into a factor near 1 and a power of two, whose exponent is in the low bits of an int."""
    shifted = fma(x, math.log2(math.e), _ROUNDER)
    power = shifted - _ROUNDER
    return _polynomial(fma(power, -_LN2[1], fma(power, -_LN2[0], x)), _EXP), convert("bitcast", shifted, "i32")


def _two_to(power: Value) -> Value:
    return convert("bitcast", (power + 127) << 23, "float")


def exp(x: Value) -> Value:
    if x.kind != "float":
        return library("exp", x)
    vanishes = x < -104.0  # such as a masked score. Some CPUs are slow to multiply their way down to zero.
    near_one, power = _reduced(select(vanishes, 0.0, smaller(89.0, x)))
    half = values.binary("ashr", power, 1)  # two factors, since one could not reach the smallest and largest results
    return select(vanishes, 0.0, near_one * _two_to(half) * _two_to(power - half))


def softmax_weight(x: Value) -> Value:
    """Return ``exp(x)`` for an x at most barely above zero. A result too small to count beside 1 may become zero."""
    if x.kind != "float":
        return library("exp", x)
    near_one, power = _reduced(x)
    return select(x < -87.0, 0.0, near_one * _two_to(power))


def tanh(x: Value) -> Value:
    """Away from zero, compute the distance from 1, on which ``1 - tanh(x) ** 2`` depends in every bit."""
    if x.kind != "float":
        return library("tanh", x, error="u35")
    size = smaller(10.0, values.intrinsic("fabs", x))
    near_one, power = _reduced(size + size)
    far = 1.0 - 2.0 / fma(near_one, _two_to(power), 1.0)
    return values.intrinsic("copysign", select(size < 0.625, size * _polynomial(size * size, _TANH), far), x)


def erf(x: Value) -> Value:
    if x.kind != "float":
        return library("erf", x)
    (above, below, limit), square = _ERF, x * x
    ratio = smaller(1.0, larger(-1.0, x * _polynomial(square, above) / _polynomial(square, below)))
    return select(square >= limit * limit, values.intrinsic("copysign", 1.0, x), ratio)


def library(name: str, *operands: Value, error: str = "u10") -> Value:
    """Call libtorch's Sleef function on each register or, if it has none, the C library's on each element.

    ``error`` is the bound in Sleef's name, in tenths of a unit in the last place.
    """
    args = values.alike(*operands)
    kind, lanes = args[0].kind, args[0].lanes
    width = target.get().vector_bytes // (4 if kind == "float" else 8)
    symbol = f"Sleef_{name}{kind[0]}{width}_{error}"
    if lanes and target.get().vector_bytes > 16 and address_of(symbol):
        registers = ([(start + i) % lanes for i in range(width)] for start in range(0, lanes, width))
        parts = [external(symbol, kind, width, *(shuffle(a, a, at) for a in args), is_pure=True) for at in registers]
        while len(parts) > 1:
            parts = [shuffle(a, b, range(2 * a.lanes)) for a, b in zip(parts[::2], parts[1::2])]
        return shuffle(parts[0], parts[0], range(lanes))
    symbol = f"{name}f" if kind == "float" else name
    scalars = ([values.lane(a, i) for a in args] for i in range(lanes or 1))
    first, *rest = (external(symbol, kind, 0, *each, is_pure=True) for each in scalars)
    result = values.splat(first, lanes)
    for index, each in enumerate(rest, 1):
        result = values.instruction(f"insertelement {{0}}, {{1}}, i32 {index}", kind, lanes, result, each)
    return result
