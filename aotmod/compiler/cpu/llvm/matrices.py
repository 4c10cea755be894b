"""Defines the strided matrices that products and attention work on, and writes copies between them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from ..expressions import opmath
from ..primitives import Transpose, View
from . import elements
from .control import coordinates, either, function, loop, parallel, target
from .loop_nests import GRAIN, vectors
from .table import Table
from .values import Int, Value, as_value, ceil_div, instruction, select, shuffle, smaller

BAND = 64  # rows that a thread transposes at a time
PAIRS = torch.int32  # the dtype of a matrix whose elements are each two neighbouring bfloat16


def lanes_of(dtype: torch.dtype) -> int:
    return target.get().vector_bytes // opmath(dtype).itemsize


class Matrix(NamedTuple):
    data: Value
    dtype: torch.dtype
    rows: Int
    columns: Int
    row_stride: Int
    column_stride: Int = 1

    def at(self, row: Int, column: Int = 0) -> Value:
        size = self.dtype.itemsize
        return self.data + row * (self.row_stride * size) + column * (self.column_stride * size)

    def transposed(self) -> Matrix:
        return Matrix(self.data, self.dtype, self.columns, self.rows, self.column_stride, self.row_stride)

    def row_range(self, first: Int, count: Int) -> Matrix:
        return self._replace(data=self.at(first), rows=count)

    def column_range(self, first: Int, count: Int) -> Matrix:
        return self._replace(data=self.at(0, first), columns=count)

    def general(self) -> Matrix:
        """Make the sizes and strides run-time values, so that one function serves all. Strides of 0 and 1 stay."""
        strides = (s if s in (0, 1) else as_value(s) for s in self[4:])
        return Matrix(self.data, self.dtype, as_value(self.rows), as_value(self.columns), *strides)

    def load(self, row: Int, column: Int, count: Int = None) -> Value:
        return elements.load(self.at(row, column), self.dtype, lanes_of(self.dtype), count, self.column_stride)

    def store(self, row: Int, column: Int, value: Value, count: Int = None, rounds: bool = True) -> None:
        value = elements.rounded(value, self.dtype) if rounds else value
        elements.store(self.at(row, column), self.dtype, value, lanes_of(self.dtype), count, self.column_stride)

    def vectors(self, is_short: bool = True) -> Iterator[tuple[Int, Int]]:
        return vectors(0, self.columns, lanes_of(self.dtype), self.columns, is_short)


def matrices_of(view: View, table: Table) -> Callable[[Sequence[Int]], Matrix]:
    """Return a function that gives a view's matrix at some indices of its batch dimensions."""
    numbers = map(table.number, (*view.size[-2:], *view.matrix_strides))
    first = Matrix(table.pointer(view.buffer, view.offset), view.dtype, *numbers)
    outer = [0 if n == 1 else table.number(stride) for n, stride in zip(view.size[:-2], view.stride)]
    offset = lambda indices: sum(index * stride for index, stride in zip(indices, outer))
    return lambda indices: first._replace(data=first.data + offset(indices) * view.dtype.itemsize)


def exchanged(a: Value, b: Value, distance: int) -> tuple[Value, Value]:
    """Swap the lanes of ``a`` whose index has the bit ``distance`` with the lanes of ``b`` whose index lacks it."""
    low = [a.lanes + i - distance if i & distance else i for i in range(a.lanes)]
    return shuffle(a, b, low), shuffle(a, b, [place + distance for place in low])


def transposed(square: Sequence[Value]) -> list[Value]:
    """Transpose within each 128 bits by interleaving, then exchange those parts. Each shuffle is one instruction."""
    rows, lanes = list(square), len(square)
    distance = part = 2 if square[0].kind == "double" else 4
    low = [i // part * part + i % part // 2 + i % 2 * lanes for i in range(lanes)]
    for _ in range(part // 2):
        pairs = [(rows[i], rows[i + part // 2]) for i in range(lanes) if i % part < part // 2]
        rows = [shuffle(*pair, [place + half for place in low]) for pair in pairs for half in (0, part // 2)]
    while distance < lanes:
        for index in (index for index in range(lanes) if not index & distance):
            rows[index], rows[index + distance] = exchanged(rows[index], rows[index + distance], distance)
        distance *= 2
    return rows


def emit_transpose(p: Transpose, table: Table) -> None:
    to, source = (matrices_of(view, table) for view in (p.results[0], p.source))
    *batch, rows, _ = map(table.number, p.source.size)
    bands = [*batch, ceil_div(rows, BAND)]
    for begin, end in parallel(table.state, math.prod(bands), table.number(p.work) > GRAIN):
        for task in loop(begin, end):
            *indices, band = coordinates(task, bands)
            part = band * BAND, smaller(rows - band * BAND, BAND)
            assign(to(indices).row_range(*part), source(indices).row_range(*part))


def assign(to: Matrix, source: Matrix) -> None:
    if to.column_stride != 1 and to.row_stride == 1:
        to, source = to.transposed(), source.transposed()
    by_squares = source.row_stride == 1 and not (isinstance(source.column_stride, int) and source.column_stride < 2)
    (_assign_by_squares if by_squares else _assign_by_rows)(to.general(), source.general()._replace(rows=0, columns=0))


@function
def _assign_by_rows(to: Matrix, source: Matrix) -> None:
    for row in loop(0, to.rows):
        for column, count in to.vectors(is_short=False):
            to.store(row, column, source.load(row, column, count), count)


@function
def _assign_by_squares(to: Matrix, source: Matrix) -> None:
    lanes, lines = lanes_of(to.dtype), source.transposed()
    for column in loop(0, to.columns, lanes):
        for row in loop(0, to.rows, lanes):
            height, width = to.rows - row, to.columns - column
            corner, part = lines.row_range(column, 0).column_range(row, 0), to.row_range(row, 0).column_range(column, 0)
            for is_whole in either((height >= lanes) & (width >= lanes)):
                loaded = [line.load(0, 0, None if is_whole else height) for line in _rows(corner, is_whole or width)]
                stores = list(zip(_rows(part, is_whole or height), transposed(loaded)))
                for line, value in stores if is_whole else reversed(stores):  # so that the last line's own comes last
                    line.store(0, 0, value, None if is_whole else width)


def _rows(matrix: Matrix, count: Int) -> Iterator[Matrix]:
    """Yield the rows of a square. Past ``count`` the last is repeated, unless that is True.

    The pointer is frozen, or LLVM would give each row a counter of its own, and run out of registers.
    """
    if type(matrix) is not Matrix:  # dequantised weights have a pointer for each tensor that they are made from
        yield from (
            matrix.row_range(i if count is True else smaller(i, count - 1), 1) for i in range(lanes_of(matrix.dtype))
        )
        return
    pointer, step = instruction("freeze {0}", "ptr", 0, matrix.data), matrix.row_stride * matrix.dtype.itemsize
    for index in range(1, lanes_of(matrix.dtype) + 1):
        yield matrix._replace(data=pointer)
        pointer += select(count is True or index < count, step, 0)
