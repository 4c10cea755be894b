"""Copies a trace's guards into its plan. Most are set earlier, in python/outside.py and state/shapes.py."""

import collections
import types

import torch

from ....plan.plans import Plan, TensorRead
from ....runtime.call.describe import describe
from ....runtime.source import names_in
from ...graph import portable
from ...python.interpreter import Interpreter
from ...python.overlay import DictShadow
from ..state.recording import Recording


def add_guards(r: Recording, plan: Plan) -> Plan:
    shapes, names, unbacked = r.shapes, r.shapes.names(), r.shapes.unbacked_names()
    grad_matters = r.grad_mode or r.asked_requires_grad
    inference_matters = r.settings.at_start["grad mode"] or r.settings.tells_inference
    ignored = ["threads"] if inference_matters else ["threads", "inference mode"]
    for read, entry in (r.inputs | r.subclasses.inputs).items():
        if type(read) is int:
            is_wrapper, is_parameter = read in r.subclasses.inputs, type(entry.real) is torch.nn.Parameter
            spec = portable.tensor_spec(entry.fake if is_wrapper else entry.real, entry.size, entry.stride, names)
            requires_grad = entry.requires_grad if grad_matters and not entry.promoted else None
            plan.tensors.append(TensorRead(read, spec, is_parameter, requires_grad, is_wrapper))
    plan.state = {name: value for name, value in r.settings.at_start.items() if name not in ignored}
    plan.reads, plan.objects = r.vm.reads.list, r.vm.reads.objects
    plan.symbols = {name: shapes.sources[symbol] for symbol, name in names.items() if symbol in shapes.sources}
    plan.scalars = [source if isinstance(source, int) else shapes.written(source) for source in shapes.scalars.sources]
    plan.conditions = [condition for condition in shapes.conditions() if unbacked.isdisjoint(names_in(condition))]
    plan.seen, plan.varying, plan.unrolled = shapes.seen, sorted(shapes.varying), shapes.unrolled()
    return plan


def distinct(vm: Interpreter) -> list[list[int]]:
    """Group the reads of different objects that are so alike that the other guards would let them be one object."""
    groups: dict[object, list[int]] = collections.defaultdict(list)
    hidden = []
    hidden_names = ("__globals__", "__kwdefaults__", *vm.host.own_fields)
    for read in sorted(vm.reads.first.values()):
        value, entry = vm.reads.values[read], vm.reads.list[read]
        kind = type(value)
        if entry.accessor in ("vars", "state") or str(entry.arg) in hidden_names:
            hidden.append(read)
        elif kind is types.CellType:
            groups[kind if any(name == "cell_contents" for _, name in vm.overlay.slots) else read].append(read)
        elif entry.guard == "pin":
            groups[describe(value)].append(read)
        elif entry.guard != "tensor":
            groups[id(value.__code__) if kind is types.FunctionType else kind].append(read)
    return [group for group in (*groups.values(), *_overlapping(vm, hidden)) if len(group) > 1]


def _overlapping(vm: Interpreter, hidden: list[int]) -> list[list[int]]:
    """Group the hidden dicts that must differ: an entry is written in one ``__dict__`` and read in another."""
    shadows = [shadow for shadow in vm.overlay.shadows.values() if type(shadow) is DictShadow]
    readers, copied = collections.defaultdict(list), [shadow for shadow in shadows if shadow.copy is not None]
    for shadow in shadows:
        for key in shadow.keys:
            readers[key].append(shadow)
    groups, unseen = set(), set(hidden)
    for written in (shadow for shadow in shadows if shadow.written):
        sharing = (shadow for key in written.keys if written.changes(key) for shadow in readers[key])
        others = shadows if written.refilled else (*copied, *sharing)
        reads = {s.read for s in others if s.read in unseen or written.read in unseen}
        groups.add(tuple(sorted(reads | {written.read})))
    return list(map(list, sorted(groups)))


def guard_addresses(vm: Interpreter, recipes: object) -> None:
    """Guard an object's ``id`` if it was kept, looked up, or compared with something that was read."""
    kept, used = repr(recipes), repr([(read.arg, read.expect) for read in vm.reads.list]) if vm.addresses else ""
    for address, value in vm.addresses.items():
        if (read := vm.outside.read_of(value)) is not None and str(address) in kept + used:
            vm.reads.constant(read, "id")
        elif str(address) in kept:
            vm.refuse(f"keeps the id of a new {vm.class_of(value).__name__}")
