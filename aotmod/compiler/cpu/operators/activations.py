"""Translates activation functions, dropout and their gradients, by the formulas of ATen's CPU kernels."""

import math

import torch

from ..algebra import product
from ..expressions import FLOATS, Expr, apply, where
from ..primitives import View
from .pointwise import NUMBERS, WIDE_FLOATS, elementwise
from .translator import Translator, require, rule

_GELU_SCALE, _GELU_CUBE = math.sqrt(2 / math.pi), 0.044715


def _sigmoid(x: Expr) -> Expr:
    return 1 / (1 + apply("exp", -x))


def _clamp(x: Expr, low: float | Expr, high: float | Expr) -> Expr:
    return apply("min", apply("max", x, low), high)


elementwise("relu", 1, NUMBERS)(lambda x: apply("max", x, 0))
elementwise("threshold_backward", 2)(lambda g, x, threshold: where(x <= threshold, 0, g))
elementwise("sigmoid", 1)(_sigmoid)
elementwise("sigmoid_backward", 2)(lambda g, y: g * (1 - y) * y)
elementwise("tanh_backward", 2)(lambda g, y: g * (1 - y * y))
elementwise("silu", 1)(lambda x: x / (1 + apply("exp", -x)))
elementwise("silu_backward", 2)(lambda g, x: g * (y := _sigmoid(x)) * (1 + x * (1 - y)))
elementwise("leaky_relu", 1)(lambda x, slope: where(x > 0, x, x * slope))
elementwise("leaky_relu_backward", 2)(lambda g, x, slope, _: where(x > 0, g, g * slope))
elementwise("hardtanh", 3)(_clamp)
elementwise("hardtanh_backward", 2)(lambda g, x, low, high: where((x > low) & (x < high), g, 0))
elementwise("hardsigmoid", 1)(lambda x: _clamp(x + 3, 0, 6) / 6)
elementwise("hardswish", 1)(lambda x: x * _clamp(x + 3, 0, 6) / 6)
elementwise("mish", 1)(lambda x: x * apply("tanh", apply("log1p", apply("exp", x))))


@elementwise("gelu", 1)
def _gelu(x: Expr, approximate: str) -> Expr:
    if approximate == "tanh":
        return 0.5 * x * (1 + apply("tanh", _GELU_SCALE * (x + _GELU_CUBE * (x * x * x))))
    return 0.5 * x * (1 + apply("erf", x * math.sqrt(0.5)))


@elementwise("gelu_backward", 2)
def _gelu_backward(g: Expr, x: Expr, approximate: str) -> Expr:
    if approximate == "tanh":
        y = apply("tanh", _GELU_SCALE * (x + _GELU_CUBE * (x * x * x)))
        return g * (0.5 * (1 + y) + 0.5 * x * (1 - y * y) * (_GELU_SCALE * (1 + 3 * _GELU_CUBE * (x * x))))
    density = apply("exp", x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return g * (0.5 * (1 + apply("erf", x * math.sqrt(0.5))) + x * density)


@elementwise("elu", 1)
def _elu(x: Expr, alpha: float, scale: float, input_scale: float) -> Expr:
    return where(x > 0, x * scale, apply("expm1", x * input_scale) * (alpha * scale))


@elementwise("softplus", 1)
def _softplus(x: Expr, beta: float, threshold: float) -> Expr:
    return where(x * beta > threshold, x, apply("log1p", apply("exp", x * beta)) / beta)


@elementwise("softplus_backward", 2, WIDE_FLOATS)
def _softplus_backward(g: Expr, x: Expr, beta: float, threshold: float) -> Expr:
    z = apply("exp", x * beta)
    return where(x * beta > threshold, g, g * z / (z + 1))


@rule("native_dropout", FLOATS, chooses_layout=True)
def _dropout(t: Translator, out: list[View], x: View, probability: float, is_training: bool | None) -> None:
    require(is_training is not False and type(probability) is float and 0 < probability < 1)
    require(out[1].buffer.extent == product(x.size) and x.size == out[1].size)
    t.copy(out[1], mask := t.draw(out[1], 1 - probability))
    _scale_kept(t, out[0], x, mask, 1 / (1 - probability))


@rule("native_dropout_backward", FLOATS)
def _scale_kept(t: Translator, out: View, x: View, mask: View, scale: float) -> None:
    require(mask.dtype is torch.bool and out.dtype is x.dtype)
    value = t.read(x, out.size)
    t.write(out, value * t.read(mask, out.size).to(value.dtype) * scale)
