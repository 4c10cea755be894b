"""Slow, exact backward passes, operator by operator, for what the compiled backward cannot do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from ...plan.errors import CompileError
from ...plan.model import Computation, Graph
from ..source import number_symbols
from . import graphs
from .randomness import States, drawing_from

Region = dict[str, list[Any]]

_USE_ORIGINAL = "Use the original module for this step."


def partial_backward(
    graph: Graph, values: list[Any], gradient_count: int, regions: Sequence[Region] = ()
) -> tuple[Any, ...]:
    """Run a graph whose last inputs are gradients, some of them None because their outputs went unused.

    Zeros would not do: they turn an infinite slope into NaN, and give a gradient where eager leaves None.
    """
    symbols = number_symbols(values[: len(graph.hints)])
    live: dict[int, bool] = {}  # for each value that stems from gradients: does it stem from a real one?
    for index in range(len(values) - gradient_count, len(values)):
        live[index] = values[index] is not None
        if not live[index]:
            values[index] = graphs.zeros(graph.inputs[index - len(symbols)], symbols)
    ends = {max(i or 0 for i in region["outputs"]): region for region in regions}
    constants: list[Any] = []
    for node in graph.nodes:
        value = _call(node, values)
        sources = [live[used] for used in graphs.operands(node) if used in live]
        if sources and isinstance(value, (torch.Tensor, tuple, list)):
            live[len(values)] = any(sources)
            if not any(sources) and isinstance(value, torch.Tensor) and value.is_floating_point():
                value = value if 0 in value.stride() else torch.zeros_like(value)
        values.append(value)
        if region := ends.get(len(values) - 1):
            inputs = [None if i is None else values[i] for i in region["inputs"]]
            for index, output in zip(region["outputs"], _UserBackward.apply(graph, region, values, constants, *inputs)):
                if index is not None:
                    values[index] = output
    constants += map(_detached, values) if regions else ()
    return tuple(
        graphs.argument(output, values) if all(live.get(used, True) for used in graphs.references(output)) else None
        for output in graph.outputs
    )


def _call(node: list[Any], values: Sequence[Any]) -> Any:
    if node[0] == "aten.copy_.default":  # the update of an input, which the forward has already made
        return None
    if "frozen" not in node[3]:
        return graphs.call(node, values)
    with torch.no_grad():
        return _detached(graphs.call(node, values))


def _detached(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return list(map(_detached, value))
    return value.detach() if isinstance(value, torch.Tensor) else value


class _UserBackward(torch.autograd.Function):
    """Joins a custom Function's outputs to its inputs by the part of the graph that its backward left."""

    @staticmethod
    def forward(ctx: Any, graph: Graph, region: Region, values: list[Any], constants: list[Any], *inputs: Any) -> Any:
        ctx.graph, ctx.region, ctx.constants = graph, region, constants
        ctx.set_materialize_grads(False)
        return tuple(None if i is None else values[i].clone() for i in region["outputs"])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Any) -> Any:
        graph, region, values = ctx.graph, ctx.region, list(ctx.constants)
        places = [*region["gradients"], *[None] * len(gradients)]
        given = [i for i in region["gradients"] if i is not None]
        if len(set(given)) < len(given) or any(g is not None and i is None for g, i in zip(gradients, places)):
            raise CompileError(
                f"a double backward needs a part of a custom backward that was not traced. {_USE_ORIGINAL}"
            )
        for index, gradient in zip(places, gradients):
            if index is not None:  # with the strides that it was traced with
                values[index] = torch.zeros_like(values[index]).add_(0 if gradient is None else gradient)
        changed, first = set(given), len(graph.hints) + len(graph.inputs)
        for index, node in enumerate(graph.nodes[: max([first, *filter(None, region["results"])]) + 1 - first], first):
            if index not in given and changed.intersection(graphs.operands(node)):
                values[index] = graphs.call(node, values)
                changed.add(index)
        return None, None, None, None, *(None if i is None else values[i] for i in region["results"])


def differentiable_backward(computation: Computation, inputs: list[Any], gradients: list[Any], states: States) -> Any:
    """For ``create_graph=True``: run the joint graph again from the inputs, with autograd recording."""
    if computation.steps or not all(computation.regions):
        raise CompileError(f"create_graph=True cannot pass through a scan or a stored Function.apply. {_USE_ORIGINAL}")
    with drawing_from(states):
        results = partial_backward(computation.graph, [*inputs, *gradients], len(gradients), computation.regions)
    return results[computation.output_count :]
