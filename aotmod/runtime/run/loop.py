"""The operator that a compiled ``scan`` becomes, forward and backward: a loop over one compiled step."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import torch

from ...plan.model import Program
from ..source import evaluate, number_symbols
from . import graphs
from .graphs import Kernels

Tensors = list[torch.Tensor]

# Set while this thread traces: what a call of scan goes to.
tracer: contextvars.ContextVar[Any] = contextvars.ContextVar("scan tracer", default=None)

_steps: dict[str, Callable[[list[int]], Kernels]] = {}


def register_step(key: str, kernels: Kernels, program: Program) -> None:
    plain = functools.cache(lambda: graphs.to_kernels(program.graph, "step"))

    def choose(symbols: list[int]) -> Kernels:
        return kernels if all(evaluate(guard, number_symbols(symbols)) for guard in program.guards) else plain()

    _steps[key] = choose


def _loop(key: str, symbols: list[int], carry: Tensors, xs: Tensors, shared: Tensors, reverse: bool) -> Tensors:
    """The step maps (carry, one slice of each x, shared) to (carry, ys). Returns the last carry and the stacked ys."""
    step, count = _steps[key](symbols), len(carry)
    state = [tensor.contiguous() for tensor in carry]
    shared = [tensor.contiguous() for tensor in shared]
    slices = list(zip(*(x.contiguous().unbind() for x in xs)))
    ys = []
    for x in reversed(slices) if reverse else slices:
        outputs = step([*symbols, *state, *x, *shared])
        state = outputs[:count]  # type: ignore[assignment]
        ys.append(outputs[count:])
    # A step may hand back one of its inputs, but an operator must not.
    return [*(tensor.clone() for tensor in state), *map(torch.stack, zip(*(reversed(ys) if reverse else ys)))]


LIBRARY = torch.library.Library("aotmod", "FRAGMENT")
LIBRARY.define(
    "loop(str key, SymInt[] symbols, Tensor[] carry, Tensor[] xs, Tensor[] shared, bool reverse) -> Tensor[]"
)
LIBRARY.impl("loop", _loop, "CompositeExplicitAutograd")
