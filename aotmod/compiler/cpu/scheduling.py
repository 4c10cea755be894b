"""Lowers a typed graph for the CPU: to object code, and the schedule by which the driver runs it."""

import collections
from collections.abc import Container, Sequence
from typing import Any

from ...plan.builds import Instruction, Layout, Schedule
from ...plan.ir import Graph
from ...runtime.native.target import Target
from .algebra import Size, hint
from .bands import in_bands
from .fusion import fuse
from .llvm import control, objects
from .llvm.attention import emit_attention
from .llvm.loop_nests import emit_loop
from .llvm.matrices import emit_transpose
from .llvm.products import emit_product
from .llvm.table import Table
from .llvm.values import Value
from .llvm.winograd import emit_winograd
from .memory import MAX_SMALL, Block, MemoryPlan
from .primitives import Attention, Buffer, Call, Loop, Primitive, Product, Transpose, View, Winograd
from .translation import Translation

MAX_CACHED = 768 << 10  # bytes

_EMITTERS: Any = {
    Loop: emit_loop,
    Transpose: emit_transpose,
    Product: emit_product,
    Winograd: emit_winograd,
    Attention: emit_attention,
}


def lower(
    graph: Graph, target: Target, kept: Container[str] = (), shared: int = 0
) -> tuple[Schedule, bytes, list[str]]:
    """Return the schedule, the object code and the guards on the symbols. Operators in ``kept`` stay ATen calls.

    If the graph is the step of a loop, its last ``shared`` inputs are the same in every step.
    """
    translation = Translation(graph, target, kept, shared)
    outputs = [view.buffer for view in translation.outputs if view]
    fused = fuse(translation.primitives, set(outputs), target.vector_bytes // 4)
    if not shared:
        fused = in_bands(fused, set(outputs))
        _name_upcoming_weights(fused, translation.inputs)
    prologue = _hoisted(fused, translation.invariant, set(outputs))
    rest = [each for each in fused if each not in prologue]
    scheduler = _Scheduler(MemoryPlan([*prologue, *rest], translation.inputs, outputs, len(prologue)))
    token = control.target.set(target)
    try:
        scheduler.add(prologue, 0)
        once = len(scheduler.instructions)
        scheduler.add([*rest, None], len(prologue))
    finally:
        control.target.reset(token)
    binary, externals = objects.compile_program(scheduler.routines, target)
    schedule = Schedule(
        inputs=[scheduler.layout(buffer.whole()) for buffer in translation.inputs],
        constants=translation.constants,
        instructions=scheduler.instructions,
        outputs=[view and scheduler.layout(view) for view in translation.outputs],
        slots=len(scheduler.memory.slots),
        frame=scheduler.memory.frame,
        numbers=list(scheduler.numbers),
        work=_written(sum(map(_work, fused))),
        externals=externals,
        shared=shared,
        prologue=once,
    )
    return schedule, binary, list(dict.fromkeys(translation.guards))


def _name_upcoming_weights(primitives: Sequence[Primitive], inputs: Sequence[Buffer]) -> None:
    """Tell each product which weight is read next, unless all the inputs are likely to stay in the cache."""
    size = lambda buffer: buffer.extent * buffer.dtype.itemsize if isinstance(buffer.extent, int) else 0
    upcoming = None
    for each in reversed(primitives) if sum(map(size, inputs)) > MAX_CACHED else ():
        views = each.views if isinstance(each, (Winograd, Transpose)) else []
        if isinstance(each, Product):
            views = [each.a, each.b]
        own = max((v.buffer for v in views if v.buffer.origin == "input" and size(v.buffer)), key=size, default=None)
        if isinstance(each, Product) and not each.condition and (named := upcoming or own):
            each.upcoming = named.whole()
        upcoming = own or upcoming


def _hoisted(primitives: Sequence[Primitive], invariant: set[Buffer], outputs: set[Buffer]) -> list[Primitive]:
    """Return the primitives whose results are the same in every step of a loop."""
    writers = collections.Counter(buffer for each in primitives for buffer in each.writes)
    known, prologue = set(invariant), list[Primitive]()
    for each in primitives:
        is_own = all(b.origin == "temporary" and writers[b] == 1 and b not in outputs for b in each.writes)
        if invariant and is_own and not isinstance(each, Call) and known >= each.reads:
            prologue.append(each)
            known |= each.writes
    return prologue


def _written(size: Size) -> int | str:
    return size if isinstance(size, int) else str(size)


def _work(primitive: Primitive) -> Size:
    if isinstance(primitive, Loop):
        return primitive.work * (len(primitive.nodes) // 4 + 1)
    return 0 if isinstance(primitive, Call) else primitive.work


class _Scheduler:
    """Groups kernels into runs, with no return to the driver. A run ends at an ATen call, or to free much memory."""

    def __init__(self, memory: MemoryPlan) -> None:
        self.memory = memory
        self.instructions: list[Instruction] = []
        self.routines: list[control.Routine] = []
        self.numbers: dict[str, int] = {}
        self._run: list[Primitive] = []
        self._done: list[Block] = []

    def layout(self, view: View) -> Layout:
        buffer = view.buffer
        size, stride = (list(map(_written, numbers)) for numbers in (view.size, view.stride))
        is_given = buffer.origin != "temporary" and view == buffer.whole()
        form = "opaque" if buffer.is_opaque else "given" if is_given else "view"
        return Layout(self.memory.blocks[buffer].place, str(buffer.dtype), size, stride, _written(view.offset), form)

    def _wholes(self, blocks: Sequence[Block]) -> list[Layout]:
        return [self.layout(block.buffer.whole()) for block in blocks]

    def add(self, primitives: Sequence[Primitive | None], first: int) -> None:
        """Schedule primitives from position ``first`` of the memory plan. None stands for returning the outputs."""
        starting, ending = collections.defaultdict(list), collections.defaultdict(list)
        for block in self.memory.slots:
            starting[block.first if block.buffer.origin == "temporary" else None].append(block)
            ending[block.last].append(block)
        for position, primitive in enumerate(primitives, first):
            sizes = [block.size for block in self._done]
            is_much = not all(isinstance(size, int) for size in sizes) or sum(map(hint, sizes)) > 2 * MAX_SMALL
            if isinstance(primitive, Call) or (is_much and starting[position]):
                self._end_run()
            for block in starting[position]:
                donors = [block.donor] if block.donor else []
                self.instructions.append(Instruction("allocate", self._wholes(donors), self._wholes([block])))
            if isinstance(primitive, Call):
                operands, results = (list(map(self.layout, views)) for views in (primitive.operands, primitive.results))
                self.instructions.append(Instruction("call", operands, results, graph=primitive.graph))
            elif primitive:
                self._run.append(primitive)
            self._done += ending[position] if primitive else []
        self._end_run()

    def _end_run(self) -> None:
        if self._run:
            with control.defining("ptr %state", self.routines) as body:
                for primitive in self._run:
                    self._emit(primitive, Value("%state", "ptr", 0, body))
            self.instructions.append(Instruction("run", [], [], self.routines[-1].name))
        if self._done:
            self.instructions.append(Instruction("free", self._wholes(self._done), []))
        self._run, self._done = [], []

    def _emit(self, primitive: Primitive, state: Value) -> None:
        _EMITTERS[type(primitive)](primitive, Table(state, self.memory, self.numbers))
        if not isinstance(primitive, Loop) or primitive.can_fail:
            for _ in control.when(control.read(state + control.FAILED, "i64") > 0):
                control.leave()
