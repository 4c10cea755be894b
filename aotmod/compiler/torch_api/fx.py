"""Recording, exporting and partitioning FX graphs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch._functorch.config
import torch._inductor.config
import torch.fx
import torch.utils.checkpoint
from torch._functorch.aot_autograd import aot_export_joint_with_descriptors
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx.experimental import proxy_tensor

from .symbolic import Symbols

Operator = torch._ops.OpOverload
OPERATORS = (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)
assert_in_graph = torch.ops.aten._assert_async.msg
make_fx = proxy_tensor.make_fx


def outputs_of(module: torch.fx.GraphModule) -> list[Any]:
    return list(module.graph.output_node().args[0])  # type: ignore[arg-type]


def graph_being_recorded() -> Any:
    mode = proxy_tensor.get_proxy_mode()
    return mode and mode.tracer.graph


def node_name(tensor: torch.Tensor) -> str:
    """The node that stands for a tensor in the graph being recorded."""
    with torch.no_grad():
        torch.ops.aten.alias.default(tensor)
    return next(iter(reversed(graph_being_recorded().nodes))).all_input_nodes[0].name


@contextlib.contextmanager
def tagging(tags: set[str]) -> Iterator[None]:
    """Mark the nodes that the block records with whatever ``tags`` holds when it ends."""
    graph = graph_being_recorded()
    last = next(iter(reversed(graph.nodes)), None) if graph else None
    yield
    for node in reversed(graph.nodes) if graph and tags else ():
        if node is last:
            break
        node.meta.setdefault("aotmod", set()).update(tags)


def export_joint(function: Callable[..., Any], inputs: Sequence[Any], symbols: Symbols) -> tuple[Any, list[int]]:
    """The functional graph of a function and, if any output needs one, of its backward. Runs the function twice.

    Also returns the positions of the differentiable outputs.
    """

    class Root(torch.nn.Module):
        def forward(self, *args: Any) -> Any:
            return function(*args)

    settings = {"backward_pass_autocast": "off", "guess_tangent_strides_as_outputs": False}
    with symbols.compiling(), torch._functorch.config.patch(settings), contextlib.ExitStack() as stack:
        joint = aot_export_joint_with_descriptors(stack, Root(), tuple(inputs), keep_inference_input_mutations=True)
    facts = joint._aot_state.fw_metadata
    if facts.num_mutated_inp_runtime_indices or facts.num_intermediate_bases or facts.tokens:
        raise NotImplementedError("its updates or outputs have no place in one graph")
    tangents = joint.graph_module.graph.find_nodes(op="placeholder")[len(inputs) :]
    return joint.graph_module, [node.meta["desc"].output.idx for node in tangents]


def partition(module: torch.fx.GraphModule, output_count: int, optimise: Callable[[Any], Any]) -> tuple[Any, Any]:
    """Split a joint graph by functorch's min-cut."""
    for node in module.graph.nodes:
        if "recompute" in node.meta.get("aotmod", ()):
            node.meta["recompute"] = torch.utils.checkpoint.CheckpointPolicy.PREFER_RECOMPUTE
    return min_cut_rematerialization_partition(optimise(module), None, num_fwd_outputs=output_count)


def set_phase(node: torch.fx.Node, backward: bool) -> None:
    updates_input = node.target is torch.ops.aten.copy_.default
    node.meta["partitioner_tag"] = (
        "is_backward" if backward else "must_be_in_forward" if updates_input else "is_forward"
    )


def in_backward(node: torch.fx.Node) -> bool:
    return node.meta.get("partitioner_tag", "").endswith("backward")


def is_view(target: Any) -> bool:
    return isinstance(target, Operator) and (target.is_view or target is torch.ops.aten._unsafe_view.default)


def has_no_result(target: Any) -> bool:
    """True of checks, such as ``_assert_async``, which must stay although nothing uses them."""
    return isinstance(target, Operator) and not target._schema.returns


def operator_name(target: Any) -> str:
    return str(target) if isinstance(target, Operator) else f"higher_order.{target.name()}"
