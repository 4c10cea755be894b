"""Notes where each custom ``autograd.Function`` lies in the joint graph, so that a double backward can use the
user's backward for it too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from ..torch_api import fx

if TYPE_CHECKING:
    from .observer import Observer


class Regions:
    """Each region names the graph's nodes for a Function's ``inputs`` and ``outputs``, and for the ``gradients`` that
    its backward takes and the ``results`` that it gives."""

    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.found: list[dict[str, list[str | None]]] = []

    def add(self, args: Sequence[Any], result: Any) -> None:
        with self.observer.quiet():
            outputs = result if isinstance(result, tuple) else (result,)
            nodes = [output.grad_fn for output in outputs if isinstance(output, torch.Tensor) and output.grad_fn]
            if nodes and fx.graph_being_recorded():
                inputs = _names([arg for arg in args if isinstance(arg, torch.Tensor)])
                differentiable = [output if getattr(output, "grad_fn", None) else None for output in outputs]
                region = {"inputs": inputs, "outputs": _names(differentiable), "gradients": [], "results": []}
                nodes[0].register_hook(
                    lambda results, given: region.update(gradients=_names(given), results=_names(results))
                )
                self.found.append(region)


def _names(tensors: Sequence[Any]) -> list[str | None]:
    return [None if tensor is None else fx.node_name(tensor) for tensor in tensors]
