"""Writes matrix products: chooses between dots, tiles and torch's BLAS, and shares the work among threads."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ....runtime.native.target import address_of
from ..algebra import divide, hint, product
from ..primitives import Product, View
from .control import HAS_TEAM, coordinates, either, loop, parallel, read, stack, target, when, write
from .elements import QUADS
from .matrices import PAIRS, Matrix, assign, lanes_of, matrices_of
from .microkernels import MAX_DOT_ROWS, Operands, by_dots, multiplies_pairs
from .panels import Upcoming, by_panels, choose_tile
from .quantised import Dequantised, by_strips, dequantised, strip_width
from .table import Table
from .values import Bool, Int, Value, ceil_div, constant, convert, equal, external, larger, smaller

SMALL = 1 << 18  # multiplications, up to which neither threads nor packing pay
MANY_WEIGHTS = 1 << 16
MANY_ROWS = 1024  # from which the wait for weights does not count
MAX_UPCOMING = 128 << 10  # bytes of the next weight that are prefetched
_GEMM = {torch.float32: "sgemm_", torch.float64: "dgemm_"}

Batch = Callable[[Int], Operands]


def emit_product(p: Product, table: Table) -> None:
    for _ in when(not p.condition or read(table.pointer(p.condition.buffer, 0), "i64") > 0):
        _emit(p, table)


def _emit(p: Product, table: Table) -> None:
    (rows, columns), state = p.results[0].size[-2:], table.state
    is_plain = not (p.places or p.epilogue)  # only tiles read tables and have epilogues
    if is_plain and isinstance(columns, int) and columns <= MAX_DOT_ROWS and hint(rows) > columns:
        p = p.transposed() if p.a.matrix_strides[1] == 1 else p
    (rows, columns), count = p.results[0].size[-2:], table.number(product(p.results[0].size[:-2]))
    work, weights = table.number(p.work), table.number(columns * p.a.size[-1])
    is_worth_threads = (work > (SMALL if count == 1 else SMALL // 2)) | (weights >= MANY_WEIGHTS)
    is_dense_along_sum = p.a.matrix_strides[1] == p.b.matrix_strides[0] == 1
    has_dots = is_dense_along_sum and (columns == 1 or p.b.matrix_strides[1] != 1) and is_plain
    formula = p.b.buffer.formula
    strip = strip_width(formula) if formula and is_plain and p.b.stride[1] == 1 else 0
    is_few = (has_dots or strip > 0) and table.number(rows) <= MAX_DOT_ROWS
    fits_blas, blas = _blas_of(p, table) if is_plain and p.is_stored else (False, None)
    uses_blas = blas is not None and _blas_is_faster(p, table)
    if rows == 1 and count == 1 and p.a.dtype is torch.float32 and is_worth_threads is not False and p.is_stored:
        # For one row, BLAS starts threads on some CPUs only, and a fork hangs on threads that its parent started.
        # So until there are some, that choice is left to BLAS, or the product does without.
        has_team = read(state + HAS_TEAM, "i64") > 0
        is_worth_threads &= has_team
        uses_blas = blas is not None and weights >= 1 << 20
        uses_blas = uses_blas if uses_blas is False else uses_blas & equal(has_team, 0) & (_thread_count() > 1)
    wide = p.oriented()
    few = _batches(p, table, has_dots and p.is_stored)
    many = _batches(wide, table, multiplies_pairs() and _has_pairs(wide))
    for is_blas in either(uses_blas & fits_blas):
        if is_blas and blas:
            for _ in when((work > SMALL // 2) & (rows != 1)):
                write(state + HAS_TEAM, 1)
            for index in loop(0, count):
                _by_blas(blas(index))
            continue
        for uses_dots in either(is_few):
            if uses_dots and strip:
                _emit_strips(few(0), strip, is_worth_threads, state)
            elif uses_dots:
                _emit_dots(few, count, is_worth_threads, state)
            else:
                _emit_tiles(wide, many, count, is_worth_threads, table)


def _has_pairs(p: Product) -> bool:
    """Tell whether a product's bfloat16 elements can be taken two at a time along the sum."""
    numbers = p.a.size[-1], *p.a.stride[:-1], *p.b.stride[:-2], p.b.stride[-1]
    is_dense = p.a.matrix_strides[1] == p.b.matrix_strides[0] == 1
    is_even = p.b.stride[-1] != 1 and all(divide(n, 2)[1] == 0 for n in numbers)
    for formula in filter(None, (p.a.buffer.formula, p.b.buffer.formula)):  # a vector of pairs must lie in one group
        is_even &= len(formula.loop.size) == formula.rank + 1 or hint(formula.loop.size[-1]) % 32 == 0
    return p.a.dtype is p.b.dtype is torch.bfloat16 and is_dense and is_even and not p.places


def _matrices(view: View, table: Table) -> Callable[[Sequence[Int]], Matrix]:
    matrix = view.buffer.formula and dequantised(view, table)
    return (lambda _: matrix) if matrix else matrices_of(view, table)


def _batches(p: Product, table: Table, may_pair: bool) -> Batch:
    sizes = list(map(table.number, p.results[0].size[:-2]))
    c_at, a_at, b_at = (_matrices(view, table) for view in (p.results[0], p.a, p.b))
    start_at = matrices_of(p.start, table) if p.start else None
    places, origins, destinations = (
        view and table.pointer(view.buffer, view.offset) for view in (p.places, p.origins, p.destinations)
    )
    operands = [matrices_of(view, table) for view in p.operands]

    def joined(m: Matrix | Dequantised) -> Any:
        """Take neighbours along the sum together, as elements of four bytes."""
        if isinstance(m, Dequantised):
            return m.paired()
        count = 4 // m.dtype.itemsize
        return Matrix(m.data, QUADS.get(m.dtype, PAIRS), m.rows, m.columns // count, m.row_stride // count)

    def batch(index: Int) -> Operands:
        indices = coordinates(index, sizes)
        a, b = a_at(indices), b_at(indices)
        if a.dtype in QUADS or (may_pair and _has_pairs(p)):
            a, b = joined(a), joined(b.transposed()).transposed()
        start, others = start_at(indices) if start_at else None, tuple(at(indices) for at in operands)
        return Operands(c_at(indices), a, b, start, places, origins, destinations, p.epilogue, others)

    return batch


def _shares(count: Int, length: Int, unit: int, is_worth_threads: Bool, state: Value) -> Iterator[Sequence[Int]]:
    """Share batches among threads. Yield a batch's index, and the thread's range of ``length`` in whole units."""
    if is_worth_threads is False or (isinstance(count, int) and count >= 32):
        for begin, end in parallel(state, count, is_worth_threads):
            yield from ((index, 0, length) for index in loop(begin, end))
        return
    units = ceil_div(length, unit)
    for begin, end in parallel(state, count * units, is_worth_threads):
        for index in [0] if count == 1 else loop(begin // units, ceil_div(end, units)):
            yield index, larger(begin - index * units, 0) * unit, smaller((end - index * units) * unit, length)


def _emit_dots(batch: Batch, count: Int, is_worth_threads: Bool, state: Value) -> None:
    c, _, b, *_ = batch(0)
    height = min(4 if not isinstance(c.rows, int) or c.rows not in (1, 2, 5, 6) else min(c.rows, 2), lanes_of(b.dtype))
    for index, begin, end in _shares(count, c.columns, 16, is_worth_threads, state):
        part = batch(index).column_range(begin, end - begin)
        by_dots(*(each and each.general() for each in part[:4]), height)


def _emit_strips(p: Operands, width: int, is_worth_threads: Bool, state: Value) -> None:
    height = min(p.c.rows if isinstance(p.c.rows, int) else 4, target.get().registers // 8)
    for _, begin, end in _shares(1, p.c.columns, width, is_worth_threads, state):
        by_strips(*(each and each.general() for each in p.column_range(begin, end - begin)[:4]), height)


def _emit_tiles(p: Product, batch: Batch, count: Int, is_worth_threads: Bool, table: Table) -> None:
    (c, _, b, *_), state, upcoming = batch(0), table.state, None
    tile = choose_tile(c.rows, c.columns, lanes := lanes_of(b.dtype))
    if p.upcoming and count == 1 and hint(p.a.size[-2]) < MANY_ROWS and tile.vectors > 1:
        size = min(hint(p.upcoming.buffer.extent) * p.upcoming.dtype.itemsize, MAX_UPCOMING)
        upcoming = Upcoming(table.pointer(p.upcoming.buffer, 0), size)
    rows, columns = p.results[0].size[-2:]
    is_small = isinstance(p.work, int) and (hint(rows * columns * p.a.size[-1]) <= SMALL or hint(rows) <= 16)
    is_read_in_place = b.column_stride == 1 and (is_small or (isinstance(rows, int) and rows <= 16))
    packs = bool(p.b.buffer.formula) or (bool(p.origins or not p.places) and not is_read_in_place)
    if hint(columns) >= hint(rows):  # each thread packs the columns that it needs
        for index, begin, end in _shares(count, c.columns, tile.vectors * lanes, is_worth_threads, state):
            by_panels(batch(index), tile, packs, begin, end, state, upcoming)
    else:
        for index, begin, end in _shares(count, c.rows, 16 if lanes == 16 else 24, is_worth_threads, state):
            by_panels(batch(index).row_range(begin, end - begin), tile, packs, 0, c.columns, state, upcoming)


def _thread_count() -> Value:
    external("torch_get_num_threads", "i32", 0, place := stack("i32"))
    return read(place, "i32")


def _blas_of(p: Product, table: Table) -> tuple[Bool, Batch | None]:
    """Return whether BLAS takes these sizes, and operands with dense rows of ``c``, or None if BLAS never applies."""
    p = p if p.results[0].matrix_strides[1] == 1 else p.transposed()
    views = p.results[0], p.a, p.b
    is_plain = all(view.dtype is p.a.dtype and 1 in view.matrix_strides for view in views)
    if not (is_plain and p.a.dtype in _GEMM and address_of(_GEMM[p.a.dtype])):
        return False, None
    batch, fits = _batches(p, table, may_pair=False), True
    for m in (_row_major(m) for m in batch(0)[:3]):
        fits &= (m.row_stride >= m.columns) & (larger(m.rows, m.row_stride) < 2**31)
    return fits, batch


def _row_major(m: Matrix) -> Matrix:
    m = m if m.column_stride == 1 else m.transposed()
    return m._replace(row_stride=m.columns) if m.rows == 1 else m


def _blas_is_faster(p: Product, table: Table) -> Bool:
    rows, columns, depth = map(table.number, (*p.results[0].size[-2:], p.a.size[-1]))
    few, weights, cpu = smaller(rows, columns), larger(rows, columns) * depth, target.get()
    is_linear = p.a.matrix_strides[1] == p.b.matrix_strides[0] == 1 and (weights >= MANY_WEIGHTS) & (depth > 64)
    transposes = p.oriented().results[0].matrix_strides[1] != 1
    is_too_deep = transposes and smaller(few, 48) * depth * p.a.dtype.itemsize > 1152 << 10
    if cpu.cpu.startswith("znver") and cpu.vector_bytes > 16:  # tiles win on AMD, except a weight's gradient on AVX2
        is_ahead = not cpu.has_masks and p.oriented().a.matrix_strides[1] != 1
    else:  # tiles win only for a linear layer with few rows, where BLAS spends its time on packing the weights
        is_ahead = equal(is_linear & (few <= 256), False)
    return (few > MAX_DOT_ROWS) & (few * weights >= SMALL) & (is_too_deep | is_ahead)


def _by_blas(p: Operands) -> None:
    """Call ``gemm``. Its matrices are column-major, so it gets the transpose of the product."""

    def boxed(number: Int, kind: str = "i32") -> Value:
        place = stack(kind)
        write(place, convert("trunc", number, kind) if isinstance(number, Value) else constant(number, kind))
        return place

    if p.start:
        assign(p.c, p.start)
    scalar = "float" if p.c.dtype is torch.float32 else "double"
    forms = [boxed(ord("N" if m.column_stride == 1 else "T"), "i8") for m in (p.b, p.a)]
    b, a, c = ([m.data, boxed(_row_major(m).row_stride)] for m in (p.b, p.a, p.c))
    sizes = map(boxed, (p.c.columns, p.c.rows, p.a.columns))
    external(_GEMM[p.c.dtype], "void", 0, *forms, *sizes, boxed(1, scalar), *b, *a, boxed(bool(p.start), scalar), *c)
