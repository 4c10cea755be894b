"""Fuses loops. Each pass leaves a correct program, and skips any change that it cannot prove safe."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence

from . import expressions, prologues, splitting
from .algebra import Size, divide, hint, least
from .epilogues import with_epilogues
from .expressions import Expr
from .primitives import LANES, REDUCTIONS, Access, Attention, Buffer, Call, Loop, Primitive, Sizes, Store

MAX_INLINED = 160  # nodes of one expression
MAX_MERGED, MAX_ACCESSES = 300, 32  # in one loop, past which its values and pointers would not stay in registers

_FREE = ("load", "index", "constant", "number")
_CHEAP = (*_FREE, "cast", "neg", "add", "sub", "mul", "lt", "le", "eq", "ne", "xor", "where")


def fuse(primitives: Sequence[Primitive], outputs: set[Buffer], lanes: int) -> list[Primitive]:
    primitives = _inlined(_needed(primitives, outputs), outputs)
    primitives = _without_copies(_with_checks_first(_needed(primitives, outputs)), outputs)
    primitives = prologues.with_prologues(primitives, outputs, lanes)
    primitives = splitting.with_sums_in_parts(_merged(splitting.with_transposes_apart(primitives)))
    return with_epilogues(_with_values_in_registers(primitives, outputs), outputs)


def _memories(buffers: Iterable[Buffer]) -> set[Buffer]:
    return {buffer.memory for buffer in buffers}


def _updates_input(primitive: Primitive) -> bool:
    return any(buffer.memory.origin == "input" for buffer in primitive.writes)


def _needed(primitives: Sequence[Primitive], outputs: set[Buffer]) -> list[Primitive]:
    """Drop the primitives that do not lead to an output, update an input or raise an error."""
    live, found = set(outputs), []
    for each in reversed(primitives):
        if each.can_fail or _updates_input(each) or not live.isdisjoint(each.writes):
            if isinstance(each, Attention) and not each.gradient and each.results[-1].buffer not in live:
                each = dataclasses.replace(each, results=each.results[:1])
            live |= each.reads
            found.append(each)
    return found[::-1]


def _simplified(loop: Loop) -> Loop:
    """Sort a loop's dimensions into memory order, and merge the neighbours that its accesses allow."""
    kept = len(loop.size) - loop.reduced
    dims = [dim for dim, n in enumerate(loop.size) if n != 1]
    if not loop.is_scatter:  # of two writes to one element, the later must win
        leaders = [loop.stores[0].access, *sorted(loop.accesses, key=lambda access: access.stride.count(0))]
        dims.sort(key=lambda dim: (dim >= kept, [-abs(hint(access.stride[dim])) for access in leaders[:2]]))
    picked: list[int] = []
    size: list[Size] = []
    for dim in dims:
        is_same_kind = picked and (picked[-1] < kept) == (dim < kept)
        if is_same_kind and all(a.stride[picked[-1]] == a.stride[dim] * loop.size[dim] for a in loop.accesses):
            picked[-1], size[-1] = dim, size[-1] * loop.size[dim]
        else:
            picked.append(dim)
            size.append(loop.size[dim])
    loop = loop.picked(picked, size, sum(dim >= kept for dim in picked))
    if not loop.reduced and any(store.mode in REDUCTIONS for store in loop.stores):
        (store,) = loop.stores  # a sum starts from zero, which turns -0.0 into 0.0
        return Loop(loop.size, [Store("set", store.access, store.value + 0 if store.mode == "sum" else store.value)])
    return loop


def _inlined(primitives: Sequence[Primitive], outputs: set[Buffer]) -> list[Primitive]:
    """Compute each value where it is used, if that repeats little or no work."""
    writers = collections.Counter(buffer for each in primitives for buffer in each.writes)
    stored = outputs.union(*(each.reads for each in primitives if not isinstance(each, Loop)))
    elements_read: collections.Counter[Buffer] = collections.Counter()
    for loop in (each for each in primitives if isinstance(each, Loop)):
        for access in {load.data for load in loop.loads}:
            elements_read[access.buffer] += hint(loop.work)
        stored.update(load.data.buffer for load in loop.gathers)
    producers: dict[Buffer, tuple[int, Loop]] = {}
    last_write: dict[Buffer, int] = {}
    result: list[Primitive] = []

    def inline(consumer: Loop) -> Loop:
        done: dict[Access, Expr | None] = {}
        is_scalar = consumer.is_scatter and consumer.vector_dim(LANES) is None  # which would make the producer so too
        room, written = 4 if is_scalar else MAX_INLINED - len(consumer.nodes), _memories(consumer.writes)

        def replace(leaf: Expr) -> Expr:
            nonlocal room
            if leaf.args or leaf.data.buffer not in producers:
                return leaf
            position, producer = producers[leaf.data.buffer]
            if leaf.data not in done and len(producer.nodes) <= room:
                sources = _memories(producer.reads)
                if sources.isdisjoint(written) and all(last_write.get(each, -1) < position for each in sources):
                    room -= len(producer.nodes)
                    done[leaf.data] = _value_at(producer, leaf.data, consumer)
            return done.get(leaf.data) or leaf

        return consumer if producers.keys().isdisjoint(consumer.reads) else consumer.rewritten(replace)

    for position, each in enumerate(primitives):
        if isinstance(each, Loop):
            each = _simplified(inline(each))
            buffer = each.stores[0].access.buffer
            is_whole = buffer and buffer.origin == "temporary" and writers[buffer] == 1 and not buffer.stays
            if buffer and is_whole and each.stores[0].mode == "set" and not each.is_scatter:
                is_used_once = buffer not in stored and elements_read[buffer] <= hint(each.work)
                if is_used_once or _is_cheap(each, buffer in stored):
                    producers[buffer] = position, each
        last_write |= dict.fromkeys(_memories(each.writes), position)
        result.append(each)
    return result


def _is_cheap(loop: Loop, is_stored: bool) -> bool:
    """Tell whether recomputing a loop's value costs no more than loading it."""
    operations = sum(node.op not in _FREE for node in loop.nodes)
    full_loads = sum(0 not in load.data.stride for load in loop.loads)
    is_light = operations <= 2 and full_loads <= 1 and all(node.op in _CHEAP for node in loop.nodes)
    return is_light and not (is_stored and loop.loads) and not loop.gathers


def _value_at(producer: Loop, access: Access, consumer: Loop) -> Expr | None:
    """Return the producer's value at the consumer's load, if that provably stays within its dimensions."""
    (store,) = producer.stores
    is_uniform = not any(node.op in ("load", "index") for node in producer.nodes)
    if is_uniform or (store.access, producer.size) == (access, consumer.size):
        return store.value

    def coordinates(offset: Size) -> list[Size] | None:
        found = []
        for stride in store.access.stride:
            index, offset = divide(offset, stride)
            found.append(index)
        return found if offset == 0 and all(least(index) >= 0 for index in found) else None

    tried = [coordinates(0 if n == 1 else stride) for n, stride in zip(consumer.size, access.stride)]
    start, moves = coordinates(access.offset - store.access.offset), [move for move in tried if move is not None]
    if start is None or len(moves) < len(tried):
        return None
    for dim, length in enumerate(producer.size):
        if least(length - 1 - start[dim] - sum((n - 1) * move[dim] for n, move in zip(consumer.size, moves))) < 0:
            return None

    def moved(leaf: Expr) -> Expr:
        along = lambda move: sum(count * stride for count, stride in zip(move, leaf.data.stride))
        place = Access(leaf.data.buffer, tuple(map(along, moves)), leaf.data.offset + along(start))
        return Expr(leaf.op, leaf.dtype, leaf.args, place)

    value = expressions.rewriter(moved)(store.value)
    if len(producer.loads) > 1 and (across := consumer.vector_dim(LANES)) is not None:
        loads = (node for node in expressions.nodes([value]) if node.op == "load")
        if sum(load.data.stride[across] not in (0, 1) for load in loads) > 1:  # one gather is better than several
            return None
    return value


def _with_checks_first(primitives: Sequence[Primitive]) -> list[Primitive]:
    """Move each check of inputs alone up to the last ATen call or update, so that more can be updated in place."""
    result: list[Primitive] = []
    earliest = 0
    for each in primitives:
        is_early = isinstance(each, Loop) and each.can_fail and all(b.origin == "input" for b in each.reads)
        result.insert(earliest if is_early else len(result), each)
        earliest = len(result) if isinstance(each, Call) or _updates_input(each) else earliest
    return result


def _copied(primitive: Primitive) -> tuple[Buffer, Buffer] | None:
    """Return the source and the destination, if a primitive copies a whole buffer to the same places in another."""
    if not isinstance(primitive, Loop) or len(primitive.nodes) != 1 or not primitive.loads:
        return None
    (store,), (load,) = primitive.stores, primitive.loads
    source, to = load.data.buffer, store.access.buffer
    is_same = to and store.mode == "set" and store.access[1:] == load.data[1:] and store.access.offset == 0
    return (source, to) if to and is_same and source.extent == to.extent == primitive.work else None


def _without_copies(primitives: Sequence[Primitive], outputs: set[Buffer]) -> list[Primitive]:
    """Merge a copy with its source where nothing can tell, so that a partial update is made in place."""
    exposed = outputs.union(*(each.reads for each in primitives if isinstance(each, Call)))
    uses: dict[Buffer, list[int]] = collections.defaultdict(list)
    writes: dict[Buffer, list[int]] = collections.defaultdict(list)
    for position, each in enumerate(primitives):
        for buffer in _memories(each.reads | each.writes):
            uses[buffer].append(position)
        for buffer in _memories(each.writes):
            writes[buffer].append(position)
    names: dict[Buffer, Buffer] = {}
    dropped = set()

    def rename(buffer: Buffer) -> Buffer:
        return rename(names[buffer]) if buffer in names else buffer

    for position, each in enumerate(primitives):
        if position in dropped or not (pair := _copied(each)):
            continue
        source, to = map(rename, pair)
        if to.origin != "temporary" or source.base or source is to or writes[to][0] != position:
            continue
        later = [use for use in uses[source] if use > position]
        is_written_back = len(later) == 1 and _copied(primitives[later[0]]) == pair[::-1]
        if is_written_back:  # an error must find the input as it was
            changed_at = next((write for write in writes[to] if write > position), later[0])
            is_written_back = not any(between.can_fail for between in primitives[changed_at : later[0]])
        if source.origin == "temporary" and source not in exposed and not later:
            old, new = source, to
        elif to in exposed:
            continue
        elif is_written_back and source.origin == "input" and writes[to][-1] < later[0]:
            old, new = to, source
            dropped.add(later[0])
        elif len(writes[to]) == 1 and all(write < position for write in writes[source]):
            old, new = to, source
        else:
            continue
        names[old] = new
        dropped.add(position)
        for table in (uses, writes):
            table[new] = sorted({*table[new], *table[old]} - {position})
    return [each.renamed(rename) for position, each in enumerate(primitives) if position not in dropped]


def _merged(primitives: Sequence[Primitive]) -> list[Primitive]:
    """Move each loop up into an earlier one that shares a buffer with it and has the same iterations."""
    result: list[Primitive] = []
    users: dict[Buffer, list[int]] = collections.defaultdict(list)
    last_write: dict[Buffer, int] = {}
    last_failure = -1
    for each in primitives:
        reads, writes = _memories(each.reads), _memories(each.writes)
        position = len(result)
        if isinstance(each, Loop):
            before = [last_write.get(buffer, 0) for buffer in reads] + [max(users[b], default=0) for b in writes]
            earliest = max([0, *before, last_failure + 1 if _updates_input(each) else 0])
            nearby = {user for buffer in reads | writes for user in users[buffer][-4:] if user >= earliest}
            for candidate in sorted(nearby):
                if isinstance(first := result[candidate], Loop) and (both := _together(first, each)):
                    position, result[candidate] = candidate, both
                    break
        if position == len(result):
            result.append(each)
        for buffer in reads | writes:
            users[buffer].append(position)
        last_write |= dict.fromkeys(writes, position)
        last_failure = max(last_failure, position) if each.can_fail else last_failure
    return result


def _together(first: Loop, second: Loop) -> Loop | None:
    if first.is_scatter or second.is_scatter or first.work != second.work or first.can_fail or second.can_fail:
        return None
    if len(first.nodes) + len(second.nodes) > MAX_MERGED or (size := _common(first.size, second.size)) is None:
        return None
    return _joined(_split(first, size), _split(second, size))


def _joined(first: Loop, second: Loop) -> Loop | None:
    """Join two loops with the same dimensions. Both must access a written buffer at the same element."""
    if len({*first.accesses, *second.accesses}) > MAX_ACCESSES or len({first.reduced, second.reduced} - {0}) > 1:
        return None
    if first.vector_dim(LANES) != second.vector_dim(LANES):
        return None
    loop = Loop(first.size, [*first.stores, *second.stores], first.reduced or second.reduced)
    for buffer in _memories(first.writes | second.writes):
        places = {access for access in loop.accesses if access.buffer and access.buffer.memory is buffer}
        is_reduced = any(store.access in places and store.mode in REDUCTIONS for store in first.stores)
        is_reduced = is_reduced and buffer in second.reads | second.writes
        if len(places) > 1 or is_reduced or any(load.data in places for load in loop.gathers):
            return None
    return loop


def _common(a: Sizes, b: Sizes) -> list[Size] | None:
    """Return the fewest dimensions from which both shapes can be made by merging neighbours."""
    rest, found = [list(a), list(b)], []
    while all(rest):
        inner, outer = rest if divide(rest[1][-1], rest[0][-1])[1] == 0 else rest[::-1]
        found.append(inner.pop())
        factor, remainder = divide(outer.pop(), found[-1])
        if remainder != 0:
            return None
        if factor != 1:
            outer.append(factor)
    return None if any(rest) else found[::-1]


def _split(loop: Loop, size: list[Size]) -> Loop:
    if len(size) == len(loop.size):
        return loop
    sources: list[tuple[int, Size]] = []  # for each new dimension: the old one, and the factor of its stride
    dim, factor = len(loop.size) - 1, 1
    for n in reversed(size):
        sources.insert(0, (dim, factor))
        dim, factor = (dim - 1, 1) if factor * n == loop.size[dim] else (dim, factor * n)  # type: ignore[assignment]
    reduced = sum(dim >= len(loop.size) - loop.reduced for dim, _ in sources)
    return loop.mapped(lambda a: a._replace(stride=tuple(a.stride[d] * f for d, f in sources)), size, reduced)


def _with_values_in_registers(primitives: Sequence[Primitive], outputs: set[Buffer]) -> list[Primitive]:
    """Skip the store of a value that only its own loop reads."""
    users = collections.Counter(buffer for each in primitives for buffer in each.reads | each.writes)

    def kept(store: Store) -> Store:
        buffer = store.access.buffer
        is_private = buffer and buffer.origin == "temporary" and users[buffer] == 1 and buffer not in outputs
        return store._replace(mode="keep") if is_private and store.mode == "set" else store

    result = list(primitives)
    for position, each in enumerate(primitives):
        if isinstance(each, Loop) and len(each.stores) > 1:
            result[position] = Loop(each.size, list(map(kept, each.stores)), each.reduced)
    return result
