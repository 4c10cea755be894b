"""Traces ``Tensor.data``: an alias that shares no version counter with its tensor, and assignments to it."""

from typing import Any

import torch

from ....runtime import torch_api as runtime_api
from ...torch_api import fakes, symbolic
from ...torch_api.fakes import is_fake
from ..state.features import DataUpdates, Rebinding
from ..state.recording import Recording
from ..state.segments import PendingLink, Segment
from ..state.tape import Tensors, tensors_in

_REFUSAL = "assigns to a tensor's .data", "Use copy_ under torch.no_grad()."


def alias_of(r: Recording, tensor: torch.Tensor) -> torch.Tensor:
    alias = _linked_data(r, tensor) if r.choices.data_links and r.can_link() else r.operate(torch.detach, tensor)
    return r.aliases.data.setdefault(id(alias), alias)


def assign(r: Recording, tensor: torch.Tensor, value: Any) -> None:
    if is_fake(value) and _geometry(value) == _geometry(tensor):  # as after `p.data -= step`
        if any(each.tensor is tensor for each in r.aliases.rebound):  # its fake tensor still has the old memory
            r.refuse(*_REFUSAL)
    elif (read := r.read_of(tensor)) is not None and _can_rebind(r, tensor, value):
        r.overlay.store_slot(read, "data", r.operate(torch.detach, value))
        entries = r.tapes[0].entries
        r.aliases.rebound.append(Rebinding(tensor, len(r.segments.list), entries, len(entries), r.frames.place()))
    else:
        r.refuse(*_REFUSAL)


def _can_rebind(r: Recording, tensor: torch.Tensor, value: Any) -> bool:
    is_like = is_fake(value) and id(value) not in r.subclasses.wrappers and value.device == tensor.device
    return is_like and _geometry(value)[1:-1] == _geometry(tensor)[1:-1] and r.can_link() and not r.autograd.checkpoints


def check_rebindings(r: Recording, results: Tensors, is_live: bool) -> None:
    """Refuse unless each assignment to ``.data`` can wait until the call ends: nothing uses the tensor after it."""
    for tensor, items, open_entries, length, place in r.aliases.rebound:
        later: list[object] = []
        for item in [*r.segments.list[items:], r.tapes[0]]:
            if isinstance(item, PendingLink):
                later += item.operands
            else:
                later += Segment(item.entries[length if item.entries is open_entries else 0 :], []).flow().free.values()
        storage = runtime_api.storage_id(tensor)
        has_alias = any(each is not tensor and runtime_api.storage_id(each) == storage for each in results)
        if is_live or has_alias or r.loops.rolled or r.loops.repeated or any(each is tensor for each in later):
            r.refuse(*_REFUSAL, place)


def _linked_data(r: Recording, tensor: torch.Tensor) -> torch.Tensor:
    """Return ``tensor.data`` from a link: the same each time, since a segment cannot update one of two aliases."""
    alias = r.aliases.linked_data.get(storage := runtime_api.storage_id(tensor))
    if alias is None or alias.requires_grad or _geometry(alias) != _geometry(tensor):
        alias = r.aliases.linked_data[storage] = r.link("data", tensor)
    return alias


def _geometry(tensor: torch.Tensor) -> tuple[object, ...]:
    numbers = (*tensor.shape, *tensor.stride(), tensor.storage_offset())
    return runtime_api.storage_id(tensor), tensor.dtype, tensor.is_conj(), *map(symbolic.expression, numbers)


def aliases_among(r: Recording, operands: object) -> dict[int, tuple[torch.Tensor, int]]:
    """Return, by storage, the operands that ``.data`` has given or that are views of such, and their versions."""
    tensors = tensors_in(operands) if r.aliases.data else ()
    aliases = (each for each in tensors if id(each) in r.aliases.data or id(fakes.base_of(each)) in r.aliases.data)
    return {runtime_api.storage_id(alias): (alias, runtime_api.version(alias)) for alias in aliases}


def separate_updates(r: Recording, targets: object) -> bool:
    """Start a segment of its own for an update through ``.data``, which shares no version counter with the tensor."""
    if not (storages := aliases_among(r, targets)):
        return False
    if not r.can_link() or any(map(r.saves.is_needed, storages)):
        r.refuse("updates through .data a tensor that backward will read", "Update it before its use, or use a clone.")
    r.aliases.updated_data.update(storages)
    r.cut()
    return True


def count_updates(r: Recording, aliases: dict[int, tuple[torch.Tensor, int]]) -> None:
    """Note how often an operator has updated each of the aliases that ``aliases_among`` found before it."""
    for storage, (alias, before) in aliases.items():
        if number := runtime_api.version(alias) - before:
            number += r.aliases.through_data.get(storage, (0,))[0]
            r.aliases.through_data[storage] = DataUpdates(number, r.frames.place())
