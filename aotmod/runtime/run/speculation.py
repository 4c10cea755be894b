"""Runs a plan that may turn out to be for another path than the call's, so that it then leaves no mark."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...plan.model import Plan
from .. import torch_api
from . import randomness
from .graphs import Kernels
from .layout import copy_exactly
from .links import OffPath


class Speculation:
    """``run`` is the whole chain, and ``path`` its links as far as the last guard."""

    def __init__(self, plan: Plan, run: Kernels, path: Kernels, states: Callable[[], randomness.States]) -> None:
        self._undone, self._irreversible, self._records = plan.undone, plan.irreversible, plan.state["grad mode"]
        self._run, self._path, self._states = run, path, states

    def kernels(self) -> Kernels:
        """They raise ``OffPath`` with their inputs as they were. The random state is the caller's to put back."""
        return self._carefully if self._undone or self._records else self._run

    def rehearse(self, inputs: list[Any]) -> None:
        """Raise ``OffPath`` where a run would, and change nothing."""
        before = self._states()
        try:
            self._path([_stand_in(x) if slot in self._undone else x for slot, x in enumerate(inputs)])
        finally:
            randomness.restore(before)

    def _carefully(self, inputs: list[Any]) -> Sequence[Any]:
        # Autograd's history cannot be undone, and a checkpoint counts the tensors that are saved.
        if self._irreversible or torch_api.saved_tensor_hooks_active():
            self.rehearse(inputs)
            return self._run(inputs)
        copies = [(data := inputs[slot].data, data.clone()) for slot in self._undone]
        try:
            return self._run(inputs)
        except OffPath:
            for data, copy in copies:
                data.copy_(copy)
            raise


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    copy = copy_exactly(tensor.detach()).requires_grad_(tensor.requires_grad)
    return copy if tensor.is_leaf else copy_exactly(copy)
