"""Decides which sizes, strides and numbers are symbolic."""

import collections
import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from ....plan.constants import encode
from ....plan.errors import Fallback, Place
from ....plan.paths import is_attribute
from ....plan.plans import Plan, SymbolSource, UnrolledLoop
from ....runtime.source import symbol_names
from ....runtime.torch_api import OWN_HOOK_NAMES
from ...python.following import InnerReads
from ...python.interpreter import Interpreter
from ...torch_api import symbolic
from .choices import Choices, Restart
from .scalars import Formula, Scalar, Scalars, literal

VOLATILE = 3  # a float that has had this many values is taken never to settle


@dataclass
class History:
    """Holds the sizes and numbers of earlier calls, by path, and which of them have been seen to change."""

    dynamic: bool | None
    siblings: Sequence[object] = field(default_factory=list)  # a few other layers of the same kind
    failures: set[Fallback] = field(default_factory=set)  # that no other choices have been able to avoid
    seen: dict[str, float] = field(default_factory=dict)
    varying: set[str] = field(default_factory=set)
    values: dict[str, set[float]] = field(default_factory=lambda: collections.defaultdict(set))  # all that were seen
    own_errors: list[str] = field(default_factory=list)  # aotmod's own bugs: see trace/tracer.py

    def learn(self, plan: Plan, own: bool) -> None:
        """Add what a plan has seen. From a sibling's plan only the arguments carry over, not the layer's own state."""
        self.varying.update(plan.varying)
        seen = {path: n for path, n in plan.seen.items() if own or path.startswith(("args", "kwargs"))}
        self.seen = seen | self.seen
        for path, number in seen.items():
            self.values[path].add(number)


class Shapes:
    def __init__(self, vm: Interpreter, history: History, choices: Choices) -> None:
        self.reads, self.frames, self.history, self.choices = vm.reads, vm.frames, history, choices
        self.symbols = symbolic.Symbols()
        if choices.exact_unbacked:
            self.symbols.guard_unbacked_exactly()
        self.sources: dict[sympy.Symbol, SymbolSource] = {}
        self.scalars = Scalars(self.reads, self.symbols, self.specialise)
        self.seen: dict[str, float] = {}
        self.varying: dict[str, sympy.Symbol | None] = {}  # by path: its symbol, if it has one
        self.outside_graph: dict[sympy.Symbol, str] = {}  # these may only pick a slot or be written back
        self._possible_indices: dict[int, set[str]] = collections.defaultdict(set)  # the layer's own ints, by value
        self._alike: dict[tuple[str, int], torch.SymInt] = {}  # by the path without its indices, and the value
        self._changed_sizes: set[int] = set()  # of the arguments that have been read
        self._in_child = False
        self._guards_placed = 0
        self._loops: dict[sympy.Symbol, Place] = {}

    @contextlib.contextmanager
    def in_child(self) -> Iterator[None]:
        """Let equal sizes share a symbol if their paths differ only in a layer's index, as in a KV cache."""
        self._in_child = True
        try:
            yield
        finally:
            self._in_child = False

    def _outer(self, read: int) -> Any:
        """Return the parent's value for a read of a regionally traced child, which is symbolic where the parent is."""
        return self.reads.outer_value(read) if isinstance(self.reads, InnerReads) else None

    def _changed(self, path: str, value: float, outer: object) -> bool:
        self.seen[path] = value
        is_symbolic = bool(getattr(symbolic.expression(outer), "free_symbols", None))
        if is_symbolic or path in self.history.varying or self.history.seen.get(path, value) != value:
            self.varying[path] = None
        return path in self.varying

    def _symbol(self, path: str, value: int, source: SymbolSource) -> torch.SymInt:
        key = re.sub(r"\[\d+\]", "[]", path), value
        if not (self._in_child and source.attribute != "value" and key in self._alike):
            self._alike[key] = self.symbols.add(value, is_size=source.attribute != "value")
            self.sources[symbolic.expression(self._alike[key])] = source
        if path in self.varying:
            self.varying[path] = symbolic.expression(self._alike[key])
        return self._alike[key]

    def number(self, read: int) -> float | torch.SymInt | Scalar:
        """Guard an int or a float, and return it or its symbol."""
        reads, value, outer = self.reads, self.reads.values[read], self._outer(read)
        if self._in_child and reads.list[read].accessor == "len" and not value:  # most are a module's hooks
            reads.guard(read, "const", value)
            return value
        path, is_int = reads.label(read), type(value) is int
        if not is_int and (reads.list[read].accessor, reads.list[read].arg) == ("item", "lr"):  # a scheduler may come
            self.varying[path] = None
        changed = self._changed(path, value, outer)
        if self.choices.symbolic_ints and reads.list[read].guard != "const" and abs(value) < 2**62:
            is_outers = type(outer) is Scalar and not outer.is_specialised
            if not (changed and is_int) and (changed or is_outers or self._differs_by_layer(read)):
                reads.guard(read, "kind", type(value).__name__)
                volatile = len(self.history.values[path] | {value}) >= VOLATILE or (is_outers and outer.is_volatile)
                return Scalar(self.scalars, value, read, volatile)
            if (changed or path in self.choices.index_paths) and path not in self.choices.static:
                reads.guard(read, "kind", "int")
                value = self._symbol(path, value, SymbolSource(read, "value"))
                if not changed or self.history.dynamic is False:
                    self.outside_graph[symbolic.expression(value)] = path
                return value
        reads.guard(read, "const", encode(value))
        # Only a layer whose siblings are yet to come looks for slots. A whole model would restart for each child.
        looks_for_slots = not (self.history.siblings or self.choices.layers)
        if is_int and looks_for_slots and is_attribute(reads.list, read) and reads.root(read) == "self":
            self._possible_indices[value].add(path)
        return value

    def keeps_changing(self, read: int, value: float) -> bool:
        """Note a read's value, and tell whether it has had too many for a variant each."""
        self.seen[path := self.reads.label(read)] = value
        is_free = self.choices.symbolic_ints and self.reads.list[read].guard != "const"
        return is_free and len(self.history.values[path] | {value}) >= VOLATILE

    def _differs_by_layer(self, read: int) -> bool:
        reads, entry, value = self.reads, self.reads.list[read], self.reads.values[read]
        holder = reads.list[entry.parent]
        if holder.accessor == "contents" and reads.list[holder.parent].arg in OWN_HOOK_NAMES:
            return True
        if not self.history.siblings or entry.accessor not in ("item", "index") or reads.root(read) != "self":
            return False
        others = (reads.of_other(read, sibling) for sibling in self.history.siblings)
        return any(type(other) is type(value) and other != value for other in others)

    def read_of(self, key: object) -> int | None:
        """Return a read that has a symbol's value: the one that it came from, or that plus a constant."""
        if type(key) is not torch.SymInt:
            return key.read if type(key) is Scalar else None
        offset, symbol = sympy.sympify(symbolic.expression(key)).as_coeff_Add()
        if (source := self.sources.get(symbol)) is None or source.attribute != "value":
            return None
        return self.reads.take(source.read, "plus", int(offset)) if offset else source.read

    def note_index(self, key: int) -> None:
        """Note that a plain int has indexed a container. If the layer holds that int, its siblings may hold others."""
        if self.choices.symbolic_ints and self._possible_indices[key] - self.choices.index_paths:
            self.choices.index_paths |= self._possible_indices[key]
            self.frames.abort(Restart())

    def layout(self, read: int) -> tuple[list[Any], list[Any]]:
        """Return the sizes and strides that a tensor is traced with."""
        tensor, path = self.reads.values[read], self.reads.label(read)
        rank, allowed = tensor.dim(), self.choices.symbolic_sizes and self.history.dynamic is not False
        outer = self._outer(read)
        is_argument = outer is None and self.reads.root(read) in ("args", "kwargs")
        sizes: list[Any] = list(tensor.shape)
        for dim, size in enumerate(tensor.shape):
            name = f"{path}.size({dim - rank})"
            changed = self._changed(name, size, None if outer is None else outer.shape[dim])
            if allowed and changed and is_argument and not self.choices.changing:
                self.choices.changing = True
                self.frames.abort(Restart())
            if changed and is_argument:
                self._changed_sizes.add(size)
            # Where one size changes others soon do: the batch after the length. The last is mostly a width, but a new
            # argument, such as a mask, would otherwise specialise the length that it ends in.
            is_length = dim < rank - 1 or (size in self._changed_sizes and name not in self.history.seen)
            expected = self.choices.changing and is_length and not isinstance(tensor, torch.nn.Parameter)
            if allowed and size > 1 and (changed or (is_argument and (self.history.dynamic or expected))):
                sizes[dim] = self._symbol(name, size, SymbolSource(read, "size", dim))

        strides: list[Any] = list(tensor.stride())
        has_symbols = any(type(size) is not int for size in sizes)
        products: dict[int, Any] = {1: 1}  # the strides that a dense layout would give, by value
        for dim in sorted(range(rank), key=lambda dim: (strides[dim], tensor.shape[dim] != 1, -dim)):
            name, stride = f"{path}.stride({dim - rank})", strides[dim]
            if stride in products:
                strides[dim] = products[stride]
            elif stride and tensor.shape[dim] > 1:
                changed = self._changed(name, stride, None if outer is None else outer.stride(dim))
                if allowed and (changed or has_symbols):
                    strides[dim] = self._symbol(name, stride, SymbolSource(read, "stride", dim))
            if stride and tensor.shape[dim] > 1:
                products[stride * tensor.shape[dim]] = strides[dim] * sizes[dim]
        return sizes, strides

    def specialise(self, number: Any) -> Any:
        if type(number) not in symbolic.SYMBOLIC:
            return number.specialise() if type(number) is Scalar else number
        value = symbolic.SYMBOLIC[type(number)](number)
        self.place_guards()
        return value

    def place_guards(self, in_loop: bool = False) -> None:
        """Blame the shape guards added since the last call on the current line, if it loops."""
        count = self.symbols.guard_count()
        if count > self._guards_placed and (place := self.frames.place() if in_loop else self.frames.loop()):
            for index in range(self._guards_placed, count):
                self._loops.update(dict.fromkeys(self.symbols.symbols_in_guard(index), place))
        self._guards_placed = count

    def unrolled(self) -> UnrolledLoop | None:
        """Return the file, line and length of a loop that forced a changing size to be a constant."""
        specialised = (s for s in self.varying.values() if s in self._loops and self.symbols.simplest(s).is_Integer)
        return next((UnrolledLoop(*self._loops[symbol], self.symbols.hints[symbol]) for symbol in specialised), None)

    def to_python(self, expr: sympy.Expr | int | str) -> int | str:
        """Write an expression as Python. A string is taken to be Python already."""
        return expr if type(expr) in (int, str) else symbolic.to_python(self.symbols.simplest(expr), self.names())

    def written(self, formula: Formula) -> str:
        """Write a formula of scalars as Python."""
        return formula[0].format(*map(self._operand, formula[1]))

    def _operand(self, number: Any) -> str:
        if type(number) in symbolic.SYMBOLIC:
            return f"({self.to_python(symbolic.expression(number))})"
        return number.name if type(number) is Scalar else literal(number)

    def names(self) -> dict[sympy.Symbol, str]:
        """Name the symbols that a call must read. A size found equal to something is left to its tensor's guard."""
        kept = [s for s, source in self.sources.items() if source.attribute == "value" or self.symbols.simplest(s) == s]
        return symbol_names(kept) | {symbol: f"c{index}" for index, symbol in enumerate(self.symbols.unbacked)}

    def conditions(self) -> list[str]:
        return self.symbols.conditions(self.names()) + list(dict.fromkeys(map(self.written, self.scalars.assumed)))

    def unbacked_names(self) -> set[str]:
        """Return the names of the sizes and scalars that a call learns only as it runs."""
        return {*map(self.names().__getitem__, self.symbols.unbacked), *self.scalars.unbacked}
