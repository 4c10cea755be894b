"""Makes a build from a computation: partitions it, hands each graph to the backend, and checks what comes back."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ...plan.constants import digest
from ...plan.errors import summary
from ...plan.model import Build, Graph, Program, Verdict
from ...runtime import torch_api
from ...runtime.run import graphs
from ...runtime.run.loop import OPERATORS
from ..graph import loops
from ..graph.partition import partition
from ..graph.portable import Retraced
from ..torch_api import fakes
from . import checking, inductor
from .wrapper import NotNative

log = logging.getLogger("aotmod")


def make_build(empty: Build, backend: Any, inputs: Sequence[Any]) -> Build:
    """Give a build its programs. ``backend`` is "aten", "inductor" or a user's callable; ``inputs`` are a call's."""
    computation = empty.computation
    variety = digest(empty.backend, empty.machine, empty.toolchain)[:8]
    keys = {key: f"{key}-{variety}" for key in computation.steps}  # kernels are registered under these
    steps = {keys[key]: graph for key, graph in computation.steps.items()}
    loops.STEP_GRAPHS.update(steps)
    nodes = [[n[0], [keys[n[1][0]], *n[1][1:]], *n[2:]] if n[0] in OPERATORS else n for n in computation.graph.nodes]
    graph = dataclasses.replace(computation.graph, nodes=nodes)
    with neutral_state():
        build = _with_inductor(empty, graph, steps, inputs) if backend == "inductor" else empty
        if not build.programs:
            programs = (
                partition(Retraced(graph), computation) if computation.differentiable else {"forward": Program(graph)}
            )
            build.programs = programs | {key: Program(step) for key, step in steps.items()}
        for program in build.programs.values() if callable(backend) else ():
            _lower_custom(program, backend)
    return build


def _with_inductor(empty: Build, graph: Graph, steps: dict[str, Graph], inputs: Sequence[Any]) -> Build:
    """A build that has been checked. Where there is none to be had, it has no programs, and its verdict says why."""
    kept: set[str] = set()
    first, rounds = "", iter((checking.unusual_suspects, checking.all_suspects))
    while True:
        build = dataclasses.replace(empty)
        try:
            inductor.lower(build, graph, steps, kept)
            build.verdict = checking.check(build, graph, inputs)
            if first and build.verdict.outcome == "agrees":
                build.verdict = Verdict("repaired", f"{first}, so {', '.join(sorted(kept))} run as ATen calls")
            return build
        except checking.Disagreement as difference:
            log.info("a build disagrees with ATen: %s", difference)
            first = first or f"Inductor's kernels {difference}"
            if not (more := next(filter(None, (suspects(difference) - kept for suspects in rounds)), None)):
                return dataclasses.replace(empty, verdict=Verdict("replaced", first))
            kept |= more
        except NotNative as reason:
            return dataclasses.replace(empty, verdict=Verdict("replaced", f"the native driver cannot run it: {reason}"))
        except Exception as error:
            log.debug("Inductor failed", exc_info=True)
            return dataclasses.replace(
                empty, verdict=Verdict("failed", f"its kernels could not be built ({summary(error)})")
            )


@contextlib.contextmanager
def neutral_state() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad(), torch_api.no_autocast():
        with fakes.without_function_modes():
            yield


def _lower_custom(program: Program, backend: Any) -> None:
    retraced = Retraced(program.graph)
    inputs = retraced.inputs
    if not program.graph.hints:  # real tensors, as torch.compile passes; symbolic sizes need fakes
        inputs = [graphs.zeros(spec, {}) for spec in program.graph.inputs]
    with retraced.symbols.compiling() if program.graph.hints else contextlib.nullcontext():
        program.custom = backend(retraced.module, inputs)
    if not callable(program.custom):
        raise TypeError(f"the backend returned {program.custom!r}, which is not callable")
    program.guards += retraced.guards()
