"""What an operator's schema says: which arguments it updates, and which operator returns their new values instead."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from .fx import Operator, arguments_by_name

_OPTIONS = ("dtype", "layout", "device", "pin_memory")  # of a factory, whose `out=` form takes them from `out`


def is_torchs(op: Any) -> bool:
    return op.namespace in ("aten", "prims")


def is_composite(op: Any) -> bool:
    """Whether it has no kernel but calls of other operators."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    if not torch._C._dispatch_has_kernel(op.name()):
        return False
    return has_kernel("CompositeImplicitAutograd") and not (has_kernel("CPU") or has_kernel("CUDA"))


def has_ordered_effect(op: Any) -> bool:
    """Whether its author has told torch that it must run in order, whether or not its results are used."""
    holder = getattr(torch._library.simple_registry.singleton.find(op.name()), "effect", None)
    return getattr(holder, "effect", None) is not None


@functools.cache
def parameters(op: Any) -> list[str]:
    return [parameter.name for parameter in op._schema.arguments]


def is_list(op: Any, name: str) -> bool:
    return any(p.name == name and "List" in str(p.type) for p in op._schema.arguments)


@functools.cache
def out_parameters(op: Any) -> list[str]:
    return [parameter.name for parameter in op._schema.arguments if parameter.is_out]


def given_by_name(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments, without the defaults."""
    return dict(zip(parameters(op), args)) | kwargs


def positional_for(form: Any, op: Any, args: Sequence[Any]) -> list[Any]:
    """An operator's positional arguments, for its functional form, which may have another order or fewer defaults."""
    given = arguments_by_name(op, args, {})
    required = sum(not (p.kwarg_only or p.has_default_value()) for p in form._schema.arguments)
    return [given[name] for name in parameters(form)[: max(len(args), required)]]


@functools.cache
def returned_arguments(op: Any) -> list[str | None]:
    """For each result, the updated argument that it is, if it is one."""
    owners = {frozenset(p.alias_info.before_set): p.name for p in op._schema.arguments if p.alias_info}
    return [r.alias_info and owners[frozenset(r.alias_info.before_set)] for r in op._schema.returns]


def _signature(op: Any, without: Sequence[str]) -> dict[str, str]:
    return {p.name: str(p.type) for p in op._schema.arguments if p.name not in without}


@functools.cache
def functional_form(op: Operator) -> Operator:
    """Its results are the operator's new tensors, followed by the new values of what the operator updates."""
    name, outs = op.overloadpacket.__name__, out_parameters(op)
    stem = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packets = (getattr(getattr(torch.ops, op.namespace), each, None) for each in (stem, f"{stem}_functional"))
    forms = [getattr(packet, overload) for packet in packets if packet for overload in packet.overloads()]
    options = [option for option in _OPTIONS if outs and option not in parameters(op)]
    for without in ((), options):
        for form in forms:
            if not form._schema.is_mutable and _signature(form, without) == _signature(op, outs):
                return form
    raise NotImplementedError(f"{op} has no form that returns a new tensor")
