"""Holds the state of one attempt at a trace, which the handlers of torch's functions share."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import torch

from ....plan.errors import SCAN_REPAIR, Place
from ....plan.plans import Link
from ....runtime.chain.links import kernels_of, scalar
from ...python.following import InnerReads
from ...python.interpreter import Interpreter
from ...torch_api import fakes, fx
from . import overlaps
from .autograd_graph import Saves
from .choices import Choices, Restart
from .features import AliasState, AutogradState, Line, LoopState, SettingsState, SubclassState, ValueState
from .inputs import Input
from .scalars import Scalar, literal, value_of
from .segments import PendingLink, Segment, Segments
from .shapes import History, Shapes
from .tape import Entry, Replay, Tape, tensors_in

MAX_NODES = 2000  # in one graph
MAX_SEGMENTS = 20_000

T = TypeVar("T")

_ON_FAKES = {  # the links that run differently on fake tensors
    "data": lambda given: [given[0].detach()],
    "share": lambda given: [given[0]],  # it shares no memory, since eager refuses the result once either is updated
}

_UNBIND = torch.ops.aten.unbind.int
_SPLITS = (
    _UNBIND,
    torch.ops.aten.split.Tensor,
    torch.ops.aten.unsafe_split.Tensor,
    torch.ops.aten.split_with_sizes.default,
)


def _pieces(op: fx.Operator, tensor: torch.Tensor, *args: Any, dim: int = 0) -> int:
    """Return roughly how many results one of the ``_SPLITS`` has."""
    size, dim, *_ = (1, *args, dim) if op is _UNBIND else (*args, dim)
    if isinstance(size, (tuple, list)):
        return len(size)
    return value_of(tensor.shape[dim]) // max(value_of(size), 1) if -tensor.dim() <= dim < tensor.dim() else 0


class Recording:
    """Every handler of a torch function gets this as ``r``."""

    def __init__(
        self, vm: Interpreter, history: History, choices: Choices, state: dict[str, object], operate: Callable[..., Any]
    ) -> None:
        self.vm, self.frames, self.overlay, self.choices = vm, vm.frames, vm.overlay, choices
        self.refuse, self.read_of = vm.refuse, vm.outside.read_of
        self.operate = functools.partial(operate, self)  # traces one call of an operator: see subclasses.py
        self.grad_mode = bool(state["grad mode"]) and not state["inference mode"]
        self.is_regional = isinstance(vm.reads, InnerReads)  # it traces a repeated child on its own
        self.shapes = Shapes(vm, history, choices)
        self.symbols = self.shapes.symbols
        self.inputs: dict[Any, Input] = {}  # by read, or by the Python that makes a tensor of a scalar
        self.attributes: dict[int, tuple[torch.Tensor, dict[str, Any]]] = {}  # the `__dict__` of new tensors, by id
        self.hook_ids: dict[int, object] = {}  # by id: the objects that replace the numbers of new hooks
        self.tapes = [Tape()]  # the whole call's, then those of the functions and loop bodies that are running
        self.segments, self.saves = Segments(), Saves()
        self.autograd, self.aliases, self.values = AutogradState(), AliasState(), ValueState()
        self.loops, self.settings, self.subclasses = LoopState(), SettingsState(state), SubclassState()
        self.asked_requires_grad = False
        self.recomputing: list[int] = []  # the ids of the memoised functions that are being traced past their caches
        self.replay_places: list[Place] = []
        self.draws = 0  # how many of torch's random operators have run
        self.operators = self.nodes = 0  # how many have been traced, and how many of them the open segment has
        self._draws_marked = 0
        self._counting = fakes.Counting(self._count, self._note)

    @property
    def is_nested(self) -> bool:
        """Tell whether a custom Function, a transform or a loop body is being recorded, on a tape of its own."""
        return len(self.tapes) > 1

    def release(self) -> None:
        """Let go of the user's objects now. The recording itself lives on in reference cycles and in torch's caches."""
        self.inputs.clear()
        self.saves.clear()
        self.loops = LoopState()
        self.values.real, self.subclasses = None, SubclassState()
        self.vm.release()

    def restart(self) -> NoReturn:
        self.frames.abort(Restart())

    def demote(self) -> None:
        """Restart without ``Choices.promote``, since it matters whether the first argument really requires grad."""
        if any(entry.promoted for entry in self.inputs.values()):
            self.choices.promote = False
            self.restart()

    def ask_requires_grad(self) -> None:
        self.asked_requires_grad = True
        self.demote()

    def run(self, function: Callable[..., T], args: tuple[object, ...], kwargs: dict[str, object]) -> T:
        """Call a function under ``FakeTensorMode``, and count its operators."""
        with fakes.without_autocast_cache(), self.symbols.faking(), self._counting:
            return function(*args, **kwargs)

    @contextlib.contextmanager
    def backward(self, is_early: bool) -> Iterator[None]:
        """Mark a block that may run the user's custom backwards. ``is_early`` says that eager would run them later."""
        writes, self.autograd.in_backward, self.autograd.is_early = self.overlay.writes, True, is_early
        yield
        self.autograd.in_backward = self.autograd.is_early = False
        if self.overlay.writes != writes:
            self.refuse("has a side effect in a custom backward")

    def line(self) -> Line:
        frame = self.frames.frame()
        return frame and (frame.f_code, frame.f_lineno)

    def can_link(self) -> bool:
        """Tell whether a link may come next. A regionally traced child is one computation."""
        return not (self.is_nested or self.settings.devices or self.autograd.in_backward or self.is_regional)

    def record(
        self,
        function: Callable[..., object],
        args: Sequence[object],
        kwargs: dict[str, object],
        result: object,
        *tags: str,
        inner: Sequence[Tape] = (),
        opens: object = None,
        is_backward: bool = False,
    ) -> None:
        used, made = list(tensors_in((args, kwargs))), list(tensors_in(result))
        for tape in self.tapes[1:]:
            tape.note(used, made)
        entry = Entry(function, tuple(args), kwargs, made, frozenset(tags), self.frames.place(), inner, opens=opens)
        self.append(entry, is_backward)

    def append(self, entry: Entry, is_backward: bool = False) -> None:
        if self.grad_mode and not self.is_nested:
            is_barrier = bool(entry.inner) or self.draws != self._draws_marked
            used, self._draws_marked = list(Segment([entry], []).flow().free.values()), self.draws
            entry = entry._replace(marks=self.segments.marks(used, entry.results, is_barrier, is_backward))
        self.tapes[-1].entries.append(entry)

    def cut(self) -> None:
        """End the segment of tape, for a link to follow."""
        self.segments.cut(self.tapes[0], self.saves.freed_among)
        self.nodes = 0
        self.limit(0, len(self.segments.list))

    def link(self, operation: str, *operands: object) -> torch.Tensor:
        """Add a link for an operation of runtime/chain/links.py, and run it on fake tensors."""
        self.cut()
        [result] = self.run(_ON_FAKES.get(operation) or kernels_of(Link(operation, [])), (operands,), {})
        self.segments.add(PendingLink(operation, list(operands), [result]))
        return result

    def tensor_for(self, number: Scalar | float, dtype: torch.dtype) -> torch.Tensor:
        """Return the graph's input that holds a number."""
        if type(number) is Scalar and number.induction:
            return number.induction.iteration.tensor_for(number, dtype)
        source = f"scalar({number.name if isinstance(number, Scalar) else literal(number)}, {dtype})"
        return self.computed(source, scalar(value_of(number), dtype))

    def computed(self, source: str, real: torch.Tensor, *length: int | torch.SymInt) -> torch.Tensor:
        """Return the graph's input that each call makes by running ``source``."""
        if source not in self.inputs:
            entry = self.inputs[source] = Input(real, list(length), [1] * len(length), False, False)
            entry.fake = entry.new_fake(self.shapes)
        return self.inputs[source].fake

    def is_argument(self, source: object) -> bool:
        return type(source) is int and self.vm.reads.root(source) in ("args", "kwargs")

    @contextlib.contextmanager
    def nested_tape(self, inputs: Sequence[object] = ()) -> Iterator[Tape]:
        """Record the block on a tape of its own."""
        self.tapes.append(Tape())
        for tape in self.tapes[1:]:
            tape.note((), list(tensors_in(inputs)))
        try:
            with fakes.without_modes():
                yield self.tapes[-1]
        finally:
            self.tapes.pop()

    def replay(self, recorded: Sequence[object], tensors: Sequence[Any]) -> Replay:
        return Replay(self.replay_places).branch(recorded, tensors)

    def _note(self, op: fx.Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        overlaps.check(self.frames, op, args, kwargs)
        if op in _SPLITS and not self.autograd.in_backward:  # or it would first make a fake tensor of each piece
            self.limit(self.nodes + _pieces(op, *args, **kwargs))
        self.draws += fx.draws_numbers(op, args)
        if op in fakes.READERS:
            self.values.last_read = args[0]

    def _count(self, nodes: int) -> None:
        self.operators += nodes
        self.nodes += 0 if self.autograd.in_backward else nodes
        self.limit(self.nodes)

    def limit(self, nodes: int, links: int = 0) -> None:
        if links > MAX_SEGMENTS:
            self.refuse(f"calls its layers over {MAX_SEGMENTS // 2} times", SCAN_REPAIR, self.frames.last_loop)
        if nodes > MAX_NODES:
            repair = f"Split it into modules, or shorten the loop. {SCAN_REPAIR}"
            self.refuse(f"takes the graph past its limit of {MAX_NODES} operations", repair, self.frames.last_loop)
