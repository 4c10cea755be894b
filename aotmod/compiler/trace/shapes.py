"""Decides which sizes, strides and ints are symbolic."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from ...plan.constants import encode
from ...plan.errors import Fallback
from ...plan.model import Plan
from ...plan.paths import is_attribute
from ..python.machine import Machine
from ..torch_api import symbolic
from .choices import Choices, Restart


@dataclass
class History:
    """The sizes and ints of earlier calls, by path, and which of them have been seen to change."""

    dynamic: bool | None
    seen: dict[str, int] = field(default_factory=dict)
    varying: set[str] = field(default_factory=set)
    failures: set[Fallback] = field(default_factory=set)  # that no other choices have been able to avoid

    def learn(self, plan: Plan, own: bool) -> None:
        """The sizes of arguments carry over from a sibling's plan. The layer's own state does not."""
        self.varying.update(plan.varying)
        self.failures.update([plan.fallback] if plan.fallback else [])
        self.seen = {path: n for path, n in plan.seen.items() if own or path.startswith(("args", "kwargs"))} | self.seen


class Shapes:
    def __init__(self, machine: Machine, history: History, choices: Choices) -> None:
        self.reads, self.course, self.history, self.choices = machine.reads, machine.course, history, choices
        self.symbols = symbolic.Symbols()
        self.sources: dict[Any, list[Any]] = {}  # by sympy symbol: [read, "size" | "stride" | "value", dimension]
        self.seen: dict[str, int] = {}
        self.varying: dict[str, Any] = {}  # by path: its symbol, if it has one
        self.outside_graph: dict[Any, str] = {}  # symbols that may pick a slot or be written back, but no more
        self._integers: dict[int, Any] = {}
        self._guards_placed = 0
        self._loops: dict[Any, tuple[str, int]] = {}

    def _changed(self, path: str, value: int) -> bool:
        self.seen[path] = value
        if path in self.history.varying or self.history.seen.get(path, value) != value:
            self.varying[path] = None
        return path in self.varying

    def _symbol(self, path: str, value: int, *source: Any) -> Any:
        number = self.symbols.add(value, is_size=source[1] != "value")
        symbol = symbolic.expression(number)
        self.sources[symbol] = list(source)
        if path in self.varying:
            self.varying[path] = symbol
        return number

    def integer(self, read: int) -> Any:
        if read not in self._integers:
            path, value = self.reads.label(read), self.reads.values[read]
            changed = self._changed(path, value)
            wanted = (changed or path in self.choices.slots) and path not in self.choices.static
            wanted = wanted and self.reads.list[read].guard != "const"
            if wanted and self.choices.symbolic_ints and abs(value) < 2**62:
                self.reads.guard(read, "kind", "int")
                value = self._symbol(path, value, read, "value", None)
                if not changed or self.history.dynamic is False:
                    self.outside_graph[symbolic.expression(value)] = path
            else:
                self.reads.guard(read, "const", encode(value))
            self._integers[read] = value
        return self._integers[read]

    def read_of(self, key: Any) -> int | None:
        """The read that a symbolic int came from, if it has come unchanged."""
        source = self.sources.get(symbolic.expression(key))
        return source[0] if source and source[1] == "value" else None

    def note_slot(self, key: int) -> None:
        """A container was indexed by a plain int. If the layer holds that int, its siblings may hold others."""
        held = [read for read, value in self._integers.items() if type(value) is int and value == key]
        owned = {self.reads.label(r) for r in held if self.reads.root(r) == "self" and is_attribute(self.reads.list, r)}
        if self.choices.symbolic_ints and owned - self.choices.slots:
            self.choices.slots |= owned
            self.course.end(Restart())

    def layout(self, read: int) -> tuple[list[Any], list[Any]]:
        """The sizes and strides that a tensor is traced with."""
        tensor, path = self.reads.values[read], self.reads.label(read)
        rank, allowed = tensor.dim(), self.choices.symbolic_sizes and self.history.dynamic is not False
        is_argument = self.reads.root(read) in ("args", "kwargs")
        sizes: list[Any] = list(tensor.shape)
        for dim, size in enumerate(tensor.shape):
            name = f"{path}.size({dim - rank})"
            changed = self._changed(name, size)
            if allowed and changed and is_argument and not self.choices.changing:
                self.choices.changing = True
                self.course.end(Restart())
            # Where one size changes others soon do: the batch after the length. The last is mostly a width.
            expected = self.choices.changing and dim < rank - 1 and not isinstance(tensor, torch.nn.Parameter)
            if allowed and size > 1 and (changed or (is_argument and (self.history.dynamic or expected))):
                sizes[dim] = self._symbol(name, size, read, "size", dim)

        strides: list[Any] = list(tensor.stride())
        has_symbols = any(type(size) is not int for size in sizes)
        products: dict[int, Any] = {1: 1}  # the strides that a dense layout would give, by value
        for dim in sorted(range(rank), key=lambda dim: (strides[dim], tensor.shape[dim] != 1, -dim)):
            name, stride = f"{path}.stride({dim - rank})", strides[dim]
            if stride in products:
                strides[dim] = products[stride]
            elif stride and tensor.shape[dim] > 1 and (self._changed(name, stride) or has_symbols) and allowed:
                strides[dim] = self._symbol(name, stride, read, "stride", dim)
            if stride and tensor.shape[dim] > 1:
                products[stride * tensor.shape[dim]] = strides[dim] * sizes[dim]
        return sizes, strides

    def fix(self, number: Any) -> Any:
        value = symbolic.SYMBOLIC[type(number)](number)
        self.place_guards()
        return value

    def place_guards(self, in_loop: bool = False) -> None:
        """Blame the shape guards added since the last call on the current line, if it loops."""
        count = self.symbols.guard_count()
        if count > self._guards_placed and (place := self.course.place() if in_loop else self.course.loop()):
            for index in range(self._guards_placed, count):
                self._loops.update(dict.fromkeys(self.symbols.symbols_in_guard(index), place))
        self._guards_placed = count

    def unrolled(self) -> list[Any] | None:
        """The file, line and length of a loop that forced a changing size to be a constant."""
        fixed = (s for s in self.varying.values() if s in self._loops and self.symbols.simplest(s).is_Integer)
        return next(([*self._loops[symbol], self.symbols.hints[symbol]] for symbol in fixed), None)

    def names(self) -> dict[Any, str]:
        """The symbols that a call must read. A size found equal to something is checked by its tensor's guard."""
        kept = [s for s, source in self.sources.items() if source[1] == "value" or self.symbols.simplest(s) == s]
        return {symbol: f"s{index}" for index, symbol in enumerate(kept)}
