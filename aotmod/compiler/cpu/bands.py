"""Computes a large intermediate value a band at a time, each just before it is read, so that it stays in the cache.

A primitive is cut along its outermost dimension, into *slices*. A band is a range of the reader's slices, after the
writers' slices that those need. Where the windows of two bands overlap, both compute what they share.
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from .algebra import hint, product
from .primitives import Access, Buffer, Loop, Primitive, Product, View

MIN_BYTES, BAND_BYTES = 1 << 20, 768 << 10  # of a value, and of one band of it
MAX_BANDS = 8  # each is more code
MAX_WEIGHTS = 1 << 15  # of a product, which packs them again for each band
MAX_WORK = 1.2  # of all bands, as a share of the work without them

Cuts = dict[int, range]  # by band, some slices of a primitive or some elements of a buffer


class _Reach(NamedTuple):
    """Says that slice i touches only elements from ``first + i * step`` to ``last + i * step``."""

    first: int
    last: int
    step: int

    def elements(self, slices: range) -> range:
        return range(self.first + slices[0] * self.step, self.last + slices[-1] * self.step + 1)

    def slices(self, elements: range, length: int) -> range:
        first, last = -((self.last - elements[0]) // self.step), (elements[-1] - self.first) // self.step
        return range(max(first, 0), min(last + 1, length))


def in_bands(primitives: Sequence[Primitive], outputs: set[Buffer]) -> list[Primitive]:
    if not any(isinstance(each, Product) and _is_large(each.results[0].buffer) for each in primitives):
        return list(primitives)
    banding, result = _Banding(primitives, outputs), list[Primitive]()
    for each in reversed(primitives):
        result += [] if each in banding.moved else banding.bands_of(each)[::-1]
    return result[::-1]


def _is_large(buffer: Buffer) -> bool:
    return type(buffer.extent) is int and buffer.extent * buffer.dtype.itemsize > MIN_BYTES


class _Banding:
    """``moved`` has the writers that have become parts of a later primitive's bands."""

    def __init__(self, primitives: Sequence[Primitive], outputs: set[Buffer]) -> None:
        self.moved: set[Primitive] = set()
        self._writers: dict[Buffer, list[Any]] = collections.defaultdict(list)
        readers: dict[Buffer, list[Primitive]] = collections.defaultdict(list)
        for each in primitives:
            for buffer in each.writes:
                self._writers[buffer].append(each)
            for buffer in each.reads:
                readers[buffer].append(each)
        last_write = {buffer.memory: at for at, each in enumerate(primitives) for buffer in each.writes}
        # These give the same result in any order of their slices, and at any later time.
        self._views = {
            each: views
            for at, each in enumerate(primitives)
            if all(last_write.get(buffer.memory, -1) < at for buffer in each.reads) and (views := self._sliced(each))
        }
        self._private: dict[Primitive, list[Buffer]] = collections.defaultdict(list)  # by their only reader
        for buffer in filter(_is_large, self._writers):
            if buffer.origin == "temporary" and len(readers[buffer]) == 1 and buffer not in outputs:
                self._private[readers[buffer][0]].append(buffer)

    def _sliced(self, p: Primitive) -> list[View]:
        """Return the views whose first dimension counts the slices, or none if the primitive cannot be cut."""
        views = []
        if isinstance(p, Loop) and len(p.size) > p.reduced and not (p.is_scatter or p.can_fail or p.gathers):
            views = [View(buffer, p.size, stride, offset) for buffer, stride, offset in p.accesses if buffer]
        elif isinstance(p, Product) and p.is_stored and not p.condition and product(p.results[0].size[:-2]) == 1:
            matrices = filter(None, [p.results[0], p.start, *p.operands, None if p.origins else p.a])
            views = [View(m.buffer, m.size[-2:], m.stride[-2:], m.offset) for m in matrices]
            if table := p.destinations:
                ((*_, steps),) = (loop.accesses for loop in self._writers[table.buffer])
                views = [view.unflatten(0, *table.size) for view in views]
                views[0] = views[0]._replace(stride=(*steps.stride, 1))
            whole = {view.buffer for view in (p.b, p.places, p.origins and p.a) if view}
            is_apart = whole.isdisjoint(view.buffer for view in views)
            views = views if is_apart and hint(product(p.b.size[-2:])) <= MAX_WEIGHTS else []
        is_static = all(type(n) is int for view in views for n in (*view.size, *view.stride, view.offset))
        return views if is_static else []

    def _reach(self, p: Primitive, buffer: Buffer) -> _Reach | None:
        views: list[Any] = [view for view in self._views.get(p, ()) if view.buffer is buffer]
        if len({view.stride[0] for view in views}) != 1 or views[0].stride[0] <= 0:
            return None
        spans = [(v.offset, [(n - 1) * step for n, step in zip(v.size[1:], v.stride[1:])]) for v in views]
        first = min(offset + sum(min(move, 0) for move in moves) for offset, moves in spans)
        last = max(offset + sum(max(move, 0) for move in moves) for offset, moves in spans)
        return _Reach(first, last, views[0].stride[0])

    def _length(self, p: Primitive) -> int:
        return hint(self._views[p][0].size[0])

    def _inner(self, p: Primitive) -> list[Buffer]:
        """List the buffers that could be written in the bands of a primitive, which alone reads them."""
        read = (buffer for buffer in self._private[p] if self._reach(p, buffer))
        return [b for b in read if all(w.writes == {b} and self._reach(w, b) for w in self._writers[b])]

    def _largest(self, p: Primitive) -> int:
        sizes = ([hint(b.extent) * b.dtype.itemsize, *map(self._largest, self._writers[b])] for b in self._inner(p))
        return max(map(max, sizes), default=0)

    def bands_of(self, p: Primitive) -> list[Primitive]:
        if not any(isinstance(each, Product) for b in self._inner(p) for each in (p, *self._writers[b])):
            return [p]  # loops alone are fused instead
        length, before = self._length(p), len(self.moved)
        height = -(-length // min(-(-self._largest(p) // BAND_BYTES), MAX_BANDS))
        cuts = {first: range(first, min(first + height, length)) for first in range(0, length, height)}
        bands = self._pulled(p, cuts) if len(cuts) > 1 else {}
        return [each for band in bands.values() for each in band] if len(self.moved) > before else [p]

    def _pulled(self, p: Primitive, cuts: Cuts) -> dict[int, list[Primitive]]:
        """Return, for each band, the slices of the writers that it needs, and then its own."""
        bands = {band: [_cut(p, slices)] for band, slices in cuts.items()}
        for buffer in self._inner(p):
            reach: Any = {each: self._reach(each, buffer) for each in (p, *self._writers[buffer])}
            needed = {band: reach[p].elements(slices) for band, slices in cuts.items()}
            shares: dict[Any, Cuts] = {
                w: {band: s for band, elements in needed.items() if (s := reach[w].slices(elements, self._length(w)))}
                for w in self._writers[buffer]
            }
            work = sum(w.work * len(s) / self._length(w) for w, share in shares.items() for s in share.values())
            if work > MAX_WORK * sum(w.work for w in shares):
                continue
            self.moved.update(shares)
            written = [self._pulled(w, share) for w, share in shares.items()]
            touched = {
                band: [elements, *(reach[w].elements(share[band]) for w, share in shares.items() if band in share)]
                for band, elements in needed.items()
            }
            starts = {band: min(each.start for each in ranges) for band, ranges in touched.items()}
            size = max((each.stop - starts[band] for band, ranges in touched.items() for each in ranges), default=0)
            small = Buffer(buffer.dtype, (size,), (1,))
            for band, start in starts.items():
                members = [*(each for parts in written for each in parts.get(band, ())), *bands[band]]
                bands[band] = [_rebased(each, buffer, small, start) for each in members]
        return bands


def _cut(p: Any, slices: range) -> Primitive:
    if isinstance(p, Loop):
        later = lambda access: access._replace(offset=access.offset + slices.start * access.stride[0])
        return p.mapped(later, (len(slices), *p.size[1:]), p.reduced)
    rows = product(p.destinations.size[1:]) if p.destinations else 1
    first, count = slices.start * rows, len(slices) * rows
    part = lambda view: view and view.narrow(-2, first, count)
    tables = {name: getattr(p, name) for name in ("origins", "destinations")}
    tables = {
        name: table and View(table.buffer, (count,), (1,), table.offset + first) for name, table in tables.items()
    }
    lists = {"results": [part(p.results[0])], "operands": list(map(part, p.operands))}
    return dataclasses.replace(p, a=part(p.a), start=part(p.start), **tables, **lists)


def _rebased(p: Primitive, old: Buffer, new: Buffer, start: int) -> Primitive:
    """Return a primitive that finds element ``start`` of the old buffer at the beginning of the new one."""

    def move(place: View | Access) -> Any:
        return place._replace(buffer=new, offset=place.offset - start) if place.buffer is old else place

    if old not in p.reads | p.writes:
        return p
    return p.mapped(move, p.size, p.reduced) if isinstance(p, Loop) else p.mapped(move)
