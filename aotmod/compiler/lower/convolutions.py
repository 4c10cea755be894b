"""Decides whether a graph's convolutions go to the driver's own products, or to oneDNN in the layout that it likes."""

from __future__ import annotations

from ...plan.model import Graph
from ...runtime.run import graphs
from ...runtime.source import evaluate, number_symbols
from ..torch_api import codegen

FEW_IMAGES = 4  # with more, the time that oneDNN takes to change the layout of the weights pays


def are_native(graph: Graph) -> bool:
    if not any(node[0] == "aten.convolution.default" for node in graph.nodes):
        return False
    weights = {node[1][1][1] for node in graph.nodes if node[0] == "aten.convolution.default"}
    hints = number_symbols(graph.hints)
    others = (spec for index, spec in enumerate(graph.inputs, len(hints)) if index not in weights)
    if any(len(spec.size) in (3, 4) and evaluate(spec.size[0], hints) > FEW_IMAGES for spec in others):
        return False
    halves = {str(graphs.dtype_of(spec)) for spec in graph.inputs} & {"torch.bfloat16", "torch.float16"}
    return not any(map(codegen.multiplies_natively, halves))
