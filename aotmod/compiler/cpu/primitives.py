"""Defines the primitives: fused loops, transposes, products, attention and the like, on strided views of buffers."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from ...plan.ir import Graph
from . import expressions
from .algebra import Size, hint, product
from .expressions import Expr, Real

Sizes = tuple[Size, ...]
Origin = Literal["input", "result", "temporary"]

LANES = 16  # the vector width that the passes before code generation assume
TYPICAL = 64  # what a symbolic size of a matrix is assumed to be
TRANSPOSE_COST = 12  # of one element, in multiplications


@dataclass(eq=False)
class Buffer:
    """Stands for the memory of an input, of an ATen call's result, or of a value that our kernels write."""

    dtype: torch.dtype
    size: Sizes
    stride: Sizes
    origin: Origin = "temporary"
    is_opaque: bool = False  # only ATen can read it, as when it is complex
    stays: bool = False  # it is computed into memory, and never inlined into its users
    base: Buffer | None = None  # what an ATen call's result is a view of
    formula: Formula | None = None  # if it has no memory, and products compute its elements as they need them

    @property
    def memory(self) -> Buffer:
        return self.base.memory if self.base else self

    @functools.cached_property
    def extent(self) -> Size:
        """Return the number of elements from its first to its last, gaps included."""
        return 0 if 0 in self.size else 1 + sum((n - 1) * stride for n, stride in zip(self.size, self.stride))

    def whole(self) -> View:
        return View(self, self.size, self.stride, 0)


def dense_strides(size: Sequence[Size]) -> Sizes:
    return tuple(product(size[dim + 1 :]) for dim in range(len(size)))


def channels_last_strides(size: Sequence[Size]) -> Sizes:
    batch, *pixels, channels = dense_strides([size[0], *size[2:], size[1]])
    return batch, channels, *pixels


class View(NamedTuple):
    buffer: Buffer
    size: Sizes
    stride: Sizes
    offset: Size

    @property
    def dtype(self) -> torch.dtype:
        return self.buffer.dtype

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def has_channels_last(self) -> bool:
        """Tell whether it is a batch of images or signals in which the channels of a pixel are neighbours."""
        return self.rank > 2 and self.stride[1] == 1 and self.size[1] != 1

    @property
    def is_contiguous(self) -> bool:
        return self._has_strides(dense_strides(self.size))

    @property
    def is_dense_with_channels_last(self) -> bool:
        return self._has_strides(channels_last_strides(self.size))

    def _has_strides(self, strides: Sizes) -> bool:
        return all(n == 1 or a == b for n, a, b in zip(self.size, self.stride, strides))

    @property
    def matrix_strides(self) -> Sizes:
        """Return the strides of the last two dimensions. A dimension of size 1 counts as dense."""
        return tuple(1 if n == 1 else stride for n, stride in zip(self.size[-2:], self.stride[-2:]))

    def sources(self) -> list[View]:
        """Return the views of the memory that its elements come from."""
        formula = self.buffer.formula
        return [load.data.buffer.whole() for load in formula.loop.loads] if formula else [self]

    def replaced(self, dim: int, size: Sequence[Size], stride: Sequence[Size], offset: Size = 0) -> View:
        """Replace one dimension by any number of others."""
        dim %= self.rank
        sizes, strides = (*self.size[:dim], *size, *self.size[dim + 1 :]), (*self.stride[:dim], *stride)
        return View(self.buffer, sizes, (*strides, *self.stride[dim + 1 :]), self.offset + offset)

    def narrow(self, dim: int, start: Size, length: Size, step: Size = 1) -> View:
        return self.replaced(dim, [length], [self.stride[dim] * step], start * self.stride[dim])

    def select(self, dim: int, index: Size) -> View:
        return self.replaced(dim, [], [], index * self.stride[dim])

    def unflatten(self, dim: int, *size: Size) -> View:
        return self.replaced(dim, size, [stride * self.stride[dim] for stride in dense_strides(size)])

    def unsqueeze(self, *dims: int) -> View:
        """Insert dimensions of size 1, at these positions in the result."""
        size, stride = list(self.size), list(self.stride)
        for dim in sorted(dims):
            size.insert(dim, 1)
            stride.insert(dim, 0)
        return View(self.buffer, tuple(size), tuple(stride), self.offset)

    def permute(self, *order: int) -> View:
        size, stride = (tuple(numbers[dim] for dim in order) for numbers in (self.size, self.stride))
        return View(self.buffer, size, stride, self.offset)

    def transposed(self) -> View:
        return self.permute(*range(self.rank - 2), -1, -2)


class Access(NamedTuple):
    """Locates each iteration's element, by a stride for each of the loop's dimensions. An index has no buffer."""

    buffer: Buffer | None
    stride: Sizes
    offset: Size


REDUCTIONS = ("sum", "max", "min")


class Store(NamedTuple):
    """Says what a loop does with a value.

    ``set`` writes it and ``add`` adds it to what is there, both ``index`` elements further on if that is given.
    A reduction combines it over the loop's reduced dimensions. ``keep`` only hands it to the loop's later loads.
    ``check`` fails the call unless it is true.
    """

    mode: str
    access: Access
    value: Expr
    index: Expr | None = None  # type: ignore[assignment]


class Loop:
    """Makes its stores in order in each iteration of a loop nest. Reductions span the last ``reduced`` dimensions."""

    def __init__(self, size: Sequence[Size], stores: Sequence[Store], reduced: int = 0) -> None:
        self.size, self.stores, self.reduced = tuple(size), tuple(stores), reduced
        self.nodes = expressions.nodes(each for store in stores for each in (store.value, store.index) if each)
        self.loads = [node for node in self.nodes if node.op == "load"]
        self.gathers = [load for load in self.loads if load.args]  # these add a computed index to their access
        self.accesses: list[Access] = [store.access for store in stores]
        self.accesses += [node.data for node in self.nodes if node.op in ("load", "index")]
        self.is_scatter = any(store.index or store.mode == "add" for store in stores)
        self.can_fail = any(store.mode == "check" for store in stores)
        self.writes = {store.access.buffer for store in stores if store.access.buffer}
        self.reads = {load.data.buffer for load in self.loads} | (self.writes if self.is_scatter else set())

    @property
    def work(self) -> Size:
        return product(self.size)

    def rewritten(self, leaf: Callable[[Expr], Expr]) -> Loop:
        rewrite = expressions.rewriter(leaf)
        stores = [Store(s.mode, s.access, rewrite(s.value), s.index and rewrite(s.index)) for s in self.stores]
        return Loop(self.size, stores, self.reduced)

    def mapped(self, change: Callable[[Access], Access], size: Sequence[Size], reduced: int) -> Loop:
        """Return the same computation with each access changed, for other dimensions or other buffers."""
        rewrite = expressions.rewriter(lambda node: Expr(node.op, node.dtype, node.args, change(node.data)))
        stores = [Store(s.mode, change(s.access), rewrite(s.value), s.index and rewrite(s.index)) for s in self.stores]
        return Loop(size, stores, reduced)

    def picked(self, dims: Sequence[int], size: Sequence[Size], reduced: int) -> Loop:
        """Keep the strides of only these dimensions, in this order."""
        if list(dims) == list(range(len(self.size))):
            return self
        return self.mapped(lambda a: Access(a.buffer, tuple(a.stride[dim] for dim in dims), a.offset), size, reduced)

    def renamed(self, rename: Callable[[Buffer], Buffer]) -> Loop:
        if all(rename(buffer) is buffer for buffer in self.reads | self.writes):
            return self
        return self.mapped(lambda a: a._replace(buffer=a.buffer and rename(a.buffer)), self.size, self.reduced)

    def vector_dim(self, lanes: int) -> int | None:
        """Return the dimension that is cheapest to vectorise, or None if none can be."""

        def cost(dim: int) -> float:
            length = max(hint(self.size[dim]), 1 if isinstance(self.size[dim], int) else lanes)
            strides = [access.stride[dim] for access in self.accesses if access.buffer]
            moves = sum(0 if stride in (0, 1) else 2 if stride == 2 else min(length, lanes) for stride in strides)
            across_lanes = 12 * len(self.stores) if dim >= len(self.size) - self.reduced else 0
            return (-(-length // lanes) * (len(self.nodes) + moves) + across_lanes) / length

        dims: Iterable[int] = reversed(range(len(self.size)))
        if self.is_scatter:  # two lanes must not reach one element
            (store,) = self.stores
            leaves = expressions.nodes([store.index] if store.index else [])
            places = [leaf.data for leaf in leaves if leaf.op in ("load", "index")]
            dims = (d for d in dims if store.access.stride[d] != 0 and all(a.stride[d] == 0 for a in places))
        return min(dims, key=cost, default=None)


class Formula(NamedTuple):
    """Defines a matrix by the loop that would write it. The first ``rank`` of its dimensions number the dense lines."""

    loop: Loop
    rank: int

    @property
    def value(self) -> Expr:
        return self.loop.stores[0].value

    @property
    def lines(self) -> Size:
        return product(self.loop.size[: self.rank])


@dataclass(eq=False)
class _OnViews:
    """Writes the views in ``results``, and reads the views in all its other fields."""

    results: list[View]
    can_fail = False

    @property
    def writes(self) -> set[Buffer]:
        return {view.buffer for view in self.results}

    @property
    def views(self) -> list[View]:
        values = (each for value in vars(self).values() for each in (value if type(value) is list else [value]))
        return [source for value in values if isinstance(value, View) for source in value.sources()]

    @property
    def reads(self) -> set[Buffer]:
        return {view.buffer for view in self.views[len(self.results) :]}

    def mapped(self, change: Callable[[View], View]) -> Any:
        def changed(value: Any) -> Any:
            if isinstance(value, View):
                return change(value)
            return list(map(changed, value)) if type(value) is list else value

        return dataclasses.replace(self, **{name: changed(value) for name, value in vars(self).items()})

    def renamed(self, rename: Callable[[Buffer], Buffer]) -> Any:
        return self.mapped(lambda view: view._replace(buffer=rename(view.buffer)))


@dataclass(eq=False)
class Transpose(_OnViews):
    """Copies batches of matrices that are row-major on one side and column-major on the other."""

    source: View

    @property
    def work(self) -> Size:
        return product(self.source.size)


class Step(NamedTuple):
    """Gives one operation of an epilogue. ``args`` are earlier steps, of this dtype.

    A load's ``data`` numbers its operand, or is None for the product's own element. A constant's is its hex.
    """

    op: str
    dtype: torch.dtype
    args: tuple[int, ...]
    data: int | str | None


@dataclass(eq=False)
class Product(_OnViews):
    """Computes ``start + a @ b`` for batches of any rank, unless there is a ``condition`` and it is zero.

    A convolution reads its patches through tables of offsets. Given only ``places``, row k of ``b`` starts at
    ``places[k]``. Given ``origins`` too, ``b`` is plain, and element (m, k) of ``a`` is at ``origins[m] + places[k]``.
    ``upcoming`` is a weight that a later primitive reads, which is fetched into the cache meanwhile.

    An ``epilogue`` changes each element before it is stored, and may load from ``operands`` of the result's shape.
    Given ``destinations``, row m of the result starts at ``destinations[m]``.
    """

    a: View
    b: View
    start: View | None = None
    places: View | None = None
    origins: View | None = None
    condition: View | None = None
    upcoming: View | None = None
    epilogue: tuple[Step, ...] = ()
    operands: list[View] = dataclasses.field(default_factory=list)
    destinations: View | None = None

    @property
    def is_stored(self) -> bool:
        """Tell whether both factors are in memory, and neither is computed by a formula."""
        return not (self.a.buffer.formula or self.b.buffer.formula)

    def transposed(self) -> Product:
        (c,), start = self.results, self.start and self.start.transposed()
        return dataclasses.replace(
            self, results=[c.transposed()], a=self.b.transposed(), b=self.a.transposed(), start=start
        )

    def oriented(self) -> Product:
        """Return the product or its transpose, whichever wastes less on transposes and on empty lanes."""

        def cost(p: Product) -> float:
            rows, depth, columns = (n if isinstance(n, int) else TYPICAL for n in (*p.a.size[-2:], p.b.size[-1]))
            moved = sum(n * columns for n, view in ((depth, p.b), (rows, p.results[0])) if view.matrix_strides[1] != 1)
            return TRANSPOSE_COST * moved + rows * depth * (-columns % LANES)

        return self if self.places or self.epilogue else min(self, self.transposed(), key=cost)

    @property
    def work(self) -> Size:
        return product(self.results[0].size) * self.a.size[-1]


@dataclass(eq=False)
class Winograd(_OnViews):
    """Convolves a padded image with 3x3 filters, to a result of even height and width. Both have channels last.

    The other result is a flag that it sets if a value is not finite. ``filters`` has a column for each, whose rows
    are in the ``order`` of a filter's dimensions.
    """

    image: View
    filters: View
    order: Sequence[int]
    is_flipped: bool  # the taps go backwards, as in a gradient
    bias: View | None

    @property
    def work(self) -> Size:
        return product(self.results[0].size) * self.image.size[1] * 4


@dataclass(eq=False)
class Attention(_OnViews):
    """Computes the output and the log-sum-exp or, given a ``gradient``, the gradients of the query, key and value.

    Each view's dimensions are the batch, the key's head, the query's head among those that share it, and a matrix.
    """

    query: View
    key: View
    value: View
    mask: View | None
    is_causal: bool
    scale: float | Real
    gradient: View | None = None
    output: View | None = None
    logsumexp: View | None = None

    @property
    def work(self) -> Size:
        return product(self.query.size) * self.key.size[-2]


@dataclass(eq=False)
class Call(_OnViews):
    """Calls one ATen operator, by a graph that takes the symbols and the operands."""

    operands: list[View]
    graph: Graph
    can_fail = True


Primitive = Loop | Transpose | Product | Winograd | Attention | Call
