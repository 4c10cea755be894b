"""Translates nearest and linear interpolation, and their gradients, with the indices of ATen's CPU kernels."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..algebra import hint
from ..expressions import FLOATS, Expr, apply, as_expr, opmath
from ..primitives import View
from .pointwise import WIDE_FLOATS
from .translator import Translator, require, require_same_dtype, rule

MIN_CHANNELS = 8  # from which a vector's lanes are channels, so that no gather is needed

Source = tuple[Expr, Expr | None]  # the offset of an element of the input, and its weight


def _sources(t: Translator, large: View, small: View, dim: int, aligns: bool | None, scale: Any) -> list[Source]:
    """Return what each element along a dimension of the result is made of. ``aligns`` is None for the nearest."""
    length, count = small.size[dim], large.size[dim]
    require(scale is None or (type(scale) is float and scale > 0))
    require(aligns is not None or large.dtype is not torch.float64)  # ATen's kernels then differ on the nearest
    dtype = opmath(large.dtype)
    real = lambda number: as_expr(number).to(dtype)
    if scale is not None and not aligns:  # where a size is kept or doubled, only some of ATen's kernels heed the scale
        t.assume_equal(count, length * int(scale) if scale.is_integer() else count)
        if not scale.is_integer():
            require(type(count) is type(length) is int and count not in (length, 2 * length))
    if aligns is not None:  # a dimension that keeps its size is copied by some kernels, and weighted by others
        t.assume_at_least(*((count, length + 1) if hint(count) > hint(length) else (length, count + 1)))
    if aligns:
        t.assume_at_least(count, 2)
    step = real(length - 1) / real(count - 1) if aligns else real(1 / scale) if scale else real(length) / real(count)
    size = [n if each == dim else 1 for each, n in enumerate(large.size)]
    place = t.position(size, {dim: 1}).to(dtype)
    place = place * step if aligns is not False else apply("max", apply("fma", step, place + 0.5, -0.5), 0)
    index = apply("min", place.to(torch.int64), length - 1)
    table = lambda value: t.read(t.write(t.temporary(size, value.dtype, stays=True), value), large.size)
    if aligns is None:
        return [(table(index * small.stride[dim]), None)]
    weight = apply("min", apply("max", place - index.to(dtype), 0), 1)
    following = apply("min", index + 1, length - 1)
    return [
        (table(index * small.stride[dim]), table(1 - weight)),
        (table(following * small.stride[dim]), table(weight)),
    ]


def _corners(t: Translator, large: View, small: View, is_linear: bool, options: Sequence[Any]) -> Iterator[Source]:
    require_same_dtype(large, small)
    aligns, scales = (options[0], options[1:]) if is_linear else (None, options)
    along = [_sources(t, large, small, dim, aligns, scale) for dim, scale in enumerate(scales, 2)]
    for corner in itertools.product(*along):
        (place, *places), (weight, *weights) = zip(*corner)
        yield sum(places, place), weight and math.prod(weights, start=weight)


def _spread(small: View, large: View) -> View:
    return View(small.buffer, large.size, (*small.stride[:2], *[0] * (small.rank - 2)), small.offset)


def _with_channels_last(t: Translator, out: View, x: View) -> tuple[View, View]:
    if hint(x.size[1]) < MIN_CHANNELS:
        return out, x
    copy = x if x.has_channels_last else t.copy(t.temporary(x.size, x.dtype, channels_last=True, stays=True), x)
    out = t.with_channels_last(out)
    out.buffer.stays = True
    return out, copy


def _resize(is_linear: bool, t: Translator, out: View, x: View, _: object, *options: Any) -> None:
    out, x = _with_channels_last(t, out, x)
    result = None
    for place, weight in _corners(t, out, x, is_linear, options):
        value = t.read(_spread(x, out), out.size, place)
        result = apply("fma", value, weight, result) if result and weight else value * weight if weight else value
    t.write(out, result or 0)


def _resize_backward(is_linear: bool, t: Translator, out: View, gradient: View, _: Any, __: Any, *options: Any) -> None:
    out, gradient = _with_channels_last(t, out, gradient)
    value = t.read(gradient, gradient.size)
    t.write(out, 0)
    for place, weight in _corners(t, gradient, out, is_linear, options):
        t.write(_spread(out, gradient), value * weight if weight else value, place, accumulate=True)


for _name in ("nearest1d", "nearest2d", "nearest3d", "linear1d", "bilinear2d"):
    _is_linear = "linear" in _name
    rule(f"upsample_{_name}", WIDE_FLOATS if _is_linear else FLOATS)(functools.partial(_resize, _is_linear))
    rule(f"upsample_{_name}_backward", WIDE_FLOATS)(functools.partial(_resize_backward, _is_linear))
