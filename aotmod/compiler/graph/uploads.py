"""Takes host arithmetic out of GPU computations, so that they only launch kernels and can be CUDA graphs.

Such arithmetic is on 0-d CPU tensors: a learning rate, or an optimizer's step count and its bias corrections. It
becomes a CPU segment of its own. Those segments run first, and what the GPU needs of them is uploaded at once.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ...plan.ir import Computation, Graph, Node, TensorSpec, TensorType, Type
from ...plan.plans import Link, Plan
from ...runtime.chain.bound_links import BoundLink, renumbered, with_results
from ...runtime.chain.links import ALIASES, LOOP
from ...runtime.run import graphs
from ...runtime.run.inductor_wrapper import ALIGNMENT
from . import half_precision
from .copying import Copier

Groups = dict[str, list[int]]  # by dtype, the host's values that are uploaded as one vector


class Split(NamedTuple):
    """Holds two computations. Each takes the symbols and its share of the inputs, and gives its share of the outputs.

    After those, ``host`` gives the ``vectors`` and ``device`` takes them.
    """

    host: Computation
    device: Computation
    host_inputs: list[int]
    host_outputs: list[int]
    vectors: list[TensorSpec]


def _devices(kind: Type) -> set[str]:
    if isinstance(kind, TensorType):
        return {kind.device}
    return set().union(*map(_devices, kind)) if isinstance(kind, list) else set()


def split(computation: Computation) -> Split | None:
    """Split off the host's work. Return None if there is none, or if it cannot simply be separated from the GPU's."""
    gpus = computation.accelerators()
    if len(gpus) != 1 or not gpus[0].startswith("cuda") or computation.stays_on_gpu() or computation.regions:
        return None
    graph = half_precision.widened(computation.graph)
    first, nodes, count = len(graph.hints), graphs.numbered(graph), computation.output_count
    inputs = range(first, first + len(graph.inputs))
    on_host = {index for index in (*inputs, *nodes) if _devices(graph.type_of(index)) == {"cpu"}}
    on_gpu = graphs.stemming_from(graph, (i for i in (*inputs, *nodes) if _devices(graph.type_of(i)) - {"cpu"}))
    on_host -= on_gpu
    moved = graphs.stemming_from(graph, on_host.intersection(inputs)) & on_host
    users = [index for index, node in nodes.items() if index not in moved and moved.intersection(graphs.operands(node))]
    crossing = list(dict.fromkeys(used for user in users for used in graphs.operands(nodes[user]) if used in moved))
    host_outputs = [place for place, output in enumerate(graph.outputs) if output and output[1] in on_host]
    updates = [index for index in sorted(moved - set(inputs)) if nodes[index].operator == "aten.copy_.default"]
    needed = graphs.needed_for(graph, [*crossing, *updates, *(graph.outputs[place][1] for place in host_outputs)])
    if not (
        needed
        and needed.isdisjoint(on_gpu)
        and all(_is_pure(nodes[index]) for index in needed | moved if index in nodes)
        and all(_devices(graph.type_of(i)) == set(gpus) and not graphs.is_users(nodes[i].operator) for i in users)
        and all(isinstance(kind := graph.type_of(i), TensorType) and not kind.size and kind.is_plain for i in crossing)
        and all(place < count and place not in computation.differentiable for place in host_outputs)
        and all(index - first < computation.input_count for index in moved.intersection(inputs))
        and not any(graph.outputs[count + i - first] for i in moved.intersection(inputs) if computation.differentiable)
    ):
        return None

    groups: Groups = {}
    for index in crossing:
        groups.setdefault(graph.tensor_type(index).dtype, []).append(index)
    for group in groups.values():  # so that each segment's share of an upload is aligned
        group += group[-1:] * (-len(group) % (ALIGNMENT // graphs.dtype_of(graph.tensor_type(group[0])).itemsize))
    vectors = [TensorSpec(dtype, gpus[0], [len(group)], [1]) for dtype, group in groups.items()]
    host_inputs = [index - first for index in inputs if index in moved]
    host = _host_graph(graph, host_inputs, needed, updates, host_outputs, groups)
    kept = [place for place in range(computation.input_count) if place not in host_inputs]
    outputs = [place for place in range(count) if place not in host_outputs]
    among = lambda places, chosen: [chosen.index(place) for place in places if place in chosen]
    device = dataclasses.replace(
        computation,
        graph=_device_graph(computation, graph, kept, vectors, moved, outputs, groups),
        differentiable=among(computation.differentiable, outputs),
        mutated=among(computation.mutated, kept),
        unsaved=among(computation.unsaved, kept),
        idle=among(computation.idle, kept),
    )
    return Split(
        Computation(host, mutated=among(computation.mutated, host_inputs)), device, host_inputs, host_outputs, vectors
    )


def _is_pure(node: Node) -> bool:
    name = node.operator
    return not (graphs.is_users(name) or graphs.is_random(name) or graphs.returns_nothing(name))


def _is_pure_on_host(computation: Computation) -> bool:
    return not computation.accelerators() and all(map(_is_pure, computation.graph.nodes))


def _host_graph(
    graph: Graph, inputs: list[int], needed: set[int], updates: list[int], outputs: list[int], groups: Groups
) -> Graph:
    """Build the host's graph. Its updates come last, since the vectors may hold the values from before them."""
    nodes, copier = graphs.numbered(graph), Copier(graph, [len(graph.hints) + place for place in inputs])
    for index in sorted(needed.intersection(nodes).difference(updates)):
        copier.copy(index, nodes[index]._replace(tags=[]), graph.type_of(index))
    vectors = []
    for dtype, group in groups.items():
        stack = Node("aten.stack.default", [["list", *(copier.refs[index] for index in group)]], {}, [])
        vectors.append(copier.graph.add(stack, TensorType(dtype, [len(group)], [1])))
    for index in updates:
        copier.copy(index, nodes[index]._replace(tags=[]), graph.type_of(index))
    host = copier.finish([graph.outputs[place] for place in outputs])
    return dataclasses.replace(host, outputs=host.outputs + vectors)


def _device_graph(
    computation: Computation,
    graph: Graph,
    kept: list[int],
    vectors: list[TensorSpec],
    moved: set[int],
    outputs: list[int],
    groups: Groups,
) -> Graph:
    first, count = len(graph.hints), computation.output_count
    gradients = range(first + computation.input_count, first + len(graph.inputs))
    copier = Copier(graph, [*(first + place for place in kept), *vectors, *gradients])
    for number, (vector, group) in enumerate(zip(vectors, groups.values()), first + len(kept)):
        for place, index in enumerate(dict.fromkeys(group)):
            element = Node("aten.select.int", [["ref", number], 0, place], {}, [])
            copier.refs[index] = copier.graph.add(element, TensorType(vector.dtype, [], [], place, True, vector.device))
    for index, node in graphs.numbered(graph).items():
        if index not in moved:
            copier.copy(index, node, graph.type_of(index))
    results = [graph.outputs[place] for place in outputs]
    if computation.differentiable:
        results += [*(graph.outputs[count + place] for place in kept), *[None] * len(vectors)]
    return copier.finish(results)


class _Rewriter:
    """Moves host segments to the front of each run of links that cannot fail a guard or wait for the GPU."""

    def __init__(self, plan: Plan, computations: dict[str, Computation], splits: dict[str, Split]) -> None:
        self._plan, self._computations, self._splits = plan, computations, splits
        self._names = itertools.count(-1, -1)  # for the new slots
        self._done: list[BoundLink] = []
        self._run: list[BoundLink] = []  # what waits for the next upload
        self._vectors: list[tuple[TensorSpec, int, int]] = []  # of that upload, with their host and GPU slots

    def links(self) -> list[Link]:
        inputs = self._plan.input_slots
        for link, results, _ in with_results(_as_links(self._plan, self._computations), len(inputs)):
            self._add(link, list(results))
        self._upload()
        return renumbered(self._done, inputs)

    def _add(self, link: Link, results: list[int]) -> None:
        computation = None if link.is_unbacked else self._computations.get(link.operation)
        if computation and (parts := self._splits.get(link.operation)):
            first = len(computation.graph.hints)
            symbols, (host_slots, slots) = link.slots[:first], _divided(link.slots[first:], parts.host_inputs)
            host_results, results = _divided(results, parts.host_outputs)
            vectors = [(spec, next(self._names), next(self._names)) for spec in parts.vectors]
            self._hoist(Link(self._key(parts.host), symbols + host_slots), host_results + [v[1] for v in vectors])
            self._vectors += vectors
            key = self._key(parts.device, self._plan.layers.get(link.operation))
            self._run.append(BoundLink(Link(key, [*symbols, *slots, *(v[2] for v in vectors)]), results))
        elif link.operation == "upload" or (computation and _is_pure_on_host(computation)):
            self._hoist(link, results)
        elif link.operation in (*ALIASES, "grad") or (computation and computation.stays_on_gpu()):
            self._run.append(BoundLink(link, results))
        else:
            self._upload()
            self._done.append(BoundLink(link, results))

    def _key(self, computation: Computation, layers: list[str] | None = None) -> str:
        self._computations.setdefault(key := computation.key(), computation)
        self._plan.layers.setdefault(key, layers or [])
        return key

    def _hoist(self, link: Link, results: list[int]) -> None:
        if any(slot in draft.results for draft in self._run for slot in link.slots):
            self._upload()
        self._done.append(BoundLink(link, results))

    def _upload(self) -> None:
        """Emit the upload, and then the links that have waited for it."""
        unpacked = []
        for dtype, device in dict.fromkeys((spec.dtype, spec.device) for spec, _, _ in self._vectors):
            specs, sent, received = zip(*(v for v in self._vectors if (v[0].dtype, v[0].device) == (dtype, device)))
            names, whole = ", ".join(f"v{index}" for index in range(len(sent))), next(self._names)
            source = f"{names}: [to_gpu([{names}], {torch.device(device).index:d})]"
            self._done.append(BoundLink(Link("upload", list(sent), source), [whole if sent[1:] else received[0]]))
            sizes = [spec.size[0] for spec in specs]
            if sent[1:]:
                unpacked.append(BoundLink(Link("unpack", [whole], f"v0: v0.split_with_sizes({sizes})"), list(received)))
        self._done += unpacked + self._run
        self._run, self._vectors = [], []


def _divided(items: list[int], places: list[int]) -> tuple[list[int], list[int]]:
    return [items[place] for place in places], [item for place, item in enumerate(items) if place not in places]


def _as_links(plan: Plan, computations: dict[str, Computation]) -> Iterator[Link]:
    yield from plan.links
    if not plan.links:
        given, count = len(plan.input_slots), computations[plan.build].output_count
        yield Link(plan.build, list(range(given)), results=count)
        yield Link("return", list(range(given, given + count)), results=0)


def take_out_host_work(plan: Plan, computations: dict[str, Computation]) -> None:
    """Move host arithmetic into segments of its own, changing both arguments in place."""
    splits = {key: parts for key, computation in computations.items() if (parts := split(computation))}
    # A backward may read what such a segment has saved, so no update on the host may be moved ahead of it.
    saves_on_host = any(c.differentiable and not c.stays_on_gpu() for k, c in computations.items() if k not in splits)
    if splits and not saves_on_host and all(link.operation != LOOP for link in plan.links):
        if not plan.links:  # the host's updates now come ahead of the GPU's work
            on_host = {len(plan.build_symbols) + place for place in splits[plan.build].host_inputs}
            plan.at_risk = sorted(on_host.intersection(plan.mutated_slots()))
        plan.links, plan.build = _Rewriter(plan, computations, splits).links(), ""
        used = {link.operation for link in plan.links}
        plan.layers = {key: layers for key, layers in plan.layers.items() if key in used}
