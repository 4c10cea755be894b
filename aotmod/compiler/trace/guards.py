"""Makes a plan's guards from what a trace read."""

from __future__ import annotations

import collections
import types
from typing import Any

import torch

from ...plan.model import Plan, TensorRead
from ...runtime.call.describe import describe
from ..graph import portable
from ..python.machine import Machine
from ..python.overlay import DictShadow
from .recording import Recording
from .shapes import late_names


def guarded_plan(r: Recording) -> Plan:
    shapes, names = r.shapes, r.shapes.names()
    grad_matters = r.grad_mode or r.asked_requires_grad
    ignored = ["threads", *["inference mode"] * (not r.state["grad mode"] and not r.tells_inference)]
    tensors = [
        TensorRead(
            read,
            portable.tensor_spec(entry.real, entry.size, entry.stride, names),
            type(entry.real) is torch.nn.Parameter,
            entry.requires_grad if grad_matters and not entry.promoted else None,
        )
        for read, entry in r.inputs.items()
        if type(read) is int
    ]
    return Plan(
        state={name: value for name, value in r.state.items() if name not in ignored},
        reads=r.m.reads.list,
        tensors=tensors,
        distinct=[],
        symbols={name: shapes.sources[symbol] for symbol, name in names.items() if symbol in shapes.sources},
        scalars=shapes.scalars.to_python(shapes.to_python)[0],
        conditions=[condition for condition in shapes.conditions() if not late_names(condition)],
        seen=shapes.seen,
        varying=sorted(shapes.varying),
        unrolled=shapes.unrolled(),
        objects=r.m.reads.objects,
    )


def distinct(m: Machine) -> list[list[int]]:
    """Objects that were different, and alike enough that the other guards would let them be the same."""
    groups: dict[Any, list[int]] = collections.defaultdict(list)
    hidden = []
    for read in sorted(m.reads.first.values()):
        value, entry = m.reads.values[read], m.reads.list[read]
        kind = type(value)
        if entry.step in ("vars", "state") or str(entry.arg) in ("__globals__", "__kwdefaults__", *m.host.own_fields):
            hidden.append(read)
        elif kind is types.CellType:
            groups[kind if any(name == "cell_contents" for _, name in m.overlay.slots) else read].append(read)
        elif entry.guard == "pin":
            groups[describe(value)].append(read)
        elif entry.guard != "tensor":
            groups[id(value.__code__) if kind is types.FunctionType else kind].append(read)
    return [group for group in (*groups.values(), *_overlapping(m, hidden)) if len(group) > 1]


def _overlapping(m: Machine, hidden: list[int]) -> list[list[int]]:
    """Whether two objects share a ``__dict__`` matters only where an entry is written in one and read in another."""
    shadows = [shadow for shadow in m.overlay.shadows.values() if type(shadow) is DictShadow]
    groups, unseen = set(), set(hidden)
    for written in (shadow for shadow in shadows if shadow.written):
        names = {step for step in written.keys if written.changes(step)}
        others = (s for s in shadows if s.copy is not None or written.refilled or not names.isdisjoint(s.keys))
        groups.add(
            tuple(sorted({s.read for s in others if s.read in unseen or written.read in unseen} | {written.read}))
        )
    return list(map(list, sorted(groups)))


def guard_addresses(m: Machine, recipes: Any) -> None:
    """An object's id matters only if it was kept, or looked up, or compared with something that was read."""
    kept, used = repr(recipes), repr([(read.arg, read.expect) for read in m.reads.list]) if m.addresses else ""
    for address, value in m.addresses.items():
        if (read := m.outside.read_of(value)) is not None and str(address) in kept + used:
            m.reads.constant(read, "id")
        elif str(address) in kept:
            m.refuse(f"keeps the id of a new {m.class_of(value).__name__}")
