"""Makes a build from a computation: partitions it, and hands each graph to the backend."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from ...plan.constants import digest
from ...plan.model import Build, Computation, Graph, Program
from ...runtime.run import graphs
from ..graph import loops
from ..graph.partition import partition, separate_outputs
from ..graph.portable import Retraced
from ..torch_api import codegen, fakes
from . import inductor


def make_build(computation: Computation, backend: Any, name: str, machine: dict[str, str]) -> Build:
    """``backend`` is "aten", "inductor" or a user's callable, and ``name`` says which."""
    keys = {key: f"{key}-{digest(name, machine)[:8]}" for key in computation.steps}  # kernels differ by backend
    steps = {keys[key]: graph for key, graph in computation.steps.items()}
    loops.STEP_GRAPHS.update(steps)
    nodes = [
        [n[0], [keys[n[1][0]], *n[1][1:]], *n[2:]] if n[0].startswith("aotmod.loop") else n
        for n in computation.graph.nodes
    ]
    graph = dataclasses.replace(computation.graph, nodes=nodes)
    with _neutral_state(), codegen.inductor_settings() if backend == "inductor" else contextlib.nullcontext():
        if not computation.differentiable:
            programs = {"forward": Program(graph)}
        elif backend == "inductor":
            programs = partition(Retraced(graph, inductor.decompositions()), computation, codegen.run_joint_passes)
        else:
            programs = partition(Retraced(graph), computation)
        programs |= {key: Program(step) for key, step in steps.items()}
        build = Build(computation, name, machine, programs)
        if backend == "inductor":
            inductor.lower(build, _prepare_for_inductor)
        elif backend != "aten":
            for program in programs.values():
                _lower_custom(program, backend)
    return build


@contextlib.contextmanager
def _neutral_state() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad(), fakes.no_autocast():
        with fakes.without_function_modes():
            yield


def _prepare_for_inductor(graph: Graph, output_count: int) -> Retraced:
    retraced = Retraced(graph, inductor.decompositions())
    with retraced.symbols.compiling():
        retraced.module = codegen.run_joint_passes(retraced.module)
        separate_outputs(retraced.module, output_count)
    return retraced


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
