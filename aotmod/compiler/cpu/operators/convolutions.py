"""Translates convolutions, transposed ones and their gradients. All are made of one operation, ``_correlate``."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from ..algebra import Size, floor_divide, hint, product
from ..expressions import FLOATS, HALVES, apply, opmath
from ..primitives import Product, View, Winograd, dense_strides
from .linear import leave_to_libraries
from .reductions import total
from .translator import Translator, require, require_same_dtype, rule
from .windows import MAX_TAPS, Window, deal, padded, per_dim, taps_of

MIN_WINOGRAD_CHANNELS, MIN_WINOGRAD_PIXELS = 16, 144  # with fewer, the transforms cost what they save
MAX_PHASES = 64  # of a transposed convolution, each of which is a product in the code


@rule("convolution", FLOATS, chooses_layout=True)
def _convolution(t: Translator, out: View, x: View, weight: View, bias: View | None, *options: Any) -> None:
    windows, is_transposed, groups = _geometry(t, x, weight, out, *options)
    require_same_dtype(out, bias)
    if bias:
        require(bias.rank == 1)
        t.assume_equal(bias.size[0], out.size[1])
    if is_transposed:
        _spread(t, out, x, weight, bias, windows, groups)
    else:
        weight = _by_group(weight, 0, groups)
        _correlate(t, _laid_out(t, out, x, weight, windows), x, weight, bias, windows)


@rule("convolution_backward", FLOATS, chooses_layout=True)
def _convolution_backward(t: Translator, out: Sequence[Any], gradient: View, x: View, weight: View, *args: Any) -> None:
    _, *options, wanted = args
    windows, is_transposed, groups = _geometry(t, x, weight, gradient, *options)
    require(all(bool(result) >= flag for result, flag in zip(out, wanted)))
    if out[0] and is_transposed:
        filters = _by_group(weight, 0, groups)
        _correlate(t, _laid_out(t, out[0], gradient, filters, windows), gradient, filters, None, windows)
    elif out[0]:
        _spread(t, out[0], gradient, weight, None, windows, groups)
    if out[1]:
        image, factors = (gradient, x) if is_transposed else (x, gradient)
        _filter_gradient(t, _by_group(out[1], 0, groups), image, factors, windows)
    if out[2]:
        dims = [0, *range(2, x.rank)]
        t.write(out[2].unsqueeze(*dims), total(t, t.read(gradient, gradient.size), gradient.size, dims))


def _geometry(t: Translator, x: View, weight: View, y: View, *options: Any) -> tuple[list[Window], bool, int]:
    """Check the operands of a convolution from ``x`` to ``y``, and read its options."""
    *geometry, is_transposed, extra, groups = options
    require(type(groups) is int and x.rank == weight.rank == y.rank)
    require_same_dtype(x, weight, y)
    taps, strides, padding, gaps, extra = (per_dim(each, x.rank - 2) for each in (weight.size[2:], *geometry, extra))
    require(min(strides + gaps) > 0 and min(padding + extra) >= 0)
    require(not is_transposed or all(n < max(stride, gap) for n, stride, gap in zip(extra, strides, gaps)))
    wide, narrow = (y, x) if is_transposed else (x, y)
    t.assume_equal(x.size[0], y.size[0])
    t.assume_equal(weight.size[1] * groups, wide.size[1])
    t.assume_equal(floor_divide(weight.size[0], groups) * groups, narrow.size[1])
    if x.dtype in HALVES:
        leave_to_libraries(t, x.dtype, product(narrow.size) * product(weight.size[1:]))
    return [Window(*each) for each in zip(taps, strides, [-n for n in padding], gaps)], is_transposed, groups


def _by_group(view: View, dim: int, groups: Size) -> View:
    return view.unflatten(dim, groups, floor_divide(view.size[dim], groups))


def _is_depthwise(weight: View) -> bool:
    return weight.size[0] != 1 and weight.size[2] == 1 and hint(product(weight.size[3:])) <= MAX_TAPS


def _laid_out(t: Translator, out: View, x: View, weight: View, windows: Sequence[Window]) -> View:
    """Choose the layout of a result, and with it whether a vector's lanes are filters or pixels."""
    lanes, (groups, filters) = t.target.vector_bytes // opmath(x.dtype).itemsize, map(hint, weight.size[:2])
    filled = lambda count: count / (-(-count // lanes) * lanes)
    if _is_depthwise(weight):
        is_ahead = filled(groups * filters) >= filled(hint(out.size[-1])) and groups >= lanes
        return t.with_channels_last(out) if filters == 1 and (x.has_channels_last or is_ahead) else out
    row_lengths = [hint(n) + w.reach // w.stride for n, w in zip(out.size[3:], windows[1:])]
    patches = hint(out.size[2]) * math.prod(row_lengths)
    by_pixels = filled(patches) * hint(product(out.size[2:])) / patches
    by_pixels *= 0.5 if windows[-1].stride > 2 or x.has_channels_last else 0.9  # for the copy that it needs
    by_filters = filled(filters) * (1 if filters > lanes else 0.85)  # one vector of filters waits for its loads
    return t.with_channels_last(out) if by_filters > by_pixels else out


def _correlate(t: Translator, out: View, x: View, weight: View, bias: View | None, windows: Sequence[Window]) -> None:
    """Sum windows of ``x`` times a weight, whose dimensions are the group, the filter, the channel and the taps."""
    if _is_depthwise(weight):
        return _depthwise(t, out, x, weight, bias, windows)
    groups, filters, channels = weight.size[:3]
    bias = bias and _by_group(bias, 0, groups)
    if not out.has_channels_last or hint(filters) < 4:
        return _by_pixels(t, out, x, weight, bias, windows)
    uses_winograd = groups == 1 and _suits_winograd(t, out, weight, windows)
    size = [2 * floor_divide(n + 1, 2) if uses_winograd else n for n in out.size[2:]]
    image = padded(t, x, size, windows, 0, opmath(x.dtype), True if uses_winograd else None)
    result = t.temporary([*out.size[:2], *size], out.dtype, channels_last=True)
    c, (b, order) = _by_pixel_and_filter(result, groups), _as_matrix(t, weight, transposes=True)
    direct = Product([c], c, b, bias and t.expand(bias.unsqueeze(1), c.size))
    if image.size == (out.size[0], groups * channels, *size) and image.is_dense_with_channels_last:
        direct.a = _by_pixel_and_filter(image, groups)
    else:
        direct.a = View(image.buffer, (*c.size[:2], b.size[1]), (channels * image.stride[1], 0, 0), image.offset)
        direct.origins, direct.places = _origins(t, image, size, windows), _places(t, image, channels, windows, order)
    if uses_winograd:
        # Its sums would turn an infinity into NaN, so if any result is not finite the direct product is done after all.
        direct.condition = t.write(t.temporary([], torch.int64), 0)
        results = [result, direct.condition]
        t.primitives.append(Winograd(results, image, b.select(0, 0), order, windows[0].gap < 0, bias))
    t.primitives.append(direct)
    t.copy(out, result._replace(size=out.size))


def _by_pixel_and_filter(image: View, groups: Size) -> View:
    """View a dense image with channels last as a matrix for each group."""
    pixels, count = image.size[0] * product(image.size[2:]), floor_divide(image.size[1], groups)
    return View(image.buffer, (groups, pixels, count), (count, image.size[1], 1), image.offset)


def _as_matrix(t: Translator, weight: View, transposes: bool) -> tuple[View, list[int]]:
    """Return each group's filters as rows, or if it ``transposes`` as columns, and their dimensions' order."""
    order = sorted(range(weight.rank - 2), key=lambda dim: -hint(weight.stride[2 + dim]))
    weight = weight.permute(0, 1, *(2 + dim for dim in order))
    groups, filters, *taps = weight.size
    step = next((stride for n, stride in zip(taps[::-1], weight.stride[::-1]) if n != 1), 1)
    is_even = all(n == 1 or a == b * step for n, a, b in zip(taps, weight.stride[2:], dense_strides(taps)))
    if not (is_even and 1 in (step, weight.stride[1])):
        weight, step = _with_filters_last(t, weight), filters
    matrix = View(weight.buffer, (groups, filters, product(taps)), (*weight.stride[:2], step), weight.offset)
    return matrix.transposed() if transposes else matrix, order


def _with_filters_last(t: Translator, weight: View) -> View:
    groups, filters, *taps = weight.size
    copy = t.temporary([groups, *taps, filters], weight.dtype, stays=True)
    return t.copy(copy.permute(0, -1, *range(1, weight.rank - 1)), weight)


def _places(t: Translator, image: View, channels: Size, windows: Sequence[Window], order: Sequence[int]) -> View:
    """Make the table of each channel's and tap's offset from the corner of a window."""
    strides = [image.stride[1], *(window.gap * stride for window, stride in zip(windows, image.stride[2:]))]
    size = [(channels, *(window.taps for window in windows))[dim] for dim in order]
    first = sum(window.offset(0) * stride for window, stride in zip(windows, image.stride[2:]))
    return t.computed(size, t.position(size, {place: strides[dim] for place, dim in enumerate(order)}, first))


def _origins(t: Translator, image: View, size: Sequence[Size], windows: Sequence[Window]) -> View:
    """Make the table of the offset of each window's corner."""
    strides = [image.stride[0], *(window.stride * stride for window, stride in zip(windows, image.stride[2:]))]
    size = [image.size[0], *size]
    return t.computed(size, t.position(size, dict(enumerate(strides))))


def _by_pixels(t: Translator, out: View, x: View, weight: View, bias: View | None, windows: Sequence[Window]) -> None:
    """Multiply the filters by shifted copies of the image, which are all read from one padded copy.

    Each channel is dealt out to one plane for each phase of the stride. For any one place in the window, the patches
    of a whole plane then lie in a line, with a few that are thrown away between one row and the next.
    """
    (groups, filters, channels), dims = weight.size[:3], range(2, x.rank)
    phases, strides = [min(w.stride, w.reach + 1) for w in windows], [w.stride for w in windows]
    plane = [n + w.reach // w.stride for n, w in zip(out.size[2:], windows)]
    planes = x.unsqueeze(*dims)
    is_whole = x.size[2:] == tuple(plane) and all(w.stride == 1 and w.first == 0 for w in windows)
    if not (is_whole and x.stride[2:] == dense_strides(plane)):
        planes = t.temporary([*x.size[:2], *phases, *plane], opmath(x.dtype))
        if not is_whole:
            t.write(planes, 0)
        for phase in itertools.product(*map(range, phases)):
            one = planes
            for index in phase:
                one = one.select(2, index)
            deal(t, one, x, [index + w.first for index, w in zip(phase, windows)], strides)

    a, order = _as_matrix(t, weight, transposes=False)
    taps = [weight.size[2 + dim] for dim in order]
    place = t.position(taps, {order.index(0): planes.stride[1]})
    for dim, window in zip(dims, windows):
        shift = t.position(taps, {order.index(dim - 1): window.gap}, window.offset(0))
        place += apply("remainder", shift, window.stride) * planes.stride[dim]
        place += apply("quotient", shift, window.stride) * planes.stride[dim + len(dims)]

    wide = t.temporary([*out.size[:3], *plane[1:]], out.dtype)
    patches = 1 + sum((out.size[dim] - 1) * wide.stride[dim] for dim in dims)
    batch, depth = (out.size[0], groups), a.size[2]
    c = View(wide.buffer, (*batch, filters, patches), (wide.stride[0], filters * wide.stride[1], wide.stride[1], 1), 0)
    b = planes._replace(size=(*batch, depth, patches), stride=(planes.stride[0], channels * planes.stride[1], 0, 1))
    start = bias and t.expand(bias.unsqueeze(2), c.size)
    t.primitives.append(Product([c], t.expand(a, (*batch, filters, depth)), b, start, t.computed(taps, place)))
    t.copy(out, wide._replace(size=out.size))


def _depthwise(t: Translator, out: View, x: View, weight: View, bias: View | None, windows: Sequence[Window]) -> None:
    """Write the sum over the taps as one expression, so that it fuses with what follows."""
    groups, dims = weight.size[0], range(3, out.rank + 1)
    image = padded(t, x, out.size[2:], windows, 0, x.dtype, out.has_channels_last).unsqueeze(2)
    weight = weight.select(2, 0)
    if out.has_channels_last:  # each tap's weights are then a vector
        copy = t.temporary([*weight.size[2:], *weight.size[:2]], weight.dtype, stays=True)
        weight = t.copy(copy.permute(-2, -1, *range(weight.rank - 2)), weight)
    out = _by_group(out, 1, groups)
    result = bias and t.read(_by_group(bias, 0, groups).unsqueeze(0, *dims), out.size)
    for tap, part in taps_of(image, out.size[3:], windows):
        value, factor = t.read(part, out.size), t.read(_at(weight, tap).unsqueeze(0, *dims), out.size)
        result = apply("fma", value, factor, result) if result else value * factor
    t.write(out, result or 0)


def _at(weight: View, tap: Sequence[int]) -> View:
    for index in reversed(tap):
        weight = weight.select(-1, index)
    return weight


def _spread(t: Translator, out: View, x: View, weight: View, bias: Any, windows: Sequence[Window], groups: int) -> None:
    """Write a transposed convolution. Each phase of the stride is a correlation with some of the taps."""
    if set(x.size[2:]) == {1} and type(area := product(out.size[2:])) is int and area <= MAX_PHASES:
        windows = [w._replace(stride=hint(n)) for w, n in zip(windows, out.size[2:])]  # which leaves one tap for each
    require(math.prod(window.stride for window in windows) <= MAX_PHASES)
    weight = _by_group(weight, 0, groups).permute(0, 2, 1, *range(3, weight.rank + 1))
    one_phase = out._replace(size=(*out.size[:2], *x.size[2:]))
    reaches = [Window(-(-w.taps // w.stride), 1, 0, w.gap) for w in windows]
    if _laid_out(t, one_phase, x, weight, reaches).has_channels_last:
        out = t.with_channels_last(out)
        weight = weight if _is_depthwise(weight) or weight.stride[1] == 1 else _with_filters_last(t, weight)
    for phase in itertools.product(*(range(window.stride) for window in windows)):
        part, some, inner = out, weight, []
        for dim, (first, window) in enumerate(zip(phase, windows), 2):
            t.assume_at_least(out.size[dim], window.stride)
            part = part.narrow(dim, first, floor_divide(out.size[dim] - 1 - first, window.stride) + 1, window.stride)
            reached = lambda tap: first - window.start - tap * window.gap  # noqa: B023
            if taps := [tap for tap in range(window.taps) if reached(tap) % window.stride == 0]:
                step = window.stride // math.gcd(window.stride, window.gap)
                some = some.narrow(dim + 1, taps[0], len(taps), step)
                start, gap = reached(taps[0]) // window.stride, -step * window.gap // window.stride
                inner.append(Window(len(taps), 1, start, gap))
        if len(inner) == len(windows):
            _correlate(t, part, x, some, bias, inner)
        else:
            t.copy(part, bias.unsqueeze(0, *range(2, out.rank)) if bias else 0)


def _filter_gradient(t: Translator, out: View, x: View, factors: View, windows: Sequence[Window]) -> None:
    """Sum windows of ``x`` times ``factors`` over the batch and the pixels. ``out`` is grouped like a weight."""
    (groups, filters, channels), size = out.size[:3], factors.size[2:]
    if _is_depthwise(out):
        image = padded(t, x, size, windows, 0, x.dtype, factors.has_channels_last).unsqueeze(2)
        factors, dims = _by_group(factors, 1, groups), [0, *range(3, x.rank + 1)]
        for tap, part in taps_of(image, size, windows):
            result = total(t, t.read(part, factors.size) * t.read(factors, factors.size), factors.size, dims)
            t.write(_at(out.select(2, 0), tap).unsqueeze(*dims), result)
        return
    image, dtype = padded(t, x, size, windows, 0, opmath(x.dtype)), opmath(x.dtype)
    b = _by_pixel_and_filter(t.copy(t.temporary(factors.size, dtype, channels_last=True), factors), groups)
    sums = t.temporary([groups, *out.size[2:], filters], dtype)
    c = View(sums.buffer, (groups, depth := product(out.size[2:]), filters), (sums.stride[0], filters, 1), 0)
    a = View(image.buffer, (groups, depth, b.size[1]), (channels * image.stride[1], 0, 0), image.offset)
    by_row = _places(t, image, channels, windows, range(x.rank - 1))
    t.primitives.append(Product([c], a, b, None, _origins(t, image, size, windows), by_row))
    t.copy(out, sums.permute(0, -1, *range(1, sums.rank - 1)))


def _suits_winograd(t: Translator, out: View, weight: View, windows: Sequence[Window]) -> bool:
    filters, channels = weight.size[1:3]
    is_plain = out.dtype is torch.float32 and len(windows) == 2 and windows[0].gap == windows[1].gap
    is_plain = is_plain and all((w.taps, w.stride, abs(w.gap)) == (3, 1, 1) for w in windows)
    is_wide = type(filters) is type(channels) is int and hint(channels) >= MIN_WINOGRAD_CHANNELS
    return is_plain and is_wide and hint(out.size[0] * product(out.size[2:])) >= MIN_WINOGRAD_PIXELS
