"""What one attempt at a trace has learned for the next."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..python.course import Stop


class Restart(Stop):
    """The trace must begin again, with changed ``Choices``."""


@dataclass
class Choices:
    promote: bool  # trace the first argument as if it required grad, so that a stack's first layer is no exception
    symbolic_ints: bool = True
    symbolic_sizes: bool = True
    changing: bool = False  # some argument's size has changed
    slots: set[str] = field(default_factory=set)  # ints that seem to index a container
    static: set[str] = field(default_factory=set)  # ints that must stay out of the graph's inputs
