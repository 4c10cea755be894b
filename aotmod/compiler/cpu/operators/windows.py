"""Translates pooling, and provides the windows over a padded image that convolutions read too."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..algebra import Size, floor_divide, hint, least, minimum
from ..expressions import FLOATS, Expr, apply, as_expr, opmath, where
from ..primitives import View
from .indexing import clamped
from .movement import surround
from .pointwise import WIDE_FLOATS
from .reductions import mean
from .translator import Translator, require, rule

MAX_TAPS = 49  # elements of a window, where each is a load in the code
SAME_SETS = 1024  # bytes. Pixels a multiple of this apart push each other out of the L1 cache, so copies avoid that.

Ints = list[int]


class Window(NamedTuple):
    """Says that along one dimension, tap k of result i reads element ``i * stride + start + k * gap``.

    The start and the gap may be negative.
    """

    taps: int
    stride: int
    start: int
    gap: int

    @property
    def reach(self) -> int:
        return (self.taps - 1) * abs(self.gap)

    @property
    def first(self) -> int:
        """Return the lowest element that is read."""
        return self.start + min((self.taps - 1) * self.gap, 0)

    def offset(self, tap: int) -> int:
        return self.start + tap * self.gap - self.first


def per_dim(numbers: Sequence[Size], count: int) -> list[int]:
    require(len(numbers) in (1, count) and all(type(n) is int for n in numbers))
    return list(map(hint, numbers)) * (count // len(numbers))


def deal(t: Translator, plane: View, x: View, shifts: Ints, strides: Ints, border: float | None = None) -> None:
    """Copy ``x[..., i * stride + shift]`` to ``plane[..., i]`` where both exist, and fill the rest with ``border``."""
    spans, inside = {}, plane
    for dim, shift, stride in zip(range(-len(strides), 0), shifts, strides):
        first = max(-(shift // stride), 0)
        end = minimum(floor_divide(x.size[dim] - 1 - shift, stride) + 1, plane.size[dim])
        if hint(end) <= first:
            if border is not None:
                t.write(plane, border)
            return t.assume_at_least(first, end)
        t.assume_at_least(end, first + 1)
        spans[dim] = first, end - first
        inside, x = inside.narrow(dim, *spans[dim]), x.narrow(dim, first * stride + shift, end - first, stride)
    t.copy(inside if border is None else surround(t, plane, spans, border), x)


def padded(
    t: Translator,
    x: View,
    size: Sequence[Size],
    windows: Sequence[Window],
    border: float,
    dtype: torch.dtype,
    channels_last: bool | None = None,
) -> View:
    """Return the part of ``x`` that the windows cover for results of this size. It is a copy only if it must be."""
    dims, firsts = range(-len(size), 0), [window.first for window in windows]
    lengths = [(n - 1) * window.stride + window.reach + 1 for n, window in zip(size, windows)]
    spans = list(zip(dims, firsts, lengths))
    is_inside = all(first >= 0 and least(x.size[dim] - first - length) >= 0 for dim, first, length in spans)
    channels_last = x.has_channels_last if channels_last is None else channels_last
    is_relaid = channels_last is not x.has_channels_last
    if is_inside and dtype is x.dtype and not is_relaid:
        for span in spans:
            x = x.narrow(*span)
        return x
    shape, room = ([*x.size[: -len(size)], *lengths] for _ in range(2))
    if channels_last and type(room[1]) is int and room[1] * dtype.itemsize % SAME_SETS == 0:
        room[1] += 64 // dtype.itemsize
    copy = t.temporary(room, dtype, channels_last, stays=is_relaid)._replace(size=tuple(shape))
    deal(t, copy, x, firsts, [1] * len(size), border)
    return copy


def taps_of(image: View, size: Sequence[Size], windows: Sequence[Window]) -> Iterator[tuple[Sequence[int], View]]:
    """Yield each tap, and what the results read there of an image that ``padded`` gave."""
    for tap in itertools.product(*(range(window.taps) for window in windows)):
        part = image
        for dim, index, n, window in zip(range(-len(size), 0), tap, size, windows):
            part = part.narrow(dim, window.offset(index), n, window.stride)
        yield tap, part


def _pooled(t: Translator, out: View, x: View, border: float, *geometry: Ints) -> Iterator[tuple[Sequence[int], Expr]]:
    """Yield each tap of a pooling window with its element, for a loop over the result."""
    require(math.prod(geometry[0]) <= MAX_TAPS)
    windows = [Window(taps, stride, -padding, gap) for taps, stride, padding, gap in zip(*geometry)]
    image = padded(t, x, out.size[-2:], windows, border, x.dtype)
    return ((tap, t.read(part, out.size)) for tap, part in taps_of(image, out.size[-2:], windows))


@rule("max_pool2d_with_indices", FLOATS)
def _max_pool(
    t: Translator, out: list[View], x: View, window: Ints, strides: Ints, padding: Ints, gaps: Ints, _: bool
) -> None:
    """Find the first of the largest elements, or the last NaN, as ATen does."""
    geometry = window, strides, padding, gaps = [
        per_dim(each, 2) for each in (window, strides or window, padding, gaps)
    ]
    require(gaps == [1, 1] or padding == [0, 0])
    size, width = out[0].size, x.size[-1]
    top, left = (t.position(size, {dim: strides[dim]}, -padding[dim]) for dim in (-2, -1))
    best = as_expr(-math.inf).to(opmath(x.dtype))
    index, corner = apply("max", top, 0) * width + apply("max", left, 0), top * width + left
    for (i, j), value in _pooled(t, out[0], x, -math.inf, *geometry):
        is_better = (value > best) | value.ne(value)
        best = where(is_better, value, best)
        index = where(is_better, corner + (i * gaps[0] * width + j * gaps[1]), index)
    t.write(out[0], best)
    t.write(out[1], index)


@rule("max_pool2d_with_indices_backward", WIDE_FLOATS)
def _max_pool_backward(
    t: Translator,
    out: View,
    gradient: View,
    _: View,
    window: Ints,
    strides: Ints,
    padding: Ints,
    gaps: Ints,
    *args: Any,
) -> None:
    """Add each gradient at its index. Where the windows tile the image, each element looks for itself instead."""
    window, strides, padding, gaps = (per_dim(each, 2) for each in (window, strides or window, padding, gaps))
    (rows, columns), width, indices = gradient.size[-2:], out.size[-1], args[-1]
    is_covered = out.size[-2:] == (rows * window[0], columns * window[1])
    if is_covered and (strides, padding, gaps) == (window, [0, 0], [1, 1]):
        tiles = out.unflatten(-1, columns, window[1]).unflatten(-3, rows, window[0])
        value, index = (t.read(each.unsqueeze(out.rank - 1, out.rank + 1), tiles.size) for each in (gradient, indices))
        own = t.position(tiles.size, {-4: window[0] * width, -3: width, -2: window[1], -1: 1})
        t.write(tiles, where(index.eq(own), value + 0, 0))
        return
    require(out.stride[-2] == width * out.stride[-1])
    size, area = gradient.size, out.size[-2] * width
    spread = View(out.buffer, size, (*out.stride[:-2], 0, 0), out.offset)
    t.write(out, 0)
    t.write(spread, t.read(gradient, size), clamped(t.read(indices, size), area) * out.stride[-1], accumulate=True)


@rule("avg_pool2d", FLOATS)
def _avg_pool(t: Translator, out: View, x: View, window: Ints, strides: Ints, padding: Ints, *options: object) -> None:
    rounds_up, counts_padding, divisor = options
    geometry = [per_dim(each, 2) for each in (window, strides or window, padding, [1])]
    require(not rounds_up and divisor is None and (counts_padding or geometry[2] == [0, 0]))
    first, *rest = (value for _, value in _pooled(t, out, x, 0, *geometry))
    t.write(out, sum(rest, first) / math.prod(geometry[0]))


@rule("_adaptive_avg_pool2d", FLOATS)
def _adaptive_avg_pool(t: Translator, out: View, x: View, _: list[Size]) -> None:
    """Cover only the case where the windows tile the image."""
    for dim in (x.rank - 1, x.rank - 2):
        length = floor_divide(x.size[dim], out.size[dim])
        require(length * out.size[dim] == x.size[dim])
        x = x.unflatten(dim, out.size[dim], length)
    dims = [x.rank - 3, x.rank - 1]
    t.copy(out.unsqueeze(*dims), mean(t, t.read(x, x.size), x.size, dims))
