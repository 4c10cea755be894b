"""Has a number computed once, where Inductor would compute it again for each element of a tensor that uses it."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule

from ..torch_api import codegen

aten = torch.ops.aten


def _rank(node: Any) -> int | None:
    return value.dim() if isinstance(value := node.meta.get("val"), torch.Tensor) else None


def _is_per_channel(node: Any) -> bool:
    """As the inverse of a batch norm's deviation."""
    is_inverse = node.target is aten.reciprocal.default and node.args[0].target is aten.sqrt.default
    return _rank(node) == 1 and is_inverse


def _store(module: GraphModule, node: Any, users: list[Any]) -> None:
    with module.graph.inserting_after(node):
        stored = module.graph.call_function(codegen.in_memory(), (node,))
    stored.meta["val"] = node.meta["val"]
    for user in users:
        user.replace_input_with(node, stored)


def hoist(module: GraphModule) -> None:
    costly: set[Any] = set()
    for node in list(module.graph.nodes):
        is_costly = torch.Tag.pointwise in getattr(node.target, "tags", ()) or not costly.isdisjoint(
            node.all_input_nodes
        )
        if _rank(node) == 0 and is_costly and node.meta["val"].is_floating_point():
            costly.add(node)
            if users := list(filter(_rank, node.users)):
                _store(module, node, users)
        elif _is_per_channel(node):
            _store(module, node, list(node.users))
    module.recompile()
