"""Lends a forward's saved tensors to autograd where its CUDA graph has written them, so that they are never copied.

They keep their addresses, so the backward's graph reads them in place. The forward's graph is replayed again only once
nothing holds them.
"""

import weakref
from typing import Any

import torch

from ... import torch_api

FREE_SHARE = 1 / 16  # all loans together keep at most this share of the GPU's free memory

lendable: set[int] = set()  # the addresses of all tensors that can be lent
_loans: weakref.WeakSet["Loan"] = weakref.WeakSet()


class Loan:
    """Holds one graph's saved tensors, by their positions among its outputs. Its pool has ``size`` bytes."""

    def __init__(self, saved: dict[int, torch.Tensor], size: int) -> None:
        self.size, self._places = size, list(saved)
        # Nobody else has seen these tensors or their storages, so any further reference is a borrower's.
        self._tensors = list(map(torch_api.unowned, saved.values()))
        self._storages = [tensor.untyped_storage() for tensor in self._tensors]
        for storage, owner in zip(self._storages, saved.values()):
            vars(storage)["owner"] = owner  # a borrower may outlive the graph
        self._ids = list(map(torch_api.storage_id, self._tensors))
        self._unborrowed = torch_api.holders(self._tensors, self._ids)
        lendable.update(own := [tensor.data_ptr() for tensor in self._tensors])
        weakref.finalize(self, lendable.difference_update, own)
        _loans.add(self)

    def lend(self, outputs: list[Any]) -> bool:
        """Put the tensors among the outputs, unless they are still borrowed."""
        if not may_lend() or torch_api.holders(self._tensors, self._ids) != self._unborrowed:
            return False
        for place, tensor in zip(self._places, self._tensors):
            outputs[place] = tensor
        return True


def may_lend() -> bool:
    """Tell whether saved tensors stay until their backward. A checkpoint or a hook is there to free their memory."""
    return not (torch_api.saved_tensor_hooks_active() or torch_api.in_backward())


def has_room(size: int, device: torch.device) -> bool:
    return size + sum(loan.size for loan in _loans) <= FREE_SHARE * torch.cuda.mem_get_info(device)[0]
