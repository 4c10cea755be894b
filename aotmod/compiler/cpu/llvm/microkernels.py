"""Writes the two inner loops of all products. Each is compiled once for a dtype and a tile, and serves all sizes.

At an edge a tile repeats its last row or column, so that it needs no other form there.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from ..expressions import opmath
from ..primitives import Step
from . import elements
from .control import Variable, function, loop, stack, target, when
from .matrices import PAIRS, Matrix, exchanged, lanes_of, transposed
from .quantised import dot_of_bytes
from .values import Bool, Int, Value, call, ceil_div, constant, convert, fma, smaller, splat

MAX_DOT_ROWS = 8


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype is PAIRS else torch.int32 if dtype in elements.QUADS.values() else opmath(dtype)


def multiplies_pairs() -> bool:
    return "avx512bf16" in target.get().features


def _multiply_add(a: Value, b: Value, total: Value, dtype: torch.dtype) -> Value:
    """Return ``total + a * b``, where ``a`` was loaded as ``dtype``. One of two quads is signed."""
    if dtype in elements.QUADS.values():
        return dot_of_bytes(a, b, total) if dtype is elements.QUADS[torch.uint8] else dot_of_bytes(b, a, total)
    if a.kind != "i32":
        return fma(a, b, total)
    if multiplies_pairs():
        halves = (convert("bitcast", splat(each, total.lanes), "bfloat", 2 * total.lanes) for each in (a, b))
        return call("llvm.x86.avx512bf16.dpbf16ps.512", "float", total.lanes, total, *halves)
    for half in (lambda pairs: pairs << 16, lambda pairs: pairs & 0xFFFF0000):  # a bfloat16 is the top of a float
        total = fma(convert("bitcast", half(a), "float"), convert("bitcast", half(b), "float"), total)
    return total


class Operands(NamedTuple):
    """Holds the operands of ``c = a @ b + start``, with the tables of offsets that ``Product`` describes."""

    c: Matrix
    a: Matrix
    b: Matrix
    start: Matrix | None = None
    places: Value | None = None
    origins: Value | None = None
    destinations: Value | None = None
    epilogue: tuple[Step, ...] = ()
    operands: tuple[Matrix, ...] = ()

    def with_results(self, change: Callable[[Matrix], Matrix]) -> "Operands":
        """Change the result, and all that has its shape."""
        start, operands = self.start and change(self.start), tuple(map(change, self.operands))
        return self._replace(c=change(self.c), start=start, operands=operands)

    def row_range(self, first: Int, count: Int) -> "Operands":
        part = self.with_results(lambda matrix: matrix.row_range(first, count))
        origins, destinations = _from(self.origins, first), _from(self.destinations, first)
        return part._replace(a=self.a.row_range(first, count), origins=origins, destinations=destinations)

    def depth_range(self, first: Int, count: Int) -> "Operands":
        a, b = self.a.column_range(first, count), self.b.row_range(first, count)
        return self._replace(a=a, b=b, places=_from(self.places, first))

    def column_range(self, first: Int, count: Int) -> "Operands":
        part = self.with_results(lambda matrix: matrix.column_range(first, count))
        return part._replace(b=self.b.column_range(first, count))


def _from(table: Value | None, first: Int) -> Value | None:
    return None if table is None else table + first * 8


def _row(matrix: Matrix, table: Value | None, row: Int) -> Matrix:
    start = matrix.at(row) if table is None else matrix.data + _offset(table, row) * matrix.dtype.itemsize
    return matrix._replace(data=start)


def _offset(table: Value, index: Int) -> Value:
    return elements.load(table + index * 8, torch.int64)


class Tile(NamedTuple):
    """Gives the shape of a block of sums that is held in registers."""

    rows: int
    vectors: int


class Ahead(NamedTuple):
    """Points to memory that will soon be needed. Each iteration of the sums prefetches ``pace`` bytes of it.

    So many iterations are ``done`` already. After each ``run`` of bytes, a ``gap`` is skipped.
    """

    start: Value
    done: Int
    pace: Int
    run: int = 1
    gap: Int = 0


@function
def by_tiles(p: Operands, adds: Bool, tile: Tile, aheads: tuple[Ahead, ...], fetches_results: bool) -> None:
    """Compute ``c = a @ b + start``, or ``c += a @ b`` if it ``adds``. A tile's last vector may be partial."""
    c, a, b, start, places, origins, *_ = p
    lanes = lanes_of(b.dtype)
    columns = [(v * lanes, c.columns - v * lanes if v == tile.vectors - 1 else None) for v in range(tile.vectors)]
    zeros = constant(0, elements.kind_of(sum_dtype(b.dtype)), lanes)
    for first in loop(0, c.rows, tile.rows):
        rows = [first, *(smaller(first + r, c.rows - 1) for r in range(1, tile.rows))]
        sums = [[Variable(splat(start.load(row, *at), lanes) if start else zeros) for at in columns] for row in rows]
        for _ in when(start is not None and adds):
            for total in itertools.chain(*sums):
                total.set(zeros)
        lines, results = [_row(a, origins, row) for row in rows], [_row(c, p.destinations, row) for row in rows]
        if fetches_results:
            _fetch_next_tile(p, rows, results, columns)
        # An offset is read a step early, or LLVM hoists all the loads that wait for it and runs out of registers.
        following = Variable(_offset(places, 0)) if places is not None and tile.vectors > 2 else None
        for k in _terms(a.columns, aheads, first // tile.rows * a.columns):
            place, along = k * b.row_stride, k * a.column_stride
            if places is not None:
                offset = following.get() if following else _offset(places, k)
                place, along = (offset, along) if origins is None else (place, offset)
                if following:
                    following.set(_offset(places, smaller(k + 1, a.columns - 1)))
            weights = [b.load(0, place + column, count) for column, count in columns]
            for factors, line in zip(lines, sums):
                factor = elements.load(factors.data + along * a.dtype.itemsize, a.dtype)  # one for all the lanes
                for weight, total in zip(weights, line):
                    total.set(_multiply_add(factor, weight, total.get(), a.dtype))
        for _ in when(adds):  # at the end, so that a long sum is a sum of short ones
            for row, line in zip(rows, sums):
                for at, total in zip(columns, line):
                    total.set(total.get() + c.load(row, *at))
        for at, totals in zip(columns, zip(*sums)):
            load = functools.cache(lambda matrix, row, at=at: matrix.load(row, *at))  # all rows may share a load
            for row, result, total in zip(rows, results, totals):
                value = _finished(p, total.get(), lambda matrix: load(matrix, 0 if matrix.row_stride == 0 else row))  # noqa: B023
                result.store(0, at[0], value, at[1])


def _terms(count: Int, aheads: Sequence[Ahead], done: Int) -> Iterator[Int]:
    """Loop over the terms of a tile's sums, and prefetch meanwhile. So many iterations came before this tile."""

    def fetch(ahead: Ahead, fetched: Int) -> None:
        elements.prefetch(ahead.start + fetched + fetched // ahead.run * ahead.gap, 2)

    if target.get().registers > 16 or not any(isinstance(ahead.gap, Value) for ahead in aheads):
        for k in loop(0, count):
            for ahead in aheads:
                fetch(ahead, (ahead.done + done) * ahead.pace + k * ahead.pace)
            yield k
        return
    for top in loop(0, count, 32):  # a small tile has no time to spare for skipping gaps in every iteration
        for ahead in aheads:
            start = (ahead.done + done + top) * ahead.pace
            for fetched in loop(start, start + 32 * ahead.pace, 64):
                fetch(ahead, fetched)
        yield from loop(top, smaller(top + 32, count))


def _fetch_next_tile(
    p: Operands, rows: Sequence[Int], results: Sequence[Matrix], columns: Sequence[tuple[Int, Int]]
) -> None:
    """Prefetch where the next tile will be stored. Rows that a table places are mostly evenly spaced too."""
    table = p.destinations
    step = 0 if table is None else _offset(table, rows[1 % len(rows)]) - _offset(table, rows[0])
    for result, (column, _) in itertools.product(results, columns):
        elements.prefetch(result.at(len(rows), column + step * len(rows)), 3)


def _finished(p: Operands, total: Value, load: Callable[[Matrix], Value]) -> Value:
    """Apply the epilogue to one vector of sums."""
    values: list[Value] = []
    for op, dtype, args, data in p.epilogue:
        if isinstance(data, str):
            values.append(constant(float.fromhex(data), elements.kind_of(dtype)))
        elif args:
            values.append(elements.operate(op, dtype, *(values[index] for index in args)))
        else:
            values.append(total if data is None else load(p.operands[data]))
    return values[-1] if values else total


def _totals(vectors: Sequence[Value]) -> Value:
    """Return a vector whose lane i is the sum of the lanes of vector i."""
    distance = 1
    while distance < vectors[0].lanes:
        pairs = zip(vectors[::2], vectors[1::2] or vectors)
        vectors = [low + high for low, high in (exchanged(a, b, distance) for a, b in pairs)]
        distance *= 2
    return vectors[0]


@function
def by_dots(c: Matrix, a: Matrix, b: Matrix, start: Matrix | None, height: int) -> None:
    """Compute ``c = a @ b + start`` for a few rows, ``height`` at a time. Both operands are dense along the sum.

    The columns are read in streams that lie far apart. The CPU's prefetcher follows each, which makes memory up to
    1.5 times as fast as for neighbouring columns.
    """
    lanes, dtype, lines = lanes_of(b.dtype), sum_dtype(b.dtype), b.transposed()
    streams, bytes_ahead = min(lanes // height, 4), 2048 if target.get().vector_bytes == 64 else 256
    passes = MAX_DOT_ROWS // height + 1
    totals = Matrix(stack(f"[{passes * lanes * lanes * dtype.itemsize} x i8]"), dtype, passes * lanes, lanes, lanes)
    length, whole = ceil_div(c.columns, streams), a.columns // lanes * lanes
    for first in loop(0, length, lanes):
        count = smaller(length - first, lanes)
        for offset in loop(0, count):
            columns = [smaller(first + offset + s * length, c.columns - 1) for s in range(streams)]
            for top in loop(0, c.rows, height):
                rows = [top, *(smaller(top + r, c.rows - 1) for r in range(1, height))]
                sums = [Variable(constant(0, elements.kind_of(dtype), lanes)) for _ in range(height * streams)]
                for k in loop(0, whole, lanes):
                    for column in columns:
                        elements.prefetch(lines.at(column, k) + bytes_ahead, 3)
                    _accumulate(sums, [a.load(i, k) for i in rows], [lines.load(j, k) for j in columns], a.dtype)
                for _ in when(whole < a.columns):
                    rest = whole, a.columns - whole
                    _accumulate(
                        sums, [a.load(i, *rest) for i in rows], [lines.load(j, *rest) for j in columns], a.dtype
                    )
                totals.store(top // height * lanes + offset, 0, _totals([total.get() for total in sums]))
        for top in loop(0, c.rows, height):
            square = totals.row_range(top // height * lanes, lanes)
            for index, line in enumerate(transposed([square.load(i, 0) for i in range(lanes)])[: height * streams]):
                square.store(index, 0, line)
            for r in loop(0, smaller(c.rows - top, height)):
                for s in range(streams):
                    column = first + s * length
                    left, total = smaller(count, c.columns - column), square.load(r * streams + s, 0)
                    c.store(top + r, column, total + start.load(top + r, column, left) if start else total, left)


def _accumulate(sums: Sequence[Variable], rows: Sequence[Value], columns: Sequence[Value], dtype: torch.dtype) -> None:
    for total, (row, column) in zip(sums, ((row, column) for row in rows for column in columns)):
        total.set(_multiply_add(row, column, total.get(), dtype))
