"""Two operators that run a small graph as plain ATen calls, where no compiler can look inside.

``aotmod::call`` holds what Inductor must leave alone. ``aotmod::effect`` holds an operator that returns nothing, such
as a check or a logger, which compilers would otherwise drop as unused.
"""

from __future__ import annotations

import functools
import json
import traceback
from typing import Any

import torch

from ...plan.model import Graph, Node
from . import graphs
from .graphs import Kernels
from .loop import LIBRARY, Tensors

EFFECT = "aotmod.effect.default"


def parse(text: str) -> Graph:
    """The text is JSON: the number of inputs, the nodes, the outputs, and anything more that tells it from its like.

    Tensors beyond those inputs only say what must have run before.
    """
    count, nodes, outputs, *_ = json.loads(text)
    return Graph([0] * count, [], [Node(*node) for node in nodes], outputs)


@functools.lru_cache(maxsize=4096)
def _kernels(text: str) -> tuple[Kernels, int]:
    graph = parse(text)
    return graphs.to_kernels(graph, "operator"), len(graph.hints)


def call(text: str, ints: list[int], tensors: Tensors) -> Any:
    kernels, count = _kernels(text)
    return kernels([*ints, *tensors][:count])


def effect(text: str, ints: list[int], tensors: Tensors) -> Any:
    return call(text, ints, tensors)


def came_from_effect(error: BaseException) -> bool:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code is effect.__code__)
    return any(_is_users(frame.f_locals["text"]) for frame in frames)


def has_effects(graph: Graph) -> bool:
    """torch's own operators of this kind are checks, which do no harm when they run again."""
    return any(node[0] == EFFECT and _is_users(node[1][0]) for node in graph.nodes)


def _is_users(text: str) -> bool:
    return any(graphs.is_users(node[0]) or node[0] == "aten._print.default" for node in parse(text).nodes)


for _kernel in (call, effect):
    _schema = f"{_kernel.__name__}(str graph, SymInt[] ints, Tensor[] tensors) -> Tensor[]"
    LIBRARY.define(_schema, tags=[torch.Tag.needs_exact_strides])
    LIBRARY.impl(_kernel.__name__, _kernel, "CompositeExplicitAutograd")
