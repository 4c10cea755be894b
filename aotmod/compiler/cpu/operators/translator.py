"""Provides the table of rules, and the ``Translator`` with which a rule writes its primitives."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, TypeVar

import torch

from ....plan.constants import encode
from ....plan.ir import Graph, Node
from ....runtime.native.target import Target
from ..algebra import Size, hint, least, product
from ..expressions import DTYPES, Expr, Number, Operand, as_expr, opmath
from ..primitives import Access, Buffer, Call, Loop, Primitive, Sizes, Store, View, channels_last_strides, dense_strides

Function = TypeVar("Function", bound=Callable[..., object])


class Unsupported(Exception):
    """The rule does not cover these arguments, so the operator is left to ATen, with any error that it raises."""


class Rule(NamedTuple):
    write: Callable[..., object]
    dtypes: Collection[torch.dtype]
    probed: bool
    chooses_layout: bool


RULES: dict[str, Rule] = {}


def rule(
    names: str, dtypes: Collection[torch.dtype] = DTYPES, probed: bool = False, chooses_layout: bool = False
) -> Callable[[Function], Function]:
    """Register ``write(translator, result, *arguments)`` for the ATen operators in ``names``, separated by spaces.

    The arguments follow the schema, defaults included. Any number among them may be symbolic, and the first tensor has
    one of the ``dtypes``. If the rule is ``probed``, the real operator must also accept one-element tensors of the same
    dtypes and give the traced dtype, since fake kernels refuse less. Unless it ``chooses_layout``, its results have
    channels last if an operand was given that layout by ``Translator.with_channels_last``.
    """

    def register(write: Function) -> Function:
        for name in names.split():
            overload = name if "." in name else f"{name}.default"
            RULES[f"aten.{overload}"] = Rule(write, dtypes, probed, chooses_layout)
        return write

    return register


def require(condition: object) -> None:
    if not condition:
        raise Unsupported


def require_same_dtype(*views: View | None) -> None:
    require(len({view.dtype for view in views if view}) == 1)


class Translator:
    def __init__(self, target: Target, symbol_count: int) -> None:
        self.target, self._symbol_count = target, symbol_count
        self.primitives: list[Primitive] = []
        self.guards: list[str] = []
        self.invariant: set[Buffer] = set()  # the inputs that every step of a loop shares
        self.relaid: dict[View, View] = {}  # for a value in its traced layout, the same with channels last

    def assume_equal(self, a: Size, b: Size) -> None:
        require(hint(a) == hint(b))
        if a != b:
            self.guards.append(f"{a} == {b}")

    def assume_at_least(self, size: Size, bound: Size) -> None:
        require(hint(size) >= hint(bound))
        if least(size - bound) < 0:
            self.guards.append(f"{size} >= {bound}")

    def temporary(
        self, size: Sequence[Size], dtype: torch.dtype, channels_last: bool = False, stays: bool = False
    ) -> View:
        stride = channels_last_strides(size) if channels_last else dense_strides(size)
        return Buffer(dtype, tuple(size), stride, stays=stays).whole()

    def with_channels_last(self, out: View) -> View:
        """Return a view to write in place of a rule's result. Later rules read that, and follow its layout.

        The result itself is copied from it only if a view, an ATen call or the caller needs the traced strides.
        """
        if out.is_dense_with_channels_last:
            return out._replace(stride=channels_last_strides(out.size))
        return self.relaid.setdefault(out, self.temporary(out.size, out.dtype, channels_last=True))

    def expand(self, view: View, size: Sequence[Size]) -> View:
        require(view.rank <= len(size))
        view, strides = view.unsqueeze(*range(len(size) - view.rank)), []
        for own, wanted, stride in zip(view.size, size, view.stride):
            is_kept = own == wanted or (own != 1 and hint(own) == hint(wanted))
            self.assume_equal(own, wanted if is_kept else 1)
            strides.append(stride if is_kept and wanted != 1 else 0)
        return View(view.buffer, tuple(size), tuple(strides), view.offset)

    def _access(self, view: View, size: Sequence[Size]) -> Access:
        return Access(view.buffer, self.expand(view, size).stride, view.offset)

    def read(self, view: View, size: Sequence[Size], index: Expr | None = None) -> Expr:
        """Load a view's element, broadcast to ``size`` and ``index`` elements further on. Widen a 16-bit float."""
        load = Expr("load", view.dtype, (index,) if index else (), self._access(view, size))
        return load.to(opmath(view.dtype))

    def position(self, size: Sequence[Size], strides: dict[int, Size], offset: Size = 0) -> Expr:
        """Return ``offset`` plus the loop's index in each of some dimensions times that dimension's stride."""
        stride = tuple(strides.get(dim, strides.get(dim - len(size), 0)) for dim in range(len(size)))
        return Expr("index", torch.int64, data=Access(None, stride, offset))

    def write(self, out: View, value: Operand, index: Expr | None = None, accumulate: bool = False) -> View:
        store = Store("add" if accumulate else "set", self._access(out, out.size), as_expr(value).to(out.dtype), index)
        self.primitives.append(Loop(out.size, [store]))
        return out

    def copy(self, out: View, source: View | Number) -> View:
        """Copy a view or a number. A graph has a number where ATen had wrapped one in a tensor."""
        if not isinstance(source, View):
            return self.write(out, source)
        return self.write(out, Expr("load", source.dtype, data=self._access(source, out.size)))

    def computed(self, size: Sequence[Size], value: Expr) -> View:
        return self.write(self.temporary(size, value.dtype), value)

    def check(self, size: Sequence[Size], condition: Expr) -> None:
        """Fail the call if the condition is false anywhere, as ATen would."""
        self.primitives.append(Loop(size, [Store("check", Access(None, (0,) * len(size), 0), condition)]))

    def draw(self, like: View, probability: float) -> View:
        """Draw a dense mask with another's layout, as ``bernoulli_`` does, in the order of its memory."""
        count, mask = self._symbol_count, Buffer(torch.bool, (product(like.size),), (1,), "result").whole()
        length = Node("size", [str(mask.size[0]), ["list", *(["ref", index] for index in range(count))]], {}, [])
        nodes = [length, Node("bernoulli_mask", [["ref", count], encode(probability)], {}, [])]
        self.primitives.append(Call([mask], [], Graph([0] * count, [], nodes, [["ref", count + 1]])))
        return like._replace(buffer=mask.buffer)

    def reduce(self, kind: str, value: Expr, size: Sequence[Size], dims: Collection[int]) -> View:
        """Reduce over ``dims``, which stay in the result as with ``keepdim=True``."""
        out = self.temporary(kept(size, dims), value.dtype)
        order = [*(dim for dim in range(len(size)) if dim not in dims), *sorted(dims)]
        loop = Loop(size, [Store(kind, self._access(out, size), value)], len(dims))
        self.primitives.append(loop.picked(order, [size[dim] for dim in order], len(dims)))
        return out


def kept(size: Sequence[Size], dims: Collection[int]) -> Sizes:
    return tuple(1 if dim in dims else n for dim, n in enumerate(size))
