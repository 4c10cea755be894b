"""Writes a 3x3 convolution by Winograd's F(2x2, 3x3), for a block of tiles at a time, which stays in the cache.

Each 4x4 tile of the image and each filter is transformed to 16 points. Each point is one matrix product over the
channels, and the 16 results are transformed back to 2x2 pixels. A vector's lanes are channels or filters throughout.
"""

from collections.abc import Callable, Sequence

import torch

from ..algebra import hint
from ..primitives import Winograd
from . import elements
from .control import Variable, coordinates, function, loop, parallel, scratch, when, write
from .matrices import Matrix, lanes_of
from .microkernels import Operands
from .panels import in_place
from .table import Table
from .values import Int, Value, as_value, ceil_div, compare, constant, smaller

ROOM = 448 << 10  # bytes of a block's transformed tiles and results
DTYPE = torch.float32

Line = Sequence[Value]


def _both_ways(transform: Callable[..., Line], square: Sequence[Line]) -> list[Value]:
    """Transform the columns of a square and then its rows."""
    columns = [transform(*column) for column in zip(*square)]
    return [value for row in zip(*columns) for value in transform(*row)]


@function
def _transform_filters(points: Matrix, taps: Matrix, channels: Int) -> None:
    """Transform one channel of a panel. ``points`` has the rows of all the channels for one point after another."""
    transform = lambda a, b, c: (a, (a + c + b) * 0.5, (a + c - b) * 0.5, c)
    for at in taps.vectors(is_short=False):
        square = [[taps.load(3 * i + j, *at) for j in range(3)] for i in range(3)]
        for point, value in enumerate(_both_ways(transform, square)):
            points.store(point * channels, at[0], value, at[1])


@function
def _transform_tile(points: Matrix, pixels: Matrix, row_stride: Int) -> None:
    transform = lambda a, b, c, d: (a - c, b + c, c - b, b - d)
    for column, count in pixels.vectors(is_short=False):
        square = [[pixels.load(j, i * row_stride + column, count) for j in range(4)] for i in range(4)]
        for point, value in enumerate(_both_ways(transform, square)):
            points.store(point, column, value, count)


@function
def _transform_back(pixels: Matrix, row_stride: Int, points: Matrix, bias: Matrix | None, failed: Value) -> None:
    transform = lambda a, b, c, d: (a + b + c, b - c - d)
    total = Variable(constant(0, "float", lanes_of(DTYPE)))
    for at in pixels.vectors(is_short=False):
        results = _both_ways(transform, [[points.load(4 * i + j, *at) for j in range(4)] for i in range(4)])
        total.set(total.get() + (results[0] + results[1] + (results[2] + results[3])) * 0.0)
        for index, value in enumerate(results):
            pixels.store(
                index % 2, index // 2 * row_stride + at[0], value + bias.load(0, *at) if bias else value, at[1]
            )
    for _ in when(elements.across_lanes("or", torch.bool, compare("uno", total.get(), total.get()))):
        write(failed, 1)


def emit_winograd(p: Winograd, table: Table) -> None:
    out, image, filters, transformed, failed = (
        table.pointer(view.buffer, view.offset) for view in (p.results[0], p.image, p.filters, *p.results[:0:-1])
    )
    panels, channels, _, _, width = map(hint, p.filters.size)
    matrix = lambda data, start, *shape: Matrix(data + start * DTYPE.itemsize, DTYPE, *shape)
    for begin, end in parallel(table.state, panels * channels, True):
        for task in loop(begin, end):
            points = matrix(transformed, (task // channels * 15 * channels + task) * width, 0, width, width)
            _transform_filters(points, matrix(filters, task * 9 * width, 0, width, width), as_value(channels))

    batch, _, height, length = map(table.number, p.results[0].size)
    grid, bias = [batch, height // 2, length // 2], p.bias and table.pointer(p.bias.buffer, p.bias.offset)
    step = table.number(p.bias.stride[1]) if p.bias else 0
    given, made = (list(map(table.number, view.stride)) for view in (p.image, p.results[0]))
    count, most = batch * grid[1] * grid[2], min(max(ROOM // (64 * (channels + width)) // 24, 1), 2) * 24
    most = count if isinstance(count, int) and count < 2 * most else most
    pitches = [most * columns + lanes_of(DTYPE) for columns in (channels, width)]  # points must not share cache sets

    def corner(tile: Int, strides: Sequence[Int]) -> Int:
        index, row, column = coordinates(tile, grid)
        return index * strides[0] + row * (2 * strides[2]) + column * (2 * strides[3])

    for begin, end in parallel(table.state, ceil_div(count, most) * panels, True):
        with scratch(table.state, *(16 * pitch * DTYPE.itemsize for pitch in pitches)) as (tiles, sums):
            for task in loop(begin, end):
                first, panel = task // panels * most, task % panels
                rows = smaller(count - first, most)
                for _ in when((panel < 1) | (task <= begin)):
                    for row in loop(0, rows):
                        pixels = matrix(image, corner(first + row, given), 0, channels, as_value(given[3]))
                        _transform_tile(matrix(tiles, row * channels, 0, 0, pitches[0]), pixels, as_value(given[2]))
                for point in loop(0, 16):
                    a = matrix(tiles, point * pitches[0], rows, channels, channels)
                    b = matrix(transformed, (panel * 16 + point) * channels * width, channels, width, width)
                    in_place(Operands(matrix(sums, point * pitches[1], rows, width, width), a, b))
                for row in loop(0, rows):
                    pixels = matrix(out, corner(first + row, made) + panel * width, 0, width, as_value(made[3]))
                    start = None if bias is None else matrix(bias, panel * width * step, 0, 0, 0, step)
                    _transform_back(
                        pixels, as_value(made[2]), matrix(sums, row * width, 0, 0, pitches[1]), start, failed
                    )
