"""A cut holds the state of a loop at the first read of a round. Two cuts tell whether that round can be repeated."""

import operator
import types
from collections.abc import Container
from typing import Any, NamedTuple

from ....runtime.torch_api import storage_id
from ...python.texts import Text
from ...torch_api import fakes, symbolic
from ...torch_api.fakes import is_fake
from ..state.autograd_graph import autograd_nodes
from ..state.recording import Recording
from ..state.scalars import Scalar
from ..state.segments import PendingLink, flow_of
from ..state.tape import Tensors, tensors_in
from ..state.unbacked import Unbacked
from .histories import History
from .liveness import dead_variables
from .loop_state import Snapshot

Pairs = list[tuple[Any, Any]]  # (old, new)


class Progress(NamedTuple):
    """Says how much the recording holds."""

    items: int
    scalars: int
    symbols: int
    assumed: int
    last_node: int  # of autograd's
    open: set[int]  # the ids of the tensors that the open segment has made

    @classmethod
    def of(cls, r: Recording) -> "Progress":
        scalars, made = r.shapes.scalars, {id(tensor) for entry in r.tapes[0].entries for tensor in entry.results}
        counts = map(len, (r.segments.list, scalars.unbacked, r.symbols.unbacked, scalars.assumed))
        return cls(*counts, fakes.latest_node_number(), made)  # type: ignore[call-arg, arg-type]


class Cut(Snapshot):
    """Walks the frames and ``others``. It drops the dead variables that hold only tensors, unless they are ``needed``.

    The interpreter's stack cannot be seen. Its tensors and scalars show when they are used, and its plain values are
    alike if the instructions since the loop's head have given the same ``answers``.
    """

    def __init__(
        self,
        r: Recording,
        start: Progress,
        frames: list[types.FrameType],
        others: object,
        needed: Container[str],
        answers: list[object],
    ) -> None:
        self.progress, self._start, self.answers = Progress.of(r), start, answers
        self._made = flow_of(r.segments.list[start.items :]).defined - start.open  # the ids of the loop's tensors
        self._scalars = {f"m{index}" for index in range(start.scalars, self.progress.scalars)}
        self.expired = self._scalars | {f"c{index}" for index in range(start.symbols, self.progress.symbols)}
        self._dropped: dict[str, Tensors] = {}
        variables: list[object] = []
        for frame in frames:
            for name, value in sorted(frame.f_locals.items(), key=operator.itemgetter(0)):
                if name in dead_variables(frame) and name not in needed and _is_only_tensors(value):
                    self._dropped.setdefault(name, []).extend(tensors_in(value))
                else:
                    variables += name, value
        super().__init__(r, [variables, others, list(r.overlay.said)])
        self.place = self.modes, [(frame.f_code, frame.f_lasti) for frame in frames]
        distinct = {id(obj): obj for obj in self.objects}.values()
        self.tensors, self.numbers = list(filter(is_fake, distinct)), list(filter(self._is_loops_scalar, distinct))
        self.lists = [(obj, list(obj)) for obj in distinct if type(obj) is list and r.read_of(obj) is None]

    def _is_loops_scalar(self, obj: object) -> bool:
        return type(obj) is Scalar and not obj.induction and obj.name in self._scalars

    def _look(self, obj: Any) -> tuple[object, list[Any]]:
        if self._is_loops_scalar(obj):
            return (Scalar, type(obj.value)), []
        if type(obj) is Text:
            return (Text, obj.maker, len(obj.args)), list(obj.args)
        if type(obj) is History:
            return id(obj), [obj.gathered, obj.length, obj.last]
        summary, held = super()._look(obj)
        if not is_fake(obj):
            return summary, held
        # Which gradients are None must not depend on the number of rounds, since a traced backward relies on it.
        sources = frozenset(filter(self._is_from_before, autograd_nodes([obj])))
        gradient = self._r.autograd.gradients.get(id(obj), (None, None))[1]
        return (summary, sources, obj.is_leaf, *map(symbolic.expression, obj.stride())), [*held, gradient]

    def _is_from_before(self, node: Any) -> bool:
        if hasattr(node, "variable"):
            return id(node.variable) not in self._made
        return fakes.node_number(node) <= self._start.last_node

    def missed(self) -> set[str]:
        """Return the dropped variables whose tensors have been used since, because they were on the stack."""
        unseen = flow_of(self._r.segments.list[self.progress.items :]).free.keys() - set(map(id, self.tensors))
        return {name for name, held in self._dropped.items() if unseen.intersection(map(id, held))}

    def is_repeatable(self, later: "Cut", carry: Pairs) -> bool:
        """Tell whether the round since gets nothing from the one before but its carry, and leaves only the next."""
        r, scalars, since = self._r, self._r.shapes.scalars, self.progress
        flow, olds = flow_of(items := r.segments.list[since.items :]), {id(old) for old, _ in carry}
        links = (item for item in items if isinstance(item, PendingLink))
        if any(link.is_foreign or (link.source and "torch" in r.values.generators) for link in links):
            return False  # a link draws, which an unfinished round could not undo, or makes an array
        if self.answers != later.answers or flow.free.keys() & self._made.difference(map(id, self.tensors)):
            return False
        if not olds <= self._made or not {id(new) for _, new in carry} <= flow.defined | olds:
            return False  # code outside the loop may hold it too
        formulas = [*scalars.assumed[since.assumed :], *list(scalars.unbacked.values())[since.scalars :]]
        within = Unbacked(r.shapes).within
        if any(within(r.shapes.written(formula)) & self.expired for formula in formulas if formula):
            return False
        return all(self._can_carry(later, old, new) for old, new in carry)

    def _can_carry(self, later: "Cut", old: Any, new: Any) -> bool:
        """Tell whether two tensors are views of one other, or each has its memory to itself."""
        start, other = (symbolic.expression(tensor.storage_offset()) for tensor in (old, new))
        if start != other and not getattr(start, "free_symbols", ()):  # a view of it would keep that offset
            return False
        inputs = [entry.fake for entry in self._r.inputs.values()]
        sharers = lambda cut, tensor: sum(storage_id(each) == storage_id(tensor) for each in (*cut.tensors, *inputs))
        return storage_id(old) == storage_id(new) or sharers(self, old) == sharers(later, new) == 1


def _is_only_tensors(value: Any) -> bool:
    return bool(value) and all(map(_is_only_tensors, value)) if type(value) in (list, tuple) else is_fake(value)
