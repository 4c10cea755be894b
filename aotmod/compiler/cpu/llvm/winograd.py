"""Writes a 3x3 convolution by Winograd's F(2x2, 3x3), for a block of tiles at a time, which stays in the cache.

Each 4x4 tile of the image and each filter is transformed to 16 points. Each point is one matrix product over the
channels, and the 16 results are transformed back to 2x2 pixels. A vector's lanes are channels or filters throughout.
"""

import math
from collections.abc import Callable, Sequence

import torch

from ..algebra import hint
from ..primitives import Winograd
from . import elements
from .control import Variable, coordinates, function, loop, parallel, scratch, target, when, write
from .matrices import Matrix, assign, lanes_of, matrices_of
from .microkernels import Ahead, Operands
from .panels import choose_tile, in_place
from .table import Table
from .values import Int, Value, as_value, ceil_div, compare, constant, smaller

ROOM = 448 << 10  # bytes of a block's transformed tiles and results
MAX_BLOCK = 96  # tiles, up to which all are one block
DTYPE = torch.float32

Line = Sequence[Value]


def _both_ways(transform: Callable[..., Line], square: Sequence[Line]) -> list[Value]:
    """Transform the columns of a square and then its rows."""
    columns = [transform(*column) for column in zip(*square)]
    return [value for row in zip(*columns) for value in transform(*row)]


@function
def _transform_filters(points: Matrix, taps: Matrix, strides: tuple[int, ...], is_flipped: bool, channels: Int) -> None:
    """Transform some channels of a panel. ``strides`` count the rows of ``taps`` for a channel and for each tap."""
    transform = lambda a, b, c: (a, (a + c + b) * 0.5, (a + c - b) * 0.5, c)
    order = (2, 1, 0) if is_flipped else (0, 1, 2)
    for channel in loop(0, points.rows):
        for at in taps.vectors(is_short=False):
            tap = lambda i, j: taps.load(channel * strides[0] + (i * strides[1] + j * strides[2]), *at)  # noqa: B023
            for point, value in enumerate(_both_ways(transform, [[tap(i, j) for j in order] for i in order])):
                points.store(channel + point * channels, at[0], value, at[1])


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
            value = value + bias.load(0, *at) if bias else value
            pixels.store(index % 2, index // 2 * row_stride + at[0], value, at[1])
    for _ in when(elements.across_lanes("or", torch.bool, compare("uno", total.get(), total.get()))):
        write(failed, 1)


def emit_winograd(p: Winograd, table: Table) -> None:
    _Convolution(p, table).emit()


def _matrix(data: Value, start: Int, *shape: Int) -> Matrix:
    return Matrix(data + start * DTYPE.itemsize, DTYPE, *shape)


class _Convolution:
    def __init__(self, p: Winograd, table: Table) -> None:
        self._state, self._order, self._is_flipped, lanes = table.state, p.order, p.is_flipped, lanes_of(DTYPE)
        self._out, self._failed, self._image = (table.pointer(v.buffer, v.offset) for v in (*p.results, p.image))
        self._out_strides, self._image_strides = (list(map(table.number, v.stride)) for v in (p.results[0], p.image))
        self._filters, self._bias = matrices_of(p.filters, table)([]), p.bias and matrices_of(p.bias, table)([])
        self._channels, filters = hint(p.image.size[1]), hint(p.filters.size[1])
        width = lanes * (4 if target.get().registers == 32 else 2)
        self._width = width if filters % width == 0 else filters  # of a panel of filters
        self._panels = filters // self._width
        batch, _, height, length = map(table.number, p.results[0].size)
        self._grid = [batch, height // 2, length // 2]
        self._count, block = math.prod(self._grid), 48 if ROOM >= 48 * 64 * (self._channels + self._width) else 24
        self._is_one_block = isinstance(self._count, int) and self._count <= MAX_BLOCK
        self._block = self._count if self._is_one_block else block
        # The 16 points are a little further apart than they need be, or they would compete for the same cache sets.
        self._pitches = [self._block * n + lanes for n in (self._channels, self._width)]

    def emit(self) -> None:
        """Transform all the filters first. With one block of tiles, transform each panel just before its only use."""
        panel_bytes, state = 16 * self._channels * self._width * DTYPE.itemsize, self._state
        with scratch(state, 0 if self._is_one_block else self._panels * panel_bytes) as (shared,):
            for begin, end in () if self._is_one_block else parallel(state, self._panels, True):
                for panel in loop(begin, end):
                    self._prepare(shared + panel * panel_bytes, panel)
            for begin, end in parallel(state, ceil_div(self._count, self._block) * self._panels, True):
                sizes = *(16 * pitch * DTYPE.itemsize for pitch in self._pitches), panel_bytes * self._is_one_block
                with scratch(state, *sizes) as (tiles, sums, own):
                    for task in loop(begin, end):
                        first, panel = task // self._panels * self._block, task % self._panels
                        rows = smaller(self._count - first, self._block)
                        for _ in when((panel < 1) | (task <= begin)):
                            self._load(tiles, first, rows)
                        if self._is_one_block:
                            self._prepare(own, panel)
                        filters = own if self._is_one_block else shared + panel * panel_bytes
                        self._multiply(sums, tiles, filters, rows, panel)
                        self._store(sums, first, rows, panel * self._width)

    def _prepare(self, points: Value, panel: Int) -> None:
        """Transform a panel of filters, after a transposed copy of a few channels of it at a time."""
        filters, size = self._filters.column_range(panel * self._width, self._width), [self._channels, 3, 3]
        strides = tuple(math.prod(size[later] for later in self._order[self._order.index(d) + 1 :]) for d in range(3))
        chunk = lanes_of(DTYPE) if self._order[0] == 0 else self._channels
        with scratch(self._state, 9 * chunk * self._width * DTYPE.itemsize) as (memory,):
            for first in loop(0, self._channels, chunk):
                count = smaller(self._channels - first, chunk)
                assign(taps := _matrix(memory, 0, 9 * count, self._width, self._width), filters.row_range(9 * first, 0))
                part = _matrix(points, first * self._width, as_value(count), self._width, self._width)
                _transform_filters(part, taps._replace(rows=0), strides, self._is_flipped, as_value(self._channels))

    def _corner(self, tile: Int, strides: Sequence[Int]) -> Int:
        index, row, column = coordinates(tile, self._grid)
        return index * strides[0] + row * (2 * strides[2]) + column * (2 * strides[3])

    def _load(self, tiles: Value, first: Int, rows: Int) -> None:
        strides, channels = self._image_strides, self._channels
        for row in loop(0, rows):
            pixels = _matrix(self._image, self._corner(first + row, strides), 0, channels, as_value(strides[3]))
            _transform_tile(_matrix(tiles, row * channels, 0, 0, self._pitches[0]), pixels, as_value(strides[2]))

    def _multiply(self, sums: Value, tiles: Value, filters: Value, rows: Int, panel: Int) -> None:
        channels, width = self._channels, self._width
        steps = ceil_div(rows, choose_tile(rows, width, lanes_of(DTYPE)).rows) * channels  # of the sums, for a point
        following = self._filters.at(0, (panel + 1) * width)
        pace = as_value(ceil_div(9 * channels * width * DTYPE.itemsize, 16 * steps))
        for point in loop(0, 16):
            a = _matrix(tiles, point * self._pitches[0], rows, channels, channels)
            b = _matrix(filters, point * channels * width, channels, width, width)
            aheads = (Ahead(following, as_value(point * steps), pace),) if self._is_one_block else None
            in_place(Operands(_matrix(sums, point * self._pitches[1], rows, width, width), a, b), False, aheads)

    def _store(self, sums: Value, first: Int, rows: Int, column: Int) -> None:
        strides, width, bias = self._out_strides, self._width, self._bias and self._bias.column_range(column, 0)
        for row in loop(0, rows):
            pixels = _matrix(self._out, self._corner(first + row, strides) + column, 0, width, as_value(strides[3]))
            points = _matrix(sums, row * width, 0, 0, self._pitches[1])
            _transform_back(pixels, as_value(strides[2]), points, bias, self._failed)
