"""What a trace and a build leave behind. docs/artifacts.md specifies the file that holds them.

A size is an int, or a Python expression over the symbols ``s0``, ``s1``, ...
"""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

from .constants import decode, digest
from .errors import Fallback
from .paths import ARGS, Read, label

Size = int | str

GUARDING = ("expect", "compute")  # the links that may find a call to be on another path


@dataclass
class TensorSpec:
    dtype: str
    device: str
    size: list[Size]
    stride: list[Size]


@dataclass
class TensorRead:
    """The guard on a tensor. ``requires_grad`` is None where either will do."""

    read: int
    spec: TensorSpec
    parameter: bool
    requires_grad: bool | None


@dataclass
class Graph:
    """A portable FX graph. Values are numbered: symbols first, then ``inputs``, then ``nodes``.

    A node is ``[operator, args, kwargs, tags]``. An argument is ``["ref", n]``, ``["list", ...]``,
    ``["op", name]`` or a constant. ``hints`` holds a typical value for each symbol, and ``assumed`` what the trace
    took to hold of them, if that is known. ``counts`` are the sizes in it that depend on values, and may be 0 or 1.
    """

    hints: list[int]
    inputs: list[TensorSpec]
    nodes: list[list[Any]]
    outputs: list[Any]
    assumed: list[str] | None = None
    counts: list[str] = field(default_factory=list)

    def identity(self) -> Any:
        return [len(self.hints), [asdict(spec) for spec in self.inputs], self.nodes, self.outputs]

    def accelerators(self) -> set[str]:
        named = (value for node in self.nodes for value in (*node[1], *node[2].values()) if isinstance(value, list))
        devices = {value[1] for value in named if value[0] == "device"} | {spec.device for spec in self.inputs}
        return (devices | {node[1][1] for node in self.nodes if node[0] == "constant"}) - {"cpu"}

    @staticmethod
    def from_data(data: dict[str, Any]) -> Graph:
        return Graph(**{**data, "inputs": [TensorSpec(**spec) for spec in data["inputs"]]})


@dataclass
class Computation:
    """What is given to a backend. In training, ``graph`` also takes the gradients of the ``differentiable``
    outputs, and also returns one gradient, or None, for each other input."""

    graph: Graph
    differentiable: list[int] = field(default_factory=list)
    mutated: list[int] = field(default_factory=list)
    unsaved: list[int] = field(default_factory=list)  # inputs that eager lets a caller overwrite before backward
    random: bool = False
    regions: list[dict[str, list[Any]]] = field(default_factory=list)  # see compiler/trace/functions.py
    settings: list[Any] = field(default_factory=list)  # the global settings that its operators depend on
    steps: dict[str, Graph] = field(default_factory=dict)  # the bodies of loops

    @property
    def input_count(self) -> int:
        return len(self.graph.inputs) - len(self.differentiable)

    @property
    def output_count(self) -> int:
        return len(self.graph.outputs) - (self.input_count if self.differentiable else 0)

    def key(self) -> str:
        flags = self.differentiable, self.mutated, self.unsaved, self.regions, self.settings
        return digest(self.graph.identity(), flags, sorted(self.steps))

    def accelerators(self) -> list[str]:
        """The devices that it uses, other than the CPU."""
        return sorted({device for graph in (self.graph, *self.steps.values()) for device in graph.accelerators()})

    @staticmethod
    def from_data(data: dict[str, Any]) -> Computation:
        steps = {key: Graph.from_data(step) for key, step in data["steps"].items()}
        return Computation(**{**data, "graph": Graph.from_data(data["graph"]), "steps": steps})


@dataclass
class Program:
    """One lowered graph. Without ``source`` it runs as plain ATen calls."""

    graph: Graph
    guards: list[str] = field(default_factory=list)  # what the backend assumed about the symbols
    source: str = ""
    library: str = ""  # the name of its native code in Build.binaries
    constants: dict[str, Any] = field(default_factory=dict)
    custom: Any = None  # what a user's backend returned; never stored


@dataclass
class Verdict:
    """What came of checking a build against ATen."""

    outcome: Literal["unchecked", "agrees", "repaired", "replaced", "failed"] = "unchecked"
    detail: str = ""

    @property
    def on_aten(self) -> bool:
        """Whether the backend's kernels were given up. After ``failed`` they are worth another try."""
        return self.outcome in ("replaced", "failed")


@dataclass
class Build:
    """A computation and its programs: ``forward``, ``backward`` and one for the step of each loop.

    In training, ``forward`` returns the outputs and then the tensors that ``backward`` needs. ``backward`` takes
    the symbols, those tensors and the gradients of the outputs.
    """

    computation: Computation
    backend: str
    machine: dict[str, str]
    programs: dict[str, Program]
    binaries: dict[str, bytes] = field(default_factory=dict)
    verdict: Verdict = field(default_factory=Verdict)
    toolchain: dict[str, str] = field(default_factory=dict)  # what made its kernels, but is not needed to run them
    seconds: float = field(default=0, compare=False)  # that it took to make

    def guards(self) -> list[str]:
        programs = (self.programs[name] for name in ("forward", "backward") if name in self.programs)
        return list(dict.fromkeys(guard for program in programs for guard in program.guards))

    def to_data(self) -> dict[str, Any]:
        programs = {
            name: {**vars(program), "graph": asdict(program.graph), "custom": None}
            for name, program in self.programs.items()
        }
        return {
            **vars(self),
            "computation": asdict(self.computation),
            "programs": programs,
            "binaries": [*self.binaries],
            "verdict": vars(self.verdict),
        }

    @staticmethod
    def from_data(data: dict[str, Any], files: dict[str, bytes]) -> Build:
        programs = {
            name: Program(**{**program, "graph": Graph.from_data(program["graph"])})
            for name, program in data["programs"].items()
        }
        binaries = {name: files[name] for name in data["binaries"]}
        build = Build(Computation.from_data(data["computation"]), data["backend"], data["machine"], programs, binaries)
        build.verdict, build.toolchain = Verdict(**data.get("verdict", {})), data.get("toolchain", {})  # from version 2
        build.seconds = data.get("seconds", 0)
        return build


class Link(NamedTuple):
    """One call in a chain: of a computation, by its key, or of one of the few operations in runtime/run/links.py.

    The first slots hold the plan's build symbols, the next its inputs, and the rest each link's results in turn.
    """

    operation: str
    slots: list[int]
    source: str = ""  # for those that run Python: a name for each slot, a colon and an expression
    place: Any = None  # the file and line of the value that it reads
    late: bool = False  # it is a computation, and takes a symbol that an earlier link has given


class Part(NamedTuple):
    """A computation, and the build symbols that it takes. Those of a ``late`` one are known only as it is called."""

    key: str
    symbols: tuple[int, ...]
    late: bool = False


@dataclass
class Plan:
    """Where each input lives, what must hold, what to run, what to write back and how to rebuild the result.

    It runs one computation, ``build``, or else its ``links``. A plan with a ``fallback`` holds the guards under
    which tracing failed.
    """

    state: dict[str, Any]  # grad mode, autocast and the like
    reads: list[Read]
    tensors: list[TensorRead]
    distinct: list[list[int]]  # groups of reads that are all different objects
    symbols: dict[str, list[Any]]  # name -> [read, "size" | "stride" | "value", dimension]
    conditions: list[str]
    seen: dict[str, Any]  # the sizes and numbers of the traced call, by path
    varying: list[str] = field(default_factory=list)
    family: str = ""  # layers learn about changing sizes from those with the same parameter shapes
    build: str = ""
    build_symbols: list[str] = field(default_factory=list)
    inputs: list[Any] = field(default_factory=list)  # reads, or Python that makes a tensor of a scalar
    scalars: list[int | str] = field(default_factory=list)  # n0, n1, ...: each a read or an expression
    links: list[Link] = field(default_factory=list)
    layers: dict[str, list[str]] = field(default_factory=dict)  # by each key in the links: the children that it serves
    undone: list[int] = field(default_factory=list)  # slots of inputs that are updated before the last guard on a value
    irreversible: bool = False  # autograd follows one of those updates
    generators: list[str] = field(default_factory=list)  # that its links draw from: "torch", "random" or "numpy"
    copied: list[int] = field(default_factory=list)  # reads that are updated in place, with a gradient
    mutated: list[int] = field(default_factory=list)
    overlapping: bool = False
    made: list[list[Any]] = field(default_factory=list)  # the objects that forward creates
    effects: list[list[Any]] = field(default_factory=list)
    result: Any = None
    example: list[Any] | None = None  # a sole tensor result: its spec, and whether it requires grad
    unrolled: list[Any] | None = None  # the file, line and length of a loop over a size that changes
    fallback: Fallback | None = None
    objects: list[Any] = field(default_factory=list)

    def to_data(self) -> dict[str, Any]:
        reads = [list(vars(read).values()) for read in self.reads]
        return {**vars(self), "reads": reads, "tensors": [asdict(tensor) for tensor in self.tensors]}

    @staticmethod
    def from_data(data: dict[str, Any]) -> Plan:
        tensors = [TensorRead(**{**tensor, "spec": TensorSpec(**tensor["spec"])}) for tensor in data["tensors"]]
        reads, links = [Read(*read) for read in data["reads"]], [Link(*link) for link in data.get("links", ())]
        return Plan(**{**data, "reads": reads, "tensors": tensors, "links": links})

    def part_of(self, link: Link) -> Part | None:
        if link.operation != self.build and link.operation not in self.layers:
            return None
        if link.late:
            return Part(link.operation, (), late=True)
        return Part(link.operation, tuple(slot for slot in link.slots if slot < len(self.build_symbols)))

    def parts(self) -> list[Part]:
        links = self.links or [Link(self.build, list(range(len(self.build_symbols))))]
        return list(dict.fromkeys(filter(None, map(self.part_of, links))))

    def path(self) -> list[Link]:
        """Its links as far as the last guard on a value."""
        ends = [index + 1 for index, link in enumerate(self.links) if link.operation in GUARDING]
        return self.links[: max(ends, default=0)]

    def ignore_numbers_unlike(self, other: Plan) -> None:
        """A number that differs between two plans with one fallback is not its cause, unless by being zero."""
        theirs = {label(other.reads, i): (read.guard, read.expect) for i, read in enumerate(other.reads)}
        for index, read in enumerate(list(self.reads)):
            value, guard = decode(read.expect) if read.guard == "const" else None, (read.guard, read.expect)
            is_number = type(value) in (int, float) and (read.parent, read.step) != (ARGS, "len")
            if is_number and theirs.get(label(self.reads, index), guard) != guard:
                read.guard, read.expect = "", None
                self.reads.append(Read(index, "bool", None, "const", bool(value)))
