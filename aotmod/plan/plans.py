"""Defines the plan that a trace produces: its guards, the links that it runs, and its effects."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .constants import decode
from .errors import Fallback, Place
from .ir import Size, TensorSpec
from .paths import ARGS, Read, label
from .recipes import Effect, Leaf, Recipe

CLOCK = "clock"  # among a plan's generators, it says that a link gives what no dry run can foresee
GUARDING = ("expect", "compute")  # the link operations that guard a value read from a tensor


@dataclass
class TensorRead:
    """Guards a tensor. ``requires_grad`` is None where either will do."""

    read: int
    spec: TensorSpec
    parameter: bool
    requires_grad: bool | None
    wrapper: bool = False  # it is of a subclass, which another read guards, and no kernel gets it


class SymbolSource(NamedTuple):
    """Says where a call finds a symbol."""

    read: int
    attribute: str  # the "size" or "stride" of a tensor, or the "value" of an int
    dim: int | None = None

    def of(self, value: Any) -> Any:
        return value if self.attribute == "value" else getattr(value, self.attribute)(self.dim)


class Link(NamedTuple):
    """Describes one call in a chain: of a computation, by its key, or of an operation in runtime/chain/links.py.

    ``slots`` are its operands. The chain's slots hold the build symbols, then the inputs, then each link's results.
    """

    operation: str
    slots: list[int]
    source: str = ""  # if it runs Python: a name for each slot, a colon and an expression
    place: Place | None = None  # the user's line that read the value that it guards
    is_unbacked: bool = False  # it is a computation that takes an unbacked size from an earlier link
    results: int | None = None  # how many slots it fills, if the stored plan says so
    creates_graph: bool = False  # it calls torch.autograd.grad with create_graph=True


class CompiledSegment(NamedTuple):
    """Names a computation that a plan calls, and the build symbols that it passes, unless some are unbacked."""

    key: str
    symbols: tuple[int, ...]
    is_unbacked: bool = False


class ExampleResult(NamedTuple):
    spec: TensorSpec
    requires_grad: bool


class UnrolledLoop(NamedTuple):
    file: str
    line: int
    length: int


@dataclass
class Plan:
    """Says where each input lives, what must hold, what to run, what to write back and how to rebuild the result.

    It runs one computation, ``build``, or else its ``links``. A plan with a ``fallback`` runs eagerly, and has the
    guards under which its trace failed. store/encoding.py stores each field, and an older file gets its default.
    """

    state: dict[str, Any] = field(default_factory=dict)  # grad mode, autocast and the like
    reads: list[Read] = field(default_factory=list)
    tensors: list[TensorRead] = field(default_factory=list)
    distinct: list[list[int]] = field(default_factory=list)  # groups of reads that must find different objects
    symbols: dict[str, SymbolSource] = field(default_factory=dict)
    conditions: list[str] = field(default_factory=list)
    seen: dict[str, int | float] = field(default_factory=dict)  # the sizes and numbers of the traced call, by path
    varying: list[str] = field(default_factory=list)  # the paths of those that have changed between calls
    family: str = ""  # layers with the same parameter shapes share what is known about changing sizes
    build: str = ""
    build_symbols: list[str] = field(default_factory=list)
    inputs: list[int | str] = field(default_factory=list)  # reads, or Python that makes a tensor of a scalar
    scalars: list[Size] = field(default_factory=list)  # n0, n1, ...: each a read or an expression
    links: list[Link] = field(default_factory=list)
    layers: dict[str, list[str]] = field(default_factory=dict)  # by a computation's key: the children that it serves
    undone: list[int] = field(default_factory=list)  # slots of inputs that are updated before the last guard on a value
    irreversible: bool = False  # autograd records one of those updates
    at_risk: list[int] = field(default_factory=list)  # slots that are updated before the last link that can raise
    generators: list[str] = field(default_factory=list)  # its links' sources: "torch", "random", "numpy", a scalar
    copied: list[int] = field(default_factory=list)  # reads updated with a gradient: cloned, then copied back
    mutated: list[int] = field(default_factory=list)  # reads that the kernels or links update directly
    overlapping: bool = False  # an updated input shares memory with another; true only in a fallback plan
    made: list[Recipe] = field(default_factory=list)  # the objects that forward creates
    effects: list[Effect] = field(default_factory=list)
    result: Recipe = field(default_factory=lambda: Leaf("const", None))
    example: ExampleResult | None = None  # if the result is one tensor
    unrolled: UnrolledLoop | None = None  # a loop that was unrolled over a size that changes
    own_errors: list[str] = field(default_factory=list)  # internal errors that made the trace retry with less
    salt: str = ""  # set while its strings are concealed; see store/concealing.py
    fallback: Fallback | None = None
    objects: list[Any] = field(default_factory=list)  # the objects that no path leads to
    unversioned: list[int] = field(default_factory=list)  # those of `mutated` that only `.data` updates

    @property
    def input_slots(self) -> range:
        return range(len(self.build_symbols) + len(self.inputs))

    def mutated_slots(self) -> list[int]:
        return [slot for slot, read in enumerate(self.inputs, len(self.build_symbols)) if read in self.mutated]

    def linked_generators(self, inputs: Sequence[object]) -> list[Any]:
        """Return what its links draw from, besides torch's default generators. The user's own are among the inputs."""
        names = (name for name in self.generators if name not in ("torch", CLOCK))
        return [inputs[self.build_symbols.index(name)] if name in self.build_symbols else name for name in names]

    def all_links(self) -> list[Link]:
        """Return its links, or one link for its only computation."""
        return self.links or [Link(self.build, list(self.input_slots))]

    def guarded_links(self) -> list[Link]:
        """Return its links as far as the last guard on a value."""
        ends = [index + 1 for index, link in enumerate(self.links) if link.operation in GUARDING]
        return self.links[: max(ends, default=0)]

    def segment_of(self, link: Link) -> CompiledSegment | None:
        if link.operation != self.build and link.operation not in self.layers:
            return None
        if link.is_unbacked:
            return CompiledSegment(link.operation, (), is_unbacked=True)
        return CompiledSegment(link.operation, tuple(slot for slot in link.slots if slot < len(self.build_symbols)))

    def segments(self) -> list[CompiledSegment]:
        return list(dict.fromkeys(filter(None, map(self.segment_of, self.all_links()))))

    def replace_leaves(self, replace: Callable[[Leaf], Recipe]) -> None:
        self.made = [recipe.replaced(replace) for recipe in self.made]
        self.effects = [effect.replaced(replace) for effect in self.effects]
        self.result = self.result.replaced(replace)

    def ignore_numbers_unlike(self, other: "Plan") -> None:
        """Where two plans with one fallback guard different numbers, guard only whether the number is zero."""
        theirs = {label(other.reads, i): (read.guard, read.expect) for i, read in enumerate(other.reads)}
        for index, read in enumerate(list(self.reads)):
            value, guard = decode(read.expect) if read.guard == "const" else None, (read.guard, read.expect)
            is_number = type(value) in (int, float) and (read.parent, read.accessor) != (ARGS, "len")
            if is_number and theirs.get(label(self.reads, index), guard) != guard:
                read.guard, read.expect = "", None
                self.reads.append(Read(index, "bool", None, "const", bool(value)))
