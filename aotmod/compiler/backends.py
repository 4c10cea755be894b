"""Makes a build from a computation: partitions it, and hands each graph to the backend."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ..plan.constants import digest
from ..plan.model import Build, Computation, Graph, Program
from ..runtime import graphs
from . import inductor, portable, scan_loop, torch_api
from .capture import is_random
from .portable import Retraced


def make_build(computation: Computation, backend: Any, name: str, machine: dict[str, str]) -> Build:
    """``backend`` is "aten", "inductor" or a user's callable, and ``name`` says which."""
    keys = {key: f"{key}-{digest(name, machine)[:8]}" for key in computation.steps}  # kernels differ by backend
    steps = {keys[key]: graph for key, graph in computation.steps.items()}
    scan_loop.STEP_GRAPHS.update(steps)
    nodes = [
        [n[0], [keys[n[1][0]], *n[1][1:]], *n[2:]] if n[0].startswith("aotmod.loop") else n
        for n in computation.graph.nodes
    ]
    graph = dataclasses.replace(computation.graph, nodes=nodes)
    with _neutral_state(), torch_api.inductor_settings() if backend == "inductor" else contextlib.nullcontext():
        programs = (
            _partition(graph, computation, backend == "inductor")
            if computation.differentiable
            else {"forward": Program(graph)}
        )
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
    with torch.inference_mode(False), torch.no_grad(), torch_api.no_autocast():
        with torch_api.without_function_modes():
            yield


def _prepare_for_inductor(graph: Graph, output_count: int) -> Retraced:
    retraced = Retraced(graph, inductor.decompositions())
    with retraced.symbols.compiling():
        retraced.module = torch_api.simplify(retraced.module)
        _separate_outputs(retraced.module, output_count)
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


def _view_root(node: Node) -> Node:
    while True:
        source: Any = node.args[0] if node.args else None
        picks_view = node.target is operator.getitem and torch_api.is_view(source.target)
        if not (picks_view or torch_api.is_view(node.target)):
            return node
        node = source


def _separate_outputs(module: GraphModule, count: int) -> None:
    """Simplifying can make an output share memory with an input, another output or a saved tensor. Undo that."""
    output = module.graph.output_node()
    values = torch_api.outputs_of(module)
    taken = {_view_root(value) for value in values[count:] if isinstance(value, Node) and value not in values[:count]}
    for index, value in enumerate(values[:count]):
        root = _view_root(value)
        if root in taken or root.op != "call_function":
            with module.graph.inserting_before(output):
                values[index] = module.graph.call_function(torch.ops.aten.clone.default, (value,))
            with value.meta["val"].fake_mode:
                values[index].meta["val"] = value.meta["val"].clone()
        taken.add(root)
    output.args = (tuple(values),)
    module.recompile()


def _partition(graph: Graph, computation: Computation, for_inductor: bool) -> dict[str, Program]:
    retraced = Retraced(graph, inductor.decompositions() if for_inductor else None)
    module, hints, count = retraced.module, retraced.symbols.hints, computation.output_count
    placeholders = module.graph.find_nodes(op="placeholder")
    first_gradient = len(hints) + computation.input_count
    for index, node in enumerate(placeholders):  # the partitioner goes by these names
        node.name = node.target = f"{'tangents' if index >= first_gradient else 'primals'}_{index}"
    for node in module.graph.nodes:
        tags = node.meta.setdefault("aotmod", set())
        torch_api.set_phase(node, "backward" in tags or node.name.startswith("tangents"))
        if node.op == "call_function" and _view_root(node).name.startswith("primals"):
            tags.add("recompute")  # a saved view would not see its input's version change
        elif is_random(node.target) or (node.target is operator.getitem and is_random(node.args[0].target)):
            tags.discard("recompute")
    output = module.graph.output_node()
    outputs = torch_api.outputs_of(module)
    output.args = ([*outputs[:count], *[None] * len(hints), *outputs[count:]],)
    module.recompile()
    with retraced.symbols.compiling():
        forward, backward = torch_api.partition(module, count, for_inductor)

    saved_names = [node.name for node in torch_api.outputs_of(forward)[count:]]
    _separate_outputs(forward, count)
    results = torch_api.outputs_of(forward)
    given = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    saved = {
        name: node for name, node in zip(saved_names, results[count:]) if isinstance(node.meta["val"], torch.Tensor)
    }
    inputs = forward.graph.find_nodes(op="placeholder")[len(hints) :]
    forward_graph, _ = portable.to_portable(forward, hints, inputs, [*results[:count], *saved.values()])
    backward_inputs = [given[name] for name in saved] + [
        given.get(node.name, node) for node in placeholders[first_gradient:]
    ]
    gradients = torch_api.outputs_of(backward)[len(hints) :]
    backward_graph, _ = portable.to_portable(backward, hints, backward_inputs, gradients)
    return {"forward": Program(forward_graph, retraced.guards()), "backward": Program(backward_graph)}
