"""Splits a call into segments, so that autograd's graph is eager's among the tensors that the caller can see.

A segment is one autograd node, so it may only hold operators that the same visible tensors lead back to. Then a
backward runs all of it or none, as in eager, and whatever uses a visible tensor has an edge to that very tensor. The
set of those tensors is the operator's *colour*, and is kept as the bits of an int.
"""

import collections
import functools
import itertools
import operator
import types
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch.autograd.graph import Node

from ....runtime.torch_api import storage_id, version
from ...torch_api import fakes
from ..autograd import leaves
from ..state.autograd_graph import autograd_nodes, following
from ..state.inputs import is_input_node
from ..state.recording import Recording
from ..state.segments import PendingLink, Segment, is_call_node
from ..state.tape import Entry, Tensors, tensors_in

_DETACH = "Detach the one that needs no gradient."


def separate(r: Recording, visible: Tensors) -> None:
    """Replace each segment that has several colours by one segment for each colour."""
    freed = r.saves.freed_among(visible := [*visible, *r.segments.kept])
    visible = [t for t in visible if t.grad_fn is not None and not is_input_node(t.grad_fn) and id(t) not in freed]
    if any(map(r.saves.is_gone, autograd_nodes(visible))):  # eager would raise, but a segment would save a copy
        r.refuse("needs for its backward a tensor that it has modified by an inplace operation", "Use a clone of it.")
    if len({tensor.grad_fn for tensor in visible}) < 2:
        return
    # A derivative that a link takes leads back through what it is the derivative of.
    links = (link for link in r.segments.links() if link.creates_graph)
    visible += (tensor for link in links for tensor in tensors_in(link.operands) if tensor.grad_fn is not None)
    colours = _Colours(r, _with_carries(r, visible))
    if colours.is_mixed(r.tapes[0].entries):
        r.cut()
    items = ([item] if isinstance(item, PendingLink) else colours.split(item) for item in r.segments.list)
    r.segments.list = list(itertools.chain.from_iterable(items))


def detach_unseen(r: Recording, visible: Tensors) -> None:
    """Detach each tensor between segments that no backward can reach, or it would add edges to its segment's node."""
    segments = [item for item in r.segments.list if isinstance(item, Segment)]
    backwards = [link.operands for link in r.segments.links() if link.operation == "grad"]
    reached = set(autograd_nodes(visible := _with_carries(r, [*visible, *r.segments.kept, *tensors_in(backwards)])))
    seen = set(map(storage_id, visible))
    for entry in (entry for segment in segments for entry in segment.entries):
        if not reached.isdisjoint(entry.marks.nodes):
            seen.update(entry.marks.updates, map(storage_id, entry.results))
    for segment in segments:
        taken = set(map(storage_id, segment.flow().free.values()))
        for entry in (entry for entry in segment.entries if entry.marks.nodes):
            for tensor in (t for t in entry.results if storage_id(t) not in seen and storage_id(t) not in taken):
                segment.freed.add(id(tensor))
                r.segments.births[id(tensor)] = r.segments.births[id(tensor)]._replace(requires_grad=False)


def _with_carries(r: Recording, visible: Tensors) -> Tensors:
    """Add the tensors that a backward reaches only because a loop makes more or fewer rounds than were traced."""
    while r.segments.carries:
        reached = set(autograd_nodes(visible))
        ends = (end for pair in r.segments.carries if any(t.grad_fn in reached for t in pair) for end in pair)
        if not (more := [end for end in ends if end.grad_fn is not None and end.grad_fn not in reached]):
            break
        visible = [*visible, *more]
    return visible


class _Colours:
    def __init__(self, r: Recording, visible: Tensors) -> None:
        self.r = r
        self._nodes = sorted(autograd_nodes(visible), key=lambda n: (is_input_node(n), -fakes.node_number(n)))
        self._bits = {node: 1 << bit for bit, node in enumerate(dict.fromkeys(t.grad_fn for t in visible))}
        self._unseen = 1 << len(self._bits)  # the colour of an update that no backward reaches: it would add edges
        self._colours = self._spread()
        given = {storage_id(entry.fake) for entry in r.inputs.values() if not version(entry.fake)}
        for view in (tensor for tensor in visible if storage_id(tensor) in given):  # it is made outside any segment
            behind = self._bits.keys() & autograd_nodes([view])
            if behind == {view.grad_fn} and self._colours[view.grad_fn] == self._bits[view.grad_fn]:
                del self._bits[view.grad_fn]
        for group in self._interchangeable():
            self._bits |= dict.fromkeys(group, self._bits[group[0]])
        self._colours = self._spread()

    def _spread(self) -> dict[Node | None, int]:
        colours = collections.defaultdict(int, self._bits)
        for node in self._nodes:
            for earlier in following(node):
                colours[earlier] |= colours[node]
        return colours

    def _interchangeable(self) -> Iterator[list[Node | None]]:
        """Yield groups of visible nodes that lead to the same inputs, and among which eager allows one backward."""
        ends = [self._colours[n] & ~self._bits.get(n, 0) for n in self._nodes if n in self._bits or is_input_node(n)]
        ends, groups = list(set(ends)), collections.defaultdict(list)
        for node, bit in self._bits.items():
            groups[tuple(bool(colour & bit) for colour in ends)].append(node)
        keeping = {self._colours[node] for node in self._nodes if is_call_node(node) or self.r.saves.keeps(node)}
        for group in (group for group in groups.values() if group[1:]):
            together = _union(map(self._bits.__getitem__, group))
            if any(colour & together == together for colour in keeping):
                yield group

    def _of(self, entry: Entry) -> int:
        colour = _union(self._colours[node] for node in entry.marks.nodes)
        is_tracked_update = entry.marks.nodes and any(entry.marks.updates.values()) and not entry.marks.is_backward
        return colour or (self._unseen if is_tracked_update else 0)

    def is_mixed(self, entries: list[Entry]) -> bool:
        """Tell whether the entries must be split. Restart the trace if they cannot be split as they are."""
        r = self.r
        for entry in entries:
            self._look_inside(entry)
        if len(set(filter(None, map(self._of, entries)))) < 2:
            return False
        has_backward = any(entry.marks.is_backward for entry in entries)
        if not (has_backward or r.autograd.inner_leaves):
            return True
        # A backward in the same graph as its forward is much faster. It stays so unless a gradient would differ.
        if not self._feeds([node for entry in entries for node in entry.marks.nodes]):
            return False
        if has_backward and r.choices.backward_links:
            r.refuse("returns or stores a tensor beside a result of it, where it also differentiates", _DETACH)
        if not has_backward:
            leaves.link_all(r)
        r.choices.backward_links = True
        r.restart()

    def _look_inside(self, entry: Entry) -> None:
        """Restart, to trace a composite operator as its components, if its results have different colours."""
        if len(set(filter(None, map(self._colours.__getitem__, entry.marks.nodes)))) < 2 or entry.marks.is_backward:
            return
        if entry.opens and (type(entry.opens) is types.FunctionType or entry.opens is torch.lstm_cell):
            self.r.choices.opened.add(entry.opens)
            self.r.restart()
        if self._feeds(entry.marks.nodes):
            self.r.refuse("returns or stores a tensor beside a result of it, both from one call", _DETACH, entry.place)

    def _feeds(self, nodes: Sequence[Node]) -> bool:
        """Tell whether one of the nodes is a visible tensor's, and another leads back to it."""
        visible = self._bits.keys() & nodes
        first, seen = min(map(fakes.node_number, visible), default=0), set[Node]()
        pending = [node for node in nodes if self._colours[node]] if visible else []
        while pending:
            more = {node for node in following(pending.pop()) if fakes.node_number(node) >= first} - seen
            seen |= more
            pending += more
        return not seen.isdisjoint(visible)

    def split(self, segment: Segment) -> list[Segment]:
        if not self.is_mixed(segment.entries):
            return [segment]
        groups, current, targets = [list[Entry]()], 0, self._targets(segment.entries)
        stays = lambda entry: entry.marks.is_barrier or id(entry) in targets
        for is_barrier, run in itertools.groupby(segment.entries, stays):
            for entry in run if is_barrier else self._by_colour(list(run), current):
                if (colour := targets.get(id(entry)) or self._of(entry)) and current and colour != current:
                    groups.append([])
                groups[-1].append(entry)
                current = colour or current
        return list(self._segments(segment, groups))

    def _targets(self, entries: list[Entry]) -> dict[int, int]:
        """Map the id of each colourless entry that makes a view for an update to that update's colour.

        The two stay together, since a segment cannot take both a view that it updates and the view's base.
        """
        wanted, found = dict[int, int](), dict[int, int]()
        for entry in reversed(entries):
            if colour := self._of(entry):
                operands = tensors_in((entry.args, entry.kwargs)) if entry.marks.updates else ()
                wanted |= {id(t): colour for t in operands if storage_id(t) in entry.marks.updates}
            elif views := [t for t in entry.results if id(t) in wanted and fakes.base_of(t) is not None]:
                found[id(entry)] = wanted[id(views[0])]
                wanted |= dict.fromkeys(map(id, tensors_in(entry.args)), found[id(entry)])
        return found

    def _by_colour(self, entries: list[Entry], current: int) -> Iterable[Entry]:
        """Order the entries so that the colour seldom changes. Each still follows those whose results it takes."""
        makers = {id(t): index for index, entry in reversed(list(enumerate(entries))) for t in entry.results}
        colours, done = list(map(self._of, entries)), dict[int, Entry]()
        rank = lambda index: (colours[index] != current, -colours[index].bit_count(), colours[index])
        for index in sorted(range(len(entries)), key=rank):
            needed, pending = set[int](), [index]
            while pending:
                if (last := pending.pop()) not in done and last not in needed:
                    needed.add(last)
                    operands = tensors_in((entries[last].args, entries[last].kwargs))
                    pending += (maker for tensor in operands if (maker := makers.get(id(tensor), last)) < last)
            done |= {each: entries[each] for each in sorted(needed)}
        return done.values()

    def _segments(self, whole: Segment, groups: list[list[Entry]]) -> Iterator[Segment]:
        settings, births = {entry.setting: entry for entry in whole.settings}, self.r.segments.births
        known = set(whole.flow().free)
        for group in groups:
            segment, updates = Segment(group, list(settings.values()), freed=whole.freed), dict[int, bool]()
            settings |= {entry.setting: entry for entry in group if entry.is_setting}
            for storage, is_tracked in (update for entry in group for update in entry.marks.updates.items()):
                updates[storage] = updates.get(storage, False) or is_tracked
            taken = set(map(storage_id, segment.flow().free.values()))
            segment.updated = {storage: is_tracked for storage, is_tracked in updates.items() if storage in taken}
            made = {id(t): (t, birth) for entry in group for t, birth in zip(entry.results, entry.marks.births)}
            for key, (tensor, birth) in (item for item in made.items() if item[0] not in known):
                is_tracked = birth.requires_grad or updates.get(storage_id(tensor), False)
                births[key] = birth._replace(requires_grad=births[key].requires_grad and is_tracked)
            known.update(made)
            yield segment


def _union(colours: Iterable[int]) -> int:
    return functools.reduce(operator.or_, colours, 0)
