"""Splits a joint graph into a forward and a backward."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ...plan.model import Computation, Program
from ..torch_api import fx
from . import portable
from .portable import Retraced


def view_root(node: Node) -> Node:
    while True:
        source: Any = node.args[0] if node.args else None
        picks_view = node.target is operator.getitem and fx.is_view(source.target)
        if not (picks_view or fx.is_view(node.target)):
            return node
        node = source


def separate_outputs(module: GraphModule, count: int) -> None:
    """Simplifying can make an output share memory with an input, another output or a saved tensor. Undo that."""
    output = module.graph.output_node()
    values = fx.outputs_of(module)
    taken = {view_root(value) for value in values[count:] if isinstance(value, Node) and value not in values[:count]}
    for index, value in enumerate(values[:count]):
        root = view_root(value)
        if root in taken or root.op != "call_function":
            with module.graph.inserting_before(output):
                values[index] = module.graph.call_function(torch.ops.aten.clone.default, (value,))
            with value.meta["val"].fake_mode:
                values[index].meta["val"] = value.meta["val"].clone()
        taken.add(root)
    output.args = (tuple(values),)
    module.recompile()


def partition(
    retraced: Retraced, computation: Computation, optimise: Callable[[GraphModule], GraphModule] = lambda joint: joint
) -> dict[str, Program]:
    module, hints, count = retraced.module, retraced.symbols.hints, computation.output_count
    placeholders = module.graph.find_nodes(op="placeholder")
    first_gradient = len(hints) + computation.input_count
    for index, node in enumerate(placeholders):  # the partitioner goes by these names
        node.name = node.target = f"{'tangents' if index >= first_gradient else 'primals'}_{index}"
    for node in module.graph.nodes:
        tags = node.meta.setdefault("aotmod", set())
        fx.set_phase(node, "backward" in tags or node.name.startswith("tangents"))
        if node.op == "call_function" and view_root(node).name.startswith("primals"):
            tags.add("recompute")  # a saved view would not see its input's version change
        elif fx.is_random(node.target) or (node.target is operator.getitem and fx.is_random(node.args[0].target)):
            tags.discard("recompute")
    output = module.graph.output_node()
    outputs = fx.outputs_of(module)
    output.args = ([*outputs[:count], *[None] * len(hints), *outputs[count:]],)
    module.recompile()
    with retraced.symbols.compiling():
        forward, backward = fx.partition(module, count, optimise)

    saved_names = [node.name for node in fx.outputs_of(forward)[count:]]
    separate_outputs(forward, count)
    results = fx.outputs_of(forward)
    given = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    saved = {
        name: node for name, node in zip(saved_names, results[count:]) if isinstance(node.meta["val"], torch.Tensor)
    }
    inputs = forward.graph.find_nodes(op="placeholder")[len(hints) :]
    forward_graph, _ = portable.to_portable(forward, hints, inputs, [*results[:count], *saved.values()])
    backward_inputs = [given[name] for name in saved] + [
        given.get(node.name, node) for node in placeholders[first_gradient:]
    ]
    gradients = fx.outputs_of(backward)[len(hints) :]
    backward_graph, _ = portable.to_portable(backward, hints, backward_inputs, gradients)
    forward_graph.counts = backward_graph.counts = retraced.counts
    return {"forward": Program(forward_graph, retraced.guards()), "backward": Program(backward_graph)}
