"""Runs a scan's step once, onto a tape of its own, which becomes the body of a loop."""

from __future__ import annotations

from typing import Any

import torch

from ..graph.loops import like
from ..python import protocols
from . import functions
from .purity import no_side_effects
from .recording import Recording
from .scan_loop import PURE_STEP, Loop, fresh
from .tape import Tensors


def record(r: Recording, user_step: Any, step: Any, carry: Tensors, xs: Tensors, reverse: bool) -> Tensors:
    """``step`` takes and returns flat lists of tensors. So does this."""
    if r.in_scan:
        r.refuse("scans inside the step of another scan", "Use a Python loop for the inner one.")
    with r.symbols.faking():
        own = [like(t, torch.is_grad_enabled()) for t in carry] + [like(x[0], x.requires_grad) for x in xs]
    r.in_scan = True
    with r.apart(own) as tape:
        with no_side_effects(r, user_step, "the step of a scan", PURE_STEP):
            parts = r.m.call(step, own[: len(carry)], own[len(carry) :])
        outputs = [tensor for part in parts for tensor in protocols.iterate(r.m, part)]
        tape.note(outputs)
        functions.record_backwards(r, outputs, tape.free.values())
    shared = list(tape.free.values())

    def body(*inputs: torch.Tensor) -> Tensors:
        replay = r.replay([*own, *shared], inputs)
        replay.run(tape)
        return list(map(fresh, replay.value(outputs)))

    try:
        with r.symbols.faking():
            loop = Loop(r.symbols, r.refuse, body, carry, xs, shared)
            results = loop.apply([*carry, *xs, *shared], reverse)
    except Exception as error:
        r.m.course.end(error)
    r.in_scan = False
    r.bodies.append(loop.steps)
    r.record(loop.apply, ([*carry, *xs, *shared], reverse), {}, results)
    return list(results)
