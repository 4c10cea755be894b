"""Lets the forward of a custom Function read the values of tensors, although no link can run inside it.

What it has computed so far is recorded once more, ahead of the Function, and the link reads that copy.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ....runtime.torch_api import version
from ...torch_api import callees
from ..state.recording import MAX_NODES, Recording
from ..state.tape import Setter, Tape, Tensors, map_leaves, tensors_in


@contextlib.contextmanager
def outside_functions(r: Recording, operands: Any) -> Iterator[Any]:
    """Run the block on the whole call's tape if only custom forwards are open, and give it the operands there."""
    inner = r.tapes[1:]
    entries = [entry for tape in inner for entry in tape.entries]
    setters = {entry.function.setter for entry in entries if isinstance(entry.function, Setter)}
    if not inner or len(inner) != r.autograd.forwards or setters - {callees.set_grad_enabled}:
        yield operands
        return
    wanted, so_far = list(tensors_in(operands)), Tape([entry for entry in entries if not entry.is_setting])
    inner[0].repeated += len(so_far.entries)
    if inner[0].repeated > MAX_NODES:  # the cost grows with the square of the number of reads
        r.refuse("reads values too often in one custom Function", "Compile the code that the Function calls.")
    free = list((inner[0].free | {id(t): t for t in wanted if id(t) not in inner[0].defined}).values())

    @torch.no_grad()
    def recompute(*given: torch.Tensor) -> Tensors:
        return [tensor.detach().clone() for tensor in r.replay(free, given).run(so_far, wanted)]

    marks = lambda: (r.draws, *map(version, free))
    before = marks()
    del r.tapes[1:]
    try:
        copies = iter(r.operate(recompute, *free))
        if marks() != before:
            cause = "reads a value in a custom Function, after a random draw or an update of its input"
            r.refuse(cause, "Read it outside, and pass it in.")
        yield map_leaves(lambda each: next(copies) if torch.is_tensor(each) else each, operands)
    finally:
        r.tapes += inner
