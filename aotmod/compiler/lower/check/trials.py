"""Makes the inputs on which a build is checked."""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ....plan.ir import Graph
from ....runtime.run import graphs
from ....runtime.run.layout import copy_exactly, memory_of, span
from ....runtime.source import accepts, number_symbols

BUDGET = 64 << 20  # bytes of a call's tensors, the smallest first, that are copied or made up. The rest are shared.
PERIOD = 262_139  # random values repeat after so many. It is prime, so that no two rows are the same.


@dataclass
class Trial:
    name: str
    symbols: list[int]
    tensors: list[torch.Tensor]
    small: set[int]  # the tensors within the budget

    def inputs(self, copied: set[int]) -> list[Any]:
        return [*self.symbols, *(copy_exactly(t) if i in copied else t for i, t in enumerate(self.tensors))]

    def nudged(self, share: float, seed: int) -> "Trial":
        """Return the trial with each float moved by up to a ``share`` of itself."""
        tensors, generator = list(self.tensors), torch.Generator().manual_seed(seed)
        for index in sorted(self.small):
            if is_inexact(tensors[index]):
                tensors[index] = copy_exactly(tensors[index])
                memory = memory_of(tensors[index])
                noise = torch.rand(len(memory), generator=generator, dtype=torch.float64) * 2 - 1
                memory.copy_((widened(memory.cpu()) * (1 + share * noise)).to(memory.dtype))
        return Trial(self.name, self.symbols, tensors, self.small)


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64) if is_inexact(tensor) else tensor


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """Return a few thousand of the elements, evenly spread."""
    flat = tensor.reshape(-1)
    return flat[:: len(flat) // 4093 + 1]


def fill(tensor: torch.Tensor, generator: torch.Generator, scale: float = 1, signed: bool = False) -> torch.Tensor:
    """Fill with random floats or booleans, in memory order. Ints become zeros, which are valid indices."""
    memory = memory_of(tensor)
    wide = torch.complex64 if tensor.is_complex() else torch.float32
    noise = (torch.randn if signed else torch.rand)(min(len(memory), PERIOD), generator=generator, dtype=wide)
    noise = (noise > 0.3 if tensor.dtype is torch.bool else noise * (scale if is_inexact(tensor) else 0)).to(memory)
    for part in memory.split(PERIOD):
        part.copy_(noise[: len(part)])
    return tensor


class Trials:
    """Makes a graph's trials. ``given`` holds the symbols and tensors of a call, if any, but never gradients."""

    def __init__(self, graph: Graph, given: Sequence[Any], guards: list[str], mutated: Container[int]) -> None:
        self._mutated = mutated
        self._graph, self._generator = graph, torch.Generator().manual_seed(0)
        # Some of ATen's kernels crash on sizes that the trace had ruled out.
        self._guards = ["False"] if graph.assumed is None else [*graph.assumed, *guards]
        self._real = [tensor.detach() for tensor in given[len(graph.hints) :]]

    def __iter__(self) -> Iterator[Trial]:
        """Make the trials one by one. Most are random, since a call's zeros and ones hide errors."""
        yield self._make("random inputs", self._graph.hints, signed=True)
        yield self._make("the call's inputs", self._graph.hints, random=False)
        yield self._make("random inputs", self._graph.hints)
        for name, choose in (("other sizes", self._larger), ("sizes of 1", self._least)):
            if (symbols := choose()) != self._graph.hints:
                yield self._make(name, symbols)

    def _larger(self) -> list[int]:
        """Pick larger sizes, so that indices stay valid, and odd ones, so that vector loops have a body and a tail."""
        symbols = list(self._graph.hints)
        limit = 2 * sum(self.bytes(symbols)) + BUDGET // 16
        for index, hint in enumerate(self._graph.hints):
            for value in (hint + 17 + 2 * index, hint + 16, 2 * hint, hint + 3, hint + 2, hint + 1):
                if self._holds(changed := [*symbols[:index], value, *symbols[index + 1 :]], limit):
                    symbols = changed
                    break
        return symbols

    def _least(self) -> list[int]:
        """Set the unbacked sizes to 1, which the same kernels must serve."""
        symbols = list(self._graph.hints)
        for index in (index for index in range(len(symbols)) if f"s{index}" in self._graph.unbacked):
            if self._holds(changed := [*symbols[:index], 1, *symbols[index + 1 :]], sum(self.bytes(symbols))):
                symbols = changed
        return symbols

    def _holds(self, symbols: list[int], limit: int) -> bool:
        try:
            return accepts(self._guards, symbols) and sum(self.bytes(symbols)) <= limit
        except ArithmeticError:
            return False

    def bytes(self, symbols: list[int]) -> Iterator[int]:
        for spec in self._graph.inputs:
            yield span(*graphs.layout_of(spec, number_symbols(symbols))) * graphs.dtype_of(spec).itemsize

    def _make(self, name: str, symbols: list[int], random: bool = True, signed: bool = False) -> Trial:
        """Make one trial. Unless ``signed``, a tensor that was never negative, such as a variance, stays so."""
        sizes, room, small = list(self.bytes(symbols)), BUDGET, set()
        for index in sorted(range(len(sizes)), key=sizes.__getitem__):
            if (room := room - sizes[index]) >= 0:
                small.add(index)
        scope, traced, tensors = number_symbols(symbols), number_symbols(self._graph.hints), []
        for index, spec in enumerate(self._graph.inputs):
            real = self._real[index] if index < len(self._real) else None
            fits = real is not None and graphs.layout_of(spec, scope) == graphs.layout_of(spec, traced)
            if real is not None and fits and not (random and index in small and is_inexact(real)):
                tensors.append(copy_exactly(real) if index in small else real)  # another thread may be training it
            else:
                # An optimizer's mean square stays positive, or rounding would decide which of its roots are NaN.
                is_state = index in self._mutated and real is not None and bool(sample(real).any())
                tensors.append(self._fill_like(graphs.zeros(spec, scope), real, signed and not is_state))
        return Trial(name, symbols, tensors, small)

    def _fill_like(self, tensor: torch.Tensor, real: torch.Tensor | None, signed: bool) -> torch.Tensor:
        if real is None or not real.numel():
            return fill(tensor, self._generator, signed=True)
        if is_inexact(real):
            values = widened(sample(real).cpu())
            scale = float(values.abs().nan_to_num(1, 1).mean())
            signed = signed or real.is_complex() or bool((values < 0).any())
            return fill(tensor, self._generator, min(scale, 1) or 1, signed)
        memory, values = memory_of(tensor), real.reshape(-1)
        if real.dtype is not torch.bool and len(set(seen := sample(real).tolist())) == len(seen):
            memory.copy_(torch.arange(len(memory)))  # places to write to must stay distinct
        else:
            memory.copy_(values.repeat(math.ceil(len(memory) / len(values)))[: len(memory)])
        return tensor
