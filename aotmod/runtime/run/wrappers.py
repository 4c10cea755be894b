"""Calls Inductor's own wrapper with the checks that it lacks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ...plan.model import Graph
from .graphs import Kernels
from .layout import copy_exactly, span

ALIGNMENT = 16  # bytes: Triton kernels assume that every input starts on such a boundary


def checked(call: Kernels, graph: Graph) -> Kernels:
    updated = {node[1][0][1] for node in graph.nodes if node[0] == "aten.copy_.default"}
    first = len(graph.hints)

    def run(inputs: list[Any]) -> Sequence[Any]:
        moved = {}  # by position: the tensor, and its aligned copy
        for index, tensor in enumerate(inputs[first:], first):
            if _address(tensor) % ALIGNMENT:
                inputs[index] = copy_exactly(tensor.detach())
                moved[index] = tensor, inputs[index]
        outputs = call(inputs)
        for index in updated.intersection(moved):
            moved[index][0].data.copy_(moved[index][1])
        originals = {id(copy): tensor for tensor, copy in moved.values()}  # what autograd must save
        return [originals.get(id(output), output) for output in outputs] if moved else outputs

    return run


def _address(tensor: torch.Tensor) -> int:
    extent = span(tensor.shape, tensor.stride())
    if extent and (tensor.storage_offset() + extent) * tensor.element_size() > tensor.untyped_storage().nbytes():
        raise RuntimeError("an input's storage is too small for it")
    return tensor.data_ptr() if extent else 0
