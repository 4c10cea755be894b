"""Writes a fused loop as a kernel, with one of its dimensions vectorised."""

import functools
import math
from collections.abc import Iterator, Sequence

import torch

from ..algebra import hint, product
from ..expressions import Expr
from ..primitives import REDUCTIONS, Access, Loop, Store
from . import elements
from .control import FAILED, Variable, coordinates, loop, parallel, target, when, write
from .table import Table
from .values import Int, Value, as_value, ceil_div, constant, negated, select, smaller, splat, vector

GRAIN = 32768  # elements, above which ATen starts threads too
TASKS = 64  # that the threads should have to share, if the outer dimensions give so many
MIN_HOISTED, MAX_INNER = 8, 256  # loads that are worth another order, and the most iterations of two dimensions
MAX_FLOAT_TERMS = 256  # terms in one lane of a float32 sum. A longer sum is taken in float64.
MAX_COLUMN_TERMS = 64  # the same, where one lane has the whole sum

Indices = dict[int, Int]  # by dimension


def vectors(start: Int, stop: Int, lanes: int, length: Int, is_short: bool = False) -> Iterator[tuple[Int, Int]]:
    """Yield where each vector of a range begins, and how many elements are left. Only a row's last can be partial."""
    if isinstance(length, int) and length % lanes == 0:
        yield from ((index, lanes) for index in loop(start, stop, lanes))
    elif target.get().has_masks and (is_short or (isinstance(length, int) and length < 4 * lanes)):
        # A short row has a mask on every vector, which halves its code.
        yield from ((index, length - index) for index in loop(start, stop, lanes))
    else:
        whole = length // lanes * lanes
        yield from ((index, lanes) for index in loop(start, smaller(stop, whole), lanes))
        yield from ((whole, length - whole) for _ in when(stop > whole))


def emit_loop(primitive: Loop, table: Table) -> None:
    _Nest(primitive, table).emit()


class _Nest:
    def __init__(self, primitive: Loop, table: Table) -> None:
        self._loop, self._state = primitive, table.state
        self._size = list(map(table.number, primitive.size))
        self._work = table.number(primitive.work)
        private = {store.access for store in primitive.stores if store.mode == "keep"}
        self._strides = {access: list(map(table.number, access.stride)) for access in primitive.accesses}
        self._starts = {
            access: table.pointer(access.buffer, access.offset) if access.buffer else table.number(access.offset)
            for access in primitive.accesses
            if access not in private
        }
        self._numbers = {node: table.number(node.data) for node in primitive.nodes if node.op == "number"}
        self._kept = len(primitive.size) - primitive.reduced
        self._reductions = [store for store in primitive.stores if store.mode in REDUCTIONS]
        self._dim, self._lanes = self._choose_vectors()
        self._is_across = self._dim is not None and self._dim >= self._kept  # the lanes are combined in the end
        self._inner = self._choose_inner_dims()

    def _choose_inner_dims(self) -> list[int]:
        """Return the dimensions that go inside the vectorised one, so that weights are loaded once for all of them."""
        if self._dim is None or self._loop.reduced or self._loop.is_scatter:
            return []
        weights = [load.data for load in self._loop.loads if load.data.stride[self._dim] == 1]
        dims = [dim for dim in range(self._dim) if sum(access.stride[dim] == 0 for access in weights) >= MIN_HOISTED]
        return dims[-2:] if self._tasks(dims[-2:]) <= MAX_INNER else dims[-1:]

    def _choose_vectors(self) -> tuple[int | None, int]:
        nodes = self._loop.nodes
        lanes = target.get().vector_bytes // (8 if any(load.dtype is torch.float64 for load in self._loop.loads) else 4)
        if (dim := self._loop.vector_dim(lanes)) is None:
            return None, 0
        if isinstance(length := self._loop.size[dim], int) and length < lanes:
            return dim, 1 << (length - 1).bit_length()
        # Several registers at a time hide the wait for each sum, and down columns they use whole cache lines.
        copies = 1 if not self._reductions or len(nodes) > 40 else 2 if len(nodes) > 12 else 4
        while copies > 1 and hint(length) < lanes * copies * (4 if dim >= self._kept else 1):
            copies //= 2
        return dim, lanes * copies

    def emit(self) -> None:
        outer = [dim for dim in range(self._kept) if dim != self._dim and dim not in self._inner]
        is_worth_threads = not self._loop.is_scatter and self._work > GRAIN
        if not outer and self._dim is not None and self._dim < self._kept:
            length = self._size[self._dim]
            for begin, end in parallel(self._state, ceil_div(length, self._lanes), is_worth_threads):
                self._rows({}, begin * self._lanes, smaller(end * self._lanes, length))
            return
        shared = 1
        while is_worth_threads is not False and outer[shared:] and self._tasks(outer[:shared]) < TASKS:
            shared += 1
        sizes = [self._size[dim] for dim in outer[:shared]]
        for begin, end in parallel(self._state, math.prod(sizes), is_worth_threads):
            for task in loop(begin, end):
                for indices in self._nest(outer[shared:], dict(zip(outer, coordinates(task, sizes)))):
                    self._rows(indices, 0, None if self._dim is None else self._size[self._dim])

    def _tasks(self, dims: Sequence[int]) -> int:
        return hint(product(self._loop.size[dim] for dim in dims))

    def _nest(self, dims: Sequence[int], indices: Indices) -> Iterator[Indices]:
        if not dims:
            yield indices
        for index in loop(0, self._size[dims[0]]) if dims else ():
            yield from self._nest(dims[1:], {**indices, dims[0]: index})

    def _vectors(self, indices: Indices, start: Int, stop: Int, is_here: bool) -> Iterator[tuple[Indices, Int]]:
        if self._dim is None or not is_here:
            yield indices, None
            return
        for index, count in vectors(start, stop, self._lanes, self._size[self._dim]):
            yield {**indices, self._dim: index}, count

    def _rows(self, indices: Indices, start: Int, stop: Int) -> None:
        """Write everything inside the outer dimensions."""
        reduced = [dim for dim in range(self._kept, len(self._size)) if dim != self._dim]
        for place, count in self._vectors(indices, start, stop, not self._is_across):
            partial = {store: self._accumulator(store) for store in self._reductions}
            for inner in self._nest([*self._inner, *reduced], place):
                for innermost, left in self._vectors(inner, start, stop, self._is_across):
                    self._iteration(innermost, left if self._is_across else count, partial)
            for store, (variable, dtype) in partial.items():
                value = variable.get()
                value = elements.across_lanes(_combiner(store), dtype, value) if self._is_across else value
                value = value if dtype is store.value.dtype else elements.cast(value, dtype, store.value.dtype)
                self._store(store, value, place, count)

    def _accumulator(self, store: Store) -> tuple[Variable, torch.dtype]:
        dtype, terms = store.value.dtype, product(self._loop.size[self._kept :])
        most = MAX_FLOAT_TERMS * self._lanes if self._is_across else MAX_COLUMN_TERMS
        is_long = not isinstance(terms, int) or terms > most
        dtype = torch.float64 if store.mode == "sum" and dtype is torch.float32 and is_long else dtype
        start = 0 if store.mode == "sum" else _limit(dtype, is_highest=store.mode == "min")
        return Variable(constant(start, elements.kind_of(dtype), self._lanes)), dtype

    def _address(self, access: Access, indices: Indices) -> Int:
        scale, offset = access.buffer.dtype.itemsize if access.buffer else 1, self._starts[access]
        for dim, index in indices.items():
            offset = offset + index * (self._strides[access][dim] * scale)
        return offset

    def _stride(self, access: Access) -> Int:
        return 0 if self._dim is None else self._strides[access][self._dim]

    def _iteration(self, indices: Indices, count: Int, partial: dict[Store, tuple[Variable, torch.dtype]]) -> None:
        """Write one iteration. All loads come before all stores, since a result may take an operand's memory."""
        written: dict[Access, tuple[Store, Value]] = {}

        @functools.cache
        def evaluate(node: Expr) -> Value:
            if node.op == "load" and node.data in written:
                return written[node.data][1]
            return self._evaluate(node, list(map(evaluate, node.args)), indices, count)

        mask = None if count is None else elements.first_lanes(count, self._lanes)
        for store in self._loop.stores:
            value = evaluate(store.value)
            if store.mode in REDUCTIONS:
                variable, dtype = partial[store]
                value = value if dtype is store.value.dtype else elements.cast(value, store.value.dtype, dtype)
                before = variable.get()
                combined = elements.operate(_combiner(store), dtype, before, splat(value, self._lanes))
                variable.set(combined if mask is None else select(mask, combined, before))
            elif store.mode == "check":
                is_wrong = negated(value) if mask is None else negated(value) & mask
                for _ in when(elements.across_lanes("or", torch.bool, is_wrong)):
                    write(self._state + FAILED, 1)
            else:
                written[store.access] = store, value
        for store, value in written.values():
            if store.mode != "keep":
                self._store(store, value, indices, count, evaluate(store.index) if store.index else 0)

    def _evaluate(self, node: Expr, args: list[Value], indices: Indices, count: Int) -> Value:
        if node.op == "number":
            return self._numbers[node]
        if node.op == "index":
            by_lane = vector(range(self._lanes), "i64") * self._stride(node.data)
            return as_value(self._address(node.data, indices) + by_lane)
        if node.op == "load":
            pointer, offsets = self._address(node.data, indices), args[0] if args and args[0].lanes else None
            pointer += args[0] * node.dtype.itemsize if args and offsets is None else 0
            is_pure = node.data.buffer not in self._loop.writes
            return elements.load(pointer, node.dtype, self._lanes, count, self._stride(node.data), offsets, is_pure)
        return elements.compute(node, args)

    def _store(self, store: Store, value: Value, indices: Indices, count: Int, index: Int = 0) -> None:
        dtype, lanes, stride = store.value.dtype, 0 if count is None else self._lanes, self._stride(store.access)
        pointer = self._address(store.access, indices) + index * dtype.itemsize
        if store.mode == "add":
            value = elements.operate("add", dtype, elements.load(pointer, dtype, lanes, count, stride), value)
        elements.store(pointer, dtype, value, lanes, count, stride)


def _combiner(store: Store) -> str:
    return "add" if store.mode == "sum" else store.mode


def _limit(dtype: torch.dtype, is_highest: bool) -> float:
    if dtype.is_floating_point:
        return math.inf if is_highest else -math.inf
    if dtype is torch.bool:
        return is_highest
    return torch.iinfo(dtype).max if is_highest else torch.iinfo(dtype).min
