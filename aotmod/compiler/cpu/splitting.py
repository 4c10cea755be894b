"""Splits the loops that one kernel would run badly: those that transpose, and sums that threads could not share."""

from collections.abc import Iterator, Sequence

from .algebra import divide, hint
from .expressions import FLOATS, Expr
from .primitives import LANES, REDUCTIONS, Access, Buffer, Loop, Primitive, Store, Transpose, View, dense_strides

MIN_TRANSPOSED = 4  # elements in each of the two dimensions
MIN_SHARED, MAX_PARTS = 1 << 16, 64  # the fewest elements of a sum that is split, and the most parts


def with_transposes_apart(primitives: Sequence[Primitive]) -> list[Primitive]:
    """Give each transpose its own kernel: moving squares through registers is several times as fast as gathering."""
    return [part for each in primitives for part in (_transposing(each) if isinstance(each, Loop) else [each])]


def _transposing(loop: Loop) -> Iterator[Primitive]:
    if loop.is_scatter or len(loop.size) < 2 or (lanes := loop.vector_dim(LANES)) is None:
        yield loop
        return

    def views(*accesses: Access) -> list[View]:
        """Return views with the two swapped dimensions last, or none unless the first access needs a transpose."""
        first = accesses[0]
        if not first.buffer or first.buffer.dtype not in FLOATS or first.stride[lanes] in (0, 1, 2):
            return []
        rows = first.stride.index(1) if 1 in first.stride and 0 not in first.stride else None
        if rows is None or min(hint(loop.size[rows]), hint(loop.size[lanes])) < MIN_TRANSPOSED:
            return []
        order = [*(dim for dim in range(len(loop.size)) if dim not in (rows, lanes)), rows, lanes]
        return [View(a.buffer, loop.size, a.stride, a.offset).permute(*order) for a in accesses if a.buffer]

    def dense(like: Access) -> Access:
        size = [*loop.size[:lanes], *loop.size[lanes + 1 :], loop.size[lanes]]
        *outer, inner = stride = dense_strides(size)
        buffer = like.buffer and Buffer(like.buffer.dtype, tuple(size), stride)
        return Access(buffer, (*outer[:lanes], inner, *outer[lanes:]), 0)

    (store,) = loop.stores
    if store.mode == "set" and store.value.op == "load" and not store.value.args:  # a plain copy
        if found := views(store.value.data, store.access) or views(store.access, store.value.data)[::-1]:
            yield Transpose([found[1]], found[0])
            return
    direct = {load.data for load in loop.loads if not load.args} - {load.data for load in loop.gathers}
    moved = {access: dense(access) for access in loop.accesses if access in direct and views(access)}
    for access, copy in moved.items():
        source, to = views(access, copy)
        yield Transpose([to], source)
    if is_transposed := store.mode == "set" and bool(views(store.access)):
        moved[store.access] = moved.get(store.access) or dense(store.access)
    yield loop.mapped(lambda access: moved.get(access, access), loop.size, loop.reduced) if moved else loop
    if is_transposed:
        to, source = views(store.access, moved[store.access])
        yield Transpose([to], source)


def with_sums_in_parts(primitives: Sequence[Primitive]) -> list[Primitive]:
    """Split each large reduction to one value into two stages. The split does not depend on the number of threads."""
    return [part for each in primitives for part in (_in_parts(each) if isinstance(each, Loop) else [each])]


def _in_parts(loop: Loop) -> list[Loop]:
    if not loop.reduced or loop.reduced < len(loop.size) or hint(loop.work) < MIN_SHARED:
        return [loop]
    if loop.size[1:]:
        first = Loop(loop.size, loop.stores, loop.reduced - 1)
    elif count := next((n for n in range(MAX_PARTS, 1, -1) if divide(loop.work, n)[1] == 0), 0):
        length = divide(loop.work, count)[0]
        first = loop.mapped(lambda a: a._replace(stride=(a.stride[0] * length, *a.stride)), (count, length), 1)
    else:
        return [loop]
    stores, totals = [], []
    for store in first.stores:
        if store.mode in REDUCTIONS:
            parts = Buffer(store.value.dtype, first.size[:1], (1,))
            each = Expr("load", parts.dtype, data=Access(parts, (1,), 0))
            totals.append(Store(store.mode, store.access._replace(stride=(0,)), each))
            store = store._replace(access=Access(parts, (1, *[0] * first.reduced), 0))
        stores.append(store)
    return [Loop(first.size, stores, first.reduced), Loop(first.size[:1], totals, 1)]
