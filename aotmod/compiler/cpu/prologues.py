"""Fuses the dequantisation of a weight into its products, so that they read its 8-bit elements in place."""

import collections
from collections.abc import Sequence

from .algebra import hint, product
from .expressions import BYTES, FLOATS, opmath
from .primitives import Buffer, Formula, Loop, Primitive, Product, dense_strides

MAX_NODES = 32  # of an expression that a product computes again each time that it needs a weight


def with_prologues(primitives: Sequence[Primitive], outputs: set[Buffer], lanes: int) -> list[Primitive]:
    """Turn each loop that widens bytes only for products into the formula of its buffer."""
    writes, users = collections.defaultdict(list), collections.defaultdict(list)
    for position, each in enumerate(primitives):
        for written in each.writes:
            writes[written.memory].append(position)
        for read in each.reads:
            users[read].append(position)
    result = []
    for position, each in enumerate(primitives):
        if isinstance(each, Loop) and (buffer := _widened(each)) and buffer not in outputs and users[buffer]:
            changes = (write for source in (buffer, *each.reads) for write in writes[source.memory])
            lengths = {_line_length(primitives[user], buffer) for user in users[buffer]}
            if len(lengths) == 1 and 0 not in lengths and not any(position < n <= users[buffer][-1] for n in changes):
                buffer.formula = _formula(each, lengths.pop(), lanes)
            if buffer.formula:
                continue
        result.append(each)
    return result


def _widened(loop: Loop) -> Buffer | None:
    """Return the buffer that a loop fills with floats, if it makes each from a byte."""
    store, buffer = loop.stores[0], loop.stores[0].access.buffer
    if not buffer or buffer.origin != "temporary" or buffer.dtype not in FLOATS or opmath(buffer.dtype).itemsize != 4:
        return None
    numbers = [*loop.size, *(number for access in loop.accesses for number in (*access.stride, access.offset))]
    is_whole = store.access[1:] == (dense_strides(loop.size), 0) and loop.work == buffer.extent
    if (
        len(loop.stores) > 1
        or store.mode != "set"
        or not is_whole
        or loop.gathers
        or not all(isinstance(n, int) for n in numbers)
    ):
        return None
    is_simple = len(loop.nodes) <= MAX_NODES and all(node.op != "number" for node in loop.nodes)
    has_bytes = any(load.dtype in BYTES and load.data.stride[-1:] == (1,) for load in loop.loads)
    return buffer if is_simple and has_bytes and all(a.buffer or a.stride[-1] == 0 for a in loop.accesses) else None


def _line_length(user: Primitive, buffer: Buffer) -> int:
    """Return the length of the dense lines in which a product reads all of a buffer as its weight, or else 0."""
    if not isinstance(user, Product) or user.places or user.b.rank != 2 or user.results[0].stride[1] != 1:
        return 0
    if any(view and view.buffer is buffer for view in (user.a, user.start)) or user.b.buffer is not buffer:
        return 0
    lines = user.b if user.b.stride[1] == 1 else user.b.transposed()
    is_whole = (lines.stride, lines.offset, product(lines.size)) == (dense_strides(lines.size), 0, buffer.extent)
    return lines.size[1] if is_whole and isinstance(lines.size[1], int) and 1 not in lines.size else 0


def _formula(loop: Loop, length: int, lanes: int) -> Formula | None:
    """Split the loop's dimensions between the lines and their elements. No vector may span two of the innermost."""
    size, spans = list(map(hint, loop.size)), list(map(hint, dense_strides(loop.size)))
    dim = next(dim for dim, span in enumerate(spans) if span < length)
    inner, rest = divmod(length, spans[dim])
    if rest or size[dim] % inner or (size[dim + 1 :] and size[-1] % lanes):
        return None
    factors = [size[dim] // inner, inner] if size[dim] > inner else [inner]
    split = lambda stride: (*stride[:dim], *[stride[dim] * inner, stride[dim]][-len(factors) :], *stride[dim + 1 :])
    loop = loop.mapped(lambda a: a._replace(stride=split(a.stride)), [*size[:dim], *factors, *size[dim + 1 :]], 0)
    return Formula(loop, dim + len(factors) - 1)
