"""Runs a plan's builds: one, or several in order for code that repeats layers or reads tensor values."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...plan.builds import Build
from ...plan.plans import CLOCK, CompiledSegment, Link, Plan
from .. import torch_api
from ..run import graphs, loop, opaque, raising, randomness, reference
from ..run.cuda.replay import Replayer
from ..run.executable import Executable
from ..run.graphs import Kernels
from ..source import SIZE_NAMES, renumbered
from . import links, while_loop
from .bound_links import BoundLink, joined, with_results
from .cuda_regions import CudaRegions
from .speculation import Speculation, undoing

# Finds another build of a segment, for inputs that its known builds refuse.
FindBuild = Callable[[CompiledSegment, list[Any]], Executable]


class Chain:
    """``run`` takes the plan's build symbols and inputs. ``guards`` number those symbols from ``s0``."""

    def __init__(self, plan: Plan, segments: dict[CompiledSegment, Executable], find: FindBuild) -> None:
        self._plan, self._segments, self._find = plan, segments, find
        self._later: list[Executable] = []  # what `find` has returned
        self._regions: list[Replayer] = []
        computations = [build.computation for build in self.builds]
        guards = (
            renumbered(guard, [f"s{slot}" for slot in segment.symbols])
            for segment, executable in segments.items()
            for guard in (() if segment.is_unbacked else executable.build.guards())
        )
        self.guards = list(dict.fromkeys(guards))
        self._devices: list[torch.device] = []
        if any(computation.random for computation in computations) or "torch" in plan.generators:
            self._devices += map(torch.device, ["cpu", *sorted({d for c in computations for d in c.accelerators()})])
        self.is_random = bool(self._devices or set(plan.generators) - {CLOCK})
        self.has_effects = any(opaque.has_effects(g) for c in computations for g in (c.graph, *c.steps.values()))
        operators = (node.operator for c in computations for node in c.graph.nodes)
        self.has_custom_operators = any(graphs.is_users(name) and name not in loop.OPERATORS for name in operators)
        self.is_native = all(executable.is_native for executable in segments.values())
        self.output_count = len(plan.links[-1].slots) if plan.links else computations[0].output_count
        self.run, self.speculation = self._join(self._in_its_mode, plan.links), None
        flagged = {link.slots[0] for link in plan.links if link.operation in links.FLAGS} & set(plan.input_slots)
        self.run = undoing(self.run, self._at_risk(), sorted(flagged))
        self.run = opaque.counting(self.run) if self.has_effects else self.run
        if guarded := plan.guarded_links():
            if any(link.operation == "grad" for link in guarded):
                ahead = self._join(self._in_its_mode, guarded)
            else:
                bare = self._join(lambda each: each.bare, guarded)
                ahead = within(torch.no_grad, within(torch_api.no_autocast, bare))
            self.speculation = Speculation(plan, self.run, ahead, self.random_state)
            self.run = self.speculation.kernels()

    def random_state(self, inputs: Sequence[object] = ()) -> randomness.States:
        """Return the states of all that a run may draw from. Only the user's own generators need the ``inputs``."""
        return randomness.states([*self._plan.linked_generators(inputs), *self._devices])

    def _at_risk(self) -> list[int]:
        """Return the inputs that may be updated before an operator raises. Inductor may move an update earlier."""
        early = (build.computation for build in self.builds if build.engine == "inductor" and build.computation.mutated)
        return self._plan.mutated_slots() if any(map(raising.can_raise, early)) else self._plan.at_risk

    @property
    def builds(self) -> list[Build]:
        return list({id(each.build): each.build for each in (*self._segments.values(), *self._later)}.values())

    @property
    def replayers(self) -> list[Replayer]:
        segments = dict.fromkeys((*self._segments.values(), *self._later))
        return [*self._regions, *(replayer for each in segments for replayer in each.replayers)]

    def again(self) -> "Chain":
        """Return a new chain, with the kernels that the executables have now."""
        chain = Chain(self._plan, self._segments, self._find)
        chain._later += self._later
        return chain

    def bare(self) -> Kernels:
        """Return the forward kernels, with no autograd around them."""
        return self._join(lambda executable: executable.bare, self._plan.links)

    def _in_its_mode(self, executable: Executable) -> Kernels:
        kernels, state = executable.run, self._plan.state
        if not executable.is_native:
            if state["autocast"]:
                kernels = within(torch_api.no_autocast, kernels)
            if state["grad mode"] and not executable.build.computation.differentiable:
                kernels = within(torch.no_grad, kernels)
        return kernels

    def _join(self, kernels_of: Callable[[Executable], Kernels], chained: list[Link]) -> Kernels:
        kernels = {
            segment: self._choosing(segment, kernels_of) if segment.is_unbacked else kernels_of(executable)
            for segment, executable in self._segments.items()
        }
        if not chained:
            return next(iter(kernels.values()))
        inputs, bound = self._plan.input_slots, []
        for link, results, _ in with_results(chained, len(inputs)):
            segment = self._plan.segment_of(link)
            bound.append(BoundLink(link, results, kernels[segment] if segment else links.kernels_of(link)))
            if segment and (updated := self._segments[segment].build.computation.updated):
                bump = Link(links.BUMP, [link.slots[place] for place in updated])
                bound.append(BoundLink(bump, kernels=links.kernels_of(bump)))
        natively = any(build.makes_kernels for build in self.builds)
        if has_loops := any(link.operation == links.LOOP for link in chained):
            bound = while_loop.folded(bound, natively, self._schedules())
        on_gpu = {segment.key: each.build.computation for segment, each in self._segments.items() if each.replayers}
        is_whole_call = kernels_of == self._in_its_mode and chained is self._plan.links
        if on_gpu and is_whole_call and chained[0].results is not None:
            regions = CudaRegions(bound, on_gpu)
            self._regions = regions.replayers
            return joined(regions.bound, True, inputs)
        return joined(bound, natively, inputs if has_loops else None)

    def _schedules(self) -> list[Kernels]:
        """Return the kernels that are a native schedule and nothing more."""
        return [
            each.run for each in self._segments.values() if each.is_native and not each.build.computation.differentiable
        ]

    def _choosing(self, segment: CompiledSegment, kernels_of: Callable[[Executable], Kernels]) -> Kernels:
        """Return kernels that pick a build on each call, since guards on unbacked sizes cannot be checked sooner."""
        known = [(_guard_of(self._segments[segment].build), kernels_of(self._segments[segment]))]

        def run(inputs: list[object]) -> Sequence[object]:
            for holds, kernels in known:
                if holds(*inputs):
                    return kernels(inputs)
            self._later.append(executable := self._find(segment, inputs))
            known.append((_guard_of(executable.build), kernels := kernels_of(executable)))
            return kernels(inputs)

        return run

    def draw_again(self, inputs: list[object]) -> None:
        """Repeat a failed call's random draws, by running on ATen as far as it gets with no update or effect."""

        def run(link: Link, operands: list[object]) -> links.Results:
            if segment := self._plan.segment_of(link):
                return reference.forward_only(self._segments[segment].build.computation, operands)
            return links.without_updates(link, operands)

        links.walk(self._plan.all_links(), inputs, run)


def _guard_of(build: Build) -> Callable[..., bool]:
    names = [f"s{index}" for index in range(len(build.computation.graph.hints))]
    condition = " and ".join(f"({guard})" for guard in build.guards()) or "True"
    return eval(f"lambda {', '.join(names)}, *_: {condition}", dict(SIZE_NAMES))


def within(context: Callable[[], contextlib.AbstractContextManager[object]], kernels: Kernels) -> Kernels:
    def run(inputs: list[object]) -> Sequence[object]:
        with context():
            return kernels(inputs)

    return run
