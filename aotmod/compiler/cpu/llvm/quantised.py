"""Writes what is particular to products of small weights: their dequantisation, and sums of products of bytes."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..expressions import BYTES, Expr, nodes
from ..primitives import Access, Formula, View
from . import elements
from .control import Variable, function, loop, target, when
from .matrices import PAIRS, Matrix, lanes_of
from .table import Table
from .values import (
    Int,
    Value,
    as_value,
    binary,
    call,
    ceil_div,
    compare,
    constant,
    convert,
    fma,
    select,
    shuffle,
    smaller,
    splat,
)

LINES_AHEAD = 128  # of the weights that are prefetched


class Dequantised(NamedTuple):
    """Stands in for a ``Matrix`` of weights that are computed as they are loaded, which must be along their lines.

    ``line`` and ``place`` say where it begins in the formula's matrix, and ``pointers`` where each load's memory does.
    """

    formula: Formula
    pointers: tuple[Value, ...]
    rows: Int
    columns: Int
    row_stride: int
    column_stride: int
    line: Int = 0
    place: Int = 0
    dtype: torch.dtype = torch.float32  # or PAIRS

    @property
    def _each(self) -> int:
        return 2 if self.dtype is PAIRS else 1

    def paired(self) -> Dequantised:
        return self._replace(columns=self.columns // 2, dtype=PAIRS)

    def transposed(self) -> Dequantised:
        return Dequantised(*self[:2], self.columns, self.rows, self.column_stride, self.row_stride, *self[6:])

    def moved(self, row: Int, column: Int) -> Dequantised:
        line, place = (row, column) if self.column_stride == 1 else (column, row)
        return self._replace(line=self.line + line, place=self.place + place * self._each)

    def row_range(self, first: Int, count: Int) -> Dequantised:
        return self.moved(first, 0)._replace(rows=count)

    def column_range(self, first: Int, count: Int) -> Dequantised:
        return self.moved(0, first)._replace(columns=count)

    def general(self) -> Dequantised:
        return self._replace(**{name: as_value(getattr(self, name)) for name in ("rows", "columns", "line", "place")})  # type: ignore[arg-type]

    def _offset(self, access: Access, later: Int, further: int) -> Int:
        size, rank = self.formula.loop.size, self.formula.rank
        along = sum(_flat(place, size[rank:], access.stride[rank:]) for place in (self.place, further))
        return _flat(self.line, size[:rank], access.stride[:rank]) + along + later * access.stride[rank - 1]

    def address(self, load: Expr, later: Int = 0, further: int = 0) -> Value:
        start = self.pointers[self.formula.loop.loads.index(load)]
        return start + self._offset(load.data, later, further) * load.dtype.itemsize

    def at(self, row: Int, column: Int = 0) -> Value:
        """Return the address of a weight's byte."""
        codes = next(load for load in self.formula.loop.loads if load.dtype in BYTES and load.data.stride[-1] == 1)
        return self.moved(row, column).address(codes)

    def compute(self, root: Expr, count: Int = None, later: Int = 0, further: int = 0) -> Value:
        """Compute a part of the formula, so many lines ``later`` in one group and places ``further`` in one strip.

        The addresses then show what is the same for a whole group, which therefore stays in registers.
        """

        @functools.cache
        def evaluate(node: Expr) -> Value:
            if node.op == "load":
                address, stride = self.address(node, later, further), node.data.stride[-1]
                return elements.load(
                    address, node.dtype, lanes_of(self.dtype) * self._each, count, stride, is_pure=True
                )
            if node.op == "index":
                return as_value(self._offset(node.data, later, further) + node.data.offset)
            return elements.compute(node, list(map(evaluate, node.args)))

        return evaluate(root)

    def load(self, row: Int, column: Int, count: Int = None) -> Value:
        count = None if count is None else count * self._each
        value = self.moved(row, column).compute(self.formula.value, count)
        mask = None if count is None else elements.first_lanes(count, value.lanes)
        value = value if mask is None else select(mask, value, 0)
        if self.dtype is not PAIRS:
            return value
        halves = convert("bitcast", value, "i16", 2 * value.lanes)  # a bfloat16 is the top of a float
        return convert("bitcast", shuffle(halves, halves, range(1, halves.lanes, 2)), "i32", value.lanes // 2)


def _flat(index: Int, size: Sequence[Any], stride: Sequence[Any]) -> Int:
    """Return the offset of a flat index into some dimensions. Those that follow on from each other cost nothing."""
    offset, span, reach = 0, 1, 0
    for n, step in zip(reversed(size), reversed(stride)):
        offset = offset + (index // span * (step - reach) if step != reach else 0)
        span, reach = span * n, n * step
    return offset


def dequantised(view: View, table: Table) -> Any:
    """Return the matrix of a view whose buffer has a formula."""
    assert (formula := view.buffer.formula)
    pointers = tuple(table.pointer(load.data.buffer, load.data.offset) for load in formula.loop.loads)
    return Dequantised(formula, pointers, *view.size, *view.stride)  # type: ignore[arg-type]


def strip_width(formula: Formula) -> int:
    """Return how many columns a few rows are multiplied with at a time, or 0 if its lines are not whole vectors."""
    *spans, length = itertools.accumulate(reversed(formula.loop.size[formula.rank :]), operator.mul)
    widths = (vectors * lanes_of(torch.float32) for vectors in (4, 2, 1))
    return next((n for n in widths if length % n == 0 and all(0 in (span % n, n % span) for span in spans)), 0)


@function
def by_strips(c: Matrix, a: Matrix, b: Dequantised, start: Matrix | None, height: int) -> None:
    """Compute ``c = a @ b + start`` for a few rows, ``height`` at a time, where the lines of ``b`` are its rows."""
    value, rank = b.formula.value, b.formula.rank
    leaves = (node for node in nodes(value.args[1:]) if node.op in ("load", "index"))
    is_affine = value.op == "fma" and not any(leaf.data.stride[rank - 1] for leaf in leaves)
    width, group = strip_width(b.formula), b.formula.loop.size[rank - 1]
    for begin in loop(0, b.formula.lines, group):  # each group's scales lie far from the last, where no CPU looks
        for later in loop(0, group, 4):
            _prefetch(b.moved(begin, 0), width, later, strips=0)
    for first in loop(0, c.columns, width):
        for top in loop(0, c.rows, height):
            rows = [top, *(smaller(top + r, c.rows - 1) for r in range(1, height))]
            strips = (
                c.column_range(first, width),
                b.column_range(first, width),
                start and start.column_range(first, width),
            )
            sums = _strip(a, rows, *strips, is_affine)
            if is_affine:  # scaling a group's sum may turn an infinity into NaN
                is_nan = functools.reduce(operator.or_, (compare("uno", total, total) for total in sums))
                for _ in when(elements.across_lanes("or", torch.bool, is_nan)):
                    _strip(a, rows, *strips, False)


def _strip(a: Matrix, rows: list[Int], c: Matrix, b: Dequantised, start: Matrix | None, is_affine: bool) -> list[Value]:
    """Store and return the sums. If weights are ``code * scale + zero``, multiply by the codes and scale each group."""
    lanes, group = lanes_of(b.dtype), b.formula.loop.size[b.formula.rank - 1]
    code, *affine = b.formula.value.args if is_affine else [b.formula.value]
    columns, zeros = range(0, c.columns, lanes), constant(0, "float", lanes)
    sums = {
        (r, j): Variable(splat(start.load(i, j), lanes) if start else zeros)
        for r, i in enumerate(rows)
        for j in columns
    }
    for begin in loop(0, b.formula.lines, group):
        here, terms = b.moved(begin, 0), [Variable(zeros) for _ in rows if affine]
        parts = {place: Variable(zeros) for place in sums} if affine else sums
        for later in loop(0, group):
            _prefetch(here, c.columns, later, strips=1)
            factors = [elements.load(a.at(row, begin + later), a.dtype) for row in rows]
            for (r, j), part in parts.items():
                part.set(fma(factors[r], here.compute(code, None, later, j), part.get()))
            for factor, term in zip(factors, terms):
                term.set(term.get() + factor)
        for (r, j), part in parts.items() if affine else ():
            scale, zero = (here.compute(each, further=j) for each in affine)
            sums[r, j].set(fma(part.get(), scale, fma(terms[r].get(), zero, sums[r, j].get())))
    results = {place: total.get() for place, total in sums.items()}
    for (r, j), total in results.items():
        c.store(rows[r], j, total)
    return list(results.values())


def _prefetch(b: Dequantised, width: int, later: Int, strips: int) -> None:
    """Prefetch a later line's bytes, and a share of the group's scales for the strip that is so many further on."""
    loop, rank = b.formula
    for load in {load.data.buffer: load for load in loop.loads}.values():
        if not load.data.stride[rank - 1]:
            share = ceil_div(width * load.data.stride[-1] * load.dtype.itemsize, loop.size[rank - 1])
            elements.prefetch(b.moved(0, strips * width).address(load) + later * share, 2)
        elif strips:
            elements.prefetch(b.address(load, later + LINES_AHEAD), 2)


def dot_of_bytes(unsigned: Value, signed: Value, total: Value) -> Value:
    """Add the four products of each lane's bytes to its total, with no saturation."""
    lanes, features = total.lanes, target.get().features
    unsigned, signed = splat(unsigned, lanes), splat(signed, lanes)
    if ("avx512vnni" if lanes == 16 else "avxvnni") in features:
        return call(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", "i32", lanes, total, unsigned, signed)
    unsigned, signed = (convert("bitcast", each, "i16", 2 * lanes) for each in (unsigned, signed))
    for a, b in ((unsigned & 255, signed << 8), (unsigned >> 8, signed)):  # LLVM makes a `pmaddwd` of each round
        products = convert("sext", a, "i32") * convert("sext", binary("ashr", b, 8), "i32")
        even, odd = (shuffle(products, products, range(first, 2 * lanes, 2)) for first in (0, 1))
        total = total + (even + odd)
    return total
