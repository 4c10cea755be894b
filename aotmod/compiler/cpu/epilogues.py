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
    (c,), columns = p.results, p.results[0].size[-1]
    if not (_is_light(loop, c.dtype) and loop.work == product(c.size) and divide(loop.size[-1], columns)[1] == 0):
        return []
    size = [*loop.size[:-1], divide(loop.size[-1], columns)[0], columns]
    loop = loop.mapped(lambda a: a._replace(stride=(*a.stride[:-1], a.stride[-1] * columns, a.stride[-1])), size, 0)
    loop = loop.picked([dim for dim, n in enumerate(size) if n != 1], [n for n in size if n != 1], 0)
    (store,), rows, own = loop.stores, loop.size[:-1], Access(c.buffer, dense_strides(loop.size), 0)
    others = list(dict.fromkeys(load.data for load in loop.loads if load.data != own))
    operands = [view for access in others if (view := _as_matrix(access, rows, c)) and view.buffer is not c.buffer]
    if len(operands) < len(others) or store.access.stride[-1] != 1 or not (to := store.access.buffer):
        return []
    p.epilogue, p.operands = _steps(store.value, others), operands
    if out := _as_matrix(store.access, rows, c):
        p.results = [out]
        return [p]
    p.results = [View(to, c.size, (*c.stride[:-2], 0, 1), store.access.offset)]
    p.destinations = table = Buffer(torch.int64, rows, dense_strides(rows)).whole()
    offset = Expr("index", torch.int64, data=Access(None, store.access.stride[:-1], 0))
    return [Loop(rows, [Store("set", Access(table.buffer, table.stride, 0), offset)]), p]


def _is_light(loop: Loop, dtype: torch.dtype) -> bool:
    """Tell whether a loop is a few inline operations on one dtype, whose result it does not read."""
    is_elementwise = [store.mode for store in loop.stores] == ["set"] and not (loop.is_scatter or loop.gathers)
    is_inline = len(loop.nodes) <= MAX_NODES and _OPERATIONS.issuperset(node.op for node in loop.nodes)
    is_uniform = {node.dtype for node in loop.nodes} <= {dtype, torch.bool}
    is_uniform &= all(buffer.dtype is dtype for buffer in loop.reads | loop.writes)
    is_apart = all(read.memory is not written.memory for read in loop.reads for written in loop.writes)
    return is_elementwise and is_inline and is_uniform and is_apart


def _steps(value: Expr, operands: Sequence[Access]) -> tuple[Step, ...]:
    """List an expression's operations in order. Any load that is not among the operands is of the sum."""
    steps: dict[Expr, Step] = {}

    def add(node: Expr) -> int:
        args = tuple(map(add, node.args)) if node not in steps else ()
        if node.op == "constant":
            steps[node] = Step(node.op, node.dtype, (), float(node.data).hex())
        elif node.op == "load":
            steps[node] = Step("load", node.dtype, (), operands.index(node.data) if node.data in operands else None)
        elif args:
            steps[node] = Step(node.op, node.args[-1].dtype, args, None)
        return list(steps).index(node)

    add(value)
    return tuple(steps.values())


def _as_matrix(access: Access, size: Sequence[Size], like: View) -> View | None:
    """View an access with the shape of a product's result, if its rows, which have these sizes, are evenly spaced."""
    *strides, column = access.stride
    if not access.buffer or column not in (0, 1) or strides != [n * strides[-1] for n in dense_strides(size)]:
        return None
    return View(access.buffer, like.size, (*like.stride[:-2], strides[-1], column), access.offset)
