"""Holds what one attempt at a trace has learned for the next."""

import collections
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ....plan.ir import Computation
from ....plan.plans import Plan
from ....repeats import Kinds
from ...python.frames import Stop


class Restart(Stop):
    """The trace must begin again, with changed ``Choices``."""


@dataclass
class Traced:
    """Holds the plan for one call. A fallback plan has the guards under which tracing would fail again."""

    plan: Plan
    computations: dict[str, Computation] = field(default_factory=dict)  # by key
    error: Exception | None = None  # what ended the trace, if that may be the user's own mistake


@dataclass
class LayerGroup:
    """Holds the children of one repeated kind, and their plans for each state that they are called in."""

    modules: list[torch.nn.Module] = field(default_factory=list)
    plans: dict[object, list[Traced]] = field(default_factory=lambda: collections.defaultdict(list))
    is_inlined: bool = False  # regional tracing has failed for it


class Peel(NamedTuple):
    """Says how many of a loop's first and last steps are unrolled, around those that are rolled."""

    head: int = 0
    tail: int = 0


@dataclass
class Choices:
    promote: bool  # trace the first argument as if it required grad, so that a stack's first layer is no exception
    flat: bool  # make one graph, with every child inlined
    symbolic_ints: bool = True
    symbolic_sizes: bool = True
    given_texts: bool = True  # a string among the arguments has no guard until the code looks into it
    exact_unbacked: bool = False  # an unbacked size of 0 or 1 is guarded as a case of its own
    data_links: bool = False  # `.data` is taken by a link, since something is updated through it
    leaf_links: bool = False  # `requires_grad_` is a link, since a leaf is needed outside its segment
    backward_links: bool = False  # a backward is a link, since its forward spans several segments
    opened: set[object] = field(default_factory=set)  # composite operators that are traced as their components
    index_reads: bool = False  # a 0-d index is read, so that the result is a view
    hidden_views: bool = False  # autograd does not know the results of `unsafe_chunk` as views
    remembered: set[int] = field(default_factory=set)  # the ids of memoised functions that must really be called
    changing: bool = False  # some argument's size has changed
    index_paths: set[str] = field(default_factory=set)  # the paths of ints that seem to index a container
    static: set[str] = field(default_factory=set)  # the paths of ints that must stay out of the graph's inputs
    peels: dict[object, Peel | None] = field(default_factory=dict)  # by the line of a loop. None: it is unrolled.
    # By the line of a loop that reads values: the instructions that count its rounds. None: it is unrolled.
    counters: dict[object, set[object] | None] = field(default_factory=dict)
    effort: int = 0  # that unrolled loops have taken: see loops/pacing.py
    materialised: set[object] = field(default_factory=set)  # the lines whose ranges and rows cannot be lazy sequences
    kinds: Kinds = field(default_factory=Kinds)
    layers: dict[int, LayerGroup] = field(default_factory=dict)  # by the id of a module
