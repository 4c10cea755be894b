"""Splits a typed joint graph into a forward and a backward. A minimum cut picks the tensors to save between them.

The backward may recompute pointwise operators, which fuse with it, and must recompute a ``torch.utils.checkpoint``.
"""

import collections
import dataclasses
import math
from collections.abc import Iterable, Sequence

from ...plan.ir import Argument, Computation, Graph, Node, TensorType
from ...runtime.run import graphs, opaque
from ...runtime.run.layout import is_dense, memory_order
from ...runtime.source import evaluate, names_in, number_symbols
from .copying import Copier

_MAKERS = "clone _to_copy scalar_tensor full full_like zeros zeros_like ones ones_like arange lift_fresh_copy".split()
_NEVER, _ALMOST_NEVER = math.inf, 2.0**50  # costs of saving a value
_Vertex = int | str  # of the flow network: a value is the edge from n to ~n, and the ends are "backward" and "forward"


def partition(computation: Computation) -> tuple[Graph, Graph]:
    """Return a forward that also gives the saved tensors, and a backward that takes them before the gradients."""
    joint, count = _Joint(computation), computation.output_count
    graph, first = computation.graph, len(computation.graph.hints)
    gradients = range(first + computation.input_count, first + len(graph.inputs))
    later = graphs.stemming_from(graph, gradients) | {i for i, node in joint.nodes.items() if "backward" in node.tags}
    later -= joint.numbers
    effects = {index for index, node in joint.nodes.items() if _has_effect(node)}
    results = list(graphs.references(*graph.outputs[:count]))
    wanted = [*graphs.references(*graph.outputs[count:]), *effects & later]
    backward = graphs.needed_for(joint.graph, wanted, known=joint.everything - later)
    saved = _Cut(joint, computation, results, backward & later).saved(backward - later)
    # A saved tensor that is also an output is saved as that output, so that autograd sees it being overwritten.
    same = {joint.laid_out(index): index for index in results}
    kept = [same.get(index, index) for index in saved]
    inputs = range(first, gradients.start)
    outputs = [*graph.outputs[:count], *(["ref", index] for index in kept)]
    forward = joint.extract(inputs, [*results, *kept, *effects - later], outputs, joint.everything)
    _separate(forward, count)
    return forward, joint.extract([*saved, *gradients], wanted, graph.outputs[count:], later)


def _has_effect(node: Node) -> bool:
    return node.operator in ("aten.copy_.default", opaque.EFFECT) or graphs.returns_nothing(node.operator)


class _Joint:
    def __init__(self, computation: Computation) -> None:
        graph = computation.graph
        self.first = len(graph.hints)
        self.types = list(map(graph.type_of, range(self.first + len(graph.inputs) + len(graph.nodes))))
        symbols = ["list", *(["ref", index] for index in range(self.first))]
        self.nodes = graphs.numbered(graph)
        for index in self.nodes:
            if isinstance(self.types[index], (int, str)):  # a size read from a tensor must not keep that tensor alive
                self.nodes[index] = Node("size", [self.types[index], symbols], {}, [])
        self.graph = dataclasses.replace(graph, nodes=list(self.nodes.values()))
        self.operands = {index: graphs.operands(node) for index, node in self.nodes.items()}
        self.numbers = set(range(self.first))
        for index, node in self.nodes.items():
            if (node.operator == "size" or ":" in node.operator) and self.numbers.issuperset(self.operands[index]):
                self.numbers.add(index)
        self.everything = set(range(len(self.types)))

    def laid_out(self, index: int) -> int:
        """Return the operand of a ``lay_out`` node, and any other value as it is."""
        return self.operands[index][0] if index in self.nodes and self.nodes[index].operator == "lay_out" else index

    def extract(self, inputs: Sequence[int], wanted: Iterable[int], outputs: list[Argument], own: set[int]) -> Graph:
        """Copy out a graph. Its ``own`` nodes keep their order; others go just before first use, to save memory."""
        left = graphs.needed_for(self.graph, wanted, set(inputs)).difference(inputs, range(self.first))
        chosen: list[int] = []
        for index in [*sorted(left & own), *sorted(left - own)]:
            pending, found = [index], []
            while pending:
                if (used := pending.pop()) in left:
                    left.remove(used)
                    found.append(used)
                    pending += self.operands[used]
            chosen += sorted(found)
        copier = Copier(self.graph, inputs)
        for index in chosen:
            copier.copy(index, self.nodes[index], self.types[index])
        return copier.finish(outputs)


def _root(nodes: dict[int, Node], index: int) -> int:
    """Return the value that owns this one's memory, which is itself unless it is a view."""
    while node := nodes.get(index):
        source = node.operand(0) if graphs.is_view(node.operator) or node.operator == "operator:getitem" else None
        if source is None or not (graphs.is_view(node.operator) or graphs.is_view(nodes[source].operator)):
            break
        index = source
    return index


def _separate(graph: Graph, count: int) -> None:
    """Clone the outputs that share memory with another tensor, since a caller may update them in place."""
    nodes, values = graphs.numbered(graph), list(graphs.references(*graph.outputs))
    taken = {_root(nodes, index) for index in values[count:] if index not in values[:count]}
    for position, index in enumerate(values[:count]):
        if (root := _root(nodes, index)) in taken or root not in nodes:
            kind = _cloned(graph.tensor_type(index), graph.hints)
            graph.outputs[position] = graph.add(Node("aten.clone.default", [["ref", index]], {}, []), kind)
        taken.add(root)


def _cloned(kind: TensorType, hints: Sequence[int]) -> TensorType:
    size, stride = graphs.layout_of(kind, number_symbols(hints))
    strides = list(kind.stride)
    order = [] if is_dense(size, stride) else memory_order(stride) or list(range(len(size)))
    for place, dim in enumerate(order):
        text = " * ".join(["1", *(f"({kind.size[inner]})" for inner in order[place + 1 :])])
        strides[dim] = text if names_in(text) else evaluate(text, {})
    return kind._replace(stride=strides, offset=0)


class _Cut:
    """Cuts the flow between what a backward needs and what it cannot recompute. Each value is an edge with a cost."""

    def __init__(self, joint: _Joint, computation: Computation, results: list[int], backward: set[int]) -> None:
        self._joint, self._hints = joint, number_symbols(joint.graph.hints)
        self._roots = {index: _root(joint.nodes, index) for index in joint.everything}
        self._outputs = {self._roots[index] for index in results}
        self._overwritten = {joint.first + index for index in (*computation.mutated, *computation.unsaved)}
        self._saved_by_eager: set[int] = set()
        self._unfused_forward, self._unfused_backward = set(self._outputs), set[int]()  # these must be in memory
        # Bytes, and what is made of them elementwise. Products dequantise a weight as they read it.
        self._from_bytes = {i for i, kind in enumerate(joint.types) if getattr(kind, "dtype", "").endswith("int8")}
        for index, node in joint.nodes.items():
            sources = {self._roots[used] for used in joint.operands[index]}
            if _is_elementwise(node) and not self._from_bytes.isdisjoint(sources):
                self._from_bytes.add(index)
            if index in backward:
                self._saved_by_eager |= sources
            if self._roots[index] == index and not _is_elementwise(node):
                (self._unfused_backward if index in backward else self._unfused_forward).update(sources, [index])

    def _is_recomputed(self, index: int) -> bool | None:
        """Return True if the backward must recompute the value, False if it cannot, and None if it may."""
        if not (node := self._joint.nodes.get(index)):
            return False
        if self._roots[index] != index or index in self._joint.numbers or node.operator == "constant":
            return True
        maker = self._joint.nodes[node.operand(0)] if node.operator == "operator:getitem" else node
        if graphs.is_random(maker.operator) or _has_effect(node):
            return False
        if "recompute" in node.tags:
            return True
        is_cheap = index not in self._unfused_backward or index in self._from_bytes or self._only_scales(index)
        return None if _is_elementwise(node) and is_cheap else False

    def _only_scales(self, index: int) -> bool:
        """Tell whether it multiplies by a broadcast factor, as a norm does. That is worth recomputing even unfused."""
        sizes = [getattr(self._joint.types[each], "size", None) for each in (index, *self._joint.operands[index])]
        return self._joint.nodes[index].operator == "aten.mul.Tensor" and sizes[1:].count(sizes[0]) == 1

    def _cost(self, index: int) -> float:
        kind = self._joint.types[index]
        if self._is_recomputed(index) or not isinstance(kind, TensorType):
            return _NEVER
        if not kind.is_plain or (index in self._outputs and index not in self._saved_by_eager):
            return _ALMOST_NEVER  # a caller may overwrite an output that eager does not need
        size = math.prod(evaluate(n, self._hints) for n in kind.size) * graphs.dtype_of(kind).itemsize + 64
        is_stored = index in self._unfused_forward or self._is_recomputed(index) is False
        return size * (8 if index in self._overwritten else 1 if is_stored else 2)

    def saved(self, wanted: set[int]) -> list[int]:
        """Return the cheapest cut that is nearest to the backward, from where the flow starts."""
        room: dict[_Vertex, dict[_Vertex, float]] = collections.defaultdict(dict)

        def edge(start: _Vertex, end: _Vertex, capacity: float) -> None:
            room[start][end] = capacity
            room[end].setdefault(start, 0)

        values, pending = set(wanted), sorted(wanted)
        for index in pending:
            edge("backward", index, _NEVER)
        while pending:
            index = pending.pop()
            edge(index, ~index, self._cost(index) if index >= self._joint.first else 0)
            if self._is_recomputed(index) is False:
                edge(~index, "forward", _NEVER)
                continue
            for used in self._joint.operands[index]:
                edge(~index, used, _NEVER)
                if used not in values:
                    pending.append(used)
                    values.add(used)
        for index in sorted(wanted):
            while _push(room, index):
                pass
        reached = _reach(room, "backward")
        return sorted(i for i in values if i in reached and ~i not in reached and i >= self._joint.first)


def _is_elementwise(node: Node) -> bool:
    if not node.operator.startswith("aten."):
        return False
    return node.operator.split(".")[1] in _MAKERS or graphs.is_pointwise(node.operator)


def _reach(room: dict[_Vertex, dict[_Vertex, float]], start: _Vertex) -> dict[_Vertex, _Vertex]:
    """Search breadth first along edges with room, until the forward is reached. Map each vertex to the one before."""
    before, pending = {start: start}, collections.deque([start])
    while pending and "forward" not in before:
        here = pending.popleft()
        for there, capacity in room[here].items():
            if capacity > 0 and there not in before and there != "backward":
                before[there] = here
                pending.append(there)
    return before


def _push(room: dict[_Vertex, dict[_Vertex, float]], start: int) -> bool:
    """Send flow along the shortest route that has room, and tell whether there was one."""
    before, route = _reach(room, start), []
    here: _Vertex = "forward"
    while here in before and here != start:
        route.append((before[here], here))
        here = before[here]
    amount = min((room[a][b] for a, b in route), default=0)
    if amount == _NEVER:
        raise NotImplementedError("its backward needs a value that cannot be saved")
    for a, b in route:
        room[a][b] -= amount
        room[b][a] += amount
    return bool(route)
