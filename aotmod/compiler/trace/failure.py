"""How a trace ends early. Neither signal is an ``Exception``, so that a user's ``except`` lets it through."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...plan.errors import Fallback

MOVE_OUT = "A graph cannot repeat this. Move it out of forward, or compile the layers inside."
PASS_TENSORS = "Hold it as a tensor or a plain Python value, or compile the layers inside."
NO_BRANCHES = "A graph holds one branch only. Use torch.where, or compile the layers inside."
REGISTER = """Register it as an operator with a fake kernel, which gives the shapes of its results:
    @torch.library.custom_op("mylib::name", mutates_args=())
    def name(x: torch.Tensor) -> torch.Tensor: ...
    @name.register_fake
    def _(x): return torch.empty_like(x)"""


class Unsupported(BaseException):
    """``forward`` did something that can be neither checked nor replayed."""

    def __init__(self, fallback: Fallback) -> None:
        self.fallback = fallback


class Restart(BaseException):
    """The trace must begin again, with changed ``Choices``."""


@dataclass
class Choices:
    """What one attempt at a trace has learned for the next."""

    promote: bool  # trace the first argument as if it required grad, so that a stack's first layer is no exception
    symbolic_ints: bool = True
    symbolic_sizes: bool = True
    changing: bool = False  # some argument's size has changed
    slots: set[str] = field(default_factory=set)  # ints that seem to index a container
    static: set[str] = field(default_factory=set)  # ints that must stay out of the graph's inputs
    raw: set[int] = field(default_factory=set)  # ids of objects that must not get a stand-in
