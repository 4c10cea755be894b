"""Finds what a scan's step closes over, so that it can be traced once, apart from the graph around it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ...plan.paths import cell, contents
from ...runtime.run import loop
from .containers import StandIn
from .raw import same_objects
from .scan_loop import PURE_STEP, Loop, fresh

if TYPE_CHECKING:
    from .observer import Observer

Tensors = list[torch.Tensor]
Step = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]


@contextlib.contextmanager
def tracing_scans(observer: Observer) -> Iterator[None]:
    token = loop.tracer.set(lambda *args: _scan(observer, *args))
    try:
        yield
    finally:
        loop.tracer.reset(token)


def _closure_state(function: Any) -> list[Any]:
    """Enough to notice a step that rebinds, or adds to, a variable of the function around it."""
    values = [cell(item) for item in getattr(function, "__closure__", None) or ()]
    containers = (v for v in values if type(v) in (list, dict, set) and not isinstance(v, StandIn))
    return [*values, *(item for container in containers for item in (None, *contents(container)))]


def _scan(observer: Observer, user_step: Any, step: Step, carry: Tensors, xs: Tensors, reverse: bool) -> Tensors:
    """Every pass runs the step on the first slice, to learn what it closes over. Only the first pass traces it."""
    tensors = observer.tensors
    met: dict[int, torch.Tensor] = {}
    with observer.quiet():
        if tensors.swap:
            observer.refuse("scans inside the step of another scan", "Use a Python loop for the inner one.")
        carry, xs = tensors.convert(carry), tensors.convert(xs)
        own = [*map(fresh, carry), *(fresh(x[0]) for x in xs)]
        before, writes = _closure_state(user_step), observer.write_count

    def run(inputs: Sequence[torch.Tensor], swap: Callable[[torch.Tensor], torch.Tensor]) -> Tensors:
        tensors.swap = swap
        try:
            new_carry, ys = observer.watch(step, list(inputs[: len(carry)]), list(inputs[len(carry) : len(own)]))
            return tensors.convert([*new_carry, *ys])
        finally:
            tensors.swap = None

    with observer.quiet():
        tensors.made = made = {id(tensor): tensor for tensor in own}
        run(own, lambda tensor: tensor if id(tensor) in made else met.setdefault(id(tensor), tensor))
        tensors.made, shared, after = None, list(met.values()), _closure_state(user_step)
        if observer.write_count != writes or not same_objects(before, after):
            observer.refuse("has a side effect in the step of a scan", PURE_STEP)

        def body(*inputs: torch.Tensor) -> Tensors:
            swaps = dict(zip(met, inputs[len(own) :]))
            return list(map(fresh, run(inputs, lambda tensor: swaps.get(id(tensor), tensor))))

        if not tensors.complete:
            observer.scans.append(Loop(observer, body, carry, xs, shared))
        observer.scan_count += 1
        return observer.scans[observer.scan_count - 1].apply([*carry, *xs, *shared], reverse)
