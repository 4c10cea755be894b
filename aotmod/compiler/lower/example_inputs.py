"""Finds the example inputs of each segment of a chain, for its check, by a dry run of the links before it."""

from collections.abc import Sequence
from typing import Any

from ...plan.errors import log
from ...plan.plans import CompiledSegment, Link, Plan
from ...runtime import torch_api
from ...runtime.chain.links import Results, walk, without_updates
from ...runtime.run import randomness, reference
from ...runtime.run.executable import Executable
from ...runtime.run.layout import copy_exactly
from ...runtime.source import accepts
from .backends import neutral_state
from .check.mock_ops import MockOps


class ExampleInputs:
    """Runs the chain on demand. When a segment is asked for, ``segments`` must hold all the earlier ones."""

    def __init__(self, plan: Plan, inputs: Sequence[object], segments: dict[CompiledSegment, Executable]) -> None:
        self._plan, self._values, self._segments = plan, list(inputs), segments
        self._done, self._failed = 0, False
        self._generators = plan.linked_generators(inputs)

    def of(self, segment: CompiledSegment) -> list[Any]:
        """Return the inputs of the segment's first call, or an empty list if the dry run stopped before it."""
        links = self._plan.links
        position = list(map(self._plan.segment_of, links)).index(segment)
        try:
            with neutral_state(autocast=True), randomness.drawing_from(randomness.states(self._generators)), MockOps():
                self._failed |= walk(links[self._done : position], self._values, self._run) is None
        except Exception:
            log.debug("a dry run failed", exc_info=True)
            self._failed = True
        self._done = len(links) if self._failed else position
        return [] if self._failed else [self._values[slot] for slot in links[position].slots]

    def _run(self, link: Link, operands: list[object]) -> Results:
        segment = self._plan.segment_of(link)
        return _quietly(self._segments[segment], operands) if segment else without_updates(link, operands)


def _quietly(executable: Executable, inputs: list[Any]) -> Results:
    """Run a segment on copies of what it updates. Only the links between segments see the call's autocast."""
    computation = executable.build.computation
    for place in computation.updated:
        inputs[place] = copy_exactly(inputs[place])
    is_safe = not computation.accelerators()  # a GPU's kernels would get made-up values that nobody has screened
    if is_safe and accepts(executable.build.guards(), inputs[: len(computation.graph.hints)]):
        with torch_api.no_autocast():
            return executable.bare(inputs)
    return reference.forward_only(computation, inputs)
