"""Writes one thread's share of a tiled product: the order of its blocks, and the packing of its operands.

Weights may change at any time, so they are read on every call: no packed copy outlives it.
"""

import math
from typing import NamedTuple

from ..expressions import HALVES, opmath
from .control import either, loop, scratch, target, when
from .matrices import Matrix, assign, lanes_of
from .microkernels import Ahead, Operands, Tile, by_tiles, sum_dtype
from .values import Bool, Int, Value, as_value, ceil_div, equal, larger, select, smaller

DEPTH = 512  # terms of the sum in one block, where partial sums can be stored and resumed
FEW_ROWS = 56  # below which a lower tile may waste fewer
CACHED_ROWS = 256  # up to which all of `a` stays in the cache, so that each panel is packed just before its use


class Upcoming(NamedTuple):
    """Points to so many bytes of the weight that comes after a product."""

    start: Value
    size: int


def choose_tile(rows: Int, columns: Int, lanes: int) -> Tile:
    """Return the largest tile that the registers hold and the matrix fills. Shapes are few, so that code is shared."""
    registers, needed = target.get().registers, ceil_div(columns, lanes) if isinstance(columns, int) else 3
    is_low = isinstance(rows, int) and rows <= 4
    if rows == 1:
        return Tile(1, min(needed, 4) if isinstance(columns, int) else 4)
    if registers == 16:
        vectors = min(needed, 2 if needed in (2, 4) else 3)
        return Tile(4 if is_low or vectors == 3 else 6, vectors)
    vectors = needed if needed <= 4 else 4 if needed % 4 == 0 and needed % 3 else 3
    height = 4 if is_low else 6 if vectors == 4 else 8
    if isinstance(rows, int) and 4 < rows < FEW_ROWS:  # a lower tile must save a twentieth of the rows
        height = min(range(height, 4, -1), key=lambda n: ceil_div(rows, n) * n * (1 + (height - n) / 20))
    return Tile(height, vectors)


def _one_panel(p: Operands, tile: Tile, length: Int, adds: Bool, aheads: tuple[Ahead, ...] | None = None) -> None:
    """Multiply one panel, which is as wide as the tile unless it is the last of a row of this ``length``.

    ``aheads`` is None if all the operands are cached already.
    """
    lanes = lanes_of(p.b.dtype)
    general = lambda matrix: matrix.general()._replace(rows=0, columns=0)
    shared = p.with_results(general)._replace(a=general(p.a)._replace(columns=as_value(p.a.columns)), b=general(p.b))

    def run(vectors: int, columns: Int) -> None:
        columns = columns if isinstance(columns, int) and columns % lanes == 0 else as_value(columns)
        sized = shared._replace(c=shared.c._replace(rows=as_value(p.c.rows), columns=columns))
        by_tiles(sized, adds, Tile(tile.rows, vectors), aheads or (), aheads is not None)

    width = tile.vectors * lanes
    if isinstance(length, int):
        for is_whole in either(length >= width and (length % width == 0 or equal(p.c.columns, width))):
            run(*((tile.vectors, width) if is_whole else (ceil_div(length % width, lanes), length % width)))
        return
    for is_whole in either(not target.get().has_masks and equal(p.c.columns, width)):
        for vectors in [tile.vectors] if is_whole else range(1, tile.vectors + 1):
            for _ in when(is_whole or equal(ceil_div(p.c.columns, lanes), vectors)):
                run(vectors, width if is_whole else p.c.columns)


def in_place(p: Operands, adds: Bool = False, aheads: tuple[Ahead, ...] | None = None) -> None:
    """Multiply cached operands without packing. ``a`` must not be 16-bit, and ``b`` and ``c`` need dense rows."""
    tile = choose_tile(p.c.rows, p.c.columns, lanes := lanes_of(p.b.dtype))
    for first in loop(0, p.c.columns, width := tile.vectors * lanes):
        _one_panel(p.column_range(first, smaller(p.c.columns - first, width)), tile, p.c.columns, adds, aheads)


def by_panels(
    p: Operands, tile: Tile, packs: bool, begin: Int, end: Int, state: Value, upcoming: Upcoming | None = None
) -> None:
    """Compute the columns from ``begin`` to ``end``. If it ``packs``, copy ``b`` into panels as wide as the tile.

    A block of panels stays in the L2 cache while groups of rows of ``a`` pass by. Where the rows of ``c`` are not
    dense, each group's sums are transposed into it.
    """
    lanes, dtype = lanes_of(p.b.dtype), opmath(p.b.dtype)
    width, transposes = tile.vectors * lanes, p.c.column_stride != 1
    widens = p.a.dtype in HALVES or type(p.a) is not Matrix
    # A tile reads a little of each of many far-apart lines of a column-major `a`, which then push each other out.
    is_column_major = p.origins is None and p.a.row_stride == 1 and p.a.column_stride not in (0, 1)
    gathers = packs and is_column_major and not widens
    depth = p.a.columns
    is_shallow = isinstance(depth, int) and depth <= 2 * DEPTH
    is_deep = (packs or p.origins is not None) and not transposes and p.c.dtype not in HALVES and not is_shallow
    depth = smaller(depth, DEPTH) if is_deep else depth
    shares_memory = p.places is not None and p.origins is None  # as the rows of patches do
    room = (384 if target.get().has_masks else 192) << (13 if shares_memory else 10)
    if packs and isinstance(p.c.rows, int) and p.c.rows <= CACHED_ROWS:
        room = 32 << 10
    block = smaller(larger(room // (depth * width * dtype.itemsize), 1), ceil_div(p.c.columns, width)) * width
    group = math.lcm(tile.rows, 16 if lanes == 16 else 24)
    sizes = block * depth if packs else 0, group * width if transposes else 0, group * depth if widens or gathers else 0
    with scratch(state, *(size * dtype.itemsize for size in sizes)) as (panels, sums, lines):
        for top in loop(0, p.a.columns, DEPTH) if is_deep else [0]:
            deep = smaller(p.a.columns - top, DEPTH) if is_deep else depth
            part = p.depth_range(top, deep)
            for first in loop(begin, end, block):
                last = smaller(first + block, end)

                def panel(q: Operands, column: Int) -> Operands:
                    q = q.column_range(column, smaller(p.c.columns - column, width))
                    memory = panels + (column - first) * deep * dtype.itemsize  # noqa: B023
                    return q._replace(b=Matrix(memory, dtype, deep, q.c.columns, width)) if packs else q  # noqa: B023

                for column in loop(first, last, width) if packs else ():
                    assign(to := panel(part, column).b, part.b.column_range(column, to.columns))
                count = ceil_div(last - first, width)
                later = None
                if upcoming:  # the next block of weights, in this product or else in the one after it
                    is_across, is_down = last < end, top + deep < p.a.columns
                    is_own = (is_across | is_down) & (packs and p.b.row_stride == 1)
                    own = p.b.at(select(is_across, top, top + deep), select(is_across, last, begin))
                    size = select(is_own, block * depth * p.b.dtype.itemsize, upcoming.size)
                    pace = as_value(smaller(ceil_div(size, ceil_div(p.c.rows, tile.rows) * count * deep), 64))
                    gap = select(is_own, (p.b.column_stride - DEPTH) * p.b.dtype.itemsize, 0) if is_deep else 0
                    later = Ahead(select(is_own, own, upcoming.start), 0, pace, DEPTH * p.b.dtype.itemsize, gap)
                for row in loop(0, p.c.rows, group):
                    rows = part.row_range(row, smaller(p.c.rows - row, group))
                    following = rows.a.at(group) if p.a.column_stride == 1 and not is_deep else None
                    if widens or gathers:
                        strides = (1, group) if gathers else (deep, 1)
                        assign(wide := Matrix(lines, dtype, rows.a.rows, deep, *strides), rows.a)
                        rows = rows._replace(a=wide)
                    for column in loop(first, last, width):
                        done = (column - first) // width * ceil_div(rows.c.rows, tile.rows) * deep
                        pace = as_value(ceil_div(tile.rows * p.a.dtype.itemsize, count))
                        aheads = [] if following is None else [Ahead(following, as_value(done), pace)]
                        if later:
                            aheads.append(later._replace(done=as_value(row // tile.rows * count * deep + done)))
                        q = panel(rows, column)
                        c = Matrix(sums, sum_dtype(dtype), q.c.rows, q.c.columns, width) if transposes else q.c
                        _one_panel(q._replace(c=c), tile, p.c.columns, top > 0, tuple(aheads))
                        if transposes:
                            assign(q.c, c)
