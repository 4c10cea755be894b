"""Lowers a build's graphs with Inductor, and on the CPU compiles each into one library with a native driver."""

from __future__ import annotations

import logging
from collections.abc import Container
from concurrent.futures import Future
from pathlib import Path

from ...plan.model import Build, Graph, Program
from ...runtime.native import loader
from ...runtime.run import graphs
from ..graph.partition import partition, separate_outputs
from ..graph.portable import Retraced
from ..torch_api import codegen
from . import convolutions, decompositions, hoisting, writes
from .driver import Driver
from .toolchain import Toolchain

log = logging.getLogger("aotmod")


def lower(build: Build, graph: Graph, steps: dict[str, Graph], kept: Container[str]) -> None:
    """Fill in the build's programs and binaries. ``kept`` names operators that must stay ATen calls."""
    computation = build.computation
    on_gpu = bool(computation.accelerators())
    convolves = not on_gpu and convolutions.are_native(graph)
    with codegen.inductor_settings(on_gpu, bool(graph.hints), keeps_layouts=convolves):
        tools = Toolchain(build.toolchain["compiler"])
        build.programs = {"forward": Program(graph)}
        node = tools.extension("node.cpp", "-O1") if computation.differentiable and not on_gpu else None
        if computation.differentiable:
            joint = Retraced(graph, decompositions.table(kept, seal=False))
            build.programs = partition(joint, computation, codegen.remove_no_ops)
        build.programs |= {key: Program(step) for key, step in steps.items()}
        libraries = {}
        for name, program in build.programs.items():
            fresh = {"forward": computation.output_count, "backward": 0}.get(name, len(program.graph.outputs))
            freeable = _saved_results(build) if name == "backward" else []
            if program.graph.nodes and (library := _lower_program(program, fresh, freeable, kept, tools, convolves)):
                program.library = f"{name}.so"
                libraries[program.library] = library  # it compiles beside Inductor's work on the next graph
    build.binaries = {
        name: path.result().read_bytes() for name, path in {loader.SUPPORT: tools.support, **libraries}.items()
    }
    if node and (error := node.exception()):  # it rests on more of torch's internals than the rest does
        log.info("autograd's node stays Python: %s", error)
    elif node:
        build.binaries[loader.NODE] = node.result().read_bytes()


def _saved_results(build: Build) -> list[int]:
    """The backward's inputs that the forward has made for it alone."""
    forward, count = build.programs["forward"].graph, build.computation.output_count
    saved = enumerate(forward.outputs[count:], symbols := len(forward.hints))
    return [i for i, ref in saved if ref[1] >= symbols + len(forward.inputs) and ref not in forward.outputs[:count]]


def _lower_program(
    program: Program, fresh: int, freeable: list[int], kept: Container[str], tools: Toolchain, convolves: bool
) -> Future[Path] | None:
    """The first ``fresh`` outputs must have memory of their own."""
    retraced, on_gpu = (
        Retraced(program.graph, decompositions.table(kept, seal=True)),
        bool(program.graph.accelerators()),
    )
    with retraced.symbols.compiling():
        separate_outputs(codegen.remove_no_ops(retraced.module), fresh)
        writes.protect(retraced.module)
        hoisting.hoist(retraced.module)
        codegen.mark_freeable(retraced.module, freeable)
        generated = codegen.generate(retraced.module, retraced.inputs, on_gpu)
    program.constants = {key: graphs.encode_tensor(tensor) for key, tensor in generated.constants.items()}
    # Its reductions give something for an empty tensor where ATen raises.
    program.guards += [*retraced.guards(), *(f"{size} >= 1" for size in program.graph.counts)]
    if on_gpu:
        program.source = generated.source
        return None
    driver = Driver(generated, program.graph, convolves)
    program.source = driver.python()
    return tools.kernels(driver.cpp())
