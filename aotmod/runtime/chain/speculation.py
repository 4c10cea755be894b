"""Runs a plan that may raise, or turn out to be for another branch, so that a failed run changes nothing."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...plan.plans import CLOCK, Plan
from .. import torch_api
from ..run import randomness
from ..run.graphs import Kernels
from ..run.layout import copy_exactly


def undoing(run: Kernels, copied: Sequence[int], flagged: Sequence[int] = ()) -> Kernels:
    """Wrap kernels so that an error restores the ``copied`` inputs, and ``requires_grad`` of the ``flagged`` ones."""

    def carefully(inputs: list[Any]) -> Sequence[Any]:
        tensors, flags = [inputs[slot] for slot in copied], [(x := inputs[slot], x.requires_grad) for slot in flagged]
        with torch_api.below_autograd():
            copies = [tensor.clone() for tensor in tensors]
        try:
            return run(inputs)
        except Exception:
            for tensor, copy in zip(tensors, copies):
                tensor.data.copy_(copy)
            for tensor, flag in flags:
                tensor.requires_grad_(flag)
            raise

    return carefully if copied or flagged else run


class Speculation:
    """Runs a plan with guards on tensor values. ``run`` is the whole chain, and ``ahead`` stops at the last guard."""

    def __init__(
        self, plan: Plan, run: Kernels, ahead: Kernels, states: Callable[[list[Any]], randomness.States]
    ) -> None:
        self._undone, self._irreversible, self._records = plan.undone, plan.irreversible, plan.state["grad mode"]
        self._run, self._undoing, self._ahead, self._states = run, undoing(run, plan.undone), ahead, states
        self._is_timed = CLOCK in plan.generators

    def kernels(self) -> Kernels:
        """Return kernels that leave their inputs unchanged on a ``GuardFailure``. The caller rewinds the generators."""
        return self._carefully if self._undone or self._records else self._run

    def on_copies(self, inputs: list[Any]) -> None:
        """Raise ``GuardFailure`` where a run would. It draws what that run would, and changes nothing else."""
        self._ahead([_copy_of(x) if slot in self._undone else x for slot, x in enumerate(inputs)])

    def dry_run(self, inputs: list[object]) -> None:
        with randomness.drawing_from(self._states(inputs)):
            self.on_copies(inputs)

    def _carefully(self, inputs: list[object]) -> Sequence[object]:
        # Autograd's history cannot be undone, a checkpoint counts the tensors that are saved, and putting a value back
        # would lose another thread's update.
        is_shared = self._undone and randomness.has_other_threads()
        if self._irreversible or is_shared or torch_api.saved_tensor_hooks_active():
            self.dry_run(inputs)
            if not self._is_timed:  # or the run may fail a guard that the dry run has passed
                return self._run(inputs)
        return self._undoing(inputs)


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    copy = copy_exactly(tensor.detach()).requires_grad_(tensor.requires_grad)
    return copy if tensor.is_leaf else copy_exactly(copy)
