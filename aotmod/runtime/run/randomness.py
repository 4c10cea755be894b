"""Saves and restores random state."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterable, Iterator

import torch

States = dict[torch.device, torch.Tensor]


def torch_states(devices: Iterable[torch.device]) -> States:
    others = {device for device in devices if device.type != "cpu"}
    return {
        torch.device("cpu"): torch.get_rng_state(),
        **{d: torch.get_device_module(d).get_rng_state(d) for d in others},
    }


def restore(states: States) -> None:
    for device, state in states.items():
        torch.set_rng_state(state) if device.type == "cpu" else torch.get_device_module(device).set_rng_state(
            state, device
        )


@contextlib.contextmanager
def drawing_from(states: States) -> Iterator[None]:
    """Draw torch's numbers from these states, and leave the generators as they were."""
    now = torch_states(states) if states else {}
    restore(states)
    try:
        yield
    finally:
        restore(now)


@contextlib.contextmanager
def same_random_state() -> Iterator[None]:
    """Put torch's, Python's and NumPy's generators back afterwards."""
    gpus = [torch.device("cuda", i) for i in range(torch.cuda.device_count())] if torch.cuda.is_initialized() else []
    with drawing_from(torch_states(gpus)), contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        yield
