"""What autograd keeps on a tensor itself: ``grad``, ``requires_grad``, and whether it is a leaf."""

from __future__ import annotations

from typing import Any

import torch

from ..python import protocols
from ..python.course import MOVE_OUT
from ..python.following import InnerReads
from . import operators
from .pieces import Linked
from .recording import Recording


def field(r: Recording, tensor: torch.Tensor, name: str, *value: Any) -> Any:
    if name == "grad":
        return set_gradient(r, tensor, *value) if value else gradient(r, tensor)
    if name == "requires_grad" and value:
        return require(r, tensor, *value)
    if name not in ("is_leaf", "grad_fn") or value:
        return operators.field(r, tensor, name, *value)
    r.ask_requires_grad()
    if (read := r.m.outside.read_of(tensor)) is not None:
        r.m.outside.step(read, "slot", "is_leaf")
    if name == "grad_fn" and not tensor.is_leaf:
        r.refuse("works with the autograd graph itself", MOVE_OUT)
    return getattr(tensor, name)


def _read_of(r: Recording, tensor: torch.Tensor) -> int | None:
    if isinstance(r.m.reads, InnerReads):
        r.refuse("uses a tensor's .grad")  # so that it runs in place
    return r.m.outside.read_of(tensor)


def gradient(r: Recording, tensor: torch.Tensor) -> Any:
    read = _read_of(r, tensor)
    return r.gradients.get(id(tensor), (None, None))[1] if read is None else r.m.overlay.slot(read, "grad")


def set_gradient(r: Recording, tensor: torch.Tensor, value: Any) -> None:
    if value is not None:
        is_like = r.m.host.is_proxy(value) and (value.dtype, value.device) == (tensor.dtype, tensor.device)
        if not is_like or value is tensor or value.shape != tensor.shape:
            r.m.course.end(RuntimeError("assigns a .grad that does not fit its tensor"))
    if (read := _read_of(r, tensor)) is None:
        r.gradients[id(tensor)] = tensor, value
    else:
        r.m.overlay.store_slot(read, "grad", value)


def require(r: Recording, tensor: torch.Tensor, /, requires_grad: Any = True) -> torch.Tensor:
    """A leaf that only its own stretch uses stays inside the graph. For any other, a link sets the real flag."""
    r.ask_requires_grad()
    if (wanted := protocols.truth(r.m, requires_grad)) == tensor.requires_grad:
        return tensor
    is_local = any(made is tensor for entry in r.tapes[-1].entries for made in entry.results)
    is_inline = is_local and not (r.choices.leaf_links and r.can_link())
    if not (is_inline or r.can_link()) or r.tapes[1:] or isinstance(r.m.reads, InnerReads):
        where = "a custom Function, a transform, the step of a scan or a device block"
        r.refuse(f"changes requires_grad inside {where}", MOVE_OUT)
    if not is_inline:
        r.cut()
    operators.run(r, torch.Tensor.requires_grad_, (tensor, wanted), {})
    if is_inline:
        r.inner_leaves[id(tensor)] = tensor
        r.record(torch.Tensor.requires_grad_, (tensor, wanted), {}, tensor)
    else:
        r.pieces.add(Linked("require" if wanted else "freeze", [tensor], []))
    return tensor


def link_all(r: Recording) -> None:
    """A leaf is needed outside its stretch."""
    if r.choices.leaf_links:
        r.refuse("makes a leaf inside a device block, and uses it outside", MOVE_OUT)
    r.choices.leaf_links = True
    r.restart()


def operate(r: Recording, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Any operator. One that makes a tensor may be told to make it a leaf."""
    if kwargs.get("requires_grad") is not True:
        return operators.operate(r, function, *args, **kwargs)
    return require(r, operators.operate(r, function, *args, **kwargs | {"requires_grad": False}))
