"""Slow, exact backward passes, operator by operator, for what the compiled backward cannot do."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..plan.errors import CompileError
from ..plan.model import Computation, Graph
from . import graphs
from .source import number_symbols


def partial_backward(graph: Graph, values: list[Any], gradient_count: int) -> tuple[Any, ...]:
    """Run a graph whose last inputs are gradients, some of them None because their outputs went unused.

    Zeros would not do: they turn an infinite slope into NaN, and give a gradient where eager leaves None.
    """
    symbols = number_symbols(values[: len(graph.hints)])
    live: dict[int, bool] = {}  # for each value that stems from gradients: does it stem from a real one?
    for index in range(len(values) - gradient_count, len(values)):
        live[index] = values[index] is not None
        if not live[index]:
            values[index] = graphs.zeros(graph.inputs[index - len(symbols)], symbols)
    for node in graph.nodes:
        with torch.set_grad_enabled(torch.is_grad_enabled() and "frozen" not in node[3]):
            value = graphs.call(node, values)
        if "frozen" in node[3] and isinstance(value, torch.Tensor):
            value = value.detach()
        sources = [live[used] for used in graphs.operands(node) if used in live]
        if sources and isinstance(value, (torch.Tensor, tuple, list)):
            live[len(values)] = any(sources)
            if not any(sources) and isinstance(value, torch.Tensor) and value.is_floating_point():
                value = value if 0 in value.stride() else torch.zeros_like(value)
        values.append(value)
    return tuple(
        graphs.argument(output, values) if all(live.get(used, True) for used in graphs.references(output)) else None
        for output in graph.outputs
    )


def differentiable_backward(
    computation: Computation, inputs: list[Any], gradients: list[Any], state: Any
) -> tuple[Any, ...]:
    """For ``create_graph=True``: run the joint graph again from the inputs, with autograd recording."""
    if computation.user_backward:
        raise CompileError(
            "create_graph=True cannot pass through a compiled call that holds a custom backward or a scan. "
            "Use the original module for this step."
        )
    with _replaying(state):
        results = partial_backward(computation.graph, [*inputs, *gradients], len(gradients))
    return results[computation.output_count :]


def random_state(inputs: Sequence[Any]) -> dict[torch.device, torch.Tensor]:
    devices = {torch.device("cpu"), *(value.device for value in inputs if isinstance(value, torch.Tensor))}
    return {
        device: torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
        for device in devices
    }


@contextlib.contextmanager
def _replaying(state: dict[torch.device, torch.Tensor] | None) -> Iterator[None]:
    def restore(states: dict[torch.device, torch.Tensor]) -> None:
        for device, saved in states.items():
            if device.type == "cpu":
                torch.set_rng_state(saved)
            else:
                torch.get_device_module(device).set_rng_state(saved, device)

    now = random_state([torch.empty(0, device=device) for device in state]) if state else {}
    restore(state or {})
    try:
        yield
    finally:
        restore(now)
