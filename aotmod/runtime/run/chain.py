"""What a plan runs: one build, or for a model that repeats its layers, several in turn."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from ...plan.model import Link, Part, Plan
from .. import torch_api
from ..native import loader
from . import reference, sealed
from .executable import Executable
from .graphs import Kernels
from .layout import view_of

_Step = tuple[Kernels, tuple[int, ...]]  # at its last use, a slot is written ~slot


def _view(given: list[Any]) -> Sequence[Any]:
    base, offset, *layout = given
    return (view_of(base, layout[: len(layout) // 2], layout[len(layout) // 2 :], offset),)


# Autograd sees these as it would in eager.
OPERATIONS: dict[str, Kernels] = {
    "view": _view,
    "detach": lambda given: (given[0].detach(),),
    "clone": lambda given: (given[0].clone(),),
    "copy": lambda given: (given[0].copy_(given[1]),),
    "return": tuple,
}


class Chain:
    """``run`` takes the plan's build symbols and inputs. ``guards`` number those symbols from ``s0``."""

    def __init__(self, plan: Plan, parts: dict[Part, Executable]) -> None:
        self._plan, self._parts = plan, parts
        self.builds = list({id(each.build): each.build for each in parts.values()}.values())
        computations = [build.computation for build in self.builds]
        self.guards = list(
            dict.fromkeys(
                renumbered(guard, [f"s{slot}" for slot in part.symbols])
                for part, executable in parts.items()
                for guard in executable.build.guards()
            )
        )
        self.is_random = any(computation.random for computation in computations)
        self.devices = [torch.device(name) for name in sorted({d for c in computations for d in c.accelerators()})]
        self.has_effects = any(sealed.has_effects(g) for c in computations for g in (c.graph, *c.steps.values()))
        self.is_native = all(executable.is_native for executable in parts.values())
        self.output_count = len(plan.links[-1].slots) if plan.links else computations[0].output_count
        self.run = self._join(self._in_its_mode)

    def bare(self) -> Kernels:
        """The forward kernels, with no autograd around them."""
        return self._join(lambda executable: executable.bare)

    def _in_its_mode(self, executable: Executable) -> Kernels:
        kernels, state = executable.run, self._plan.state
        if not executable.is_native:
            if state["autocast"]:
                kernels = within(torch_api.no_autocast, kernels)
            if state["grad mode"] and not executable.build.computation.differentiable:
                kernels = within(torch.no_grad, kernels)
        return kernels

    def _join(self, kernels_of: Callable[[Executable], Kernels]) -> Kernels:
        kernels = {part: kernels_of(executable) for part, executable in self._parts.items()}
        if not self._plan.links:
            return next(iter(kernels.values()))
        steps: list[tuple[Kernels, list[int]]] = []
        for link in self._plan.links:
            part = self._plan.part_of(link)
            steps.append((kernels[part] if part else OPERATIONS[link.operation], link.slots))
            if part and (mutated := self._parts[part].build.computation.mutated):
                steps.append((_bump, [link.slots[len(part.symbols) + index] for index in mutated]))
        return functools.partial(loader.support.run_steps if loader.support else run_steps, _with_last_uses(steps))

    def raise_own_error(self, inputs: list[Any]) -> None:
        """Run as far as ATen's error, with no update and no effect."""
        links = self._plan.links or [Link(self._plan.build, list(range(len(inputs))))]
        rehearse(self._plan, links, inputs, lambda part: self._parts[part].build.computation, reference.forward_only)


def renumbered(expression: str, symbols: Sequence[str]) -> str:
    return re.sub(r"\bs(\d+)\b", lambda match: symbols[int(match[1])], expression)


def within(context: Callable[[], contextlib.AbstractContextManager[Any]], kernels: Kernels) -> Kernels:
    def run(inputs: list[Any]) -> Any:
        with context():
            return kernels(inputs)

    return run


def _bump(tensors: list[Any]) -> Sequence[Any]:
    torch_api.bump_versions(tensors)
    return ()


def _with_last_uses(steps: list[tuple[Kernels, list[int]]]) -> tuple[_Step, ...]:
    last = {slot: (index, place) for index, (_, slots) in enumerate(steps) for place, slot in enumerate(slots)}
    return tuple(
        (kernels, tuple(~slot if last[slot] == (index, place) else slot for place, slot in enumerate(slots)))
        for index, (kernels, slots) in enumerate(steps)
    )


def run_steps(steps: tuple[_Step, ...], values: list[Any]) -> Sequence[Any]:
    """Each step's results take the next slots, and the last one's are returned. native/steps.h does the same."""
    for kernels, slots in steps:
        given = [values[max(slot, ~slot)] for slot in slots]
        for slot in slots:
            if slot < 0:
                values[~slot] = None
        results = kernels(given)
        values += results
    return results


def rehearse(
    plan: Plan, links: Iterable[Link], values: list[Any], find: Callable[[Part], Any], run: Callable[..., Any]
) -> bool:
    """Fill the slots of some links, and update nothing. False if ``run(find(part), inputs)`` gave None."""
    for link in links:
        given, part = [values[slot] for slot in link.slots], plan.part_of(link)
        if part:
            results = run(find(part), given)
        else:
            results = given[:1] if link.operation == "copy" else OPERATIONS[link.operation](given)
        if results is None:
            return False
        values += results
    return True
