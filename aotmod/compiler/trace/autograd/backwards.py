"""Traces ``Tensor.backward``, ``torch.autograd.backward`` and ``torch.autograd.grad``.

Within one segment, a backward goes onto the tape, and so into the same graph as its forward. Across several it is a
link, which has autograd's engine run the node of each segment.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import Node, get_gradient_edge

from ....runtime.run.layout import memory_order
from ...python import protocols
from ...torch_api import callees, symbolic
from ...torch_api.fakes import is_fake
from ..data_dependent import value_reads
from ..ops import operators
from ..state import autograd_graph, settings
from ..state.inputs import is_input_node
from ..state.recording import Recording
from ..state.segments import VAGUE, Called, PendingLink, Segment, is_call_node
from ..state.tape import Tensors
from . import leaves

INLINE_NODES = 400  # a backward with more autograd nodes gains little from sharing a graph with its forward
FLAT_NODES = 600  # repeated layers are inlined if all their joint graphs together have no more nodes than this


def tensor_backward(
    r: Recording,
    tensor: torch.Tensor,
    /,
    gradient: object = None,
    retain_graph: object = None,
    create_graph: object = False,
    inputs: object = None,
) -> None:
    backward(r, tensor, gradient, retain_graph, create_graph, inputs=inputs)


def backward(
    r: Recording,
    /,
    tensors: object,
    grad_tensors: object = None,
    retain_graph: object = None,
    create_graph: object = False,
    grad_variables: object = None,
    inputs: object = None,
) -> None:
    if protocols.truth(r.vm, create_graph) or grad_variables is not None:
        r.refuse("calls backward with create_graph=True", "Use torch.autograd.grad.")
    outputs = _listed(r, tensors)
    if inputs is None:
        behind = [node for node in autograd_graph.autograd_nodes(outputs) if is_input_node(node)]
        if not all(hasattr(node, "variable") for node in behind):
            r.demote()
            r.refuse("calls backward through a tensor whose history began outside", "Detach it, or compute it inside.")
        targets = [*(node.variable for node in behind), *(t for t in outputs if t.is_leaf)]
        targets = [target for target in targets if target.requires_grad]
    else:
        targets = _listed(r, inputs)
    if not all(target.is_leaf for target in targets):
        r.refuse("calls backward for a tensor that is not a leaf", "Use torch.autograd.grad.")
    targets = list({id(target): target for target in targets}.values())
    found, is_new = _differentiate(r, outputs, grad_tensors, targets, protocols.truth(r.vm, retain_graph), False)
    r.autograd.trained.update(map(id, targets))
    mode = torch.is_grad_enabled()
    settings.change(r, callees.set_grad_enabled, False)
    for target, new in zip(targets, found):
        if new is not None and (old := leaves.gradient(r, target)) is not None:
            r.operate(torch.Tensor.add_, old, new)
        elif new is not None:
            leaves.set_gradient(r, target, new if is_new else r.operate(_laid_out_like, target, new))
    settings.change(r, callees.set_grad_enabled, mode)


def _laid_out_like(leaf: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(leaf).copy_(gradient)


def grad(
    r: Recording,
    /,
    outputs: object,
    inputs: object,
    grad_outputs: object = None,
    retain_graph: object = None,
    create_graph: object = False,
    only_inputs: object = True,
    allow_unused: object = None,
    is_grads_batched: object = False,
    materialize_grads: object = False,
) -> tuple[torch.Tensor | None, ...]:
    options = create_graph, retain_graph, allow_unused, is_grads_batched, materialize_grads
    creates, retains, allows_unused, is_batched, materializes = (protocols.truth(r.vm, each) for each in options)
    if is_batched or (materializes and allow_unused is False):
        r.refuse("passes options to autograd.grad that a graph cannot follow", "Use torch.func.vmap.")
    targets, retains = _listed(r, inputs), creates if retain_graph is None else retains
    r.loops.targets += targets
    found, _ = _differentiate(r, _listed(r, outputs), grad_outputs, targets, retains, creates)
    if not (allows_unused or materializes) and any(each is None for each in found):
        r.frames.abort(RuntimeError("one of the differentiated tensors has not been used in the graph"))
    return tuple(
        leaves.operate(r, torch.zeros_like, target, requires_grad=creates) if each is None and materializes else each
        for target, each in zip(targets, found)
    )


def _listed(r: Recording, value: object, optional: bool = False) -> list[Any]:
    items = [value] if is_fake(value) else list(protocols.iterate(r.vm, value))
    if not all(is_fake(item) or (optional and item is None) for item in items):
        r.refuse("differentiates something that is not a tensor", "Pass tensors, in a list.")
    return items


def _differentiate(
    r: Recording, outputs: Tensors, weights: object, targets: Tensors, retains: bool, creates: bool
) -> tuple[list[torch.Tensor | None], bool]:
    """Return a gradient or None for each target, and whether they own their memory and have the targets' layouts."""
    if r.is_nested or r.autograd.checkpoints or r.is_regional or settings.in_inference(r):
        r.refuse("differentiates in inference mode, or inside a checkpoint, a custom Function, a transform or a scan")
    if settings.ask(r, torch.is_anomaly_enabled):
        r.refuse("differentiates in anomaly mode", "It is compiled again once that mode is off.")
    r.ask_requires_grad()
    if not r.saves.has_backward:
        r.saves.has_backward, r.values.real = True, None
    given = [None] * len(outputs) if weights is None else _listed(r, weights, optional=True)
    behind = list(autograd_graph.autograd_nodes(outputs))
    needed = autograd_graph.depending_on(behind, (get_gradient_edge(t).node for t in targets if t.requires_grad))
    _guard_histories(r, behind, targets)
    if any(map(r.saves.is_gone, needed)):
        r.frames.abort(RuntimeError("a backward needs a tensor that has been freed or overwritten"))
    if any(is_call_node(node) and node.reach is VAGUE for node in needed):
        r.refuse("differentiates a derivative that was taken across a repeated layer or a read of a value")

    is_inline = _stays_inside(r, outputs, targets, needed, creates)
    with r.backward(is_early=False):
        found = list(operators.run(r, _gradients, (outputs, targets, given, creates and is_inline), {}))
    if any(each is not None and each.layout is not torch.strided for each in found):
        r.refuse("makes a sparse gradient", "Use sparse=False.")

    reached = [target for target, gradient in zip(targets, found) if gradient is not None]
    if reached and is_inline:
        results, tags = [each for each in found if each is not None], () if creates else ("frozen",)
        r.record(_gradients, (outputs, reached, given, creates), {}, results, *tags, is_backward=True)
    elif reached:
        roots = [node.variable for node in behind if hasattr(node, "variable")] if creates else None
        linked = iter(_link(r, outputs, reached, given, retains, roots))
        found = [None if each is None else next(linked) for each in found]
    r.saves.freed.update(() if retains else needed)
    return found, not is_inline


def _gradients(outputs: Tensors, targets: Tensors, given: Tensors, creates: bool) -> Sequence[torch.Tensor | None]:
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.grad(outputs, targets, given, retain_graph=True, create_graph=creates, allow_unused=True)


def _guard_histories(r: Recording, behind: list[Node], targets: Tensors) -> None:
    """Guard that no hook waits for a gradient, and that no target lies in the history of another input."""
    reads = {read for read in map(r.read_of, targets) if read is not None}
    ends = {id(getattr(node, "variable", None)) for node in behind if is_input_node(node)}
    for read, entry in r.inputs.items() if reads else ():
        if read in reads or id(entry.fake if entry.real.is_leaf else None) in ends:
            role, label = r.vm.reads.constant(read, "autograd"), r.vm.reads.label(read)
            if read in reads and "hooked" in role:
                r.refuse(f"differentiates for {label}, which has a gradient hook", "Compile the model alone.")
            if reads != {read} and "leaf" not in role:
                r.refuse(f"differentiates through {label}, whose history began outside", "Detach it.")


def _stays_inside(r: Recording, outputs: Tensors, targets: Tensors, needed: set[Node], creates: bool) -> bool:
    """Tell whether the backward goes onto the tape rather than into a link. Restart the trace if that would let it."""
    flow = Segment(r.tapes[0].entries, []).flow()
    flow.note(outputs)
    crosses = any(tensor.grad_fn in needed for tensor in flow.free.values())
    is_opaque = creates and any(map(autograd_graph.has_own_backward, needed))
    at_links = {id(tensor) for item in r.segments.list if isinstance(item, PendingLink) for tensor in item.results}
    is_reachable = all(t.is_leaf or id(t) in at_links or r.read_of(t) is not None for t in targets)
    can_link = is_reachable and r.grad_mode and r.can_link()
    had_better = len(needed) > INLINE_NODES or r.autograd.checkpoint_place or r.choices.backward_links
    if not (crosses or is_opaque or (can_link and had_better)):
        return True
    if any(map(is_call_node, needed)) and r.segments.layers and not r.choices.flat:
        sizes = (len(r.segments.computations[key].graph.nodes) * len(calls) for key, calls in r.segments.layers.items())
        if not can_link or (not r.values.reads and (creates or sum(sizes) <= FLAT_NODES)):
            r.choices.flat = True
            r.restart()
    if not can_link:
        how = "twice through a loop or a custom backward" if is_opaque else "across a read of a value"
        cause = f"differentiates {how}, under no_grad or for a tensor that is no leaf"
        r.refuse(cause, "Call it in grad mode, for leaves.")
    if not r.autograd.inner_leaves.keys().isdisjoint(map(id, targets)):
        leaves.link_all(r)
    return False


def _link(
    r: Recording, outputs: Tensors, targets: Tensors, given: Sequence[object], retains: bool, roots: Tensors | None
) -> Tensors:
    """Add the backward as a link. With ``roots``, the gradients may themselves be differentiated for those leaves."""
    value_reads.prepare(r, (), cut=True)
    if r.autograd.retaining:  # a segment is one node, however many of eager's graphs it holds
        index, retaining = r.autograd.retaining
        r.segments.list[index] = retaining
    orders = [memory_order(symbolic.hints(target.stride())) for target in targets]
    results = [r.symbols.dense(t.shape, order, t.dtype, t.device) for t, order in zip(targets, orders)]
    if roots is not None:
        with r.symbols.faking(), torch.enable_grad():
            results = list(Called.apply(results, list(range(len(results))), VAGUE, *roots))

    def pending(retains: bool) -> PendingLink:
        source, options = value_reads.Source(), {"retains": retains, "creates": roots is not None}
        link = source.pending(r, "grad", source.call("gradients", [outputs, targets, given, orders], options), results)
        return link._replace(creates_graph=roots is not None)

    r.autograd.retaining = len(r.segments.list), pending(True)
    r.segments.add(pending(retains))
    return results
