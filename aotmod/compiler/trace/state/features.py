"""Holds what each feature of the tracer keeps during one attempt. Each class names the code that may change it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

import torch

from ....plan.errors import Place
from ....plan.ir import Graph, Region
from ....runtime.run.randomness import States
from .inputs import Input
from .segments import PendingLink
from .tape import Replay, Setter

Line = tuple[CodeType, int] | None  # a loop is known by the line that starts it, and a `while` by minus its offset


@dataclass
class AutogradState:
    """Holds the state of trace/autograd. Tensors are keyed by their ids."""

    gradients: dict[int, tuple[torch.Tensor, Any]] = field(default_factory=dict)  # the `.grad` of new tensors
    inner_leaves: dict[int, torch.Tensor] = field(default_factory=dict)  # leaves only within their own graph
    trained: set[int] = field(default_factory=set)  # the leaves that a backward has given gradients to
    forwards: int = 0  # how many custom Functions are in their forward
    in_backward: bool = False
    is_early: bool = False  # that backward runs earlier than eager would run it
    regions: list[Region] = field(default_factory=list)  # of the custom Functions in the graph that is being captured
    checkpoints: int = 0  # how many are running
    checkpoint_place: Place | None = None
    retaining: tuple[int, PendingLink] | None = None  # the last backward link's index, and its retain_graph=True form


class FalseView(NamedTuple):
    """Records ``base[t]`` with a 0-d ``t``, which is a view in eager and a copy in a graph."""

    base: torch.Tensor
    copy: torch.Tensor
    versions: tuple[int, int]
    place: Place


class DataUpdates(NamedTuple):
    """Counts the updates of one storage through ``.data``, which eager's version counter does not."""

    number: int
    place: Place


class Rebinding(NamedTuple):
    """Records an assignment to an input's ``.data``, and how much the recording held by then."""

    tensor: torch.Tensor
    items: int  # segments and links
    entries: list[Any]  # the open segment's
    length: int  # of those entries
    place: Place


@dataclass
class AliasState:
    """Holds the state of trace/ops: the aliases that autograd's version counters do not follow, by storage."""

    data: dict[int, torch.Tensor] = field(default_factory=dict)  # what `.data` has returned, by id
    linked_data: dict[int, torch.Tensor] = field(default_factory=dict)  # the latest that a link has, by storage
    through_data: dict[int, DataUpdates] = field(default_factory=dict)
    updated_data: set[int] = field(default_factory=set)  # those of them that a segment of its own updates
    rebound: list[Rebinding] = field(default_factory=list)
    false_views: list[FalseView] = field(default_factory=list)
    has_unsafe_split: bool = False
    hidden_views: set[int] = field(default_factory=set)  # from `unsafe_chunk` and its like


@dataclass
class RealTensors:
    """Says how far the call has been replayed on real tensors."""

    replay: Replay
    random: States
    done: int = 0  # segments and links
    bound: set[int | str] = field(default_factory=set)  # the inputs that it has
    shared: set[int | str] = field(default_factory=set)  # those of them that it has not copied
    error: Exception | None = None  # what an operator has raised for their values


class BorrowedArray(NamedTuple):
    """Records a tensor that shares its memory with an array that was made in the call."""

    tensor: torch.Tensor
    version: int
    place: Place
    array: Any = None  # or its example, if the tensor was made from it
    contents: bytes | None = None  # if the graph has them as a constant


@dataclass
class ValueState:
    """Holds the state of trace/data_dependent and trace/foreign."""

    real: RealTensors | None = None
    reads: int = 0
    generators: States = field(default_factory=dict)  # those that links draw from, as they are after the draws
    foreign: dict[Any, Any] = field(default_factory=dict)  # the operands for arrays and generators, by read
    borrowed: list[BorrowedArray] = field(default_factory=list)
    last_read: torch.Tensor | None = None  # the tensor whose value an operator last asked for


@dataclass
class LoopState:
    """Holds the state of trace/loops. Tensors and lists are keyed by their ids."""

    iteration: Any = None  # the Iteration that is being traced
    in_scan: bool = False
    rolled: list[Line] = field(default_factory=list)
    collected: list[Any] | None = None  # the list that a comprehension has last appended to
    offered: object = None  # the iterator that may roll the latest comprehension or generator expression
    drained: object = None  # the frame of a generator expression whose items only go into a list
    watches: list[Any] = field(default_factory=list)  # the Watch of each running loop that may end by a value
    repeated: list[Line] = field(default_factory=list)  # those that have been rolled, or have counters
    bodies: list[dict[str, Graph]] = field(default_factory=list)  # the graphs of each loop operator
    lists: dict[int, Any] = field(default_factory=dict)  # the StackedList of each list that a loop adds to
    stale: dict[int, tuple[torch.Tensor, Line]] = field(default_factory=dict)  # made inside an iteration
    rows: dict[int, tuple[torch.Tensor, Line]] = field(default_factory=dict)  # copies that stand for a list's items
    picked: list[tuple[torch.Tensor, int, Line]] = field(default_factory=list)  # a list's rows, with their indices
    targets: list[torch.Tensor] = field(default_factory=list)  # whose gradients `autograd.grad` has been asked for
    finals: dict[int, tuple[torch.Tensor, Line]] = field(default_factory=dict)  # carries that results may stem from
    copies: list[tuple[torch.Tensor, int, Line]] = field(default_factory=list)  # aliases in eager, with their versions


class Wrapper(NamedTuple):
    """Marks a fake tensor as standing for a tensor subclass that holds its values in other tensors."""

    fake: torch.Tensor
    cls: type
    offset: int | torch.SymInt
    slots: dict[str, object]  # the values of its `__slots__`, if the trace has made it


class Blame(NamedTuple):
    """Says that a failure came from within a wrapper's own code, and which line used the wrapper."""

    failure: BaseException
    wrapper: str
    repair: str
    place: Place


@dataclass
class SubclassState:
    """Holds the state of trace/subclasses.py."""

    wrappers: dict[int, Wrapper] = field(default_factory=dict)  # by the id of the fake tensor
    inputs: dict[int, Input] = field(default_factory=dict)  # the wrappers from outside, by read
    disabled: int = 0  # how many blocks have turned `__torch_function__` off
    bases: dict[int, torch.Tensor] = field(default_factory=dict)  # by a view's id: whose version counter it shares
    saved: dict[int, torch.Tensor] = field(default_factory=dict)  # the bases that a backward will read, by id
    updated: dict[int, torch.Tensor] = field(default_factory=dict)  # the bases that are updated in place, by id
    blame: Blame | None = None

    def bases_among(self, values: Iterable[object]) -> dict[int, torch.Tensor]:
        found = (self.bases.get(id(each), self.wrappers[id(each)].fake) for each in values if id(each) in self.wrappers)
        return {id(base): base for base in found}


@dataclass
class SettingsState:
    """Holds the state of settings.py. ``changed`` maps a getter and its arguments to the setter and old value."""

    at_start: dict[str, Any]
    changed: dict[tuple[Any, ...], tuple[Callable[..., object], object]] = field(default_factory=dict)
    inference_blocks: list[bool] = field(default_factory=list)  # for each that is open, the grad mode around it
    devices: list[torch.device] = field(default_factory=list)  # of the `with torch.device(...)` blocks that are open
    tells_inference: bool = False  # the code may behave differently in inference mode and under no_grad

    @property
    def in_inference(self) -> bool:
        return self.at_start["inference mode"] or bool(self.inference_blocks)

    def note(self, change: Setter, key: tuple[object, ...]) -> None:
        self.changed.setdefault((change.getter, *key), (change.setter, change.getter(*key)))
