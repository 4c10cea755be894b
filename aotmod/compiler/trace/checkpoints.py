"""``torch.utils.checkpoint``, of either kind, as a plain call whose nodes the partitioner is asked to recompute."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, noop_context_fn

from ..python import protocols
from ..torch_api import callees
from . import settings
from .purity import no_side_effects
from .recording import Recording

_OPTIONS = {*list(inspect.signature(inspect.unwrap(checkpoint)).parameters)[2:-1], "preserve_rng_state"}
INSTEAD = "Checkpoint the compiled layer instead."


def call(r: Recording, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    m, options = r.m, {name: kwargs.pop(name) for name in _OPTIONS & kwargs.keys()}
    reentrant = protocols.truth(m, True if options.get("use_reentrant") is None else options["use_reentrant"])
    if options.get("context_fn", noop_context_fn) is not noop_context_fn or (reentrant and kwargs):
        r.refuse("passes options to checkpoint that a graph cannot follow", INSTEAD)
    if not torch.is_grad_enabled():
        return m.call(function, *args, **kwargs)
    if reentrant:  # it gives no gradients at all, unless one of its arguments requires them
        r.ask_requires_grad()
        if not any(m.host.is_proxy(arg) and arg.requires_grad for arg in args):
            settings.change(r, callees.set_grad_enabled, False)
            result = m.call(function, *args)
            settings.change(r, callees.set_grad_enabled, True)
            return result
    r.checkpoints, r.checkpoint_place = r.checkpoints + 1, m.course.place()
    try:
        with no_side_effects(r, (function, args, kwargs), "a checkpoint, which runs twice", INSTEAD):
            return m.call(function, *args, **kwargs)
    finally:
        r.checkpoints -= 1
