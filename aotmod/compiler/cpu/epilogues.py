"""Moves a light loop into the product whose result it reads, which applies it to sums that are still in registers."""

import collections
from collections.abc import Sequence

import torch

from .algebra import Size, divide, hint, product
from .expressions import Expr
from .primitives import Access, Buffer, Loop, Primitive, Product, Step, Store, View, dense_strides

MAX_DEPTH = 256  # terms of the sum. With more, another pass over the result costs too little to be worth the code.
MIN_BYTES, MAX_NODES = 64 << 10, 20  # of the result, and of the loop

_OPERATIONS = {"load", "constant", "where", *"neg abs add sub mul div fma max min exp lt le eq ne".split()}


def with_epilogues(primitives: Sequence[Primitive], outputs: set[Buffer]) -> list[Primitive]:
    users = collections.Counter(buffer for each in primitives for buffer in each.reads | each.writes)
    waiting: dict[Buffer, Product] = {}  # by result: the products that could still be done later
    result: list[Primitive] = []
    for each in primitives:
        found = [waiting[buffer] for buffer in each.reads if buffer in waiting] if isinstance(each, Loop) else []
        written = {buffer.memory for buffer in each.writes}
        waiting = {key: p for key, p in waiting.items() if written.isdisjoint(b.memory for b in p.reads)}
        found = [p for p in found if p.results[0].buffer in waiting]
        if isinstance(each, Loop) and len(found) == 1 and (fused := _fused(found[0], each)):
            result.remove(found[0])
            result += fused
            continue
        result.append(each)
        if isinstance(each, Product) and _may_have_epilogue(each):
            if users[buffer := each.results[0].buffer] == 2 and buffer not in outputs:
                waiting[buffer] = each
    return result


def _may_have_epilogue(p: Product) -> bool:
    (c,), depth = p.results, p.a.size[-1]
    is_whole = c.buffer.origin == "temporary" and c.buffer.extent == product(c.size[-2:]) == product(c.size)
    is_plain = type(p) is Product and {view.dtype for view in (c, p.a, p.b)} in ({torch.float32}, {torch.float64})
    is_worth = type(depth) is int and depth <= MAX_DEPTH and hint(c.buffer.extent) * c.dtype.itemsize >= MIN_BYTES
    is_tiled = c.stride[-2:] == (c.size[-1], 1) and min(map(hint, c.size[-2:])) > 8 and p.oriented() is p
    return is_whole and is_plain and is_worth and is_tiled


def _fused(p: Product, loop: Loop) -> list[Primitive]:
    """Return the product with the loop as its epilogue, after a table of its rows if it needs one. Or return none."""
    (c,), store = p.results, loop.stores[0]
    is_light = len(loop.nodes) <= MAX_NODES and _OPERATIONS.issuperset(node.op for node in loop.nodes)
    is_elementwise = len(loop.stores) == 1 and store.mode == "set" and not (loop.is_scatter or loop.gathers)
    if not (is_light and is_elementwise and store.access.buffer and loop.work == product(c.size)):
        return []
    if any(node.dtype not in (c.dtype, torch.bool) for node in loop.nodes) or store.access.buffer in loop.reads:
        return []
    *size, last = loop.size
    rest, remainder = divide(last, columns := c.size[-1])
    split = loop.mapped(
        lambda a: a._replace(stride=(*a.stride[:-1], a.stride[-1] * columns, a.stride[-1])), [*size, rest, columns], 0
    )
    split = split.picked(dims := [d for d, n in enumerate(split.size) if n != 1], [split.size[d] for d in dims], 0)
    (store,), size = split.stores, list(split.size[:-1])
    own = Access(c.buffer, dense_strides(split.size), 0)
    loads = {load.data: _as_matrix(load.data, size, c) for load in split.loads if load.data != own}
    is_readable = all(view and view.buffer is not c.buffer and view.dtype is c.dtype for view in loads.values())
    if remainder != 0 or not is_readable or store.access.stride[-1] != 1 or store.value.dtype is not c.dtype:
        return []

    steps: dict[Expr, Step] = {}

    def add(node: Expr) -> int:
        if node not in steps:
            args = tuple(map(add, node.args))
            data = list(loads).index(node.data) if node.op == "load" and node.data != own else None
            op = "sum" if node.op == "load" and data is None else node.op
            steps[node] = Step(
                op,
                node.args[-1].dtype if args else node.dtype,
                args,
                float(node.data).hex() if op == "constant" else data,
            )
        return list(steps).index(node)

    add(store.value)
    p.epilogue, p.operands = tuple(steps.values()), [view for view in loads.values() if view]
    if out := _as_matrix(store.access, size, c):
        p.results = [out]
        return [p]
    p.results = [
        c._replace(buffer=store.access.buffer or c.buffer, stride=(*c.stride[:-2], 0, 1), offset=store.access.offset)
    ]
    p.destinations = Buffer(torch.int64, tuple(size), dense_strides(size)).whole()
    offset = Expr("index", torch.int64, data=Access(None, store.access.stride[:-1], 0))
    return [Loop(size, [Store("set", Access(p.destinations.buffer, p.destinations.stride, 0), offset)]), p]


def _as_matrix(access: Access, size: Sequence[Size], like: View) -> View | None:
    """View an access with the shape of a product's result, if its rows, which have these sizes, are evenly spaced."""
    *strides, column = access.stride
    if not access.buffer or column not in (0, 1) or strides != [n * strides[-1] for n in dense_strides(size)]:
        return None
    return View(access.buffer, like.size, (*like.stride[:-2], strides[-1], column), access.offset)
